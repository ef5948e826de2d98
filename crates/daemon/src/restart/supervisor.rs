//! The process that starts a mount's servers, one after the other. The supervisor has one thread,
//! and sleeps while a server lives.

use std::io;
use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use fuse_overlay::restart::{Restart, RestartCause, TRY_AGAIN};
use host::child;
use host::descriptors::{keep_descriptors_on_exec, take_descriptors};
use nix::sys::signal::{SigSet, Signal, raise};
use nix::unistd::{Pid, getpid};
use terminal::exit;

use super::manifest::command;
use super::server_exit::{self, Exit};
use super::shared::{SharedState, Stage, Supervised};
use crate::logging;
use crate::settings::{History, Settings};
use crate::sys::{self, Watch};

/// After this many early deaths in a row, the mount ends.
const MOST_EARLY_DEATHS: u32 = 30;
/// A fault sooner than this is an early death. A SIGKILL is one only before the server is serving.
const EARLY: Duration = Duration::from_secs(1);
/// For a machine that is out of memory or processes. The delay doubles from one to the other.
const FIRST_DELAY: Duration = Duration::from_millis(10);
const LONGEST_DELAY: Duration = Duration::from_secs(4);
const FORWARDED: [Signal; 3] = [Signal::SIGINT, Signal::SIGHUP, Signal::SIGTERM];

pub(super) struct Supervisor {
    pub watch: &'static Watch<SharedState>,
    settings: Arc<Settings>,
    history: History,
    restore: Restore,
    early_deaths: u32,
    /// For the next server to log. Stderr may be full until a server answers a request.
    last_death: Option<String>,
}

/// Serves a mount in place of the last server, and returns the exit status.
pub type Restore = fn(Arc<Settings>, Supervised, Restart) -> u8;

enum Forked {
    Supervisor { server: Pid },
    Server(Supervised),
}

/// Makes this process the supervisor, and returns in its first server, with [`FORWARDED`] blocked.
/// No thread may exist yet. After an error there is still only this process.
pub fn start(settings: Arc<Settings>, restore: Restore) -> io::Result<Supervised> {
    fuse_overlay::restart::reserve_descriptors(&settings.setup.options);
    let mut supervisor = Supervisor::new(settings, History::default(), restore)?;
    match supervisor.fork()? {
        Forked::Server(supervised) => Ok(supervised),
        Forked::Supervisor { server } => supervisor.supervise(server),
    }
}

impl Supervisor {
    pub fn new(settings: Arc<Settings>, history: History, restore: Restore) -> io::Result<Self> {
        Ok(Self {
            watch: Watch::new()?,
            settings,
            history,
            restore,
            early_deaths: 0,
            last_death: None,
        })
    }

    fn fork(&self) -> io::Result<Forked> {
        let (supervisor, forwarded) = (getpid(), SigSet::from_iter(FORWARDED));
        forwarded.thread_block()?;
        self.watch.shared.enter(Stage::Starting);
        self.watch.shared.publish_log();
        let Some(server) = self.watch.fork()? else {
            sys::forward_signals(&FORWARDED, None);
            let (watch, history) = (self.watch, self.history);
            return Ok(Forked::Server(Supervised { supervisor, watch, history }));
        };
        sys::forward_signals(&FORWARDED, Some(server));
        // Only a bad argument fails, and returning an error from here on would make a second server.
        forwarded.thread_unblock().ok();
        Ok(Forked::Supervisor { server })
    }

    /// Never returns, so nothing that the first server owns is dropped a second time.
    pub fn supervise(&mut self, mut server: Pid) -> ! {
        loop {
            let started = Instant::now();
            let cause = self.outlive(server);
            if cause == RestartCause::Unstarted {
                self.wait_before_retry();
            } else if cause != RestartCause::Upgrade {
                let is_early = self.watch.shared.is_at(Stage::Starting)
                    || cause == RestartCause::Fault && started.elapsed() < EARLY;
                self.early_deaths = if is_early { self.early_deaths + 1 } else { 0 };
                self.history.restarts += 1;
            }
            server = self.replace(cause);
        }
    }

