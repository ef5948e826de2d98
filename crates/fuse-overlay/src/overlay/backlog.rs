//! Entering changes in the writeback tracker, and waiting for them.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use writeback::{Barrier, Debt, Drained, FileId, Source, WriteError};

use super::Overlay;
use crate::node::Node;
use crate::sync::Mutex;
use crate::sys::{self, Access, Errno, Filesystem, Handle, Result, ResultExt, TIME_NOW};
use crate::upper::{Ordering, Predecessors, Session, Upper};

/// No inode has this number.
const SESSION_ID: FileId = 0;

/// An engine that deletes the upper does so this soon after the unmount, which saves writing it.
const REPRIEVE: Duration = Duration::from_millis(40);

type Opened = io::Result<Option<Arc<dyn AsFd + Send + Sync>>>;

/// Changes that other daemons made to our upper, and may not have made durable.
#[derive(Default)]
pub struct Inheritance {
    /// Held while they are being entered in the tracker.
    adopting: Mutex<()>,
    unadopted: AtomicBool,
    /// A daemon died or has lost sight of them, so nobody else is going to see to them.
    orphaned: AtomicBool,
}

impl Inheritance {
    pub fn from(predecessors: &Predecessors) -> Self {
        Self {
            adopting: Mutex::new(()),
            unadopted: predecessors.since.is_some().into(),
            orphaned: (!predecessors.dead.is_empty()).into(),
        }
    }
}

struct NodeSource(Arc<Overlay>, Arc<Node>);

impl Source for NodeSource {
    fn open(&self) -> Opened {
        let Self(overlay, node) = self;
        if node.state().upper.as_ref().is_none_or(|upper| upper.unlinked) {
            return Ok(None);
        }
        let handle = match node.is_dir() {
            true => overlay.readable_dir(node),
            false => overlay.open_upper(node, Access::Read),
        };
        let handle = handle.unless(&[Errno::NOENT, Errno::STALE, Errno::NOTDIR, Errno::LOOP])?;
        let lost = handle.is_none() && node.state().upper.as_ref().is_some_and(|file| file.pending);
        // Our successor may have moved it, and then it still needs its record.
        if let Some(upper) = overlay.upper.as_ref().filter(|_| lost)
            && upper.layer.root.stat().is_ok_and(|root| root.nlink > 0)
        {
            upper.records.abandon();
        }
        Ok(handle.map(|handle| handle as _))
    }
}

struct SessionSource(Arc<Session>);

impl Source for SessionSource {
    fn open(&self) -> Opened {
        Ok(self.0.dir.place().open(Access::Read).found()?.map(|dir| Arc::new(dir) as _))
    }
}

impl Overlay {
    /// An upper directory, open well enough for an fsync.
    pub fn readable_dir(&self, node: &Node) -> Result<Arc<Handle>> {
        let dir = self.upper_dir(node)?;
        match dir.access() {
            Access::Path => self.upper_layer()?.open(dir.place(), Access::Read).map(Arc::new),
            _ => Ok(dir),
        }
    }

    fn source(&self, node: &Arc<Node>) -> Arc<dyn Source> {
        let overlay = self.this.upgrade().expect("an overlay lives only inside its Arc");
        Arc::new(NodeSource(overlay, node.clone()))
    }

    /// The node's id in the tracker, if its changes are to be made durable.
    fn tracked(&self, node: &Node) -> Option<FileId> {
        let state = node.state();
        state.upper.as_ref().filter(|upper| !upper.unlinked && !self.options.volatile).map(|u| u.id)
    }

    pub fn track_data(&self, node: &Arc<Node>, range: Range<u64>) {
        if let Some(id) = self.tracked(node) {
            self.writeback.wrote(id, range, || self.source(node));
        }
    }

    /// For a file that may have been written where we could not see it.
    pub fn track_unseen_data(&self, node: &Arc<Node>) {
        if let Some(id) = self.tracked(node).filter(|_| node.is_file()) {
            self.writeback.suspect(id, || self.source(node));
        }
    }

    /// For a file that is written past us until `Writeback::unwatch`.
    pub fn watch(&self, node: &Arc<Node>) -> Option<FileId> {
        let mut state = node.state();
        (state.passed_through, state.has_writers_past_us) = (true, true);
        drop(state);
        self.tracked(node).inspect(|&id| self.writeback.watch(id, self.source(node)))
    }

    /// For attributes, and a directory's entries.
    pub fn track_metadata(&self, node: &Arc<Node>) {
        let (Some(id), Some(upper)) = (self.tracked(node), &self.upper) else { return };
        if node.is_dir() || node.is_file() {
            return self.writeback.changed(id, || self.source(node));
        }
        self.track_special_files(upper);
    }

    /// They cannot be opened for an fsync. One of a later change commits theirs too.
    fn track_special_files(&self, upper: &Upper) {
        upper.session.dir.set_times(TIME_NOW, TIME_NOW).or_log("touch the workdir");
        self.writeback.changed(SESSION_ID, || Arc::new(SessionSource(upper.session.clone())));
    }

