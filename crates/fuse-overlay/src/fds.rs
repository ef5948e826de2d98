//! The budget of descriptors: a cache that evicts, and a count of those that must stay open.

use std::sync::Arc;

use layer::Inode;

use crate::cache::{Cache, Key};
use crate::sync::{Counted, Counter};
use crate::sys::{Errno, Handle, Result};

/// Kept free for requests in progress, the flusher and the control socket.
pub const RESERVE: u64 = 96;
/// More would buy little, and each costs kernel memory in every mount.
pub const MOST: u64 = 900;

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
        let budget = available.min(MOST as usize);
        let (most_pins, shards) = (budget / 3, (budget / 100).clamp(1, 8));
        Self {
            cache: Cache::new(budget - most_pins, shards),
            pins: Counter::default(),
            most_pins,
            most_pins_in_need: most_pins + (available - budget) + RESERVE as usize / 4,
        }
    }

    pub fn get(&self, key: Key) -> Option<Arc<Handle>> {
        if let Open::Upper(handle) = self.cache.get(key)? { Some(handle) } else { None }
    }

    pub fn get_lower(&self, key: Key) -> Option<Arc<dyn Inode>> {
        if let Open::Lower(inode) = self.cache.get(key)? { Some(inode) } else { None }
    }

    pub fn keep(&self, key: Key, handle: impl Into<Arc<Handle>>) -> Arc<Handle> {
        let handle = handle.into();
        self.cache.insert(key, Open::Upper(handle.clone()), 1);
        handle
    }

    pub fn keep_lower(&self, key: Key, inode: Arc<dyn Inode>) -> Arc<dyn Inode> {
        self.cache.insert(key, Open::Lower(inode.clone()), 1);
        inode
    }

    /// The file is closed when the result is dropped, unless others have it too.
    pub fn remove(&self, key: Key) -> impl Send + use<> {
        self.cache.remove(key)
    }

    /// Closes the lower files that are on any other filesystem than `device`.
    pub fn keep_only(&self, device: Option<u64>) {
        self.cache.retain(|open| match open {
            Open::Upper(_) => true,
            Open::Lower(inode) => inode.stat_cached().is_ok_and(|it| Some(it.dev) == device),
        });
    }

    pub fn clear(&self) {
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
