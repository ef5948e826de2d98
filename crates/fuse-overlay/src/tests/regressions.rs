//! Cases that the random tests have found.

use super::faults::{sample, sweep};
use super::setup::Setup;
use super::steps::{Op, Step};
use super::world::World;
use crate::sys::FileType;

fn passes(setup: Setup, steps: &[Step]) {
    World::new(&sample(setup)).run(steps).unwrap();
}
