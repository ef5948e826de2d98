//! Ending a connection that a killed server still holds.
//!
//! A thread that has the kernel store or drop pages may wait for a request, and not even SIGKILL ends
//! that wait. If no other server comes, its descriptor keeps the connection alive, and all callers hang.

use std::fs;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use fuse_overlay::Mountpoint;
use host::process::{is_zombie, name_of, parent_of};
use host::{Error, Result, mount_table};
use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};

use crate::control::address;

const POLL: Duration = Duration::from_millis(500);

/// Fails every request of the mount `device`, now and from now on. That may also unmount it.
pub fn abort_connection(device: u64) -> Result<()> {
    let control = format!("/sys/fs/fuse/connections/{}/abort", rustix::fs::minor(device));
    let Err(error) = fs::write(&control, "1") else { return Ok(()) };
    // In a user namespace this takes Linux 6.16. A mount that stays busy has been aborted too.
    let force = |entry: &mount_table::Entry| {
        let is_on_top =
            Mountpoint::find(&entry.path).is_ok_and(|top| top.device_number() == device);
        let flags = MntFlags::MNT_FORCE | MntFlags::UMOUNT_NOFOLLOW;
        is_on_top && matches!(umount2(&entry.path, flags), Ok(()) | Err(Errno::EBUSY))
    };
    if mount_table::overlays().iter().filter(|entry| entry.device == device).any(force) {
        return Ok(());
    }
    Err(Error::io("cannot free the callers of a killed daemon", error)
        .remedy(format!("as root, mount fusectl if need be, and write 1 to {control}")))
}

/// Whether the server `pid` has been killed, and has no supervisor to replace it.
pub fn is_orphaned_zombie(pid: u32) -> bool {
    is_zombie(pid) && parent_of(pid).and_then(name_of) != name_of(pid)
}

/// Aborts the connection if `first`, the daemon's first process and our child, is dead along with the
/// server. Returns then, or once `stop` has no sender.
pub fn watch(first: u32, device: u64, stop: &Receiver<()>) {
    // The socket is open for as long as any thread of the server has not ended.
    let is_held = |socket: address::Socket| {
        socket
            .connect()
            .is_ok_and(|it| it.pid.is_some_and(|server| is_zombie(server.cast_unsigned())))
    };
    while stop.recv_timeout(POLL) == Err(RecvTimeoutError::Timeout) {
        if is_zombie(first) && address::own_of_device(device).any(is_held) {
            return abort_connection(device).unwrap_or_else(|error| log::error!("{error}"));
        }
    }
}
