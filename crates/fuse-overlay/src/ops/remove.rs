//! unlink and rmdir, and what becomes of a file that loses its last name.

use std::ffi::OsStr;
use std::sync::Arc;

use writeback::FileId;

use super::{Need, lock_entries, still_leads_to};
use crate::node::{Anchor, Node, State};
use crate::overlay::Overlay;
use crate::sync::MutexGuard;
use crate::sys::{Access, Errno, Filesystem, Handle, Result, ResultExt};
use crate::upper::Slot;

/// What keeps an upper file within reach once a name of it is gone.
pub(super) struct Parting {
    anchor: Option<Box<Anchor>>,
    last_name: bool,
}

impl Overlay {
    pub fn unlink(&self, parent: &Arc<Node>, name: &OsStr) -> Result<()> {
        self.remove(parent, name, false)
    }

    pub fn rmdir(&self, parent: &Arc<Node>, name: &OsStr) -> Result<()> {
        self.remove(parent, name, true)
    }

    fn remove(&self, parent: &Arc<Node>, name: &OsStr, wants_dir: bool) -> Result<()> {
        self.writable()?;
        let mut retried = false;
        loop {
            let node = self.child(parent, name)?.ok_or(Errno::NOENT)?;
            match (wants_dir, node.is_dir()) {
                (true, false) => return Err(Errno::NOTDIR),
                (false, true) => return Err(Errno::ISDIR),
                _ => {}
            }
            self.copy_up(parent, Need::Attributes)?;
            self.prepare_to_lose_name(&node, parent, name)?;
            let _count = freeze_link_count(&node);
            let _entries = lock_entries([parent, &node]);
            if still_leads_to(parent, name, Some(&node))? {
                match self.remove_locked(parent, name, &node) {
                    // Another daemon on this upper has taken the name, so look again.
                    Err(Errno::EXIST)
                        if !node.is_upper() && !std::mem::replace(&mut retried, true) =>
                    {
                        node.remove_link(&mut node.state(), parent, name);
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
        if node.state().indexed {
            self.copy_up(node, Need::Attributes)?;
            self.link_up(node, parent, &name.into())?;
        } else if !node.is_dir() && !node.is_file() {
            // Left with one name, it might be taken for a copy of the lower file there.
            self.keep_number(node).or_log("store a file's number");
        }
        Ok(())
    }

    fn remove_locked(&self, parent: &Arc<Node>, name: &OsStr, node: &Arc<Node>) -> Result<()> {
        let upper = self.writable()?;
        if node.is_dir() && !self.is_empty(node)? {
            return Err(Errno::NOTEMPTY);
        }
        let dir = self.upper_dir(parent)?;
        let slot = Slot { dir: &dir, name };
        let (parting, debt) = (self.prepare_parting(node)?, self.debt_of(node));
        let hide = parting.is_none() || self.lower_has(parent, name)?;
        let in_one_step = upper.abilities.whiteout_devices && upper.abilities.exchange;
        if hide && !in_one_step && parting.is_some() && node.stack().is_some() {
            self.keep_dir_number(node).or_log("store a directory's number");
        }

        let mut state = node.state();
        let mut remains = None;
        match &parting {
            None => upper.hide(slot)?,
            Some(_) if node.is_dir() => remains = upper.remove_dir(slot, hide)?,
            Some(_) => upper.remove_file(slot, hide)?,
        }
        let gone = part(node, &mut state, parent, name, parting);
        drop(state);
        if let Some(remains) = remains {
            self.writeback().reap(Box::new(remains));
        }
        self.parted(node, gone);
        self.entries_changed(parent);
        self.pass_debt(debt.as_ref(), parent);
        Ok(())
    }

    pub fn hold(&self, handle: Arc<Handle>) -> Box<Anchor> {
        Box::new(Anchor::Held { handle, _pin: self.caches.fds.pin() })
    }

    /// `None` for a node that only a lower layer has.
    pub(super) fn prepare_parting(&self, node: &Node) -> Result<Option<Parting>> {
        if !node.is_upper() {
            return Ok(None);
        }
        let upper = self.writable()?;
        let handle = self.upper_handle(node)?;
        let mut names = i64::from(handle.stat()?.nlink);
        if node.state().indexed {
            names += i64::from(upper.layer.marks(handle.place())?.extra_links);
        }
        let last_name = node.is_dir() || names <= 1;
        // NFS gives an open file that loses its name a visible new one.
        let must_close = upper.layer.filesystem == Filesystem::Remote && !node.is_dir();
        let anchor = match self.caches.fds.pin().filter(|_| !must_close) {
            Some(pin) => Some(Anchor::Held { handle, _pin: Some(pin) }),
            None if node.is_dir() => None,
            None => {
                let parked = upper.session.reserve();
                self.caches.fds.remove(node.upper_key());
                // A full disk must not keep files from being deleted.
                Some(match upper.link(&handle, parked.slot()) {
                    Ok(()) => Anchor::Parked(parked),
                    Err(_) => Anchor::Held {
                        handle: handle.place().open(Access::Path)?.into(),
                        _pin: None,
                    },
                })
            }
        };
        Ok(Some(Parting { anchor: anchor.map(Box::new), last_name }))
    }

    /// To be called with what [`part`] returned, once the node's state is unlocked.
    pub(super) fn parted(&self, node: &Arc<Node>, gone: Gone) {
        match gone {
            Gone::Name => self.track_metadata(node),
            Gone::File(id, old_anchor) => {
                if let (Some(Anchor::Indexed(name)), Some(index)) =
                    (old_anchor.as_deref(), &self.index)
                {
                    index.dir.unlink(name).or_log("remove an index entry");
                }
                self.forget_upper_inode(id);
            }
        }
    }

    /// The upper filesystem may give this inode's number to another file.
    pub fn forget_upper_inode(&self, id: FileId) {
        self.writeback().discard(id);
        self.table.unshare(id);
        self.unstored_numbers.remove(&id);
    }
}

/// An indexed file's count is two numbers, which a copy-up through another name changes in turn.
pub(super) fn freeze_link_count(node: &Node) -> Option<MutexGuard<'_, ()>> {
    let indexed = node.state().indexed;
    indexed.then(|| node.gate.lock())
}

pub(super) enum Gone {
    Name,
    File(FileId, Option<Box<Anchor>>),
}

/// Records that the upper or a whiteout has taken `name` from `node`.
pub(super) fn part(
    node: &Node,
    state: &mut State,
    parent: &Node,
    name: &OsStr,
    parting: Option<Parting>,
) -> Gone {
    node.remove_link(state, parent, name);
    let (Some(file), Some(Parting { anchor, last_name })) = (&mut state.upper, parting) else {
        return Gone::Name;
    };
    if last_name {
        file.unlinked = true;
        return Gone::File(file.id, std::mem::replace(&mut file.anchor, anchor));
    }
    if state.links.is_empty() && file.anchor.is_none() {
        file.anchor = anchor;
    }
    Gone::Name
}
