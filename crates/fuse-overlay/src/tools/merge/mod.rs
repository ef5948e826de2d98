//! The three-way merge behind `apply` and a review. It only reads.
//!
//! There are three trees: the base that the run started from, which the baseline records, the
//! upper, and the real tree, which is the lower layers as they are now. What the run changed is the
//! difference between the base and the upper, and only that is applied. A conflict is a difference
//! between the base and the real tree, where that would be overwritten.
//!
//! `scan` reads the upper, and `walk` pairs its entries with the real ones. `take` marks what the
//! selection chooses. `files` and `dirs` then give each item its verdict, with the help of `base`
//! and `wanted`. `spread` and `stranded` add the conflicts that follow from several entries.

mod base;
mod dirs;
mod files;
mod scan;
mod spread;
mod stranded;
mod take;
mod walk;
mod wanted;

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use base::{Base, Bases};
use host::Result;
use layer::format::names::Marker;
use layer::{Cursor, DirLayer, Inode};
pub use scan::UpperEntry;
pub use wanted::{Unnamed, Wanted};

use super::selection::{Selection, Take};
use super::{Context, Outside, no_upper};
use crate::base::PathKey;
use crate::lower::LowerEntry;
use crate::overlay::Overlay;
use crate::sys::{self, Access, Handle, Stat};
use crate::tree::Tree;

pub const REPOSITORY: &str = ".git";

/// What applying an item does to the real tree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Action {
    #[default]
    Nothing,
    Remove,
    Write,
    /// Gives another name to the real file of that item.
    Link(usize),
    MakeDir,
    RenameDir,
}

/// An entry of the upper, or a real one that the upper hides. Where an entry takes the place of
/// one that cannot be merged with it, there is an item for each.
pub struct Item {
    /// In the merged tree, with a leading slash.
    pub path: PathBuf,
    /// The same place in the real tree, before any directory is renamed.
    pub real_path: PathBuf,
    pub parent: Option<usize>,
    /// `None` for a removal.
    pub upper: Option<UpperEntry>,
    /// For a renamed directory, the one that it came from.
    pub real: Option<LowerEntry>,
    /// Of `real`.
    pub key: PathKey,
    pub base: Base,
    /// The real path of `real`, for a renamed directory.
    pub renamed_from: Option<PathBuf>,
    /// The item lies in a renamed directory.
    pub is_carried: bool,
    /// The removal that frees its name.
    pub replaces: Option<usize>,
    /// For a removal: the renamed directory as which the real one lives on.
    pub renamed_to: Option<usize>,
    /// Of all that the topmost lower has at and below it.
    pub fingerprint: u64,
    /// The real directory holds the upper or the workdir.
    pub holds_layers: bool,

    pub take: Take,
    pub action: Action,
    /// The attributes that it is to have in the real tree.
    pub wanted: Option<Wanted>,
    /// The present attributes of a real directory that gets others.
    pub replaced_attributes: Option<Wanted>,
    /// The run has given a directory attributes that the real one lacks.
    pub has_new_attributes: bool,
    /// The run has left a file alone, and the real one has changed.
    pub is_outdated: bool,
    /// The run has changed the entry itself.
    pub is_changed: bool,
    /// The real tree changes at or below it.
    pub is_active: bool,
    /// The real entry is not the base.
    pub is_conflict: bool,
}

impl Item {
    pub fn upper_stat(&self) -> Option<&Stat> {
        self.upper.as_ref().map(|it| &it.stat)
    }

    pub fn is_dir(&self) -> bool {
        self.upper_stat().is_some_and(Stat::is_dir)
    }

    /// The real entry, if `apply` can change it.
    pub fn real_in_top(&self) -> Option<&LowerEntry> {
        self.real.as_ref().filter(|real| real.lower.depth() == 0)
    }

    /// Where the real tree has what lies below it.
    pub fn real_home(&self) -> &Path {
        self.renamed_from.as_deref().unwrap_or(&self.real_path)
    }

    /// Whether the selection takes the entry itself.
    pub fn is_taken(&self) -> bool {
        self.take == Take::Whole || self.take == Take::Part && self.is_dir()
    }
}

pub struct Merge<'a> {
    pub tree: &'a Tree,
    pub upper: &'a DirLayer,
    pub outside: Option<&'a Outside>,
    pub bases: Bases,
    /// The root first, and each after its parent.
    pub items: Vec<Item>,
    /// For each renamed directory, the removal of its old path.
    pub sources: HashMap<usize, usize>,
    /// Empty until [`find_stranded`](Self::find_stranded) is called.
    pub stranded: Vec<stranded::Stranded>,
    /// The overlay's own mount shows inside the upper.
    pub holds_own_mount: bool,
    cursor: Cursor<'a>,
    upper_has_xattrs: bool,
}

