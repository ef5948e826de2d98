//! Integration tests: the real binary on real mounts. `harness` explains how to write one.

#[macro_use]
mod harness;

mod behaviour;
mod commands;
mod differential;
mod engines;
mod faults;
mod harness_checks;
mod layers;
mod owners;
mod requests;
mod semantics;
mod suites;
