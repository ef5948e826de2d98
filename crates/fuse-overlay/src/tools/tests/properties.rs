//! What holds for any layers.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use layer::format::names::Marker;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::view::{View, item, view};
use super::world::{Op, World, attempt, ops};
use crate::overlay::Overlay;
use crate::sys::{Errno, Handle, fault};
use crate::tools::{Applied, ChangeKind, Request, Selection, SharedLower, Usage};

const PLAIN_NAMES: &[&str] = &["a", "b", "c"];
pub(super) const ANY_NAMES: &[&str] = &["a", "a", "b", "b", "c", ".wh.a"];
const SETTINGS: &[&str] = &[
    "userxattr",
    "redirect_dir=on",
    "index=on",
    "metacopy=on",
    "metacopy=on,index=on",
    "disable=whiteout_devices",
    "disable=rename_flags:rename_whiteout",
    "xattr_permissions=2",
];

#[derive(Debug)]
pub(super) struct Recipe {
    /// Bottom first, each with the settings that it is written under.
    lowers: Vec<(&'static str, Vec<Op>)>,
    settings: &'static str,
    pub upper: Vec<Op>,
    /// For after each apply.
    pub later: Vec<Vec<Op>>,
}

pub(super) fn recipes(names: &'static [&'static str]) -> impl Strategy<Value = Recipe> {
    let settings = || prop::sample::select(SETTINGS);
    (prop::collection::vec(settings(), 1..4), settings()).prop_flat_map(move |(below, settings)| {
        // Not every layer can hold an ordinary `.wh.` name.
        let limits = |it: &&str| it.contains("whiteout_devices") || it.contains("permissions");
        let names = if below.iter().chain([&settings]).any(limits) { PLAIN_NAMES } else { names };
        let lowers: Vec<_> = below.into_iter().map(|it| (Just(it), ops(names))).collect();
        (lowers, ops(names), prop::collection::vec(ops(names), 2))
            .prop_map(move |(lowers, upper, later)| Recipe { lowers, settings, upper, later })
    })
}

impl Recipe {
    pub(super) fn lowers(&self) -> World {
        let mut world = World::new("");
        for (settings, ops) in &self.lowers {
            // Only a mount with `userxattr` follows the redirects of one.
            let either = [settings, &self.settings].contains(&&"userxattr");
            world.settings = if either { self.settings } else { settings };
            world.change(ops);
            world.commit();
        }
        world.settings = self.settings;
        world
    }

    pub(super) fn build(&self) -> World {
        let world = self.lowers();
        world.change(&self.upper);
        world
    }
}

pub(super) fn stored_entries(dir: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let below = |path: PathBuf| match path.symlink_metadata().unwrap().is_dir() {
        true => [stored_entries(&path), vec![path]].concat(),
        false => vec![path],
    };
    children.flat_map(below).collect()
}

/// The lower layers' regular files, kept open as if a cache had links to them.
struct Cache(Vec<Handle>);

impl Cache {
    fn of(world: &World) -> Self {
        let entries = world.lowers.iter().flat_map(|lower| stored_entries(lower));
        let files = entries.filter(|path| path.symlink_metadata().unwrap().is_file());
        Self(files.map(|path| Handle::locate(&path).unwrap()).collect())
    }

    fn state(&self) -> Vec<impl PartialEq + std::fmt::Debug + use<>> {
        let state = |file: &Handle| {
            let (stat, mut content) = (file.stat().unwrap(), [0; 64]);
            let readable = file.place().open(crate::sys::Access::Read).unwrap();
            readable.read_at(&mut content, 0).unwrap();
            (stat.perm, stat.mtime, content, file.place().xattr_names().unwrap())
        };
        self.0.iter().map(state).collect()
    }
}

