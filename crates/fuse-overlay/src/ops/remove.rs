//! unlink and rmdir, and what becomes of a file that loses its last name.

use std::ffi::OsStr;
use std::sync::Arc;

use writeback::FileId;

use super::base::Recording;
use super::{Need, lock_entries, still_leads_to};
use crate::checkpoints::Removal;
use crate::node::{Facts, Locator, Node, State};
use crate::overlay::Overlay;
use crate::sync::MutexGuard;
use crate::sys::{Errno, OrLog, Result};
use crate::tree::Step;
use crate::upper::Slot;

/// What keeps an upper file within reach once a name of it is gone.
pub(super) struct Unlinking<'a> {
    locator: Option<Box<Locator>>,
    last_name: bool,
    removal: Removal<'a>,
}

impl Overlay {
    pub fn unlink(&self, parent: &Arc<Node>, name: &OsStr) -> Result<()> {
        self.remove(parent, name, false)
    }

    pub fn rmdir(&self, parent: &Arc<Node>, name: &OsStr) -> Result<()> {
        self.remove(parent, name, true)
    }

    /// Takes an empty file or directory out of the upper, and leaves no whiteout. What the lower
    /// layers have there shows only in an overlay that is opened later.
    pub fn uncover(&self, parent: &Arc<Node>, name: &OsStr, node: &Arc<Node>) -> Result<()> {
        self.prepare_to_lose_name(node, parent, name)?;
        let _change = self.quota.begin_change(parent);
        let _entries = lock_entries([parent, node]);
        self.remove_locked(parent, name, node, true)
    }

    fn remove(&self, parent: &Arc<Node>, name: &OsStr, wants_dir: bool) -> Result<()> {
        self.tree.writable()?;
        let mut retried = false;
        loop {
            let node = self.tree.child(parent, name)?.ok_or(Errno::NOENT)?;
            match (wants_dir, node.is_dir()) {
                (true, false) => return Err(Errno::NOTDIR),
                (false, true) => return Err(Errno::ISDIR),
                _ => {}
            }
            self.copy_up(parent, Need::Removal)?;
            self.prepare_to_lose_name(&node, parent, name)?;
            let _change = self.quota.begin_change(parent);
            let _count = freeze_link_count(&node);
            let _entries = lock_entries([parent, &node]);
            if still_leads_to(parent, name, Some(&node))? {
                let is_bare = self.is_bare_dir(parent, name, &node)?;
                let removed = self.remove_locked(parent, name, &node, is_bare);
                if removed.is_err() {
                    parent.knowledge.forget(Facts::NO_WHITEOUTS);
                }
                match removed {
                    Err(Errno::NOTEMPTY | Errno::EXIST) if is_bare => {
                        node.knowledge.forget(Facts::ENTRIES);
                    }
                    // Another daemon on this upper has taken the name, so look again.
                    Err(Errno::EXIST)
                        if !node.is_upper() && !std::mem::replace(&mut retried, true) =>
                    {
                        node.leave_link(&mut node.state(), parent, name);
                    }
                    outcome => return outcome,
                }
            }
        }
    }

    /// The count of an indexed file's names is kept in its upper file, so it needs one.
    pub(super) fn prepare_to_lose_name(
        &self,
        node: &Arc<Node>,
        parent: &Arc<Node>,
        name: &OsStr,
    ) -> Result<()> {
        self.before_change(node, false)?;
        if node.state().is_indexed() {
            self.copy_up(node, Need::Removal)?;
            self.link_up(node, parent, &name.into())?;
        } else if !node.is_dir() && !node.is_file() {
            // With one name left, it might be taken for a copy of the lower file of that name.
            self.tree.keep_number(node).or_log("store a file's number");
        }
        Ok(())
    }

    /// Whether `node` is a directory that only the upper has, and that is known to be empty.
    fn is_bare_dir(&self, parent: &Node, name: &OsStr, node: &Node) -> Result<bool> {
        Ok(node.directory().is_ok_and(|directory| directory.child_count() == 0)
            && self.tree.knows(node, Facts::NAMES)
            && node.stack().is_none()
            && !self.tree.lower_has(parent, name)?)
    }