impl<'a> Merge<'a> {
    /// Reads the layers anew, whatever a mount has cached of them.
    pub fn new(
        overlay: &'a Overlay,
        selection: &Selection,
        outside: Option<&'a Outside>,
    ) -> Result<Self> {
        let tree = &*overlay.tree;
        let upper = tree.upper_layer().map_err(|_| no_upper())?;
        let bases = Bases::read(overlay, upper).doing("read the baseline of", Path::new("/"))?;
        let cursor = Cursor::new(upper);
        let upper_has_xattrs =
            upper.root.supports_xattr(&upper.reading().namespace.xattr(Marker::Note));
        let mut merge = Self {
            tree,
            upper,
            outside,
            bases,
            items: Vec::new(),
            sources: HashMap::new(),
            stranded: Vec::new(),
            holds_own_mount: false,
            cursor,
            upper_has_xattrs,
        };
        let scanned = merge.scan()?;
        merge.holds_own_mount = scanned.holds_own_mount;
        merge.walk(scanned)?;
        merge.take(selection);
        merge.judge(selection)?;
        Ok(merge)
    }

    fn judge(&mut self, selection: &Selection) -> Result<()> {
        let origins = self.origins();
        for at in 0..self.items.len() {
            let judged = match self.items[at].upper_stat().map(Stat::is_dir) {
                None => self.judge_removal(at),
                Some(true) => self.judge_dir(at, &origins),
                Some(false) => Ok(()),
            };
            judged.doing("read", &self.items[at].path)?;
        }
        self.judge_files(&origins)?;
        self.conclude_dirs();
        self.spread_to_other_halves(&origins);
        self.spread_to_repositories().doing("read a repository in", Path::new("/"))?;
        self.drop_untaken_conflicts(selection);
        Ok(())
    }

    /// Opens the upper entry of an item.
    pub fn open_upper(&self, item: &Item, access: Access) -> sys::Result<Handle> {
        let (dir, name) = self.cursor.parent(&item.path)?;
        self.upper.open(dir.entry(name), access)
    }

    /// The data of an item's regular file, which may still lie in a lower layer.
    pub fn open_data(&self, item: &Item) -> sys::Result<Arc<dyn Inode>> {
        match item.upper.as_ref().filter(|it| it.marks.metacopy) {
            Some(entry) => entry.data.as_ref().ok_or(sys::Errno::NOENT)?.open_data(),
            None => Ok(Arc::new(self.open_upper(item, Access::Read)?)),
        }
    }

    pub fn ancestors(&self, at: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(self.items[at].parent, |&at| self.items[at].parent)
    }

    /// Sorted by the bytes of the path. In a renamed directory, an entry is listed under both of
    /// its paths. What lies in a removed directory that is itself a conflict is left out.
    pub fn conflicts(&self) -> Vec<PathBuf> {
        let is_covered = |item: &Item| {
            item.parent
                .is_some_and(|at| self.items[at].is_conflict && self.items[at].upper.is_none())
        };
        let conflicts = self.items.iter().filter(|item| item.is_conflict && !is_covered(item));
        let paths = conflicts.flat_map(|item| [&item.path, item.real_home()]);
        let paths = paths.chain(self.stranded.iter().filter_map(|it| it.conflict.as_deref()));
        let mut paths: Vec<_> = paths.map(|path| self.reported(path).to_owned()).collect();
        paths.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        paths.dedup();
        paths
    }

    /// The path under which a conflict at `path` is reported: that of its repository, if it has one.
    pub fn reported<'p>(&self, path: &'p Path) -> &'p Path {
        path.ancestors().filter(|dir| dir.ends_with(REPOSITORY)).last().unwrap_or(path)
    }

    /// The items whose real entries, or something in them, are displaced in spite of a conflict.
    pub fn forced(&self) -> HashSet<usize> {
        let mut forced = HashSet::new();
        for (at, item) in self.items.iter().enumerate().rev() {
            if item.is_conflict || forced.contains(&at) {
                forced.insert(at);
                forced.extend(item.parent.filter(|&at| self.items[at].upper.is_none()));
            }
        }
        forced
    }

    /// The upper's entries that the run has left as they were. A file that gains a name has changed.
    pub fn unchanged(&self) -> HashSet<PathBuf> {
        let is_unchanged = |item: &&Item| {
            let has_one_name = |stat: &Stat| stat.is_dir() || stat.nlink == 1 || item.is_outdated;
            item.upper_stat().is_some_and(has_one_name) && !item.is_changed && !item.is_carried
        };
        self.items.iter().filter(is_unchanged).map(|item| item.path.clone()).collect()
    }
}