fn brute_force_changes(before: &View, after: &View, index: bool) -> BTreeMap<PathBuf, ChangeKind> {
    let mut changes = BTreeMap::new();
    let linked = after.upper_files.values().filter(|names| names.len() > 1 && !index);
    let linked: BTreeSet<_> = linked.flatten().collect();
    let is_dir = |path: &Path| after.items.get(path).is_some_and(|item| item.kind.is_dir());
    for path in before.items.keys().chain(after.items.keys()) {
        let parent = path.parent().unwrap();
        let kind = match (before.items.get(path), after.items.get(path)) {
            (None, _) => ChangeKind::Added,
            (_, None) if parent == Path::new("/") || is_dir(parent) => ChangeKind::Deleted,
            (Some(old), Some(new)) if old != new || linked.contains(path) => ChangeKind::Changed,
            _ => continue,
        };
        changes.insert(path.clone(), kind);
        for above in parent.ancestors().filter(|above| above.parent().is_some()) {
            changes.entry(above.into()).or_insert(ChangeKind::Changed);
        }
    }
    changes
}

/// Runs `work` with every system call after `last_call` failing, and counts the calls.
pub(super) fn killed_at<T>(last_call: u64, work: impl FnOnce() -> T) -> (T, u64) {
    let calls = Rc::new(Cell::new(0));
    let counter = calls.clone();
    let hook = move |_| {
        counter.set(counter.get() + 1);
        if counter.get() > last_call { Err(Errno::IO) } else { Ok(()) }
    };
    (fault::with_hook(hook, work), calls.get())
}

pub(super) fn apply_to(overlay: &Overlay, selection: &Selection) -> host::Result<Applied> {
    let request = Request::new(selection, SharedLower::Refuse, Usage::Mounted);
    crate::tools::apply(overlay, request, Vec::new).0
}

pub(super) fn config(cases: u32) -> Config {
    let mut config = Config { failure_persistence: None, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        (config.cases, config.rng_seed) = (cases, RngSeed::Fixed(7));
    }
    config
}

