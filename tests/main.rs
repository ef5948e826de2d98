//! Integration tests: the real binary on real mounts. `harness` explains how to write one.

#[macro_use]
mod harness;

mod harness_checks;
