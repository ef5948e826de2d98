//! Integration tests: the real binary on real mounts. `harness` explains how to write one.

#[macro_use]
mod harness;

mod archives;
mod behaviour;
mod cap;
mod checkpoints;
mod commands;
mod durability;
mod engines;
mod explorer;
mod faults;
mod growth;
mod images;
mod layers;
mod manual;
mod mounts;
mod peers;
mod released;
mod restart;
mod run;
mod tools;
