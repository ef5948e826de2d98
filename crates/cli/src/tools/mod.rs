//! The commands that work on an upper layer as a whole, and how they are told which one.

pub mod apply;
pub mod check;
pub mod checkpoint;
mod colour;
mod compress;
pub mod diff;
pub mod discard;
pub mod export;
pub mod flatten;
pub mod fork;
pub mod log;
mod part_args;
mod partial;
mod paths;
mod repository;
pub mod restore;
mod save;
mod target;
mod target_args;
pub mod undo;
