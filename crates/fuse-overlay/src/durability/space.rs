//! Giving back the space that is kept only to spare a caller the wait for the disk.

use std::sync::{Arc, mpsc};

use layer::format::{Pending, Risk};

use super::Durability;
use super::records::RecordKind;
use crate::node::Node;

impl Durability {
    /// Returns once the files that have been handed to the reaper are freed.
    pub fn wait_for_reaper(&self) {
        let (sender, receiver) = mpsc::channel::<()>();
        self.writeback.reap(Box::new(sender));
        // Nothing is sent. The wait ends when the reaper drops the sender.
        receiver.recv().ok();
    }

    /// Makes each unfinished replacement durable, so that its record frees the old file. The
    /// caller holds no lock of a node.
    pub fn free_replaced_files(&self) {
        let ids = self.records.as_ref().map(|records| records.replacements()).unwrap_or_default();
        // The last server's replacements are known only by their notes.
        let inherited = self.records.as_ref().filter(|records| records.has_inherited());
        let mut inherited = inherited.filter(|_| self.adopt_inherited().is_ok());
        let may_be_inherited = inherited.is_some();
        let is_inherited = |node: &Arc<Node>| {
            let keeps_old_file = |it: Pending| matches!(it.risk, Risk::Replacement { .. });
            may_be_inherited && self.pending(node).map_or(true, |it| it.is_some_and(keeps_old_file))
        };
        let id_of = |node: &Arc<Node>| {
            node.upper_id().ok().filter(|id| ids.contains(id) || is_inherited(node))
        };
        for node in self.tree.table.nodes().iter().filter(|node| node.is_file()) {
            if let Some(id) = id_of(node).filter(|&id| !self.writeback.has_failed(id))
                && let Err(errno) = self.fsync(node, false)
            {
                inherited = None;
                // An fsync reports a write error only once, and the file's writer has yet to hear.
                if self.writeback.has_failed(id) {
                    self.data_lost(node, errno);
                }
            }
        }
        if let Some(records) =
            inherited.filter(|it| !it.are_abandoned() && !self.has_damaged_files())
        {
            records.retire_inherited(|kind| kind == RecordKind::Replaced);
        }
        self.wait_for_reaper();
    }
}
