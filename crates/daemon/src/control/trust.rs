//! Who may give a daemon orders, and whose daemon a command believes.
//!
//! Any user can listen on a control socket and claim anything, so these rules rest on what the
//! kernel says: a peer's uid, a mount's owner, and a directory's.

use std::path::Path;

use host::mount_table::{self, Entry};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::process::{Uid, geteuid};
use rustix::thread::set_thread_res_uid;

use crate::sys;

pub fn is_us(uid: u32) -> bool {
    uid == geteuid().as_raw()
}

/// Whether a peer is the daemon's own user, or root of its user namespace.
pub fn may_command(uid: u32) -> bool {
    (uid == 0 || is_us(uid)) && !may_be_unmapped(uid)
}

/// Every user whom a namespace does not map appears there under one id, the real root included.
fn may_be_unmapped(uid: u32) -> bool {
    host::ids::in_user_namespace() && uid == host::process::Owner::overflow().uid
}

/// Runs `action` with `uid` as this thread's effective user, if we are allowed to.
///
/// Root connects to a user's daemon in this way. The daemon then knows its peer even inside a user
/// namespace, and a symlink in the user's directory cannot borrow root's name.
pub fn as_user<T>(uid: u32, action: impl FnOnce() -> T) -> rustix::io::Result<T> {
    let own = geteuid();
    if uid == own.as_raw() || set_thread_res_uid(None, Uid::from_raw(uid), None).is_err() {
        return Ok(action());
    }
    let outcome = action();
    set_thread_res_uid(None, own, None).map(|()| outcome)
}

/// Whether a daemon of `uid` may speak for a mount of our namespace.
pub fn may_serve(uid: u32, mount: &Entry) -> bool {
    // In a user's mount namespace the table has the ids of that user's namespace.
    is_us(uid)
        || mount.owner() == Some(uid)
        || sys::mount_namespace_owner().is_ok_and(|it| it == uid)
}

/// Whether `uid` decides what `path` means in any case, by owning a directory on the way.
pub fn owns_path(uid: u32, path: &Path) -> bool {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT;
    let owner = |at| statx(CWD, at, flags, StatxFlags::UID).map(|found| found.stx_uid);
    is_us(uid) || path.ancestors().any(|at| owner(at) == Ok(uid))
}

/// Whether the kernel confirms that process `pid` has the overlay `device` mounted at `path`.
pub fn has_mounted(pid: i32, device: u64, path: &Path) -> bool {
    let is_it = |entry: &Entry| entry.is_overlay() && entry.device == device && entry.path == path;
    mount_table::of_process(pid).is_ok_and(|table| table.iter().any(is_it))
}
