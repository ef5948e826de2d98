//! Copy-up under `index=on`, where a lower file's names arrive in the upper one by one.

use std::sync::Arc;

use layer::format::index;
use layer::format::names::{self, Marker};

use super::Need;
use super::base::Recording;
use super::need::{CopyUp, FinishedCopy};
use crate::base::Role;
use crate::node::{Link, Node};
use crate::overlay::Overlay;
use crate::saved::schema::Preserved;
use crate::sys::{Errno, Name, OrLog, Result, ResultExt};
use crate::upper::{Index, Occupant, Slot};

/// Moves a copy into the index. The caller holds the node's copy-up lock.
pub(super) fn publish_in_index(
    overlay: &Overlay,
    node: &Arc<Node>,
    FinishedCopy { temp, file, content }: FinishedCopy,
    origin: &[u8],
) -> Result<CopyUp> {
    let (tree, name) = (&overlay.tree, Index::entry_name(origin));
    let (upper, index) = (tree.writable()?, tree.index().ok_or(Errno::STALE)?);
    let slot = Slot { dir: &index.dir, name: &name };
    // Lookups that find the entry must find this node, from the moment that it is there.
    tree.table.share(file.id(), node);
    let moved = upper.rename_to_free_name(temp.staged.slot(), slot);
    if moved.is_err() {
        tree.table.unshare(file.id());
    }
    if moved.unless(&[Errno::EXIST])?.is_none() {
        return overlay.use_foreign_copy(node, slot, Some(name.clone()));
    }
    let number = node.state().number();
    tree.become_upper(node, file.in_index(Some(name)), content, number);
    overlay.durability.index_changed(index)?;
    Ok(CopyUp::Copied)
}

impl Overlay {
    /// A request does not say which name it came through, so each known one gets the change.
    pub(super) fn link_up_all(&self, node: &Arc<Node>, need: Need) -> Result<()> {
        let links = match &*node.state() {
            state if !state.is_indexed() => return Ok(()),
            state => state.links().to_vec(),
        };
        links.iter().try_for_each(|Link { parent, name }| {
            self.copy_up(parent, need.of_ancestors())?;
            self.link_up(node, parent, name)
        })
    }

    /// Gives an indexed file the upper name that so far only a lower layer has for it. The caller
    /// holds no lock of a node.
    pub fn link_up(&self, node: &Arc<Node>, parent: &Arc<Node>, name: &Name) -> Result<()> {
        if !node.state().is_indexed() {
            return Ok(());
        }
        let upper = self.tree.writable()?;
        self.copy_up(parent, Need::Attributes)?;
        let _growth = self.quota.begin_change(parent);
        let _copy_up = node.lock_copy_up();
        let _entries = super::lock_entries([parent]);
        let dir = self.tree.upper_dir(parent)?;
        let slot = Slot { dir: &dir, name };
        if !node.state().has_link(parent, name) || upper.occupant(slot, true)? != Occupant::Nothing
        {
            return Ok(());
        }
        self.preserver.before_name_change(parent, Some(name));
        let file = self.tree.upper_handle(node)?;
        let extra = upper.layer.marks(file.place())?.extra_links;
        if names::looks_like_whiteout(name) {
            upper.mark_ordinary(&file)?;
        }
        let hidden = parent.stack().map(|stack| stack.lookup(name)).transpose()?.flatten();
        let recording = hidden.map(|hidden| self.record_hidden(&hidden.lower, Role::Fallback));
        let names = Preserved::Names(i64::from(file.stat()?.nlink) + i64::from(extra));
        self.tree.preserving(node, &names, || {
            // In this order a crash leaves the count too high, which loses nothing.
            self.tree.keeping_times(parent, &dir, || upper.link(&file, slot))?;
            recording.into_iter().for_each(Recording::commit);
            let counted =
                upper.set_marker(&file, Marker::Nlink, &index::encode_extra_links(extra - 1));
            if counted.is_err() {
                self.tree
                    .keeping_times(parent, &dir, || upper.remove_file(slot, false))
                    .or_log("undo a link");
            }
            self.durability.track_metadata(parent);
            counted
        })
    }
}
