//! Calls on files.

use std::ffi::OsStr;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use libc::c_long;
use rustix::io::{Errno, Result};
use rustix::ioctl::{self, Getter, Setter, Updater, opcode};
use rustix::path::Arg;

/// The same on every architecture that Rust supports, MIPS aside, where it fails with ENOSYS.
const SYS_CACHESTAT: libc::c_long = 451;

/// The bytes of a file that the page cache has and the disk does not.
pub struct Unwritten {
    /// Not yet on their way.
    pub dirty: u64,
    /// On their way.
    pub in_flight: u64,
}

/// Looks at a range, or at the whole file if that is `0..0`. It needs Linux 6.5.
pub fn unwritten(file: impl AsFd, range: &Range<u64>) -> io::Result<Unwritten> {
    cachestat(file, range).map(|[_cached, dirty, in_flight, ..]| Unwritten { dirty, in_flight })
}

/// The bytes that the file's own inode has in the page cache. It needs Linux 6.5.
pub fn cached_bytes(file: impl AsFd) -> io::Result<u64> {
    cachestat(file, &(0..0)).map(|[cached, ..]| cached)
}

fn cachestat(file: impl AsFd, range: &Range<u64>) -> io::Result<[u64; 5]> {
    let (fd, span) = (file.as_fd().as_raw_fd(), [range.start, range.end - range.start]);
    let mut pages = [0_u64; 5];
    // SAFETY: the arrays have the layouts of `struct cachestat_range` and `struct cachestat`, and
    // outlive the call.
    if unsafe { libc::syscall(SYS_CACHESTAT, fd, span.as_ptr(), pages.as_mut_ptr(), 0) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(pages.map(|it| it * rustix::param::page_size() as u64))
}

/// What the disk has for a part of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extent {
    /// Nothing yet: the data is in memory.
    Delayed,
    /// Blocks that read as zeros.
    Reserved,
    Written,
}

// The same on every architecture but MIPS and Alpha, where they give ENOSYS.
const SYS_GETXATTRAT: c_long = 464;
const SYS_LISTXATTRAT: c_long = 465;

fn outcome(returned: c_long) -> Result<usize> {
    usize::try_from(returned)
        .map_err(|_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO))
}

pub fn getxattrat(
    dir: BorrowedFd<'_>,
    entry: &OsStr,
    name: &OsStr,
    buffer: &mut [u8],
) -> Result<usize> {
    #[repr(C)]
    struct Args {
        value: u64,
        size: u32,
        flags: u32,
    }
    let size = u32::try_from(buffer.len()).map_err(|_| Errno::INVAL)?;
    let mut args = Args { value: buffer.as_mut_ptr() as u64, size, flags: 0 };
    entry.into_with_c_str(|entry| {
        name.into_with_c_str(|name| {
            // SAFETY: both strings end in NUL, and the kernel writes at most `size` bytes to
            // `buffer`, which is borrowed for the whole call.
            outcome(unsafe {
                let (dir, how, size) =
                    (dir.as_raw_fd(), libc::AT_SYMLINK_NOFOLLOW, size_of::<Args>());
                libc::syscall(
                    SYS_GETXATTRAT,
                    dir,
                    entry.as_ptr(),
                    how,
                    name.as_ptr(),
                    &raw mut args,
                    size,
                )
            })
        })
    })
}

pub fn listxattrat(dir: BorrowedFd<'_>, entry: &OsStr, buffer: &mut [u8]) -> Result<usize> {
    entry.into_with_c_str(|entry| {
        // SAFETY: the string ends in NUL, and the kernel writes at most `buffer.len()` bytes.
        outcome(unsafe {
            let (dir, how, size) = (dir.as_raw_fd(), libc::AT_SYMLINK_NOFOLLOW, buffer.len());
            libc::syscall(SYS_LISTXATTRAT, dir, entry.as_ptr(), how, buffer.as_mut_ptr(), size)
        })
    })
}

const LONGEST_HANDLE: usize = 128;

