//! Process 1 of the new PID namespace: starts the command, passes signals to it and reaps orphans.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;

use host::{Context, Error, OrLog, Result, child};
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::WaitOptions;
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use terminal::output;

use super::filter::Filter;
use super::plan::Plan;
use super::relay::StandIns;
use super::seal;

/// Sent three times after the plan: the overlay is init's root, the command may start, and it has.
pub const GO: u8 = 0;
/// In place of a [`GO`] from init.
const NOT_STARTED: u8 = 1;
/// A failure of our own, as env(1) and docker report it. Lower statuses are the command's.
pub const FAILED: u8 = 125;
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
const GONE: &str = "the serving process is gone";

/// What init does while the overlay is being mounted.
pub struct Init<'a> {
    /// Takes the place of standard input.
    pub input: Option<&'a File>,
    pub output: StandIns,
    /// Unless it is empty, init begins by sending a [`GO`] with its listener, or without if it gets none.
    pub filter: Filter,
}

impl Init<'_> {
    /// Returns the exit status of the command, as a shell would report it.
    ///
    /// After the [`GO`]s, each byte on `channel` is a signal: one to pass on, or one that has
    /// stopped the command.
    pub fn main(&self, channel: UnixStream, leads_group: bool) -> u8 {
        status_of(self.begin(&channel, leads_group).and_then(|()| follow_plan(&channel, false)))
    }

    fn begin(&self, channel: &UnixStream, leads_group: bool) -> Result<()> {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if leads_group {
            rustix::process::setpgid(None, None)?;
        }
        self.input.map_or(Ok(()), dup2_stdin)?;
        self.output[0].iter().try_for_each(dup2_stdout)?;
        self.output[1].iter().try_for_each(dup2_stderr)?;
        close_descriptors_to_outside(channel.as_raw_fd());
        if self.filter != Filter::default() {
            let listener = self.filter.install().inspect_err(|error| {
                // A run that keeps nothing loses nothing.
                self.filter.holds_syncs.then(|| output::warn(error));
                self.filter.install_without_listener().or_debug("filter system calls");
            });
            let listener = listener.as_ref().ok().map(AsFd::as_fd);
            host::descriptors::send(channel, &[GO], listener.as_slice())?;
        }
        seal::start_afresh(channel)
    }
}

/// What init does once it has [started afresh](seal), given the arguments after the first.
pub fn resume_init(arguments: &[OsString]) -> u8 {
    // The channel outlasts the message, since init is killed once it has hung up.
    match seal::arrive(arguments) {
        Ok(channel) => status_of(follow_plan(&channel, true)),
        Err(error) => status_of(Err(error)),
    }
}

pub fn status_of(outcome: Result<u8>) -> u8 {
    outcome.inspect_err(|error| output::error(error)).unwrap_or(FAILED)
}

/// Tells the process outside that the root is ready, and waits until that has recorded the run.
fn await_start(mut channel: &UnixStream) -> Result<()> {
    channel.write_all(&[GO])?;
    channel.read_exact(&mut [GO]).context(GONE)
}

fn follow_plan(mut channel: &UnixStream, is_sealed: bool) -> Result<u8> {
    let plan: Plan = daemon::receive(channel, u32::MAX).context(GONE)?;
    let exits = SignalFd::with_flags(&Signal::SIGCHLD.into(), SfdFlags::SFD_CLOEXEC)?;
    if plan.is_process_one {
        return supervise(start_as_process_one(&plan, channel)?, &exits, channel);
    }
    let (mut command, _terminal) = plan.carry_out()?;
    // A new user has cleared both. Unless init is sealed, /proc/1/exe leads to an original.
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    prctl::set_dumpable(is_sealed)?;
    await_start(channel)?;
    let spawned = command.spawn();
    channel.write_all(&[if spawned.is_ok() { GO } else { NOT_STARTED }])?;
    match spawned {
        Ok(child) => supervise(Pid::from_raw(child.id().cast_signed()), &exits, channel),
        Err(error) => Ok(report_not_started(command.get_program(), error)),
    }
}

/// The command gets a PID namespace inside this one. So it still ends with the run, whichever user it becomes.
fn start_as_process_one(plan: &Plan, mut channel: &UnixStream) -> Result<Pid> {
    let (mut outcome, failure) = io::pipe()?;
    let start = || {
        let (mut command, terminal) = plan.carry_out()?;
        terminal.iter().try_for_each(|it| it.keep_on_exec())?;
        await_start(channel)?;
        let error = command.exec();
        Ok(report_not_started(command.get_program(), error))
    };
    let command = child::spawn(CloneFlags::CLONE_NEWPID, || {
        let status = status_of(start());
        (&failure).write_all(&[NOT_STARTED]).or_debug("reach init");
        status
    });
    let command = command.context("cannot make a PID namespace")?;
    drop(failure);
    channel.write_all(&[if outcome.read(&mut [GO])? == 0 { GO } else { NOT_STARTED }])?;
    Ok(command)
}

fn supervise(command: Pid, exits: &SignalFd, mut channel: &UnixStream) -> Result<u8> {
    loop {
        let [signalled, exited] = wait_readable([channel, exits])?;
        if signalled {
            let mut signal = [0];
            if channel.read(&mut signal)? == 0 {
                return Ok(FAILED);
            }
            // An image's user may have become another through a setuid program.
            kill(command, Signal::try_from(i32::from(signal[0]))?).or_log("pass on a signal");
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
