//! How the merged tree differs from the lower layers alone.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::attributes::same_data;
use super::{Context, names_in, no_upper};
use crate::error::Result;
use crate::lower::{Lower, LowerEntry, Stack};
use crate::node::Node;
use crate::overlay::{Entry, Overlay};
use crate::sys::{self, Errno, ResultExt};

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
    /// It has another type, content, mode, owner, mtime or xattr, or new hard links. Or it is a
    /// directory with a change somewhere below it.
    Changed,
    /// Only the lower layers have it. What it held is not listed.
    Deleted,
}

/// An entry that was compared. Its parent comes before it.
struct Compared {
    path: PathBuf,
    kind: Option<ChangeKind>,
    node: Option<Arc<Node>>,
    parent: Option<usize>,
}

/// A merged directory, and what the lower layers have at its path.
struct Visit {
    dir: Arc<Node>,
    base: Option<Arc<Stack>>,
    position: Option<usize>,
}

fn is_same_directory(a: &Stack, b: &Stack) -> sys::Result<bool> {
    let identity = |stack: &Stack| sys::Result::Ok(stack.top().handle()?.stat()?.identity());
    Ok(a.redirect() == b.redirect() && (a.redirect().is_some() || identity(a)? == identity(b)?))
}

/// On a live mount, entries come and go while we look.
const VANISHED: [Errno; 2] = [Errno::NOENT, Errno::STALE];

impl Overlay {
    /// Sorted by the bytes of the path.
    pub fn changes(&self) -> Result<Vec<Change>> {
        let mut changes: Vec<_> = self.changed_nodes()?.into_iter().map(|(it, _)| it).collect();
        changes.sort_unstable_by(|a, b| a.path.as_os_str().cmp(b.path.as_os_str()));
        Ok(changes)
    }

    /// Each change with its node, unless it is a deletion.
    pub(super) fn changed_nodes(&self) -> Result<Vec<(Change, Option<Arc<Node>>)>> {
        self.upper_layer().map_err(|_| no_upper())?;
        let root = Path::new("/");
        let everywhere = self.has_unlinked_names().doing("read the index of", root)?;
        let mut compared: Vec<Compared> = Vec::new();
        let mut waiting =
            vec![Visit { dir: self.root.clone(), base: self.root.stack(), position: None }];
        while let Some(visit) = waiting.pop() {
            let _entered = self.enter();
            let parent = visit.position;
            let dir_path = parent.map_or(root, |at| &compared[at].path).to_owned();
            self.refuse_unfollowed_redirect(&visit.dir, &dir_path)?;
            let names = self.candidates(&visit, everywhere).unless(&VANISHED);
            for name in names.doing("list", &dir_path)?.unwrap_or_default() {
                let path = dir_path.join(&name);
                let Some((kind, node, base)) =
                    self.compare(&visit, &name).unless(&VANISHED).doing("read", &path)?
                else {
                    continue;
                };
                let dir = node.clone().filter(|node| node.is_dir());
                if kind.is_some() || dir.is_some() {
                    let position = Some(compared.len());
                    waiting.extend(dir.map(|dir| Visit { dir, base, position }));
                    compared.push(Compared { path, kind, node, parent });
                }
            }
        }
        let mut changes = Vec::new();
        while let Some(Compared { path, kind, node, parent }) = compared.pop() {
            let Some(kind) = kind else { continue };
            if let Some(parent) = parent {
                compared[parent].kind.get_or_insert(ChangeKind::Changed);
            }
            changes.push((Change { kind, path }, node));
        }
        Ok(changes)
    }

    /// The names in one directory that may have changed.
    fn candidates(
        &self,
        Visit { dir, base, .. }: &Visit,
        everywhere: bool,
    ) -> sys::Result<BTreeSet<OsString>> {
        if let (Some(stack), Some(base), false) = (dir.stack(), base, everywhere)
            && is_same_directory(&stack, base)?
        {
            return self.upper_names(dir);
        }
        let mut names: BTreeSet<_> = names_in(&*self.listing(dir, true)?).collect();
        if let Some(base) = base {
            names.extend(names_in(&*base.listing()?));
        }
        Ok(names)
    }

    fn compare(&self, visit: &Visit, name: &OsStr) -> sys::Result<Outcome> {
        let now = self.lookup(&visit.dir, name)?;
        let before =
            visit.base.as_ref().map(|base| base.lookup(&name.into())).transpose()?.flatten();
        let kind = match (&now, &before) {
            (None, None) => None,
            (None, Some(_)) => Some(ChangeKind::Deleted),
            (Some(_), None) => Some(ChangeKind::Added),
            (Some(now), Some(before)) => self.differs(now, before)?.then_some(ChangeKind::Changed),
        };
        let base = before.and_then(|entry| entry.lower.dir().cloned());
        Ok((kind, now.map(|entry| entry.node), base))
    }

    fn differs(&self, Entry { node, stat }: &Entry, before: &LowerEntry) -> sys::Result<bool> {
        // A layer can link only names that it holds, so it needs all of them.
        let kept_links = node.state().indexed && stat.nlink == before.stat.nlink;
        if node.is_upper() && !node.is_dir() && stat.nlink > 1 && !kept_links {
            return Ok(true);
        }
        let layer = before.lower.layer();
        let old = match &before.lower {
            Lower::Dir(stack) => self.attributes(layer, stack.top().handle()?.place()),
            Lower::File(file) => file.with_place(|place| self.attributes(layer, place)),
        }?;
        if old != self.with_place(node, |layer, place| self.attributes(layer, place))? {
            return Ok(true);
        }
        match before.lower.file().filter(|_| old.size > 0) {
            Some(file) => Ok(!same_data(&*self.data(node)?, &file.open_data()?)?),
            None => Ok(false),
        }
    }
}

/// The change to one name, its node, and the lower directory of that name.
type Outcome = (Option<ChangeKind>, Option<Arc<Node>>, Option<Arc<Stack>>);
