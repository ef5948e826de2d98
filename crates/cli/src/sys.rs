//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{ForkResult, Pid, fork};

/// Runs `child` in a copy of this process, which must not have started a thread yet.
///
/// `child` gets every descriptor above stderr but `keep`, and its result is the exit status.
pub fn fork_daemon(keep: RawFd, child: impl FnOnce(Vec<OwnedFd>) -> u8) -> io::Result<Pid> {
    // SAFETY: with one thread, no lock is held and the child may do anything.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        return Ok(child);
    }
    let inherited = open_descriptors().into_iter().filter(|&fd| fd != keep);
    // SAFETY: each is open. Its owners are in stack frames to which this process never returns,
    // not even by unwinding.
    let inherited = inherited.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect();
    let status = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| child(inherited)));
    std::process::exit(status.map_or(101, i32::from))
}

fn open_descriptors() -> Vec<RawFd> {
    let mut candidates: Vec<RawFd> = match std::fs::read_dir("/proc/self/fd") {
        Ok(list) => {
            list.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect()
        }
        Err(_) => (0..1024).collect(),
    };
    // SAFETY: F_GETFD only reads a flag. It weeds out the listing's own descriptor.
    candidates.retain(|&fd| fd > 2 && unsafe { libc::fcntl(fd, libc::F_GETFD) } >= 0);
    candidates
}

/// A copy of a descriptor that the caller of this program named by its number.
pub fn duplicate(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the kernel checks the number, and the original is left alone.
    let copy = Errno::result(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) })?;
    // SAFETY: the copy is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

pub fn ignore_signal(which: Signal) -> io::Result<()> {
    // SAFETY: no handler is installed.
    unsafe { signal(which, SigHandler::SigIgn) }?;
    Ok(())
}

pub fn is_ignored(which: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::uninit();
    // SAFETY: without a new action the call only fills `action`, which is read only after success.
    unsafe {
        libc::sigaction(which as libc::c_int, std::ptr::null(), action.as_mut_ptr()) == 0
            && action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}
