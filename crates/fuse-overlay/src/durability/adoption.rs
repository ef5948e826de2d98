//! Finding the changes that the tracker has not heard of: those of another daemon, of the last
//! server, or of a volatile mount. They are the upper's entries with a ctime above the watermark.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use layer::format::Pending;
use writeback::FileId;

use super::Durability;
use super::records::AwaitingInheritedData;
use super::state::State;
use super::watermark::{Changing, Watermark};
use crate::node::Node;
use crate::sync::Mutex;
use crate::sys::{Access, Errno, Filesystem, Handle, OrLog, Place, Result, SHORTAGE, Stat};
use crate::tree::{Unread, or_pass_over};
use crate::upper::Predecessors;

/// A walk waits for the disk after this many files, well before the tracker would brake writers.
const FILES_AT_ONCE: usize = 8192;

/// Changes that other daemons made to our upper, and may not have made durable.
#[derive(Default)]
pub struct InheritedBacklog {
    /// Keeps the watermark down. Locked while the changes are being entered in the tracker.
    held: Mutex<Option<Changing>>,
    unadopted: AtomicBool,
    /// The daemon that made the changes has died or lost them, so nobody else is going to write them.
    orphaned: AtomicBool,
    /// Directories that were renamed during a walk, and so may have escaped it.
    moved_dirs: Mutex<Option<HashMap<u64, Arc<Node>>>>,
    /// Held for a walk.
    walking: Mutex<()>,
    /// Once the drain has begun, the time by which that has to end, if any.
    drain: parking_lot::Mutex<Option<Option<Instant>>>,
}

impl InheritedBacklog {
    pub fn new(predecessors: Option<&Predecessors>, watermark: &Arc<Watermark>) -> Self {
        let held = predecessors.and_then(|it| it.since).map(|since| watermark.hold_at(since));
        Self {
            unadopted: held.is_some().into(),
            held: Mutex::new(held),
            orphaned: predecessors.is_some_and(|it| !it.dead.is_empty()).into(),
            ..Self::default()
        }
    }

    pub fn is_unadopted(&self) -> bool {
        self.unadopted.load(Relaxed)
    }

    pub fn begin_drain(&self, deadline: Option<Instant>) {
        *self.drain.lock() = Some(deadline);
    }

    pub fn is_orphaned(&self) -> bool {
        self.orphaned.load(Relaxed)
    }

    /// Lets the watermark rise once `adopt` has succeeded.
    fn release_after(&self, adopt: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut held = self.held.lock();
        if held.is_some() {
            adopt()?;
            self.unadopted.store(false, Relaxed);
            *held = None;
        }
        Ok(())
    }
}

struct Walk<'a> {
    durability: &'a Durability,
    since: i64,
    adopted: usize,
    /// Why an entry that may be dirty could not be looked at.
    failure: Option<Errno>,
}

