//! What a server and its supervisor know of each other.

use std::fs::File;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64};

use fuse_overlay::Mount;
use nix::unistd::{Pid, getppid};

use crate::logging;
use crate::settings::History;
use crate::sys::{self, Watch};

/// How far a server has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Starting,
    Serving,
    /// The server has stopped for an upgrade.
    Upgrading,
    /// The mount is over.
    Finished,
}

/// What a server tells the supervisor, in memory that they share.
#[derive(Default)]
pub struct SharedState {
    pub stage: AtomicU32,
    /// The descriptor of the saved state, or 0 until the mount has one.
    pub state: AtomicI32,
    /// Whether the kernel can send the requests of the last server again.
    pub can_resend: AtomicU32,
    pub device: AtomicU64,
    /// The descriptor of the log, or 0 if that is no file.
    log_file: AtomicI32,
    debug: AtomicBool,
    /// The descriptors of an upgrade.
    pub binary: AtomicI32,
    pub manifest: AtomicI32,
}

impl SharedState {
    pub fn is_at(&self, stage: Stage) -> bool {
        self.stage.load(SeqCst) == stage as u32
    }

    /// Whether another server can go on for one that could not start. That one may have read requests.
    pub fn may_try_again(&self) -> bool {
        self.state.load(SeqCst) != 0
            && (self.can_resend.load(SeqCst) != 0 || self.is_at(Stage::Starting))
    }

    pub fn publish_log(&self) {
        self.log_file.store(logging::descriptor().unwrap_or(0), SeqCst);
        self.debug.store(logging::is_debug(), SeqCst);
    }

    /// Takes over the log of a server that has died. That may have closed the file that we had.
    pub fn inherit_log(&self) {
        let file = Some(self.log_file.load(SeqCst)).filter(|&number| number != 0);
        let file = file.and_then(sys::inherit).map(File::from);
        std::mem::forget(logging::switch(file, self.debug.load(SeqCst)));
    }

    pub fn enter(&self, stage: Stage) {
        self.stage.store(stage as u32, SeqCst);
    }
}

/// A server's side of its supervisor.
pub struct Supervised {
    pub(super) supervisor: Pid,
    pub(super) watch: &'static Watch<SharedState>,
    pub history: History,
}

impl Supervised {
    pub fn has_supervisor(&self) -> bool {
        getppid() == self.supervisor
    }

    /// From here on, the supervisor starts another server if this one dies.
    pub fn serving(&self, mount: &Mount) {
        let shared = &self.watch.shared;
        shared.can_resend.store(mount.can_resend().into(), SeqCst);
        shared.device.store(mount.device_number().unwrap_or(0), SeqCst);
        shared.state.store(mount.state_descriptor().unwrap_or(0), SeqCst);
        shared.enter(Stage::Serving);
    }

    /// To be called before the log's old file is closed.
    pub fn log_changed(&self) {
        self.watch.shared.publish_log();
    }

    /// Has the supervisor let go of the descriptors, so that the layers are free once this process
    /// has exited. Someone may be waiting for that in order to unmount their disk.
    pub fn finished(&self) {
        if self.has_supervisor() {
            self.watch.shared.enter(Stage::Finished);
            self.watch.call();
        }
    }
}
