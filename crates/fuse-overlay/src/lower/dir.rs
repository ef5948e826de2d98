//! One directory of one lower layer, which can be opened again at any time.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

use layer::Layer;
use layer::format::digest;

use super::Caches;
use super::permissions::Permissions;
use crate::cache::Key;
use crate::sys::{Filesystem, Handle, Name, Result, Stat};

struct Home {
    layer: Layer,
    depth: usize,
    caches: Arc<Caches>,
}

pub struct LowerDir {
    home: Arc<Home>,
    /// The inode number that it had when it was looked up.
    ino: u64,
    /// `None` for the layer's root.
    parent: Option<(Arc<LowerDir>, Name, Permissions)>,
}

impl LowerDir {
    pub(super) fn root(layer: Layer, depth: usize, caches: Arc<Caches>) -> Arc<Self> {
        let ino = layer.root_stat.ino;
        Arc::new(Self { home: Arc::new(Home { layer, depth, caches }), ino, parent: None })
    }

    pub(super) fn child(self: &Arc<Self>, name: &Name, stat: &Stat) -> Arc<Self> {
        let parent = Some((self.clone(), name.clone(), Permissions::of(stat)));
        Arc::new(Self { home: self.home.clone(), ino: stat.ino, parent })
    }

    pub fn layer(&self) -> &Layer {
        &self.home.layer
    }

    /// How many lower layers lie above this one.
    pub fn depth(&self) -> usize {
        self.home.depth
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

    pub fn handle(&self) -> Result<Arc<Handle>> {
        let fds = &self.home.caches.fds;
        // No recursion, because a tree may be of any depth.
        let mut closed = Vec::new();
        let mut dir = self;
        let mut handle = loop {
            let Some((parent, name, permissions)) = &dir.parent else {
                break self.layer().root.clone();
            };
            if let Some(handle) = fds.get(Key::of(dir)) {
                break handle;
            }
            closed.push((Key::of(dir), name, permissions));
            dir = parent;
        };
        for (key, name, permissions) in closed.into_iter().rev() {
            let opened = fds.opening(|| self.layer().open_dir(&handle, name))?;
            permissions.confirm_dir(self.layer(), opened.place())?;
            handle = fds.keep(key, opened);
        }
        Ok(handle)
    }
}

impl Drop for LowerDir {
    fn drop(&mut self) {
        self.home.caches.fds.remove(Key::of(self));
        // Unlinks the chain step by step. Each ancestor is emptied in place, where its key is.
        let mut next = self.parent.take();
        while let Some((mut parent, ..)) = next {
            next = Arc::get_mut(&mut parent).and_then(|parent| parent.parent.take());
        }
    }
}
