//! FORGET, and the counts of lookups that a restart has left too high.
//!
//! A server may die after it has counted a reply that it never sent, or read a FORGET that it never
//! counted. That matters once the file is deleted, as it would keep its space. No lookup can lead to
//! such a file any more, so the kernel can be asked whether it still has it.

use std::sync::Arc;

use fuser::INodeNo;

use super::Handlers;
use crate::node::{Locator, Node};
use crate::sys::OrLog;

impl Handlers {
    pub fn forget(self: &Arc<Self>, INodeNo(id): INodeNo, count: u64) {
        self.tree.table.forget(id, count);
        self.drop_opens_if_forgotten(id);
        let left = self.is_successor.then(|| self.tree.table.known(id)).flatten();
        if left.is_some_and(|(node, _)| node.try_state().is_none_or(|state| state.is_unlinked())) {
            self.recount(vec![id]);
        }
    }

    fn drop_opens_if_forgotten(&self, id: u64) {
        if self.terms().passthrough {
            self.passthrough.drop_if_forgotten(id);
        }
    }

    /// Frees the deleted files among `ids` that the kernel has forgotten.
    pub fn recount(self: &Arc<Self>, ids: Vec<u64>) {
        let this = self.clone();
        self.page_cache.outside_requests(move || {
            for (node, lookups) in ids.iter().filter_map(|&id| this.tree.table.known(id)) {
                if this.is_beyond_lookups(&node)
                    && this.page_cache.has_inode(node.id).or_log("ask for an inode") == Some(false)
                {
                    this.tree.table.write_off(&node, lookups);
                    this.drop_opens_if_forgotten(node.id);
                }
            }
        });
    }

    /// The reply that introduces an empty O_TMPFILE file may still be on its way.
    fn is_beyond_lookups(&self, node: &Arc<Node>) -> bool {
        let state = node.state();
        let (is_unlinked, is_in_workdir) =
            (state.is_unlinked(), matches!(state.locator(), Some(Locator::WorkdirLink(_))));
        drop(state);
        is_unlinked && (!is_in_workdir || self.tree.getattr(node).is_ok_and(|it| it.size > 0))
    }
}
