//! The oracle: what the run has changed, and the three-way merge of that with the real tree.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use super::edits::Edit;
use super::tree::{Entry, ITSELF, Key, ROOT, Tree, Value, itself};

#[derive(Clone, Copy, Debug)]
struct Change {
    base: Option<Value>,
    ours: Option<Entry>,
    /// The user has touched the entry too.
    is_contested: bool,
}

#[derive(Debug, Default)]
pub struct Model {
    changes: BTreeMap<Key, Change>,
    /// The names on the way to the run's edits.
    visited: BTreeSet<Key>,
    /// What the user has touched since the mount began. The run may see any version of it.
    unsettled: BTreeSet<Key>,
    /// An apply has changed directories since the mount began.
    pub has_applied: bool,
    /// The actors have got in each other's way such that more than one result would be right.
    pub is_tangled: bool,
}

fn merged<T: PartialEq>(base: T, ours: T, theirs: T) -> Option<T> {
    if ours == base { Some(theirs) } else { (theirs == base || theirs == ours).then_some(ours) }
}

impl Change {
    fn merged(&self, theirs: Option<Entry>) -> Option<Option<Entry>> {
        let values = [self.base, self.ours.map(|it| it.value), theirs.map(|it| it.value)];
        let value = match values {
            [Some(base), Some(ours), Some(theirs)]
                if [base.dir, ours.dir, theirs.dir] == [None; 3] =>
            {
                Some(Value {
                    dir: None,
                    content: merged(base.content, ours.content, theirs.content)?,
                    perm: merged(base.perm, ours.perm, theirs.perm)?,
                    acl: merged(base.acl, ours.acl, theirs.acl)?,
                })
            }
            // Both have removed the file, and the run has then made a directory.
            [_, Some(ours), None] if ours.dir.is_some() => Some(ours),
            [base, ours, theirs] => merged(base, ours, theirs)?,
        };
        let entry =
            if self.is_contested { Entry::default() } else { self.ours.unwrap_or_default() };
        Some(value.map(|value| Entry { value, ..entry }))
    }
}

impl Model {
    /// What the run sees.
    pub fn view(&self, real: &Tree) -> Tree {
        let mut view = real.clone();
        view.0.retain(|key, _| !self.has_removed(key.0));
        self.changes.iter().for_each(|(key, change)| view.set(key, change.ours));
        view
    }

    fn has_removed(&self, dir: u64) -> bool {
        self.changes.get(&itself(dir)).is_some_and(|it| it.base.is_some() && it.ours.is_none())
    }

    fn has_made_dirs(&self) -> bool {
        self.changes.iter().any(|(key, change)| key.1 == ITSELF && change.base.is_none())
    }

    /// A new directory in the place of a removed one is merged with it.
    fn may_have_remade_a_contested_dir(&self) -> bool {
        self.has_made_dirs()
            && self.changes.iter().any(|(key, it)| it.is_contested && self.has_removed(key.0))
    }

    pub fn has_moved_dirs(&self) -> bool {
        let is_real = |dir| self.changes.get(&itself(dir)).is_some_and(|it| it.base.is_some());
        self.changes
            .values()
            .any(|change| change.ours.and_then(|it| it.value.dir).is_some_and(is_real))
    }

    pub fn is_contested(&self) -> bool {
        self.changes.values().any(|change| change.is_contested)
    }

    pub fn effects(
        &self,
        real: &Tree,
        edit: &Edit,
        number: u32,
    ) -> Option<Vec<(Key, Option<Entry>)>> {
        self.view(real).effects(edit, number, |key| self.changes.contains_key(key))
    }

    /// Whether the run's edit would meet nothing of which it may see an old version.
    pub fn is_predictable(
        &self,
        real: &Tree,
        edit: &Edit,
        effects: &[(Key, Option<Entry>)],
    ) -> bool {
        let view = self.view(real);
        let passed = edit.paths().into_iter().flat_map(|path| view.walk(path));
        let mut keys = passed.chain(effects.iter().map(|(key, _)| key.clone()));
        keys.all(|key| {
            !self.unsettled.contains(&key) || key.1 != ITSELF && self.changes.contains_key(&key)
        })
    }

    pub fn run_did(&mut self, real: &Tree, edit: &Edit, effects: Vec<(Key, Option<Entry>)>) {
        let view = self.view(real);
        self.visited.extend(edit.paths().into_iter().flat_map(|path| view.walk(path)));
        // By its times, a directory that has changed along with its parent may have been moved there.
        let is_stirred = |dir: u64| self.unsettled.contains(&itself(dir));
        let is_contested = edit.paths().into_iter().flat_map(|path| view.walk(path)).any(|key| {
            (is_stirred(key.0) || self.has_applied)
                && view.value(&key).and_then(|it| it.dir).is_some_and(is_stirred)
        });
        for (key, ours) in effects {
            let change = Change { base: real.value(&key), ours, is_contested };
            let change = self.changes.entry(key.clone()).or_insert(change);
            change.ours = ours;
            // Whether the upper goes on hiding a name depends on what the lower has by then.
            self.is_tangled |=
                ours.is_none() && change.base.is_some() != real.value(&key).is_some();
        }
        self.changes.retain(|_, change| change.base.is_some() || change.ours.is_some());
        self.is_tangled |= self.may_have_remade_a_contested_dir();
    }

