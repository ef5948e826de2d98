//! How the merged tree differs from the lower layers alone.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::Result;
use layer::Role;
use serde::{Deserialize, Serialize};

use super::attributes::{Attributes, attributes, same_data};
use super::unfollowed::refuse_unfollowed_redirect;
use super::{Context, has_unlinked_names, is_of_one_entry, names_in, no_upper, upper_names};
use crate::lower::{Lower, LowerEntry, Stack};
use crate::node::Node;
use crate::sys::{self, Errno, ResultExt, VANISHED};
use crate::tree::{Beneath, Entry, Tree, entry_hidden_by};

/// One entry that differs between the merged tree and the lower layers alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    /// What became of it.
    pub kind: ChangeKind,
    /// From the root of the tree, with a leading slash.
    pub path: PathBuf,
}

/// What became of an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ChangeKind {
    /// The lower layers lack it.
    Added,
    /// The entry has another type, content, mode, owner, mtime or xattr, or new hard links. Or it is a
    /// directory with a change somewhere below it.
    Changed,
    /// Only the lower layers have it. What it held is not listed.
    Deleted,
}

/// A change, with both of its sides.
pub(super) struct Changed {
    pub change: Change,
    /// `None` for a deletion.
    pub node: Option<Arc<Node>>,
    /// What the lower layers have at its path.
    pub before: Option<LowerEntry>,
    /// Why a file of a review has neither side.
    pub unreadable: Option<Errno>,
}

impl Changed {
    pub fn is_dir(&self) -> bool {
        self.node.as_ref().is_some_and(|node| node.is_dir())
    }

    /// False for a directory whose entries or mtime alone have changed.
    pub fn is_direct(&self, tree: &Tree) -> Result<bool> {
        let (Some(node), Some(before), true) = (&self.node, &self.before, self.is_dir()) else {
            return Ok(true);
        };
        let differ = || {
            let _entered = tree.enter();
            let old = before.lower.with_place(|layer, place| attributes(tree, layer, place))?;
            let new = tree.with_place(node, |layer, place| attributes(tree, layer, place))?;
            Ok(Attributes { mtime: new.mtime, ..old } != new)
        };
        Ok(differ().unless(VANISHED).doing("read", &self.change.path)?.unwrap_or(true))
    }

    /// Whether a lower directory was deleted, or replaced by something else.
    pub fn removes_directory(&self) -> bool {
        !self.is_dir() && self.before.as_ref().is_some_and(|it| it.stat.is_dir())
    }
}

/// An entry that was compared. Its parent comes before it.
struct Compared {
    path: PathBuf,
    kind: Option<ChangeKind>,
    node: Option<Arc<Node>>,
    before: Option<LowerEntry>,
    unreadable: Option<Errno>,
    parent: Option<usize>,
}

/// A merged directory, and what the lower layers have at its path.
struct Visit {
    dir: Arc<Node>,
    base: Option<Arc<Stack>>,
    position: Option<usize>,
}

/// By the path of their directory.
pub(super) type Names = HashMap<PathBuf, BTreeSet<OsString>>;

/// What a tree is compared with in place of its lower layers: those, with another upper on top.
pub(crate) struct Earlier {
    pub root: Arc<Stack>,
    /// Where the two uppers differ, with the directories above. `None` if that is not known.
    pub differing: Option<Names>,
    /// What counts as missing from it.
    pub absent: HashSet<PathBuf>,
}

impl Earlier {
    fn candidates(
        &self,
        tree: &Tree,
        visit: &Visit,
        path: &Path,
    ) -> sys::Result<BTreeSet<OsString>> {
        let (Some(later), Some(earlier)) = (visit.dir.stack(), &visit.base) else {
            return candidates(tree, visit, true, true);
        };
        let lowers = |stack: &Stack| {
            let dirs = stack.dirs().iter().filter(|dir| dir.depth() > 0);
            Vec::from_iter(
                dirs.map(|dir| (dir.layer().root_stat.ino, dir.layer().path.clone(), dir.ino())),
            )
        };
        if lowers(&later) != lowers(earlier) {
            return candidates(tree, visit, true, true);
        }
        if let Some(differing) = &self.differing {
            return Ok(differing.get(path).cloned().unwrap_or_default());
        }
        let mut names = BTreeSet::new();
        for top in
            [&later, earlier].map(|it| &it.dirs()[0]).into_iter().filter(|it| it.depth() == 0)
        {
            for (name, _) in top.stored_entries(|_| true)? {
                names.extend(entry_hidden_by(&name).map(Into::into));
                names.insert(name);
            }
        }
        Ok(names)
    }
}

