//! Choosing some of the changes.

use std::collections::{HashMap, HashSet};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use host::{Result, ensure, failure};

use super::changes::{Changed, changed_nodes};
use super::{Change, ChangeKind, Context, find, names_in, pass_over};
use crate::lower::Stack;
use crate::sys::{Errno, ResultExt};
use crate::tree::Tree;

type Exclusion = Box<dyn Fn(&Path) -> bool + Send + Sync>;

/// Some of the changes, chosen by their paths. By default, all of them.
///
/// ```
/// let sources = fuse_overlay::Selection::default()
///     .path("/src")
///     .excluding(|path| path.extension().is_some_and(|it| it == "o"));
/// ```
#[derive(Default)]
pub struct Selection {
    paths: HashSet<PathBuf>,
    exclusions: Vec<Exclusion>,
}

impl Selection {
    /// Takes only this path, which starts at the root of the tree, and any others given so, each
    /// with all below it.
    #[must_use]
    pub fn path(mut self, path: impl AsRef<Path>) -> Self {
        self.paths.insert(Path::new("/").join(path).components().collect());
        self
    }

    /// Leaves out each path that `matches`, with all below it. The paths have a leading slash.
    #[must_use]
    pub fn excluding(mut self, matches: impl Fn(&Path) -> bool + Send + Sync + 'static) -> Self {
        self.exclusions.push(Box::new(matches));
        self
    }

    /// Whether it stays within directories below the root.
    pub(crate) fn is_narrow(&self) -> bool {
        !self.paths.is_empty() && !self.paths.contains(Path::new("/"))
    }

    pub(super) fn has_exclusions(&self) -> bool {
        !self.exclusions.is_empty()
    }

    pub(super) fn excludes(&self, path: &Path) -> bool {
        self.exclusions.iter().any(|matches| matches(path))
    }

    pub(super) fn root(&self) -> Scope {
        Scope { is_named: !self.is_narrow(), is_excluded: false }
    }

    /// The scope of `path`, whose directory has the scope `above`.
    pub(super) fn scope(&self, above: Scope, path: &Path) -> Scope {
        let is_named = above.is_named || self.paths.contains(path);
        Scope { is_named, is_excluded: above.is_excluded || self.excludes(path) }
    }

    pub(super) fn takes(&self, path: &Path) -> bool {
        let below_root = path.ancestors().filter(|path| path.parent().is_some());
        below_root.fold(self.root(), |scope, path| self.scope(scope, path)).is_chosen()
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.paths.iter().map(PathBuf::as_path)
    }

    /// The paths at and above those that it names.
    pub(super) fn on_the_way(&self) -> HashSet<&Path> {
        self.paths().flat_map(Path::ancestors).collect()
    }

    /// Fails if no path names anything, since that is a slip. After a part of them was applied,
    /// some may well be gone. The caller holds the pause lock.
    pub(super) fn check(&self, tree: &Tree) -> Result<()> {
        self.check_against(tree, &tree.layers.lowers.root())
    }

    /// The same for a tree that is compared with `base`.
    pub(super) fn check_against(&self, tree: &Tree, base: &Arc<Stack>) -> Result<()> {
        let mut unknown = Vec::new();
        for path in self.paths() {
            ensure!(
                !path.components().any(|it| it == Component::ParentDir),
                InvalidInput,
                "{path:?} has `..` in it"
            );
            let names: Vec<_> = path.iter().skip(1).map(Into::into).collect();
            if find(tree, path)?.is_none() && base.walk(&names).doing("read", path)?.is_none() {
                unknown.push(path);
            }
        }
        unknown.sort();
        match unknown.first() {
            Some(path) if unknown.len() == self.paths.len() => {
                Err(failure!(NotFound, "neither the upper nor a lower layer has {path:?}";
                    "`tricklefs diff` lists the changes"))
            }
            _ => {
                unknown.iter().for_each(|path| {
                    log::warn!("neither the upper nor a lower layer has {path:?}")
                });
                Ok(())
            }
        }
    }
}

/// Whether an entry is at or below a named path, and at or below an excluded one.
#[derive(Clone, Copy)]
pub(super) struct Scope {
    is_named: bool,
    is_excluded: bool,
}

impl Scope {
    pub fn is_chosen(self) -> bool {
        self.is_named && !self.is_excluded
    }
}

/// How much of one changed entry a selection takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Take {
    Nothing,
    /// Something below it, but not the entry itself.
    Below,
    /// The entry, but not all that is below it.
    Part,
    Whole,
}

