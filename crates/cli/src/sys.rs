//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use nix::errno::Errno;
use nix::sched::CloneFlags;
use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::{ForkResult, Pid, fork};
use rustix::fs::Timespec;
use rustix::thread::futex;

/// The system's allocator, which can also give memory to the buffers that fuser reads requests into.
struct Allocator;

#[global_allocator]
static ALLOCATOR: Allocator = Allocator;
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

static HELD_FOR_LIFE: Mutex<Vec<File>> = Mutex::new(Vec::new());

/// Keeps files open, for their locks, until this process and any daemon that it starts have ended.
pub fn hold_for_life(files: Vec<File>) {
    HELD_FOR_LIFE.lock().unwrap_or_else(PoisonError::into_inner).extend(files);
}

pub fn held_for_life() -> Vec<RawFd> {
    let held = HELD_FOR_LIFE.lock().unwrap_or_else(PoisonError::into_inner);
    held.iter().map(File::as_raw_fd).collect()
}

/// Runs `child` in a copy of this process, which must not have started a thread yet.
///
/// `child` gets every descriptor above stderr but `keep` and those of [`hold_for_life`], and its
/// result is the exit status.
pub fn fork_daemon(keep: &[RawFd], child: impl FnOnce(Vec<OwnedFd>) -> u8) -> io::Result<Pid> {
    // SAFETY: with one thread, no lock is held and the child may do anything.
    if let ForkResult::Parent { child } = unsafe { fork() }? {
        return Ok(child);
    }
    exit_with(|| child(take_descriptors(&[keep, &held_for_life()].concat())))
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

/// Runs `body` in a copy of this process, in the given new namespaces. The copy exits with the
/// status that `body` returns, and drops nothing else.
pub fn spawn(namespaces: CloneFlags, body: impl FnOnce() -> u8) -> io::Result<Pid> {
    assert!((CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS).contains(namespaces));
    if std::fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() > 1) {
        return Err(io::Error::other("the process already has threads"));
    }
    let mut body = Some(body);
    let start = Box::new(|| {
        const PANICKED: u8 = 101;
        let outcome = body.take().and_then(|body| catch_unwind(AssertUnwindSafe(body)).ok());
        // Returning would end only this thread.
        std::process::exit(outcome.unwrap_or(PANICKED).into())
    });
    let mut stack = vec![0; 8 << 20];
    // SAFETY: No memory is shared, no other thread exists to hold a lock, and the stack is as large
    // as a main thread's.
    Ok(unsafe { nix::sched::clone(start, &mut stack, namespaces, Some(libc::SIGCHLD)) }?)
}

/// Undoes an inherited "ignore SIGCHLD", under which the kernel discards children's statuses.
pub fn notice_child_exits() -> nix::Result<()> {
    // SAFETY: The default action runs none of our code.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }.map(drop)
}

pub fn with_signal_mask(command: &mut Command, mask: SigSet) -> &mut Command {
    // SAFETY: pthread_sigmask is async-signal-safe, and nothing here allocates.
    unsafe { command.pre_exec(move || Ok(mask.thread_set_mask()?)) }
}

/// Runs `step` between fork and exec. For a process from [`spawn`], which starts no thread.
pub fn before_exec(
    command: &mut Command,
    step: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
) {
    // SAFETY: with one thread, no lock is held at the fork and the child may do anything.
    unsafe { command.pre_exec(step) };
}

/// Switches on the loopback interface of a new network namespace.
pub fn raise_loopback() -> io::Result<()> {
    use rustix::net::{AddressFamily, SocketType, socket};
    let socket = socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    // SAFETY: all zeros are a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    request.ifr_name[..2].copy_from_slice(&b"lo".map(|byte| byte as libc::c_char));
    request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK) as libc::c_short;
    // SAFETY: the request reads one `ifreq`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) })?;
    Ok(())
}

/// Closes the descriptors above stderr, but those that `keep` wants, given their number and
/// whether they survive an exec. For a process from [`spawn`], which never returns to their owners.
pub fn close_inherited(keep: impl Fn(RawFd, bool) -> bool) {
    for fd in open_descriptors() {
        // SAFETY: F_GETFD only reads a flag.
        if !keep(fd, unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0) {
            // SAFETY: it is open, and its owner will neither use nor drop it.
            drop(unsafe { OwnedFd::from_raw_fd(fd) });
        }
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

pub fn raise_descriptor_limit() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    if let Err(errno) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        log::debug!("cannot raise the limit on open files: {errno}");
    }
}

/// Runs `body` in a forked process, which never returns to the stack frames that it has copied.
pub fn exit_with(body: impl FnOnce() -> u8) -> ! {
    let status = catch_unwind(AssertUnwindSafe(body));
    std::process::exit(status.map_or(101, i32::from))
}

/// The descriptors above stderr, but `keep`. For a process inside [`exit_with`], in which nothing
/// else uses or drops them.
pub fn take_descriptors(keep: &[RawFd]) -> Vec<OwnedFd> {
    let taken = open_descriptors().into_iter().filter(|fd| !keep.contains(fd));
    // SAFETY: each is open. Its owners have died, or are in stack frames to which this process never
    // returns, not even by unwinding.
    taken.map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect()
}

pub fn keep_descriptors_on_exec(keep: bool) {
    for fd in open_descriptors() {
        // SAFETY: F_SETFD only sets a flag.
        unsafe { libc::fcntl(fd, libc::F_SETFD, if keep { 0 } else { libc::FD_CLOEXEC }) };
    }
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
/// It is a robust futex, which the kernel marks and wakes when its owner dies.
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
            // Each way in which it ends is a reason to look again.
            futex::wait(&self.owner, futex::Flags::empty(), owner, limit.as_ref())
                .unwrap_or_default();
        }
    }

    /// In the child: wakes the parent, and waits at most `limit` for its [answer](Self::answer).
    pub fn call(&self, limit: Duration) {
        self.owner.fetch_and(!futex::WAITERS, SeqCst);
        futex::wake(&self.owner, futex::Flags::empty(), 1).unwrap_or_default();
        let limit = Timespec::try_from(limit).unwrap_or_default();
        futex::wait(&self.answered, futex::Flags::empty(), 0, Some(&limit)).unwrap_or_default();
    }

    pub fn answer(&self) {
        self.answered.store(1, SeqCst);
        futex::wake(&self.answered, futex::Flags::empty(), 1).unwrap_or_default();
    }
}

/// Mostly one thread serves at a time. A heap for each would cost every mount time and memory.
pub fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes no pointers and does its own locking.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
