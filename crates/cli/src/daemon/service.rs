//! The life of a mounted overlay: control requests, signals, and the drain after unmount.

use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, Result};
use fuse_overlay::Mount;
use nix::sys::signal::Signal;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{self, SignalKind};
use tokio::task::spawn_blocking;

use crate::control::Server;
use crate::{exit, sys};

/// How long a daemon that must not linger goes on flushing.
const GRACE: Duration = Duration::from_secs(1);
/// Leaves a drain time to tidy the workdir within the grace.
const BRIEF_DRAIN: Duration = GRACE.saturating_sub(Duration::from_millis(50));

/// How long to drain after an unmount.
#[derive(Clone, Copy)]
pub enum Patience {
    UntilDurable,
    /// Someone is waiting for this process to exit.
    Brief,
}

/// Made before mounting, so that no signal finds a mount without a handler.
pub struct Service {
    runtime: Runtime,
    signals: Vec<unix::Signal>,
}

impl Service {
    pub fn new() -> io::Result<Self> {
        // A thread that lingered for more work would wake an idle daemon when it gave up.
        let runtime =
            Builder::new_current_thread().enable_all().thread_keep_alive(Duration::ZERO).build()?;
        let _inside = runtime.enter();
        // nohup and a shell's `&` switch these off on purpose.
        let from_terminal = [Signal::SIGINT, Signal::SIGHUP].into_iter();
        let signals = from_terminal
            .filter(|&signal| !sys::is_ignored(signal))
            .chain([Signal::SIGTERM])
            .map(|signal| unix::signal(SignalKind::from_raw(signal as i32)))
            .collect::<io::Result<_>>()?;
        Ok(Self { runtime, signals })
    }

    /// Calls `ready` once the mount can be controlled, and returns when the process should exit.
    pub fn run(
        self,
        mount: Mount,
        patience: Patience,
        ready: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let Self { runtime, signals } = self;
        let mount = Arc::new(mount);
        let name =
            mount.mountpoint().map_or("the mount".into(), |at| at.path().display().to_string());
        let outcome = runtime.block_on(async {
            let control = Server::start(&mount);
            ready()?;
            log::info!("serving {name}");
            tokio::select! {
                drained = control.serve_during(drain(mount.clone(), patience)) => drained,
                () = stop_on_signal(signals, &mount) => Ok(false),
            }
        });
        runtime.shutdown_background();
        match &outcome {
            Ok(true) => log::info!("{name} is unmounted and drained"),
            Ok(false) => log::info!("leaving the rest of {name} to the kernel's own writeback"),
            // In the foreground the error itself goes to stderr.
            Err(_) if matches!(patience, Patience::Brief) => {}
            Err(error) => log::error!("{name}: {}", exit::describe(error)),
        }
        outcome.map(drop)
    }
}

/// Whether everything became durable.
async fn drain(mount: Arc<Mount>, patience: Patience) -> Result<bool> {
    let limit = matches!(patience, Patience::Brief).then_some(BRIEF_DRAIN);
    Ok(spawn_blocking(move || mount.drain(limit)).await.context("the drain failed")??)
}

/// Waits for a signal, unmounts, and returns when the grace is over.
async fn stop_on_signal(mut signals: Vec<unix::Signal>, mount: &Arc<Mount>) {
    std::future::poll_fn(|context| {
        let arrived = signals.iter_mut().any(|signal| signal.poll_recv(context).is_ready());
        if arrived { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    let mount = mount.clone();
    if let Err(error) = spawn_blocking(move || leave(&mount)).await {
        log::error!("cannot unmount: {error}");
    }
    tokio::time::sleep(GRACE).await;
}

fn leave(mount: &Mount) {
    // A mount that is still in use never starts to drain, so end the ageing here.
    let mut budget = mount.budget();
    if budget.set("flush_age", "0s").is_ok() {
        mount.tune(budget);
    }
    // What is only in the mount's own cache would die with this process, so this has no time limit.
    for step in [Mount::flush_cache, Mount::detach] {
        if let Err(error) = step(mount) {
            log::warn!("{error}");
        }
    }
}