fn is_same_directory(a: &Stack, b: &Stack) -> sys::Result<bool> {
    let identity = |stack: &Stack| sys::Result::Ok(stack.top().stat()?.identity());
    Ok(a.redirect() == b.redirect() && (a.redirect().is_some() || identity(a)? == identity(b)?))
}

/// The change to one name, its node, and the lower entry of that name.
type Outcome = (Option<ChangeKind>, Option<Arc<Node>>, Option<LowerEntry>);

/// Sorted by the bytes of the path.
pub fn changes(tree: &Tree) -> Result<Vec<Change>> {
    let mut changes: Vec<_> = changed_nodes(tree, None)?.into_iter().map(|it| it.change).collect();
    changes.sort_unstable_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
    Ok(changes)
}

/// Like [`changes`], without the directories whose entries or mtime alone have changed.
pub fn direct_changes(tree: &Tree) -> Result<Vec<Change>> {
    only_direct(tree, changed_nodes(tree, None)?)
}

pub(super) fn only_direct(tree: &Tree, all: Vec<Changed>) -> Result<Vec<Change>> {
    let mut changes = Vec::new();
    for changed in all {
        if changed.is_direct(tree)? {
            changes.push(changed.change);
        }
    }
    changes.sort_unstable_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
    Ok(changes)
}

/// In no order. The lower layers are read anew, whatever the mount has cached of them.
///
/// `unchanged` is from a merge, which has refused the directories that cannot be read, and knows
/// which entries differ only because the lower layers have changed.
pub fn changed_nodes(tree: &Tree, unchanged: Option<&HashSet<PathBuf>>) -> Result<Vec<Changed>> {
    tree.upper_layer().map_err(|_| no_upper())?;
    let everywhere = has_unlinked_names(tree).doing("read the index of", Path::new("/"))?;
    let names = |visit: &Visit, _: &Path| candidates(tree, visit, everywhere, unchanged.is_some());
    walk(tree, (tree.layers.lowers.root(), &HashSet::new()), unchanged, names)
}

/// Like [`changed_nodes`], for a tree whose topmost lower layer stands for an upper.
pub(super) fn changes_since(tree: &Tree, earlier: &Earlier) -> Result<Vec<Changed>> {
    let names = |visit: &Visit, path: &Path| earlier.candidates(tree, visit, path);
    walk(tree, (earlier.root.clone(), &earlier.absent), Some(&HashSet::new()), names)
}

fn walk(
    tree: &Tree,
    (base, absent_before): (Arc<Stack>, &HashSet<PathBuf>),
    unchanged: Option<&HashSet<PathBuf>>,
    candidates: impl Fn(&Visit, &Path) -> sys::Result<BTreeSet<OsString>>,
) -> Result<Vec<Changed>> {
    let (root, mut compared) = (Path::new("/"), Vec::<Compared>::new());
    let (dir, base) = (tree.root.clone(), Some(base));
    let mut waiting = vec![Visit { dir, base, position: None }];
    while let Some(visit) = waiting.pop() {
        let _entered = tree.enter();
        let parent = visit.position;
        let dir_path = parent.map_or(root, |at| &compared[at].path).to_owned();
        if unchanged.is_none() {
            refuse_unfollowed_redirect(tree, &visit.dir, &dir_path)?;
        }
        let names = candidates(&visit, &dir_path);
        for name in names.unless(VANISHED).doing("list", &dir_path)?.unwrap_or_default() {
            let path = dir_path.join(&name);
            let beneath = tree.beneath(&path);
            if beneath == Some(Beneath::Lower) {
                continue;
            }
            let absent = [absent_before.contains(&path), beneath.is_some()];
            let mut outcome = compare(tree, &visit, &name, absent);
            let unreadable = outcome.as_ref().err().copied();
            let unreadable = unreadable.filter(|&it| unchanged.is_some() && is_of_one_entry(it));
            if unreadable.is_some() && !is_dir(tree, &visit.dir, &name) {
                let is_new = visit.base.as_ref().is_none_or(|base| base.has(&name) == Ok(false));
                let kind = if is_new { ChangeKind::Added } else { ChangeKind::Changed };
                outcome = Ok((Some(kind), None, None));
            }
            let Some((kind, node, before)) = outcome.unless(VANISHED).doing("read", &path)? else {
                continue;
            };
            let kind = kind.filter(|_| !unchanged.is_some_and(|paths| paths.contains(&path)));
            let dir = node.clone().filter(|node| node.is_dir());
            if kind.is_some() || dir.is_some() {
                let position = Some(compared.len());
                let base = before.as_ref().and_then(|entry| entry.lower.dir().cloned());
                waiting.extend(dir.map(|dir| Visit { dir, base, position }));
                compared.push(Compared { path, kind, node, before, unreadable, parent });
            }
        }
    }
    let mut changes = Vec::new();
    while let Some(Compared { path, kind, node, before, unreadable, parent }) = compared.pop() {
        let Some(kind) = kind else { continue };
        if let Some(parent) = parent {
            let is_new = compared[parent].before.is_none();
            compared[parent].kind.get_or_insert(if is_new {
                ChangeKind::Added
            } else {
                ChangeKind::Changed
            });
        }
        changes.push(Changed { change: Change { kind, path }, node, before, unreadable });
    }
    Ok(changes)
}

