//! The blocks that were decoded last. All archives of a mount share one cache, which bounds their memory.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use foldhash::fast::RandomState;
use lru::LruCache;
use parking_lot::Mutex;

use crate::fault::Result;

/// For metadata, and again for data.
const BUDGET: usize = 8 << 20;
/// No block counts for more, so that 32 of any size fit.
const HEAVIEST: usize = BUDGET / 32;
/// What a block costs besides its bytes.
const OVERHEAD: usize = 256;

pub struct Block {
    pub bytes: Vec<u8>,
    /// Where the next block of its table starts.
    pub next: u64,
}

/// What a block is, for one position may be read in several ways.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Content {
    /// Bytes as they are in the file.
    Page,
    Metadata,
    /// Worked out from an inode, to find a place in it quickly.
    Landmarks,
    Data {
        stored: u32,
    },
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub volume: u32,
    pub content: Content,
    pub position: u64,
}

/// Readers that race wait for the one that fills it.
type Slot = Arc<OnceLock<Result<Arc<Block>>>>;

struct Shelf {
    slots: LruCache<Key, (Slot, usize), RandomState>,
    weight: usize,
}

impl Default for Shelf {
    fn default() -> Self {
        Self { slots: LruCache::unbounded_with_hasher(RandomState::default()), weight: 0 }
    }
}

impl Shelf {
    fn add(&mut self, key: Key, bytes: usize) -> Slot {
        let most = if matches!(key.content, Content::Data { .. }) { HEAVIEST } else { BUDGET / 2 };
        let (slot, weight) = (Slot::default(), (bytes + OVERHEAD).min(most));
        self.slots.put(key, (slot.clone(), weight));
        self.weight += weight;
        while self.weight > BUDGET
            && let Some((_, (_, weight))) = self.slots.pop_lru()
        {
            self.weight -= weight;
        }
        slot
    }
}

#[derive(Default)]
pub struct BlockCache {
    metadata: Mutex<Shelf>,
    data: Mutex<Shelf>,
    volumes: AtomicU32,
}

impl BlockCache {
    pub(crate) fn new_volume(&self) -> u32 {
        self.volumes.fetch_add(1, Relaxed)
    }

    fn shelf(&self, key: Key) -> &Mutex<Shelf> {
        if matches!(key.content, Content::Data { .. }) { &self.data } else { &self.metadata }
    }

    /// The block, which `load` makes if nobody has. It has at most `bytes`. A failure is not kept.
    pub(crate) fn get(
        &self,
        key: Key,
        bytes: usize,
        load: impl FnOnce() -> Result<Block>,
    ) -> Result<Arc<Block>> {
        let mut shelf = self.shelf(key).lock();
        let slot = shelf.slots.get(&key).map(|(slot, _)| slot.clone());
        let slot = slot.unwrap_or_else(|| shelf.add(key, bytes));
        drop(shelf);
        slot.get_or_init(|| load().map(Arc::new)).clone().inspect_err(|_| {
            let mut shelf = self.shelf(key).lock();
            shelf.weight -= shelf.slots.pop(&key).map_or(0, |(_, weight)| weight);
        })
    }

    /// The block, if that takes no wait.
    pub(crate) fn ready(&self, key: Key) -> Option<Arc<Block>> {
        self.shelf(key).lock().slots.get(&key)?.0.get()?.clone().ok()
    }

    /// Makes room for the block. False if somebody has asked for it before.
    pub(crate) fn claim(&self, key: Key, bytes: usize) -> bool {
        let mut shelf = self.shelf(key).lock();
        let is_new = !shelf.slots.contains(&key);
        is_new.then(|| shelf.add(key, bytes)).is_some()
    }

    pub(crate) fn has(&self, key: Key) -> bool {
        self.shelf(key).lock().slots.contains(&key)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::fault::Fault;

    fn data(position: u64) -> Key {
        Key { volume: 0, content: Content::Data { stored: 1 }, position }
    }

    fn block() -> Result<Block> {
        Ok(Block { bytes: Vec::new(), next: 0 })
    }

    #[test]
    fn readers_that_race_decode_a_block_once() {
        let (cache, loads, start) = (BlockCache::default(), AtomicU32::new(0), Barrier::new(8));
        let read = || {
            start.wait();
            let load = || {
                loads.fetch_add(1, Relaxed);
                std::thread::sleep(std::time::Duration::from_millis(20));
                block()
            };
            cache.get(data(0), 1, load).unwrap();
        };
        std::thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(read))));
        assert_eq!(loads.into_inner(), 1);
    }

    #[test]
    fn it_keeps_its_budget_and_no_failure() {
        let cache = BlockCache::default();
        (0..1000).for_each(|at| drop(cache.get(data(at), 1 << 20, block)));
        assert_eq!((0..1000).filter(|&at| cache.has(data(at))).count(), 32);
        assert!(cache.get(data(0), 1, || Err(Fault::Changed)).is_err());
        assert!(cache.get(data(0), 1, block).is_ok());
    }
}
