//! What to run, and on what.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use image_layers::Pull;

/// What is empty or `None` here comes from the keep directory, or else is the default.
pub struct Job<'a> {
    pub image: Option<(&'a OsStr, Pull)>,
    /// Topmost first.
    pub lowers: &'a [PathBuf],
    pub keep: Option<&'a Path>,
    /// The only directories that can be changed.
    pub writable: &'a [PathBuf],
    /// Whether the command runs as the caller.
    pub user: Option<bool>,
    pub no_net: Option<bool>,
    /// Whether sync and syncfs may be made barriers through a seccomp listener.
    pub may_use_seccomp: bool,
    pub entrypoint: Option<&'a OsStr>,
    pub command: &'a [OsString],
    /// Lists of mount options that win over the keep directory's.
    pub overrides: Vec<OsString>,
}
