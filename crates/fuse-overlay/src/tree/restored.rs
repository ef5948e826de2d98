//! Bringing live nodes in line with an upper that has been given another state.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use super::reload::{Paused, Reloaded, Scope, Stale};
use crate::node::Node;
use crate::sys::{Name, OrLog};

impl Paused<'_> {
    /// Looks again at the upper entries at `paths`, and below one only if it merges with other lower
    /// directories now. With `is_everywhere` it looks at all that is known.
    pub fn reload_upper(&self, paths: &BTreeSet<PathBuf>, is_everywhere: bool) -> Reloaded {
        let (tree, mut reloaded, mut relisted) = (self.tree, Reloaded::default(), HashSet::new());
        let mut relist = |dir: &Node, reloaded: &mut Reloaded| {
            if relisted.insert(dir.id) {
                tree.caches.live_listings.remove(dir.upper_key());
                reloaded.stale.push(Stale::Content(dir.id));
            }
        };
        relist(&tree.root, &mut reloaded);
        let mut whole = Vec::from_iter(is_everywhere.then(|| tree.root.clone()));
        for path in paths {
            let Some((dir, name)) =
                path.parent().and_then(|it| tree.known(it)).zip(path.file_name())
            else {
                continue;
            };
            relist(&dir, &mut reloaded);
            whole.extend(
                self.follow(&dir, &name.into(), &mut reloaded).filter(|it| it.1).map(|it| it.0),
            );
        }
        while let Some(dir) = whole.pop() {
            tree.caches.live_listings.remove(dir.upper_key());
            relist(&dir, &mut reloaded);
            let known = dir.directory().into_iter().flat_map(|it| it.children());
            let mut names = BTreeSet::from_iter(known.map(|(name, _)| name));
            if let Some(listing) = tree.listing(&dir).or_log("list a directory") {
                names.extend(listing.after(0).map(|entry| Name::from(entry.name)));
            }
            let dirs = names.iter().filter_map(|name| self.follow(&dir, name, &mut reloaded));
            whole.extend(dirs.map(|(dir, _)| dir));
        }
        reloaded
    }

    /// Returns the directory that still has the name, and whether its lower directories are others.
    fn follow(
        &self,
        dir: &Arc<Node>,
        name: &Name,
        into: &mut Reloaded,
    ) -> Option<(Arc<Node>, bool)> {
        let Some(node) = dir.directory().ok()?.child(name) else {
            // The kernel may remember that the name was missing.
            into.stale.push(Stale::Entry { parent: dir.id, name: name.clone() });
            return None;
        };
        let (before, was_upper) = (node.stack(), node.is_upper());
        let is_dir = self.tree.rebind(dir, name, &node, Scope::Restored, into);
        if was_upper && !is_dir {
            node.state().mode_changed();
            into.stale.push(Stale::Attributes(node.id));
        }
        let is_same = match (before, node.stack()) {
            (Some(before), Some(after)) => before.is_same_as(&after),
            (before, after) => before.is_none() && after.is_none(),
        };
        is_dir.then_some((node, !is_same))
    }
}