    /// The caller holds the entries locks of `parent` and `node`. A bare node needs no whiteout.
    fn remove_locked(
        &self,
        parent: &Arc<Node>,
        name: &OsStr,
        node: &Arc<Node>,
        is_bare: bool,
    ) -> Result<()> {
        let upper = self.tree.writable()?;
        if node.is_dir() && !is_bare && !self.tree.is_empty(node)? {
            return Err(Errno::NOTEMPTY);
        }
        let dir = self.tree.upper_dir(parent)?;
        let slot = Slot { dir: &dir, name };
        self.preserver.before_name_change(parent, Some(name));
        let (unlinking, removal) =
            (prepare_unlinking(self, node)?, self.durability.begin_remove(node));
        let hide = unlinking.is_none() || !is_bare && self.tree.lower_has(parent, name)?;
        let in_one_step = upper.abilities.whiteout_devices && upper.abilities.exchange;
        if hide && !in_one_step && unlinking.is_some() && node.stack().is_some() {
            self.tree.keep_dir_number(node).or_log("store a directory's number");
        }

        let recording = if is_bare { None } else { self.record_removal(node) };
        let step = removal_step(node, parent, name, unlinking.as_ref());
        let _noted = self.tree.begin_name_change(step, None);
        let mut state = node.state();
        let mut remains = None;
        match &unlinking {
            None => upper.hide(slot)?,
            Some(_) if is_bare && node.is_dir() => upper.rmdir(slot)?,
            Some(_) if node.is_dir() => remains = upper.remove_dir(slot, hide)?,
            Some(_) => upper.remove_file(slot, hide)?,
        }
        let gone = remove_name(node, &mut state, parent, name, unlinking);
        drop(state);
        recording.into_iter().for_each(Recording::commit);
        if let Some(remains) = remains {
            self.durability.writeback().reap(Box::new(remains));
        }
        self.name_removed(node, gone);
        self.tree.name_removed(parent, name);
        self.durability.track_metadata(parent);
        removal.commit(parent);
        Ok(())
    }

    /// To be called with what [`remove_name`] returned, once the node's state is unlocked.
    pub(super) fn name_removed(&self, node: &Arc<Node>, gone: Gone) {
        match gone {
            Gone::Name => self.durability.track_metadata(node),
            Gone::File(id, old_locator) => {
                if let (Some(Locator::IndexEntry(name)), Some(index)) =
                    (old_locator.as_deref(), self.tree.index())
                {
                    index.dir.unlink(name).or_log("remove an index entry");
                    // A restore may bring the lower file's names back.
                    self.tree.table.part(node.state().number(), node);
                }
                self.quota.lost_last_name(node, id);
                if let Ok(upper) = self.tree.writable() {
                    node.state().count_as_deleted(upper.deleted.add());
                }
                self.durability.discard(id);
                self.tree.forget_upper_inode(id);
            }
        }
    }
}

/// An indexed file's link count is the sum of two stored numbers. A copy-up through another of its
/// names changes one and then the other, under this lock.
pub(super) fn freeze_link_count(node: &Node) -> Option<MutexGuard<'_, ()>> {
    let indexed = node.state().is_indexed();
    indexed.then(|| node.lock_copy_up())
}

pub(super) enum Gone {
    Name,
    File(FileId, Option<Box<Locator>>),
}

pub(super) fn removal_step<'a>(
    node: &'a Node,
    parent: &'a Node,
    name: &'a OsStr,
    unlinking: Option<&'a Unlinking>,
) -> Step<'a> {
    let locator = unlinking.and_then(|it| it.locator.as_deref());
    let last_name = unlinking.is_some_and(|it| it.last_name);
    Step::Remove { node, from: (parent, name), locator, last_name }
}

/// Records that the upper or a whiteout has taken `name` from `node`.
pub(super) fn remove_name(
    node: &Node,
    state: &mut State,
    parent: &Node,
    name: &OsStr,
    unlinking: Option<Unlinking>,
) -> Gone {
    node.remove_link(state, parent, name);
    let (Some(id), Some(Unlinking { locator, last_name, removal })) = (state.upper_id(), unlinking)
    else {
        return Gone::Name;
    };
    removal.commit();
    if last_name {
        return Gone::File(id, state.lost_last_name(locator));
    }
    if state.links().is_empty() {
        state.keep_reachable(locator);
    }
    Gone::Name
}

/// `None` for a node that only a lower layer has.
pub(super) fn prepare_unlinking<'a>(
    Overlay { tree, quota, preserver, .. }: &'a Overlay,
    node: &Node,
) -> Result<Option<Unlinking<'a>>> {
    if !node.is_upper() {
        return Ok(None);
    }
    let upper = tree.writable()?;
    let handle = tree.locate_upper(node)?;
    let mut last_name = node.is_dir() || tree.knows(node, Facts::ATTRIBUTES);
    let has_other_names = tree.epoch().is_some() && {
        let state = node.state();
        state.links().len() > 1 && !state.is_indexed()
    };
    if !(last_name || has_other_names) || quota.is_enforced() {
        let stat = handle.stat()?;
        quota.before_removal(node.upper_id()?, handle.place(), &stat);
        let mut names = i64::from(stat.nlink);
        if node.state().is_indexed() {
            names += i64::from(upper.layer.marks(handle.place())?.extra_links);
        }
        last_name = node.is_dir() || names <= 1;
    }
    if preserver.is_on() {
        // A link among the checkpoints moves the ctime, even if the name stays after all.
        node.knowledge.forget(Facts::STAT);
    }
    let removal = preserver.before_removal(quota, (node.upper_id()?, &handle), last_name)?;
    Ok(Some(Unlinking { locator: tree.locator_for(node, handle)?, last_name, removal }))
}
