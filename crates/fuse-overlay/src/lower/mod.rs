//! All lower layers as one read-only tree.
//!
//! A layer may be of any kind, so no descriptor leaves this module. Others get a `LayerPlace` to
//! read attributes, and `Data` to read a file.

mod dir;
mod file;
mod open;
mod permissions;
mod sightings;
mod stack;

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

pub use dir::LowerDir;
pub use file::{LowerFile, Seen};
use layer::{Inode, Layer, LayerPlace};
pub use open::OpenLower;
use parking_lot::Mutex;
pub use sightings::Sightings;
pub use stack::Stack;

use crate::base::XattrDigests;
use crate::cache::Cache;
use crate::fds::Descriptors;
use crate::listing::{Listing, LiveListing};
use crate::saved::Saved;
use crate::sys::{Result, Stat};

/// The memory that the cached listings of each kind may take together, those in use aside.
const LISTING_BYTES: usize = 32 << 20;
/// For each byte of a listing, since a larger one takes longer to make again.
const LISTING_GRACE: Duration = Duration::from_micros(1);

/// The bounded caches of one mount.
pub struct Caches {
    pub fds: Descriptors,
    pub listings: Cache<Arc<Listing>>,
    /// Of the directories that change, by node.
    pub live_listings: Cache<Arc<Mutex<LiveListing>>>,
    pub sightings: Sightings,
}

impl Caches {
    pub fn new(descriptors: usize, saved: &Saved) -> Self {
        Self {
            fds: Descriptors::new(descriptors),
            listings: Cache::new(LISTING_BYTES, 1).sparing(LISTING_GRACE),
            live_listings: Cache::new(LISTING_BYTES, 1).sparing(LISTING_GRACE),
            sightings: Sightings::new(saved),
        }
    }
}

pub struct Lowers {
    /// Topmost first.
    roots: Vec<Arc<LowerDir>>,
    data_roots: Vec<Arc<LowerDir>>,
    has_compressed_layer: bool,
    caches: Arc<Caches>,
}

impl Lowers {
    /// Takes each layer with its root, topmost first.
    pub fn new(
        layers: Vec<(Arc<Layer>, Arc<dyn Inode>)>,
        data_only: usize,
        caches: &Arc<Caches>,
    ) -> Arc<Self> {
        let has_compressed_layer =
            layers.iter().any(|it| it.0.archive.is_some_and(|it| it.is_compressed));
        let root = |(depth, (layer, root))| LowerDir::root(layer, root, depth, caches.clone());
        let mut roots: Vec<_> = layers.into_iter().enumerate().map(root).collect();
        let data_roots = roots.split_off(roots.len() - data_only);
        if let Some(last) = roots.iter().position(|root| root.layer().hides_all_below) {
            roots.truncate(last + 1);
        }
        Arc::new(Self { roots, data_roots, has_compressed_layer, caches: caches.clone() })
    }

    /// These layers with one more on top, for a tree of their own.
    pub fn below(&self, top: (Arc<Layer>, Arc<dyn Inode>), caches: &Arc<Caches>) -> Arc<Self> {
        let own = self.roots.iter().chain(&self.data_roots).map(|root| root.layer_and_root());
        Self::new([top].into_iter().chain(own).collect(), self.data_roots.len(), caches)
    }

    pub fn caches(&self) -> &Arc<Caches> {
        &self.caches
    }

    /// The roots of the merged layers, topmost first. There is at least one.
    pub fn roots(&self) -> &[Arc<LowerDir>] {
        &self.roots
    }

    /// The merged root directory, with nothing cached about it.
    pub fn root(self: &Arc<Self>) -> Arc<Stack> {
        Stack::root(self.clone(), self.roots.clone())
    }

    /// Whether a read may have to decompress.
    pub fn has_compressed_layer(&self) -> bool {
        self.has_compressed_layer
    }

    /// The merged root of the layers under the one at `depth`.
    fn root_below(self: &Arc<Self>, depth: usize) -> Arc<Stack> {
        Stack::root(self.clone(), self.roots.get(depth + 1..).unwrap_or_default().to_vec())
    }
}

/// What the lower layers have under some name.
#[derive(Clone)]
pub enum Lower {
    Dir(Arc<Stack>),
    /// Anything but a directory.
    File(LowerFile),
}

impl Lower {
    pub fn dir(&self) -> Option<&Arc<Stack>> {
        match self {
            Self::Dir(stack) => Some(stack),
            Self::File(_) => None,
        }
    }

    pub fn file(&self) -> Option<&LowerFile> {
        match self {
            Self::Dir(_) => None,
            Self::File(file) => Some(file),
        }
    }

    /// The layer that the attributes come from.
    pub fn layer(&self) -> &Layer {
        self.dir_in_layer().layer()
    }

    /// How many lower layers lie above that one.
    pub fn depth(&self) -> usize {
        self.dir_in_layer().depth()
    }

    fn dir_in_layer(&self) -> &LowerDir {
        match self {
            Self::Dir(stack) => stack.top(),
            Self::File(file) => file.dir(),
        }
    }

    /// `None` for the root.
    fn place_in_parent(&self) -> Option<(&LowerDir, &OsStr)> {
        match self {
            Self::Dir(stack) => stack.top().place_in_parent(),
            Self::File(file) => Some((file.dir(), file.name())),
        }
    }

    /// Runs `look` on the file that holds the attributes.
    pub fn with_place<T>(&self, look: impl FnOnce(&Layer, LayerPlace) -> Result<T>) -> Result<T> {
        match self {
            Self::Dir(stack) => look(self.layer(), stack.top().inode()?.place()),
            Self::File(file) => file.with_place(look),
        }
    }

    pub fn xattr_digests(&self) -> Result<XattrDigests> {
        self.with_place(|layer, place| Ok(XattrDigests::of(&layer.xattrs(place)?)))
    }
}

#[derive(Clone)]
pub struct LowerEntry {
    pub lower: Lower,
    pub stat: Stat,
}
