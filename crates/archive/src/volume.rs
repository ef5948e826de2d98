//! A region, read through the cache of blocks.

use std::sync::Arc;

use crate::cache::{Block, BlockCache, Content, Key};
use crate::codec::Codec;
use crate::fault::Result;
use crate::region::Region;

pub const PAGE: usize = 8 << 10;

/// A compressed block of file data.
#[derive(Clone, Copy)]
pub struct CodedBlock {
    pub codec: Codec,
    pub position: u64,
    pub stored: u32,
    /// The most bytes that it may hold.
    pub most: usize,
}

pub struct Volume {
    pub region: Region,
    cache: Arc<BlockCache>,
    number: u32,
}

impl Volume {
    pub fn new(region: Region, cache: &Arc<BlockCache>) -> Self {
        Self { region, cache: cache.clone(), number: cache.new_volume() }
    }

    fn key(&self, content: Content, position: u64) -> Key {
        Key { volume: self.number, content, position }
    }

    fn key_of(&self, block: CodedBlock) -> Key {
        self.key(Content::Data { stored: block.stored }, block.position)
    }

    /// What `load` makes of `position`, in at most `bytes`.
    pub fn cached(
        &self,
        (content, position): (Content, u64),
        bytes: usize,
        load: impl FnOnce() -> Result<Block>,
    ) -> Result<Arc<Block>> {
        self.cache.get(self.key(content, position), bytes, load)
    }

    /// `position` is a multiple of [`PAGE`].
    pub fn page(&self, position: u64) -> Result<Arc<Block>> {
        self.cached((Content::Page, position), PAGE, || {
            let bytes = self.region.read_up_to(PAGE, position)?;
            Ok(Block { bytes, next: position + PAGE as u64 })
        })
    }

    pub fn decoded(&self, block: CodedBlock) -> Result<Arc<Block>> {
        self.cache.get(self.key_of(block), block.most, || {
            let mut stored = vec![0; block.stored as usize];
            self.region.read(&mut stored, block.position)?;
            Ok(Block { bytes: block.codec.decode(&stored, block.most)?, next: 0 })
        })
    }

    pub fn ready(&self, block: CodedBlock) -> Option<Arc<Block>> {
        self.cache.ready(self.key_of(block))
    }

    /// False if somebody has asked for the block before.
    pub fn claim(&self, block: CodedBlock) -> bool {
        self.cache.claim(self.key_of(block), block.most)
    }

    /// Decodes a block that was claimed, unless the cache has had to drop it since.
    pub fn decode_claimed(&self, block: CodedBlock) {
        if self.cache.has(self.key_of(block)) {
            // Whoever reads the block meets the error again.
            self.decoded(block).ok();
        }
    }
}
