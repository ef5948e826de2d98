//! Starting copies of this process, and waiting for them.

use std::io;

use nix::unistd::Pid;
use rustix::process::{WaitOptions, WaitStatus, waitpid};

pub use crate::sys::processes::{exit_with, fork, notice_child_exits, spawn, start_unmounting};

/// The exit code of a process, or 128 plus the signal that ended it.
pub fn shell_status(status: WaitStatus) -> u8 {
    let signalled = || 128 + status.terminating_signal().unwrap_or(0);
    status.exit_status().unwrap_or_else(signalled) as u8
}

pub fn wait(child: Pid) -> io::Result<u8> {
    reap(child, WaitOptions::empty())?.ok_or_else(|| io::Error::other("the child left no status"))
}

/// `None` while the child is running.
pub fn try_wait(child: Pid) -> io::Result<Option<u8>> {
    reap(child, WaitOptions::NOHANG)
}

fn reap(child: Pid, options: WaitOptions) -> io::Result<Option<u8>> {
    let child = rustix::process::Pid::from_raw(child.as_raw());
    let reaped = rustix::io::retry_on_intr(|| waitpid(child, options))?;
    Ok(reaped.map(|(_, status)| shell_status(status)))
}