proptest! {
    #![proptest_config(config(96))]

    #[test]
    fn diff_equals_a_brute_force_comparison(recipe in recipes(ANY_NAMES)) {
        let world = recipe.build();
        let (before, after) = (world.lowers_alone(), world.merged());
        let index = recipe.settings.contains("index=on");
        let mut expected = brute_force_changes(&before, &after, index);
        let changes = world.layers().changes().unwrap();
        prop_assert!(changes.is_sorted_by_key(|change| change.path.clone().into_os_string()));
        let mut found: BTreeMap<_, _> = changes.into_iter().map(|it| (it.path, it.kind)).collect();
        if index {
            // Whether an indexed file has gained a name is the export test's to judge.
            let shared: Vec<_> = after.upper_files.values().filter(|it| it.len() > 1).flatten().collect();
            for changes in [&mut expected, &mut found] {
                changes.retain(|path, _| {
                    before.items.get(path) != after.items.get(path)
                        || !shared.iter().any(|name| name.starts_with(path))
                });
            }
        }
        prop_assert_eq!(found, expected);
    }

    #[test]
    fn an_export_unpacked_over_the_lowers_is_the_merged_tree(recipe in recipes(PLAIN_NAMES)) {
        let world = recipe.build();
        let (mut layer, mut again) = (Vec::new(), Vec::new());
        world.layers().export(&mut layer, None).unwrap();
        world.with_overlay(|overlay| crate::tools::export(&overlay.tree, &mut again, None)).unwrap();
        prop_assert!(layer == again);
        let (mut unpacked, merged) = (world.lowers_alone(), world.merged());
        unpacked.unpack(&layer);
        prop_assert_eq!(&unpacked.items, &merged.items);
        prop_assert!(recipe.settings.contains("index=on") || unpacked.keeps_links_of(&merged));
    }

    #[test]
    fn flatten_keeps_the_tree_and_leaves_no_redirect(recipe in recipes(ANY_NAMES)) {
        let mut world = recipe.build();
        let before = world.merged();
        world.layers().flatten().unwrap();
        if recipe.settings.contains("index=on") {
            world.settings = "index=off";
        }
        let after = world.merged();
        prop_assert_eq!(&after.items, &before.items);
        prop_assert!(after.keeps_links_of(&before));
        for path in stored_entries(&world.path("upper")) {
            if path.symlink_metadata().unwrap().is_dir() {
                let names = Handle::locate(&path).unwrap().place().xattr_names().unwrap();
                prop_assert!(names.iter().filter_map(|it| Marker::of(it)).all(|(_, it)| it != Marker::Redirect));
            }
        }
        prop_assert_eq!(world.layers().check().unwrap(), []);
    }

    #[test]
    fn apply_keeps_the_tree_and_empties_the_upper(recipe in recipes(ANY_NAMES)) {
        let world = recipe.build();
        let (before, cache) = (world.merged(), Cache::of(&world));
        let (cached, root_time) = (cache.state(), world.path("upper").metadata().unwrap().mtime_nsec());
        world.layers().apply(SharedLower::Refuse).unwrap();
        prop_assert!(world.upper_is_empty());
        prop_assert_eq!(&world.merged().items, &before.items);
        let after = world.lowers_alone();
        prop_assert_eq!(&after.items, &before.items);
        prop_assert!(after.keeps_links_of(&before));
        prop_assert_eq!(cache.state(), cached);
        prop_assert_eq!(world.path("upper").metadata().unwrap().mtime_nsec(), root_time);
        prop_assert_eq!(world.layers().check().unwrap(), []);
    }

    #[test]
    fn live_nodes_follow_an_apply(
        recipe in recipes(ANY_NAMES),
    ) {
        let world = recipe.lowers();
        world.with_overlay(|overlay| {
            let mut held = view(overlay);
            for ops in [&recipe.upper].into_iter().chain(&recipe.later) {
                let cache = Cache::of(&world);
                let cached = cache.state();
                attempt(overlay, ops);
                let before = view(overlay);
                assert_eq!(before.items, world.merged().items);
                let open_files = || -> Vec<_> {
                    held.nodes.values().filter(|node| node.is_file()).map(|node| item(overlay, node)).collect()
                };
                let open_before = open_files();
                apply_to(overlay, &Selection::default()).unwrap();
                assert!(world.upper_is_empty());
                assert_eq!(open_files(), open_before);
                held = view(overlay);
                assert_eq!(held.items, before.items);
                assert_eq!(world.lowers_alone().items, before.items);
                assert_eq!(cache.state(), cached);
            }
        });
    }

    #[test]
    fn an_interrupted_apply_loses_nothing(
        recipe in recipes(ANY_NAMES),
        moments in prop::collection::vec(0.0..1.0, 1..4),
    ) {
        let apply = |world: &World, last_call| {
            let overlay = Overlay::open(&world.options(), None).unwrap();
            let (_, calls) = killed_at(last_call, || apply_to(&overlay, &Selection::default()));
            overlay.drain(None).unwrap();
            calls
        };
        let calls = apply(&recipe.build(), u64::MAX);
        let world = recipe.build();
        let before = world.merged();
        for moment in &moments {
            apply(&world, (calls as f64 * moment / moments.len() as f64) as u64);
            let mut read_only = world.options();
            read_only.read_only = true;
            if crate::Layers::refuse_if_unrecovered(&Overlay::open(&read_only, None).unwrap()).is_err() {
                world.layers().read().unwrap();
            }
            prop_assert_eq!(world.merged().without_directory_times(), before.without_directory_times());
        }
        world.layers().apply(SharedLower::Refuse).unwrap();
        let after = world.lowers_alone();
        prop_assert!(world.upper_is_empty());
        prop_assert_eq!(after.without_directory_times(), before.without_directory_times());
        prop_assert!(after.keeps_links_of(&before));
        prop_assert_eq!(world.layers().check().unwrap(), []);
    }
}
