//! The lower entries that an apply would destroy although the upper has never seen them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::Context;
use super::attributes::{attributes, same_data};
use super::changes::{Changed, Requests};
use super::selection::{Choice, Choices, Take};
use crate::error::{Error, Result};
use crate::lower::Lower;
use crate::sys::{self, ResultExt};
use crate::tree::Tree;
use crate::upper::{Baseline, Superseded};

/// Sorted by the bytes of the path.
pub(super) fn conflicts(
    tree: &Tree,
    choices: &Choices,
    record: &Superseded,
    requests: Requests,
) -> Result<Vec<PathBuf>> {
    let _entered = requests.admit(tree);
    let doomed =
        choices.taken().filter(|choice| choice.removes_lower()).map(|choice| &choice.changed);
    let missed: Vec<_> = doomed
        .filter(|it| it.before.as_ref().is_some_and(|it| record.has_missed(&it.stat)))
        .collect();
    let renamed = if missed.is_empty() { HashSet::new() } else { shown_elsewhere(choices)? };
    let mut paths = Vec::new();
    for Choice { changed, .. } in choices.taken().filter(|choice| choice.take != Take::Below) {
        let path = &changed.change.path;
        if loses_attributes(tree, changed, record).doing("read", path)? {
            paths.push(path.clone());
        }
    }
    for changed in missed {
        let path = &changed.change.path;
        let lives_on =
            changed.before.as_ref().is_some_and(|it| renamed.contains(&it.stat.identity()));
        if !lives_on && !agrees(tree, changed).doing("read", path)? {
            paths.push(path.clone());
        }
    }
    paths.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    Ok(paths)
}

/// Whether a lower directory that stays would lose an owner or a mode that it has got meanwhile.
fn loses_attributes(tree: &Tree, changed: &Changed, record: &Superseded) -> sys::Result<bool> {
    let (Some(node), Some(before)) = (&changed.node, &changed.before) else { return Ok(false) };
    let stays = node.is_dir() && !node.is_root() && before.stat.is_dir();
    if !stays || !record.has_missed_attributes(&before.stat) {
        return Ok(false);
    }
    let (old, new) = (before.stat, tree.with_place(node, |layer, place| layer.stat(place))?);
    Ok((old.perm, old.uid, old.gid) != (new.perm, new.uid, new.gid))
}

/// The lower entries that show in a renamed directory as they are now.
fn shown_elsewhere(choices: &Choices) -> Result<HashSet<(u64, u64)>> {
    let mut identities = HashSet::new();
    for Changed { change, node, .. } in choices.0.iter().map(|choice| &choice.changed) {
        let stat = match node.as_ref().and_then(|node| node.state().lower().cloned()) {
            Some(Lower::Dir(stack)) => stack.top().handle().and_then(|dir| dir.stat()),
            Some(Lower::File(file)) => file.with_place(|place| place.stat()),
            None => continue,
        };
        identities.extend(stat.found().doing("read", &change.path)?.map(|stat| stat.identity()));
    }
    Ok(identities)
}

/// Whether both layers have the same file, as after the same edit or an interrupted apply.
fn agrees(tree: &Tree, Changed { node, before, .. }: &Changed) -> sys::Result<bool> {
    let (Some(node), Some(file)) = (node, before.as_ref().and_then(|it| it.lower.file())) else {
        return Ok(false);
    };
    let old = file.with_place(|place| attributes(tree, file.dir().layer(), place))?;
    Ok(old
        .equal_but_for_time(&tree.with_place(node, |layer, place| attributes(tree, layer, place))?)
        && (old.size == 0 || same_data(&*tree.data(node)?, &file.open_data()?)?))
}

pub fn refuse(conflicts: &[PathBuf]) -> Result<()> {
    let problem = match conflicts {
        [] => return Ok(()),
        [path] => format!("{path:?} has"),
        [first, others @ ..] => format!("{first:?} and {} more have", others.len()),
    };
    Err(Error::new(format!(
        "{problem} changed in the lower layer meanwhile, so nothing was applied"
    ))
    .remedy("leave that out with --exclude, or overwrite it with --force"))
}

/// `None` for an upper without the record.
pub fn read_record(tree: &Tree, baseline: &Baseline) -> Result<Option<Superseded>> {
    baseline.superseded(tree.writable().ok()).doing("read the workdir's record of", Path::new("/"))
}
