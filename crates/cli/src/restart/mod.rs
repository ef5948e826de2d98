//! A mount outlives the process that serves it. docs/restart.md has the design.
//!
//! The process that was started becomes the supervisor, and its child the server. They share one
//! descriptor table, so all that a server had open is still open for the next.

mod death;
mod handover;
mod supervisor;

use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64};

use fuse_overlay::{Mount, Options};
pub use handover::{COMMAND, Upgrade, resume};
use host::Result;
use nix::unistd::{Pid, getppid};
use serde::{Deserialize, Serialize};
pub use supervisor::start;

use crate::sys::Watch;

/// How long to drain after an unmount.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Patience {
    UntilDurable,
    /// Someone is waiting for this process to exit.
    Brief,
}

/// What ends a mount, apart from an unmount.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stop {
    OnSignal,
    /// The other end of this pipe is closed.
    OnHangup(RawFd),
}

impl Stop {
    pub fn descriptor(self) -> Option<RawFd> {
        match self {
            Self::OnHangup(pipe) => Some(pipe),
            Self::OnSignal => None,
        }
    }
}

/// All that each of a mount's servers is told.
#[derive(Clone)]
pub struct Settings {
    pub options: Options,
    pub patience: Patience,
    pub stop: Stop,
}

/// Serves a mount in place of a server that has died.
pub type TakeOver = fn(&Settings, fuse_overlay::restart::Restart) -> Result<()>;

/// How often the mount has changed hands.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    /// After a crash.
    pub restarts: u64,
    pub upgrades: u64,
}

/// How far a server has come.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Starting,
    Serving,
    /// It has stopped for an upgrade.
    HandingOver,
    /// The mount is over.
    Finished,
}

/// What a server tells the supervisor, in memory that they share.
#[derive(Default)]
struct Board {
    stage: AtomicU32,
    /// The descriptor of the saved state, or 0 until the mount has one.
    state: AtomicI32,
    /// Whether the kernel can send the requests of a dead server again.
    can_resend: AtomicU32,
    device: AtomicU64,
    /// The descriptors of an upgrade.
    binary: AtomicI32,
    manifest: AtomicI32,
}

impl Board {
    fn is_at(&self, stage: Stage) -> bool {
        self.stage.load(SeqCst) == stage as u32
    }

    fn enter(&self, stage: Stage) {
        self.stage.store(stage as u32, SeqCst);
    }
}

/// A server's side of the supervisor.
struct Link {
    supervisor: Pid,
    watch: &'static Watch<Board>,
    settings: Settings,
    history: History,
}

/// Set in a server that has a supervisor.
static LINK: OnceLock<Link> = OnceLock::new();

impl Link {
    fn is_supervised(&self) -> bool {
        getppid() == self.supervisor
    }
}

pub fn has_supervisor() -> bool {
    LINK.get().is_some_and(Link::is_supervised)
}

pub fn history() -> History {
    LINK.get().map(|link| link.history).unwrap_or_default()
}

/// From here on, another server takes over if this one dies.
pub fn serving(mount: &Mount) {
    if let Some(board) = LINK.get().map(|link| &link.watch.shared) {
        board.can_resend.store(mount.can_resend().into(), SeqCst);
        board.device.store(mount.device_number().unwrap_or(0), SeqCst);
        board.state.store(mount.state_descriptor().unwrap_or(0), SeqCst);
        board.enter(Stage::Serving);
    }
}

/// Has the supervisor let go of the descriptors, so that the layers are free once this process has
/// exited. Someone may be waiting for that in order to unmount their disk.
pub fn finished() {
    if let Some(link) = LINK.get().filter(|link| link.is_supervised()) {
        link.watch.shared.enter(Stage::Finished);
        link.watch.call(std::time::Duration::from_secs(1));
    }
}
