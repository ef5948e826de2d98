//! Saving a change of names before it is made, since the server may die before the nodes show it.
//!
//! The record says where each node will be afterwards. `restart/names.rs` looks at the upper to see
//! whether the change was made.

use std::ffi::OsStr;

use super::Tree;
use crate::node::{Locator, Node};
use crate::saved::Saved;
use crate::saved::schema::{NameChange, NameStep, SavedNode, Whereabouts};

/// A directory and a name in it.
type At<'a> = (&'a Node, &'a OsStr);

/// What is about to happen to one node.
pub enum Step<'a> {
    Move {
        node: &'a Node,
        from: At<'a>,
        to: At<'a>,
    },
    Link {
        node: &'a Node,
        to: At<'a>,
    },
    /// `locator` is for a node that is left without a name.
    Remove {
        node: &'a Node,
        from: At<'a>,
        locator: Option<&'a Locator>,
        last_name: bool,
    },
}

/// Removes the record. Drop the guard after the nodes' states, and before the entries locks.
pub struct NameChangeGuard<'a>(&'a Saved, u64);

impl Drop for NameChangeGuard<'_> {
    fn drop(&mut self) {
        self.0.remove::<NameChange>(self.1);
    }
}

impl Step<'_> {
    fn record(self) -> NameStep {
        let (Self::Move { node, .. } | Self::Link { node, .. } | Self::Remove { node, .. }) = self;
        let state = node.state();
        let mut summary = state.summary(node);
        let named = |(dir, name): At<'_>| Whereabouts::Named { parent: dir.id, name: name.into() };
        let (from, to, whereabouts) = match self {
            Self::Move { from, to, .. } => (Some(from), Some(to), named(to)),
            Self::Link { to, .. } => {
                summary.unlinked = false;
                (None, Some(to), named(to))
            }
            Self::Remove { from, locator, last_name, .. } => {
                summary.unlinked = last_name;
                let locator = state.locator().filter(|_| !last_name).or(locator);
                let other = state.links().iter().find(|link| !link.is(from.0, from.1));
                let whereabouts = match other {
                    Some(link) => named((&link.parent, &link.name)),
                    None => state.nameless_whereabouts(locator),
                };
                (Some(from), None, whereabouts)
            }
        };
        let [from, to] = [from, to].map(|at| at.map(|(dir, name)| (dir.id, name.into())));
        NameStep { node: node.id, from, to, after: SavedNode { summary, whereabouts } }
    }
}

impl Tree {
    /// Saves steps that happen all at once or not at all. The caller holds the entries locks of
    /// their directories, and no state of a node.
    pub fn begin_name_change<'a>(
        &self,
        first: Step<'a>,
        second: Option<Step<'a>>,
    ) -> NameChangeGuard<'_> {
        // Two names of one node may be changed at the same time, in different directories.
        let (Step::Move { from: (dir, _), .. }
        | Step::Remove { from: (dir, _), .. }
        | Step::Link { to: (dir, _), .. }) = first;
        let saved = &self.table.saved;
        if saved.is_on() {
            let (first, second) = (first.record(), second.map(Step::record));
            saved.put(dir.id, &NameChange { first, second });
        }
        NameChangeGuard(saved, dir.id)
    }
}
