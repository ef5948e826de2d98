//! What an apply would do, for somebody to look at first.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::Result;

use super::apply::Plan;
use super::changes::changes_since;
use super::details::{self, Detail};
use super::merge::Merge;
use super::selection::{Choice, Choices, Selection};
use super::versions::{Visitor, compare};
use super::{Change, ChangeKind, Comparison, Context, FileVersion, find};
use crate::lower::Stack;
use crate::overlay::Overlay;
use crate::sys::ResultExt;
use crate::tree::{Beneath, Tree};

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
    /// What the tree is compared with.
    base: Arc<Stack>,
    /// `None` unless that is the lower layers.
    merge: Option<Merge<'a>>,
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
        let (tree, base) = (merge.tree, merge.tree.layers.lowers.root());
        Ok(Self { tree, base, merge: Some(merge), choices })
    }

    pub(crate) fn between(sides: &'a Comparison, selection: &Selection) -> Result<Self> {
        let Comparison { tree, earlier } = sides;
        selection.check_against(tree, &earlier.root)?;
        let choices = Choices::among(changes_since(tree, earlier)?, tree, selection)?;
        Ok(Self { tree, base: earlier.root.clone(), merge: None, choices })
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
            let found = self.base.walk(&names)?;
            found.map_or(Ok(None), |entry| FileVersion::of_lower(self.tree, &entry))
        };
        Ok(read().found().doing("read", path)?.flatten())
    }

    /// Where the lower layers have changed since the run began, and an apply would write or delete.
    /// A git repository counts as one entry, its `.git`.
    pub fn conflicts(&self) -> Vec<PathBuf> {
        let all = self.merge.iter().flat_map(Merge::conflicts);
        all.filter(|path| self.tree.beneath(path) != Some(Beneath::Lower)).collect()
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
        let mut details = match &self.merge {
            Some(merge) => details::of_merge(merge),
            None => details::of_choices(self.tree, &self.choices),
        }?;
        details.retain(|(path, _)| self.tree.beneath(path).is_none());
        details.sort_unstable();
        Ok(details)
    }
}
