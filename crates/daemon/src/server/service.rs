//! The life of a mounted overlay: control requests, signals, and the drain after unmount.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use fuse_overlay::Mount;
use host::mount_table::{self, Entry};
use host::{Context, Result};
use nix::sys::signal::{SigSet, Signal};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{self, SignalKind};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::listener::Listener;
use super::state::Server;
use super::threads::on_thread;
use crate::restart::Supervised;
use crate::settings::{Patience, Settings, Stop};
use crate::{logging, sys};

/// How long a daemon that must exit soon goes on flushing.
const GRACE: Duration = Duration::from_secs(1);
/// Leaves a drain time to tidy the workdir within the grace.
const BRIEF_DRAIN: Duration = GRACE.saturating_sub(Duration::from_millis(50));
/// Signals this close together are one request: timeout(1) sends two, and systemd may add a SIGHUP.
const REPEAT_WINDOW: Duration = Duration::from_secs(1);

/// Made before mounting, so that no signal finds a mount without a handler.
pub struct Service {
    runtime: Runtime,
    signals: Vec<unix::Signal>,
}

impl Service {
    pub fn new() -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let _inside = runtime.enter();
        // nohup and a shell's `&` switch these off on purpose.
        let from_terminal = [Signal::SIGINT, Signal::SIGHUP].into_iter();
        let signals = from_terminal
            .filter(|&signal| !sys::is_ignored(signal))
            .chain([Signal::SIGTERM])
            .map(|signal| unix::signal(SignalKind::from_raw(signal as i32)))
            .collect::<io::Result<_>>()?;
        SigSet::empty().thread_set_mask()?;
        Ok(Self { runtime, signals })
    }

    /// Calls `ready` once the mount can be controlled, and returns when the process should exit.
    pub fn run(
        self,
        server: Server,
        socket: Option<(OwnedFd, PathBuf)>,
        ready: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (Self { runtime, signals }, server) = (self, Arc::new(server));
        let (mount, Settings { patience, stop, .. }) = (&server.mount, &*server.settings);
        let name =
            mount.mountpoint().map_or("the mount".into(), |at| at.path().display().to_string());
        let outcome = runtime.block_on(async {
            let control = Listener::start(&server, socket);
            // A mount that has been reported must survive a kill.
            server.supervised.iter().for_each(|it| it.serving(mount));
            ready()?;
            log::info!("serving {name}");
            tokio::select! {
                drained = control.serve_during(drain(server.clone(), *patience)) => drained,
                () = stop_when_told(*stop, signals, &server, &name) => Ok(false),
            }
        });
        runtime.shutdown_background();
        match &outcome {
            Ok(true) => log::info!("{name} is unmounted and drained"),
            Ok(false) => log::info!("leaving the rest of {name} to the kernel's own writeback"),
            // In the foreground the error itself goes to stderr.
            Err(_) if logging::is_to_stderr() => {}
            Err(error) => log::error!("{name}: {}", error),
        }
        server.supervised.iter().for_each(Supervised::finished);
        if matches!(outcome, Ok(true)) {
            // The exit frees the nodes far sooner than a drop would, and `run` waits for it.
            std::mem::forget(server);
        }
        outcome.map(drop)
    }
}

/// Whether everything became durable.
async fn drain(server: Arc<Server>, patience: Patience) -> Result<bool> {
    let limit = matches!(patience, Patience::Brief).then_some(BRIEF_DRAIN);
    let drain = move || {
        server.mount.close_lowers();
        server.mount.drain(limit)
    };
    on_thread(drain).await.context("the drain failed")?
}

/// Returns if the process should exit before the drain is over.
async fn stop_when_told(stop: Stop, signals: Vec<unix::Signal>, server: &Arc<Server>, name: &str) {
    let Stop::OnHangup(pipe) = stop else { return stop_on_signal(signals, server, name).await };
    // Nothing is ever written to the pipe. An error is taken for its end too.
    let read = move || sys::duplicate(pipe).and_then(|pipe| File::from(pipe).read_exact(&mut [0]));
    drop(on_thread(read).await);
    if with_mount(server, leave).await == Some(Left::Detached) {
        std::future::pending().await
    }
}

/// Waits for a signal, unmounts, and serves the files that are still open until they are closed or
/// another signal comes. Returns when the grace after that is over.
async fn stop_on_signal(mut signals: Vec<unix::Signal>, server: &Arc<Server>, name: &str) {
    arrival(&mut signals).await;
    let served_out = async {
        if with_mount(server, leave).await == Some(Left::Detached) {
            let mut closed = pin!(with_mount(server, Mount::wait));
            if timeout(REPEAT_WINDOW, &mut closed).await.is_err() {
                log::warn!("serving {name} until its files are closed; signal again to stop now");
                closed.await;
            }
        }
    };
    let is_forced = tokio::select! {
        () = served_out => false,
        () = later_arrival(&mut signals) => true,
    };
    if is_forced {
        tokio::select! {
            _ = with_mount(server, flush_cache) => {}
            () = later_arrival(&mut signals) => return,
        }
    }
    sleep(GRACE).await;
}

async fn arrival(signals: &mut [unix::Signal]) {
    std::future::poll_fn(|context| {
        let arrived = signals.iter_mut().any(|signal| signal.poll_recv(context).is_ready());
        if arrived { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

/// Waits for a signal that is more than a repetition of the one that has just come.
async fn later_arrival(signals: &mut [unix::Signal]) {
    let window_ends = Instant::now() + REPEAT_WINDOW;
    while timeout_at(window_ends, arrival(signals)).await.is_ok() && Instant::now() < window_ends {}
    arrival(signals).await;
}

async fn with_mount<T: Send + 'static>(server: &Arc<Server>, step: fn(&Mount) -> T) -> Option<T> {
    let server = server.clone();
    on_thread(move || step(&server.mount)).await
}

/// What has become of a mount that was asked to stop.
#[derive(PartialEq, Eq)]
enum Left {
    /// The mount ends when its last user is gone.
    Detached,
    /// The mount is covered, moved or another program's, so it would never end by itself.
    Attached,
}

fn leave(mount: &Mount) -> Left {
    // A mount that is still in use never starts to drain, so end the ageing here.
    let mut budget = mount.budget();
    if budget.set("flush_age", "0s").is_ok() {
        mount.tune(budget);
    }
    flush_cache(mount);
    let Err(error) = mount.unmount_promptly(true) else { return Left::Detached };
    let is_ours = |entry: &Entry| Some(entry.device) == mount.device_number();
    let is_listed = || mount_table::read().map_or(true, |table| table.iter().any(is_ours));
    if mount.mountpoint().is_some() && !is_listed() {
        return Left::Detached;
    }
    log::warn!("{error}");
    Left::Attached
}

/// What is only in the mount's own cache would die with this process, so this has no time limit.
fn flush_cache(mount: &Mount) {
    if let Err(error) = mount.flush_cache() {
        log::warn!("{error}");
    }
}
