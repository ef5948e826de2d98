//! Dropping changes, so that the lower layers show again. It is a restore, of a state that is worked out here.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use host::Result;
use layer::format::names::{self, Marker};

use super::present::Present;
use super::restore::{Live, travel};
use crate::base::{PathKey, RECORD_BYTES, Record};
use crate::checkpoints::{Area, Changes, Entry, Key, State, Store, baseline_changes};
use crate::lower::LowerEntry;
use crate::overlay::Overlay;
use crate::sys::{self};
use crate::tools::changes::changes_since;
use crate::tools::flatten::make_self_contained;
use crate::tools::merge::{Merge, UpperEntry};
use crate::tools::selection::{Choice, Choices, Selection, Take};
use crate::tools::{Comparison, Context, has_index_entries};
use crate::upper::{Original, TempFile};

pub fn discard(overlay: &Overlay, live: &mut Live, selection: &Selection) -> Result<()> {
    let (paused, root) = (overlay.tree.pause(), Path::new("/"));
    let is_partial = selection.is_narrow() || selection.has_exclusions();
    let mut bases = Vec::new();
    if is_partial {
        selection.check(&overlay.tree)?;
        let mut merge = Merge::new(overlay, selection, None)?;
        let mut has_index = has_index_entries(&overlay.tree).doing("read the index of", root)?;
        let mut untangled = HashSet::new();
        // Once one directory stands alone, the old path of another may turn out to show again.
        loop {
            let tangled = &tangled(&merge, selection)? - &untangled;
            if !std::mem::take(&mut has_index) && tangled.is_empty() {
                break;
            }
            let (_changing, _uncapped) =
                (overlay.durability.begin_change(), overlay.quota.suspend());
            overlay.preserver.before_any_change().map_err(super::cannot_write)?;
            let flattened = make_self_contained(overlay, overlay.tree.writable()?, &tangled);
            live.stale
                .extend(overlay.finish_reload(paused.reload_upper(&Default::default(), true)));
            merge = flattened.and_then(|()| Merge::new(overlay, selection, None))?;
            untangled.extend(tangled);
        }
        bases.extend(merge.items.into_iter().map(|item| (item.path, item.key)));
    }
    overlay.preserver.open(&overlay.quota, |store| {
        let present = Present::find(overlay, store)?;
        let changes = match is_partial {
            true => some(overlay, store, &present, selection, &bases)?,
            false => all(&present.state(store)),
        };
        let Some(changes) = changes else { return Ok(()) };
        present.record(store)?;
        let (mut changes, baseline) = changes;
        changes.extend(baseline_changes(&store.history.head, 0, &baseline));
        travel(overlay, (&paused, live), store, changes, None)
    })
}

/// The renamed directories that cannot stay as they are: one of which a part goes, and one whose old
/// path shows again.
fn tangled(merge: &Merge, selection: &Selection) -> Result<HashSet<PathBuf>> {
    let taken = merge.items.iter().filter(|item| item.take != Take::Nothing);
    // What only a lower directory holds has no item, but may be named or excluded all the same.
    let taken: HashSet<_> = taken.map(|item| &*item.path).chain(selection.on_the_way()).collect();
    let is_renamed = |it: &UpperEntry| it.marks.redirect.is_some() && it.stat.is_dir();
    let mut tangled = HashSet::new();
    for (at, item) in merge.items.iter().enumerate() {
        let old_path = merge.sources.get(&at).map(|&source| &*merge.items[source].path);
        let is_tangled = match (item.take, item.real.as_ref().and_then(|it| it.lower.dir())) {
            _ if !item.upper.as_ref().is_some_and(is_renamed) => false,
            (Take::Whole, None) => false,
            (Take::Whole, Some(lower)) => {
                !Merge::excludes_nothing(selection, lower, [&item.path; 2])
                    .doing("list", &item.path)?
            }
            (Take::Nothing, _) => old_path.is_none_or(|it| taken.contains(it)),
            _ => true,
        };
        tangled.extend(is_tangled.then(|| item.path.clone()));
    }
    Ok(tangled)
}

