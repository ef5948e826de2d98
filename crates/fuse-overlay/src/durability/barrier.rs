//! Waiting for all changes so far: barriers on a live mount, and the drain after it.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use layer::DirLayer;
use layer::format::Pending;
use writeback::{Barrier, Drained, FileId, WriteError};

use super::Durability;
use super::records::AwaitingInheritedData;
use super::state::State;
use crate::node::Node;
use crate::options::{Feature, IoMode};
use crate::sync::Mutex;
use crate::sys::{Errno, Filesystem, OrLog, Result, ResultExt};
use crate::upper::Predecessors;

/// An engine that deletes the upper does so this soon after the unmount, which saves writing it.
const DRAIN_DELAY: Duration = Duration::from_millis(40);

/// Changes that other daemons made to our upper, and may not have made durable.
#[derive(Default)]
pub struct InheritedBacklog {
    /// Held while they are being entered in the tracker.
    adopting: Mutex<()>,
    unadopted: AtomicBool,
    /// The daemon that made the changes has died or lost them, so nobody else is going to write them.
    orphaned: AtomicBool,
    /// Directories that were renamed meanwhile, and so may have escaped the walk.
    moved_dirs: Mutex<Option<HashMap<u64, Arc<Node>>>>,
}

impl From<&Predecessors> for InheritedBacklog {
    fn from(predecessors: &Predecessors) -> Self {
        Self {
            unadopted: predecessors.since.is_some().into(),
            orphaned: (!predecessors.dead.is_empty()).into(),
            ..Self::default()
        }
    }
}

impl Durability {
    /// An earlier daemon that is still draining can no longer find a file that we rename.
    pub fn track_moved(&self, node: &Arc<Node>) {
        if self.inherited.unadopted.load(Relaxed) {
            self.track_unseen_data(node);
            self.inherited.orphaned.fetch_or(node.is_dir(), Relaxed);
            if let Some(moved) = self.inherited.moved_dirs.lock().as_mut().filter(|_| node.is_dir())
            {
                moved.insert(node.id, node.clone());
            }
        }
    }