/// Whether what the lower layers have in `dir` is out of this user's reach.
fn is_closed(dir: &Node) -> bool {
    let look = |stack: Arc<Stack>| {
        let first = names_in(&*stack.listing()?).next();
        first.map_or(Ok(()), |name| stack.lookup(&name.into()).map(drop))
    };
    dir.stack().is_some_and(|stack| look(stack) == Err(Errno::ACCESS))
}

/// The names in one directory that may have changed.
fn candidates(
    tree: &Tree,
    Visit { dir, base, .. }: &Visit,
    everywhere: bool,
    is_review: bool,
) -> sys::Result<BTreeSet<OsString>> {
    if let (Some(stack), Some(base), false) = (dir.stack(), base, everywhere)
        && is_same_directory(&stack, base)?
    {
        return upper_names(tree, dir);
    }
    // A rename takes a closed directory along, and a review shows that without its entries.
    let mut names = match is_review && is_closed(dir) {
        true => upper_names(tree, dir)?,
        false => names_in(&*tree.listing(dir)?).collect(),
    };
    if let Some(base) = base {
        names.extend(names_in(&*base.listing()?));
    }
    Ok(names)
}

/// In doubt an entry is a directory, since what that holds must not be passed over.
fn is_dir(tree: &Tree, dir: &Node, name: &OsStr) -> bool {
    let stat = || match tree.upper_layer() {
        Ok(_) => tree.upper_dir(dir)?.entry(name).stat_cached(),
        Err(errno) => dir.stack().ok_or(errno)?.stat_top(&name.into())?.ok_or(errno),
    };
    stat().map_or(true, |stat| stat.is_dir())
}

fn compare(
    tree: &Tree,
    visit: &Visit,
    name: &OsStr,
    [was_absent, is_absent]: [bool; 2],
) -> sys::Result<Outcome> {
    let now = tree.lookup(&visit.dir, name)?.filter(|_| !is_absent);
    let base = visit.base.as_ref().filter(|_| !was_absent);
    let before = base.map(|base| base.lookup(&name.into())).transpose()?.flatten();
    let kind = match (&now, &before) {
        (None, None) => None,
        (None, Some(_)) => Some(ChangeKind::Deleted),
        (Some(_), None) => Some(ChangeKind::Added),
        (Some(now), Some(before)) => differs(tree, now, before)?.then_some(ChangeKind::Changed),
    };
    Ok((kind, now.map(|entry| entry.node), before))
}

fn differs(tree: &Tree, Entry { node, stat }: &Entry, before: &LowerEntry) -> sys::Result<bool> {
    // A layer can link only names that it holds, so it needs all of them.
    let kept_links = node.state().is_indexed() && stat.nlink == before.stat.nlink;
    let is_frozen = |lower: &Lower| lower.layer().role == Role::FrozenUpper;
    let is_copy =
        node.is_upper() || node.state().lower().is_some_and(is_frozen) && !is_frozen(&before.lower);
    if is_copy && !node.is_dir() && stat.nlink > 1 && !kept_links {
        return Ok(true);
    }
    let old = before.lower.with_place(|layer, place| attributes(tree, layer, place))?;
    if old != tree.with_place(node, |layer, place| attributes(tree, layer, place))? {
        return Ok(true);
    }
    match before.lower.file().filter(|_| old.size > 0) {
        Some(file) => Ok(!same_data(&*tree.data(node)?, &*file.open_data()?)?),
        None => Ok(false),
    }
}
