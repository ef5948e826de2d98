//! A copy-up must not hide a whole lower file behind a copy that a power cut can leave incomplete.
//!
//! A copy that stays equal to the lower file of its name is published unwritten, under a record.
//! Any other copy is written first. On btrfs that is not enough: see `uncommitted.rs`.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use layer::Data;
use layer::format::{Pending, Risk, time_key};

use super::records::RecordRef;
use super::{Durability, Guarantee};
use crate::node::{Node, UpperFile};
use crate::sys::{Result, Stat, bytes_in};
use crate::upper::TempFile;

/// What is to become of a copy's data.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// The copy has none.
    NoData,
    /// The data stays that of the lower file of the same name, from which recovery can get it again.
    SameData,
    /// The data stays in the lower file.
    Metadata,
    /// The data is about to be written to, under the same name.
    Write,
    /// The data is about to change in some other way, or the name is.
    Change,
}

/// One copy-up. Dropping it says that the copy was not published.
pub struct CopyGuard<'a> {
    durability: &'a Durability,
    node: &'a Arc<Node>,
    /// The attributes that the copy is to have.
    stat: Stat,
    purpose: Purpose,
    record: Option<(RecordRef, Risk)>,
    /// On btrfs, making a record may commit a transaction, which must not catch the copy without its attributes.
    record_in_advance: Option<RecordRef>,
    /// The parts of a recorded copy that are not holes.
    data: Vec<Range<u64>>,
}

impl Durability {
    /// Whether a copy-up for this purpose waits for the disk.
    pub fn copy_may_wait(&self, purpose: Purpose) -> bool {
        match (self.guarantee(), purpose) {
            (Guarantee::Volatile, _) | (_, Purpose::NoData) => false,
            (_, Purpose::Metadata) => self.metacopy_may_wait(),
            (guarantee, purpose) => !guarantee.allows_records() || purpose != Purpose::SameData,
        }
    }

    /// The caller holds the node's copy-up lock for as long as the guard lives.
    pub fn begin_copy<'a>(
        &'a self,
        node: &'a Arc<Node>,
        stat: Stat,
        purpose: Purpose,
    ) -> CopyGuard<'a> {
        let may_need_one = self.guarantee() == Guarantee::Transactions
            && !matches!(purpose, Purpose::NoData | Purpose::Change);
        // A failure comes again when the copy takes its own.
        let record_in_advance = may_need_one.then(|| self.shared_record(0).ok()).flatten();
        let (record, data) = (None, Vec::new());
        CopyGuard { durability: self, node, stat, purpose, record, record_in_advance, data }
    }
}

impl CopyGuard<'_> {
    /// Makes a record if the copy may be published unwritten, and returns what its note must say.
    pub fn record(&mut self, temp: &TempFile, is_dense: bool) -> Result<Option<Pending>> {
        let Self { durability, node, purpose, stat: Stat { size, mtime, .. }, .. } = *self;
        let is_of_use = match (purpose, durability.guarantee()) {
            (Purpose::SameData, guarantee) => guarantee.allows_records(),
            (Purpose::Write | Purpose::Metadata, guarantee) => guarantee == Guarantee::Transactions,
            (Purpose::NoData | Purpose::Change, _) => false,
        };
        // Recovery looks for the lower file by name, and an index entry has none.
        let has_name = !node.is_removed() && !node.state().is_indexed();
        if !(is_of_use && has_name && durability.tree.writable()?.abilities.markers.is_some()) {
            return Ok(None);
        }
        let data = match is_dense {
            true => std::iter::once(0..size).collect(),
            false => temp.handle.data_ranges(size)?,
        };
        let record = durability.shared_record(durability.tree.numbering.number(&temp.stat))?;
        let data_bytes = bytes_in(&data);
        let mut risk = Risk::Uncommitted { data_bytes };
        if purpose == Purpose::SameData {
            (risk, self.data) = (Risk::Copy { data_bytes: Some(data_bytes) }, data);
        }
        let pending = Pending { record: record.id, size, mtimes: [time_key(mtime); 2], risk };
        self.record = Some((record, risk));
        Ok(Some(pending))
    }

    /// The copy cannot have a note, so a record is no use to it.
    pub fn withdraw_record(&mut self) {
        if let Some((record, _)) = self.record.take() {
            record.close();
        }
    }

    /// Makes the finished copy safe to publish, and returns the upper file for its node.
    pub fn prepare(&self, temp: &TempFile) -> Result<UpperFile> {
        let (durability, file, size) = (self.durability, &temp.handle, self.stat.size);
        let (id, risk) =
            (durability.tree.numbering.number(&temp.stat), self.record.as_ref().map(|it| it.1));
        durability.write_before_publishing(temp, self.stat.kind)?;
        let written = match (self.purpose, risk) {
            (Purpose::Write, Some(_)) => durability.write_into_transaction(id, file, size),
            (Purpose::NoData, _) | (_, Some(_)) => Ok(()),
            (Purpose::Metadata, None) if durability.guarantee() == Guarantee::Transactions => {
                file.fsync()
            }
            (Purpose::Metadata, None) => durability.write_metacopy(file),
            _ if self.node.is_removed() => Ok(()),
            _ => durability.write_first(id, file, 0..size),
        };
        // The copy is about to be deleted, and its error must not pass to the inode's next file.
        written.inspect_err(|_| durability.discard(id))?;
        Ok(durability.states.copied_up(id, risk))
    }

    /// The node has the copy now, and is tracked. Its record goes once the data is durable.
    pub fn commit(mut self) -> Result<()> {
        let Some((record, _)) = self.record.take() else { return Ok(()) };
        let Self { durability, node, .. } = self;
        self.data.iter().for_each(|range| durability.track_data(node, range.clone()));
        durability.unthrottled_bytes.fetch_add(bytes_in(&self.data), Relaxed);
        durability.keep_until_durable(node.upper_id()?, record);
        Ok(())
    }
}

impl Drop for CopyGuard<'_> {
    fn drop(&mut self) {
        self.withdraw_record();
        self.record_in_advance.take().into_iter().for_each(RecordRef::close);
    }
}
