//! A copy-up must not hide a whole lower file behind a copy that a power cut can leave incomplete.
//!
//! A copy that stays equal to the lower file of its name is published unwritten, under a record.
//! Any other copy is written first.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use layer::Data;
use layer::format::{Pending, Risk, time_key};

use super::records::{AwaitingData, RecordRef};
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
    /// The data or the name is about to change.
    Change,
}

/// One copy-up. Dropping it says that the copy was not published.
pub struct CopyGuard<'a> {
    durability: &'a Durability,
    node: &'a Arc<Node>,
    /// The attributes that the copy is to have.
    stat: Stat,
    purpose: Purpose,
    record: Option<RecordRef>,
    /// The parts of a recorded copy that are not holes.
    data: Vec<Range<u64>>,
}

impl Durability {
    /// Whether a copy-up for this purpose waits for the disk.
    pub fn copy_may_wait(&self, purpose: Purpose) -> bool {
        match (self.guarantee(), purpose) {
            (Guarantee::Volatile, _) | (_, Purpose::NoData) => false,
            (guarantee, purpose) => guarantee != Guarantee::Journal || purpose == Purpose::Change,
        }
    }

    /// The caller holds the node's copy-up lock for as long as the guard lives.
    pub fn begin_copy<'a>(
        &'a self,
        node: &'a Arc<Node>,
        stat: Stat,
        purpose: Purpose,
    ) -> CopyGuard<'a> {
        CopyGuard { durability: self, node, stat, purpose, record: None, data: Vec::new() }
    }
}

impl CopyGuard<'_> {
    /// Makes a record if the copy may be published unwritten, and returns what its note must say.
    pub fn record(&mut self, temp: &TempFile, is_dense: bool) -> Result<Option<Pending>> {
        let Durability { tree, .. } = self.durability;
        let possible = self.purpose == Purpose::SameData
            && tree.writable()?.abilities.markers.is_some()
            && self.durability.guarantee() == Guarantee::Journal
            && !self.node.is_removed();
        if !possible {
            return Ok(None);
        }
        self.data = match is_dense {
            true => std::iter::once(0..self.stat.size).collect(),
            false => temp.handle.data_ranges(self.stat.size)?,
        };
        let risk = Risk::Copy { data_bytes: Some(bytes_in(&self.data)) };
        let record = self.durability.records()?.for_copy(tree.numbering.number(&temp.stat))?;
        let (size, mtimes) = (self.stat.size, [time_key(self.stat.mtime); 2]);
        Ok(Some(Pending { record: self.record.insert(record).id, size, mtimes, risk }))
    }

    /// The copy cannot have a note, so a record is no use to it.
    pub fn withdraw_record(&mut self) {
        if let Some(record) = self.record.take() {
            record.close();
        }
    }

    /// Makes the finished copy safe to publish, and returns the upper file for its node.
    pub fn prepare(&self, temp: &TempFile) -> Result<UpperFile> {
        let id = self.durability.tree.numbering.number(&temp.stat);
        self.durability.write_before_publishing(temp, self.stat.kind)?;
        if self.purpose != Purpose::NoData && self.record.is_none() && !self.node.is_removed() {
            // The copy is about to be deleted, and its error must not pass to the inode's next file.
            let written = self.durability.write_first(id, &temp.handle, 0..self.stat.size);
            written.inspect_err(|_| self.durability.discard(id))?;
        }
        Ok(self.durability.states.copied_up(id, self.record.is_some()))
    }

    /// The node has the copy now. Its record goes once the data is durable.
    pub fn commit(mut self) -> Result<()> {
        let Some(record) = self.record.take() else { return Ok(()) };
        let Self { durability, node, .. } = self;
        self.data.iter().for_each(|range| durability.track_data(node, range.clone()));
        durability.unthrottled_bytes.fetch_add(bytes_in(&self.data), Relaxed);
        let (id, awaiting) = (node.upper_id()?, AwaitingData::new(record));
        let retire = || awaiting.durable().into_iter().for_each(RecordRef::close);
        durability.writeback.when_durable(id, Box::new(retire));
        Ok(())
    }
}

impl Drop for CopyGuard<'_> {
    fn drop(&mut self) {
        self.withdraw_record();
    }
}
