//! The locks of the core, in one place so that a model checker can swap them.

#[cfg(not(all(test, feature = "shuttle")))]
pub use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

#[cfg(all(test, feature = "shuttle"))]
pub use crate::tests::races::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
