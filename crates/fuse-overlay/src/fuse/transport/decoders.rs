//! Threads that decompress, for a READ or ahead of one. Their number bounds the memory that this takes.

use layer::DecodingJob;

use super::pool::Pool;
use crate::sync::Counter;

/// Some may be waiting for the disk.
const FEWEST_THREADS: usize = 4;
const MOST_THREADS: usize = 16;

pub struct Decoders {
    pub pool: Pool,
    ahead: Counter,
    /// A READ that comes to the pool waits behind no more guesses than this.
    most_ahead: usize,
}

impl Decoders {
    pub fn new(processors: usize) -> Self {
        let threads = processors.clamp(FEWEST_THREADS, MOST_THREADS);
        let most_ahead = if processors > 1 { threads } else { 0 };
        Self { pool: Pool::of(threads), ahead: Counter::default(), most_ahead }
    }

    /// Starts the `jobs`, unless enough are under way.
    pub fn run_ahead(&self, jobs: impl FnOnce() -> Vec<DecodingJob>) {
        if self.ahead.get() >= self.most_ahead {
            return;
        }
        for job in jobs() {
            let counted = self.ahead.add();
            self.pool.run(move || {
                job();
                drop(counted);
            });
        }
    }
}
