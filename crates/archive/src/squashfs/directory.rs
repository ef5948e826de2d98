//! Listings. One is sorted by name, in runs whose inodes share a block. A long one has an index of
//! the runs that start a new block of metadata.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use host::fs::{FileType, RawEntry};

use super::inode::{self, Inode};
use super::tables::{METADATA, Tables, address};
use crate::cache::{Block, Content};
use crate::cursor::{Address, Cursor, field};
use crate::fault::{Fault, Result, check};
use crate::format::check_name;
use crate::limits;

/// A directory's size counts `.` and `..`, which are not stored.
const DOTS: u64 = 3;
const LONGEST_NAME: usize = 256;
const LONGEST_RUN: u32 = 256;
const LANDMARK: usize = 10;

struct Listing<'a> {
    input: Cursor<'a, Tables>,
    bytes_left: u64,
    /// How many entries the run has left, their block of the inode table, and the base of their numbers.
    run: (u32, u32, u32),
    name: [u8; LONGEST_NAME],
}

struct Listed<'a> {
    name: &'a [u8],
    reference: u64,
    ino: u64,
    kind: FileType,
}

impl<'a> Listing<'a> {
    /// `None` if `skipped` is all of it.
    fn open(tables: &'a Tables, dir: &Inode, at: Address, skipped: u64) -> Result<Option<Self>> {
        let size = dir.attributes.size;
        check(size <= limits::METADATA_BYTES as u64, "a listing passes the limit of 256 MiB")?;
        let bytes_left = size.saturating_sub(DOTS + skipped);
        let input = (bytes_left > 0).then(|| Cursor::new(tables, at)).transpose()?;
        Ok(input.map(|input| Self { input, bytes_left, run: (0, 0, 0), name: [0; LONGEST_NAME] }))
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        let left = self.bytes_left.checked_sub(bytes as u64);
        self.bytes_left = left.ok_or(Fault::Damaged("a listing is longer than its directory"))?;
        Ok(())
    }

    fn next(&mut self) -> Result<Option<Listed<'_>>> {
        if self.run.0 == 0 {
            if self.bytes_left == 0 {
                return Ok(None);
            }
            self.spend(12)?;
            let more = self.input.u32()?;
            check(more < LONGEST_RUN, "a listing is malformed")?;
            self.run = (more + 1, self.input.u32()?, self.input.u32()?);
        }
        self.run.0 -= 1;
        let fields = self.input.array::<8>()?;
        let [offset, step, kind, last] = [0, 2, 4, 6].map(|at| field::<2>(&fields, at) as u16);
        let length = usize::from(last) + 1;
        check(length <= LONGEST_NAME, "a listing is malformed")?;
        self.spend(8 + length)?;
        self.input.fill(&mut self.name[..length])?;
        Ok(Some(Listed {
            name: &self.name[..length],
            reference: u64::from(self.run.1) << 16 | u64::from(offset),
            ino: inode::ino(self.run.2.wrapping_add_signed(step.cast_signed().into())),
            kind: inode::kind(kind)?,
        }))
    }
}

pub fn list(tables: &Tables, dir: &Inode) -> Result<Vec<RawEntry>> {
    let (start, mut entries) =
        (address(tables.directories, dir.body.start), Vec::<RawEntry>::new());
    let Some(mut listing) = Listing::open(tables, dir, start, 0)? else { return Ok(entries) };
    while let Some(Listed { name, ino, kind, .. }) = listing.next()? {
        // The format allows one byte more than Linux does.
        if name.len() == LONGEST_NAME {
            log::warn!(
                "leaving out a name of 256 bytes, which starts with {}",
                name[..20].escape_ascii()
            );
            continue;
        }
        check_name(name)?;
        let is_sorted = entries.last().is_none_or(|last| last.name.as_bytes() < name);
        check(is_sorted, "a listing is out of order")?;
        check(entries.len() < limits::ENTRIES, "a listing passes the limit of 4,000,000 entries")?;
        entries.push(RawEntry { name: OsStr::from_bytes(name).into(), ino, kind });
    }
    Ok(entries)
}

pub fn find(tables: &Tables, dir: &Inode, name: &[u8]) -> Result<Option<Inode>> {
    let (start, skipped) = run_before(tables, dir, name)?;
    let Some(mut listing) = Listing::open(tables, dir, start, skipped)? else { return Ok(None) };
    while let Some(listed) = listing.next()? {
        match listed.name.cmp(name) {
            Ordering::Less => {}
            Ordering::Greater => break,
            Ordering::Equal => {
                let found = inode::read(tables, listed.reference)?;
                let is_same =
                    (found.attributes.ino, found.attributes.kind) == (listed.ino, listed.kind);
                return check(is_same, "a name leads to another's inode").map(|()| Some(found));
            }
        }
    }
    Ok(None)
}

/// One entry of a directory's index, up to its name.
struct Indexed {
    skipped: u32,
    block: u32,
    name_length: usize,
}

impl Indexed {
    fn read(input: &mut Cursor<'_, Tables>) -> Result<Self> {
        let (skipped, block, last) = (input.u32()?, input.u32()?, input.u32()? as usize);
        check(last < LONGEST_NAME, "a directory's index is malformed")?;
        Ok(Self { skipped, block, name_length: last + 1 })
    }
}

/// The last run in the index that starts at or before `name`, and how much of the listing precedes it.
fn run_before(tables: &Tables, dir: &Inode, name: &[u8]) -> Result<(Address, u64)> {
    let (first, count) =
        (address(tables.directories, dir.body.start), dir.body.index_entries.into());
    let mut best = (first, 0);
    if count == 0 {
        return Ok(best);
    }
    // The entries differ in length, so a search needs to know where each starts.
    let key = (Content::Landmarks, dir.body.reference);
    let landmarks = tables.volume.cached(key, count * LANDMARK, || {
        let (mut input, mut bytes) = (Cursor::new(tables, dir.body.rest)?, Vec::new());
        for _ in 0..count {
            let Address { block, offset } = input.address();
            bytes.extend(block.to_le_bytes().into_iter().chain((offset as u16).to_le_bytes()));
            let length = Indexed::read(&mut input)?.name_length;
            input.skip(length)?;
        }
        Ok(Block { bytes, next: 0 })
    })?;
    let (mut candidates, mut start) =
        (landmarks.bytes.as_chunks::<LANDMARK>().0, [0; LONGEST_NAME]);
    while let (before, [middle, after @ ..]) = candidates.split_at(candidates.len() / 2) {
        let at = Address { block: field::<8>(middle, 0), offset: field::<2>(middle, 8) as usize };
        let mut input = Cursor::new(tables, at)?;
        let Indexed { skipped, block, name_length } = Indexed::read(&mut input)?;
        input.fill(&mut start[..name_length])?;
        candidates = before;
        if start[..name_length] <= *name {
            let block = tables.directories.saturating_add(block.into());
            let offset = (first.offset + skipped as usize) % METADATA;
            (best, candidates) = ((Address { block, offset }, skipped.into()), after);
        }
    }
    Ok(best)
}