#[repr(C)]
struct FileHandle {
    length: u32,
    kind: i32,
    bytes: [u8; LONGEST_HANDLE],
}

pub fn open_by_handle(mount: BorrowedFd<'_>, kind: i32, bytes: &[u8]) -> Result<OwnedFd> {
    let mut handle = FileHandle { length: bytes.len() as u32, kind, bytes: [0; LONGEST_HANDLE] };
    handle.bytes.get_mut(..bytes.len()).ok_or(Errno::OVERFLOW)?.copy_from_slice(bytes);
    let flags = libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK;
    // SAFETY: `handle` has the layout of `struct file_handle`, and the length that it states.
    let fd = outcome(unsafe {
        libc::syscall(libc::SYS_open_by_handle_at, mount.as_raw_fd(), &raw const handle, flags)
    })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Makes a read-only bind mount of `file` that is attached nowhere, and returns its root. The
/// mounts below it come along if it `is_recursive`, and stay only while that descriptor is open.
pub fn clone_mount_read_only(file: BorrowedFd<'_>, is_recursive: bool) -> Result<OwnedFd> {
    const OPEN_TREE_CLONE: i32 = 1;
    const MOUNT_ATTR_RDONLY: u64 = 1;
    let itself = libc::AT_EMPTY_PATH | if is_recursive { libc::AT_RECURSIVE } else { 0 };
    let flags = OPEN_TREE_CLONE | libc::O_CLOEXEC;
    // SAFETY: the path ends in NUL.
    let fd = outcome(unsafe {
        libc::syscall(libc::SYS_open_tree, file.as_raw_fd(), c"".as_ptr(), itself | flags)
    })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let mount = unsafe { OwnedFd::from_raw_fd(fd as RawFd) };
    let attributes = [MOUNT_ATTR_RDONLY, 0, 0, 0];
    // SAFETY: the path ends in NUL, and `attributes` has the layout of `struct mount_attr`.
    outcome(unsafe {
        let (mount, size) = (mount.as_raw_fd(), size_of_val(&attributes));
        libc::syscall(
            libc::SYS_mount_setattr,
            mount,
            c"".as_ptr(),
            itself,
            attributes.as_ptr(),
            size,
        )
    })?;
    Ok(mount)
}

pub fn export_handle(file: BorrowedFd<'_>) -> Result<(i32, Vec<u8>)> {
    let mut handle =
        FileHandle { length: LONGEST_HANDLE as u32, kind: 0, bytes: [0; LONGEST_HANDLE] };
    let mut mount_id = 0_i32;
    // SAFETY: `handle` has the layout of `struct file_handle`, with room for the length it states.
    outcome(unsafe {
        let (file, handle, mount_id) = (file.as_raw_fd(), &raw mut handle, &raw mut mount_id);
        libc::syscall(
            libc::SYS_name_to_handle_at,
            file,
            c"".as_ptr(),
            handle,
            mount_id,
            libc::AT_EMPTY_PATH,
        )
    })?;
    let bytes = handle.bytes.get(..handle.length as usize).ok_or(Errno::OVERFLOW)?;
    Ok((handle.kind, bytes.to_vec()))
}

pub fn start_writeback(file: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: the call takes no pointer.
    let returned =
        unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
    outcome(returned.into()).map(drop)
}

/// Closes the file of `fd`, whose number goes on to name an object on which every file call fails.
pub fn disconnect(fd: BorrowedFd<'_>) -> Result<()> {
    let inert = rustix::event::eventfd(0, rustix::event::EventfdFlags::CLOEXEC)?;
    // SAFETY: `fd` stays open throughout, so whoever owns it still closes it exactly once.
    outcome(unsafe { libc::dup3(inert.as_raw_fd(), fd.as_raw_fd(), libc::O_CLOEXEC) }.into())
        .map(drop)
}

pub fn filesystem_uuid(file: BorrowedFd<'_>) -> Result<[u8; 16]> {
    const GETFSUUID: ioctl::Opcode = opcode::read::<[u8; 17]>(0x15, 0);
    // SAFETY: FS_IOC_GETFSUUID fills a length byte and 16 more.
    let [_, uuid @ ..] = unsafe { ioctl::ioctl(file, Getter::<GETFSUUID, [u8; 17]>::new()) }?;
    Ok(uuid)
}

/// Returns the transaction's number.
pub fn close_btrfs_transaction(file: BorrowedFd<'_>) -> Result<u64> {
    const START_SYNC: ioctl::Opcode = opcode::read::<u64>(0x94, 24);
    // SAFETY: BTRFS_IOC_START_SYNC fills in the number of a transaction.
    unsafe { ioctl::ioctl(file, Getter::<START_SYNC, u64>::new()) }
}

pub fn await_btrfs_transaction(file: BorrowedFd<'_>, transaction: u64) -> Result<()> {
    const WAIT_SYNC: ioctl::Opcode = opcode::write::<u64>(0x94, 22);
    // SAFETY: BTRFS_IOC_WAIT_SYNC reads the number of a transaction.
    unsafe { ioctl::ioctl(file, Setter::<WAIT_SYNC, u64>::new(transaction)) }
}

#[repr(C)]
#[derive(Default)]
struct FiemapHead {
    start: u64,
    length: u64,
    flags: u32,
    mapped: u32,
    capacity: u32,
    reserved: u32,
}

#[repr(C)]
#[derive(Default)]
struct FiemapExtent {
    logical: u64,
    physical: u64,
    length: u64,
    reserved64: [u64; 2],
    flags: u32,
    reserved: [u32; 3],
}

#[repr(C)]
#[derive(Default)]
struct Fiemap {
    head: FiemapHead,
    extents: [FiemapExtent; 32],
}

/// Whether XFS has flagged the file as one that fallocate gave blocks.
pub fn was_preallocated(file: BorrowedFd<'_>) -> Result<bool> {
    const FSGETXATTR: ioctl::Opcode = opcode::read::<[u32; 7]>(b'X', 31);
    const PREALLOC: u32 = 0x2;
    // SAFETY: FS_IOC_FSGETXATTR fills a `struct fsxattr`, which is 28 bytes and begins with flags.
    let [flags, ..] = unsafe { ioctl::ioctl(file, Getter::<FSGETXATTR, [u32; 7]>::new()) }?;
    Ok(flags & PREALLOC != 0)
}

/// With `syncs`, all of the file's data is first written and waited for.
pub fn extents(
    file: BorrowedFd<'_>,
    within: Range<u64>,
    syncs: bool,
) -> Result<Vec<(Range<u64>, Extent)>> {
    const FIEMAP: ioctl::Opcode = opcode::read_write::<FiemapHead>(b'f', 11);
    const SYNC: u32 = 0x1;
    const LAST: u32 = 0x1;
    const DELAYED: u32 = 0x4;
    const UNWRITTEN: u32 = 0x800;
    let mut extents = Vec::new();
    let mut start = within.start;
    loop {
        let mut map = Fiemap::default();
        map.head.start = start;
        map.head.flags = if syncs && start == within.start { SYNC } else { 0 };
        map.head.length = within.end - start;
        map.head.capacity = map.extents.len() as u32;
        // SAFETY: `map` is a `struct fiemap` followed by as many extents as its head states.
        unsafe { ioctl::ioctl(file, Updater::<FIEMAP, Fiemap>::new(&mut map)) }?;
        let mut more = false;
        for extent in map.extents.iter().take(map.head.mapped as usize) {
            let end = extent.logical.saturating_add(extent.length);
            let state = match extent.flags {
                flags if flags & DELAYED != 0 => Extent::Delayed,
                flags if flags & UNWRITTEN != 0 => Extent::Reserved,
                _ => Extent::Written,
            };
            extents.push((extent.logical..end, state));
            more = extent.flags & LAST == 0 && end > start && end < within.end;
            start = end;
        }
        if !more {
            return Ok(extents);
        }
    }
}
