//! Reading little-endian fields from a chain of blocks.

use std::sync::Arc;

use crate::cache::Block;
use crate::fault::{Result, check};
use crate::volume::{PAGE, Volume};

/// Gives the block that starts at a position. No block is empty.
pub trait Blocks {
    fn block(&self, position: u64) -> Result<Arc<Block>>;
}

impl Blocks for Volume {
    fn block(&self, position: u64) -> Result<Arc<Block>> {
        self.page(position)
    }
}

/// Where a block starts in the archive, and an offset in its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    pub block: u64,
    pub offset: usize,
}

pub struct Cursor<'a, B> {
    blocks: &'a B,
    block: Arc<Block>,
    at: Address,
}

impl<'a> Cursor<'a, Volume> {
    /// Over the bytes as they are in the file.
    pub fn raw(volume: &'a Volume, position: u64) -> Result<Self> {
        let offset = (position % PAGE as u64) as usize;
        Self::new(volume, Address { block: position - offset as u64, offset })
    }
}

impl<'a, B: Blocks> Cursor<'a, B> {
    pub fn new(blocks: &'a B, at: Address) -> Result<Self> {
        let block = blocks.block(at.block)?;
        check(at.offset <= block.bytes.len(), "a reference leads outside its block")?;
        Ok(Self { blocks, block, at })
    }

    pub fn address(&self) -> Address {
        self.at
    }

    /// Shows the next `length` bytes to `take`, in as many parts as they have.
    fn advance(&mut self, mut length: usize, mut take: impl FnMut(&[u8])) -> Result<()> {
        while length > 0 {
            if self.at.offset == self.block.bytes.len() {
                *self = Self::new(self.blocks, Address { block: self.block.next, offset: 0 })?;
            }
            let rest = &self.block.bytes[self.at.offset..];
            let part = &rest[..length.min(rest.len())];
            take(part);
            (self.at.offset, length) = (self.at.offset + part.len(), length - part.len());
        }
        Ok(())
    }

    pub fn skip(&mut self, length: usize) -> Result<()> {
        self.advance(length, |_| ())
    }

    pub fn fill(&mut self, buffer: &mut [u8]) -> Result<()> {
        let mut done = 0;
        self.advance(buffer.len(), |part| {
            buffer[done..done + part.len()].copy_from_slice(part);
            done += part.len();
        })
    }

    /// The caller has bounded `length`.
    pub fn bytes(&mut self, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.fill(&mut bytes).map(|()| bytes)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        if let Some(&bytes) = self.block.bytes[self.at.offset..].first_chunk() {
            self.at.offset += N;
            return Ok(bytes);
        }
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    pub fn u16(&mut self) -> Result<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_le_bytes)
    }
}

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// The little-endian number of `N` bytes at `at`, which the caller knows to be there.
pub fn field<const N: usize>(bytes: &[u8], at: usize) -> u64 {
    let mut number = [0; 8];
    number[..N].copy_from_slice(&bytes[at..at + N]);
    u64::from_le_bytes(number)
}
