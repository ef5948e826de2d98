//! One directory of one lower layer, which can be opened again at any time.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;

use layer::format::digest;
use layer::{Inode, Layer, Probe};

use super::Caches;
use super::permissions::Permissions;
use crate::cache::Key;
use crate::fds::is_waypoint;
use crate::sys::{Errno, Filesystem, Name, Result, ResultExt, Stat, StatVfs};

/// What all directories of one layer share.
struct Shared {
    layer: Arc<Layer>,
    root: Arc<dyn Inode>,
    depth: usize,
    caches: Arc<Caches>,
}

pub struct LowerDir {
    shared: Arc<Shared>,
    /// The device and the inode number that it had when it was looked up.
    pub(super) dev: u64,
    ino: u64,
    /// `None` for the layer's root.
    parent: Option<(Arc<LowerDir>, Name, Permissions)>,
}

impl LowerDir {
    pub(super) fn root(
        layer: Arc<Layer>,
        root: Arc<dyn Inode>,
        depth: usize,
        caches: Arc<Caches>,
    ) -> Arc<Self> {
        let (dev, ino) = layer.root_stat.identity();
        let shared = Arc::new(Shared { layer, root, depth, caches });
        Arc::new(Self { shared, dev, ino, parent: None })
    }

    pub(super) fn child(self: &Arc<Self>, name: &Name, stat: &Stat) -> Arc<Self> {
        let parent = Some((self.clone(), name.clone(), Permissions::of(stat)));
        Arc::new(Self { shared: self.shared.clone(), dev: stat.dev, ino: stat.ino, parent })
    }

    pub fn layer(&self) -> &Layer {
        &self.shared.layer
    }

    /// How many lower layers lie above this one.
    pub fn depth(&self) -> usize {
        self.shared.depth
    }

    /// Whether a look at it needs no server, and no other disk than its layer's.
    pub fn is_on_local_disk(&self) -> bool {
        self.layer().filesystem.is_local() && self.dev == self.layer().root_stat.dev
    }

    pub fn ino(&self) -> u64 {
        self.ino
    }

    /// `None` for the layer's root.
    pub(super) fn place_in_parent(&self) -> Option<(&Self, &OsStr)> {
        self.parent.as_ref().map(|(dir, name, _)| (&**dir, &**name))
    }

    /// Whether both are one directory, looked up with the same permissions.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let permissions = |dir: &Self| dir.parent.as_ref().map(|(.., permissions)| *permissions);
        (self.depth(), self.ino, permissions(self))
            == (other.depth(), other.ino, permissions(other))
    }

    /// Tells the versions of a file in this directory apart. A server may renumber its inodes.
    pub(super) fn stamp(&self, file: &Stat) -> u32 {
        let ino = if self.layer().filesystem == Filesystem::Remote { 0 } else { file.ino };
        digest(&[ino, file.size, file.mtime.tv_sec as u64, file.mtime.tv_nsec as u64]) as u32
    }

    /// From the layer's root.
    pub(super) fn path(&self) -> PathBuf {
        let links = std::iter::successors(self.parent.as_ref(), |(dir, ..)| dir.parent.as_ref());
        let names: Vec<_> = links.map(|(_, name, _)| &**name).collect();
        names.into_iter().rev().collect()
    }

    pub fn stat(&self) -> Result<Stat> {
        self.inode()?.stat()
    }

    /// Where the directory is, for a message.
    pub fn describe(&self) -> PathBuf {
        self.shared.root.describe().iter().chain(&self.path()).collect()
    }

    pub fn probe(&self, name: &OsStr, more_below: bool) -> Result<Probe> {
        self.layer().probe(&*self.inode()?, name, more_below)
    }

    /// The disk that the layer is on.
    pub fn statvfs(&self) -> Result<StatVfs> {
        self.shared.root.statvfs()
    }

    /// Fails as adding an entry would for lack of rights.
    pub fn check_writable(&self) -> Result<()> {
        self.inode()?.whole_file().ok_or(Errno::ROFS)?.check_writable()
    }

    /// The entries that are `wanted`, markers and hidden directories among them.
    pub fn stored_entries(&self, wanted: impl Fn(&OsStr) -> bool) -> Result<Vec<(OsString, Stat)>> {
        let (dir, mut found) = (self.inode()?, Vec::new());
        for entry in dir.entries()?.into_iter().filter(|entry| wanted(&entry.name)) {
            found.extend(
                self.layer().stat(dir.entry(&entry.name)).found()?.map(|it| (entry.name, it)),
            );
        }
        Ok(found)
    }

    pub(super) fn layer_and_root(&self) -> (Arc<Layer>, Arc<dyn Inode>) {
        (self.shared.layer.clone(), self.shared.root.clone())
    }

    pub(super) fn layer_root(&self) -> &dyn Inode {
        &*self.shared.root
    }

    pub(super) fn inode(&self) -> Result<Arc<dyn Inode>> {
        let fds = &self.shared.caches.fds;
        // No recursion, because a tree may be of any depth.
        let mut closed = Vec::new();
        let mut dir = self;
        let mut inode = loop {
            let Some((parent, name, permissions)) = &dir.parent else {
                break self.shared.root.clone();
            };
            if let Some(inode) = fds.get_lower(Key::of(dir)) {
                break inode;
            }
            closed.push((Key::of(dir), name, permissions));
            dir = parent;
        };
        for (distance, (key, name, permissions)) in closed.into_iter().enumerate().rev() {
            let opened = fds.opening(|| self.layer().open_subdir(&*inode, name))?;
            permissions.confirm_dir(self.layer(), opened.place())?;
            inode = if is_waypoint(distance) { fds.keep_lower(key, opened) } else { opened };
        }
        Ok(inode)
    }
}

impl Drop for LowerDir {
    fn drop(&mut self) {
        self.shared.caches.fds.remove(Key::of(self));
        // Unlinks the chain step by step. Each ancestor is emptied in place, where its key is.
        let mut next = self.parent.take();
        while let Some((mut parent, ..)) = next {
            next = Arc::get_mut(&mut parent).and_then(|parent| parent.parent.take());
        }
    }
}
