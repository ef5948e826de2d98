//! Waiting for all changes so far: barriers on a live mount, and the drain after it.

use std::io;
use std::time::{Duration, Instant};

use layer::DirLayer;
use writeback::{Barrier, Drained, WriteError};

use super::Durability;
use crate::options::{Feature, IoMode};
use crate::sys::{self, Filesystem, OrLog};

/// An engine that deletes the upper does so this soon after the unmount, which saves writing it.
const DRAIN_DELAY: Duration = Duration::from_millis(40);

impl Durability {
    /// A mapping can go on writing to a file after the last close.
    fn suspect_passed_through(&self) {
        if self.options.io == IoMode::Passthrough {
            let nodes = self.tree.table.nodes();
            for node in nodes.iter().filter(|node| node.state().was_passed_through()) {
                self.track_unseen_data(node);
            }
        }
    }

    /// Covers every change so far, those of earlier daemons on this upper too. The caller does not
    /// hold the pause lock.
    pub fn barrier(&self) -> io::Result<Barrier> {
        // A walk waits for the disk, so it keeps `refresh` and `apply` out without the pause lock.
        if self.inherited.is_unadopted() || self.options.io == IoMode::Passthrough {
            self.tree.catch_up(|| self.adopt_inherited())?;
        }
        self.watermark.raise_after(|| {
            if self.options.volatile && !self.tree.is_read_only() {
                self.tree.catch_up(|| self.adopt_all())?;
            }
            let _entered = self.tree.enter();
            self.suspect_passed_through();
            sys::Result::Ok(())
        })?;
        self.states.barrier_begun();
        Ok(self.writeback.barrier())
    }

    /// Like fsync, syncfs returns at once on a volatile mount.
    pub fn owes_syncfs(&self) -> bool {
        self.options.allows(Feature::Syncfs) && !self.options.volatile && !self.tree.is_read_only()
    }

    /// Whether a barrier or the drain may have to walk the merged tree.
    pub fn needs_lowers(&self) -> bool {
        self.inherited.is_unadopted() || self.options.volatile
    }

    /// Finishes the backlog once nothing is mounted any more.
    pub fn drain(&self, limit: Option<Duration>) -> std::result::Result<Drained, WriteError> {
        let (table, fds) = (&self.tree.table, &self.tree.caches.fds);
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        self.inherited.begin_drain(deadline);
        let is_memory = |layer: &DirLayer| layer.filesystem == Filesystem::Memory;
        if self.writeback.stats().dirty_bytes > 0 && !self.tree.upper_layer().is_ok_and(is_memory) {
            std::thread::sleep(limit.map_or(DRAIN_DELAY, |limit| DRAIN_DELAY.min(limit / 4)));
        }
        self.suspect_passed_through();
        // The upper may be deleted at any moment, and an open file would keep its space. Freeing all nodes
        // takes long, so that is otherwise left to the end of the tree, or of the process.
        if self.tree.writable().is_ok_and(|upper| upper.deleted.get() > 0)
            || table.records.has_dormant()
        {
            table.forget_all();
        }
        fds.close_files();
        let adopted = !self.inherited.is_orphaned()
            || self.options.volatile
            || self.adopt_inherited().or_log("take over a backlog").is_some();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let drained = self.writeback.drain(left)?;
        // Otherwise the session's directory tells the next mount that there is work left.
        if let Ok(upper) = self.tree.writable()
            && drained.complete
            && adopted
            && !self.records().is_ok_and(|records| records.are_abandoned())
        {
            upper.session.remove().or_log("tidy the workdir");
        }
        fds.clear();
        Ok(drained)
    }
}
