//! Conflicts of entries that only make sense together.

use std::path::PathBuf;

use super::base::Surroundings;
use super::files::Origins;
use super::{Action, Merge, REPOSITORY};
use crate::sys::Result;
use crate::tools::names_in;

const OBJECTS: &str = "objects";

impl Merge<'_> {
    /// An entry cannot take a name that stays taken. Nor may its old name go, if it was renamed.
    pub(super) fn spread_to_other_halves(&mut self, origins: &Origins) {
        let (forced, mut halves) = (self.forced(), Vec::new());
        for (at, item) in self.items.iter().enumerate() {
            let is_blocked = item.replaces.is_some_and(|removal| forced.contains(&removal));
            if let Some(upper) = item.upper.as_ref().filter(|_| is_blocked || item.is_conflict) {
                let old_file =
                    || origins.of(upper).filter(|&it| !item.is_dir() && self.items[it].is_changed);
                halves.extend(
                    self.sources.get(&at).copied().or_else(old_file).into_iter().chain([at]),
                );
            }
        }
        halves.into_iter().for_each(|at| self.items[at].is_conflict = true);
    }

    /// The user's new branch may need the very objects that the run has pruned.
    pub(super) fn spread_to_repositories(&mut self) -> Result<()> {
        let store = PathBuf::from_iter([REPOSITORY, OBJECTS]);
        let removals = (0..self.items.len()).filter(|&at| self.items[at].action == Action::Remove);
        let stores = removals
            .filter_map(|at| self.ancestors(at).find(|&it| self.items[it].path.ends_with(&store)));
        let repositories = stores.filter_map(|at| self.items[at].parent);
        for at in std::collections::BTreeSet::from_iter(repositories) {
            self.items[at].is_conflict |= self.has_new_references(at)?;
        }
        Ok(())
    }

    /// Whether any file of a real repository has changed, its objects aside.
    fn has_new_references(&self, at: usize) -> Result<bool> {
        let (item, around) =
            (&self.items[at], Surroundings { is_same: true, ctime: 0, hidden_at: None });
        let mut waiting = Vec::from_iter(item.real.clone().map(|real| (real, item.key)));
        while let Some((real, key)) = waiting.pop() {
            let Some(stack) = real.lower.dir() else {
                if !self.bases.judge(key, Some(&real), around)?.is_same {
                    return Ok(true);
                }
                continue;
            };
            for name in names_in(&*stack.listing()?).filter(|it| key != item.key || it != OBJECTS) {
                let key = key.child(&name);
                waiting.extend(stack.lookup(&name.into())?.map(|real| (real, key)));
            }
        }
        Ok(false)
    }
}
