//! The directories of one run: where they come from, and what is left of them afterwards.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use fuse_overlay::{Change, Options};
use host::namespace::Ids;
use host::scratch::{self, Scratch};
use host::{Context, OrLog, Result};

use super::base::Base;
use super::kept::Kept;
use super::resolver;
use super::root::MOUNT_POINTS;
use crate::{images, keep};

const PREFIX: &str = "tricklefs-run";
/// Made once the temporary directory is locked, so with it an unlocked one is known to be abandoned.
const MOUNTPOINT: &str = "root";

pub struct Layers {
    pub base: Base,
    scratch: Scratch,
    _lock: File,
}

impl Layers {
    pub fn prepare(mut base: Base, ids: Ids) -> Result<Self> {
        if ids != Ids::All {
            base.options.require("unmapped_to_root");
        }
        let parent = scratch::default_parent();
        remove_abandoned(&parent);
        let scratch = Scratch::new(&parent, PREFIX)?;
        let lock = File::open(scratch.path())?;
        // The lock waits for a run that is just looking for abandoned directories.
        lock.lock().or_debug(format_args!("lock {}", scratch.path().display()));
        let mut layers = Self { base, scratch, _lock: lock };
        fs::create_dir(layers.mountpoint())?;
        if layers.base.kept.is_none() {
            [layers.upper(), layers.work()].iter().try_for_each(fs::create_dir)?;
        }
        if layers.base.kept.as_ref().is_none_or(Kept::has_new_upper)
            && let Some(root) = layers.base.root
        {
            // The overlay's root takes its mode from the upper, which would otherwise follow the umask.
            fs::set_permissions(layers.upper(), Permissions::from_mode(root.perm))?;
        }
        if layers.base.has_foreign_owners && images::can_record_owners(&layers.upper()) {
            layers.base.options.require(images::RECORD_OWNERS);
        }
        Ok(layers)
    }

    fn home(&self) -> &Path {
        self.base.kept.as_ref().map_or(self.scratch.path(), |kept| kept.keep.path())
    }

    fn upper(&self) -> PathBuf {
        self.home().join(keep::UPPER)
    }

    fn work(&self) -> PathBuf {
        self.home().join(keep::WORK)
    }

    pub fn mountpoint(&self) -> PathBuf {
        self.temporary(MOUNTPOINT)
    }

    pub fn temporary(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Adds the upper and the workdir, and the keep directory's options.
    pub fn add_to(&self, mut options: Options) -> Result<Options> {
        self.base.options.configure(&mut options)?;
        let own = [self.home(), self.scratch.path()];
        Ok(own.into_iter().fold(options, Options::hide).upper(self.upper()).work(self.work()))
    }

    /// Adds the lowers, among them those that only a mount needs.
    pub fn for_mount(&self, mut options: Options) -> Result<Options> {
        let (mut dirs, image) = (self.base.options.lowers.clone(), self.base.image.as_ref());
        if image.is_some() {
            let resolver = resolver::make_layer(&self.temporary("resolver"), self.base.etc);
            dirs.extend(resolver.context("cannot set up name resolution")?);
        }
        if self.base.has_foreign_owners {
            images::fit_owners(&mut options)?;
        }
        options = images::stack(options, &dirs, image);
        // A layer of their own keeps the mount points out of the changes.
        if !self.base.has_mount_points {
            let bottom = self.temporary("mount-points");
            MOUNT_POINTS.iter().try_for_each(|name| fs::create_dir_all(bottom.join(name)))?;
            options = options.lower(bottom);
        }
        // With nodev, a device node in a layer leads to no disk.
        options.parse("allow_other,nodev")?;
        // The machine's files change under every run. Only an OPEN can give each open a whole version.
        if dirs.iter().any(|lower| lower == Path::new("/")) {
            options.parse("no_open=off")?;
        }
        if self.base.kept.is_none() {
            options.parse("volatile")?;
        }
        Ok(options)
    }

    /// What `tricklefs diff` would list. Call it once the overlay is unmounted.
    pub fn changes(&self, options: Options) -> Result<Vec<Change>> {
        // Many runs change nothing, and opening the layers again takes a share of a short one's time.
        if fs::read_dir(self.upper()).is_ok_and(|mut entries| entries.next().is_none()) {
            return Ok(Vec::new());
        }
        let options = images::stack(options, &self.base.options.lowers, self.base.image.as_ref());
        fuse_overlay::Layers::new(&options)?.changes()
    }
}

/// Removes the temporary directories of this user's runs that were killed.
fn remove_abandoned(parent: &Path) {
    let remove = |dir: &Path| {
        if host::privacy::is_private(dir) && dir.join(MOUNTPOINT).try_exists()? {
            let lock = File::open(dir)?;
            lock.try_lock()?;
            host::fs::remove_tree(dir)?;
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
