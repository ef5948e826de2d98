//! The tools on real directories, without a mount.

mod actors;
mod checkpoints;
mod partial;
mod properties;
mod scenarios;
mod view;
mod world;
