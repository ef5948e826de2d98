//! Between the core's types and fuser's.

use std::ffi::OsStr;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{FileAttr, Generation, INodeNo, Request, TimeOrNow};
use rustix::fs::{major, makedev, minor};

use crate::node::Node;
use crate::ops::{Caller, NewEntry, RenameMode};
use crate::sys::process::Owner;
use crate::sys::{Errno, FileType, Result, Stat, TIME_NOW, Timespec, timespec};
use crate::upper::FileSpec;

/// For an entry of which the kernel makes no inode.
pub const NO_GENERATION: Generation = Generation(0);

pub fn errno(errno: Errno) -> fuser::Errno {
    // ENOSYS would make the kernel give up that kind of request for good.
    let errno = if errno == Errno::NOSYS { Errno::OPNOTSUPP } else { errno };
    fuser::Errno::from_i32(errno.raw_os_error())
}

/// Part of a file handle, which must not open a later file with the same id.
pub fn generation(node: &Node) -> Generation {
    Generation(node.state().generation().into())
}

pub fn caller(request: &Request) -> Caller {
    let owner = request.uid().zip(request.gid()).map(|(uid, gid)| Owner { uid, gid });
    Caller { owner, pid: request.pid() }
}

pub fn time_or_now(time: TimeOrNow) -> Timespec {
    match time {
        TimeOrNow::SpecificTime(time) => timespec(time),
        TimeOrNow::Now => TIME_NOW,
    }
}

pub fn system_time(time: Timespec) -> SystemTime {
    let seconds = Duration::from_secs(time.tv_sec.unsigned_abs());
    let whole = match time.tv_sec < 0 {
        true => UNIX_EPOCH.checked_sub(seconds),
        false => UNIX_EPOCH.checked_add(seconds),
    };
    whole
        .and_then(|whole| whole.checked_add(Duration::from_nanos(time.tv_nsec as u64)))
        .unwrap_or(UNIX_EPOCH)
}

/// FUSE carries a device number in the kernel's 32-bit encoding.
pub fn device_from_wire(wire: u32) -> u64 {
    makedev((wire >> 8) & 0xfff, wire & 0xff | (wire >> 12) & 0xf_ff00)
}

fn device_to_wire(device: u64) -> u32 {
    let (major, minor) = (major(device), minor(device));
    minor & 0xff | (major & 0xfff) << 8 | (minor & !0xff) << 12
}

fn file_type(kind: FileType) -> fuser::FileType {
    match kind {
        FileType::Directory => fuser::FileType::Directory,
        FileType::Symlink => fuser::FileType::Symlink,
        FileType::Fifo => fuser::FileType::NamedPipe,
        FileType::Socket => fuser::FileType::Socket,
        FileType::CharacterDevice => fuser::FileType::CharDevice,
        FileType::BlockDevice => fuser::FileType::BlockDevice,
        FileType::RegularFile | FileType::Unknown => fuser::FileType::RegularFile,
    }
}

/// Says only what a file is, for replies in which the kernel reads no more.
pub fn bare_attr(ino: u64, kind: FileType) -> FileAttr {
    FileAttr {
        ino: INodeNo(ino),
        size: 0,
        blocks: 0,
        atime: UNIX_EPOCH,
        mtime: UNIX_EPOCH,
        ctime: UNIX_EPOCH,
        crtime: UNIX_EPOCH,
        kind: file_type(kind),
        perm: 0,
        nlink: 0,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: 0,
        flags: 0,
    }
}

pub fn attr(stat: &Stat) -> FileAttr {
    FileAttr {
        size: stat.size,
        blocks: stat.blocks,
        atime: system_time(stat.atime),
        mtime: system_time(stat.mtime),
        ctime: system_time(stat.ctime),
        perm: stat.perm as u16,
        nlink: stat.nlink,
        uid: stat.uid,
        gid: stat.gid,
        rdev: device_to_wire(stat.rdev),
        blksize: stat.blksize,
        ..bare_attr(stat.ino, stat.kind)
    }
}

pub fn new_entry(kind: FileType, mode: u32, umask: u32, owner: fuser::Owner) -> NewEntry<'static> {
    let owner = Owner { uid: owner.uid, gid: owner.gid };
    let spec = FileSpec { kind, perm: mode & 0o7777, owner, rdev: 0, target: OsStr::new("") };
    NewEntry { spec, umask }
}

pub fn rename_mode(flags: fuser::RenameFlags) -> Result<RenameMode> {
    match flags.bits() {
        0 => Ok(RenameMode::Replace),
        libc::RENAME_NOREPLACE => Ok(RenameMode::NoReplace),
        libc::RENAME_EXCHANGE => Ok(RenameMode::Exchange),
        _ => Err(Errno::INVAL),
    }
}
