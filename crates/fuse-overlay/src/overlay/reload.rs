//! Bringing live nodes in line with layers that have been changed underneath them.

use std::ffi::OsStr;
use std::path::{Component, PathBuf};
use std::sync::Arc;

use super::Overlay;
use super::resolve::Found;
use crate::lower::Lower;
use crate::node::{Name, Node, State};
use crate::ops::Need;
use crate::sys::{Errno, FileType, Result, ResultExt};

/// Something that the kernel has cached, and must drop.
#[derive(Debug, PartialEq, Eq)]
pub enum Stale {
    Entry {
        parent: u64,
        name: Name,
    },
    Attributes(u64),
    /// Attributes and data, or a directory's listing.
    Content(u64),
}

#[derive(Clone, Copy)]
enum Scope<'a> {
    /// Everything at and below this path.
    Path(&'a [&'a OsStr]),
    /// The upper has been folded into the lower, and the merged tree is as it was.
    Folded,
}

impl Overlay {
    /// Reads the lower layers again at and below `paths`, or everywhere if there are none.
    pub fn refresh(&self, paths: &[PathBuf]) -> Result<Vec<Stale>> {
        let mut names = Vec::new();
        for path in paths {
            let plain = path.components().filter_map(|component| match component {
                Component::Normal(name) => Some(Ok(name)),
                Component::ParentDir => Some(Err(Errno::INVAL)),
                _ => None,
            });
            names.push(plain.collect::<Result<Vec<_>>>()?);
        }
        if paths.is_empty() {
            names.push(Vec::new());
        }
        let _paused = self.pause.write();
        let mut stale = Vec::new();
        for path in &names {
            self.reload(Scope::Path(path), &mut stale);
        }
        // Where a symlink leads depends on who follows it.
        if names.iter().any(|path| self.passes_symlink(path)) {
            self.reload(Scope::Path(&[]), &mut stale);
        }
        Ok(stale)
    }

    fn passes_symlink(&self, path: &[&OsStr]) -> bool {
        let mut dirs = path.split_last().map_or(path, |(_, dirs)| dirs).iter();
        let down = |dir: &Arc<Node>| self.child(dir, dirs.next()?).ok().flatten();
        std::iter::successors(Some(self.root.clone()), down)
            .any(|node| node.kind == FileType::Symlink)
    }

    /// Stops all requests while `fold` moves the upper's content into the topmost lower.
    ///
    /// The nodes follow whether or not it succeeds, so it must keep the merged tree as it is.
    pub fn folding<T>(&self, fold: impl FnOnce() -> T) -> Result<(T, Vec<Stale>)> {
        let _paused = self.pause.write();
        // Deleted lower files that are still open are about to lose their data.
        for node in self.table.nodes() {
            if node.is_file() && node.is_removed() && node.state().lower.is_some() {
                self.copy_up(&node, Need::Data)?;
            }
        }
        let outcome = fold();
        let mut stale = Vec::new();
        self.reload(Scope::Folded, &mut stale);
        Ok((outcome, stale))
    }

    fn reload(&self, scope: Scope<'_>, stale: &mut Vec<Stale>) {
        self.root.state().lower = Some(Lower::Dir(self.lowers.root()));
        let mut waiting = vec![(self.root.clone(), scope)];
        while let Some((dir, scope)) = waiting.pop() {
            let Ok(directory) = dir.directory() else { continue };
            self.caches.listings.remove(dir.upper_key());
            stale.push(Stale::Content(dir.id));
            // The kernel may remember that these names were missing.
            let mut expose = |name: &OsStr| {
                if directory.child(name).is_none() {
                    stale.push(Stale::Entry { parent: dir.id, name: name.into() });
                }
            };
            let (children, scope) = match scope {
                Scope::Path([name, rest @ ..]) => {
                    expose(name);
                    let child = directory.child(name).map(|node| (Name::from(*name), node));
                    (Vec::from_iter(child), Scope::Path(rest))
                }
                Scope::Path([]) => {
                    if let Some(listing) = self.listing(&dir, true).or_log("list a directory") {
                        listing.after(0).for_each(|entry| expose(entry.name));
                    }
                    (directory.children(), scope)
                }
                Scope::Folded => (directory.children(), scope),
            };
            for (name, node) in children {
                if self.rebind(&dir, &name, &node, scope, stale) {
                    waiting.push((node, scope));
                }
            }
        }
    }

