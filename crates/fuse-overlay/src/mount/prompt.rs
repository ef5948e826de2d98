//! Unmounting without paying for what the kernel has cached.
//!
//! Whoever drops a filesystem's last mount waits while the kernel frees its dentries and inodes, about
//! 3 µs for each. By then the mount has left its directory and the FUSE connection has ended. So another
//! process makes the call, and we go on as soon as the mount is gone.

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use host::child;
use nix::mount::MntFlags;
use nix::unistd::Pid;

use super::fusermount;

const INTERVAL: Duration = Duration::from_micros(200);

/// False after any failure, which the ordinary way then meets again and explains.
pub(super) fn unmount(path: &Path, lazy: bool, is_gone: impl Fn() -> bool) -> bool {
    let flags =
        if lazy { MntFlags::MNT_DETACH } else { MntFlags::empty() } | MntFlags::UMOUNT_NOFOLLOW;
    let name = CString::new(path.as_os_str().as_bytes()).ok();
    let helper = name.and_then(|name| child::start_unmounting(&name, flags.bits()).ok());
    let mut status = helper.and_then(|helper| outlast(helper, &is_gone));
    if status == Some(libc::EPERM as u8) {
        status =
            fusermount::start_unmounting(path, lazy).and_then(|helper| outlast(helper, &is_gone));
    }
    status == Some(0)
}

/// The helper's exit status, or 0 once the mount is gone.
fn outlast(helper: Pid, is_gone: impl Fn() -> bool) -> Option<u8> {
    loop {
        std::thread::sleep(INTERVAL);
        match child::try_wait(helper) {
            Ok(Some(status)) => return Some(status),
            _ if is_gone() => return Some(0),
            Ok(None) => {}
            // A caller that ignores SIGCHLD gets no status.
            Err(_) => return None,
        }
    }
}
