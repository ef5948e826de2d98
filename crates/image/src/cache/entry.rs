//! One layer's directory in the cache: its name, its files and its lock.

use std::ffi::OsStr;
use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use archive::{Archive, BlockCache};
use host::fs::Handle;
use host::{Context, Result, ensure};
use layer::Inode;
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::digest::{Chain, Digest};

pub const LAYERS: &str = "layers.2";
const TAR: &str = "layer.tar";
const FACTS: &str = "layer.json";
/// Has the layers that earlier releases unpacked, each in a directory `fs`.
pub const UNPACKED_LAYERS: &str = "layers.1";
const FILES: &str = "fs";

/// Who uses a cache. A tar keeps any owner, so this matters only for the layers that earlier releases unpacked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owners {
    /// Real root, whose files have the image's owners.
    Real,
    /// Anybody else, whose files have those in the xattr `user.containers.override_stat`.
    Recorded,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Entry(pub PathBuf);

/// A layer that is not pruned while this lasts.
pub struct Held {
    pub entry: Entry,
    pub lock: File,
}

/// Whether `path` is, or lies in, a layer of some cache, which nothing may change.
pub fn is_cached_layer(path: &Path) -> bool {
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    path.ancestors().any(|it| Entry::around(it).is_some())
}

/// Whether `file` is a cache's tar, by its `path`. It is then not pruned while it is open.
pub fn hold_if_cached(file: &Handle, path: &Path) -> io::Result<bool> {
    Entry::around(path).map_or(Ok(false), |_| lock_shared(file).map(|()| true))
}

/// NFS takes an exclusive lock only on a file that is open for writing, and locks a directory only
/// on this machine.
pub fn open_to_lock(path: &Path, may_create: bool) -> io::Result<File> {
    File::options().read(true).write(true).create(may_create).mode(0o600).open(path)
}

/// Where a filesystem has no locks, nobody gets the exclusive one that removing takes either.
pub fn lock_shared(file: impl AsFd) -> io::Result<()> {
    match rustix::io::retry_on_intr(|| flock(&file, FlockOperation::LockShared)) {
        Err(Errno::NOSYS | Errno::NOLCK | Errno::OPNOTSUPP) => Ok(()),
        locked => Ok(locked?),
    }
}

impl Entry {
    /// The two places of an image's layer: on its own, and with copies from the layers `below`.
    pub fn of_image(root: &Path, layer: &Digest, below: &Chain) -> [Self; 2] {
        Self::pair(&root.join(LAYERS), "image", layer, below)
    }

    /// Like [`Self::of_image`], for earlier releases.
    pub fn unpacked(root: &Path, owners: Owners, layer: &Digest, below: &Chain) -> [Self; 2] {
        let form = if owners == Owners::Real { "real" } else { "recorded" };
        Self::pair(&root.join(UNPACKED_LAYERS), form, layer, below)
    }

    fn pair(shelf: &Path, form: &str, layer: &Digest, below: &Chain) -> [Self; 2] {
        let alone = format!("{form}-{}", layer.hex());
        [shelf.join(&alone), shelf.join(format!("{alone}-on-{}", below.name()))].map(Self)
    }

    /// For a compressed tar that was named as a lower layer.
    pub fn of_lower(root: &Path, layer: &Digest) -> Self {
        Self(root.join(LAYERS).join(format!("lower-{}", layer.hex())))
    }

    /// The entry whose [content](Self::content) has this path.
    pub fn around(content: &Path) -> Option<Self> {
        let entry = Self(content.parent()?.into());
        let is_shelved = entry.is_on(LAYERS) || entry.is_on(UNPACKED_LAYERS);
        (is_shelved && entry.content() == content).then_some(entry)
    }

    fn is_on(&self, shelf: &str) -> bool {
        self.0.parent().and_then(Path::file_name) == Some(OsStr::new(shelf))
    }

    /// What an overlay takes as its lower layer.
    pub fn content(&self) -> PathBuf {
        self.0.join(if self.is_on(UNPACKED_LAYERS) { FILES } else { TAR })
    }

    pub fn facts(&self) -> PathBuf {
        self.0.join(FACTS)
    }

    pub fn open_root(&self, blocks: &Arc<BlockCache>) -> Result<Arc<dyn Inode>> {
        let content = Arc::new(Handle::open_root_or_file(&self.content())?);
        if self.is_on(UNPACKED_LAYERS) {
            return Ok(content);
        }
        Ok(Archive::open(&content, true, blocks, 0)?.root)
    }

    /// The tar, or the directory where there is none.
    fn lock_path(&self) -> PathBuf {
        Some(self.content()).filter(|content| content.is_file()).unwrap_or_else(|| self.0.clone())
    }

    /// Since it was opened, the layer may have been pruned, and written again.
    fn is_locked_by(&self, lock: &File) -> io::Result<bool> {
        Ok(lock.metadata()?.ino() == self.lock_path().metadata()?.ino())
    }

    pub fn hold(self) -> Result<Option<Held>> {
        let lock = || {
            let lock = File::open(self.lock_path())?;
            lock_shared(&lock)?;
            io::Result::Ok(self.is_locked_by(&lock)?.then_some(lock))
        };
        let lock = match lock() {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            lock => lock.with_context(|| format!("cannot lock {}", self.0.display()))?,
        };
        ensure!(lock.is_none() || self.content().exists() && self.facts().is_file(),
            InvalidInput, "{} has been partly removed", self.0.display(); "remove the rest of it");
        Ok(lock.map(|lock| Held { entry: self, lock }))
    }

    pub fn lock_unless_used(&self) -> io::Result<Option<File>> {
        let path = self.lock_path();
        let lock = if path == self.0 { File::open(path) } else { open_to_lock(&path, false) }?;
        match lock.try_lock() {
            Ok(()) => Ok(self.is_locked_by(&lock)?.then_some(lock)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}
