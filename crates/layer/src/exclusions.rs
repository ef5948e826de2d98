//! Keeps the daemon out of its own mount, upper and workdir when they lie inside a layer.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use host::fs::{Errno, Handle, Result, Stat};

use crate::Inode;

#[derive(Default)]
pub struct Exclusions {
    /// 0, which no filesystem has, until it is known.
    own_device: AtomicU64,
    mountpoint: Option<Covered>,
    hidden: Vec<(u64, u64)>,
}

/// The directory under our mount, opened while it could still be reached.
pub struct Covered {
    pub parent: (u64, u64),
    pub name: OsString,
    pub dir: Arc<Handle>,
}

impl Covered {
    /// A mountpoint that cannot be opened stays hidden, like any other view of our mount.
    pub fn open(mountpoint: &Path) -> Option<Self> {
        let path = mountpoint.canonicalize().ok()?;
        let parent = Handle::locate(path.parent()?).ok()?.stat().ok()?.identity();
        let dir = Arc::new(Handle::open_root(&path).ok()?);
        Some(Self { parent, name: path.file_name()?.into(), dir })
    }
}

impl Exclusions {
    /// `hidden` are the directories that no lower layer may show.
    pub fn new(mountpoint: Option<Covered>, hidden: Vec<(u64, u64)>) -> Self {
        Self { own_device: 0.into(), mountpoint, hidden }
    }

    pub fn covered(&self) -> Option<&Covered> {
        self.mountpoint.as_ref()
    }

    pub fn mounted_as(&self, device: u64) {
        self.own_device.store(device, Relaxed);
    }

    /// Whether our mount has a block device, as only a `fuseblk` that was handed to us does.
    pub fn is_fuseblk(&self) -> bool {
        libc::major(self.own_device.load(Relaxed)) != 0
    }

    pub fn is_own_mount(&self, stat: &Stat) -> bool {
        self.own_device.load(Relaxed) == stat.dev
    }

    pub fn mountpoint(&self) -> Option<&Handle> {
        self.mountpoint.as_ref().map(|covered| &*covered.dir)
    }

    pub fn hidden(&self) -> &[(u64, u64)] {
        &self.hidden
    }

    pub(crate) fn hides(&self, stat: &Stat) -> bool {
        self.hidden.contains(&stat.identity())
    }

    /// What our own mount covers, if the entry `name` of `parent` is that mount.
    pub(crate) fn covered_at(
        &self,
        parent: &dyn Inode,
        name: &OsStr,
    ) -> Result<Option<Arc<Handle>>> {
        let is_own_mount = self.is_own_mount(&parent.stat_cached_at(Some(name))?);
        is_own_mount.then(|| self.covered_dir(parent, name)).transpose()
    }

    /// The directory that our mount at `name` covers.
    pub(crate) fn covered_dir(&self, parent: &dyn Inode, name: &OsStr) -> Result<Arc<Handle>> {
        match &self.mountpoint {
            Some(at) if at.name == name && at.parent == parent.stat()?.identity() => {
                Ok(at.dir.clone())
            }
            _ => Err(Errno::NOENT),
        }
    }
}
