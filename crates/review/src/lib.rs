//! Showing how files differ. A daemon does this for a live mount, and a command for other layers.
#![allow(missing_docs, reason = "the crate is internal, and promises no stable interface")]

mod binary;
mod choice;
mod contents;
mod gitignore;
mod index;
mod lines;
mod listing;
mod omissions;
mod patch;
mod stat;

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use fuse_overlay::{FileVersion, Selected};
use host::Result;
use serde::{Deserialize, Serialize};
use terminal::output::escape_path;

pub use self::choice::{Choice, escape_glob};
pub use self::listing::{Conflicts, Listing};
use self::omissions::Omissions;
use self::stat::NewDirs;

/// What to show of the changed files.
#[derive(Debug, Serialize, Deserialize)]
pub struct Review {
    pub stat: bool,
    pub patch: bool,
    /// The directory of the tree at which the names start.
    pub base: OsString,
    /// Whether a patch names objects by SHA-256, and not by SHA-1.
    #[serde(default)]
    pub sha256: bool,
    /// The PATHs. The table folds no directory that is one of them, or has one.
    pub named: Vec<OsString>,
}

impl Review {
    /// What it leaves out is logged as warnings.
    pub fn write(&self, changes: &Selected, out: &mut dyn Write) -> Result<()> {
        changes.review(|changes| self.write_review(changes, out))?
    }

    fn write_review(&self, changes: &fuse_overlay::Review, out: &mut dyn Write) -> Result<()> {
        let (mut out, mut table) = (BufWriter::new(out), stat::Table::default());
        let (paths, mut omissions) = (changes.conflicts(), Omissions::new(changes.details()?));
        let conflicts = Conflicts::new(&paths);
        if self.stat {
            let listed = changes.changes();
            let new_dirs = NewDirs::new(&listed, &self.named);
            self.each_file(changes, &mut omissions, |path, name, old, new| {
                table.add(name, new_dirs.around(path).map(|dir| self.name_of(dir)), old, new)
            })?;
            table.write(&mut out)?;
        }
        if self.patch {
            if !table.is_empty() {
                writeln!(out)?;
            }
            self.each_file(changes, &mut omissions, |path, name, old, new| {
                match conflicts.cover(path) {
                    // A conflict's patch would undo the user's own change.
                    true => Ok(()),
                    false if patch::is_too_sparse(old, new)? => {
                        log::warn!("not shown: the change to {}, a sparse file", escape_path(path));
                        Ok(())
                    }
                    false => patch::write(&mut out, name, [old, new], self.sha256),
                }
            })?;
        }
        out.flush()?;
        let fate = if self.patch { ", and is left out of the patch" } else { "" };
        for path in &paths {
            log::warn!("conflict: {} has changed in the lower layer too{fate}", escape_path(path));
        }
        omissions.warn();
        Ok(())
    }

    fn name_of<'a>(&self, path: &'a Path) -> &'a Path {
        let below_base = path.strip_prefix(&self.base).ok().filter(|name| *name != Path::new(""));
        below_base.or(path.strip_prefix("/").ok()).unwrap_or(path)
    }

    fn each_file(
        &self,
        changes: &fuse_overlay::Review,
        omissions: &mut Omissions,
        mut visit: impl FnMut(
            &Path,
            &[u8],
            Option<&FileVersion>,
            Option<&FileVersion>,
        ) -> io::Result<()>,
    ) -> Result<()> {
        changes.compare(|path, old, new| {
            let name = self.name_of(path);
            if git_refuses(name, old.into_iter().chain(new)) {
                omissions.add_refused(path, new.is_none());
                return Ok(());
            }
            visit(path, name.as_os_str().as_encoded_bytes(), old, new)
        })
    }
}

/// `git apply` refuses a whole patch that has a name which could mean `.git` on any system, or a
/// symlink for `.gitmodules`.
fn git_refuses<'a>(name: &Path, mut versions: impl Iterator<Item = &'a FileVersion>) -> bool {
    let name = name.to_string_lossy().to_ascii_lowercase();
    let has = |wanted: [&str; 2]| {
        let parts = name.split(['/', '\\']).filter_map(|part| part.split(':').next());
        parts.map(|part| part.trim_end_matches(['.', ' '])).any(|part| wanted.contains(&part))
    };
    let is_symlink = |file: &FileVersion| file.mode & libc::S_IFMT == libc::S_IFLNK;
    has([".git", "git~1"]) || has([".gitmodules", "gitmod~1"]) && versions.any(is_symlink)
}
