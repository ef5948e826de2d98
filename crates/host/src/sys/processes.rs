//! Copies of this process, and the descriptors that they inherit.

use std::ffi::CStr;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::sched::CloneFlags;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{ForkResult, Pid};

const PANICKED: u8 = 101;

/// Runs `body` in a copy of this process, which must not have started a thread yet. The copy exits
/// with the status that `body` returns.
pub fn fork(body: impl FnOnce() -> u8) -> io::Result<Pid> {
    // SAFETY: with one thread, no lock is held and the child may do anything.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => exit_with(body),
    }
}

/// Like [`fork`], in the given new namespaces.
pub fn spawn(namespaces: CloneFlags, body: impl FnOnce() -> u8) -> io::Result<Pid> {
    assert!((CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS).contains(namespaces));
    if std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() > 1) {
        return Err(io::Error::other("the process already has threads"));
    }
    let mut body = Some(body);
    let start = Box::new(|| exit_with(|| body.take().map_or(PANICKED, |body| body())));
    let mut stack = vec![0; 8 << 20];
    // SAFETY: No memory is shared, no other thread exists to hold a lock, and the stack is as large
    // as a main thread's.
    Ok(unsafe { nix::sched::clone(start, &mut stack, namespaces, Some(libc::SIGCHLD)) }?)
}

/// Starts a process that calls umount2(2), and exits with its error number. The process has none of
/// our descriptors, and may outlive us. It may be started from any thread.
pub fn start_unmounting(path: &CStr, flags: libc::c_int) -> io::Result<Pid> {
    // SAFETY: the child makes only system calls, which need no lock and no memory, and never returns.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child),
        // SAFETY: both paths end in NUL, and nothing uses a descriptor afterwards.
        ForkResult::Child => unsafe {
            let has_failed = libc::syscall(libc::SYS_close_range, 0, u32::MAX, 0) != 0
                || libc::chdir(c"/".as_ptr()) != 0
                || libc::umount2(path.as_ptr(), flags) != 0;
            libc::_exit(if has_failed { nix::errno::Errno::last_raw() } else { 0 })
        },
    }
}

/// Undoes an inherited "ignore SIGCHLD", under which the kernel discards children's statuses.
pub fn notice_child_exits() -> nix::Result<()> {
    // SAFETY: The default action runs none of our code.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }.map(drop)
}

/// Runs `body` in a forked process, which never returns to the stack frames that it has copied.
pub fn exit_with(body: impl FnOnce() -> u8) -> ! {
    std::process::exit(catch_unwind(AssertUnwindSafe(body)).unwrap_or(PANICKED).into())
}

/// Each descriptor above stderr, and whether it survives an exec.
fn open_descriptors() -> Vec<(RawFd, bool)> {
    let candidates: Vec<RawFd> = match std::fs::read_dir("/proc/self/fd") {
        Ok(list) => {
            list.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect()
        }
        Err(_) => (0..1024).collect(),
    };
    // SAFETY: F_GETFD only reads a flag. It also weeds out the listing's own descriptor.
    let flagged = candidates.into_iter().map(|fd| (fd, unsafe { libc::fcntl(fd, libc::F_GETFD) }));
    let open = flagged.filter(|&(fd, flags)| fd > 2 && flags >= 0);
    open.map(|(fd, flags)| (fd, flags == 0)).collect()
}

/// The descriptors above stderr but those that `keep` wants, given their number and whether they
/// survive an exec. For a process inside [`exit_with`], in which nothing else uses or drops them.
pub fn take_descriptors(keep: impl Fn(RawFd, bool) -> bool) -> Vec<OwnedFd> {
    let taken = open_descriptors().into_iter().filter(|&(fd, survives)| !keep(fd, survives));
    // SAFETY: each is open. Its owners have died, or are in stack frames to which this process never
    // returns, not even by unwinding.
    taken.map(|(fd, _)| unsafe { OwnedFd::from_raw_fd(fd) }).collect()
}

pub fn keep_descriptors_on_exec(keep: bool) {
    for (fd, _) in open_descriptors() {
        // SAFETY: F_SETFD only sets a flag.
        unsafe { libc::fcntl(fd, libc::F_SETFD, if keep { 0 } else { libc::FD_CLOEXEC }) };
    }
}

/// Keeps glibc from reserving 64 MiB of address space for each thread's heap.
pub fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes no pointers and does its own locking.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
