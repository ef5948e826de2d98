//! How much of each item a selection takes.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Merge, REPOSITORY};
use crate::lower::Stack;
use crate::sys::Result;
use crate::tools::names_in;
use crate::tools::selection::{Scope, Selection, Take};

impl Merge<'_> {
    pub(super) fn take(&mut self, selection: &Selection) {
        let mut scopes: Vec<Scope> = Vec::with_capacity(self.items.len());
        let on_the_way = selection.on_the_way();
        for item in &mut self.items {
            let above = item.parent.map(|at| scopes[at]);
            let scope = above.map_or(selection.root(), |above| selection.scope(above, &item.path));
            item.take = match item.renamed_from {
                _ if scope.is_chosen() => Take::Whole,
                // What only the real directory holds has no item, but may be named all the same.
                Some(_) if on_the_way.contains(&*item.path) => Take::Below,
                _ => Take::Nothing,
            };
            scopes.push(scope);
        }
        // An entry comes after the removal that frees its name, and what they hold after both.
        for at in (0..self.items.len()).rev() {
            if let Some(removal) = self.items[at].replaces {
                let is_dir = self.items[removal].real.as_ref().is_some_and(|it| it.stat.is_dir());
                match (self.items[at].take, self.items[removal].take) {
                    (Take::Nothing, _) | (_, Take::Whole) => {}
                    (_, Take::Nothing) if !is_dir => self.items[removal].take = Take::Whole,
                    // A directory is flattened instead, and then merges with the one that stays.
                    _ if self.items[at].is_dir() => {}
                    _ => self.items[at].take = Take::Nothing,
                }
            }
            if let Some(parent) = self.items[at].parent {
                self.items[parent].take = self.items[parent].take.with_child(self.items[at].take);
            }
        }
    }

    /// A conflict in a renamed directory also counts if only the removal of its old path is taken,
    /// and one in a repository if any of that is.
    pub(super) fn drop_untaken_conflicts(&mut self, selection: &Selection) {
        let mut old_paths: Vec<Option<PathBuf>> = vec![None; self.items.len()];
        for (&renamed, &removal) in &self.sources {
            old_paths[renamed] = Some(self.items[removal].path.clone());
        }
        let mut in_active_repository = vec![false; self.items.len()];
        for (at, item) in self.items.iter_mut().enumerate() {
            in_active_repository[at] = item.is_active && item.path.ends_with(REPOSITORY)
                || item.parent.is_some_and(|parent| in_active_repository[parent]);
            let inherited = || Some(old_paths[item.parent?].as_ref()?.join(item.path.file_name()?));
            old_paths[at] = old_paths[at].clone().or_else(inherited);
            let is_taken = item.is_taken() || item.is_active || in_active_repository[at];
            item.is_conflict &= is_taken
                || item.is_conflict && old_paths[at].as_ref().is_some_and(|it| selection.takes(it));
        }
    }

    /// Whether the selection excludes nothing that the real directory `stack` holds, below any of `paths`.
    pub fn excludes_nothing(
        selection: &Selection,
        stack: &Arc<Stack>,
        paths: [&Path; 2],
    ) -> Result<bool> {
        let mut waiting =
            Vec::from_iter(selection.has_exclusions().then(|| (stack.clone(), PathBuf::new())));
        while let Some((dir, below)) = waiting.pop() {
            for name in names_in(&*dir.listing()?) {
                let below = below.join(&name);
                if paths.iter().any(|path| selection.excludes(&path.join(&below))) {
                    return Ok(false);
                }
                let child = dir.lookup(&name.into())?.and_then(|it| it.lower.dir().cloned());
                waiting.extend(child.map(|child| (child, below)));
            }
        }
        Ok(true)
    }
}
