//! A FUSE overlay filesystem with controlled writeback.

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
