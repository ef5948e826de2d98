//! The process that starts a mount's servers, one after the other. It has one thread, and sleeps
//! while a server lives.

use std::io;
use std::os::fd::RawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use fuse_overlay::restart::{Restart, RestartCause};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::unistd::{Pid, getpid};

use super::death::{self, Exit};
use super::{Board, History, LINK, Link, Settings, Stage, TakeOver, handover};
use crate::sys::{self, Watch};
use crate::{child, exit, logging};

/// After this many early deaths in a row, the mount ends.
const MOST_EARLY_DEATHS: u32 = 30;
/// A fault sooner than this is an early death. A SIGKILL is one only before the server is serving.
const EARLY: Duration = Duration::from_secs(1);
/// For a machine that is out of memory or processes.
const RETRY_DELAY: Duration = Duration::from_millis(100);
const FORWARDED: [Signal; 3] = [Signal::SIGINT, Signal::SIGHUP, Signal::SIGTERM];

pub(super) struct Supervisor {
    pub watch: &'static Watch<Board>,
    settings: Settings,
    pub history: History,
    take_over: TakeOver,
    early_deaths: u32,
}

/// Makes this process the supervisor, and returns in its first server, with [`FORWARDED`] blocked.
/// No thread may exist yet. After an error there is still only this process.
pub fn start(settings: &Settings, take_over: TakeOver) -> io::Result<()> {
    let mut supervisor = Supervisor::new(settings.clone(), History::default(), take_over)?;
    fuse_overlay::restart::reserve_descriptors(&settings.options);
    match supervisor.fork()? {
        None => Ok(()),
        Some(server) => supervisor.supervise(server),
    }
}

/// The descriptors that belong to every server alike.
pub(super) fn common_descriptors(settings: &Settings) -> Vec<RawFd> {
    let hangup = settings.stop.descriptor();
    sys::held_for_life().into_iter().chain(logging::descriptor()).chain(hangup).collect()
}

impl Supervisor {
    pub fn new(settings: Settings, history: History, take_over: TakeOver) -> io::Result<Self> {
        Ok(Self { watch: Watch::new()?, settings, history, take_over, early_deaths: 0 })
    }

    /// `None` in the new server.
    fn fork(&self) -> io::Result<Option<Pid>> {
        let (supervisor, forwarded) = (getpid(), SigSet::from_iter(FORWARDED));
        forwarded.thread_block()?;
        self.watch.shared.enter(Stage::Starting);
        let Some(server) = self.watch.fork()? else {
            let (watch, settings, history) = (self.watch, self.settings.clone(), self.history);
            LINK.get_or_init(|| Link { supervisor, watch, settings, history });
            sys::forward_signals(&FORWARDED, None);
            return Ok(None);
        };
        sys::forward_signals(&FORWARDED, Some(server));
        // It fails only for a bad argument, and an error from here on would make a second server.
        forwarded.thread_unblock().unwrap_or_default();
        Ok(Some(server))
    }

    /// It never returns, so nothing that the first server has taken over is dropped a second time.
    pub fn supervise(&mut self, mut server: Pid) -> ! {
        loop {
            let started = Instant::now();
            let death = self.outlive(server);
            if death != RestartCause::Upgrade {
                let is_early = self.watch.shared.is_at(Stage::Starting)
                    || death == RestartCause::Fault && started.elapsed() < EARLY;
                self.early_deaths = if is_early { self.early_deaths + 1 } else { 0 };
                self.history.restarts += 1;
            }
            server = self.replace(death);
        }
    }

    /// Returns once the server has died and may be replaced. Exits if the mount is over.
    fn outlive(&self, server: Pid) -> RestartCause {
        let board = &self.watch.shared;
        self.watch.wait(server);
        if board.is_at(Stage::Finished) {
            sys::leave_descriptor_table();
            self.watch.answer();
            std::process::exit(child::wait(server).unwrap_or(exit::FAILURE).into());
        }
        // Signals wait for the next server.
        SigSet::from_iter(FORWARDED).thread_block().unwrap_or_default();
        let signal = match death::wait(server) {
            _ if board.is_at(Stage::HandingOver) => {
                log::error!(
                    "cannot run the new binary, so this one goes on: {}",
                    handover::exec(board)
                );
                return RestartCause::Upgrade;
            }
            Exit::Status(status) => std::process::exit(status.into()),
            Exit::Signal(signal) => signal,
        };
        let died = format!("the server, process {server}, was killed by {signal}");
        match (board.state.load(SeqCst), board.can_resend.load(SeqCst)) {
            (0, _) => self.end_mount(signal),
            (_, 0) => {
                log::error!("{died}, and that ends the mount: a restart needs Linux 6.9 or later");
                self.end_mount(signal)
            }
            _ => log::warn!("{died}; starting another"),
        }
        if signal == Signal::SIGKILL { RestartCause::Killed } else { RestartCause::Fault }
    }

    pub fn replace(&mut self, death: RestartCause) -> Pid {
        while self.early_deaths < MOST_EARLY_DEATHS {
            match self.fork() {
                Ok(Some(server)) => return server,
                Ok(None) => self.be_successor(death),
                Err(error) => log::warn!("cannot start another server: {error}"),
            }
            self.early_deaths += 1;
            std::thread::sleep(RETRY_DELAY);
        }
        log::error!(
            "the server keeps dying, {MOST_EARLY_DEATHS} times in a row now, and that ends the \
             mount; unmount it and mount again"
        );
        death::abort_connection(self.watch.shared.device.load(SeqCst));
        std::process::exit(exit::FAILURE.into())
    }

    fn be_successor(&self, death: RestartCause) -> ! {
        // It costs a MiB for each thread. Where one server has died, another may.
        if death != RestartCause::Upgrade {
            crate::sys::populate_request_buffers();
        }
        sys::exit_with(|| {
            let estate = Restart {
                descriptors: sys::take_descriptors(&common_descriptors(&self.settings)),
                state: self.watch.shared.state.load(SeqCst),
                cause: death,
            };
            (self.take_over)(&self.settings, estate).map_or(exit::FAILURE, |()| 0)
        })
    }

    /// Ends as the server did, as far as that takes no core dump.
    fn end_mount(&self, signal: Signal) -> ! {
        death::abort_connection(self.watch.shared.device.load(SeqCst));
        if signal == Signal::SIGKILL {
            raise(signal).unwrap_or_default();
        }
        std::process::exit(128 + signal as i32)
    }
}
