//! Hiding a lower file on btrfs without an fsync.
//!
//! Data that has been written belongs to the running transaction, as does the name that comes after it.
//! But anybody's fsync of a directory may log that name first, and a crash then leaves the file empty, or
//! as the last commit had it. The log does take the file's xattrs along. So the file gets a note, and recovery
//! removes it if it is incomplete, which shows the lower file again. Until the note goes, the file must neither
//! shrink nor move. A copy may be written to, since recovery can compare it with the lower file.

use std::os::fd::AsFd;
use std::sync::Arc;

use layer::Data;
use layer::format::{Pending, Risk, time_key};
use writeback::FileId;

use super::records::{AwaitingData, RecordRef};
use super::state::State;
use super::{Durability, Guarantee};
use crate::node::Node;
use crate::sys::{self, Extent, Handle, Result, Stat};

impl Durability {
    /// The record that copies and uncommitted files share.
    pub(super) fn shared_record(&self, id: FileId) -> Result<RecordRef> {
        self.records()?.for_copy(id, self.guarantee() == Guarantee::Transactions)
    }

    /// Closes `record` once the file's changes so far are durable.
    pub(super) fn keep_until_durable(&self, id: FileId, record: RecordRef) {
        let awaiting = AwaitingData::new(record);
        let retire = || awaiting.durable().into_iter().for_each(RecordRef::close);
        self.writeback.when_durable(id, Box::new(retire));
    }

    /// Makes the file's `size` bytes a part of the running transaction, or of an earlier one.
    pub(super) fn write_into_transaction(
        &self,
        id: FileId,
        file: &Handle,
        size: u64,
    ) -> Result<()> {
        self.writeback
            .write_out(id, file.as_fd(), 0..size)
            .map_err(|error| sys::errno_of(&error))?;
        if file.settle_extents() == Ok(true) { Ok(()) } else { self.write_first(id, file, 0..size) }
    }

    pub fn is_uncommitted(&self, node: &Node) -> bool {
        self.states.of(node) == State::Uncommitted
    }

    /// Readies `source` to be renamed over a file that only a lower layer has.
    /// False if it needs an fsync after all. The caller holds no lock of the node.
    pub(super) fn note_uncommitted(
        &self,
        source: &Arc<Node>,
        file: &Handle,
        &Stat { size, mtime, .. }: &Stat,
    ) -> Result<bool> {
        let (upper, id) = (self.tree.writable()?, source.upper_id()?);
        // Until the rename, a rollback would bring back what the source's own name hides.
        let hides = source.first_link().map(|(dir, name)| self.tree.lower_has(&dir, &name));
        // Recovery could not tell an earlier state of the source from another program's edit.
        let was_never_written =
            || file.extents().is_ok_and(|all| all.iter().all(|it| it.1 == Extent::Delayed));
        if size == 0 || hides.transpose()? != Some(false) || !was_never_written() {
            return Ok(false);
        }
        self.write_into_transaction(id, file, size)?;
        let data_bytes = file.data_bytes(size)?;
        let Ok(record) = self.shared_record(id) else { return Ok(false) };
        let (mtimes, risk) = ([time_key(mtime); 2], Risk::Uncommitted { data_bytes });
        let (_copy_up, pending) =
            (source.lock_copy_up(), Pending { record: record.id, size, mtimes, risk });
        if upper.edit_note(file, |note| note.pending = Some(pending)).is_err() {
            record.close();
            return Ok(false);
        }
        self.states.recorded(source);
        self.track_metadata(source);
        self.keep_until_durable(id, record);
        Ok(true)
    }
}
