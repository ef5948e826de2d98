//! Keeping a node to one version of its lower file, while others change the lower layers.
//!
//! The kernel keeps a file's size and pages, so a node whose data it has seen must never serve
//! another version. Such a node gives ESTALE, on which the kernel looks a path up again and gets a
//! new node. A node whose data nobody has seen can simply go on with the new version.

use std::ffi::OsStr;
use std::sync::Arc;

use layer::Inode;

use super::Tree;
use crate::lower::{Lower, LowerFile};
use crate::node::{Node, Pages, State};
use crate::sys::{Errno, Result, ResultExt, Stat};

/// The node's file, if only a lower layer has it.
pub(super) fn lower_only(node: &Node) -> Option<LowerFile> {
    let state = node.state();
    state.lower_file().filter(|_| state.upper_id().is_none()).cloned()
}

/// A file's data, and the lower version that it had when a read began. The node cannot say that
/// afterwards, since other requests may have copied it up or taken its name.
pub struct Reading {
    pub data: Arc<dyn Inode>,
    pub(super) version: Option<LowerFile>,
}

impl Reading {
    /// ESTALE if a lower file has been written to. Call it after reading.
    pub fn confirm(&self) -> Result<()> {
        self.version.as_ref().map_or(Ok(()), |version| version.confirm_data(&*self.data))
    }
}

impl Tree {
    /// ESTALE if the name of a lower file leads to another version by now.
    pub fn confirm_name(&self, node: &Node) -> Result<()> {
        lower_only(node).map_or(Ok(()), |file| file.stat().found()?.map(drop).ok_or(Errno::STALE))
    }

    /// With the writeback cache the kernel never takes a new size for an inode that it knows.
    pub(super) fn may_take_new_version(&self, state: &State) -> bool {
        state.pages() < Pages::Written && !self.options.writeback_cache
    }

    /// Points a node at the version that its name leads to now. The caller knows that the kernel
    /// has no page of the old one, and tells it the new size.
    pub fn take_new_version(&self, node: &Node) -> Result<Stat> {
        match self.caches.fds.get_lower(node.lower_key()) {
            // Another request has read the old version.
            Some(_) => Err(Errno::STALE),
            None => self.switch_version(node, 0),
        }
    }

    /// The same for a version of at least `size` bytes. The caller has the kernel drop its pages.
    pub fn switch_version(&self, node: &Node, size: u64) -> Result<Stat> {
        let old = lower_only(node).filter(|_| !self.options.writeback_cache);
        let new = old.ok_or(Errno::STALE)?.successor().found()?;
        let (new, stat) = new.filter(|(_, stat)| stat.size >= size).ok_or(Errno::STALE)?;
        let mut state = node.state();
        if state.upper_id().is_some() || state.links().is_empty() || state.is_indexed() {
            return Err(Errno::STALE);
        }
        state.lower_reloaded(Some(Lower::File(new)));
        self.caches.fds.remove(node.lower_key());
        Ok(stat)
    }

    /// For a node whose data has given ESTALE. Its attributes then do so too, so that the next open
    /// looks the name up again.
    pub fn give_up_version(&self, node: &Arc<Node>) -> Result<()> {
        if let Some((dir, name)) = node.first_link() {
            self.drop_stale_entry(&dir, &name, node)?;
        }
        self.caches.fds.remove(node.lower_key());
        Ok(())
    }

    /// Like [`Self::getattr`], for a request that may come from `fstat`, where nothing is retried.
    pub fn getattr_of_version(&self, node: &Arc<Node>) -> Result<Stat> {
        let (error, file) = match (self.getattr(node), lower_only(node)) {
            (Err(error @ (Errno::STALE | Errno::NOENT)), Some(file)) => (error, file),
            (outcome, _) => return outcome,
        };
        let named = file.with_place(|_, place| place.stat());
        if error == Errno::STALE && named.is_ok_and(|now| file.has_data_of(&now)) {
            return Err(error);
        }
        if let Some(data) = self.caches.fds.get_lower(node.lower_key()) {
            let stat = file.dir().layer().stat(data.place())?;
            if file.has_data_of(&stat) {
                return self.shown(node, stat);
            }
        }
        if self.may_take_new_version(&node.state()) || file.has_lost_name() {
            return self.take_new_version(node).and_then(|_| self.getattr(node));
        }
        // The kernel may have all of the old version in its pages.
        self.shown(node, file.last_attributes(file.dir().layer().root_stat))
    }

    /// The node has lost its name. Its readers go on while the daemon has their version open.
    pub(super) fn leave_lower(&self, node: &Node, state: &mut State) {
        let (fds, key) = (&self.caches.fds, node.lower_key());
        if let Some((file, data)) = state.lower_file().zip(fds.get_lower(key))
            && file.confirm_data(&*data).is_err()
        {
            fds.remove(key);
        }
        self.table.remember_sighting(state);
        state.lower_lost_name();
    }

    /// Brings the node that has `name` in line with what the lower layers have now.
    pub(super) fn revalidate(&self, dir: &Node, name: &OsStr) -> Result<()> {
        let directory = dir.directory()?;
        let Some(node) = directory.child(name).filter(|node| node.is_dir() || !node.is_upper())
        else {
            return Ok(());
        };
        let _entries = directory.lock_entries();
        if !node.state().has_link(dir, name) {
            return Ok(());
        }
        let name = name.into();
        let found = self.resolve(dir, &name)?.filter(|found| found.stat.kind == node.kind);
        let mut state = node.state();
        let is_current = match (state.lower(), found.as_ref().map(|found| found.state.lower())) {
            (Some(Lower::File(old)), Some(Some(Lower::File(new)))) => {
                old.dir().is_same_as(new.dir()) && old.stamp() == new.stamp()
            }
            (Some(Lower::Dir(old)), Some(Some(Lower::Dir(new)))) if old.is_same_as(new) => true,
            (_, Some(new)) if node.is_dir() && (new.is_some() || state.upper_id().is_some()) => {
                state.lower_reloaded(new.cloned());
                true
            }
            _ => state.upper_id().is_some(),
        };
        drop(state);
        if !is_current {
            // The caller's reply replaces the kernel's entry.
            self.disown(&node, dir, &name, &mut Vec::new());
        }
        Ok(())
    }
}
