//! Saying what a patch and its table leave out, so that a review hides nothing that `apply` will do.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use fuse_overlay::Detail;
use terminal::output::{count, escape_path};

/// Of each kind, this many paths are named.
const NAMED: usize = 3;

pub struct Omissions {
    details: Vec<(PathBuf, Detail)>,
    /// The files that git would refuse, by their repository or else themselves, each with whether
    /// it is deleted.
    refused: BTreeMap<PathBuf, BTreeSet<(PathBuf, bool)>>,
}

fn repository(path: &Path) -> Option<&Path> {
    path.ancestors().filter(|dir| dir.ends_with(".git")).last()
}

fn describe(detail: Detail) -> &'static str {
    match detail {
        Detail::EmptyDirectory => "empty directories that come or go",
        Detail::SpecialFile => "special files",
        Detail::Mode => "modes",
        Detail::Owner => "owners",
        Detail::Xattrs => "xattrs or ACLs",
        Detail::HardLink => "hard links",
        Detail::Time => "new times",
        _ => "other changes",
    }
}

impl Omissions {
    pub fn new(details: Vec<(PathBuf, Detail)>) -> Self {
        Self { details, refused: BTreeMap::new() }
    }

    pub fn add_refused(&mut self, path: &Path, is_deleted: bool) {
        let group = repository(path).unwrap_or(path);
        self.refused.entry(group.into()).or_default().insert((path.into(), is_deleted));
    }

    pub fn warn(&self) {
        for (group, files) in &self.refused {
            let deleted = files.iter().filter(|(_, is_deleted)| *is_deleted).count();
            let (group, all) = (escape_path(group), count(files.len() as u64, "file", "files"));
            log::warn!(
                "not shown: changes to {group}, which no patch can hold and `apply` takes: {all}, {deleted} deleted"
            );
        }
        let mut by_kind: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let is_said =
            |path: &Path| repository(path).is_some_and(|it| self.refused.contains_key(it));
        for (path, detail) in self.details.iter().filter(|(path, _)| !is_said(path)) {
            by_kind.entry(*detail).or_default().push(path);
        }
        for (detail, paths) in by_kind {
            let mut named: Vec<_> =
                paths.iter().take(NAMED).map(|path| escape_path(path)).collect();
            named
                .extend((paths.len() > NAMED).then(|| format!("and {} more", paths.len() - NAMED)));
            log::warn!("not shown: {}: {}", describe(detail), named.join(", "));
        }
    }
}
