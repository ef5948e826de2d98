//! Discarding, comparing, forking and applying around checkpoints, against whole trees read by brute force.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use proptest::prelude::*;
use proptest::sample::Index;

use super::partial::{Part, assert_the_rest_applies, picks};
use super::properties::{ANY_NAMES, config, killed_at, recipes, stored_entries};
use super::view::{View, view};
use super::world::{World, attempt};
use crate::overlay::Overlay;
use crate::tools::checkpoints::{Live, discard, restore, take};
use crate::tools::{Change, ChangeKind, Layers, Outdated, Selection, SharedLower};

fn go_back(overlay: &Overlay, name: &str) {
    restore(overlay, &mut Live::default(), Some(name), Outdated::Refuse).unwrap();
}

fn is_a_stated_limit(error: &host::Error) -> bool {
    error.to_string().contains("is no directory any more")
}

/// The entries that differ, without those below a deleted one, and without directories.
fn differences(before: &View, after: &View) -> BTreeMap<PathBuf, ChangeKind> {
    let is_dir = |path: &Path| after.items.get(path).is_some_and(|it| it.kind.is_dir());
    let paths: BTreeSet<_> = before.items.keys().chain(after.items.keys()).collect();
    let listed =
        paths.into_iter().filter(|it| it.parent().is_some_and(|dir| dir == "/" || is_dir(dir)));
    let kind = |path: &PathBuf| match (before.items.get(path), after.items.get(path)) {
        (None, _) => Some(ChangeKind::Added),
        (_, None) => Some(ChangeKind::Deleted),
        (old, new) => (old != new && !is_dir(path)).then_some(ChangeKind::Changed),
    };
    listed.filter_map(|path| Some((path.clone(), kind(path)?))).collect()
}

/// Without the changed directories, and the files that have only gained a name.
fn of_files(changes: Vec<Change>, [before, after]: [&View; 2]) -> BTreeMap<PathBuf, ChangeKind> {
    let is_other = |path: &PathBuf| {
        let is_linked = after.upper_files.values().any(|it| it.len() > 1 && it.contains(path));
        after.items[path].kind.is_dir() || is_linked && before.items[path] == after.items[path]
    };
    let is_kept = |it: &Change| it.kind != ChangeKind::Changed || !is_other(&it.path);
    changes.into_iter().filter(is_kept).map(|it| (it.path, it.kind)).collect()
}

fn fork(world: &World, name: &str, at: Option<&str>) -> (Layers, View) {
    let dir = world.path(name);
    fs::create_dir(&dir).unwrap();
    world.layers().checkpoints().fork(File::open(&dir).unwrap(), at).unwrap();
    let mut options = world.options().upper(dir.join("upper")).work(dir.join("work"));
    let layers = Layers::new(&options).unwrap();
    options.read_only = true;
    (layers, view(&Overlay::open(&options, None).unwrap()))
}

/// Appends to some files of the topmost lower, and deletes others.
fn edit_lower(world: &World, edits: &[(Index, bool)]) {
    let mut files = stored_entries(&world.lowers[0]);
    files.retain(|it| it.symlink_metadata().unwrap().is_file() && it.metadata().unwrap().len() > 0);
    files.sort();
    for (file, is_deleted) in edits.iter().filter(|_| !files.is_empty()) {
        // It may be gone, or in a read-only directory.
        match is_deleted {
            true => fs::remove_file(file.get(&files)).ok(),
            false => File::options()
                .append(true)
                .open(file.get(&files))
                .and_then(|mut it| it.write_all(b"!"))
                .ok(),
        };
    }
}

