//! The directories of one run: where they come from, and what is left of them afterwards.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fuse_overlay::Options;

use super::root::MOUNT_POINTS;
use crate::namespace::Ids;
use crate::scratch::{self, Scratch, remove_tree};
use crate::{keep, output};

const PREFIX: &str = "tricklefs-run";
/// Made once the temporary directory is locked, so with it an unlocked one is known to be abandoned.
const MOUNTPOINT: &str = "root";

pub struct Layers {
    lowers: Vec<PathBuf>,
    kept: Option<PathBuf>,
    ids: Ids,
    /// Directories that a failed start must not leave behind, outermost first.
    made: Vec<PathBuf>,
    scratch: Scratch,
    locks: Vec<File>,
}

impl Layers {
    pub fn prepare(given: &[PathBuf], kept: Option<&Path>, ids: Ids) -> Result<Self> {
        let lowers = resolve(given)?;
        let parent = scratch::default_parent();
        remove_abandoned(&parent);
        let scratch = Scratch::new(&parent, PREFIX)?;
        // Not `keep::lock`, which gives up when another run is just looking for abandoned directories.
        let lock = File::open(scratch.path())?;
        let locks = lock.lock().map(|()| lock).into_iter().collect();
        let kept = kept.map(|dir| dir.components().collect());
        let mut layers = Self { lowers, kept, ids, made: Vec::new(), scratch, locks };
        fs::create_dir(layers.mountpoint())?;
        if let Some(dir) = layers.kept.clone() {
            layers.resume(&dir)?;
        }
        if layers.lowers.is_empty() {
            layers.lowers.push("/".into());
        }
        if layers.make(&layers.upper())? {
            imitate(&layers.lowers[0], &layers.upper())?;
        }
        layers.make(&keep::work(layers.home()))?;
        Ok(layers)
    }

    fn resume(&mut self, dir: &Path) -> Result<()> {
        self.make(dir)?;
        self.locks.push(keep::lock(dir).inspect_err(|_| self.made.clear())?);
        let Some(recorded) = keep::read(dir)? else { return keep::check_unused(dir) };
        keep::refuse_anothers(dir)?;
        if self.lowers.is_empty() {
            self.lowers = resolve(recorded.lower_dirs())
                .with_context(|| format!("cannot resume {} without --lower", dir.display()))?;
        } else if self.lowers != recorded.lower_dirs() {
            let (dir, lowers) = (dir.display(), recorded.lower_dirs());
            output::warn(format!("the changes in {dir} were made on other lowers: {lowers:?}"));
        }
        Ok(())
    }

    /// Makes a directory and its parents, and says whether it is new.
    fn make(&mut self, dir: &Path) -> Result<bool> {
        let missing =
            dir.ancestors().take_while(|path| !path.as_os_str().is_empty() && !path.exists());
        let missing: Vec<_> = missing.map(Path::to_owned).collect();
        let is_new = !missing.is_empty();
        for path in missing.into_iter().rev() {
            fs::create_dir(&path).with_context(|| format!("cannot make {}", dir.display()))?;
            self.made.push(path);
        }
        ensure!(dir.is_dir(), "{} is not a directory", dir.display());
        Ok(is_new)
    }

    fn home(&self) -> &Path {
        self.kept.as_deref().unwrap_or(self.scratch.path())
    }

    pub fn upper(&self) -> PathBuf {
        keep::upper(self.home())
    }

    pub fn mountpoint(&self) -> PathBuf {
        self.temporary(MOUNTPOINT)
    }

    pub fn temporary(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn add_to(&self, options: Options) -> Result<Options> {
        let mut options = self.lowers.iter().fold(options, Options::lower);
        // A layer of their own keeps the mount points out of the changes.
        let lacking = |name: &&str| !self.lowers.iter().any(|lower| lower.join(name).is_dir());
        if MOUNT_POINTS.iter().any(lacking) {
            let bottom = self.temporary("mount-points");
            MOUNT_POINTS.iter().try_for_each(|name| fs::create_dir_all(bottom.join(name)))?;
            options = options.lower(bottom);
        }
        // With nodev, a device node in a layer leads to no disk.
        options.parse("allow_other,nodev")?;
        if self.kept.is_none() {
            options.parse("volatile")?;
        }
        if self.ids != Ids::All {
            options.parse("unmapped_to_root")?;
        }
        Ok(options.upper(self.upper()).work(keep::work(self.home())))
    }

    /// The command is about to start, so the keep directory stays.
    pub fn commit(&mut self) -> Result<()> {
        let made = std::mem::take(&mut self.made);
        let Some(dir) = &self.kept else { return Ok(()) };
        let record = || {
            keep::record(dir, &self.lowers, self.ids != Ids::All)?;
            made.iter().try_for_each(|made| File::open(made.join(".."))?.sync_all())
        };
        record().with_context(|| format!("cannot write to {}", dir.display()))
    }
}

impl Drop for Layers {
    fn drop(&mut self) {
        for dir in self.made.iter().rev() {
            let is_work = *dir == keep::work(self.home());
            if let Err(error) = if is_work { remove_tree(dir) } else { fs::remove_dir(dir) } {
                log::debug!("cannot remove {}: {error}", dir.display());
            }
        }
    }
}

fn resolve(lowers: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let resolve = |lower: &PathBuf| {
        let shown = lower.display();
        let path = lower.canonicalize().with_context(|| format!("cannot use the lower {shown}"))?;
        ensure!(path.is_dir(), "the lower {shown} is not a directory; unpack or mount it first");
        Ok(path)
    };
    lowers.iter().map(resolve).collect()
}

/// The overlay's root takes its mode from the upper, which would otherwise follow the umask.
fn imitate(lower: &Path, upper: &Path) -> io::Result<()> {
    fs::set_permissions(upper, fs::metadata(lower)?.permissions())
}

/// Removes the temporary directories of this user's runs that were killed.
fn remove_abandoned(parent: &Path) {
    let remove = |dir: &Path| {
        let found = fs::symlink_metadata(dir)?;
        let ours = found.is_dir() && found.uid() == nix::unistd::geteuid().as_raw();
        if ours && found.mode() & 0o777 == 0o700 && dir.join(MOUNTPOINT).try_exists()? {
            let lock = File::open(dir)?;
            lock.try_lock()?;
            remove_tree(dir)?;
        }
        io::Result::Ok(())
    };
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let random = name.to_str().and_then(|name| name.strip_prefix(PREFIX)?.strip_prefix('.'));
        if random.is_some_and(|random| random.len() == 6)
            && let Err(error) = remove(&entry.path())
        {
            log::debug!("leaving {}: {error}", entry.path().display());
        }
    }
}
