//! Opening an archive as a layer, for the first time or after a restart.

use std::sync::Arc;

use host::fs::{Filesystem, Handle, from_nanoseconds};
use host::{Context, OrLog, Result, bail};
use layer::{ArchiveFacts, Inode};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::cache::BlockCache;
use crate::kind::Kind;
use crate::node::{self, Common};
use crate::region::Region;
use crate::sif::Sif;
use crate::slice::Slice;
use crate::squashfs::Squashfs;
use crate::tar::{Dialect, IndexedTar, Reader, Tree, Zeros};
use crate::unreadable::Unreadable;
use crate::volume::Volume;
use crate::watch::{Stamp, Watch};

/// What a restart needs besides the descriptors. It is saved, so the order of the fields is a format.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Known {
    pub id: u64,
    pub stamp: Stamp,
    /// The file is the user's. A cache's may be unlinked or relabelled, and is never written to.
    pub is_foreign: bool,
}

pub struct Archive {
    pub root: Arc<dyn Inode>,
    /// A tar's.
    pub index: Option<Arc<Handle>>,
    pub known: Known,
}

/// What is needed to read an archive, but for its format.
struct Opening<'a> {
    file: &'a Arc<Handle>,
    known: Known,
    cache: &'a Arc<BlockCache>,
    place: u32,
}

impl Archive {
    /// `index` is that of a tar in a cache. Any other tar is indexed now, and a squashfs costs the
    /// same at any size. `place` tells the archive from the others in its stack.
    pub fn open(
        file: &Arc<Handle>,
        mut index: Option<Arc<Handle>>,
        cache: &Arc<BlockCache>,
        place: u32,
    ) -> Result<Self> {
        let known = Known { id: 0, stamp: Stamp::take(file)?, is_foreign: index.is_none() };
        if known.is_foreign {
            known.stamp.wait_until_past();
            if Kind::of_file(file)? == Kind::Tar {
                index = Some(index_in_memory(file)?);
            }
        }
        let root = Opening { file, known, cache, place }.read(index.as_ref())?;
        let id = root.archive().map_or(0, |facts| facts.id);
        Ok(Self { root, index, known: Known { id, ..known } })
    }

    /// An archive that has changed since it was opened gives errors, as it did before the restart.
    pub fn restore(
        file: &Arc<Handle>,
        (index, known): (Option<Arc<Handle>>, Known),
        cache: &Arc<BlockCache>,
        place: u32,
    ) -> Result<Self> {
        let opening = Opening { file, known, cache, place };
        let path = file.place().describe();
        let root = match opening.read(index.as_ref()).or_log(format_args!("read {path:?} again")) {
            Some(root) => root,
            None => {
                node::root(Unreadable(opening.volume(0, 0)?), opening.common(known.id, false)?)?
            }
        };
        Ok(Self { root, index, known })
    }
}

impl Opening<'_> {
    fn volume(&self, start: u64, end: u64) -> Result<Volume> {
        // A server may move a ctime for reasons of its own.
        let heeds_ctime = self.known.is_foreign && !self.file.filesystem()?.may_be_served();
        let watch = Some(Watch::new(self.known.stamp, heeds_ctime));
        let region = Region { file: self.file.clone(), start, length: end - start, watch };
        region.confirm()?;
        Ok(Volume::new(region, self.cache))
    }

    fn common(&self, id: u64, is_compressed: bool) -> Result<Common> {
        let filesystem = Some(self.file.filesystem()?).filter(|it| it.is_local());
        let Stamp { mtime, ctime, .. } = self.known.stamp;
        Ok(Common {
            facts: ArchiveFacts { id, is_compressed },
            // Linux has 32 bits for a device.
            device: (1 << 48) + u64::from(self.place),
            // A time without nanoseconds may stand for any in its second.
            latest_change: from_nanoseconds(mtime.min(ctime).saturating_sub(1_000_000_000)),
            filesystem: filesystem.unwrap_or(Filesystem::Other),
        })
    }

    fn read(&self, index: Option<&Arc<Handle>>) -> Result<Arc<dyn Inode>> {
        let size = self.known.stamp.size;
        if let Some(file) = index.cloned() {
            let region = Region { length: file.stat()?.size, file, start: 0, watch: None };
            let tar = IndexedTar::open(self.volume(0, size)?, Volume::new(region, self.cache))?;
            let common = self.common(tar.id, false)?;
            return Ok(node::root(tar, common)?);
        }
        let range = match Kind::of_file(self.file)? {
            Kind::Squashfs => 0..size,
            Kind::Sif => Sif::read(self.file)?.root()?,
            _ => bail!(InvalidInput, "it is compressed as a whole"; "decompress it"),
        };
        let squashfs = Squashfs::open(self.volume(range.start, range.end)?)?;
        let common = self.common(squashfs.id()?, true)?;
        Ok(node::root(squashfs, common)?)
    }
}

fn index_in_memory(file: &Arc<Handle>) -> Result<Arc<Handle>> {
    let whole = Slice::whole(file.clone())?;
    let size = whole.size();
    let mut reader = Reader::new(whole, Slice::skip);
    let tree = Tree::read(&mut reader, Dialect::Plain, Zeros::Stay)?;
    reader.require_end_marker()?;
    let index = tree.into_index(size)?;
    let keep = || {
        let memory = Handle::adopt(memfd_create("tricklefs-index", MemfdFlags::CLOEXEC)?)?;
        memory.write_all_at(&index, 0).map(|()| Arc::new(memory))
    };
    keep().context("cannot keep its index")
}
