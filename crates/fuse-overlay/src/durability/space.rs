//! Giving back the space that is kept only to spare a caller the wait for the disk.

use std::sync::mpsc;

use super::Durability;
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
        let id_of = |node: &Node| node.upper_id().ok().filter(|id| ids.contains(id));
        for node in self.tree.table.nodes().iter().filter(|node| node.is_file()) {
            if let Some(id) = id_of(node).filter(|&id| !self.writeback.has_failed(id))
                && let Err(errno) = self.fsync(node, false)
                && self.writeback.has_failed(id)
            {
                // An fsync reports a write error only once, and the file's writer has yet to hear.
                self.writeback.lost(id, &errno.into());
            }
        }
        self.retire_inherited_records();
        self.wait_for_reaper();
    }
}
