//! Temporary directories that are removed whatever they hold.

use std::io;
use std::path::{Path, PathBuf};

use host::fs::remove_tree;
use host::{Context, Result};

use crate::output;

/// A private directory, removed on drop.
pub struct Scratch(PathBuf);

impl Scratch {
    /// Makes `parent/PREFIX.XXXXXX`.
    pub fn new(parent: &Path, prefix: &str) -> Result<Self> {
        let make = || {
            Ok::<_, io::Error>(nix::unistd::mkdtemp(
                &parent.canonicalize()?.join(format!("{prefix}.XXXXXX")),
            )?)
        };
        make()
            .map(Self)
            .with_context(|| format!("cannot make a temporary directory in {}", parent.display()))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Err(error) = remove_tree(&self.0) {
            output::warn(format!("cannot remove {}: {error}", self.0.display()));
        }
    }
}

/// Where temporary trees go. /var/tmp is on a disk, whereas /tmp is often memory.
pub fn default_parent() -> PathBuf {
    let writable = |dir: &str| rustix::fs::access(dir, rustix::fs::Access::WRITE_OK).is_ok();
    match std::env::var_os("TMPDIR").filter(|dir| !dir.is_empty()) {
        Some(dir) => dir.into(),
        None if writable("/var/tmp") => "/var/tmp".into(),
        None => "/tmp".into(),
    }
}
