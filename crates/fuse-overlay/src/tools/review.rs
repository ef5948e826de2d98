//! What an apply would do, for somebody to look at first.

use std::io;
use std::path::{Path, PathBuf};

use host::Result;

use super::apply::Plan;
use super::merge::{Action, Item, Merge};
use super::selection::{Choice, Choices, Selection, Take};
use super::versions::{Visitor, compare};
use super::{Change, ChangeKind, FileVersion, find};
use crate::base::XattrDigests;
use crate::overlay::Overlay;
use crate::sys::process::Owner;
use crate::sys::{self, FileType, ResultExt, SETGID};
use crate::tools::Context;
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

/// A change, or an entry that goes with a deleted directory.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// From the root of the tree, with a leading slash.
    pub path: PathBuf,
    /// What became of it.
    pub kind: ChangeKind,
    /// Whether it is a directory, or was one if it is deleted.
    pub is_dir: bool,
    /// Whether the lower layers have a directory there.
    pub was_dir: bool,
    /// False for a directory whose entries or mtime alone have changed.
    pub is_direct: bool,
}

/// Some of an upper layer's changes at one moment. [`Selected::review`](crate::Selected::review) makes it.
pub struct Review<'a> {
    tree: &'a Tree,
    merge: Merge<'a>,
    choices: Choices,
}

impl<'a> Review<'a> {
    pub(crate) fn new(overlay: &'a Overlay, selection: &Selection) -> Result<Self> {
        let entered = overlay.tree.enter();
        selection.check(&overlay.tree)?;
        let merge = Plan::draft(overlay, selection, None)?.merge;
        drop(entered);
        Self::of(merge, selection)
    }

    pub(crate) fn of(merge: Merge<'a>, selection: &Selection) -> Result<Self> {
        let choices = Choices::make(merge.tree, selection, &merge.unchanged())?;
        Ok(Self { tree: merge.tree, merge, choices })
    }

    /// What the run has changed, sorted by the bytes of the path. A directory above the chosen
    /// changes is listed only if it has to be made.
    pub fn changes(&self) -> Vec<Change> {
        self.choices.changes()
    }

    /// Each comes after the directory that holds it, and before the next entry of that directory.
    pub fn entries(&self) -> Result<Vec<Entry>> {
        let entry = |Choice { changed, .. }: &Choice| {
            let Change { kind, path } = changed.change.clone();
            let was_dir = changed.before.as_ref().is_some_and(|it| it.stat.is_dir());
            let is_dir = changed.is_dir() || was_dir && kind == ChangeKind::Deleted;
            Ok(Entry { path, kind, is_dir, was_dir, is_direct: changed.is_direct(self.tree)? })
        };
        let mut entries = self.choices.taken().map(entry).collect::<Result<Vec<_>>>()?;
        entries.sort_unstable_by(|a, b| a.path.cmp(&b.path));
        Ok(entries)
    }

    /// The regular file or symlink that the merged tree has at `path`, changed or not.
    pub fn file(&self, path: &Path) -> Result<Option<FileVersion>> {
        let _entered = self.tree.enter();
        let Some(node) = find(self.tree, path)? else { return Ok(None) };
        Ok(FileVersion::of_node(self.tree, &node).found().doing("read", path)?.flatten())
    }

    /// The same of the lower layers.
    pub fn lower_file(&self, path: &Path) -> Result<Option<FileVersion>> {
        let _entered = self.tree.enter();
        let names: Vec<_> = path.iter().skip(1).map(Into::into).collect();
        let read = || {
            let found = self.tree.layers.lowers.root().walk(&names)?;
            found.map_or(Ok(None), |entry| FileVersion::of_lower(self.tree, &entry))
        };
        Ok(read().found().doing("read", path)?.flatten())
    }

    /// Where the lower layers have changed since the run began, and an apply would write or delete.
    /// A git repository counts as one entry, its `.git`.
    pub fn conflicts(&self) -> Vec<PathBuf> {
        self.merge.conflicts()
    }