    /// A predecessor that is still draining loses sight of a file that we rename.
    pub fn track_moved(&self, node: &Arc<Node>) {
        if self.inheritance.unadopted.load(Relaxed) {
            self.track_unseen_data(node);
            self.inheritance.orphaned.fetch_or(node.is_dir(), Relaxed);
        }
    }

    /// To be taken before `node` loses a name, and passed on once that change is tracked.
    pub fn debt_of(&self, node: &Node) -> Option<Debt> {
        self.writeback.debt(self.tracked(node)?)
    }

    pub fn pass_debt(&self, debt: Option<&Debt>, heir: &Node) {
        if let Some((debt, heir)) = debt.zip(self.tracked(heir)) {
            debt.pass_to(heir);
        }
    }

    /// Makes sure that what is done next reaches the disk no earlier than the file's data.
    pub fn secure_data(&self, id: FileId, file: &Handle, range: Range<u64>) -> Result<()> {
        match self.writable()?.ordering() {
            Ordering::Moot => Ok(()),
            Ordering::Journal => self.writeback.write_out(id, file.as_fd(), range),
            Ordering::Fsync => self.writeback.fsync(id, file.as_fd(), false),
        }
        .map_err(|error| sys::errno_of(&error))
    }

    /// Enters in the tracker all that has changed in the upper since our session's start.
    fn adopt(&self, deadline: Option<Instant>) -> Result<()> {
        let upper = self.writable()?;
        if upper.layer.filesystem == Filesystem::Memory {
            return Ok(());
        }
        self.track_special_files(upper);
        let adopt = |node: &Arc<Node>| {
            let id = node.upper_id()?;
            match self.getattr(node)?.ctime.tv_sec >= upper.session.since {
                true if node.is_dir() => self.writeback.changed(id, || self.source(node)),
                true if node.is_file() => self.writeback.suspect(id, || self.source(node)),
                _ => {}
            }
            Ok(())
        };
        let left_out = [Errno::NOENT, Errno::STALE, Errno::IO];
        self.walk_upper(|dir, entries| {
            adopt(dir).unless(&left_out)?;
            for entry in entries.iter().filter(|entry| entry.kind.is_file()) {
                if deadline.is_some_and(|deadline| Instant::now() > deadline) {
                    return Err(Errno::TIMEDOUT);
                }
                let file = self.child(dir, &entry.name).unless(&left_out)?.flatten();
                file.as_ref().map_or(Ok(()), adopt).unless(&left_out)?;
            }
            Ok(())
        })
    }

    fn adopt_inheritance(&self, deadline: Option<Instant>) -> Result<()> {
        let _adopting = self.inheritance.adopting.lock();
        if self.inheritance.unadopted.load(Relaxed) {
            self.adopt(deadline)?;
            self.inheritance.unadopted.store(false, Relaxed);
        }
        Ok(())
    }

    /// A mapping can go on writing to a file after the last close.
    fn suspect_passed_through(&self) {
        if self.options.io == crate::options::IoMode::Passthrough {
            let nodes = self.table.nodes();
            for node in nodes.iter().filter(|node| node.state().passed_through) {
                self.track_unseen_data(node);
            }
        }
    }

    /// Covers every change so far, those of earlier daemons on this upper too.
    pub fn barrier(&self) -> io::Result<Barrier> {
        let _entered = self.enter();
        if self.options.volatile && !self.is_read_only() {
            self.adopt(None)?;
        }
        self.adopt_inheritance(None)?;
        self.suspect_passed_through();
        self.table.nodes().iter().for_each(|node| node.edit_upper(|file| file.expendable = false));
        Ok(self.writeback.barrier())
    }

    /// Finishes the backlog once nothing is mounted any more.
    pub fn drain(&self, limit: Option<Duration>) -> std::result::Result<Drained, WriteError> {
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        self.stop_serving();
        if self.writeback.stats().dirty_bytes > 0 {
            std::thread::sleep(limit.map_or(REPRIEVE, |limit| REPRIEVE.min(limit / 4)));
        }
        self.suspect_passed_through();
        self.table.forget_all();
        // The upper may be deleted at any moment, and an open file would keep its space.
        for node in self.table.nodes().iter().filter(|node| !node.is_dir()) {
            self.caches.fds.remove(node.upper_key());
            self.caches.fds.remove(node.lower_key());
        }
        let adopted = !self.inheritance.orphaned.load(Relaxed)
            || self.options.volatile
            || self.adopt_inheritance(deadline).or_log("take over a backlog").is_some();
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let drained = self.writeback.drain(left)?;
        // Otherwise the session's directory tells the next mount that there is work left.
        if let Some(upper) = self.upper.as_ref().filter(|_| drained.complete && adopted)
            && !upper.records.are_abandoned()
        {
            upper.session.remove().or_log("tidy the workdir");
        }
        self.caches.fds.clear();
        Ok(drained)
    }

    /// For when mounting has failed.
    pub fn abandon(&self) {
        if let Some(upper) = &self.upper {
            super::open::withdraw(&upper.session, &self.options);
        }
    }
}