impl Take {
    /// How much of a directory is taken, once `child` is counted among its entries.
    pub fn with_child(self, child: Self) -> Self {
        match (self, child) {
            (Self::Whole, Self::Whole) => Self::Whole,
            (Self::Whole | Self::Part, _) => Self::Part,
            (Self::Nothing, Self::Nothing) => Self::Nothing,
            (Self::Nothing | Self::Below, _) => Self::Below,
        }
    }
}

pub(super) struct Choice {
    pub changed: Changed,
    pub take: Take,
    /// The entry lies in a lower directory that was removed, so `diff` does not list it by itself.
    pub is_inner: bool,
    pub parent: Option<usize>,
}

/// Every change, each after its parent, with all that the removed directories held.
pub(super) struct Choices(pub Vec<Choice>);

impl Choices {
    /// `unchanged` are the upper's entries that the run has left as they were.
    pub fn make(tree: &Tree, selection: &Selection, unchanged: &HashSet<PathBuf>) -> Result<Self> {
        Self::among(changed_nodes(tree, Some(unchanged))?, tree, selection)
    }

    pub fn among(mut changes: Vec<Changed>, tree: &Tree, selection: &Selection) -> Result<Self> {
        changes.sort_unstable_by(|a, b| a.change.path.cmp(&b.change.path));
        let mut choices: Vec<Choice> = Vec::new();
        let mut dirs: HashMap<PathBuf, usize> = HashMap::new();
        for changed in changes {
            let parent = changed.change.path.parent().and_then(|parent| dirs.get(parent)).copied();
            if changed.is_dir() {
                dirs.insert(changed.change.path.clone(), choices.len());
            }
            choices.push(Choice { changed, take: Take::Nothing, is_inner: false, parent });
        }
        let (mut scopes, on_the_way) = (Vec::<Scope>::new(), selection.on_the_way());
        while let Some(choice) = choices.get_mut(scopes.len()) {
            let path = &choice.changed.change.path;
            let scope =
                selection.scope(choice.parent.map_or(selection.root(), |at| scopes[at]), path);
            choice.take = if scope.is_chosen() { Take::Whole } else { Take::Nothing };
            if choice.changed.removes_directory()
                && !scope.is_excluded
                && (scope.is_named || on_the_way.contains(&**path))
            {
                let _entered = tree.enter();
                let inner = removed_with(&choice.changed, scopes.len())?;
                choices.extend(inner);
            }
            scopes.push(scope);
        }
        for at in (0..choices.len()).rev() {
            let Choice { parent: Some(parent), take, .. } = choices[at] else { continue };
            choices[parent].take = choices[parent].take.with_child(take);
        }
        let choices = Self(choices);
        for Changed { change, unreadable, .. } in choices.taken().map(|it| &it.changed) {
            unreadable.iter().for_each(|&errno| pass_over(errno, &change.path));
        }
        Ok(choices)
    }

    pub fn taken(&self) -> impl Iterator<Item = &Choice> {
        self.0.iter().filter(|choice| choice.take != Take::Nothing)
    }

    /// What the lower layers would gain and lose, as `diff` lists it.
    pub fn changes(&self) -> Vec<Change> {
        let listed = |choice: &Choice| {
            let Choice { changed, take, is_inner, parent } = choice;
            let goes_with_parent =
                *is_inner && parent.is_some_and(|at| self.0[at].take == Take::Whole);
            let was_dir = changed.before.as_ref().is_some_and(|it| it.stat.is_dir());
            let kind = match take {
                _ if goes_with_parent => return None,
                Take::Below if was_dir => return None,
                Take::Part if changed.removes_directory() => ChangeKind::Changed,
                _ => changed.change.kind,
            };
            Some(Change { kind, path: changed.change.path.clone() })
        };
        let mut changes: Vec<_> = self.taken().filter_map(listed).collect();
        changes.sort_unstable_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
        changes
    }
}

/// The entries of the lower directory that `removed`, the choice at `position`, takes with it.
fn removed_with(removed: &Changed, position: usize) -> Result<Vec<Choice>> {
    let dir = &removed.change.path;
    let Some(stack) = removed.before.as_ref().and_then(|it| it.lower.dir()) else {
        return Ok(Vec::new());
    };
    // What we cannot list, the overlay could not remove either.
    let Some(listing) =
        stack.listing().unless(&[Errno::ACCESS, Errno::NOENT]).doing("list", dir)?
    else {
        return Ok(Vec::new());
    };
    let mut inner = Vec::new();
    for name in names_in(&listing) {
        let path = dir.join(&name);
        if let Some(before) = stack.lookup(&name.into()).doing("read", &path)? {
            let change = Change { kind: ChangeKind::Deleted, path };
            let changed = Changed { change, node: None, before: Some(before), unreadable: None };
            let parent = Some(position);
            inner.push(Choice { changed, take: Take::Nothing, is_inner: true, parent });
        }
    }
    Ok(inner)
}
