//! The core on real directories, with no mount. docs/testing.md says how to run more.

mod check;
mod execute;
mod layers;
mod model;
mod properties;
mod setup;
mod steps;
mod world;
