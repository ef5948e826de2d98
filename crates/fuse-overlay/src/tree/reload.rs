//! Bringing live nodes in line with layers that have been changed underneath them.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use writeback::FileId;

use super::Tree;
use super::resolve::Found;
use crate::lower::{Lower, LowerFile};
use crate::node::{Link, Node, State};
use crate::sync::RwLockWriteGuard;
use crate::sys::{FileType, Name, OrLog, Result};

/// How long an attempt to pause holds up new requests.
const FIRST_ATTEMPT: Duration = Duration::from_millis(50);
const LONGEST_ATTEMPT: Duration = Duration::from_secs(1);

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
pub(super) enum Scope<'a> {
    /// Everything at and below this path.
    Path(&'a [&'a OsStr]),
    /// The upper has been folded into the lower, and the merged tree is as it was.
    Folded,
    /// The upper has been given another state, and the lower layers are as they were.
    Restored,
}

/// What a reload has left for others to do.
#[derive(Default)]
pub struct Reloaded {
    pub stale: Vec<Stale>,
    /// The upper inodes that no node has any more.
    pub gone: Vec<FileId>,
}

/// A tree on which no request runs until this is dropped.
pub struct Paused<'a> {
    pub(super) tree: &'a Tree,
    _exclusive: RwLockWriteGuard<'a, ()>,
}

impl Paused<'_> {
    /// Reads the lower layers again at and below `paths`.
    pub fn reload(&self, paths: &[Vec<&OsStr>]) -> Reloaded {
        let mut reloaded = Reloaded { stale: self.tree.lost_entries().collect(), gone: Vec::new() };
        for path in paths {
            self.tree.reload(Scope::Path(path), &mut reloaded);
        }
        // Where a symlink leads depends on who follows it.
        if paths.iter().any(|path| self.tree.passes_symlink(path)) {
            self.tree.reload(Scope::Path(&[]), &mut reloaded);
        }
        reloaded
    }

    /// Says that programs now see what the lower layers have at and below `path`. Call it after
    /// [`Self::reload`].
    pub fn note_refresh(&self, path: &[&OsStr]) {
        let (tree, sightings) = (self.tree, &self.tree.caches.sightings);
        let mut dir = tree.root.clone();
        let mut stack = dir.stack();
        if path.is_empty() || tree.passes_symlink(path) {
            sightings.all_refreshed();
            return stack.into_iter().for_each(|root| sightings.look_for_links(root, None));
        }
        for (at, &name) in path.iter().enumerate() {
            let is_last = at + 1 == path.len();
            stack.iter().for_each(|stack| sightings.refreshed(stack, name, is_last));
            if is_last {
                return stack.into_iter().for_each(|it| sightings.look_for_links(it, Some(name)));
            }
            // A lookup that fails will fail for the programs too.
            let Ok(Some(child)) = tree.child(&dir, name) else {
                return stack.iter().for_each(|stack| sightings.refreshed(stack, name, true));
            };
            (stack, dir) = (child.stack(), child);
        }
    }

    /// Follows files that have moved from the upper to the topmost lower under the same names.
    /// At the `outdated` paths, the lower has another file than the upper had.
    pub fn reload_after_apply(&self, outdated: &[PathBuf]) -> Reloaded {
        let (tree, mut reloaded) = (self.tree, Reloaded::default());
        let nodes = outdated.iter().filter_map(|path| tree.known(path));
        for (node, (dir, name)) in nodes.filter_map(|it| Some((it.clone(), it.first_link()?))) {
            tree.disown(&node, &dir, &name, &mut reloaded.stale);
            node.state().left_behind();
            reloaded.gone.extend(node.upper_id().inspect(|&id| tree.forget_upper_inode(id)));
        }
        self.tree.reload(Scope::Folded, &mut reloaded);
        reloaded
    }
}

