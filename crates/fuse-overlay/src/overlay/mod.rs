//! One overlay: the merged tree, and what keeps its changes durable. It needs no mount.
//!
//! docs/dev/architecture.md has the order in which locks are taken.

mod facts;
mod interrupted;
mod open;
mod roots;

use std::ffi::OsStr;
use std::path::{Component, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

pub use facts::Facts;
use layer::DirLayer;
pub use open::{Known, Start, Workdir};
pub use roots::{Root, Roots};
use writeback::{Drained, WriteError};

use crate::checkpoints::Preserver;
use crate::durability::Durability;
use crate::options::Options;
use crate::quota::Quota;
use crate::saved::SINGLE;
use crate::saved::schema::{Archive, UpperLock};
use crate::sys::{Errno, Handle, OrLog, Result};
use crate::tree::{Reloaded, Stale, Tree};
use crate::upper::Baseline;

pub struct Overlay {
    pub options: Arc<Options>,
    pub tree: Arc<Tree>,
    pub durability: Durability,
    pub baseline: Baseline,
    pub work: Option<Arc<Handle>>,
    pub quota: Quota,
    pub preserver: Preserver,
    pub copy_ups: AtomicU64,
    warnings: Vec<String>,
    /// The topmost lower layer, for `apply` to write to. `None` if that is an archive.
    pub top_lower: Option<DirLayer>,
    /// What the options name as lower layers. A restart needs all, though one may hide the rest.
    lower_roots: Vec<Arc<Handle>>,
}

impl Overlay {
    pub fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }

    pub fn stop_serving(&self) {
        self.tree.table.saved.remove::<UpperLock>(SINGLE);
        self.tree.writable().into_iter().for_each(|upper| upper.lease.give_up());
    }

    pub fn shares_upper(&self) -> bool {
        self.tree.writable().is_ok_and(|upper| upper.lease.is_shared())
    }

    /// Tells the layers which device is our own mount, so that they never enter it.
    pub fn mounted_as(&self, device: u64) {
        self.tree.layers.reading.exclusions.mounted_as(device);
    }

    /// Reads the lower layers again at and below `paths`, or everywhere if there are none.
    pub fn refresh(&self, paths: &[PathBuf]) -> Result<Vec<Stale>> {
        let mut names: Vec<Vec<&OsStr>> = Vec::new();
        for path in paths {
            let plain = path.components().filter_map(|component| match component {
                Component::Normal(name) => Some(Ok(name)),
                Component::ParentDir => Some(Err(Errno::INVAL)),
                _ => None,
            });
            names.push(plain.collect::<Result<_>>()?);
        }
        if paths.is_empty() {
            names.push(Vec::new());
        }
        let paused = self.tree.pause();
        if paths.is_empty() {
            self.quota.recount();
        }
        let reloaded = paused.reload(&names);
        names.iter().for_each(|path| paused.note_refresh(path));
        Ok(self.finish_reload(reloaded))
    }

    /// Returns what the kernel must drop. The caller still holds the pause lock exclusively.
    pub fn finish_reload(&self, Reloaded { stale, gone }: Reloaded) -> Vec<Stale> {
        gone.into_iter().for_each(|id| self.durability.discard(id));
        stale
    }

    /// Leaves only the upper's filesystem in use. Nothing may read the merged tree afterwards.
    pub fn close_lowers(&self) {
        let Tree { layers, caches, .. } = &*self.tree;
        let saved = &self.tree.table.saved;
        saved.all::<Archive>().into_iter().for_each(|(place, _)| saved.remove::<Archive>(place));
        for root in &self.lower_roots {
            root.disconnect().or_log("close a lower layer");
        }
        if let Some(covered) = layers.reading.exclusions.mountpoint() {
            covered.disconnect().or_log("close the mountpoint");
        }
        let upper = self.tree.upper_layer().and_then(|upper| upper.root.stat());
        caches.fds.keep_only(upper.ok().map(|root| root.dev));
    }

    /// Finishes the backlog once nothing is mounted any more.
    pub fn drain(&self, limit: Option<Duration>) -> std::result::Result<Drained, WriteError> {
        // The next mount may come before the backlog is done, or after the workdir has been tidied.
        self.preserver.close();
        self.quota.save();
        self.stop_serving();
        self.baseline.close();
        let drained = self.durability.drain(limit);
        self.quota.save();
        drained
    }

    /// Leaves the workdir as it was, for when mounting has failed.
    pub fn abandon(&self) {
        if let Ok(upper) = self.tree.writable() {
            open::withdraw(&upper.session, &self.options);
        }
    }
}
