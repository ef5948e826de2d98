//! The calls that rustix does not wrap safely. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::ffi::c_uint;
use std::io;
use std::num::NonZeroU32;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use host::OrLog;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::thread::futex;
use rustix::time::{ClockId, Timespec, clock_gettime};

/// `range` must not be empty, which would mean "to the end of the file".
pub fn sync_file_range(file: BorrowedFd, range: &Range<u64>, flags: c_uint) -> io::Result<()> {
    let (offset, length) = (range.start.cast_signed(), (range.end - range.start).cast_signed());
    // SAFETY: the call takes no pointers, and the descriptor is open.
    let status = unsafe { libc::sync_file_range(file.as_raw_fd(), offset, length, flags) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// A futex in the first four bytes of a file, which all processes that map the file share.
///
/// Only the kernel touches the mapping, so a truncated file gives EFAULT and never SIGBUS.
pub(crate) struct FileFutex(NonNull<AtomicU32>);

// SAFETY: the mapping belongs to no thread, and this process neither reads nor writes it.
unsafe impl Send for FileFutex {}
// SAFETY: as above.
unsafe impl Sync for FileFutex {}

impl FileFutex {
    const SIZE: usize = size_of::<AtomicU32>();

    pub fn new(file: BorrowedFd) -> io::Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let address =
            unsafe { mmap(ptr::null_mut(), Self::SIZE, protection, MapFlags::SHARED, file, 0) }?;
        NonNull::new(address.cast()).map(Self).ok_or_else(|| io::ErrorKind::AddrNotAvailable.into())
    }

    /// Sleeps for at most `limit` if the word is `expected`, until one of `groups` is woken.
    pub fn wait(
        &self,
        expected: u32,
        groups: NonZeroU32,
        limit: Duration,
    ) -> rustix::io::Result<()> {
        let limit = Timespec::try_from(limit).map_err(|_| rustix::io::Errno::INVAL)?;
        let deadline = clock_gettime(ClockId::Monotonic) + limit;
        futex::wait_bitset(self.word(), futex::Flags::empty(), expected, Some(&deadline), groups)
    }

    pub fn wake(&self, groups: NonZeroU32) -> rustix::io::Result<usize> {
        futex::wake_bitset(self.word(), futex::Flags::empty(), i32::MAX.cast_unsigned(), groups)
    }

    fn word(&self) -> &AtomicU32 {
        // SAFETY: the mapping is page-aligned and lives as long as `self`. The callers only hand
        // the address to the kernel.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for FileFutex {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `new`, and no borrow of it is left.
        unsafe { munmap(self.0.as_ptr().cast(), Self::SIZE) }.or_debug("unmap the shared budget");
    }
}

/// A shared mapping of a part of a file, which can be neither read nor written.
pub(crate) struct Window {
    address: *mut std::ffi::c_void,
    length: usize,
}

impl Window {
    pub fn map(file: BorrowedFd, range: &Range<u64>) -> io::Result<Self> {
        use rustix::mm::{MapFlags, ProtFlags, mmap};
        let start = range.start - range.start % rustix::param::page_size() as u64;
        let length = usize::try_from(range.end - start).map_err(io::Error::other)?;
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let address = unsafe {
            mmap(std::ptr::null_mut(), length, ProtFlags::empty(), MapFlags::SHARED, file, start)
        }?;
        Ok(Window { address, length })
    }

    pub fn msync(&self) -> io::Result<()> {
        // SAFETY: this is the mapping made in `map`, and the call touches none of its memory.
        Ok(unsafe { rustix::mm::msync(self.address, self.length, rustix::mm::MsyncFlags::SYNC) }?)
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `map`, and nothing refers to it.
        unsafe { rustix::mm::munmap(self.address, self.length) }.or_debug("unmap a part of a file");
    }
}
