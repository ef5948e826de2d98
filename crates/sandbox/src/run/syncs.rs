//! Making sync(2) and syncfs(2) barriers for the command, where the kernel does not pass them on.
//!
//! Init installs a seccomp filter that holds these calls. The process outside gets its listener, asks
//! the daemon for a barrier, and then lets the call go on or fails it.

use std::io::{self, ErrorKind};
use std::mem::offset_of;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::thread::Builder;

use daemon::client::{self, Request};
use fuse_overlay::{Mountpoint, State};
use host::fs::Handle;
use host::{Error, OrLog, Result};
use libc::{seccomp_data, seccomp_notif, sock_filter};
use rustix::event::{PollFd, PollFlags, poll};
use terminal::output;

use crate::sys::{self, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Call {
    Sync,
    Syncfs,
    /// Only where it asks for a listener, of which a process can have one.
    Seccomp,
}

const X32: u32 = 0x4000_0000;
/// Each AUDIT_ARCH, with its numbers for the calls above. A machine may run programs of several.
const NUMBERS: [(u32, [u32; 3]); 9] = [
    (0xc000_003e, [162, 306, 317]),                   // x86-64
    (0xc000_003e, [X32 | 162, X32 | 306, X32 | 317]), // x32
    (0x4000_0003, [36, 344, 354]),                    // i386
    (0xc000_00b7, [81, 267, 277]),                    // AArch64
    (0x4000_0028, [36, 373, 383]),                    // ARM
    (0xc000_00f3, [81, 267, 277]),                    // RISC-V
    (0xc000_0102, [81, 267, 277]),                    // LoongArch
    (0xc000_0015, [36, 348, 358]),                    // POWER
    (0x8000_0016, [36, 338, 348]),                    // s390x
];

fn calls() -> impl Iterator<Item = (u32, u32, Call)> {
    let of_arch = |(arch, numbers): (u32, [u32; 3])| {
        numbers
            .into_iter()
            .zip([Call::Sync, Call::Syncfs, Call::Seccomp])
            .map(move |(number, call)| (arch, number, call))
    };
    NUMBERS.into_iter().flat_map(of_arch)
}

/// The kernel works out beforehand that every other call is allowed, so none of them runs this.
fn filter() -> Vec<sock_filter> {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_LD, BPF_RET};
    let step =
        |code: u32, k: u32, jf: usize| sock_filter { code: code as u16, jt: 0, jf: jf as u8, k };
    let load = |offset: usize| step(BPF_LD | BPF_ABS, offset as u32, 0);
    let flags =
        offset_of!(seccomp_data, args) + 8 + if cfg!(target_endian = "big") { 4 } else { 0 };
    let mut program = Vec::new();
    for (arch, number, call) in calls() {
        let mut then = vec![step(BPF_RET, libc::SECCOMP_RET_USER_NOTIF, 0)];
        if call == Call::Seccomp {
            let wants_listener =
                step(BPF_JMP | BPF_JSET, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as u32, 1);
            then.splice(..0, [load(flags), wants_listener]);
        }
        program.extend([
            load(offset_of!(seccomp_data, arch)),
            step(BPF_JMP | BPF_JEQ, arch, 2 + then.len()),
        ]);
        program.extend([
            load(offset_of!(seccomp_data, nr)),
            step(BPF_JMP | BPF_JEQ, number, then.len()),
        ]);
        program.extend(then);
    }
    program.push(step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    program
}

/// Holds the calls of this thread and of all that it starts, and returns the listener.
pub fn hold_syncs() -> Result<OwnedFd> {
    sys::install_filter(&filter()).map_err(|error| {
        let remedy = match error.kind() {
            ErrorKind::ResourceBusy => "the container around this one has the only listener",
            _ => "use a kernel and a container that allow seccomp filters",
        };
        Error::io("sync and syncfs are no barriers in a run, which gets no seccomp listener", error)
            .remedy(remedy)
    })
}

pub struct Listener {
    socket: OwnedFd,
    mountpoint: PathBuf,
    device: u64,
    warned_of_listener: Once,
    warned_of_error: Once,
}

impl Listener {
    /// Answers on threads of its own, until the last process inside is gone.
    pub fn start(socket: OwnedFd, mountpoint: &Path) -> Result<()> {
        let (device, mountpoint) =
            (Mountpoint::find(mountpoint)?.device_number(), mountpoint.into());
        let listener = Arc::new(Self {
            socket,
            mountpoint,
            device,
            warned_of_listener: Once::new(),
            warned_of_error: Once::new(),
        });
        Builder::new().spawn(move || listener.listen().or_log("hold sync and syncfs"))?;
        Ok(())
    }

    fn listen(self: Arc<Self>) -> io::Result<()> {
        loop {
            let mut watched = [PollFd::new(&self.socket, PollFlags::IN)];
            rustix::io::retry_on_intr(|| poll(&mut watched, None))?;
            if !watched[0].revents().contains(PollFlags::IN) {
                return Ok(());
            }
            // Any signal can end a call that has not been received, so none waits for another.
            let Some(held) = sys::receive_call(self.socket.as_fd())? else { continue };
            let own = self.clone();
            if Builder::new().spawn(move || own.answer(&held)).is_err() {
                self.answer(&held);
            }
        }
    }

    fn answer(&self, held: &seccomp_notif) {
        let seccomp_data { arch, nr, args, .. } = held.data;
        let call = calls().find(|it| (it.0, it.1) == (arch, nr.cast_unsigned())).map(|it| it.2);
        let verdict = match call {
            // The real call would wait for every disk of the machine.
            Some(Call::Sync) => {
                self.barrier();
                // Only a file can be synced, and sync tells of no error.
                [io::stdout().as_fd(), io::stderr().as_fd()]
                    .into_iter()
                    .for_each(|it| _ = rustix::fs::fsync(it));
                Verdict::Return
            }
            Some(Call::Syncfs) if self.may_be_ours(held.pid, args[0] as i32) && !self.barrier() => {
                Verdict::Fail(libc::EIO)
            }
            // Without a program, the call only tries whether the kernel knows the flag.
            Some(Call::Seccomp) if args[2] != 0 => {
                let remedy = "start the run with --no-seccomp";
                self.warned_of_listener.call_once(|| {
                    output::warn(format!(
                        "a program cannot have the seccomp listener that it asks for; {remedy}"
                    ))
                });
                Verdict::Continue
            }
            _ => Verdict::Continue,
        };
        // The caller may have been killed meanwhile.
        sys::answer_call(self.socket.as_fd(), held.id, verdict).or_debug("answer a held call");
    }

    fn may_be_ours(&self, thread: u32, descriptor: i32) -> bool {
        let file = Handle::locate(format!("/proc/{thread}/fd/{descriptor}").as_ref());
        file.and_then(|file| file.place().stat_cached())
            .map_or(true, |stat| stat.dev == self.device)
    }

    /// Returns whether all changes so far are durable.
    fn barrier(&self) -> bool {
        let synced = loop {
            match client::reach(&self.mountpoint).and_then(|it| it.ask::<State>(&Request::Sync)) {
                // Like any other call on the mount, this waits for a server that is stopped or away.
                Err(error) if error.kind() == host::ErrorKind::TimedOut => {}
                outcome => break outcome,
            }
        };
        synced.inspect_err(|error| self.warned_of_error.call_once(|| output::warn(error))).is_ok()
    }
}

#[test]
fn the_table_has_the_numbers_of_this_machine() {
    let native = [libc::SYS_sync, libc::SYS_syncfs, libc::SYS_seccomp].map(|number| number as u32);
    assert!(NUMBERS.iter().any(|(_, numbers)| *numbers == native));
}
