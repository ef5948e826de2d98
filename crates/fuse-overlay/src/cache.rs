//! A bounded cache of things that can be made again: descriptors and listings.

use std::time::{Duration, Instant};

use foldhash::fast::RandomState;
use lru::LruCache;
use parking_lot::Mutex;
use smallvec::SmallVec;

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

struct Entry<T> {
    value: T,
    weight: usize,
    /// Until when it counts as being in use.
    needed_until: Option<Instant>,
}

struct Shard<T> {
    entries: LruCache<Key, Entry<T>, RandomState>,
    /// Of `entries`.
    weight: usize,
    /// The entries that were evicted while they were in use.
    spared: Vec<(Key, Entry<T>)>,
}

impl<T> Shard<T> {
    fn new() -> Self {
        let entries = LruCache::unbounded_with_hasher(RandomState::default());
        Self { entries, weight: 0, spared: Vec::new() }
    }

    fn remove(&mut self, key: Key) -> Option<Entry<T>> {
        let counted = self.entries.pop(&key).inspect(|entry| self.weight -= entry.weight);
        counted.or_else(|| Some(self.spared.extract_if(.., |it| it.0 == key).next()?.1))
    }
}

/// Evicts the least recently used, and drops what it evicts outside its locks.
pub struct Cache<T> {
    shards: Box<[Mutex<Shard<T>>]>,
    shard_capacity: usize,
    /// For each unit of its weight, an entry counts as being in use for this long after a use.
    grace: Option<Duration>,
}

impl<T: Clone> Cache<T> {
    pub fn new(capacity: usize, shards: usize) -> Self {
        let shard = |_| Mutex::new(Shard::new());
        Self {
            shards: (0..shards).map(shard).collect(),
            shard_capacity: capacity / shards,
            grace: None,
        }
    }

    /// Keeps what is in use, whatever its weight. With a `grace` far above the time that it takes to
    /// make an entry again, no pattern of use spends much time on that.
    pub fn sparing(self, grace: Duration) -> Self {
        Self { grace: Some(grace), ..self }
    }

    fn shard(&self, key: Key) -> &Mutex<Shard<T>> {
        let mixed = (key.0 as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        &self.shards[mixed as usize % self.shards.len()]
    }

    fn needed_until(&self, weight: usize) -> Option<Instant> {
        self.grace.map(|grace| Instant::now() + grace * weight.try_into().unwrap_or(u32::MAX))
    }

    pub fn get(&self, key: Key) -> Option<T> {
        let Shard { entries, spared, .. } = &mut *self.shard(key).lock();
        let entry = entries.get_mut(&key);
        let entry =
            entry.or_else(|| spared.iter_mut().find(|it| it.0 == key).map(|it| &mut it.1))?;
        entry.needed_until = self.needed_until(entry.weight);
        Some(entry.value.clone())
    }

    /// The newest entry always stays, however heavy.
    pub fn insert(&self, key: Key, value: T, weight: usize) {
        drop(self.replace(key, value, weight));
    }

    /// Like [`Self::insert`], and returns what has had to go, for a caller who holds a lock.
    pub fn replace(&self, key: Key, value: T, weight: usize) -> impl Sized + use<T> {
        let mut evicted = SmallVec::<[_; 1]>::new();
        let mut shard = self.shard(key).lock();
        let replaced = shard.remove(key);
        shard.weight += weight;
        shard.entries.put(key, Entry { value, weight, needed_until: self.needed_until(weight) });
        while shard.weight > self.shard_capacity
            && shard.entries.len() > 1
            && let Some(oldest) = shard.entries.pop_lru()
        {
            shard.weight -= oldest.1.weight;
            if self.grace.is_some() { shard.spared.push(oldest) } else { evicted.push(oldest) }
        }
        let is_idle = |entry: &Entry<T>| entry.needed_until < Some(Instant::now());
        evicted.extend(shard.spared.extract_if(.., |(_, entry)| is_idle(entry)));
        (replaced, evicted)
    }

    pub fn remove(&self, key: Key) -> Option<T> {
        self.shard(key).lock().remove(key).map(|entry| entry.value)
    }

    /// Nobody else can look for `key` until `then` has its value. What that returns is dropped afterwards.
    pub fn remove_then<U>(&self, key: Key, then: impl FnOnce(T) -> U) {
        let mut shard = self.shard(key).lock();
        let outcome = shard.remove(key).map(|entry| then(entry.value));
        drop(shard);
        drop(outcome);
    }

    pub fn retain(&self, keep: impl Fn(&T) -> bool) {
        for shard in &self.shards {
            let all: Vec<_> =
                shard.lock().entries.iter().map(|(key, it)| (*key, it.value.clone())).collect();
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

#[test]
fn what_is_in_use_stays_whatever_its_weight() {
    let owners = [0_u64; 3];
    let [heavy, light, idle] = owners.each_ref().map(Key::of);
    let cache = Cache::new(100, 1).sparing(Duration::from_secs(1));
    cache.insert(idle, "idle", 0);
    cache.insert(heavy, "heavy", 1000);
    cache.insert(light, "light", 10);
    assert_eq!(
        [heavy, light, idle].map(|key| cache.get(key)),
        [Some("heavy"), Some("light"), None]
    );
    assert_eq!((cache.remove(heavy), cache.get(heavy)), (Some("heavy"), None));
}
