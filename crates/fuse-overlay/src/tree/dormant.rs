//! Waking the nodes that the last server saved.
//!
//! A node that has a name is woken by looking that name up: when a request needs it, or else in the
//! background. `restart/` wakes the nameless nodes before the first request.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::sync::Arc;

use super::{Stale, Tree};
use crate::node::Node;
use crate::saved::schema::{SavedNode, Whereabouts};
use crate::sys::Result;

impl Tree {
    /// The node that the kernel calls `id`. The caller holds no lock of a node.
    pub fn node(&self, id: u64) -> Result<Arc<Node>> {
        if let Ok(node) = self.table.get(id) {
            return Ok(node);
        }
        let (mut names, mut seen, mut at) = (Vec::new(), HashSet::new(), id);
        while let Some((_, SavedNode { whereabouts: Whereabouts::Named { parent, name }, .. })) =
            self.table.records.dormant(at).filter(|_| seen.insert(at))
        {
            names.push((parent, name));
            at = parent;
        }
        // Another request may wake any of them first, and then rename it.
        let mut woken = None;
        for (parent, name) in names.iter().rev() {
            if let Ok(parent) = self.table.get(*parent) {
                woken = self.child(&parent, name)?;
            }
        }
        let node = self.table.get(id);
        drop(woken);
        node
    }

    /// Wakes the node that has this name, if that is dormant.
    pub fn wake(&self, parent: &Arc<Node>, name: &OsStr) {
        if self.table.records.has_dormant() {
            // Whoever needs the node meets the same error.
            drop(self.child(parent, name));
        }
    }

    /// Wakes nodes that may be a file which was just found under another name. The caller holds no
    /// lock of a node.
    pub(super) fn wake_other_names(&self, ids: &[u64]) {
        for &id in ids {
            // If its name is gone, the inode gets a new node.
            drop(self.node(id));
        }
    }

    /// Runs [`Self::wake_all`], and then `then`. `refresh` and `apply` wait for both, without holding
    /// up requests as they would behind the pause lock. The caller does not hold that.
    pub fn catch_up<T>(&self, then: impl FnOnce() -> T) -> T {
        let _catching_up = self.catching_up.lock();
        drop(self.enter());
        self.wake_all();
        then()
    }

    /// Wakes every node that the kernel still knows. The caller keeps `refresh` and `apply` out.
    pub fn wake_all(&self) {
        for id in self.table.records.dormant_ids() {
            if self.table.records.dormant(id).is_some_and(|(lookups, _)| lookups > 0)
                && let Err(errno) = self.node(id)
            {
                log::debug!("cannot find the file of node {id} again: {errno}");
            }
        }
        self.table.records.drop_dormant(|lookups| lookups == 0);
    }

    /// The names that the kernel has for files that could not be found again.
    pub(super) fn lost_entries(&self) -> impl Iterator<Item = Stale> {
        self.table.records.dormant_ids().into_iter().filter_map(|id| {
            match self.table.records.dormant(id)?.1.whereabouts {
                Whereabouts::Named { parent, name } => Some(Stale::Entry { parent, name }),
                Whereabouts::Nameless { .. } => None,
            }
        })
    }
}
