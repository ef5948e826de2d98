//! The notifications that are written to the FUSE device by hand.

use std::io;
use std::os::fd::BorrowedFd;

use crate::sys::{Errno, Result, ResultExt, RevocableBuffer};

const STORE_HEADER: usize = 40;

/// Has the kernel queue again every request that was read and not answered.
pub fn resend(device: BorrowedFd<'_>) -> io::Result<()> {
    const NOTIFY_RESEND: u32 = 7;
    let header = [16, NOTIFY_RESEND, 0, 0].map(u32::to_ne_bytes);
    // After an unmount there are none.
    let unmounted = [Errno::NODEV, Errno::PERM, Errno::NOENT, Errno::INVAL];
    rustix::io::write(device, header.as_flattened()).unless(&unmounted)?;
    Ok(())
}

/// Whether the kernel has the inode `id`, as it tells when that inode's attributes are expired.
pub fn has_inode(device: BorrowedFd<'_>, id: u64) -> Result<bool> {
    const NOTIFY_INVAL_INODE: u32 = 2;
    const NO_PAGES: u64 = u64::MAX;
    let header = [40, NOTIFY_INVAL_INODE, 0, 0].map(u32::to_ne_bytes);
    let body = [id, NO_PAGES, 0].map(u64::to_ne_bytes);
    let sent = rustix::io::write(device, &[header.as_flattened(), body.as_flattened()].concat());
    // After an unmount it has none.
    Ok(sent.unless(&[Errno::NOENT, Errno::NODEV])?.is_some())
}

/// Puts the first `length` bytes of `buffer` in the kernel's cache, as the start of the file `id`.
pub fn store(device: BorrowedFd, id: u64, buffer: &RevocableBuffer, length: usize) -> Result<()> {
    buffer.send(device, &store_header(id, 0, length), length)
}

/// Tells the kernel that a file is at least `size` long. The pages must be dropped afterwards.
pub fn store_last_byte(device: BorrowedFd<'_>, id: u64, size: u64, byte: u8) -> Result<()> {
    rustix::io::write(device, &[&store_header(id, size - 1, 1)[..], &[byte]].concat()).map(drop)
}

/// A `fuse_out_header` and a `fuse_notify_store_out`, whose other fields are 0.
fn store_header(id: u64, offset: u64, length: usize) -> [u8; STORE_HEADER] {
    const NOTIFY_STORE: u32 = 4;
    let mut header = [0; STORE_HEADER];
    header[..4].copy_from_slice(&((STORE_HEADER + length) as u32).to_ne_bytes());
    header[4..8].copy_from_slice(&NOTIFY_STORE.to_ne_bytes());
    header[16..24].copy_from_slice(&id.to_ne_bytes());
    header[24..32].copy_from_slice(&offset.to_ne_bytes());
    header[32..36].copy_from_slice(&(length as u32).to_ne_bytes());
    header
}
