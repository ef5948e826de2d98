//! The calls that no safe wrapper offers. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use libc::c_long;
use rustix::ioctl::{self, opcode};
use rustix::mm::{self, MapFlags, MprotectFlags, ProtFlags};

use super::{Errno, Handle, OrLog, Result};

fn outcome(returned: c_long) -> Result<usize> {
    usize::try_from(returned).map_err(|_| super::errno_of(&std::io::Error::last_os_error()))
}

/// Runs `work` on the directory `root`, if that is on `device`. `work` must use no descriptor that
/// it has not opened itself, and must not log.
///
/// The calls of `work` may wait for our own FUSE server. If the process were killed meanwhile, a thread
/// that shared its descriptor of /dev/fuse would keep the connection alive and wait for ever. So
/// they are made by a thread that has none of the process's descriptors.
pub fn on_own_mount<T: Send>(
    root: &Path,
    device: u64,
    work: impl FnOnce(&Handle) -> Result<T> + Send,
) -> Result<T> {
    let apart = || {
        // SAFETY: this closes descriptors in a table that is this thread's alone from here on, and
        // the thread uses only those that it opens below.
        outcome(unsafe {
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_UNSHARE)
        })?;
        let root = Handle::locate(root)?;
        if root.place().stat_cached()?.dev != device {
            return Err(Errno::XDEV);
        }
        work(&root)
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, apart);
        thread.map_err(|error| super::errno_of(&error))?.join().unwrap_or(Err(Errno::IO))
    })
}

/// Freeing fuser's first 16 MiB buffer would teach glibc to serve the next ones from its heap,
/// zeroing, and so occupying, all of each.
pub fn fix_allocator_thresholds() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes no pointers and does its own locking.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// The system's allocator, which can also give memory to the buffers that fuser reads requests into.
/// A daemon that is to restart makes it the global one.
pub struct Allocator;

static POPULATES_BUFFERS: AtomicBool = AtomicBool::new(false);

/// If a server is killed while the kernel copies a request to pages that have no memory yet, that
/// request fails and is not sent again. fuser lets only the allocator at a buffer before its use.
pub fn populate_request_buffers() {
    POPULATES_BUFFERS.store(true, SeqCst);
}

// SAFETY: each method passes its arguments on to `System`, and returns its result.
unsafe impl GlobalAlloc for Allocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: `System` asks the same of the caller as this method does.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `System` asks the same of the caller as this method does.
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: `System` asks the same of the caller as this method does.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        const REQUEST_BUFFER: usize = 16 << 20;
        const LONGEST_REQUEST: usize = (1 << 20) + 8192;
        // SAFETY: `System` asks the same of the caller as this method does.
        let block = unsafe { System.alloc_zeroed(layout) };
        if layout.size() >= REQUEST_BUFFER && !block.is_null() && POPULATES_BUFFERS.load(SeqCst) {
            for offset in (0..LONGEST_REQUEST).step_by(4096) {
                // SAFETY: the byte is within the block, which nobody else has yet, and stays zero.
                unsafe { block.add(offset).write_volatile(0) };
            }
        }
        block
    }
}

/// Makes `old` refer to the same open file as `new`. Its owner keeps it, and must expect that.
pub fn replace_descriptor(old: BorrowedFd<'_>, new: BorrowedFd<'_>) -> Result<()> {
    // SAFETY: both are open, and the number of `old` is open at every moment.
    outcome(unsafe { libc::dup3(new.as_raw_fd(), old.as_raw_fd(), libc::O_CLOEXEC) }.into())
        .map(drop)
}

pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: malloc_trim takes no pointers and does its own locking.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Memory that can be taken away from a call that is sending it.
pub struct RevocableBuffer {
    address: usize,
    capacity: usize,
    /// Held to change the protection, and while the memory is written or borrowed.
    is_revoked: parking_lot::Mutex<bool>,
}

impl RevocableBuffer {
    const USABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

    pub fn new(capacity: usize) -> Result<Self> {
        let anywhere = std::ptr::null_mut();
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let start =
            unsafe { mm::mmap_anonymous(anywhere, capacity, Self::USABLE, MapFlags::PRIVATE) }?;
        Ok(Self { address: start.expose_provenance(), capacity, is_revoked: false.into() })
    }