/// The changes to the upper, and the new baseline. `None` if there is nothing to discard.
type Discard = Option<(Changes, Vec<u8>)>;

fn all(now: &State) -> Discard {
    let entries = now.area(Area::Upper).skip(1).chain(now.area(Area::Index));
    let (changes, mut baseline) =
        (Changes::from_iter(entries.map(|(key, _)| (key.clone(), None))), now.baseline());
    baseline.truncate(RECORD_BYTES);
    (!changes.is_empty()).then_some((changes, baseline))
}

/// `bases` has the key in the baseline for each path.
fn some(
    overlay: &Overlay,
    store: &Store,
    present: &Present,
    selection: &Selection,
    bases: &[(PathBuf, PathKey)],
) -> Result<Discard> {
    let Comparison { tree, earlier } = &present.comparison(store, None)?;
    let choices = Choices::among(changes_since(tree, earlier)?, tree, selection)?;
    let mut edit = Edit { overlay, now: present.state(store), changes: Changes::new() };
    // For each directory: whether it used to hide the lower one, and no longer does.
    let mut is_reopened = vec![false; choices.0.len()];
    for (at, choice) in choices.0.iter().enumerate() {
        let parent = choice.parent.map(|at| (choices.0[at].take, is_reopened[at]));
        if parent.is_none_or(|(take, _)| take != Take::Whole) {
            is_reopened[at] = edit.choose(choice, parent.is_some_and(|it| it.1))?;
        }
    }
    for choice in choices.0.iter().rev().filter(|it| matches!(it.take, Take::Part | Take::Below)) {
        let changed = &choice.changed;
        let is_as_below =
            changed.is_dir() && choice.take == Take::Part || !changed.is_direct(tree)?;
        if is_as_below && changed.before.as_ref().is_some_and(|it| it.stat.is_dir()) {
            edit.remove_if_empty(&Key::of(&changed.change.path));
        }
    }

    let is_whole = |choice: &&Choice| choice.take == Take::Whole;
    let gone: HashSet<_> =
        choices.0.iter().filter(is_whole).map(|it| &*it.changed.change.path).collect();
    let (dropped, kept): (Vec<_>, Vec<_>) =
        bases.iter().partition(|(path, _)| path.ancestors().any(|it| gone.contains(it)));
    let kept: HashSet<_> = kept.iter().map(|it| it.1).collect();
    let dropped: HashSet<_> =
        dropped.iter().map(|it| it.1).filter(|key| !kept.contains(key)).collect();
    let old = edit.now.baseline();
    let (header, records) = old.split_at(old.len().min(RECORD_BYTES));
    let records = Record::parse_all(records).into_iter().filter(|it| !dropped.contains(&it.key));
    let baseline = header.iter().copied().chain(records.flat_map(|it| it.encode())).collect();
    Ok((!edit.changes.is_empty()).then_some((edit.changes, baseline)))
}

struct Edit<'a> {
    overlay: &'a Overlay,
    now: State,
    changes: Changes,
}

fn whiteout_file(key: &Key) -> Option<Key> {
    key.sibling(&names::whiteout_file(key.name()?)?)
}

