//! One operation's claim on the room under the cap.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use layer::Data;
use writeback::FileId;

use super::meter::Meter;
use super::{FORGET_PATIENCE, POLL, Quota, State, Usage};
use crate::node::Node;
use crate::sys::{Errno, FileType, Handle, Result, Stat, bytes_in};

/// Dropping it measures the file again, and gives back what was reserved. Whoever makes or drops
/// one holds no state of a node.
#[must_use]
pub struct Change<'a> {
    quota: &'a Quota,
    file: Option<(FileId, Arc<Handle>)>,
    reserved: Usage,
}

impl Quota {
    /// For a change that makes a file, and alters none.
    pub fn begin_new(&self) -> Change<'_> {
        Change { quota: self, file: None, reserved: Usage::default() }
    }

    /// To be called before the node's upper file may gain or lose blocks. It cannot fail, because
    /// deleting must always work.
    pub fn begin_change(&self, node: &Arc<Node>) -> Change<'_> {
        let mut change = self.begin_new();
        if !self.is_enforced() {
            return change;
        }
        let state = node.state();
        let (Some(id), is_unlinked) = (state.upper_id(), state.is_unlinked()) else {
            return change;
        };
        drop(state);
        if is_unlinked && !node.is_file() {
            return change;
        }
        let file = self.tree.locate_upper(node);
        self.with_ledger(|ledger| match &file {
            Err(_) => ledger.doubt(),
            Ok(_) if ledger.knows(id) => {}
            Ok(file) if is_unlinked => ledger.adopt(id, node, file.place()),
            Ok(file) => ledger.observe(id, file.place(), None),
        });
        change.file = file.ok().map(|file| (id, file));
        change
    }
}

impl Change<'_> {
    fn meter(&self) -> Option<Meter> {
        self.quota.with_ledger(|ledger| ledger.meter)
    }

    fn take(&mut self, state: &mut State, usage: Usage) {
        state.reserved = state.reserved + usage;
        self.reserved = self.reserved + usage;
    }

    /// Reserves as much of `wanted` as there is room for, and returns that.
    fn reserve_up_to(&mut self, wanted: Usage) -> Usage {
        let mut deadline = None;
        loop {
            let mut state = self.quota.state.lock();
            let mut may_clear = state.reserved != self.reserved;
            if !wanted.fits(state.room())
                && let Some(ledger) = &mut state.ledger
            {
                ledger.free_closed_files();
                may_clear |= ledger.has_deleted_files();
            }
            let granted = wanted.min(state.room().at_least_zero());
            if granted == wanted
                || !may_clear
                || *deadline.get_or_insert_with(|| Instant::now() + FORGET_PATIENCE)
                    < Instant::now()
            {
                self.take(&mut state, granted);
                return granted;
            }
            drop(state);
            std::thread::sleep(POLL);
        }
    }

    fn reserve(&mut self, bytes: u64, inodes: i64) -> Result<()> {
        let wanted = Usage::new(bytes, inodes);
        match self.meter().is_none() || self.reserve_up_to(wanted) == wanted {
            true => Ok(()),
            false => Err(Errno::NOSPC),
        }
    }

    /// For a name or an xattr, which may need a block, and so is refused once the cap is reached.
    pub fn reserve_metadata(&mut self) -> Result<()> {
        self.reserve(1, 0)
    }

    pub fn reserve_inode(&mut self, kind: FileType) -> Result<()> {
        let block = self.meter().filter(|_| kind == FileType::Directory).map(Meter::block);
        self.reserve(block.unwrap_or(1), 1)
    }

    /// For a copy that is to have the attributes `stat`, and the data of `data`.
    pub fn reserve_copy(&mut self, stat: &Stat, data: Option<&dyn Data>) -> Result<()> {
        match self.meter() {
            Some(meter) if stat.is_file() => self.reserve(meter.copy_bytes(data, stat.size)?, 1),
            _ => self.reserve_inode(stat.kind),
        }
    }

    /// For a checkpoint's copy of an upper file.
    pub fn reserve_object(&mut self, stat: &Stat) -> Result<()> {
        let charges_holes = self.meter().is_some_and(Meter::charges_holes);
        self.reserve(if charges_holes { stat.size } else { stat.allocated().min(stat.size) }, 1)
    }

    /// For the data of a metadata-only copy.
    pub fn reserve_data(&mut self, data: &dyn Data, size: u64) -> Result<()> {
        match self.meter().filter(|meter| !meter.charges_holes()) {
            Some(meter) => self.reserve(meter.copy_bytes(Some(data), size)?, 0),
            None => Ok(()),
        }
    }

    /// For a truncation, which makes only holes.
    pub fn reserve_size(&mut self, file: &Handle, size: u64) -> Result<()> {
        match self.meter().is_some_and(Meter::charges_holes) {
            true => self.reserve_all(file, 0..size),
            false => Ok(()),
        }
    }

    pub fn reserve_all(&mut self, file: &Handle, range: Range<u64>) -> Result<()> {
        let length = range.end - range.start;
        if self.reserve_write(file, range)? == length { Ok(()) } else { Err(Errno::NOSPC) }
    }

    /// Returns how many bytes at the start of `range` may be written, and fails if none may.
    pub fn reserve_write(&mut self, file: &Handle, range: Range<u64>) -> Result<u64> {
        let length = range.end - range.start;
        let Some(meter) = self.meter().filter(|_| length > 0) else { return Ok(length) };
        let blocks = meter.round_out(&range);
        if !meter.charges_holes() {
            let (mut state, most) = (self.quota.state.lock(), blocks.end - blocks.start);
            if Usage::new(most, 0).fits(state.room()) {
                self.take(&mut state, Usage::new(most, 0));
                return Ok(length);
            }
        }
        // Blocks that the file has already can be written to even past the cap.
        let uncharged = meter.uncharged(file, blocks)?;
        let mut left = self.reserve_up_to(Usage::new(bytes_in(&uncharged), 0)).bytes as u64;
        for gap in uncharged {
            let Some(rest) = left.checked_sub(gap.end - gap.start) else {
                let end = gap.start + left - left % meter.block();
                let fitting = end.min(range.end).checked_sub(range.start);
                return fitting.filter(|&bytes| bytes > 0).ok_or(Errno::NOSPC);
            };
            left = rest;
        }
        Ok(length)
    }
}

impl Drop for Change<'_> {
    fn drop(&mut self) {
        if self.file.is_none() && self.reserved == Usage::default() {
            return;
        }
        let mut state = self.quota.state.lock();
        state.reserved = state.reserved - self.reserved;
        if let (Some((id, file)), Some(ledger)) = (&self.file, &mut state.ledger)
            && ledger.knows(*id)
        {
            ledger.observe(*id, file.place(), None);
        }
    }
}
