//! An overlay filesystem for Linux that needs no privilege, unmounts at once and keeps your data.
//!
//! It shows read-only **lower** layers as one tree, and puts every change into an **upper** directory. It tracks its
//! own dirty files and writes them to the disk on a budget, so it never syncs a whole filesystem. This crate is the
//! filesystem of the `tricklefs` program, whose manual has the semantics and the durability contract.
//!
//! | To | Use |
//! |---|---|
//! | name the layers, and set any mount option | [`Options`] |
//! | serve an overlay from threads of this process | [`Mount`] |
//! | list, export, apply, check or flatten an upper that is not mounted | [`Layers`] |
//! | do so with a part of the changes | [`Selection`], for [`Mount::select`] or [`Layers::select`] |
//! | record a state, and go back to it | [`Checkpoints`] |
//!
//! A [`Mount`] needs `/dev/fuse`, and either root, also of a user namespace, or `fusermount3`. It starts no process and
//! reads no configuration file, so it ends with the program that made it.
//!
//! # Example
//!
//! This is `examples/overlay.rs`. `examples/executor.rs` is a build executor's loop.
//!
//! ```no_run
#![doc = include_str!("../examples/overlay.rs")]
//! ```

mod base;
mod cache;
mod checkpoints;
mod durability;
mod fds;
mod fuse;
mod ids;
mod ino;
#[cfg(feature = "internals")]
#[doc(hidden)]
pub mod internals;
mod listing;
mod lower;
mod mount;
mod node;
mod ops;
mod options;
mod overlay;
mod quota;
#[doc(hidden)]
pub mod restart;
mod saved;
mod sync;
mod sys;
#[cfg(test)]
mod tests;
mod tools;
mod tree;
mod upper;

pub use checkpoints::Cause;
pub use fuse::OpenRequest;
pub use host::{Error, ErrorKind};
pub use mount::{Checkpoints, Layout, Mount, Mountpoint, Selected, State, Status, Traffic};
#[doc(hidden)]
pub use ops::OWNER_XATTR;
pub use options::{Cap, OptionGroup, OptionSpec, Options};
pub use overlay::Facts;
pub use tools::{
    Applied, Change, ChangeKind, Checkpoint, Detail, Entry, FileVersion, Flattened, Layers,
    Outdated, Outside, Problem, ProblemKind, Restored, Review, Selection, SharedLower,
    export_lowers, has_checkpoints,
};
