//! What holds for any part of any changes.

use std::collections::BTreeSet;
use std::path::PathBuf;

use host::Error;
use proptest::prelude::*;
use proptest::sample::Index;

use super::properties::{ANY_NAMES, apply_to, config, killed_at, recipes};
use super::view::{View, view};
use super::world::{World, attempt};
use crate::overlay::Overlay;
use crate::tools::{Request, Selection, SharedLower, Usage};

/// Paths to name and to exclude, out of those that either tree has.
pub struct Part {
    named: Vec<PathBuf>,
    excluded: Vec<PathBuf>,
}

pub fn picks() -> impl Strategy<Value = (Vec<Index>, Vec<Index>)> {
    (prop::collection::vec(any::<Index>(), 0..3), prop::collection::vec(any::<Index>(), 0..2))
}

impl Part {
    pub fn new((named, excluded): &(Vec<Index>, Vec<Index>), trees: [&View; 2]) -> Self {
        let paths: BTreeSet<_> = trees.iter().flat_map(|tree| tree.items.keys()).collect();
        let paths = Vec::from_iter(paths);
        let pick = |picks: &[Index]| {
            picks
                .iter()
                .filter(|_| !paths.is_empty())
                .map(|it| it.get(&paths).to_path_buf())
                .collect()
        };
        Self { named: pick(named), excluded: pick(excluded) }
    }

    pub fn selection(&self) -> Selection {
        let excluded = self.excluded.clone();
        let selection = self.named.iter().fold(Selection::default(), Selection::path);
        selection.excluding(move |path| excluded.iter().any(|it| it == path))
    }

    /// Each path is as it was merged if it is taken, and otherwise as it was in the lowers.
    pub fn assert_taken(&self, lowers: &View, merged: &View, after: &View) {
        let [lowers, merged, after] = [lowers, merged, after].map(View::without_directory_times);
        let paths: BTreeSet<_> = lowers.keys().chain(merged.keys()).chain(after.keys()).collect();
        let is_taken = |path: &PathBuf| {
            let within = |dirs: &[PathBuf]| dirs.iter().any(|dir| path.starts_with(dir));
            (self.named.is_empty() || within(&self.named)) && !within(&self.excluded)
        };
        for &path in &paths {
            let is_mixed =
                paths.iter().any(|it| it.starts_with(path) && is_taken(it) != is_taken(path));
            let (wanted, other) =
                if is_taken(path) { (&merged, &lowers) } else { (&lowers, &merged) };
            let is_dir = |tree: &std::collections::BTreeMap<_, super::view::Item>| {
                tree.get(path).is_some_and(|it| it.kind.is_dir())
            };
            // What is below it may need it to be a directory.
            let may_yield = is_mixed && is_dir(other) && !is_dir(wanted);
            assert!(
                after.get(path) == wanted.get(path)
                    || may_yield && after.get(path) == other.get(path),
                "{path:?} of {:?} without {:?}: {:?}, not {:?}",
                self.named,
                self.excluded,
                after.get(path),
                wanted.get(path)
            );
        }
    }
}

fn is_a_stated_limit(error: &Error) -> bool {
    ["removed as a whole", "hard link"].iter().any(|limit| error.to_string().contains(limit))
}

pub fn assert_the_rest_applies(world: &World, merged: &View) {
    assert_eq!(world.merged().without_directory_times(), merged.without_directory_times());
    assert_eq!(world.layers().check().unwrap(), []);
    world.layers().apply(SharedLower::Refuse).unwrap();
    assert_eq!(world.lowers_alone().without_directory_times(), merged.without_directory_times());
}

proptest! {
    #![proptest_config(config(96))]

    #[test]
    fn a_live_apply_takes_the_chosen_part_and_no_more(recipe in recipes(ANY_NAMES), picks in picks()) {
        let world = recipe.lowers();
        let merged = world.with_overlay(|overlay| {
            attempt(overlay, &recipe.upper);
            let (lowers, merged) = (world.lowers_alone(), view(overlay));
            let part = Part::new(&picks, [&lowers, &merged]);
            match apply_to(overlay, &part.selection()) {
                Ok(_) => part.assert_taken(&lowers, &merged, &world.lowers_alone()),
                Err(error) => assert!(is_a_stated_limit(&error), "{error}"),
            }
            assert_eq!(view(overlay).without_directory_times(), merged.without_directory_times());
            let applied = world.lowers_alone();
            attempt(overlay, &recipe.later[0]);
            assert_eq!(world.lowers_alone().items, applied.items);
            view(overlay)
        });
        assert_the_rest_applies(&world, &merged);
    }

    #[test]
    fn an_interrupted_apply_of_a_part_loses_nothing(
        recipe in recipes(ANY_NAMES),
        picks in picks(),
        moment in 0.0..1.0,
    ) {
        let world = recipe.build();
        let (lowers, merged) = (world.lowers_alone(), world.merged());
        let part = Part::new(&picks, [&lowers, &merged]);
        let selection = part.selection();
        let request = Request::new(&selection, SharedLower::Refuse, Usage::Unmounted);
        let apply = |world: &World, last_call| {
            let overlay = Overlay::open(&world.options(), None).unwrap();
            let outcome = killed_at(last_call, || crate::tools::apply(&overlay, request, Vec::new).0);
            overlay.drain(None).unwrap();
            outcome
        };
        let (outcome, calls) = apply(&recipe.build(), u64::MAX);
        if let Err(error) = outcome {
            prop_assert!(is_a_stated_limit(&error), "{}", error);
            return Ok(());
        }
        // The first half of the calls only plans.
        drop(apply(&world, (calls as f64 * (1.0 - moment * moment)) as u64));
        prop_assert_eq!(world.merged().without_directory_times(), merged.without_directory_times());
        if let Err(error) = apply(&world, u64::MAX).0 {
            prop_assert!(error.to_string().contains("neither the upper nor"), "{}", error);
        }
        part.assert_taken(&lowers, &merged, &world.lowers_alone());
        assert_the_rest_applies(&world, &merged);
    }
}
