//! The changes that `diff` lists, with the conflicts among them.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use fuse_overlay::{Change, Selected};
use host::Result;

#[derive(Default)]
pub struct Listing {
    pub changes: Vec<Change>,
    pub conflicts: Vec<PathBuf>,
}

impl Listing {
    pub fn of(selected: &Selected) -> Result<Self> {
        selected.review(|it| Self { changes: it.changes(), conflicts: it.conflicts() })
    }
}

pub struct Conflicts<'a>(BTreeSet<&'a Path>);

impl<'a> Conflicts<'a> {
    pub fn new(paths: &'a [PathBuf]) -> Self {
        Self(paths.iter().map(PathBuf::as_path).collect())
    }

    /// Whether `path` is a conflict, or lies in one.
    pub fn cover(&self, path: &Path) -> bool {
        !self.0.is_empty() && path.ancestors().any(|dir| self.0.contains(dir))
    }

    pub fn lie_below(&self, dir: &Path) -> bool {
        self.0.range::<&Path, _>(dir..).next().is_some_and(|path| path.starts_with(dir))
    }
}
