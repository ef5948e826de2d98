//! The locks of the core, in one place so that a model checker can swap them, and a counter.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

#[cfg(not(all(test, feature = "shuttle")))]
pub use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

#[cfg(all(test, feature = "shuttle"))]
pub use crate::tests::races::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

/// Counts things that are under way.
#[derive(Default)]
pub struct Counter(Arc<AtomicUsize>);

/// Is counted for as long as it lives.
pub struct Counted(Arc<AtomicUsize>);

impl Counter {
    pub fn get(&self) -> usize {
        self.0.load(SeqCst)
    }

    pub fn add(&self) -> Counted {
        self.0.fetch_add(1, SeqCst);
        Counted(self.0.clone())
    }

    /// `None` if `limit` are counted already.
    pub fn add_below(&self, limit: usize) -> Option<Counted> {
        self.0.fetch_update(SeqCst, SeqCst, |count| (count < limit).then_some(count + 1)).ok()?;
        Some(Counted(self.0.clone()))
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
