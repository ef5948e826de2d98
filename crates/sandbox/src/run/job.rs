//! What to run, and on what.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use image_layers::Pull;

use super::binds::Bind;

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
    pub binds: &'a [Bind],
    /// Each as `NAME=VALUE`, or `NAME` for the caller's value.
    pub environment: &'a [OsString],
    pub directory: Option<&'a Path>,
    pub is_process_one: bool,
    /// Whether a seccomp filter may stand in for sync, syncfs and the calls that name other ids.
    pub may_use_seccomp: bool,
    pub entrypoint: Option<&'a OsStr>,
    pub command: &'a [OsString],
    /// Lists of mount options that win over the keep directory's.
    pub overrides: Vec<OsString>,
}
