//! The tests' only `unsafe` code.

#![allow(unsafe_code)]

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::fd::FromRawFd;
use std::{io, ptr};

use rustix::mm::{MapFlags, MsyncFlags, ProtFlags};

/// A mapping of the start of a file. It hands out no reference, since others may change the bytes.
pub struct Mapping {
    start: *mut u8,
    length: usize,
    writable: bool,
}

impl Mapping {
    pub fn shared(file: &File, length: usize) -> Self {
        Self::new(file, length, true, MapFlags::SHARED)
    }

    pub fn read_only(file: &File, length: usize) -> Self {
        Self::new(file, length, false, MapFlags::SHARED)
    }

    pub fn private(file: &File, length: usize) -> Self {
        Self::new(file, length, true, MapFlags::PRIVATE)
    }

    fn new(file: &File, length: usize, writable: bool, flags: MapFlags) -> Self {
        let protection =
            if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start =
            unsafe { rustix::mm::mmap(ptr::null_mut(), length, protection, flags, file, 0) };
        Self { start: start.expect("mapping the file").cast(), length, writable }
    }

    pub fn load(&self, offset: usize, length: usize) -> String {
        assert!(offset + length <= self.length);
        let mut bytes = vec![0; length];
        // SAFETY: the range lies in the mapping, and `bytes` has room for it.
        unsafe { ptr::copy_nonoverlapping(self.start.add(offset), bytes.as_mut_ptr(), length) };
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn store(&self, offset: usize, text: &str) {
        assert!(self.writable && offset + text.len() <= self.length);
        // SAFETY: the range lies in the mapping, which is writable.
        unsafe { ptr::copy_nonoverlapping(text.as_ptr(), self.start.add(offset), text.len()) };
    }

    pub fn sync(&self) {
        // SAFETY: this is the range that `new` mapped.
        unsafe { rustix::mm::msync(self.start.cast(), self.length, MsyncFlags::SYNC) }.unwrap();
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped, and nothing refers to it.
        unsafe { rustix::mm::munmap(self.start.cast(), self.length) }.unwrap();
    }
}

/// The size that the kernel reports for one xattr's value, or for the list of names, given no buffer.
pub fn xattr_size(path: &CStr, name: Option<&CStr>) -> isize {
    match name {
        // SAFETY: both strings end in NUL, and a size of 0 keeps the kernel from writing.
        Some(name) => unsafe { libc::lgetxattr(path.as_ptr(), name.as_ptr(), ptr::null_mut(), 0) },
        // SAFETY: as above.
        None => unsafe { libc::llistxattr(path.as_ptr(), ptr::null_mut(), 0) },
    }
}

/// Writes out and forgets all that the kernel has cached of a block device.
pub fn drop_device_cache(device: &File) {
    const BLKFLSBUF: libc::Ioctl = libc::_IO(0x12, 97);
    // SAFETY: the request takes no argument.
    let outcome = unsafe { libc::ioctl(device.as_raw_fd(), BLKFLSBUF, 0) };
    assert_eq!(outcome, 0, "{}", io::Error::last_os_error());
}

/// A `struct file_handle`, which names a file without a path.
#[derive(Debug, PartialEq, Eq)]
#[repr(C)]
pub struct FileHandle {
    length: u32,
    kind: i32,
    bytes: [u8; 32],
}

impl FileHandle {
    pub fn of(path: &CStr) -> Self {
        let (mut handle, mut mount) = (Self { length: 32, kind: 0, bytes: [0; 32] }, 0_i32);
        let (call, here) = (libc::SYS_name_to_handle_at, libc::AT_FDCWD);
        // SAFETY: the path ends in NUL, and the handle has room for the length that it states.
        let done =
            unsafe { libc::syscall(call, here, path.as_ptr(), &raw mut handle, &raw mut mount, 0) };
        assert_eq!(done, 0);
        handle
    }

    /// On the mount of the current directory.
    pub fn open(&self) -> std::io::Result<File> {
        // SAFETY: the kernel only reads the handle.
        owned(unsafe { libc::syscall(libc::SYS_open_by_handle_at, libc::AT_FDCWD, self, 0) })
    }
}

fn owned(returned: libc::c_long) -> std::io::Result<File> {
    if returned < 0 {
        return Err(std::io::Error::last_os_error());
    }
    // SAFETY: the callers pass a descriptor that the kernel has just made.
    Ok(unsafe { File::from_raw_fd(returned as i32) })
}

/// A detached copy of the mount at `path`, with the id mapping of the user namespace `namespace`.
pub fn id_mapped_mount(path: &CStr, namespace: &File) -> std::io::Result<File> {
    const OPEN_TREE_CLONE: u32 = 1;
    const MOUNT_ATTR_IDMAP: u64 = 0x10_0000;
    // SAFETY: the path ends in NUL.
    let tree = owned(unsafe {
        libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, path.as_ptr(), OPEN_TREE_CLONE)
    })?;
    let attributes = [MOUNT_ATTR_IDMAP, 0, 0, namespace.as_raw_fd() as u64];
    let (call, fd, size) = (libc::SYS_mount_setattr, tree.as_raw_fd(), size_of_val(&attributes));
    // SAFETY: `attributes` has the layout of `struct mount_attr`, and `size` is its size.
    let done = unsafe {
        libc::syscall(call, fd, c"".as_ptr(), libc::AT_EMPTY_PATH, attributes.as_ptr(), size)
    };
    if done == 0 { Ok(tree) } else { Err(std::io::Error::last_os_error()) }
}