proptest! {
    #![proptest_config(config(96))]

    #[test]
    fn a_live_discard_drops_the_chosen_part_and_no_more(recipe in recipes(ANY_NAMES), picks in picks(), has_checkpoint: bool) {
        let world = recipe.lowers();
        let merged = world.with_overlay(|overlay| {
            attempt(overlay, &recipe.upper);
            let (lowers, merged) = (world.lowers_alone(), view(overlay));
            let name = has_checkpoint.then(|| take(overlay, None).unwrap());
            let part = Part::new(&picks, [&lowers, &merged]);
            match discard(overlay, &mut Live::default(), &part.selection()) {
                Ok(()) => part.assert_taken(&merged, &lowers, &view(overlay)),
                Err(error) => assert!(is_a_stated_limit(&error), "{error}"),
            }
            assert_eq!(view(overlay).items, world.merged().items);
            assert_eq!(overlay.preserver.is_on(), has_checkpoint);
            attempt(overlay, &recipe.later[0]);
            if let Some(name) = name {
                go_back(overlay, &name);
                assert_eq!(view(overlay).items, merged.items);
                assert!(view(overlay).keeps_links_of(&merged));
            }
            view(overlay)
        });
        assert_the_rest_applies(&world, &merged);
    }

    #[test]
    fn an_interrupted_discard_drops_all_of_its_part_or_none(recipe in recipes(ANY_NAMES), picks in picks(), moment in 0.0..1.0) {
        let world = recipe.build();
        let (lowers, merged) = (world.lowers_alone(), world.merged());
        let part = Part::new(&picks, [&lowers, &merged]);
        let run = |world: &World, last_call| {
            let overlay = Overlay::open(&world.options(), None).unwrap();
            let outcome = killed_at(last_call, || discard(&overlay, &mut Live::default(), &part.selection()));
            overlay.drain(None).unwrap();
            outcome.1
        };
        run(&world, (run(&recipe.build(), u64::MAX) as f64 * (1.0 - moment * moment)) as u64);
        let after = world.with_overlay(|overlay| view(overlay));
        if after.without_directory_times() != merged.without_directory_times() {
            part.assert_taken(&merged, &lowers, &after);
        }
        assert_the_rest_applies(&world, &after);
    }

    #[test]
    fn a_checkpoint_can_be_compared_and_forked(recipe in recipes(ANY_NAMES)) {
        let world = recipe.build();
        let (layers, before) = (world.layers(), world.merged());
        layers.checkpoints().take(Some("before")).unwrap();
        world.change(&recipe.later[0]);
        let after = world.merged();
        let ((earlier, forked_before), (later, forked_after)) = (fork(&world, "a", Some("before")), fork(&world, "b", None));
        prop_assert_eq!((&forked_before.items, &forked_after.items), (&before.items, &after.items));
        prop_assert!(forked_before.keeps_links_of(&before) && forked_after.keeps_links_of(&after));
        // The index shows a change under names that the upper lacks.
        if !world.settings.contains("index") {
            let since = layers.select(Selection::default()).since("before").changes().unwrap();
            prop_assert_eq!(of_files(since, [&before, &after]), differences(&before, &after));
            let between = later.select(Selection::default()).against(&earlier).changes().unwrap();
            prop_assert_eq!(of_files(between, [&before, &after]), differences(&before, &after));
        }
        for part in ["upper", "work"] {
            host::fs::remove_tree(&world.path(part)).unwrap();
        }
        earlier.apply(SharedLower::Refuse).unwrap();
        prop_assert_eq!(world.lowers_alone().without_directory_times(), before.without_directory_times());
    }

    /// The oracle is a twin that has never left the state.
    #[test]
    fn conflicts_are_the_same_after_a_restore_and_in_a_fork(
        recipe in recipes(ANY_NAMES),
        edits in prop::collection::vec(any::<(Index, bool)>(), 1..4),
    ) {
        let (world, twin) = (recipe.build(), recipe.build());
        let conflicts = |layers: &Layers| layers.select(Selection::default()).conflicts().ok();
        world.layers().checkpoints().take(Some("before")).unwrap();
        world.change(&recipe.later[0]);
        world.layers().select(Selection::default()).discard().unwrap();
        std::thread::sleep(std::time::Duration::from_millis(5));
        edit_lower(&world, &edits);
        edit_lower(&twin, &edits);
        std::thread::sleep(std::time::Duration::from_millis(5));
        // A file whose data a deleted one had cannot be changed.
        world.with_overlay(|overlay| recipe.upper.iter().for_each(|op| _ = op.run(overlay)));
        prop_assume!(world.layers().checkpoints().restore("before", Outdated::Refuse).is_ok());
        prop_assert_eq!(conflicts(&world.layers()), conflicts(&twin.layers()));
        fs::create_dir(world.path("a")).unwrap();
        world.layers().checkpoints().fork(File::open(world.path("a")).unwrap(), None).unwrap();
        let fork = Layers::new(&world.options().upper(world.path("a/upper")).work(world.path("a/work"))).unwrap();
        prop_assert_eq!(conflicts(&fork), conflicts(&twin.layers()));
    }

    #[test]
    fn an_apply_leaves_named_checkpoints_whole_and_no_step(recipe in recipes(ANY_NAMES)) {
        let world = recipe.build();
        let (layers, merged) = (world.layers(), world.merged());
        let (checkpoints, changes) = (layers.checkpoints(), layers.plan_apply(SharedLower::Refuse).unwrap());
        checkpoints.record_step(Some("step")).unwrap();
        checkpoints.take(Some("named")).unwrap();
        layers.apply(SharedLower::Refuse).unwrap();
        let applied = world.lowers_alone();
        prop_assert_eq!(layers.check().unwrap(), []);
        let left = checkpoints.list().unwrap();
        prop_assert!(changes.is_empty() || matches!(&left[..], [only] if only.is_outdated), "{:?}", left);
        prop_assert!(changes.is_empty() || checkpoints.restore("named", Outdated::Refuse).is_err());
        checkpoints.restore("named", Outdated::Restore).unwrap();
        // The restored files are not the applied ones.
        world.with_overlay(|overlay| recipe.later[0].iter().for_each(|op| _ = op.run(overlay)));
        prop_assert_eq!(world.lowers_alone().items, applied.items);
        prop_assert_eq!(merged.without_directory_times(), world.lowers_alone().without_directory_times());
    }
}
