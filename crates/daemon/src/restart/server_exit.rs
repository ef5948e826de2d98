//! Telling when a dying server can do no more harm.
//!
//! A thread that has the kernel write or drop cached pages waits for requests, and not even SIGKILL
//! ends that wait. Such a process exits only once the next server has answered them.

use std::fs;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;

const POLL: Duration = Duration::from_micros(250);
/// How long to wait for threads of which /proc tells nothing.
const PATIENCE: Duration = Duration::from_secs(2);
/// The calls in which a thread may wait for the mount or long for the disk, and changes no file.
const HARMLESS: [libc::c_long; 10] = [
    libc::SYS_writev,
    libc::SYS_open_tree,
    libc::SYS_statx,
    libc::SYS_openat2,
    libc::SYS_close,
    libc::SYS_fsync,
    libc::SYS_fdatasync,
    libc::SYS_fstatfs,
    libc::SYS_syncfs,
    libc::SYS_sync_file_range,
];

pub enum Exit {
    Status(u8),
    Signal(Signal),
}

enum Threads {
    Harmless,
    Busy,
    Unknown,
}

/// Waits for a server whose first thread has ended, and reaps earlier ones that were left waiting.
pub fn wait(server: Pid) -> Exit {
    let start = Instant::now();
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::Exited(pid, status)) if pid == server => {
                return Exit::Status(status as u8);
            }
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == server => {
                return Exit::Signal(signal);
            }
            Ok(WaitStatus::StillAlive) => {}
            Ok(_) => continue,
            // A signal that nix has no name for.
            Err(_) => return Exit::Signal(Signal::SIGKILL),
        }
        let waited = start.elapsed();
        match (waited > 8 * POLL).then(|| threads(server)) {
            Some(Threads::Harmless) => return exit_of_first_thread(server),
            Some(Threads::Unknown) if waited > PATIENCE => return exit_of_first_thread(server),
            _ => std::thread::sleep(POLL.max(waited / 16).min(100 * POLL)),
        }
    }
}

fn threads(server: Pid) -> Threads {
    let Ok(threads) = fs::read_dir(format!("/proc/{server}/task")) else { return Threads::Unknown };
    // With no other thread left, the first is about to be reaped.
    let mut verdict = Threads::Busy;
    for thread in threads.flatten().filter(|it| it.file_name() != *server.to_string()) {
        let Ok(call) = fs::read_to_string(thread.path().join("syscall")) else {
            return Threads::Unknown;
        };
        match call.split(' ').next().and_then(|number| number.parse().ok()) {
            Some(number) if HARMLESS.contains(&number) => verdict = Threads::Harmless,
            _ => return Threads::Busy,
        }
    }
    verdict
}

/// The last field of its `stat` is the status, for those who may read it.
fn exit_of_first_thread(server: Pid) -> Exit {
    let stat = fs::read_to_string(format!("/proc/{server}/stat")).ok();
    let status = stat.and_then(|stat| stat.split_whitespace().last()?.parse().ok());
    match status.map(|status| WaitStatus::from_raw(server, status)) {
        Some(Ok(WaitStatus::Signaled(_, signal, _))) => Exit::Signal(signal),
        Some(Ok(WaitStatus::Exited(_, status @ 1..))) => Exit::Status(status as u8),
        _ => Exit::Signal(Signal::SIGKILL),
    }
}

/// Ends the mount's connection if a dead server's thread still holds it, as then our exit would not.
pub fn free_callers(device: u64) {
    let is_held = waitpid(None, Some(WaitPidFlag::WNOHANG)) == Ok(WaitStatus::StillAlive);
    let is_mounted = || host::mount_table::overlays().iter().any(|entry| entry.device == device);
    if is_held
        && is_mounted()
        && let Err(error) = crate::abort::abort_connection(device)
    {
        log::error!("{error}");
    }
}
