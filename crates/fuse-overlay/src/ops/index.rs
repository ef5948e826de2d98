//! Copy-up under `index=on`, where a lower file's names arrive in the upper one by one.

use std::sync::Arc;

use super::Need;
use crate::format::index;
use crate::format::names::{self, Marker};
use crate::node::{Anchor, Name, Node, UpperFile};
use crate::overlay::Overlay;
use crate::sys::{Errno, Result, ResultExt};
use crate::upper::{Draft, Index, Occupant, Slot};

impl Overlay {
    pub(super) fn publish_in_index(
        &self,
        node: &Arc<Node>,
        draft: Draft,
        mut file: UpperFile,
        origin: &[u8],
    ) -> Result<bool> {
        let (upper, index) = (self.writable()?, self.index.as_ref().ok_or(Errno::STALE)?);
        let name = Index::entry_name(origin);
        let slot = Slot { dir: &index.dir, name: &name };
        // Lookups that find the entry must find this node, from the moment that it is there.
        self.table.share(file.id, node);
        let moved = upper.rename_to_free_name(draft.staged.slot(), slot);
        if moved.is_err() {
            self.table.unshare(file.id);
        }
        if moved.unless(&[Errno::EXIST])?.is_none() {
            self.adopt_winner(node, slot, Some(Anchor::Indexed(name.clone())))?;
            return Ok(false);
        }
        file.anchor = Some(Box::new(Anchor::Indexed(name.clone())));
        let number = node.state().number;
        self.become_upper(node, file, number);
        Ok(true)
    }

    /// A request does not say which name it came through, so each known one gets the change.
    pub(super) fn link_up_all(&self, node: &Arc<Node>) -> Result<()> {
        let links: Vec<_> = match &*node.state() {
            state if !state.indexed => return Ok(()),
            state => {
                state.links.iter().map(|link| (link.parent.clone(), link.name.clone())).collect()
            }
        };
        links.iter().try_for_each(|(parent, name)| self.link_up(node, parent, name))
    }

    /// Gives an indexed file the upper name that so far only a lower layer has for it.
    pub fn link_up(&self, node: &Arc<Node>, parent: &Arc<Node>, name: &Name) -> Result<()> {
        if !node.state().indexed {
            return Ok(());
        }
        let upper = self.writable()?;
        self.copy_up(parent, Need::Attributes)?;
        let _gate = node.gate.lock();
        let _entries = super::lock_entries([parent]);
        let dir = self.upper_dir(parent)?;
        let slot = Slot { dir: &dir, name };
        if !node.state().has_link(parent, name) || upper.occupant(slot, true)? != Occupant::Nothing
        {
            return Ok(());
        }
        let file = self.upper_handle(node)?;
        let extra = upper.layer.marks(file.place())?.extra_links;
        if names::looks_like_whiteout(name) {
            upper.mark_ordinary(&file)?;
        }
        // In this order a crash leaves the count too high, which loses nothing.
        self.keeping_times(parent, &dir, || upper.link(&file, slot))?;
        let counted = upper.set_marker(&file, Marker::Nlink, &index::encode_extra_links(extra - 1));
        if counted.is_err() {
            self.keeping_times(parent, &dir, || upper.remove_file(slot, false))
                .or_log("undo a link");
        }
        self.track_metadata(parent);
        counted
    }
}