    fn start(&self) -> *mut libc::c_void {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    /// Reads up to `length` bytes from the start of `file`, and shows them to `look`. Data that is not
    /// in memory is only sent for: the result is short, or EAGAIN. tmpfs knows no such reads.
    pub fn fill<T>(
        &self,
        file: BorrowedFd<'_>,
        length: usize,
        look: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let is_revoked = self.is_revoked.lock();
        if *is_revoked {
            return Err(Errno::FAULT);
        }
        let into = libc::iovec { iov_base: self.start(), iov_len: length.min(self.capacity) };
        let read = |flags: c_long| {
            let (file, start) = (c_long::from(file.as_raw_fd()), c_long::default());
            // SAFETY: the kernel writes within the mapping, to which no reference exists.
            outcome(unsafe {
                libc::syscall(libc::SYS_preadv2, file, &into, 1_usize, start, start, flags)
            })
        };
        let length = match read(libc::RWF_NOWAIT.into()) {
            Err(Errno::OPNOTSUPP) => read(0),
            other => other,
        }?;
        // SAFETY: the bytes are within the mapping. Under the lock they stay readable and unchanged.
        Ok(look(unsafe { std::slice::from_raw_parts(self.start().cast(), length) }))
    }

    /// Puts `data` at the start, and returns its length.
    pub fn copy_from(&self, data: &[u8]) -> Result<usize> {
        let is_revoked = self.is_revoked.lock();
        if *is_revoked || data.len() > self.capacity {
            return Err(Errno::FAULT);
        }
        // SAFETY: the bytes fit in the mapping, which under the lock is writable and not borrowed.
        unsafe { std::ptr::copy_nonoverlapping(data.as_ptr(), self.start().cast(), data.len()) };
        Ok(data.len())
    }

    /// Writes `header` and the first `length` bytes with one call. The bytes start on a page of
    /// their own, so the kernel takes hold of each page only when it comes to copy it.
    pub fn send(&self, to: BorrowedFd<'_>, header: &[u8], length: usize) -> Result<()> {
        let parts = [
            libc::iovec { iov_base: header.as_ptr().cast_mut().cast(), iov_len: header.len() },
            libc::iovec { iov_base: self.start(), iov_len: length.min(self.capacity) },
        ];
        // SAFETY: the kernel only reads the two parts, which outlive the call.
        outcome(unsafe { libc::writev(to.as_raw_fd(), parts.as_ptr(), 2) } as c_long).map(drop)
    }

    /// Makes the calls that use the buffer fail with EFAULT, until it is restored.
    pub fn revoke(&self) -> Result<()> {
        self.protect(MprotectFlags::empty())
    }

    pub fn restore(&self) -> Result<()> {
        self.protect(MprotectFlags::READ | MprotectFlags::WRITE)
    }

    fn protect(&self, access: MprotectFlags) -> Result<()> {
        let mut is_revoked = self.is_revoked.lock();
        // SAFETY: this is our own mapping, and Rust code touches it only under the lock.
        unsafe { mm::mprotect(self.start(), self.capacity, access) }?;
        *is_revoked = access.is_empty();
        Ok(())
    }
}

impl Drop for RevocableBuffer {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `new`, and no call is using it.
        unsafe { mm::munmap(self.start(), self.capacity) }.or_debug("unmap a buffer");
    }
}

/// A memfd, mapped as words that another process may see.
pub struct SharedMemory {
    file: Arc<Handle>,
    start: *mut std::ffi::c_void,
    words: usize,
}

// SAFETY: the mapping belongs to no thread, and is reached only through atomics.
unsafe impl Send for SharedMemory {}

impl SharedMemory {
    /// All zeros. It takes memory only where it is written to.
    pub fn new(words: usize) -> Result<Self> {
        use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
        let file =
            memfd_create("tricklefs-state", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, 8 * words as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK)?;
        Self::open(Handle::adopt(file)?.into())
    }

    pub fn open(file: Arc<Handle>) -> Result<Self> {
        use rustix::fs::{SealFlags, fcntl_get_seals, fstat};
        if !fcntl_get_seals(&file)?.contains(SealFlags::SHRINK) {
            return Err(Errno::INVAL);
        }
        let (words, access) =
            (fstat(&file)?.st_size as usize / 8, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks an address that nothing else has.
        let start = unsafe {
            mm::mmap(std::ptr::null_mut(), 8 * words, access, MapFlags::SHARED, &file, 0)
        }?;
        Ok(Self { file, start, words })
    }
}

impl std::ops::Deref for SharedMemory {
    type Target = [std::sync::atomic::AtomicU64];

    fn deref(&self) -> &Self::Target {
        // SAFETY: the mapping is aligned, has this size until the drop, and its file cannot shrink.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.words) }
    }
}

impl std::os::fd::AsFd for SharedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: nothing borrows the mapping any more. Unmapping all of one cannot fail.
        unsafe { rustix::mm::munmap(self.start, 8 * self.words) }.or_debug("unmap the saved state");
    }
}

/// Frees a passthrough file's id, which is registered with the FUSE device.
pub fn close_backing(device: BorrowedFd<'_>, id: u32) -> Result<()> {
    const BACKING_CLOSE: ioctl::Opcode = opcode::write::<u32>(229, 2);
    // SAFETY: FUSE_DEV_IOC_BACKING_CLOSE reads one `u32`.
    unsafe { ioctl::ioctl(device, ioctl::Setter::<BACKING_CLOSE, u32>::new(id)) }
}

/// A reply that can name a passthrough file.
pub trait BackingReply {
    /// The id must be open, and dropping the result closes it.
    fn adopt_backing(&self, id: u32) -> fuser::BackingId;
}

impl BackingReply for fuser::ReplyOpen {
    fn adopt_backing(&self, id: u32) -> fuser::BackingId {
        // SAFETY: no memory depends on the id. The kernel refuses an open that names a wrong one.
        unsafe { self.wrap_backing(id) }
    }
}

impl BackingReply for fuser::ReplyCreate {
    fn adopt_backing(&self, id: u32) -> fuser::BackingId {
        // SAFETY: as above.
        unsafe { self.wrap_backing(id) }
    }
}

#[cfg(test)]
pub fn duplicate(number: std::os::fd::RawFd) -> Result<std::os::fd::OwnedFd> {
    // SAFETY: the kernel checks the number, and the original is left alone.
    let copy = outcome(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) }.into())?;
    // SAFETY: the copy is new, so nothing else owns it.
    Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(copy as i32) })
}