    /// Enters in the tracker all that has changed at and below `top` since our session's start.
    fn adopt(&self, top: &Arc<Node>, deadline: Option<Instant>) -> Result<()> {
        let (tree, upper) = (&self.tree, self.tree.writable()?);
        if upper.layer.filesystem == Filesystem::Memory {
            return Ok(());
        }
        self.track_special_files(upper);
        let adopt = |node: &Arc<Node>| {
            let id = node.upper_id()?;
            match tree.getattr(node)?.ctime.tv_sec >= upper.session.since {
                true if node.is_dir() => self.writeback.changed(id, || self.source(node)),
                true if node.is_file() => {
                    let pending = self.pending(node)?;
                    self.writeback.suspect(id, || self.source(node));
                    // The kernel reports a write error once, and so not to the record's owner.
                    if let Some(Pending { record, .. }) = pending {
                        let state_dir = upper.session.get()?.state_dir.clone();
                        let awaiting = AwaitingInheritedData::new(state_dir, record, id);
                        self.writeback.when_durable(id, Box::new(|| awaiting.durable()));
                    }
                }
                _ => {}
            }
            Ok(())
        };
        let left_out = [Errno::NOENT, Errno::STALE, Errno::IO];
        tree.walk_upper_from(top, |dir, entries| {
            adopt(dir).unless(&left_out)?;
            for entry in entries.iter().filter(|entry| entry.kind.is_file()) {
                if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                    return Err(Errno::TIMEDOUT);
                }
                let file = tree.child(dir, &entry.name).unless(&left_out)?.flatten();
                file.as_ref().map_or(Ok(()), adopt).unless(&left_out)?;
            }
            Ok(())
        })
    }

    pub(super) fn pending(&self, node: &Arc<Node>) -> Result<Option<Pending>> {
        if !node.state().durability().is_some_and(State::is_recorded) {
            return Ok(None);
        }
        let marks = self.tree.with_place(node, |layer, place| layer.marks(place))?;
        Ok(marks.note.pending)
    }

    /// After a restart, the session has changes that the tracker has not heard of.
    /// From here on barriers and the drain cover them. `unreplaced` are the files that a rename was
    /// about to replace.
    pub fn inherit_own_backlog(&self, unreplaced: &[FileId]) -> Result<()> {
        let Some(records) = &self.records else { return Ok(()) };
        self.inherited.unadopted.fetch_or(!self.options.volatile, Relaxed);
        self.inherited.orphaned.fetch_or(!self.options.volatile, Relaxed);
        records.inherit(|old| unreplaced.contains(&self.tree.numbering.number(old)))
    }

    /// Removes the last server's records once their files are durable. After a write error they are
    /// for the next mount to judge.
    pub fn retire_inherited_records(&self) {
        if let Some(records) = self.records.as_ref().filter(|records| records.has_inherited())
            && self.adopt_inherited(None).is_ok()
            && self.writeback.barrier().finish().is_ok()
            && !records.are_abandoned()
        {
            records.retire_inherited(|_| true);
        }
    }

    fn has_abandoned_records(&self) -> bool {
        self.records().is_ok_and(|records| records.are_abandoned())
    }

    pub fn adopt_inherited(&self, deadline: Option<Instant>) -> Result<()> {
        let InheritedBacklog { adopting, unadopted, moved_dirs, .. } = &self.inherited;
        let _adopting = adopting.lock();
        if !unadopted.load(Relaxed) {
            return Ok(());
        }
        let (mut tops, mut walked) = (vec![self.tree.root.clone()], HashSet::new());
        *moved_dirs.lock() = Some(HashMap::new());
        let mut outcome = Ok(());
        while !tops.is_empty() && outcome.is_ok() {
            outcome = tops.iter().try_for_each(|top| self.adopt(top, deadline));
            let moved = moved_dirs.lock().replace(HashMap::new()).unwrap_or_default();
            tops = moved.into_values().filter(|dir| walked.insert(dir.id)).collect();
        }
        unadopted.store(outcome.is_err(), Relaxed);
        let late = moved_dirs.lock().take();
        drop(late);
        outcome
    }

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
        let _entered = self.tree.enter();
        if self.options.volatile && !self.tree.is_read_only() {
            self.adopt(&self.tree.root, None)?;
        }
        self.adopt_inherited(None)?;
        self.suspect_passed_through();
        self.states.barrier_begun();
        Ok(self.writeback.barrier())
    }

    /// Like fsync, syncfs returns at once on a volatile mount.
    pub fn owes_syncfs(&self) -> bool {
        self.options.allows(Feature::Syncfs) && !self.options.volatile && !self.tree.is_read_only()
    }

    /// Whether a barrier or the drain may have to walk the merged tree.
    pub fn needs_lowers(&self) -> bool {
        self.inherited.unadopted.load(Relaxed) || self.options.volatile
    }

    /// Finishes the backlog once nothing is mounted any more.
    pub fn drain(&self, limit: Option<Duration>) -> std::result::Result<Drained, WriteError> {
        let (table, fds) = (&self.tree.table, &self.tree.caches.fds);
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        let is_memory = |layer: &DirLayer| layer.filesystem == Filesystem::Memory;
        if self.writeback.stats().dirty_bytes > 0 && !self.tree.upper_layer().is_ok_and(is_memory) {
            std::thread::sleep(limit.map_or(DRAIN_DELAY, |limit| DRAIN_DELAY.min(limit / 4)));
        }
        self.suspect_passed_through();
        table.forget_all();
        // The upper may be deleted at any moment, and an open file would keep its space.
        for node in table.nodes().iter().filter(|node| !node.is_dir()) {
            fds.remove(node.upper_key());
            fds.remove(node.lower_key());
        }
        let adopted = !self.inherited.orphaned.load(Relaxed)
            || self.options.volatile
            || self.adopt_inherited(deadline).or_log("take over a backlog").is_some();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let drained = self.writeback.drain(left)?;
        // Otherwise the session's directory tells the next mount that there is work left.
        if let Ok(upper) = self.tree.writable()
            && drained.complete
            && adopted
            && !self.has_abandoned_records()
        {
            upper.session.remove().or_log("tidy the workdir");
        }
        fds.clear();
        Ok(drained)
    }
}
