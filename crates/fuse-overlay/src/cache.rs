//! A bounded cache of things that can be made again: descriptors and listings.

use foldhash::fast::RandomState;
use lru::LruCache;
use parking_lot::Mutex;

/// Names an entry by the address of its owner, who removes it when dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(usize);

impl Key {
    pub fn of<T>(owner: &T) -> Self {
        Self(std::ptr::from_ref(owner).addr())
    }

    /// Another key for the same owner. Owners are aligned, so it is nobody else's.
    pub fn second(self) -> Self {
        Self(self.0 | 1)
    }
}

struct Shard<T> {
    entries: LruCache<Key, (T, usize), RandomState>,
    weight: usize,
}

impl<T> Shard<T> {
    fn new() -> Self {
        Self { entries: LruCache::unbounded_with_hasher(RandomState::default()), weight: 0 }
    }
}

/// Evicts the least recently used, and drops what it evicts outside its locks.
pub struct Cache<T> {
    shards: Box<[Mutex<Shard<T>>]>,
    shard_capacity: usize,
}

impl<T: Clone> Cache<T> {
    pub fn new(capacity: usize, shards: usize) -> Self {
        let shard = |_| Mutex::new(Shard::new());
        Self { shards: (0..shards).map(shard).collect(), shard_capacity: capacity / shards }
    }

    fn shard(&self, key: Key) -> &Mutex<Shard<T>> {
        let mixed = (key.0 as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        &self.shards[mixed as usize % self.shards.len()]
    }

    pub fn get(&self, key: Key) -> Option<T> {
        self.shard(key).lock().entries.get(&key).map(|(value, _)| value.clone())
    }

    /// The newest entry always stays, however heavy.
    pub fn insert(&self, key: Key, value: T, weight: usize) {
        let mut evicted = Vec::new();
        let mut shard = self.shard(key).lock();
        shard.weight += weight;
        let mut next = shard.entries.put(key, (value, weight));
        loop {
            if let Some((value, weight)) = next {
                shard.weight -= weight;
                evicted.push(value);
            }
            if shard.weight <= self.shard_capacity || shard.entries.len() <= 1 {
                break;
            }
            next = shard.entries.pop_lru().map(|(_, entry)| entry);
        }
        drop(shard);
    }

    pub fn remove(&self, key: Key) -> Option<T> {
        let mut shard = self.shard(key).lock();
        let (value, weight) = shard.entries.pop(&key)?;
        shard.weight -= weight;
        Some(value)
    }

    pub fn retain(&self, keep: impl Fn(&T) -> bool) {
        for shard in &self.shards {
            let all: Vec<_> =
                shard.lock().entries.iter().map(|(key, it)| (*key, it.0.clone())).collect();
            all.iter()
                .filter(|(_, value)| !keep(value))
                .for_each(|(key, _)| drop(self.remove(*key)));
        }
    }

    pub fn clear(&self) {
        for shard in &self.shards {
            let old = std::mem::replace(&mut *shard.lock(), Shard::new());
            drop(old);
        }
    }
}
