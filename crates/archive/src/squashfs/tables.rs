//! The superblock, and the tables of metadata blocks that it points to.

use std::sync::Arc;

use host::{bail, ensure};

use crate::cache::{Block, Content};
use crate::codec::Codec;
use crate::cursor::{Address, Blocks, Cursor, field};
use crate::fault::{Fault, Result, check, cut_short};
use crate::volume::Volume;

const SUPERBLOCK: usize = 96;
/// What a metadata block holds, unless it is the last of its table.
pub const METADATA: usize = 8 << 10;
const UNCOMPRESSED: u16 = 1 << 15;

pub struct Tables {
    pub volume: Volume,
    pub codec: Codec,
    pub block_size: u64,
    /// A reference into the inode table.
    pub root: u64,
    pub inodes: u64,
    pub directories: u64,
    pub fragments: u64,
    pub fragment_count: u32,
    pub xattrs: u64,
    /// Inodes name their user and their group by a position in this.
    ids: Vec<u32>,
}

/// A reference has the offset of a block from the start of its table, above an offset in that block.
pub fn address(table: u64, reference: u64) -> Address {
    Address { block: table.saturating_add(reference >> 16), offset: reference as u16 as usize }
}

impl Tables {
    pub fn open(mut volume: Volume) -> host::Result<Self> {
        if volume.region.length < SUPERBLOCK as u64 {
            return Err(cut_short());
        }
        let head = volume.region.read_up_to(SUPERBLOCK, 0)?;
        check(head.starts_with(b"hsqs"), "its root filesystem is no squashfs")?;
        let (major, minor) = (field::<2>(&head, 28), field::<2>(&head, 30));
        ensure!((major, minor) == (4, 0), Unsupported, "it is a squashfs of version {major}.{minor}";
            "unpack it with unsquashfs, and pack it again with mksquashfs");
        let codec = match field::<2>(&head, 20) {
            1 => Codec::Gzip,
            3 => Codec::Lzo,
            4 => Codec::Xz,
            5 => Codec::Lz4,
            6 => Codec::Zstd,
            _ => bail!(Unsupported, "its compressor is none of gzip, LZO, lz4, zstd and xz";
                "pack it again with one of those"),
        };
        let (block_size, bits) = (field::<4>(&head, 12), field::<2>(&head, 22));
        check(
            (12..=20).contains(&bits) && block_size == 1 << bits,
            "its block size is impossible",
        )?;
        let [root, used, ids, xattrs, inodes, directories, fragments] =
            std::array::from_fn(|at| field::<8>(&head, 32 + 8 * at));
        if used > volume.region.length {
            return Err(cut_short());
        }
        volume.region.length = used;
        let fragment_count = field::<4>(&head, 16) as u32;
        let mut tables = Self {
            volume,
            codec,
            block_size,
            root,
            inodes,
            directories,
            fragments,
            fragment_count,
            xattrs,
            ids: Vec::new(),
        };
        let read_id = |at| tables.row(ids, at, 4)?.u32();
        tables.ids = (0..field::<2>(&head, 26)).map(read_id).collect::<Result<_>>()?;
        Ok(tables)
    }

    /// A hash of both ends of the metadata, and of a sample of the rest.
    pub fn id(&self) -> Result<u64> {
        let region = &self.volume.region;
        let mut sample = region.sample()?.to_le_bytes().to_vec();
        for start in [self.inodes, region.length.saturating_sub(METADATA as u64)] {
            sample.extend(region.read_up_to(METADATA, start)?);
        }
        Ok(layer::hash(&sample))
    }

    /// A row of the table that has the positions of its blocks at `table`.
    pub fn row(&self, table: u64, number: u64, bytes: u64) -> Result<Cursor<'_, Self>> {
        let (block, offset) = (number * bytes / METADATA as u64, number * bytes % METADATA as u64);
        let block = Cursor::raw(&self.volume, table.saturating_add(8 * block))?.u64()?;
        Cursor::new(self, Address { block, offset: offset as usize })
    }

    pub fn owner(&self, position: u16) -> Result<u32> {
        let id = self.ids.get(usize::from(position)).filter(|&&id| id != u32::MAX);
        id.copied().ok_or(Fault::Damaged("an entry has no owner"))
    }
}

impl Blocks for Tables {
    fn block(&self, position: u64) -> Result<Arc<Block>> {
        self.volume.cached((Content::Metadata, position), METADATA, || {
            let malformed = Fault::Damaged("a block of metadata has an impossible size");
            let read = self.volume.region.read_up_to(2 + METADATA, position)?;
            let (&header, rest) = read.split_first_chunk().ok_or(malformed)?;
            let header = u16::from_le_bytes(header);
            let stored = rest.get(..usize::from(header & !UNCOMPRESSED));
            let stored = stored.filter(|it| !it.is_empty()).ok_or(malformed)?;
            let bytes = match header & UNCOMPRESSED {
                0 => self.codec.decode(stored, METADATA)?,
                _ => stored.to_vec(),
            };
            Ok(Block { bytes, next: position + 2 + stored.len() as u64 })
        })
    }
}
