//! Random layers and random steps, against the model.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::layers::any_layer;
use super::setup::Setup;
use super::steps::Step;
use super::world::{Plan, World};

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` override the quick, fixed run.
fn holds(quick_cases: u32, faults: Option<f64>, world: fn(&Plan) -> World) {
    let mut config =
        Config { failure_persistence: None, max_shrink_iters: 3000, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = quick_cases;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    let upper = prop_oneof![2 => Just(Vec::new()), 1 => any_layer(8)];
    let spec = (Setup::any(), vec(any_layer(12), 1..4), upper)
        .prop_map(|(setup, lowers, upper)| Plan { setup, lowers, upper });
    let outcome = TestRunner::new(config)
        .run(&(spec, vec(Step::any(faults), 0..60)), |(spec, steps)| {
            world(&spec).run(&steps).map_err(TestCaseError::fail)
        });
    if let Err(proptest::test_runner::TestError::Fail(why, (spec, steps))) = &outcome {
        let steps: Vec<_> = steps.iter().map(|step| format!("{step:?}")).collect();
        panic!("{why}\n{spec:?}\n{}", steps.join("\n"));
    }
    outcome.unwrap();
}

#[test]
fn the_merged_tree_equals_the_model() {
    holds(220, None, World::new);
}

#[test]
fn lower_layers_in_tars_give_the_same_tree_through_errors_and_restarts() {
    holds(80, Some(0.3), |plan| {
        let setup = Setup { lowers_in_tars: true, ..plan.setup.clone() };
        World::new(&Plan { setup, ..plan.clone() }).with_restarts()
    });
}

#[test]
fn errors_and_kills_leave_each_step_done_or_not_done() {
    holds(150, Some(0.4), World::new);
}

#[test]
fn a_restart_keeps_every_node_and_does_each_step_once() {
    holds(100, Some(0.8), |spec| World::new(spec).with_restarts());
}