impl Walk<'_> {
    fn check_time(&self) -> Result<()> {
        match *self.durability.inherited.drain.lock() {
            Some(Some(deadline)) if deadline < Instant::now() => Err(Errno::TIMEDOUT),
            _ => Ok(()),
        }
    }

    /// What we may not read, no daemon with our rights has written.
    fn or_go_on<T>(&mut self, outcome: Result<T>, place: Place<'_>) -> Result<Option<T>> {
        let harmless = [Errno::ACCESS, Errno::NOENT, Errno::STALE, Errno::NOTDIR, Errno::LOOP];
        let failure = outcome.as_ref().err().copied().filter(|it| !harmless.contains(it));
        self.failure = self.failure.or(failure);
        or_pass_over(outcome, place)
    }

    fn below(&mut self, top: &Arc<Node>) -> Result<()> {
        let Durability { tree, writeback, .. } = self.durability;
        let unread = tree.walk_upper(top, |dir, handle, entries| {
            if self
                .or_go_on(handle.stat(), handle.place())?
                .is_some_and(|it| self.may_be_dirty(&it))
            {
                writeback.changed(dir.upper_id()?, || self.durability.source(dir));
                self.pace()?;
            }
            for entry in entries.iter().filter(|entry| entry.kind.is_file()) {
                self.check_time()?;
                let adopted = self.file(dir, handle, &entry.name);
                if self.or_go_on(adopted, handle.entry(&entry.name))? == Some(true) {
                    self.pace()?;
                }
            }
            Ok(())
        })?;
        for Unread { parent, name } in unread {
            let root = tree.upper_layer()?.root.place();
            if let Some(dir) = self.or_go_on(tree.upper_dir(&parent), root)? {
                self.sync_without_nodes(dir, name)?;
            }
        }
        Ok(())
    }

    fn may_be_dirty(&self, stat: &Stat) -> bool {
        stat.ctime.tv_sec >= self.since
    }

    /// Returns whether the file may be dirty.
    fn file(&self, parent: &Arc<Node>, dir: &Handle, name: &OsStr) -> Result<bool> {
        let (tree, place) = (&self.durability.tree, dir.entry(name));
        let stat = tree.upper_layer()?.with_access(&[dir.place()], || place.stat())?;
        if !self.may_be_dirty(&stat) {
            return Ok(false);
        }
        let track = |node: Option<Arc<Node>>| node.map_or(Ok(()), |it| self.durability.adopt(&it));
        match tree.child(parent, name).and_then(track) {
            Err(errno) if SHORTAGE.contains(&errno) => Err(errno),
            Err(_) => self.sync(place, &stat).map(|()| true),
            Ok(()) => Ok(true),
        }
    }

    fn sync(&self, place: Place<'_>, stat: &Stat) -> Result<()> {
        let Durability { tree, writeback, .. } = self.durability;
        let (id, file) =
            (tree.numbering.number(stat), tree.upper_layer()?.open(place, Access::Read)?);
        // The tracker latches an error of the fsync.
        writeback.fsync(id, file.as_fd(), false).or_debug("sync a file that has no node");
        Ok(())
    }

    /// For a directory that the mount cannot show now, and may have shown before.
    fn sync_without_nodes(&mut self, parent: Arc<Handle>, name: OsString) -> Result<()> {
        let (layer, mut waiting) = (self.durability.tree.upper_layer()?, vec![(parent, name)]);
        while let Some((parent, name)) = waiting.pop() {
            self.check_time()?;
            let place = parent.entry(&name);
            let mut visit = || {
                let stat = layer.with_access(&[parent.place()], || place.stat_cached())?;
                if stat.is_dir() && stat.dev == layer.root_stat.dev {
                    let dir = layer.open_dir(&parent, &name)?;
                    let entries = layer.with_access(&[dir.place()], || dir.entries())?;
                    waiting.extend(entries.into_iter().map(|entry| (dir.clone(), entry.name)));
                } else if !stat.is_file() {
                    return Ok(());
                }
                if self.may_be_dirty(&stat) { self.sync(place, &stat) } else { Ok(()) }
            };
            let visited = visit();
            self.or_go_on(visited, place)?;
        }
        Ok(())
    }

    fn pace(&mut self) -> Result<()> {
        self.adopted += 1;
        if self.adopted.is_multiple_of(FILES_AT_ONCE) { self.wait_for_disk() } else { Ok(()) }
    }

    /// A write error ends the wait, and stays latched for the next barrier.
    fn wait_for_disk(&self) -> Result<()> {
        let barrier = self.durability.writeback.barrier();
        while barrier.wait(Duration::from_millis(20)).is_ok_and(|progress| !progress.done) {
            self.check_time()?;
        }
        Ok(())
    }
}

impl Durability {
    /// An earlier daemon that is still draining can no longer find a file that we rename.
    pub fn track_moved(&self, node: &Arc<Node>) {
        if self.inherited.is_unadopted() {
            self.track_unseen_data(node);
            self.inherited.orphaned.fetch_or(node.is_dir(), Relaxed);
        }
        if node.is_dir()
            && let Some(moved) = &mut *self.inherited.moved_dirs.lock()
        {
            moved.insert(node.id, node.clone());
        }
    }

    fn adopt(&self, node: &Arc<Node>) -> Result<()> {
        let Some(id) = node.upper_id().ok().filter(|_| node.is_file()) else { return Ok(()) };
        let pending = self.pending(node)?;
        self.writeback.suspect(id, || self.source(node));
        // The kernel reports a write error once, and so not to the record's owner.
        if let Some(Pending { record, .. }) = pending {
            let state_dir = self.tree.writable()?.session.get()?.state_dir.clone();
            let awaiting = AwaitingInheritedData::new(state_dir, record, id);
            self.writeback.when_durable(id, Box::new(|| awaiting.durable()));
        }
        Ok(())
    }

