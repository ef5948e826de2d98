//! Restoring the nodes that no name leads to, such as those of deleted files that are still open.

use std::collections::HashSet;
use std::ffi::OsString;
use std::mem::ManuallyDrop;
use std::path::Path;

use crate::lower::Lower;
use crate::node::{DurabilityTag, Locator, State, UpperFile};
use crate::saved::SavedDescriptors;
use crate::saved::schema::{SavedLocator, SavedNode, Summary, Whereabouts};
use crate::sys::{Errno, FileType, Handle, Place, Result, ResultExt, errno_of};
use crate::tree::Tree;
use crate::upper::Index;

/// Also clears away the last server's staging files, but for those that such a node needs.
pub fn restore(tree: &Tree, descriptors: &mut SavedDescriptors) -> Result<()> {
    let (table, mut in_use) = (&tree.table, HashSet::new());
    for id in table.records.dormant_without_name() {
        let Some((lookups @ 1.., SavedNode { summary, whereabouts })) = table.records.dormant(id)
        else {
            continue;
        };
        let Whereabouts::Nameless { upper, lower } = whereabouts else { continue };
        if let Some(SavedLocator::WorkdirLink(name)) = &upper {
            in_use.insert(name.clone());
        }
        let state = find(tree, &summary, upper, lower.as_ref(), descriptors);
        if let Some(state) = state.or_log_unless_short("find a deleted file that is still open")? {
            table.wake_nameless(id, lookups, summary.kind, state);
        }
    }
    let session = tree.writable().ok().and_then(|upper| upper.session.existing());
    session.map_or(Ok(()), |session| session.clear_staged(&in_use))
}

fn find(
    tree: &Tree,
    summary: &Summary,
    locator: Option<SavedLocator>,
    lower: &Path,
    descriptors: &mut SavedDescriptors,
) -> Result<State> {
    let path: Vec<OsString> = lower.iter().map(Into::into).collect();
    let lower = match summary.kind {
        _ if path.is_empty() => None,
        FileType::RegularFile => tree.layers.lowers.find_data(&path)?.map(Lower::File),
        _ => tree.layers.lowers.root().walk(&path)?.map(|entry| entry.lower),
    };
    let Some(id) = summary.upper else { return Ok(State::nameless(summary, None, lower)) };
    // After an error the next server needs the link in the workdir, which a drop would remove.
    let locator = ManuallyDrop::new(match locator {
        None => None,
        Some(SavedLocator::Descriptor(fd)) => {
            // The server may have closed the descriptor just before it died, and opened another.
            let copy =
                descriptors.peek(fd)?.try_clone_to_owned().map_err(|error| errno_of(&error))?;
            if tree.numbering.number(&Handle::adopt(copy)?.stat()?) != id {
                return Err(Errno::STALE);
            }
            Some(tree.hold(descriptors.handle(fd)?))
        }
        Some(SavedLocator::WorkdirLink(name)) => {
            Some(Box::new(Locator::WorkdirLink(tree.writable()?.session.get()?.staged(name))))
        }
        Some(SavedLocator::IndexEntry(name)) => Some(Box::new(Locator::IndexEntry(name))),
    });
    let of_file = locator.as_deref().filter(|_| summary.kind == FileType::RegularFile);
    let marks =
        of_file.map(|locator| tree.upper_layer()?.marks(tree.place_of(locator)?)).transpose()?;
    if let Some(locator) = locator.as_deref().filter(|_| summary.indexed && summary.unlinked) {
        leave_index(tree, tree.place_of(locator)?).or_log_unless_short("remove an index entry")?;
    }
    let has_record = marks.as_ref().is_some_and(|marks| marks.note.pending.is_some());
    let tag = if has_record { DurabilityTag::PENDING_NOTE } else { DurabilityTag::default() };
    // A metadata-only copy may have got its data since the record was written.
    let lower = lower.filter(|_| marks.is_none_or(|marks| marks.metacopy));
    Ok(State::nameless(
        summary,
        Some((UpperFile::new(id, tag), ManuallyDrop::into_inner(locator))),
        lower,
    ))
}

/// The server may have died between removing a file's last name and its index entry.
fn leave_index(tree: &Tree, file: Place<'_>) -> Result<()> {
    let layer = tree.upper_layer()?;
    let Some((index, origin)) = tree.index().zip(layer.marks(file)?.origin) else { return Ok(()) };
    let name = Index::entry_name(&origin);
    match index.find(layer, &name)? {
        Some(entry) if entry.identity() == file.stat()?.identity() => index.dir.unlink(&name),
        _ => Ok(()),
    }
}
