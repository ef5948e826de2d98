//! Bringing one file to the disk now: for fsync, or before a name or a change depends on it.

use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::SystemTime;

use layer::format::time_key;
use writeback::FileId;

use super::{Durability, Guarantee};
use crate::node::Node;
use crate::sync::MutexGuard;
use crate::sys::{self, Access, Errno, FileType, Handle, Result, TIME_NOW, Timespec, timespec};
use crate::upper::{Index, TempFile};

impl Durability {
    /// Makes sure that what is done next reaches the disk no earlier than the file's data.
    pub(super) fn write_first(&self, id: FileId, file: &Handle, range: Range<u64>) -> Result<()> {
        match self.guarantee() {
            _ if range.is_empty() => Ok(()),
            Guarantee::Volatile => Ok(()),
            Guarantee::Journal => self.writeback.write_out(id, file.as_fd(), range),
            Guarantee::Transactions | Guarantee::OrderedMetadata | Guarantee::Unordered => {
                self.writeback.fsync(id, file.as_fd(), false)
            }
        }
        .map_err(|error| sys::errno_of(&error))
    }

    /// The same for all of a node's data, before it gets a name that had other content.
    pub fn write_before_rename(&self, node: &Node) -> Result<()> {
        if !node.is_file() || self.guarantee() == Guarantee::Volatile {
            return Ok(());
        }
        let file = self.tree.open_and_keep(node, Access::Read)?;
        self.write_first(node.upper_id()?, &file, 0..file.stat()?.size)
    }

    /// A directory that is moved without its redirect or its opaque marker shows the wrong content.
    pub fn write_markers_before_rename(&self, dir: &Node) -> Result<()> {
        match self.guarantee() {
            Guarantee::Unordered => self.fsync_alone(dir, false),
            _ => Ok(()),
        }
    }

    /// Under an owner override a symlink is a regular file, which is no use without its data.
    pub fn write_before_publishing(&self, temp: &TempFile, kind: FileType) -> Result<()> {
        let holds_target = kind == FileType::Symlink && temp.stat.is_file();
        match holds_target && self.guarantee() != Guarantee::Volatile {
            true => temp.handle.fsync(),
            false => Ok(()),
        }
    }

    /// Whether the file must be [released](Self::release) before its data or name changes.
    pub fn has_record(&self, node: &Node) -> bool {
        self.states.of(node).has_record()
    }

    /// Frees a file from its record, by writing its first `kept` bytes. The rest is about to be cut
    /// off. The caller holds no lock of the node.
    pub fn release(&self, node: &Arc<Node>, kept: u64) -> Result<()> {
        if !self.has_record(node) {
            return Ok(());
        }
        let _copy_up = node.lock_copy_up();
        if !self.has_record(node) {
            return Ok(());
        }
        let (id, file) = (node.upper_id()?, self.tree.upper_file(node, Access::Read)?);
        self.write_first(id, &file, 0..kept.min(file.stat()?.size))?;
        // After a write error the page cache still shows the right bytes, and no later write-out
        // fails. The record is all that has the old content, so it stays.
        if kept > 0 && self.writeback.has_failed(id) {
            return Err(Errno::IO);
        }
        self.drop_pending(node, &file)
    }

    /// The caller holds the node's copy-up lock.
    fn drop_pending(&self, node: &Arc<Node>, file: &Handle) -> Result<()> {
        self.tree.writable()?.edit_note(file, |note| note.pending = None)?;
        self.states.released(&mut node.state());
        self.track_metadata(node);
        Ok(())
    }

    /// Runs `unmark`, which cuts a filled metadata-only copy off from its lower data, once the first
    /// `kept` bytes are written. The caller holds the node's copy-up lock.
    pub fn finish_metacopy(
        &self,
        node: &Arc<Node>,
        file: &Handle,
        kept: u64,
        unmark: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.write_first(node.upper_id()?, file, 0..kept)?;
        unmark()?;
        let mut state = node.state();
        state.detach_from_lower();
        self.states.released(&mut state);
        drop(state);
        self.track_metadata(node);
        Ok(())
    }