    /// Returns once the server has died and may be replaced. Exits if the mount is over.
    fn outlive(&mut self, server: Pid) -> RestartCause {
        let shared = &self.watch.shared;
        self.last_death = None;
        self.watch.wait(server);
        if shared.is_at(Stage::Finished) {
            sys::leave_descriptor_table();
            self.watch.answer();
            std::process::exit(child::wait(server).unwrap_or(exit::FAILURE).into());
        }
        // Signals wait for the next server. Only a bad argument fails.
        SigSet::from_iter(FORWARDED).thread_block().ok();
        let exit = server_exit::wait(server);
        shared.inherit_log();
        let signal = match exit {
            _ if shared.is_at(Stage::Upgrading) => {
                let error = self.exec_new_binary();
                log::error!("cannot run the new binary, so this one goes on: {error}");
                return RestartCause::Upgrade;
            }
            Exit::Status(TRY_AGAIN) if shared.may_try_again() => return RestartCause::Unstarted,
            Exit::Status(status) => std::process::exit(status.into()),
            Exit::Signal(signal) => signal,
        };
        let died = format!("the server, process {server}, was killed by {signal}");
        match (shared.state.load(SeqCst), shared.can_resend.load(SeqCst)) {
            (0, _) => self.end_mount(signal),
            (_, 0) => {
                log::error!("{died}, and that ends the mount: a restart needs Linux 6.9 or later");
                self.end_mount(signal)
            }
            _ => self.last_death = Some(died),
        }
        if signal == Signal::SIGKILL { RestartCause::Killed } else { RestartCause::Fault }
    }

    pub fn replace(&mut self, cause: RestartCause) -> Pid {
        while self.early_deaths < MOST_EARLY_DEATHS {
            match self.fork() {
                Ok(Forked::Supervisor { server }) => return server,
                Ok(Forked::Server(supervised)) => self.restore(supervised, cause),
                Err(error) => log::warn!("cannot start another server: {error}"),
            }
            self.wait_before_retry();
        }
        log::error!(
            "the server keeps dying, {MOST_EARLY_DEATHS} times in a row now, and that ends the \
             mount; unmount it and mount again"
        );
        server_exit::free_callers(self.watch.shared.device.load(SeqCst));
        std::process::exit(exit::FAILURE.into())
    }

    fn wait_before_retry(&mut self) {
        std::thread::sleep(FIRST_DELAY.saturating_mul(1 << self.early_deaths).min(LONGEST_DELAY));
        self.early_deaths += 1;
    }

    fn restore(&self, supervised: Supervised, cause: RestartCause) -> ! {
        let common: Vec<_> = self.settings.descriptors().chain(logging::descriptor()).collect();
        child::exit_with(|| {
            let descriptors = take_descriptors(|number, _| common.contains(&number));
            let _writer = logging::queue_stderr(self.settings.stop);
            self.last_death.iter().for_each(|died| log::warn!("{died}; starting another"));
            let restart =
                Restart { descriptors, state: self.watch.shared.state.load(SeqCst), cause };
            (self.restore)(self.settings.clone(), supervised, restart)
        })
    }

    /// Becomes the binary that the last server has named, or else returns why not.
    fn exec_new_binary(&self) -> io::Error {
        let SharedState { binary, manifest, .. } = &self.watch.shared;
        keep_descriptors_on_exec(true);
        let error = command(binary.load(SeqCst), &manifest.load(SeqCst).to_string()).exec();
        keep_descriptors_on_exec(false);
        // The attempt has put back the default action.
        sys::ignore_signal(Signal::SIGPIPE).err().unwrap_or(error)
    }

    /// Ends as the server did, as far as that takes no core dump.
    fn end_mount(&self, signal: Signal) -> ! {
        server_exit::free_callers(self.watch.shared.device.load(SeqCst));
        if signal == Signal::SIGKILL {
            // If the signal cannot be raised, the status below says the same.
            raise(signal).ok();
        }
        std::process::exit(128 + signal as i32)
    }
}