    /// Enters in the tracker all that may be dirty.
    pub(super) fn adopt_all(&self) -> Result<()> {
        let (upper, InheritedBacklog { walking, moved_dirs, .. }) =
            (self.tree.writable()?, &self.inherited);
        let _walking = walking.lock();
        let since = self.watermark.since().filter(|_| upper.layer.filesystem != Filesystem::Memory);
        let Some(since) = since else { return Ok(()) };
        self.tree.end_epoch();
        self.track_special_files(upper);
        let mut walk = Walk { durability: self, since, adopted: 0, failure: None };
        let (mut tops, mut walked) = (vec![self.tree.root.clone()], HashSet::new());
        *moved_dirs.lock() = Some(HashMap::new());
        let mut outcome = Ok(());
        while !tops.is_empty() && outcome.is_ok() {
            outcome = tops.iter().try_for_each(|top| walk.below(top));
            let moved = moved_dirs.lock().replace(HashMap::new()).unwrap_or_default();
            tops = moved.into_values().filter(|dir| walked.insert(dir.id)).collect();
        }
        let late = moved_dirs.lock().take();
        drop(late);
        outcome?;
        // A barrier that fails has still saved what it can.
        walk.failure.map_or(Ok(()), |errno| walk.wait_for_disk().and(Err(errno)))
    }

    pub fn adopt_inherited(&self) -> Result<()> {
        self.inherited.release_after(|| self.adopt_all())
    }

    /// Whether the watermark waits for the daemons that had the upper before this mount.
    pub fn awaits_predecessors(&self) -> bool {
        self.inherited.is_unadopted()
            && !self.options.volatile
            && self.inherited.drain.lock().is_none()
    }

    /// Lets the watermark rise if those daemons have all ended, and adopts what they have left.
    /// The caller does not hold the pause lock.
    pub fn settle_with_predecessors(&self) -> Result<()> {
        let Some(session) = self.tree.writable()?.session.existing() else { return Ok(()) };
        let Predecessors { dead, alive, .. } = Predecessors::find(&session.state_dir)?;
        let has_left_work = !dead.is_empty();
        drop(dead);
        // One of them is this daemon.
        if alive > 1 {
            return Ok(());
        }
        // A rename that is under way may have taken a directory out of their reach.
        drop(self.tree.pause());
        if has_left_work || self.inherited.is_orphaned() {
            return self.tree.catch_up(|| self.adopt_inherited());
        }
        self.inherited.release_after(|| Ok(()))
    }

    pub(super) fn pending(&self, node: &Arc<Node>) -> Result<Option<Pending>> {
        if !node.state().durability().is_some_and(State::is_recorded) {
            return Ok(None);
        }
        let marks = self.tree.with_place(node, |layer, place| layer.marks(place))?;
        Ok(marks.note.pending)
    }

    /// After a restart, the session may have changes that the tracker has not heard of.
    /// From here on barriers and the drain cover them. `unreplaced` are the files that a rename was
    /// about to replace.
    pub fn inherit_own_backlog(&self, unreplaced: &[FileId]) -> Result<()> {
        let Some(records) = &self.records else { return Ok(()) };
        if let Some(since) = self.watermark.since().filter(|_| !self.options.volatile) {
            *self.inherited.held.lock() = Some(self.watermark.hold_at(since));
            self.inherited.unadopted.store(true, Relaxed);
            self.inherited.orphaned.store(true, Relaxed);
        }
        records.inherit(|old| unreplaced.contains(&self.tree.numbering.number(old)))
    }

    /// Removes the last server's records once their files are durable. After a write error they are
    /// for the next mount to judge.
    pub fn retire_inherited_records(&self) {
        if let Some(records) = self.records.as_ref().filter(|records| records.has_inherited())
            && self.adopt_inherited().is_ok()
            && self.writeback.barrier().finish().is_ok()
            && !records.are_abandoned()
        {
            records.retire_inherited(|_| true);
        }
    }
}