    pub fn user_did(&mut self, before: &Tree, after: &Tree) {
        for key in BTreeSet::from_iter(before.0.keys().chain(after.0.keys())) {
            let entries = [before, after].map(|tree| tree.0.get(key));
            // A cache that takes a link to a file has not touched it. An ACL may have come with the link.
            if let [Some(old), Some(new)] = entries
                && (old == new
                    || old.value == new.value
                        && new.value.acl.is_none()
                        && new.links > old.links
                        && key.1 != ITSELF)
            {
                continue;
            }
            let is_dir = entries.iter().flatten().any(|entry| entry.value.dir.is_some());
            let is_in_the_way = self.visited.contains(key) || self.changes.contains_key(key);
            self.is_tangled |= is_dir && is_in_the_way;
            for key in [key.clone(), itself(key.0)] {
                self.changes.entry(key.clone()).and_modify(|change| change.is_contested = true);
                self.unsettled.insert(key);
            }
        }
        self.is_tangled |= self.may_have_remade_a_contested_dir();
    }

    /// The keys that an apply of `part` takes. `None` where names and identities would disagree.
    pub fn taken(&self, real: &Tree, part: Option<&Path>) -> Option<BTreeSet<Key>> {
        let Some(part) = part else { return Some(self.changes.keys().cloned().collect()) };
        if self.has_moved_dirs()
            || self.has_made_dirs() && real.0.keys().any(|key| self.has_removed(key.0))
        {
            return None;
        }
        let view = self.view(real);
        let named = [real, &view].into_iter().flat_map(|tree| tree.below(ROOT));
        let mut keys: BTreeSet<_> =
            named.filter(|it| it.0.starts_with(part)).map(|it| it.1).collect();
        // Neither tree has what the run and the user have both removed.
        let dirs: BTreeSet<_> =
            keys.iter().filter(|key| key.1 == ITSELF).map(|key| key.0).collect();
        keys.extend(self.changes.keys().filter(|key| dirs.contains(&key.0)).cloned());
        if view.by_path().contains_key(part) {
            for key in view.walk(part) {
                let made = view
                    .value(&key)
                    .and_then(|it| it.dir)
                    .filter(|&it| real.value(&itself(it)).is_none());
                keys.extend(made.into_iter().flat_map(|dir| [key.clone(), itself(dir)]));
            }
        }
        keys.retain(|key| self.changes.contains_key(key));
        Some(keys)
    }

    /// `None` if both have changed the same thing, each in their own way.
    pub fn merge(&self, real: &Tree, taken: &BTreeSet<Key>) -> Option<Tree> {
        let mut merged = real.clone();
        for key in taken {
            merged.set(key, self.changes[key].merged(real.0.get(key).copied())?);
        }
        let is_orphan = |key: &Key| {
            real.value(&itself(key.0)).is_some() && merged.value(&itself(key.0)).is_none()
        };
        (!merged.0.keys().any(is_orphan)).then_some(merged)
    }

    /// The real tree is `after` now, which has other identities than `expected` for new directories.
    pub fn applied(&mut self, taken: &BTreeSet<Key>, expected: &Tree, after: &Tree) {
        let dirs = expected.below(ROOT).into_iter().zip(after.below(ROOT));
        let ids: BTreeMap<_, _> = dirs.map(|((_, old), (_, new))| (old.0, new.0)).collect();
        let renamed = |(dir, name): Key| (ids.get(&dir).copied().unwrap_or(dir), name);
        let left =
            std::mem::take(&mut self.changes).into_iter().filter(|(key, _)| !taken.contains(key));
        self.changes = left.map(|(key, change)| (renamed(key), change)).collect();
        self.visited = std::mem::take(&mut self.visited).into_iter().map(renamed).collect();
        self.unsettled = std::mem::take(&mut self.unsettled).into_iter().map(renamed).collect();
    }

    /// A directory that the upper has a copy of stays in doubt.
    pub fn remounted(&mut self) {
        self.has_applied = false;
        self.unsettled.retain(|key| key.1 == ITSELF && !self.visited.is_empty());
    }

    pub fn upper_is_empty(&mut self) {
        *self = Self { unsettled: std::mem::take(&mut self.unsettled), ..Self::default() };
    }
}
