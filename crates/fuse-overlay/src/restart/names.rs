//! Finishing the changes of names during which the last server died.

use writeback::FileId;

use crate::saved::schema::{NameChange, NameStep};
use crate::sys::{Name, Result, ResultExt};
use crate::tree::Tree;
use crate::upper::Slot;

/// Returns the upper files that a rename was about to replace, and did not.
pub fn finish_changes(tree: &Tree) -> Result<Vec<FileId>> {
    let (mut open, mut unreplaced) = (tree.table.saved.all::<NameChange>(), Vec::new());
    // One change's directory may be within reach only once another has been finished.
    for round in (0..open.len()).rev() {
        for (key, change) in std::mem::take(&mut open) {
            let outcome = finish(tree, &change);
            if outcome.is_err() && round > 0 {
                open.push((key, change));
                continue;
            }
            if outcome.or_log_unless_short("finish a change of names")? == Some(false) {
                let target = change.second.filter(|second| second.to.is_none());
                unreplaced.extend(target.and_then(|target| target.after.summary.upper));
            }
            tree.table.saved.remove::<NameChange>(key);
        }
    }
    Ok(unreplaced)
}

/// Returns whether the change was made.
fn finish(tree: &Tree, NameChange { first, second }: &NameChange) -> Result<bool> {
    // `None` for a free name, and `Some(None)` for one that only a lower layer has.
    let upper_id_at = |at: &Option<(u64, Name)>| -> Result<Option<Option<u64>>> {
        let Some((dir, name)) = at else { return Ok(None) };
        Ok(tree.resolve(&*tree.node(*dir)?, name)?.map(|found| found.state.upper_id()))
    };
    let (at_old_name, at_new_name) = (upper_id_at(&first.from)?, upper_id_at(&first.to)?);
    let file = Some(first.after.summary.upper);
    let is_made = if first.to.is_some() { at_new_name == file } else { at_old_name != file };
    if !is_made {
        return Ok(false);
    }
    [first].into_iter().chain(second).for_each(|step| correct_record(tree, step));
    // Some changes take two calls, of which the second takes the old name away or hides it.
    let Some(((parent, name), found)) = first.from.as_ref().zip(at_old_name) else {
        return Ok(true);
    };
    let (upper, parent) = (tree.writable()?, tree.node(*parent)?);
    let slot = Slot { dir: &*tree.upper_dir(&parent)?, name };
    match found {
        None => upper.hide(slot),
        _ if at_old_name == file => upper.remove_file(slot, tree.lower_has(&parent, name)?),
        Some(_) => Ok(()),
    }
    .map(|()| true)
}

/// Leaves a record alone that the server had brought up to date, or that has another name.
fn correct_record(tree: &Tree, NameStep { node: id, from, after, .. }: &NameStep) {
    let Some((_, mut node)) = tree.table.records.dormant(*id) else { return };
    if node.whereabouts.name() == from.as_ref().map(|(dir, name)| (*dir, &**name)) {
        (node.whereabouts, node.summary.unlinked) =
            (after.whereabouts.clone(), after.summary.unlinked);
        tree.table.records.correct_dormant(*id, &node);
    }
}
