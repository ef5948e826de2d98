//! The locks of the core, in one place so that a model checker can swap them.

pub use parking_lot::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
