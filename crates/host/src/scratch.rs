//! Directories that are removed again: temporary ones, and those made for something that then fails.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::fs::remove_tree;
use crate::{Context, OrLog, Result};

/// The file that is made in `dir` once that is locked, so with it an unlocked one is known to be abandoned.
/// Its name has the kind of filesystem, since an overlay shows a lower layer's files without their locks.
fn marker(dir: &Path) -> io::Result<PathBuf> {
    Ok(dir.join(format!(".locked.{:x}", rustix::fs::statfs(dir)?.f_type as u32)))
}

/// The marker goes last, so that a removal that is cut short is finished later.
fn remove(dir: &Path) -> io::Result<()> {
    let marker = marker(dir);
    let entries = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let mut others = entries.filter(|path| marker.as_ref().is_ok_and(|marker| marker != path));
    others.try_for_each(|path| remove_tree(&path))?;
    remove_tree(dir)
}

/// A private directory, removed on drop. After a kill, the next one of its kind removes it.
pub struct Scratch {
    path: PathBuf,
    lock: Option<File>,
}

impl Scratch {
    /// Makes `parent/PREFIX.XXXXXX`.
    pub fn new(parent: &Path, prefix: &str) -> Result<Self> {
        remove_abandoned(parent, prefix);
        let make = || {
            let template = parent.canonicalize()?.join(format!("{prefix}.XXXXXX"));
            let mut scratch = Self { path: nix::unistd::mkdtemp(&template)?, lock: None };
            let lock = scratch.lock.insert(File::open(&scratch.path)?);
            // The lock waits for a process that is just looking for abandoned directories.
            if lock.lock().or_debug(format_args!("lock {}", scratch.path.display())).is_some() {
                File::create_new(marker(&scratch.path)?)?;
            }
            io::Result::Ok(scratch)
        };
        make().with_context(|| format!("cannot make a temporary directory in {}", parent.display()))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        remove(&self.path).or_log(format_args!("remove {}", self.path.display()));
    }
}

/// Removes the temporary directories of this user's processes that were killed.
fn remove_abandoned(parent: &Path, prefix: &str) {
    let sweep = |dir: &Path| {
        if crate::privacy::is_private(dir) && marker(dir)?.try_exists()? {
            let lock = File::open(dir)?;
            lock.try_lock()?;
            remove(dir)?;
        }
        io::Result::Ok(())
    };
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let random = name.to_str().and_then(|name| name.strip_prefix(prefix)?.strip_prefix('.'));
        if random.is_some_and(|random| random.len() == 6) {
            sweep(&entry.path()).or_debug(format_args!("remove {}", entry.path().display()));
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

/// Directories that were missing, outermost first. They are removed on drop, unless they are kept.
#[derive(Default)]
pub struct NewDirs(Vec<PathBuf>);

impl NewDirs {
    /// Makes `dir` with `mode`, and what is missing on the way to it.
    pub fn make(&mut self, dir: &Path, mode: u32) -> Result<()> {
        let is_missing = |path: &&Path| *path != Path::new("") && path.symlink_metadata().is_err();
        let missing: Vec<_> = dir.ancestors().take_while(is_missing).collect();
        // A path that ends in `..` exists once its parent does.
        for path in missing.into_iter().rev().filter(|path| !path.is_dir()) {
            let made = DirBuilder::new().mode(if path == dir { mode } else { 0o777 }).create(path);
            made.with_context(|| format!("cannot make {}", path.display()))?;
            self.0.push(path.to_owned());
        }
        Ok(())
    }

    pub fn paths(&self) -> &[PathBuf] {
        &self.0
    }

    /// Makes their names durable.
    pub fn sync(&self) -> std::io::Result<()> {
        self.0.iter().try_for_each(|made| File::open(made.join(".."))?.sync_all())
    }

    pub fn keep(&mut self) {
        self.0.clear();
    }
}

impl Drop for NewDirs {
    fn drop(&mut self) {
        for dir in self.0.iter().rev() {
            fs::remove_dir(dir).or_log(format_args!("remove {}", dir.display()));
        }
    }
}