impl Edit<'_> {
    /// Returns whether the entry is a directory that used to hide the lower one, and no longer does.
    fn choose(&mut self, choice: &Choice, is_in_reopened: bool) -> Result<bool> {
        let Choice { changed, take, .. } = choice;
        let (path, key) = (&changed.change.path, Key::of(&changed.change.path));
        let lower_dir = changed.before.as_ref().filter(|it| it.stat.is_dir());
        match (take, lower_dir) {
            (Take::Whole, _) => {
                self.remove_marker(whiteout_file(&key));
                self.changes
                    .extend(self.now.range(key.subtree()).map(|(key, _)| (key.clone(), None)));
            }
            (Take::Nothing, _) if !is_in_reopened => {}
            (Take::Nothing, _) if changed.node.is_none() && changed.unreadable.is_none() => {
                self.hide(&key).doing("hide", path)?
            }
            (Take::Nothing, Some(_)) if changed.is_dir() => return Ok(!self.hides_lower(&key)),
            (Take::Below, Some(_)) if !changed.is_dir() && changed.node.is_some() => {
                host::bail!(InvalidInput, "{path:?} is no directory any more"; "discard that too");
            }
            (Take::Part | Take::Below, Some(lower)) => {
                let was_hidden = is_in_reopened || !changed.is_dir() || self.hides_lower(&key);
                let own = self.now.get(&key).filter(|it| it.is_dir() && *take == Take::Below);
                let mut dir = own
                    .cloned()
                    .map_or_else(|| self.copy_of(lower, path), Ok)
                    .doing("read", path)?;
                let is_opaque =
                    |name: &OsStr| Marker::of(name).is_some_and(|it| it.1 == Marker::Opaque);
                dir.xattrs =
                    dir.xattrs.iter().filter(|it| !is_opaque(it.0.as_os_str())).cloned().collect();
                self.remove_marker(whiteout_file(&key));
                self.remove_marker(Some(key.child(OsStr::new(names::OPAQUE_FILE))));
                self.changes.insert(key, Some(dir));
                return Ok(was_hidden);
            }
            _ => {}
        }
        Ok(false)
    }

    fn is_marker(&self, key: &Key) -> bool {
        self.now.get(key).is_some_and(|entry| {
            !entry.is_ordinary() && entry.content != crate::checkpoints::WHITEOUT
        })
    }

    fn remove_marker(&mut self, key: Option<Key>) {
        if let Some(key) = key.filter(|key| self.is_marker(key)) {
            self.changes.extend(self.now.range(key.subtree()).map(|(key, _)| (key.clone(), None)));
        }
    }

    fn hides_lower(&self, dir: &Key) -> bool {
        let mut files =
            whiteout_file(dir).into_iter().chain([dir.child(OsStr::new(names::OPAQUE_FILE))]);
        self.now.get(dir).is_some_and(|entry| entry.merge_markers().next().is_some())
            || files.any(|file| self.is_marker(&file))
    }

    fn hide(&mut self, key: &Key) -> sys::Result<()> {
        let (key, entry) = match self.overlay.tree.writable()?.abilities.whiteout_devices {
            true => (key.clone(), Entry::whiteout()),
            false => (whiteout_file(key).ok_or(sys::Errno::NAMETOOLONG)?, Entry::marker_file()),
        };
        if self.now.get(&key).is_none() {
            self.changes.insert(key, Some(entry));
        }
        Ok(())
    }

    /// What a copy-up would make of a lower directory.
    fn copy_of(&self, LowerEntry { lower, stat }: &LowerEntry, path: &Path) -> sys::Result<Entry> {
        let (tree, upper) = (&self.overlay.tree, self.overlay.tree.writable()?);
        let is_like_marker = path.file_name().is_some_and(names::looks_like_whiteout);
        let mark = |temp: &TempFile, _| {
            if is_like_marker { upper.mark_ordinary(&temp.handle) } else { Ok(()) }
        };
        let copy = lower.with_place(|layer, place| {
            upper.copy(&tree.caches.fds, &Original { layer, place, stat: *stat, data: None }, mark)
        })?;
        Entry::read(&upper.layer, copy.temp.handle.place(), &copy.temp.handle.stat()?)
    }

    fn remove_if_empty(&mut self, dir: &Key) {
        let goes = |key: &Key| self.changes.get(key).is_some_and(Option::is_none);
        let gains = self.changes.range(dir.below()).any(|(_, entry)| entry.is_some());
        if !gains && self.now.children(dir).iter().all(|(key, _)| goes(key)) {
            self.changes.insert(dir.clone(), None);
        }
    }
}
