//! The changes that a patch cannot show.

use std::collections::HashSet;
use std::path::PathBuf;

use host::Result;

use super::attributes::attributes;
use super::changes::Changed;
use super::merge::{Action, Item, Merge};
use super::selection::{Choices, Take};
use super::{Context, FileVersion, is_of_one_entry};
use crate::base::XattrDigests;
use crate::sys::process::Owner;
use crate::sys::{self, FileType, SETGID};
use crate::tree::Tree;

/// A change that the two versions of a file's data do not show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Detail {
    /// A directory without entries is added or deleted.
    EmptyDirectory,
    /// A FIFO, a socket or a device is added, replaced or deleted.
    SpecialFile,
    /// A mode changes in more than whether a file can be run, or a new entry has an unusual one.
    Mode,
    /// The owner or the group changes, or a new entry is another's.
    Owner,
    /// Xattrs or ACLs change, or a new entry has some.
    Xattrs,
    /// A file gets another name.
    HardLink,
    /// Nothing but a file's mtime changes.
    Time,
}

/// What is compared of one side of a change.
#[derive(Clone, Copy)]
struct Side {
    perm: u32,
    owner: Owner,
    xattrs: XattrDigests,
}

/// `kinds` are those of the new and of the old entry.
fn of_kinds(kinds: [Option<FileType>; 2], is_alone: bool) -> Vec<(Detail, bool)> {
    let is_special = |kind: &FileType| {
        !matches!(kind, FileType::RegularFile | FileType::Symlink | FileType::Directory)
    };
    let is_empty_dir =
        is_alone && kinds.contains(&None) && kinds.contains(&Some(FileType::Directory));
    vec![
        (Detail::SpecialFile, kinds.iter().flatten().any(is_special)),
        (Detail::EmptyDirectory, is_empty_dir),
    ]
}

/// `old` is an entry of the same `kind`, if there was one.
fn of_attributes(kind: FileType, new: Side, old: Option<Side>) -> [(Detail, bool); 3] {
    // Git has one bit for all three, which follows the owner's.
    let (shown_bits, inherited_bits) = if kind.is_dir() { (0, SETGID) } else { (0o111, 0) };
    let is_odd_mode = match old.map(|old| old.perm ^ new.perm) {
        Some(flipped) if flipped & 0o100 != 0 => flipped & !shown_bits != 0,
        Some(flipped) => flipped != 0,
        None => ![0o644, 0o664, 0o755, 0o775].contains(&(new.perm & !inherited_bits)),
    };
    let owner = old.map_or(Owner { uid: Owner::current().uid, ..new.owner }, |old| old.owner);
    [
        (Detail::Mode, is_odd_mode && kind != FileType::Symlink),
        (Detail::Owner, owner != new.owner),
        (Detail::Xattrs, old.map(|old| old.xattrs).unwrap_or_default() != new.xattrs),
    ]
}

fn at(
    path: &std::path::Path,
    found: Vec<(Detail, bool)>,
) -> impl Iterator<Item = (PathBuf, Detail)> {
    found.into_iter().filter(|(_, is_so)| *is_so).map(|(detail, _)| (path.to_owned(), detail))
}

pub(super) fn of_merge(merge: &Merge) -> Result<Vec<(PathBuf, Detail)>> {
    let parents: HashSet<_> = merge.items.iter().filter_map(|item| item.parent).collect();
    let mut details = Vec::new();
    for (position, item) in merge.items.iter().enumerate().skip(1) {
        let is_readable = item.upper.as_ref().is_none_or(|it| it.unreadable.is_none());
        if is_readable && item.is_changed && (item.is_taken() || item.action == Action::MakeDir) {
            let found = of_item(merge, item, parents.contains(&position));
            details.extend(at(&item.path, found.doing("read", &item.path)?));
        }
    }
    Ok(details)
}

fn of_item(merge: &Merge, item: &Item, has_entries: bool) -> sys::Result<Vec<(Detail, bool)>> {
    let real = item.real.as_ref();
    let kinds = [item.upper_stat(), real.map(|real| &real.stat)].map(|it| it.map(|stat| stat.kind));
    let mut found = of_kinds(kinds, item.take == Take::Whole && !has_entries);
    let Some((upper, wanted)) = item.upper_stat().zip(item.wanted.as_ref()) else {
        return Ok(found);
    };
    let old =
        real.filter(|_| kinds[0] == kinds[1]).map(|real| merge.attributes_of(real)).transpose()?;
    let side = |it: &super::merge::Wanted| Side {
        perm: it.perm,
        owner: Owner { uid: it.uid, gid: it.gid },
        xattrs: it.digests(),
    };
    found.extend(of_attributes(upper.kind, side(wanted), old.as_ref().map(side)));
    found.push((Detail::HardLink, !upper.is_dir() && upper.nlink > 1));
    let is_all =
        found.iter().all(|(_, is_so)| !is_so) && old.is_some_and(|old| old.perm == wanted.perm);
    if let Some(real) = real.filter(|_| is_all && !upper.is_dir()) {
        found.push((Detail::Time, merge.has_content_of(item, real)?));
    }
    Ok(found)
}

pub(super) fn of_choices(tree: &Tree, choices: &Choices) -> Result<Vec<(PathBuf, Detail)>> {
    let parents: HashSet<_> = choices.0.iter().filter_map(|choice| choice.parent).collect();
    let mut details = Vec::new();
    for (position, choice) in choices.0.iter().enumerate() {
        let (path, is_alone) = (&choice.changed.change.path, !parents.contains(&position));
        if matches!(choice.take, Take::Whole | Take::Part) {
            match of_change(tree, &choice.changed, is_alone) {
                // Comparing the two versions reports that.
                Err(errno) if is_of_one_entry(errno) || errno == sys::Errno::STALE => {}
                found => details.extend(at(path, found.doing("read", path)?)),
            }
        }
    }
    Ok(details)
}

fn of_change(tree: &Tree, changed: &Changed, is_alone: bool) -> sys::Result<Vec<(Detail, bool)>> {
    let Changed { node, before, .. } = changed;
    let kinds = [node.as_ref().map(|it| it.kind), before.as_ref().map(|it| it.stat.kind)];
    let mut found = of_kinds(kinds, is_alone);
    let Some(node) = node else { return Ok(found) };
    let side = |layer: &layer::Layer, place: layer::LayerPlace<'_>| {
        let it = attributes(tree, layer, place)?;
        let owner = Owner { uid: it.uid, gid: it.gid };
        Ok(Side { perm: it.perm, owner, xattrs: XattrDigests::of(&it.xattrs) })
    };
    let before = before.as_ref().filter(|_| kinds[0] == kinds[1]);
    let (new, old) =
        (tree.with_place(node, side)?, before.map(|it| it.lower.with_place(side)).transpose()?);
    found.extend(of_attributes(node.kind, new, old));
    if let Some(before) =
        before.filter(|_| found.iter().all(|it| !it.1) && old.is_some_and(|it| it.perm == new.perm))
        && let Some((new, old)) =
            FileVersion::of_node(tree, node)?.zip(FileVersion::of_lower(tree, before)?)
    {
        found.push((Detail::Time, new.has_data_of(&old).map_err(|it| sys::errno_of(&it))?));
    }
    Ok(found)
}
