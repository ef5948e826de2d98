//! What the workdir holds besides the files that are in use. The cap counts it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

#[derive(Default)]
pub struct Overhead {
    /// The space of the old file that each record keeps, and the sum. A leaf.
    replaced: Mutex<(HashMap<u32, u64>, u64)>,
    pub baseline_bytes: AtomicU64,
}

impl Overhead {
    pub fn add_replaced(&self, record: u32, bytes: u64) {
        let (files, sum) = &mut *self.replaced.lock();
        *sum = *sum + bytes - files.insert(record, bytes).unwrap_or(0);
    }

    pub fn remove_replaced(&self, record: u32) {
        let (files, sum) = &mut *self.replaced.lock();
        *sum -= files.remove(&record).unwrap_or(0);
    }

    /// The bytes and the number of the files that renames have replaced.
    pub fn replaced(&self) -> (u64, usize) {
        let (files, sum) = &*self.replaced.lock();
        (*sum, files.len())
    }

    /// Rounded down, so that a few records cost nothing.
    pub fn baseline_in_blocks_of(&self, block: u64) -> u64 {
        self.baseline_bytes.load(Relaxed) / block * block
    }
}
