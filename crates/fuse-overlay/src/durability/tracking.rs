//! Entering changes in the writeback tracker, which makes them durable in the background.

use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use writeback::{DirtySince, FileId, Source};

use super::records::Records;
use super::state::State;
use super::{Durability, Placement};
use crate::node::{self, DurabilityTag, Node, UpperFile};
use crate::sys::{Access, Errno, Filesystem, Handle, OrLog, ResultExt, TIME_NOW};
use crate::tree::Tree;
use crate::upper::{Session, Upper};

/// The tracker's id for our directory in the workdir. No inode has this number.
const SESSION_ID: FileId = 0;

/// The same for the baseline.
const BASELINE_ID: FileId = FileId::MAX;

type Opened = io::Result<Option<Arc<dyn AsFd + Send + Sync>>>;

struct NodeSource {
    tree: Arc<Tree>,
    records: Option<Arc<Records>>,
    node: Arc<Node>,
}

impl Source for NodeSource {
    fn open(&self) -> Opened {
        let Self { tree, records, node } = self;
        if !node.is_upper() || node.state().is_unlinked() {
            return Ok(None);
        }
        let handle = match node.is_dir() {
            true => tree.readable_dir(node),
            false => tree.open_upper(node, Access::Read),
        };
        let handle = handle.unless(&[Errno::NOENT, Errno::STALE, Errno::NOTDIR, Errno::LOOP])?;
        let upper_exists = || tree.upper_layer()?.root.stat().map(|root| root.nlink > 0);
        // A later daemon on this upper may have moved the file, which then still needs its record.
        if handle.is_none()
            && node.state().durability().is_some_and(State::is_recorded)
            && upper_exists() == Ok(true)
        {
            records.iter().for_each(|records| records.abandon());
        }
        Ok(handle.map(|handle| handle as _))
    }

    fn path(&self) -> Option<PathBuf> {
        self.node.try_path().map(|path| Path::new("/").join(path))
    }
}

impl Drop for NodeSource {
    fn drop(&mut self) {
        // The descriptor of a deleted file goes with its node in a moment.
        if self.node.is_file() && self.node.try_state().is_none_or(|state| !state.is_unlinked()) {
            self.tree.caches.fds.settle(self.node.upper_key());
        }
    }
}

struct BaselineSource(Arc<Handle>);

impl Source for BaselineSource {
    fn open(&self) -> Opened {
        Ok((self.0.stat()?.nlink > 0).then(|| self.0.clone() as _))
    }
}

struct SessionSource(Arc<Session>);

impl Source for SessionSource {
    fn open(&self) -> Opened {
        Ok(self.0.dir.place().open(Access::Read).found()?.map(|dir| Arc::new(dir) as _))
    }

    /// On btrfs an fsync logs one inode, and commits nothing else.
    fn before_fsync(&self) -> io::Result<()> {
        if self.0.dir.filesystem()? == Filesystem::Btrfs {
            self.0.dir.commit_btrfs_transaction()?;
        }
        Ok(())
    }
}

/// A name that is being taken from a file. A barrier that waits for the file's changes goes on
/// waiting until their removal is durable.
pub struct RemoveGuard<'a> {
    durability: &'a Durability,
    pub(super) dirty_since: Option<DirtySince>,
}

impl RemoveGuard<'_> {
    /// The changes to `successor`, which are tracked by now, take the place of the file's own.
    pub fn commit(&self, successor: &Node) {
        if let Some((since, id)) = self.dirty_since.as_ref().zip(self.durability.tracked(successor))
        {
            since.pass_to(id);
        }
    }
}

impl Durability {
    pub(super) fn source(&self, node: &Arc<Node>) -> Arc<dyn Source> {
        let (tree, records) = (self.tree.clone(), self.records.clone());
        Arc::new(NodeSource { tree, records, node: node.clone() })
    }

    /// The node's id in the tracker, if its changes are to be made durable.
    fn tracked(&self, node: &Node) -> Option<FileId> {
        let state = node.state();
        state.upper_id().filter(|_| !state.is_unlinked() && !self.options.volatile)
    }

    pub fn new_file(&self, id: FileId, placement: Placement) -> UpperFile {
        self.states.created(id, placement)
    }

    /// For a copy that another daemon has made, and may keep a record of.
    pub fn foreign_copy(&self, node: &Node, id: FileId) -> UpperFile {
        let tag = node.is_file().then_some(DurabilityTag::PENDING_NOTE);
        UpperFile::new(id, tag.unwrap_or_default())
    }

    /// To be called with the node's state, which has been locked since before the rename or link.
    pub fn name_changed(&self, node: &mut node::State) {
        self.states.moved(node);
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

    pub fn track_truncation(&self, id: FileId, size: u64) {
        self.writeback.truncated(id, size);
    }

    /// For attributes, and a directory's entries.
    pub fn track_metadata(&self, node: &Arc<Node>) {
        let (Some(id), Ok(upper)) = (self.tracked(node), self.tree.writable()) else { return };
        if node.is_dir() || node.is_file() {
            return self.writeback.changed(id, || self.source(node));
        }
        self.track_special_files(upper);
    }

    /// Symlinks and special files cannot be opened for an fsync. The fsync of a later change to our
    /// own directory commits their changes too.
    pub(super) fn track_special_files(&self, upper: &Upper) {
        let Some(session) = upper.session.get().or_log("write to the workdir") else { return };
        session.dir.set_times(TIME_NOW, TIME_NOW).or_log("touch the workdir");
        self.writeback.changed(SESSION_ID, || Arc::new(SessionSource(session.clone())));
    }

    pub fn track_baseline(&self, file: &Arc<Handle>) {
        if !self.options.volatile {
            self.writeback.changed(BASELINE_ID, || Arc::new(BaselineSource(file.clone())));
        }
    }

    /// The baseline's file is about to be replaced or removed.
    pub fn discard_baseline(&self) {
        self.writeback.discard(BASELINE_ID);
    }

    /// Polls a file that a passthrough writer has open. Returns the id to give to [`Self::unwatch`].
    pub fn watch(&self, node: &Arc<Node>) -> Option<FileId> {
        self.tracked(node).inspect(|&id| self.writeback.watch(id, self.source(node)))
    }

    pub fn unwatch(&self, id: FileId) {
        self.writeback.unwatch(id);
    }

    /// The upper had no room for data that its writer takes for written already.
    pub fn data_lost(&self, node: &Arc<Node>, errno: Errno) {
        if !node.is_removed() {
            let id = node.upper_id().unwrap_or_else(|_| node.state().number());
            self.writeback.lost(id, &*self.source(node), &errno.into());
        }
    }

    /// Whether the upper still has a file that the disk failed to take.
    pub fn has_damaged_files(&self) -> bool {
        self.writeback.has_failed_files()
    }

    /// To be called before `node` loses a name.
    pub fn begin_remove(&self, node: &Node) -> RemoveGuard<'_> {
        let dirty_since = self.tracked(node).and_then(|id| self.writeback.dirty_since(id));
        RemoveGuard { durability: self, dirty_since }
    }

    /// The upper inode has no name any more, so its data is never written.
    pub fn discard(&self, id: FileId) {
        self.writeback.discard(id);
    }

    /// The bytes that copy-ups have added to the backlog since the last call.
    pub fn take_unthrottled_bytes(&self) -> u64 {
        self.unthrottled_bytes.swap(0, Relaxed)
    }
}
