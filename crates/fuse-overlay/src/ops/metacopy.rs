//! Metadata-only copies: which copy-ups make one, and giving one its data.

use std::ffi::OsStr;
use std::sync::Arc;

use layer::Data;
use layer::format::names::{CAPABILITY, Marker};

use super::Need;
use super::need::CopyUp;
use crate::node::Node;
use crate::overlay::Overlay;
use crate::saved::schema::Preserved;
use crate::sync::MutexGuard;
use crate::sys::{Access, Handle, OrLog, Result};
use crate::tree::{Tree, times_of};
use crate::upper::Upper;

/// Whether a copy-up for `need` leaves a regular file's data in its lower layer.
pub(super) fn leaves_data(tree: &Tree, need: Need) -> bool {
    need.keeps_data()
        && tree.options().metacopy
        && tree.writable().is_ok_and(|upper| upper.abilities.markers.is_some())
}

/// Filling a copy puts its attributes back, so whoever changes them holds this meanwhile.
pub(super) fn delay_filling(node: &Node) -> Option<MutexGuard<'_, ()>> {
    let is_metacopy = node.state().is_metacopy();
    is_metacopy.then(|| node.lock_copy_up())
}

impl Overlay {
    /// Does nothing for any other file. Data past `kept` is about to be cut off, and `Copied` says
    /// that this has been done. The caller holds no lock of the node.
    pub(super) fn copy_data_up(&self, node: &Arc<Node>, kept: u64) -> Result<CopyUp> {
        let Some(_copy_up) = delay_filling(node) else { return Ok(CopyUp::Existed) };
        let Some(lower) = node.state().lower_file().cloned() else { return Ok(CopyUp::Existed) };
        let (upper, file) = (self.tree.writable()?, self.tree.upper_file(node, Access::Write)?);
        let (before, mut change) = (file.stat()?, self.quota.begin_change(node));
        let finish = |kept| {
            self.durability.finish_metacopy(node, &file, kept, || unmark(upper, &file))?;
            self.tree.caches.fds.remove(node.lower_key());
            Ok(())
        };
        if !upper.layer.marks(file.place())?.metacopy {
            // Another daemon on this upper has filled it, and may have written to it since.
            finish(kept.min(before.size))?;
        } else if kept == 0 {
            file.truncate(0)?;
            let emptied = self.durability.write_metacopy(&file).and_then(|()| finish(0));
            if emptied.is_err() && node.state().is_metacopy() {
                let undone = file.truncate(before.size).and_then(|()| file.restore_times(&before));
                undone.or_log("undo a truncation");
            }
            return emptied.map(|()| CopyUp::Copied);
        } else {
            let data = lower.open_data()?;
            change.reserve_data(&*data, before.size)?;
            fill(&self.tree, node, &file, &*data)?;
            finish(kept.min(before.size))?;
        }
        Ok(CopyUp::Existed)
    }
}

/// After an error the file is still a metadata-only copy.
fn unmark(upper: &Upper, file: &Handle) -> Result<()> {
    upper.edit_note(file, |note| note.pending = None)?;
    upper.remove_marker(file, Marker::Metacopy)?;
    upper.remove_marker(file, Marker::Redirect).or_log("remove a redirect");
    Ok(())
}

/// Writes the data into a metadata-only copy, and puts back what writing takes away.
fn fill(tree: &Tree, node: &Node, file: &Handle, data: &dyn Data) -> Result<()> {
    const PUNCH_HOLE: u32 = (libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE) as u32;
    let (upper, before) = (tree.writable()?, file.stat()?);
    let capability = upper.layer.stored_xattr(file.place(), OsStr::new(CAPABILITY))?;
    let attributes =
        Preserved::Attributes { times: times_of(&before), perm: before.perm, capability };
    tree.preserving(node, &attributes, || {
        let filled = upper.copier.copy_data(data, file, before.size);
        if filled.is_err() {
            file.fallocate(PUNCH_HOLE, 0, before.size).or_log("free the blocks of a failed copy");
        }
        filled.and(tree.put_back(file, &attributes))
    })
}
