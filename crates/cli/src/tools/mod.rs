//! The commands that work on an upper layer as a whole, and how they are told which one.

pub mod apply;
pub mod check;
mod colour;
mod compress;
pub mod diff;
pub mod export;
pub mod flatten;
mod partial;
mod paths;
mod repository;
mod save;
mod target;
mod target_args;
