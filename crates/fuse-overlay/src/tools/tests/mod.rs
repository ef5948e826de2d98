//! The tools on real directories, without a mount.

mod actors;
mod partial;
mod properties;
mod scenarios;
mod view;
mod world;
