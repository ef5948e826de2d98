//! The part of a file that an archive takes. No read leaves it.

use std::sync::Arc;

use host::fs::Handle;

use crate::fault::{Result, check};
use crate::watch::Watch;

const PAST_THE_END: &str = "an entry points past its end";

pub struct Region {
    pub file: Arc<Handle>,
    pub start: u64,
    pub length: u64,
    /// `None` for an index in memory.
    pub watch: Option<Arc<Watch>>,
}

impl Region {
    fn locate(&self, offset: u64, length: usize) -> Result<u64> {
        check(
            offset.checked_add(length as u64).is_some_and(|end| end <= self.length),
            PAST_THE_END,
        )?;
        Ok(self.start + offset)
    }

    fn confirm(&self) -> Result<()> {
        self.watch.iter().try_for_each(|watch| watch.confirm(&self.file))
    }

    pub fn read(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        let count = self.file.read_at(buffer, self.locate(offset, buffer.len())?)?;
        self.confirm()?;
        check(count == buffer.len(), PAST_THE_END)
    }

    /// Like [`Self::read`], but gives up rather than wait for the disk.
    pub fn read_cached(&self, buffer: &mut [u8], offset: u64) -> Result<bool> {
        let is_filled = self.file.read_cached_at(buffer, self.locate(offset, buffer.len())?)?;
        self.confirm().map(|()| is_filled)
    }

    /// A hash of pieces from all over it. Archives that are built reproducibly may differ in their data alone.
    pub fn sample(&self) -> Result<u64> {
        const PIECES: u64 = 16;
        const PIECE: usize = 4 << 10;
        let starts =
            (0..self.length).step_by(self.length.div_ceil(PIECES).max(PIECE as u64) as usize);
        let pieces =
            starts.map(|start| self.read_up_to(PIECE, start)).collect::<Result<Vec<_>>>()?;
        Ok(layer::hash(&pieces.concat()))
    }

    /// `most` bytes, or as many as there are. It fails if there are none.
    pub fn read_up_to(&self, most: usize, offset: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.length.saturating_sub(offset).clamp(1, most as u64) as usize];
        self.read(&mut bytes, offset).map(|()| bytes)
    }
}
