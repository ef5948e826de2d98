//! Freeing an upper file from what it still relies on: lower data, a record, or its name.

use std::ffi::OsStr;
use std::sync::Arc;

use super::Need;
use crate::format::names::{CAPABILITY, Marker, Namespace};
use crate::lower::{Lower, LowerFile};
use crate::node::{Node, State};
use crate::overlay::Overlay;
use crate::sys::{Access, Errno, Handle, Result, ResultExt, XattrFlags};

impl Overlay {
    /// Makes the upper file stand on its own, without its lower file and without a record.
    pub(super) fn settle(&self, node: &Arc<Node>, need: Need) -> Result<()> {
        let upper = self.writable()?;
        let _gate = node.gate.lock();
        let lower = match &*node.state() {
            state if !state.is_unsettled() => return Ok(()),
            state => state.lower.as_ref().and_then(Lower::file).cloned(),
        };
        let file =
            self.upper_file(node, if lower.is_some() { Access::Write } else { Access::Read })?;
        let size = match need {
            Need::Truncate(size) => size.min(file.stat()?.size),
            _ => file.stat()?.size,
        };
        if let Some(lower) = &lower {
            self.fill_metacopy(&file, lower)?;
        }
        if size > 0 {
            self.secure_data(node.upper_id()?, &file, 0..size)?;
        }
        if lower.is_some() {
            upper.remove_marker(&file, Marker::Metacopy)?;
            upper.remove_marker(&file, Marker::Redirect).or_log("remove a redirect");
        }
        upper.edit_note(&file, |note| note.pending = None)?;
        let mut state = node.state();
        state.lower = None;
        if let Some(file) = &mut state.upper {
            // An fdatasync would not bring the change of the note to the disk.
            (file.pending, file.metacopy, file.rooted) = (false, false, false);
        }
        drop(state);
        self.track_metadata(node);
        Ok(())
    }

    /// Writes the data into a metadata-only copy, and puts back what writing takes away.
    fn fill_metacopy(&self, file: &Handle, lower: &LowerFile) -> Result<()> {
        let upper = self.writable()?;
        let (before, capability) = (file.stat()?, OsStr::new(CAPABILITY));
        let capabilities = upper.layer.stored_xattr(file.place(), capability)?;
        let filled = self.copy_data(&lower.open_data()?, file, before.size);
        let restore = || {
            file.set_times(before.atime, before.mtime)?;
            if file.stat()?.perm != before.perm {
                file.chmod(before.perm)?;
            }
            let set = |value| upper.set_xattr(file, capability, value, XattrFlags::empty());
            capabilities.as_deref().map_or(Ok(()), set)
        };
        filled.and(restore().or_else(|_| restore()))
    }

    /// Stores the number of a merged directory that becomes opaque on its way out, and may stay.
    pub(super) fn keep_dir_number(&self, node: &Node) -> Result<()> {
        let dir = self.upper_dir(node)?;
        let number = node.state().number;
        let origin = self.numbering.origin(number, &dir.stat()?);
        let stored = self.writable()?.edit_note(&dir, |note| note.origin = Some(origin));
        stored.unless(&[Errno::OPNOTSUPP]).map(drop)
    }

    /// Stores a number that was inferred from the file's name, before that changes.
    pub(super) fn keep_number(&self, node: &Node) -> Result<()> {
        // A file that can have no note might be taken for a copy of the one whose name it gets.
        let unmarkable =
            !node.is_file() && self.writable()?.abilities.markers != Some(Namespace::Trusted);
        let (id, number) = match &*node.state() {
            State { upper: Some(file), number, .. } if unmarkable && !file.number_inferred => {
                self.unstored_numbers.insert(file.id, *number);
                return Ok(());
            }
            State { upper: Some(file), number, .. } if file.number_inferred => (file.id, *number),
            _ => return Ok(()),
        };
        let _gate = node.gate.lock();
        let file = self.upper_handle(node)?;
        let origin = self.numbering.origin(number, &file.stat()?);
        let stored = self.writable()?.edit_note(&file, |note| note.origin = Some(origin));
        if stored.unless(&[Errno::OPNOTSUPP])?.is_none() {
            self.unstored_numbers.insert(id, number);
        }
        node.edit_upper(|file| file.number_inferred = false);
        Ok(())
    }
}
