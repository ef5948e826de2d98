//! What each server of a mount is told.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};

use fuse_overlay::Options;
use serde::{Deserialize, Serialize};

/// What to mount.
#[derive(Default)]
pub struct Setup {
    pub options: Options,
    /// What was wrong with the options. Engines discard stderr, so the log and `status` repeat it.
    pub warnings: Vec<String>,
    /// Files that stay open for as long as the daemon lives.
    pub locks: Vec<File>,
    /// Whoever starts the mount's users turns their sync and syncfs into barriers.
    pub holds_syncs: bool,
}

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

pub struct Settings {
    pub setup: Setup,
    pub patience: Patience,
    pub stop: Stop,
}

impl Settings {
    /// The descriptors that must survive a fork.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.setup.locks.iter().map(File::as_raw_fd).chain(self.stop.descriptor())
    }
}

/// How often the mount has got a new server.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct History {
    /// After a crash.
    pub restarts: u64,
    pub upgrades: u64,
}
