//! The command as seen from outside its namespaces: signals, the terminal and the exit status.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use host::{Context, OrLog, Result, child};
use nix::sched::CloneFlags;
use nix::sys::signal::{SigSet, Signal, kill, killpg, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpgrp, getpid, getsid, tcgetpgrp, tcsetpgrp};
use terminal::output;

use super::init::{GO, Init, wait_readable};
use super::plan::Plan;

const FORWARDED: [Signal; 9] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
    Signal::SIGALRM,
    Signal::SIGWINCH,
    Signal::SIGCONT,
];

/// The signals that belong to the command, held back in this thread and all that it starts.
pub struct HeldSignals(SigSet);

impl HeldSignals {
    pub fn hold() -> nix::Result<Self> {
        // SIGTTOU would stop us when we take the terminal back.
        let all: SigSet = FORWARDED.into_iter().chain([Signal::SIGCHLD, Signal::SIGTTOU]).collect();
        let before = all.thread_swap_mask(nix::sys::signal::SigmaskHow::SIG_BLOCK)?;
        Ok(Self(all.iter().filter(|&signal| !before.contains(signal)).collect()))
    }

    /// Those that the caller had not blocked.
    pub(super) fn numbers(&self) -> Vec<i32> {
        self.0.iter().map(|signal| signal as i32).collect()
    }

    /// Forgets the signals that came too late for the command.
    pub fn release(self) -> nix::Result<()> {
        let pending =
            SignalFd::with_flags(&FORWARDED.into_iter().collect(), SfdFlags::SFD_NONBLOCK)?;
        while pending.read_signal()?.is_some() {}
        self.0.thread_unblock()
    }
}

/// A shell on a terminal leaves a loop or a script only if Ctrl-C killed its child, not if the
/// child exited with the same status.
pub fn pass_on_interrupt(status: u8) -> nix::Result<()> {
    let under_a_shell = tcgetpgrp(io::stdin()).is_ok() && getsid(None)? != getpid();
    if under_a_shell && status == 128 + Signal::SIGINT as u8 {
        SigSet::from(Signal::SIGINT).thread_unblock()?;
        raise(Signal::SIGINT)?;
    }
    Ok(())
}

/// The new namespace's init, waiting for the overlay to be mounted.
pub struct InitProcess {
    init: Pid,
    reaped: bool,
    channel: UnixStream,
    /// Whether init and the command are a process group of their own, which gets the terminal.
    own_group: bool,
    /// The group inside that is to have the terminal: init's, or the one that had it at the last stop.
    borrower: Pid,
    lent: bool,
}

impl InitProcess {
    /// Call it before any thread is started or the FUSE device is opened: init must hold no part of the server.
    pub fn start(init: Init, command: &[OsString]) -> Result<Self> {
        let (channel, inner) = UnixStream::pair()?;
        let own_group = needs_own_group(command);
        let init = child::spawn(CloneFlags::CLONE_NEWPID, || init.main(inner, own_group))
            .context("cannot make a PID namespace")?;
        Ok(Self { init, reaped: false, channel, own_group, borrower: init, lent: false })
    }

    /// For an init that has a [filter](Init::filter). `None` if it gets no listener.
    pub fn take_listener(&mut self) -> Result<Option<OwnedFd>> {
        Ok(host::descriptors::receive(&self.channel, &mut [GO])
            .context("cannot hear from init")?
            .1
            .pop())
    }

    /// Tells init that the overlay is mounted. False if it cannot enter it, and has said why.
    pub fn enter_root(&mut self, plan: &Plan) -> bool {
        let mut answer = [GO];
        let entered =
            daemon::send(&self.channel, plan).and_then(|()| self.channel.read_exact(&mut answer));
        entered.is_ok() && answer == [GO]
    }

