//! Opens that the kernel serves from a layer's file itself, so that the daemon sees none of their I/O.

use std::sync::Arc;

use layer::Data;
use writeback::FileId;

use super::{Need, lock_entries};
use crate::node::{Link, Node, Passthrough};
use crate::overlay::Overlay;
use crate::sys::Result;
use crate::tree::Tree;

/// The data of a file that is not in a writable upper, if its readers should share the layer's own
/// pages. They then miss later changes, which is harmless for code: programs replace that whole.
pub fn data_to_share(tree: &Tree, node: &Node) -> Result<Option<Arc<dyn Data>>> {
    let data = tree.data(node)?;
    // Lookups find an indexed node by its number too, so it cannot be handed over.
    let is_shared = tree.is_read_only() || !node.state().is_indexed() && is_code(node, &*data)?;
    Ok(is_shared.then_some(data as _))
}

fn is_code(node: &Node, data: &dyn Data) -> Result<bool> {
    let has_suffix = |name: &[u8]| name.ends_with(b".pyc") || name.ends_with(b".jar");
    if node.first_link().is_some_and(|(_, name)| has_suffix(name.as_encoded_bytes())) {
        return Ok(true);
    }
    let mut magic = [0; 4];
    data.read_at(&mut magic, 0)?;
    Ok(magic == *b"\x7fELF")
}

pub fn was_handed_over(node: &Node) -> bool {
    node.state().passthrough() == Passthrough::HandedOver
}

pub fn was_passed_through(node: &Node) -> bool {
    node.state().was_passed_through()
}

pub fn data_is_in_upper(node: &Node) -> bool {
    let state = node.state();
    state.upper_id().is_some() && state.lower().is_none()
}

impl Overlay {
    /// Takes all names from a node, so that the next lookup makes another for its file. Returns the
    /// names. The caller holds no lock of a node.
    pub fn hand_over(&self, node: &Arc<Node>) -> Result<Vec<Link>> {
        if node.is_removed() {
            return Ok(Vec::new());
        }
        // The next node then starts in the upper, and is given no lower file.
        self.copy_up(node, Need::Data)?;
        let file = self.tree.locate_upper(node)?;
        loop {
            let links = node.state().links().to_vec();
            let _entries = lock_entries(links.iter().map(|link| &link.parent));
            let mut state = node.state();
            let is_known = |link: &Link| state.has_link(&link.parent, &link.name);
            if state.links().len() == links.len() && links.iter().all(is_known) {
                // The writeback tracker may still reach the file through this node.
                state.handed_over(self.tree.hold(file));
                state.upper_id().into_iter().for_each(|id| self.tree.table.unshare(id));
                links.iter().for_each(|link| node.leave_link(&mut state, &link.parent, &link.name));
                drop((state, _entries));
                return Ok(links);
            }
        }
    }

    /// Returns what to give to [`Self::last_passthrough_writer_closed`].
    pub fn first_passthrough_writer_opened(&self, node: &Arc<Node>) -> Option<FileId> {
        node.state().passthrough_opened();
        self.durability.watch(node)
    }

    pub fn last_passthrough_writer_closed(&self, node: u64, watched: FileId) {
        self.durability.unwatch(watched);
        if let Ok(node) = self.tree.table.get(node) {
            node.state().passthrough_closed();
        }
    }
}
