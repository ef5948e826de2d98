//! The budget of descriptors: a cache that evicts, and a count of those that must stay open.

use std::sync::Arc;

use layer::Inode;

use crate::cache::{Cache, Key};
use crate::sync::{Counted, Counter};
use crate::sys::{Errno, Handle, Result};

/// Kept free for requests in progress, the flusher and the control socket.
pub const RESERVE: u64 = 96;
/// More would buy little, and each costs kernel memory in every mount.
const MOST_FOR_LONG: usize = 900;
/// A dirty file is likely to be changed again or deleted, and the flusher needs it too. The kernel
/// keeps its inode anyway.
const MOST_DIRTY: usize = 3000;
pub const MOST: u64 = (MOST_FOR_LONG + MOST_DIRTY) as u64;

/// Whether to keep a directory that was opened on the way to one `distance` levels below it. Keeping
/// all would fill the cache, and with these few the way back up takes a few opens for each level.
pub fn is_waypoint(distance: usize) -> bool {
    distance <= 8 || distance.is_power_of_two()
}

#[derive(Clone)]
enum Open {
    Upper(Arc<Handle>),
    Lower(Arc<dyn Inode>),
}

pub struct Descriptors {
    cache: Cache<Open>,
    dirty: Cache<Arc<Handle>>,
    has_room_for_dirty: bool,
    pins: Counter,
    most_pins: usize,
    /// How many there may be where nothing else will do. A restart needs descriptors too.
    most_pins_in_need: usize,
}

/// The right to keep one descriptor open outside the cache.
pub type Pin = Counted;

impl Descriptors {
    /// `available` is what the process may open besides its layers and the [`RESERVE`].
    pub fn new(available: usize) -> Self {
        let budget = available.min(MOST_FOR_LONG);
        let dirty = ((available - budget) / 2).min(MOST_DIRTY);
        let (most_pins, shards) = (budget / 3, (budget / 100).clamp(1, 8));
        Self {
            cache: Cache::new(budget - most_pins, shards),
            dirty: Cache::new(dirty, 1),
            has_room_for_dirty: dirty >= budget,
            pins: Counter::default(),
            most_pins,
            most_pins_in_need: most_pins + (available - budget - dirty) + RESERVE as usize / 4,
        }
    }

    pub fn get(&self, key: Key) -> Option<Arc<Handle>> {
        self.dirty.get(key).or_else(|| {
            if let Open::Upper(handle) = self.cache.get(key)? { Some(handle) } else { None }
        })
    }

    pub fn get_lower(&self, key: Key) -> Option<Arc<dyn Inode>> {
        if let Open::Lower(inode) = self.cache.get(key)? { Some(inode) } else { None }
    }

    pub fn keep(&self, key: Key, handle: impl Into<Arc<Handle>>) -> Arc<Handle> {
        let handle = handle.into();
        self.cache.insert(key, Open::Upper(handle.clone()), 1);
        handle
    }

    /// For a file that the writeback tracker is about to hear of, and is going to [settle](Self::settle).
    pub fn keep_dirty(&self, key: Key, handle: Arc<Handle>) {
        match self.has_room_for_dirty {
            true => self.dirty.insert(key, handle, 1),
            false => drop(self.keep(key, handle)),
        }
    }

    /// The file is durable, so it has to share the cache with all others.
    pub fn settle(&self, key: Key) {
        self.dirty.remove_then(key, |handle| self.cache.replace(key, Open::Upper(handle), 1));
    }

    pub fn keep_lower(&self, key: Key, inode: Arc<dyn Inode>) -> Arc<dyn Inode> {
        self.cache.insert(key, Open::Lower(inode.clone()), 1);
        inode
    }

    /// The file is closed when the result is dropped, unless others have it too.
    pub fn remove(&self, key: Key) -> impl Send + use<> {
        // In this order, one that is being settled is found in either.
        (self.dirty.remove(key), self.cache.remove(key))
    }

    /// Leaves only directories open.
    pub fn close_files(&self) {
        self.dirty.clear();
        self.cache.retain(|open| {
            let stat = match open {
                Open::Upper(handle) => handle.place().stat_cached(),
                Open::Lower(inode) => inode.stat_cached(),
            };
            stat.is_ok_and(|stat| stat.is_dir())
        });
    }

    /// Closes the lower files that are on any other filesystem than `device`.
    pub fn keep_only(&self, device: Option<u64>) {
        self.cache.retain(|open| match open {
            Open::Upper(_) => true,
            Open::Lower(inode) => inode.stat_cached().is_ok_and(|it| Some(it.dev) == device),
        });
    }

    pub fn clear(&self) {
        self.dirty.clear();
        self.cache.clear();
    }

    /// Runs `open`, and once more with the cache emptied if the process is out of descriptors.
    pub fn opening<T>(&self, open: impl Fn() -> Result<T>) -> Result<T> {
        open().or_else(|errno| match errno {
            Errno::MFILE | Errno::NFILE => {
                self.clear();
                open()
            }
            _ => Err(errno),
        })
    }

    pub fn pin(&self) -> Option<Pin> {
        self.pins.add_below(self.most_pins)
    }

    pub fn pin_in_need(&self) -> Option<Pin> {
        self.pins.add_below(self.most_pins_in_need)
    }

    /// Counts a descriptor that is open already, and has to stay so.
    pub fn pin_anyway(&self) -> Pin {
        self.pins.add()
    }
}