    /// Lets the command run, and returns its exit status once every process inside is gone.
    ///
    /// `started` is called unless the command is known never to have run.
    pub fn run(mut self, mut started: impl FnMut()) -> Result<u8> {
        let signals =
            SignalFd::with_flags(&FORWARDED.into_iter().collect(), SfdFlags::SFD_CLOEXEC)?;
        let had_terminal = in_foreground(getpgrp());
        if self.own_group {
            self.lend_terminal();
        }
        self.send(GO);
        // If init is killed before it answers, the command may have run.
        let mut answer = [GO];
        if self.channel.read_exact(&mut answer).is_err() || answer == [GO] {
            started();
        }
        loop {
            let [signalled, reported] = wait_readable([&signals, &self.channel])?;
            if signalled && let Some(signal) = signals.read_signal()? {
                self.forward(&signal)?;
            }
            if reported {
                let mut stop = [0];
                match self.channel.read(&mut stop) {
                    Ok(1) => self.follow_stop(Signal::try_from(i32::from(stop[0]))?)?,
                    _ => break,
                }
            }
        }
        let status = self.reap()?;
        // A shell inside may have left the terminal with a group that is gone.
        let abandoned = tcgetpgrp(io::stdin())
            .is_ok_and(|group| killpg(group, None) == Err(nix::errno::Errno::ESRCH));
        if abandoned && (had_terminal || self.own_group) {
            give_terminal(getpgrp());
        }
        Ok(status)
    }

    fn forward(&mut self, signal: &libc::signalfd_siginfo) -> Result<()> {
        let number = Signal::try_from(signal.ssi_signo.cast_signed())?;
        // The terminal signals a whole group, so the command has its own copy. A hangup goes to the session leader alone.
        let from_terminal = signal.ssi_code == libc::SI_KERNEL
            && matches!(number, Signal::SIGINT | Signal::SIGQUIT | Signal::SIGWINCH);
        if self.own_group && (from_terminal || number == Signal::SIGCONT) {
            self.lend_terminal();
            killpg(self.init, number)?;
            if from_terminal {
                return Ok(());
            }
        }
        if !from_terminal {
            self.send(number as u8);
        }
        Ok(())
    }

    /// Stops when the command does, so that the caller's shell sees its job stop.
    fn follow_stop(&mut self, signal: Signal) -> Result<()> {
        if !self.own_group {
            return Ok(());
        }
        // `fg` on a running job gives us the terminal and no signal; the command stops when it next uses it.
        let brought_forward =
            matches!(signal, Signal::SIGTTIN | Signal::SIGTTOU) && in_foreground(getpgrp());
        if !brought_forward {
            let in_background = !std::mem::take(&mut self.lent);
            if !in_background {
                self.borrower = tcgetpgrp(io::stdin()).unwrap_or(self.init);
            }
            killpg(getpgrp(), Signal::SIGTSTP)?;
            // With no shell to stop for, the signal is discarded. Resuming would only stop the command again.
            if in_background && signal != Signal::SIGTSTP {
                return Ok(());
            }
        }
        Ok(raise(Signal::SIGCONT)?)
    }

    fn lend_terminal(&mut self) {
        if in_foreground(getpgrp()) {
            give_terminal(self.borrower);
            self.lent = true;
        }
    }

    fn send(&mut self, byte: u8) {
        self.channel.write_all(&[byte]).or_debug("reach init");
    }

    fn reap(&mut self) -> io::Result<u8> {
        self.reaped = true;
        child::wait(self.init)
    }
}

impl Drop for InitProcess {
    fn drop(&mut self) {
        if !self.reaped
            && let Err(error) =
                kill(self.init, Signal::SIGKILL).map_err(io::Error::from).and_then(|()| self.reap())
        {
            output::warn(format!("cannot end the command: {error}"));
        }
    }
}

/// Job control inside needs a process group that has a number in the new PID namespace, which ours has not.
///
/// Taking the terminal would cut a pipeline or a calling `make` off from it, though. So it is done only for
/// a job that is ours alone, and for a shell that is about to take the terminal anyway.
fn needs_own_group(command: &[OsString]) -> bool {
    let is_plain_flag =
        |word: &OsString| word.to_str().is_some_and(|word| word.starts_with('-') && word != "-c");
    let interactive_shell =
        command[0].as_encoded_bytes().ends_with(b"sh") && command[1..].iter().all(is_plain_flag);
    let whole_job = in_foreground(getpid()) && io::stdout().is_terminal();
    tcgetpgrp(io::stdin()).is_ok() && (whole_job || interactive_shell)
}

fn in_foreground(group: Pid) -> bool {
    tcgetpgrp(io::stdin()) == Ok(group)
}

fn give_terminal(group: Pid) {
    tcsetpgrp(io::stdin(), group).or_debug("pass on the terminal");
}
