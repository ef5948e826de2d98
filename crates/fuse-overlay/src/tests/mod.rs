//! The core on real directories, with no mount. docs/dev/testing.md says how to run more.

mod calls;
mod check;
mod execute;
mod faults;
mod home;
mod knowledge;
mod layers;
mod list_ahead;
mod model;
mod overtaken;
mod power_cut;
mod properties;
#[cfg(feature = "shuttle")]
pub mod races;
mod regressions;
mod setup;
mod steps;
mod world;
