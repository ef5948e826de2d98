//! What `check` finds.

use std::path::PathBuf;

use serde::Serialize;

/// One thing that is wrong with a layer or a workdir.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Problem {
    /// What sort of thing.
    pub kind: ProblemKind,
    /// Where it is on the disk.
    pub path: PathBuf,
    /// What is wrong, in words.
    pub detail: String,
    /// Whether it has been mended.
    pub repaired: bool,
}

/// The sorts of [`Problem`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ProblemKind {
    /// Files that a daemon or an apply left when it was killed.
    Staging,
    /// A replacement or a copy-up whose data may not have reached the disk.
    Unfinished,
    /// A redirect, or a metadata-only file, that leads to nothing in the lower layers.
    Dangling,
    /// A marker that cannot be understood.
    Malformed,
    /// An entry that cannot be examined.
    Unreadable,
    /// A checkpoint that cannot be restored.
    Checkpoint,
}