    /// Points `node` at what its name leads to now. Returns whether to look at its children.
    fn rebind(
        &self,
        dir: &Arc<Node>,
        name: &Name,
        node: &Arc<Node>,
        scope: Scope<'_>,
        stale: &mut Vec<Stale>,
    ) -> bool {
        let folded = matches!(scope, Scope::Folded);
        if !node.state().has_link(dir, name) {
            return false;
        }
        // An entry that has become malformed reports that when it is looked up again.
        let found = self.resolve(dir, name).ok().flatten();
        let found =
            found.filter(|found| found.stat.kind == node.kind && self.is_same(node, found, folded));
        let Some(Found { state: new, .. }) = found else {
            self.disown(node, dir, name, stale);
            if folded && node.state().passed_through {
                node.edit_upper(|upper| upper.unlinked = true);
                node.upper_id().into_iter().for_each(|id| self.forget_upper_inode(id));
            }
            return false;
        };
        let mut state = node.state();
        let upper_ids = [&*state, &new].map(|state| state.upper.as_ref().map(|upper| upper.id));
        let redirects = [&*state, &new].map(|state| state.stack().map(|stack| stack.redirect()));
        let descend = !folded || upper_ids[0].is_some() || redirects[0] != redirects[1];
        if has_changed(&state, &new) && !folded {
            stale.push(Stale::Content(node.id));
            state.known_not_setid = false;
        }
        state.lower = new.lower;
        self.caches.fds.remove(node.lower_key());
        if upper_ids[0] != upper_ids[1] || node.is_dir() {
            stale.push(Stale::Attributes(node.id));
            self.caches.fds.remove(node.upper_key());
            state.number = new.number;
        }
        if upper_ids[0] != upper_ids[1] {
            (state.upper, state.indexed) = (new.upper, new.indexed);
            state.passed_through = false;
            // Names of one upper file are now lower hard links, which part on write unless indexed.
            let others: Vec<_> =
                state.links.iter().map(|l| (l.parent.clone(), l.name.clone())).collect();
            for (parent, other) in others {
                if !(new.indexed || Arc::ptr_eq(&parent, dir) && other == *name) {
                    node.remove_link(&mut state, &parent, &other);
                    stale.push(Stale::Entry { parent: parent.id, name: other });
                }
            }
            drop(state);
            upper_ids[0].inspect(|&old| self.forget_upper_inode(old));
            if new.indexed {
                self.table.share(new.number, node);
            }
        }
        descend && node.is_dir()
    }

    /// The name no longer leads to `node`. Whoever has it open keeps what the daemon has open.
    fn disown(&self, node: &Arc<Node>, dir: &Node, name: &Name, stale: &mut Vec<Stale>) {
        let mut waiting = vec![(node.clone(), dir.id, name.clone())];
        while let Some((node, parent, name)) = waiting.pop() {
            let held = self.caches.fds.get(node.upper_key());
            let mut state = node.state();
            let link = state.links.iter().find(|link| link.parent.id == parent);
            if let Some(parent) = link.map(|link| link.parent.clone()) {
                node.remove_link(&mut state, &parent, &name);
            }
            if state.links.is_empty() {
                let State { lower, upper, .. } = &mut *state;
                *lower = None;
                if let Some(upper) = upper.as_mut().filter(|upper| upper.anchor.is_none()) {
                    upper.anchor = held.map(|handle| self.hold(handle));
                }
            }
            drop(state);
            stale.push(Stale::Entry { parent, name });
            let children = node.directory().map(|dir| dir.children()).unwrap_or_default();
            waiting.extend(children.into_iter().map(|(name, child)| (child, node.id, name)));
        }
    }

    fn is_same(&self, node: &Node, found: &Found, folded: bool) -> bool {
        let (old, new) = (node.state(), &found.state);
        match (&old.upper, &new.upper) {
            _ if node.is_dir() => true,
            (Some(old), Some(new)) => old.id == new.id,
            (None, None) if folded => true,
            // With the writeback cache the kernel never takes a new size for an inode that it knows.
            (None, None) => {
                old.number == new.number
                    && !(self.options.writeback_cache && has_changed(&old, new))
            }
            // A descriptor that writes past us stays with the file that was copied, not moved.
            (Some(_), None) => folded && !old.passed_through,
            (None, Some(_)) => folded,
        }
    }
}

fn has_changed(old: &State, new: &State) -> bool {
    let files = [old, new].map(|state| state.lower.as_ref().and_then(Lower::file));
    matches!(files, [Some(old), Some(new)] if !new.is_unchanged_since(old))
}
