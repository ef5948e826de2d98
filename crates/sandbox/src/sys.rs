//! The calls that have no safe wrapper. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::signal::SigSet;

pub fn unblock_before_exec(command: &mut Command, signals: SigSet) {
    // SAFETY: pthread_sigmask is async-signal-safe, and nothing here allocates.
    unsafe { command.pre_exec(move || Ok(signals.thread_unblock()?)) };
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

fn seccomp(filter: &[libc::sock_filter], flags: libc::c_ulong) -> nix::Result<libc::c_long> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut() };
    // The filter guards nothing, so it is no reason to slow the processor down.
    let (mode, flags) =
        (libc::SECCOMP_SET_MODE_FILTER, flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
    // SAFETY: the kernel only reads the program, which outlives the call.
    Errno::result(unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &program) })
}

/// That takes CAP_SYS_ADMIN.
pub fn install_filter(filter: &[libc::sock_filter]) -> io::Result<()> {
    Ok(seccomp(filter, 0).map(drop)?)
}

pub fn install_filter_with_listener(filter: &[libc::sock_filter]) -> io::Result<OwnedFd> {
    let (flags, install) = (libc::SECCOMP_FILTER_FLAG_NEW_LISTENER, |flags| seccomp(filter, flags));
    // From Linux 5.19 on, only a fatal signal ends a call that the listener has received.
    let listener = match install(flags | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV) {
        Err(Errno::EINVAL) => install(flags),
        other => other,
    }?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(listener as RawFd) })
}

/// `None` if the caller has stopped waiting.
pub fn receive_call(listener: BorrowedFd<'_>) -> io::Result<Option<libc::seccomp_notif>> {
    // SAFETY: all zeros are a valid `seccomp_notif`, and the kernel wants them.
    let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    // SAFETY: the request fills one `seccomp_notif`.
    let received =
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) };
    match Errno::result(received) {
        Err(Errno::ENOENT | Errno::EINTR) => Ok(None),
        other => Ok(other.map(|_| Some(call))?),
    }
}

/// What becomes of a call that a seccomp filter has held.
pub enum Verdict {
    /// The kernel makes it.
    Continue,
    /// It returns 0 without being made.
    Return,
    Fail(i32),
}

pub fn answer_call(listener: BorrowedFd<'_>, id: u64, verdict: Verdict) -> nix::Result<()> {
    let (error, flags) = match verdict {
        Verdict::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        Verdict::Return => (0, 0),
        Verdict::Fail(errno) => (-errno, 0),
    };
    let answer = libc::seccomp_notif_resp { id, val: 0, error, flags };
    // SAFETY: the request reads one `seccomp_notif_resp`.
    Errno::result(unsafe {
        libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer)
    })
    .map(drop)
}
