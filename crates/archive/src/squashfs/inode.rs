//! Inodes. Each type has a basic form, and an extended one with wider fields and xattrs.

use host::fs::{FileType, Timespec};
use rustix::fs::makedev;

use super::tables::{Tables, address};
use crate::cursor::{Address, Cursor};
use crate::fault::{Fault, Result, check};
use crate::format::{Attributes, Entry};
use crate::limits;

pub type Inode = Entry<Body>;

/// In place of the number of a fragment, or of a list of xattrs.
pub const NONE: u32 = u32::MAX;

/// The basic types, from 1 on. The extended ones follow in the same order.
const TYPES: [FileType; 7] = {
    use FileType::*;
    [Directory, RegularFile, Symlink, BlockDevice, CharacterDevice, Fifo, Socket]
};

#[derive(Clone, Copy)]
pub struct Body {
    /// The reference that leads to the inode.
    pub reference: u64,
    pub xattrs: u32,
    /// What follows the fixed fields: a directory's index, a file's block sizes, a symlink's target.
    pub rest: Address,
    /// A reference to a directory's listing, or the position of a file's first block.
    pub start: u64,
    pub index_entries: u16,
    /// The fragment that has a file's last bytes, and where they are in it.
    pub fragment: (u32, u32),
}

pub fn kind(number: u16) -> Result<FileType> {
    let is_known = (1..=2 * TYPES.len()).contains(&number.into());
    let kind = is_known.then(|| TYPES[usize::from(number - 1) % TYPES.len()]);
    kind.ok_or(Fault::Damaged("an entry has an unknown type"))
}

/// The overlay's own root has the number 1.
pub fn ino(stored: u32) -> u64 {
    u64::from(stored) + 2
}

pub fn read(tables: &Tables, reference: u64) -> Result<Inode> {
    let input = &mut Cursor::new(tables, address(tables.inodes, reference))?;
    let number = input.u16()?;
    let is_extended = usize::from(number) > TYPES.len();
    let mut attributes = Attributes {
        kind: kind(number)?,
        perm: u32::from(input.u16()?) & 0o7777,
        uid: tables.owner(input.u16()?)?,
        gid: tables.owner(input.u16()?)?,
        mtime: Timespec { tv_sec: input.u32()?.into(), tv_nsec: 0 },
        ino: ino(input.u32()?),
        nlink: 1,
        rdev: 0,
        size: 0,
        filled: 0,
        is_implied: false,
    };
    let (rest, fragment) = (input.address(), (NONE, 0));
    let mut body = Body { reference, xattrs: NONE, rest, start: 0, index_entries: 0, fragment };
    let Attributes { kind, nlink, rdev, size, .. } = &mut attributes;
    let mut holes = 0;
    match (*kind, is_extended) {
        (FileType::Directory, false) => {
            let block = u64::from(input.u32()?);
            (*nlink, *size) = (input.u32()?, input.u16()?.into());
            body.start = block << 16 | u64::from(input.u16()?);
        }
        (FileType::Directory, true) => {
            (*nlink, *size) = (input.u32()?, input.u32()?.into());
            let (block, _parent) = (u64::from(input.u32()?), input.u32()?);
            body.index_entries = input.u16()?;
            body.start = block << 16 | u64::from(input.u16()?);
        }
        (FileType::RegularFile, false) => {
            (body.start, body.fragment) = (input.u32()?.into(), (input.u32()?, input.u32()?));
            *size = input.u32()?.into();
        }
        (FileType::RegularFile, true) => {
            (body.start, *size, holes) = (input.u64()?, input.u64()?, input.u64()?);
            (*nlink, body.fragment) = (input.u32()?, (input.u32()?, input.u32()?));
        }
        (FileType::Symlink, _) => {
            (*nlink, *size) = (input.u32()?, input.u32()?.into());
            check(*size <= limits::PATH_BYTES as u64, "a symlink's target is too long")?;
            body.rest = input.address();
            input.skip(*size as usize)?;
        }
        (FileType::BlockDevice | FileType::CharacterDevice, _) => {
            *nlink = input.u32()?;
            let device = input.u32()?;
            *rdev = makedev(device >> 8 & 0xfff, device & 0xff | device >> 12 & 0xfff00);
        }
        _ => *nlink = input.u32()?,
    }
    if is_extended {
        body.xattrs = input.u32()?;
    }
    if *kind != FileType::Symlink {
        body.rest = input.address();
    }
    check(*nlink > 0 && *size < 1 << 62, "an entry has an impossible size or count of links")?;
    attributes.filled = attributes.size.saturating_sub(holes);
    Ok(Entry { attributes, body })
}
