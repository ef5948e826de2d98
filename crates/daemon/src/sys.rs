//! The calls that have no safe wrapper. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicUsize, Ordering::SeqCst};

use nix::errno::Errno;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::Pid;
use rustix::fs::Timespec;
use rustix::thread::futex;

/// A copy of a descriptor that the caller of this program named by its number.
pub fn duplicate(number: RawFd) -> io::Result<OwnedFd> {
    // SAFETY: the kernel checks the number, and the original is left alone.
    let copy = Errno::result(unsafe { libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) })?;
    // SAFETY: the copy is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(copy) })
}

/// Takes over a descriptor of a server that has died. Its copy in this process must be forgotten.
pub fn inherit(number: RawFd) -> Option<OwnedFd> {
    // SAFETY: F_GETFD only reads a flag. The descriptor is open, and its owner is gone.
    unsafe { (libc::fcntl(number, libc::F_GETFD) >= 0).then(|| OwnedFd::from_raw_fd(number)) }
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

/// The user who made the user namespace that our mount namespace belongs to.
pub fn mount_namespace_owner() -> io::Result<u32> {
    let mounts = File::open("/proc/self/ns/mnt")?;
    // SAFETY: the request takes no argument.
    let users = Errno::result(unsafe { libc::ioctl(mounts.as_raw_fd(), libc::NS_GET_USERNS) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    let users = unsafe { OwnedFd::from_raw_fd(users) };
    let mut uid: libc::uid_t = 0;
    // SAFETY: the request stores one `uid_t`.
    Errno::result(unsafe { libc::ioctl(users.as_raw_fd(), libc::NS_GET_OWNER_UID, &raw mut uid) })?;
    Ok(uid)
}

/// Stops sharing the descriptor table, and keeps none of its files. For a process that is going to
/// use no descriptor again.
pub fn leave_descriptor_table() {
    // SAFETY: the descriptors are closed only in a table of our own. If the call fails, they are
    // closed at the exit.
    unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) };
}

/// Passes `signals` on to `receiver`, or with `None` gives them back their default action. Those
/// that are ignored stay so, but for SIGTERM.
pub fn forward_signals(signals: &[Signal], receiver: Option<Pid>) {
    static RECEIVER: AtomicI32 = AtomicI32::new(0);
    extern "C" fn forward(number: libc::c_int) {
        let errno = Errno::last_raw();
        // SAFETY: kill is async-signal-safe, and takes no pointer.
        unsafe { libc::kill(RECEIVER.load(SeqCst), number) };
        Errno::set_raw(errno);
    }
    receiver.inspect(|pid| RECEIVER.store(pid.as_raw(), SeqCst));
    let handler = receiver.map_or(SigHandler::SigDfl, |_| SigHandler::Handler(forward));
    for &which in signals.iter().filter(|&&it| it == Signal::SIGTERM || !is_ignored(it)) {
        // SAFETY: the handler is async-signal-safe. Only SIGKILL and SIGSTOP could be refused.
        unsafe { signal(which, handler) }.ok();
    }
}

/// Memory that a process shares with its child, and that tells it when the child's first thread
/// ends. `waitpid` tells only when the last has.
///
/// The word `owner` is a robust futex, which the kernel marks and wakes when its owner dies.
#[repr(C)]
#[derive(Default)]
pub struct Watch<T> {
    /// A `robust_list_head`, and its one entry.
    list: [AtomicUsize; 4],
    owner: AtomicU32,
    answered: AtomicU32,
    pub shared: T,
}

impl<T: Default + Sync> Watch<T> {
    /// `T` must hold no pointer.
    pub fn new() -> io::Result<&'static Self> {
        use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
        let (size, access) = (size_of::<Self>(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new, large enough, aligned to a page, and never unmapped.
        let watch = unsafe {
            let at = mmap_anonymous(std::ptr::null_mut(), size, access, MapFlags::SHARED)?
                .cast::<Self>();
            at.write(Self::default());
            &*at
        };
        let [head, offset, _pending, entry] = &watch.list;
        let address = |word| std::ptr::from_ref::<AtomicUsize>(word).addr();
        head.store(address(entry), SeqCst);
        entry.store(address(head), SeqCst);
        offset.store(watch.owner.as_ptr().addr() - address(entry), SeqCst);
        Ok(watch)
    }

    /// Like `fork`, but the descriptor table, the current directory and the umask stay shared. This
    /// process must have one thread, and must not close what the child has taken over.
    pub fn fork(&'static self) -> io::Result<Option<Pid>> {
        self.owner.store(futex::WAITERS, SeqCst);
        let flags = libc::c_long::from(libc::CLONE_FILES | libc::CLONE_FS | libc::SIGCHLD);
        let [first, second] = if cfg!(target_arch = "s390x") { [0, flags] } else { [flags, 0] };
        // SAFETY: no memory is shared but this, and with one thread no lock is held.
        let child =
            Errno::result(unsafe { libc::syscall(libc::SYS_clone, first, second, 0, 0, 0) })?;
        if child != 0 {
            return Ok(Some(Pid::from_raw(child as i32)));
        }
        // SAFETY: the list is well-formed and lives for ever, and nothing here uses robust mutexes.
        if unsafe { libc::syscall(libc::SYS_set_robust_list, &self.list, 3 * size_of::<usize>()) }
            == 0
        {
            self.owner.fetch_or(std::process::id(), SeqCst);
        }
        Ok(None)
    }

    /// Returns once the first thread of `child` has ended, or the child has called.
    pub fn wait(&self, child: Pid) {
        use nix::sys::wait::{Id, WaitPidFlag as Wait, WaitStatus, waitid};
        loop {
            let owner = self.owner.load(SeqCst);
            // Until the child owns the futex, nothing would tell of its death.
            let limit =
                (owner == futex::WAITERS).then_some(Timespec { tv_sec: 0, tv_nsec: 5_000_000 });
            let peek = || waitid(Id::Pid(child), Wait::WEXITED | Wait::WNOHANG | Wait::WNOWAIT);
            if owner & (futex::WAITERS | futex::OWNER_DIED) != futex::WAITERS
                || limit.is_some() && peek() != Ok(WaitStatus::StillAlive)
            {
                return;
            }
            // Each way in which the wait ends is a reason to look again.
            futex::wait(&self.owner, futex::Flags::empty(), owner, limit.as_ref()).ok();
        }
    }

    /// In the child: wakes the parent, and waits at most a second for its [answer](Self::answer).
    pub fn call(&self) {
        self.owner.fetch_and(!futex::WAITERS, SeqCst);
        futex::wake(&self.owner, futex::Flags::empty(), 1).ok();
        // An answer and a timeout both end the wait.
        let second = Timespec { tv_sec: 1, tv_nsec: 0 };
        futex::wait(&self.answered, futex::Flags::empty(), 0, Some(&second)).ok();
    }

    pub fn answer(&self) {
        self.answered.store(1, SeqCst);
        futex::wake(&self.answered, futex::Flags::empty(), 1).ok();
    }
}