    /// Recovery leaves a file alone whose mtime it does not expect, so the note learns of a new one
    /// first. Returns the time to set, and a lock to hold until it is set.
    pub fn begin_set_mtime<'a>(
        &self,
        node: &'a Arc<Node>,
        file: &Handle,
        mtime: Timespec,
    ) -> Result<(Timespec, Option<MutexGuard<'a, ()>>)> {
        // A time that the upper filesystem may clamp cannot be noted in advance.
        if i32::try_from(mtime.tv_sec).is_err() {
            self.release(node, u64::MAX)?;
        }
        // Filling a metadata-only copy puts its times back, and must not undo this change.
        if !self.has_record(node) && !node.state().is_metacopy() {
            return Ok((mtime, None));
        }
        let copy_up = node.lock_copy_up();
        let mtime = if mtime == TIME_NOW { timespec(SystemTime::now()) } else { mtime };
        let mtimes = [file.stat()?.mtime, mtime].map(time_key);
        self.tree.writable()?.edit_note(file, |note| {
            if let Some(pending) = note.pending.as_mut().filter(|it| it.mtimes.contains(&mtimes[0]))
            {
                pending.mtimes = mtimes;
            }
        })?;
        Ok((mtime, Some(copy_up)))
    }

    /// Whether each change of a file's data must be durable when it returns, as `-o sync` asks.
    pub fn is_synchronous(&self) -> bool {
        self.options.mount.is_synchronous() && !self.options.volatile
    }

    /// For the changes of data that the kernel does not follow with an FSYNC on such a mount. The
    /// caller holds no lock of the node.
    pub fn fsync_if_synchronous(&self, node: &Arc<Node>) -> Result<()> {
        if self.is_synchronous() { self.fsync(node, false) } else { Ok(()) }
    }

    /// The flusher reaches directories through nodes, and the index has none. Where no journal
    /// takes its entries along, they are synced at once.
    pub fn index_changed(&self, index: &Index) -> Result<()> {
        if self.guarantee() == Guarantee::Unordered { index.dir.fsync() } else { Ok(()) }
    }

    pub fn fsync_may_wait(&self) -> bool {
        !self.options.volatile
    }

    /// Also makes durable the copy-ups and renames that gave the file its place. The caller holds no
    /// lock of the node.
    pub fn fsync(&self, node: &Arc<Node>, data_only: bool) -> Result<()> {
        if self.options.volatile || self.tree.is_read_only() || !node.is_upper() {
            return Ok(());
        }
        self.states.fsync_begun(node);
        if !self.is_uncommitted(node) {
            self.release(node, u64::MAX)?;
        }
        let needs_parent = |node: &Node| self.states.of(node).needs_directory_fsync();
        // The lock keeps a change of the note from slipping in before the file counts as synced.
        let copy_up = needs_parent(node).then(|| node.lock_copy_up());
        self.fsync_alone(node, data_only && !needs_parent(node))?;
        // The file is whole now, so its note does no harm while it is still on the disk.
        if copy_up.is_some() && self.is_uncommitted(node) {
            self.drop_pending(node, &*self.tree.upper_handle(node)?)?;
        }
        let mut synced = vec![node.clone()];
        let mut entry_unsynced = needs_parent(node);
        let is_indexed = || node.state().is_indexed();
        if let Some(index) = self.tree.index().filter(|_| entry_unsynced && is_indexed()) {
            index.dir.fsync()?;
        }
        for dir in node.ancestors().filter(|dir| dir.is_upper()) {
            let dir_unsynced = needs_parent(&dir);
            if entry_unsynced || dir_unsynced {
                self.fsync_alone(&dir, false)?;
                synced.push(dir);
            }
            entry_unsynced = dir_unsynced;
        }
        synced.iter().for_each(|node| self.states.fsynced(node));
        Ok(())
    }

    pub(super) fn fsync_alone(&self, node: &Node, data_only: bool) -> Result<()> {
        let file = match node.is_dir() {
            true => self.tree.readable_dir(node)?,
            false if node.is_file() => self.tree.open_and_keep(node, Access::Read)?,
            false => return Err(Errno::INVAL),
        };
        let synced = self.writeback.fsync(node.upper_id()?, file.as_fd(), data_only);
        synced.map_err(|error| sys::errno_of(&error))
    }
}