impl Tree {
    /// Waits for the requests under way, and holds up all others. One that hangs in a layer must not
    /// stop the whole mount, so the others get through between the attempts.
    pub fn pause(&self) -> Paused<'_> {
        self.catch_up(|| self.pause_requests())
    }

    /// Waits for the requests under way, and holds up all others for ever.
    pub fn stop(&self) {
        std::mem::forget(self.pause_requests());
    }

    fn pause_requests(&self) -> Paused<'_> {
        let mut patience = FIRST_ATTEMPT;
        loop {
            if let Some(exclusive) = self.pause.try_write_for(patience) {
                self.end_epoch();
                self.list_ahead.clear();
                self.pauses.fetch_add(1, Relaxed);
                return Paused { tree: self, _exclusive: exclusive };
            }
            std::thread::sleep(2 * patience);
            patience = LONGEST_ATTEMPT.min(2 * patience);
        }
    }

    /// The node at `path`, which has a leading slash, if that has been looked up.
    pub fn known(&self, path: &Path) -> Option<Arc<Node>> {
        path.iter()
            .skip(1)
            .try_fold(self.root.clone(), |dir, name| dir.directory().ok()?.child(name))
    }

    fn passes_symlink(&self, path: &[&OsStr]) -> bool {
        let mut dirs = path.split_last().map_or(path, |(_, dirs)| dirs).iter();
        let down = |dir: &Arc<Node>| self.child(dir, dirs.next()?).ok().flatten();
        std::iter::successors(Some(self.root.clone()), down)
            .any(|node| node.kind == FileType::Symlink)
    }

    fn reload(&self, scope: Scope<'_>, reloaded: &mut Reloaded) {
        self.root.state().lower_reloaded(Some(Lower::Dir(self.layers.lowers.root())));
        let mut waiting = vec![(self.root.clone(), scope)];
        while let Some((dir, scope)) = waiting.pop() {
            let Ok(directory) = dir.directory() else { continue };
            self.caches.live_listings.remove(dir.upper_key());
            let stale = &mut reloaded.stale;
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
                    if let Some(listing) = self.listing(&dir).or_log("list a directory") {
                        listing.after(0).for_each(|entry| expose(entry.name));
                    }
                    (directory.children(), scope)
                }
                Scope::Folded | Scope::Restored => (directory.children(), scope),
            };
            for (name, node) in children {
                if self.rebind(&dir, &name, &node, scope, reloaded) {
                    waiting.push((node, scope));
                }
            }
        }
    }

    /// Points `node` at what its name leads to now. Returns whether to look at its children.
    pub(super) fn rebind(
        &self,
        dir: &Arc<Node>,
        name: &Name,
        node: &Arc<Node>,
        scope: Scope<'_>,
        Reloaded { stale, gone }: &mut Reloaded,
    ) -> bool {
        let folded = matches!(scope, Scope::Folded);
        if !node.state().has_link(dir, name) {
            return false;
        }
        // An entry that has become malformed reports that when it is looked up again.
        let found = self.resolve(dir, name).ok().flatten();
        let found =
            found.filter(|found| found.stat.kind == node.kind && self.is_same(node, found, folded));
        let Some(Found { state: new, stat }) = found else {
            self.take_name((node, dir, name), matches!(scope, Scope::Restored), stale);
            if folded && node.state().was_passed_through() {
                node.state().left_behind();
                gone.extend(node.upper_id().inspect(|&id| self.forget_upper_inode(id)));
            }
            return false;
        };
        let mut state = node.state();
        let upper_ids = [&*state, &new].map(State::upper_id);
        let redirects = [&*state, &new].map(|state| state.stack().map(|stack| stack.redirect()));
        let descend = !folded || upper_ids[0].is_some() || redirects[0] != redirects[1];
        if let Some(old) = state.lower_file().filter(|_| !folded || upper_ids == [None, None])
            && !old.is_as_looked_up(&stat)
        {
            stale.push(Stale::Content(node.id));
            state.mode_changed();
        }
        let (number, indexed) = (new.number(), new.is_indexed());
        state.reloaded(new);
        self.caches.fds.remove(node.lower_key());
        if upper_ids[0] != upper_ids[1] || node.is_dir() {
            stale.push(Stale::Attributes(node.id));
            self.caches.fds.remove(node.upper_key());
        }
        if upper_ids[0] != upper_ids[1] {
            // Names of one upper file are now lower hard links, which part on write unless indexed.
            for Link { parent, name: other } in state.links().to_vec() {
                if !(indexed || Arc::ptr_eq(&parent, dir) && other == *name) {
                    node.leave_link(&mut state, &parent, &other);
                    stale.push(Stale::Entry { parent: parent.id, name: other });
                }
            }
            drop(state);
            gone.extend(upper_ids[0].inspect(|&old| self.forget_upper_inode(old)));
            if indexed {
                self.table.share(number, node);
            }
        }
        descend && node.is_dir()
    }

    /// Takes `name` from a lower entry that is no longer what it was. Returns whether it has.
    pub(super) fn drop_stale_entry(
        &self,
        dir: &Node,
        name: &OsStr,
        node: &Arc<Node>,
    ) -> Result<bool> {
        let _entries = dir.directory()?.lock_entries();
        let is_leaf = node.directory().map_or(true, |dir| dir.children().is_empty());
        let is_stale = is_leaf && !node.is_upper() && node.state().has_link(dir, name);
        if is_stale {
            // The caller's reply replaces the kernel's entry.
            self.disown(node, dir, &name.into(), &mut Vec::new());
        }
        Ok(is_stale)
    }

    /// The name no longer leads to `node`. Whoever has it open keeps what the daemon has open.
    pub(super) fn disown(&self, node: &Arc<Node>, dir: &Node, name: &Name, stale: &mut Vec<Stale>) {
        self.take_name((node, dir, name), false, stale);
    }

    /// `keeps_lower` if the lower layers still have what the node and those below it were found as.
    fn take_name(
        &self,
        (node, dir, name): (&Arc<Node>, &Node, &Name),
        keeps_lower: bool,
        stale: &mut Vec<Stale>,
    ) {
        let mut waiting = vec![(node.clone(), None::<Arc<Node>>, name.clone())];
        while let Some((node, parent, name)) = waiting.pop() {
            let parent = parent.as_deref().unwrap_or(dir);
            let held = self.caches.fds.get(node.upper_key());
            let mut state = node.state();
            node.leave_link(&mut state, parent, &name);
            if state.links().is_empty() {
                if keeps_lower {
                    self.table.remember_sighting(&state);
                    stale.push(Stale::Attributes(node.id));
                    // A write to it must not reach the file that the index has now.
                    if state.upper_id().is_none() && state.is_indexed() {
                        self.table.part(state.number(), &node);
                        state.left_index(None);
                    }
                } else if !state.is_metacopy() {
                    // A metadata-only copy would read as zeros without it.
                    self.leave_lower(&node, &mut state);
                }
                state.keep_reachable(held.map(|handle| self.hold(handle)));
            }
            drop(state);
            stale.push(Stale::Entry { parent: parent.id, name });
            let children = node.directory().map_or(Vec::new(), |dir| dir.children());
            waiting.extend(
                children.into_iter().map(|(name, child)| (child, Some(node.clone()), name)),
            );
        }
    }

    fn is_same(&self, node: &Node, found: &Found, folded: bool) -> bool {
        let (old, new) = (node.state(), &found.state);
        match (old.upper_id(), new.upper_id()) {
            _ if node.is_dir() => true,
            (Some(old), Some(new)) => old == new,
            (None, None) => {
                // An apply moves the ctime of a file that it links.
                let is_linked_by_apply = folded
                    && old.lower_file().map(LowerFile::stamp)
                        == new.lower_file().map(LowerFile::stamp);
                is_linked_by_apply
                    || old.lower_file().is_some_and(|file| file.has_data_of(&found.stat))
                    || old.number() == new.number() && self.may_take_new_version(&old)
            }
            // A passthrough descriptor stays with the file that was copied, not moved.
            (Some(_), None) => folded && !old.was_passed_through(),
            (None, Some(_)) => folded,
        }
    }
}