    /// Shows `visit` each changed regular file and symlink, sorted by the bytes of the path: as the
    /// lower layers have it, and as the merged tree has. Those of a deleted directory are among them.
    pub fn compare(
        &self,
        mut visit: impl FnMut(&Path, Option<&FileVersion>, Option<&FileVersion>) -> io::Result<()>,
    ) -> Result<()> {
        compare(self.tree, &self.choices, &mut visit as Visitor)
    }

    /// What [`compare`](Self::compare) cannot show.
    pub fn details(&self) -> Result<Vec<(PathBuf, Detail)>> {
        let items = &self.merge.items;
        let mut has_entries = vec![false; items.len()];
        items.iter().filter_map(|item| item.parent).for_each(|at| has_entries[at] = true);
        let mut details = Vec::new();
        for (item, has_entries) in items.iter().zip(has_entries).skip(1) {
            let is_readable = item.upper.as_ref().is_none_or(|it| it.unreadable.is_none());
            if is_readable && item.is_changed && (item.is_taken() || item.action == Action::MakeDir)
            {
                let found = self.details_of(item, has_entries).doing("read", &item.path)?;
                details.extend(found.into_iter().map(|detail| (item.path.clone(), detail)));
            }
        }
        details.sort_unstable();
        Ok(details)
    }

    fn details_of(&self, item: &Item, has_entries: bool) -> sys::Result<Vec<Detail>> {
        let real = item.real.as_ref();
        let kinds =
            [item.upper_stat(), real.map(|real| &real.stat)].map(|it| it.map(|stat| stat.kind));
        let is_special = |kind: &FileType| {
            !matches!(kind, FileType::RegularFile | FileType::Symlink | FileType::Directory)
        };
        let comes_or_goes = kinds.contains(&None) && item.take == Take::Whole;
        let is_empty_dir =
            comes_or_goes && !has_entries && kinds.contains(&Some(FileType::Directory));
        let is_special = kinds.iter().flatten().any(is_special);
        let mut found =
            vec![(Detail::SpecialFile, is_special), (Detail::EmptyDirectory, is_empty_dir)];
        if let Some((upper, wanted)) = item.upper.as_ref().zip(item.wanted.as_ref()) {
            let old = real.filter(|_| kinds[0] == kinds[1]);
            let old = old.map(|real| self.merge.attributes_of(real)).transpose()?;
            // Git has one bit for all three, which follows the owner's.
            let (shown_bits, inherited_bits) =
                if upper.stat.is_dir() { (0, SETGID) } else { (0o111, 0) };
            let is_odd_mode = match &old {
                Some(old) if (old.perm ^ wanted.perm) & 0o100 != 0 => {
                    (old.perm ^ wanted.perm) & !shown_bits != 0
                }
                Some(old) => old.perm != wanted.perm,
                None => ![0o644, 0o664, 0o755, 0o775].contains(&(wanted.perm & !inherited_bits)),
            };
            let (uid, gid) =
                old.as_ref().map_or((Owner::current().uid, wanted.gid), |old| (old.uid, old.gid));
            let xattrs = old.as_ref().map_or(XattrDigests::default(), |old| old.digests());
            found.extend([
                (Detail::Mode, is_odd_mode && upper.stat.kind != FileType::Symlink),
                (Detail::Owner, (uid, gid) != (wanted.uid, wanted.gid)),
                (Detail::Xattrs, xattrs != wanted.digests()),
                (Detail::HardLink, !upper.stat.is_dir() && upper.stat.nlink > 1),
            ]);
            let is_all = found.iter().all(|(_, is_so)| !is_so)
                && old.is_some_and(|old| old.perm == wanted.perm);
            if let Some(real) = real.filter(|_| is_all && !upper.stat.is_dir()) {
                found.push((Detail::Time, self.merge.has_content_of(item, real)?));
            }
        }
        Ok(found.into_iter().filter_map(|(detail, is_so)| is_so.then_some(detail)).collect())
    }
}
