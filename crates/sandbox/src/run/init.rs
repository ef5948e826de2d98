//! Process 1 of the new PID namespace: starts the command, passes signals to it and reaps orphans.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use host::namespace::Ids;
use host::{Context, Error, Result, child};
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::WaitOptions;
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};
use terminal::output;

use super::program::Program;
use super::root::{self, Network};
use super::syncs::hold_syncs;
use crate::sys;

/// Sent four times: the overlay is mounted, it is init's root, the command may start, and it has.
pub const GO: u8 = 0;
/// In place of the last [`GO`].
const NOT_STARTED: u8 = 1;
/// A failure of our own, as env(1) and docker report it. Lower statuses are the command's.
pub const FAILED: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;

pub struct Init<'a> {
    pub program: &'a Program,
    /// Where the overlay is mounted by the time of the first [`GO`].
    pub root: &'a Path,
    /// The only directories that can be changed, unless there are none.
    pub writable: &'a [PathBuf],
    pub network: Network,
    pub ids: Ids,
    /// The signal mask that `tricklefs` was started with.
    pub mask: SigSet,
    /// Takes the place of standard input.
    pub input: Option<&'a File>,
    /// Init begins by sending a [`GO`] with a seccomp listener, or without if it gets none.
    pub holds_syncs: bool,
}

impl Init<'_> {
    /// Returns the exit status of the command, as a shell would report it.
    ///
    /// After the [`GO`]s, each byte on `channel` is a signal: one to pass on, or one that has
    /// stopped the command.
    pub fn main(self, channel: UnixStream) -> u8 {
        status_of(self.run(&channel))
    }

    fn run(&self, mut channel: &UnixStream) -> Result<u8> {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if let Some(input) = self.input {
            rustix::stdio::dup2_stdin(input)?;
        }
        close_descriptors_to_outside(channel.as_raw_fd());
        if self.holds_syncs {
            let listener = hold_syncs().inspect_err(|error| output::warn(error)).ok();
            host::descriptors::send(channel, &[GO], listener.as_ref().map(AsFd::as_fd).as_slice())?;
        }
        await_go(channel)?;
        let _terminal = root::enter(self.root, self.ids, self.network)?;
        self.program.make_directory()?;
        root::restrict_writes(self.writable)?;
        let mut command = self.program.command(self.writable)?;
        self.hide_own_files()?;
        channel.write_all(&[GO])?;
        await_go(channel)?;

        let flags = nix::sys::signalfd::SfdFlags::SFD_CLOEXEC;
        let exits = SignalFd::with_flags(&Signal::SIGCHLD.into(), flags)?;
        let spawned = sys::with_signal_mask(&mut command, self.mask).spawn();
        channel.write_all(&[if spawned.is_ok() { GO } else { NOT_STARTED }])?;
        match spawned {
            Ok(child) => supervise(Pid::from_raw(child.id().cast_signed()), &exits, channel),
            Err(error) => Ok(report_not_started(command.get_program(), error)),
        }
    }

    /// /proc/1/exe and /proc/1/map_files lead to originals.
    fn hide_own_files(&self) -> Result<()> {
        prctl::set_dumpable(false)?;
        // In a user namespace of our own making, the capability does not reach this process anyway.
        if matches!(self.ids, Ids::All | Ids::Inherited) {
            remove_capability_from_bounding_set(CapabilitySet::SYS_PTRACE)
                .context("cannot drop CAP_SYS_PTRACE")?;
        }
        Ok(())
    }
}

pub fn status_of(outcome: Result<u8>) -> u8 {
    outcome.inspect_err(|error| output::error(error)).unwrap_or(FAILED)
}

fn await_go(mut channel: &UnixStream) -> Result<()> {
    channel.read_exact(&mut [GO]).context("the serving process is gone")
}

fn supervise(command: Pid, exits: &SignalFd, mut channel: &UnixStream) -> Result<u8> {
    loop {
        let [signalled, exited] = wait_readable([channel, exits])?;
        if signalled {
            let mut signal = [0];
            if channel.read(&mut signal)? == 0 {
                return Ok(FAILED);
            }
            kill(command, Signal::try_from(i32::from(signal[0]))?)?;
        }
        if exited {
            exits.read_signal()?;
            while let Some((child, status)) =
                rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED)?
            {
                if child.as_raw_pid() != command.as_raw() {
                    continue;
                }
                match status.stopping_signal() {
                    Some(signal) => channel.write_all(&[signal as u8])?,
                    None => return Ok(child::shell_status(status)),
                }
            }
        }
    }
}

/// Blocks until one of the descriptors can be read, and says which can.
pub fn wait_readable<const N: usize>(sources: [&dyn AsFd; N]) -> io::Result<[bool; N]> {
    let mut polled = sources.map(|source| PollFd::from_borrowed_fd(source.as_fd(), PollFlags::IN));
    rustix::io::retry_on_intr(|| poll(&mut polled, None))?;
    Ok(polled.map(|source| !source.revents().is_empty()))
}

/// Leaves the standard streams, and pipes and sockets such as those of `<(...)` and of make's jobserver.
fn close_descriptors_to_outside(channel: RawFd) {
    let is_nameless = |number: RawFd| {
        let target = std::fs::read_link(format!("/proc/self/fd/{number}"));
        let kind = target.as_ref().ok().and_then(|target| target.to_str()?.split_once(':'));
        matches!(kind, Some(("pipe" | "socket", _)))
    };
    drop(host::descriptors::take_descriptors(|number, survives_exec| {
        number == channel || (survives_exec && is_nameless(number))
    }));
}

fn report_not_started(program: &OsStr, error: io::Error) -> u8 {
    let name = program.display();
    if error.kind() != ErrorKind::NotFound {
        output::error(format!("cannot run {name}: {}", Error::from(error)));
        return NOT_EXECUTABLE;
    }
    if program.as_encoded_bytes().contains(&b'/') && Path::new(program).exists() {
        output::error(format!(
            "cannot run {name}: its interpreter or dynamic loader is not in the overlay"
        ));
    } else {
        output::error(format!("{name}: command not found in the overlay"));
    }
    NOT_FOUND
}
