//! Opening an archive as a layer, for the first time or after a restart.

use std::sync::Arc;

use host::fs::{Filesystem, Handle, SHORTAGE, errno_of, from_nanoseconds};
use host::{Context, Error, Result, bail};
use layer::{ArchiveFacts, Inode};
use rustix::fs::{MemfdFlags, memfd_create};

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
use crate::watch::{Known, Stamp, Watch};

pub struct Archive {
    pub root: Arc<dyn Inode>,
    /// In memory, for a tar that is not a cache's.
    pub index: Option<Arc<Handle>>,
    pub id: u64,
    watch: Arc<Watch>,
}

/// What is needed to read an archive, but for its format.
struct Opening<'a> {
    file: &'a Arc<Handle>,
    known: Known,
    watch: Arc<Watch>,
    cache: &'a Arc<BlockCache>,
    place: u32,
}

impl Archive {
    /// A tar that `is_cached` has its index after it. Any other is indexed now, and a squashfs costs
    /// the same at any size. `place` tells the archive from the others in its stack.
    pub fn open(
        file: &Arc<Handle>,
        is_cached: bool,
        cache: &Arc<BlockCache>,
        place: u32,
    ) -> Result<Self> {
        // A server may move a ctime for reasons of its own, and nothing writes to a cache's tar.
        let (stamp, heeds_ctime) =
            (Stamp::take(file)?, !is_cached && file.filesystem()?.is_local());
        let known = Known { id: 0, stamp, heeds_ctime, has_changed: false, is_cached };
        let opening = Opening { file, known, watch: Arc::new(Watch::new(known)), cache, place };
        let mut index = None;
        if !is_cached {
            stamp.wait_until_past();
            if Kind::of_file(file)? == Kind::Tar {
                let indexed = opening.index_in_memory();
                // A file that is still being written explains whatever was made of it.
                opening.watch.confirm(file)?;
                index = Some(indexed?);
            }
        }
        let root = opening.read(index.as_ref())?;
        Ok(Self {
            id: root.archive().map_or(0, |facts| facts.id),
            root,
            index,
            watch: opening.watch,
        })
    }

    /// An archive that has changed since it was opened gives errors, as it did before the restart.
    pub fn restore(
        file: &Arc<Handle>,
        (index, known): (Option<Arc<Handle>>, Known),
        cache: &Arc<BlockCache>,
        place: u32,
    ) -> Result<Self> {
        let watch = Arc::new(Watch::new(known));
        let opening = Opening { file, known, watch: watch.clone(), cache, place };
        let is_passing =
            |error: &Error| error.io_error().is_some_and(|it| SHORTAGE.contains(&errno_of(it)));
        let root = match opening.read(index.as_ref()) {
            Err(error) if !is_passing(&error) => {
                log::warn!("cannot read {:?} again: {error}", file.place().describe());
                node::root(Unreadable(opening.volume(0, 0)), opening.common(known.id, false))?
            }
            root => root?,
        };
        Ok(Self { root, index, id: known.id, watch })
    }

    /// Gives `save` what [`Self::restore`] needs: now, and whenever that changes.
    pub fn save_with(&self, save: impl Fn(Known) + Send + 'static) {
        self.watch.save_with(self.id, Box::new(save));
    }
}

impl Opening<'_> {
    fn volume(&self, start: u64, end: u64) -> Volume {
        let (file, watch) = (self.file.clone(), Some(self.watch.clone()));
        Volume::new(Region { file, start, length: end - start, watch }, self.cache)
    }

    fn common(&self, id: u64, is_compressed: bool) -> Common {
        let filesystem = self.file.filesystem().ok().filter(|it| it.is_local());
        let Stamp { mtime, ctime, .. } = self.known.stamp;
        Common {
            facts: ArchiveFacts { id, is_compressed },
            // Linux has 32 bits for a device.
            device: (1 << 48) + u64::from(self.place),
            // A time without nanoseconds may stand for any in its second.
            latest_change: from_nanoseconds(mtime.min(ctime).saturating_sub(1_000_000_000)),
            filesystem: filesystem.unwrap_or(Filesystem::Other),
        }
    }

    /// A tar's data, and its index.
    fn tar_volumes(&self, index: Option<&Arc<Handle>>) -> Result<Option<(Volume, Volume)>> {
        let size = self.known.stamp.size;
        if let Some(file) = index.cloned() {
            let region = Region { length: file.stat()?.size, file, start: 0, watch: None };
            return Ok(Some((self.volume(0, size), Volume::new(region, self.cache))));
        }
        if !self.known.is_cached {
            return Ok(None);
        }
        let mut length = [0; 8];
        self.file.read_at(&mut length, size.saturating_sub(8))?;
        let length = u64::from_le_bytes(length).min(size);
        Ok(Some((self.volume(0, length), self.volume(length, size))))
    }

    fn read(&self, index: Option<&Arc<Handle>>) -> Result<Arc<dyn Inode>> {
        if let Some((archive, index)) = self.tar_volumes(index)? {
            let tar = IndexedTar::open(archive, index)?;
            let common = self.common(tar.id, false);
            return Ok(node::root(tar, common)?);
        }
        let range = match Kind::of_file(self.file)? {
            Kind::Squashfs => 0..self.known.stamp.size,
            Kind::Sif => Sif::read(self.file)?.root()?,
            _ => bail!(InvalidInput, "it is compressed as a whole"; "decompress it"),
        };
        let squashfs = Squashfs::open(self.volume(range.start, range.end))?;
        let common = self.common(squashfs.id()?, true);
        Ok(node::root(squashfs, common)?)
    }

    fn index_in_memory(&self) -> Result<Arc<Handle>> {
        let mut reader = Reader::new(Slice::whole(self.file.clone())?, Slice::skip);
        let tree = Tree::read(&mut reader, Dialect::Plain, Zeros::Stay)?;
        reader.require_clean_end()?;
        let size = self.known.stamp.size;
        let index = tree.into_index(size, self.volume(0, size).region.sample()?)?;
        let keep = || {
            let memory = Handle::adopt(memfd_create("tricklefs-index", MemfdFlags::CLOEXEC)?)?;
            memory.write_all_at(&index, 0).map(|()| Arc::new(memory))
        };
        keep().context("cannot keep its index")
    }
}
