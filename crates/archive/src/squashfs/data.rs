//! Where a file's data is: in blocks that follow each other, and maybe its last bytes in a fragment.

use std::ops::Range;

use super::inode::{Inode, NONE};
use super::tables::Tables;
use crate::cache::{Block, Content};
use crate::cursor::{Address, Cursor, field};
use crate::fault::{Result, check};
use crate::format::{Source, Visit};
use crate::volume::CodedBlock;

/// In the word that has a block's size.
const UNCOMPRESSED: u32 = 1 << 24;
const FRAGMENT_ROW: u64 = 16;

/// A block's position is the sum of the sizes before it. A landmark spares adding more than these.
const SHORTEST_STRIDE: u64 = 256;
const MOST_LANDMARKS: u64 = 1 << 16;
const LANDMARK: usize = 18;

/// The sizes of a file's blocks, from some block on.
struct BlockList<'a> {
    tables: &'a Tables,
    sizes: Cursor<'a, Tables>,
    position: u64,
}

impl<'a> BlockList<'a> {
    /// The file has `count` blocks, and `number` is one of them.
    fn starting_at(tables: &'a Tables, file: &Inode, number: u64, count: u64) -> Result<Self> {
        let open =
            |at, position| Cursor::new(tables, at).map(|sizes| Self { tables, sizes, position });
        let stride = count.div_ceil(MOST_LANDMARKS).max(SHORTEST_STRIDE);
        let mut list = if number < stride {
            open(file.body.rest, file.body.start)?
        } else {
            let (key, marks) = ((Content::Landmarks, file.body.reference), (count - 1) / stride);
            let landmarks = tables.volume.cached(key, marks as usize * LANDMARK, || {
                let (mut list, mut bytes) = (open(file.body.rest, file.body.start)?, Vec::new());
                for _ in 0..marks {
                    list.skip(stride)?;
                    let Address { block, offset } = list.sizes.address();
                    bytes.extend([list.position, block].map(u64::to_le_bytes).as_flattened());
                    bytes.extend((offset as u16).to_le_bytes());
                }
                Ok(Block { bytes, next: 0 })
            })?;
            let mark = &landmarks.bytes[(number / stride - 1) as usize * LANDMARK..];
            let at = Address { block: field::<8>(mark, 8), offset: field::<2>(mark, 16) as usize };
            open(at, field::<8>(mark, 0))?
        };
        list.skip(number % stride).map(|()| list)
    }

    /// The block's position, and the word with its size.
    fn next(&mut self) -> Result<(u64, u32)> {
        let (position, word) = (self.position, self.sizes.u32()?);
        self.position = position.saturating_add(stored_size(self.tables, word)?.into());
        Ok((position, word))
    }

    fn skip(&mut self, count: u64) -> Result<()> {
        (0..count).try_for_each(|_| self.next().map(drop))
    }
}

fn stored_size(tables: &Tables, word: u32) -> Result<u32> {
    let size = word & !UNCOMPRESSED;
    check(u64::from(size) <= tables.block_size, "a block has an impossible size").map(|()| size)
}

/// Where the bytes `within` a block are.
fn source(tables: &Tables, (position, word): (u64, u32), within: Range<u64>) -> Result<Source> {
    let stored = stored_size(tables, word)?;
    if word & UNCOMPRESSED != 0 {
        check(within.end <= stored.into(), "a block is too short")?;
        return Ok(Source::Stored(position.saturating_add(within.start)));
    }
    check(within.end <= tables.block_size, "a block is too short")?;
    let block =
        CodedBlock { codec: tables.codec, position, stored, most: tables.block_size as usize };
    Ok(Source::Coded(block, within.start as usize))
}

pub fn map(tables: &Tables, file: &Inode, mut range: Range<u64>, visit: Visit) -> Result<()> {
    let (size, block_size) = (file.attributes.size, tables.block_size);
    let (fragment, start_in_fragment) = file.body.fragment;
    let count = if fragment == NONE { size.div_ceil(block_size) } else { size / block_size };
    let tail = count * block_size;
    if range.start < tail {
        let mut list = BlockList::starting_at(tables, file, range.start / block_size, count)?;
        while range.start < range.end.min(tail) {
            let start = range.start - range.start % block_size;
            let end = range.end.min(start + block_size);
            let source = match list.next()? {
                (_, 0) => Source::Hole,
                block => source(tables, block, range.start - start..end - start)?,
            };
            if visit(range.start..end, source)?.is_break() {
                return Ok(());
            }
            range.start = end;
        }
    }
    if range.is_empty() {
        return Ok(());
    }
    check(fragment < tables.fragment_count, "a file's fragment is missing")?;
    let mut row = tables.row(tables.fragments, fragment.into(), FRAGMENT_ROW)?;
    let within = |offset| u64::from(start_in_fragment) + offset - tail;
    let source = source(tables, (row.u64()?, row.u32()?), within(range.start)..within(range.end))?;
    visit(range, source).map(drop)
}
