//! Whether one thread is making all the requests. It waits for each reply, so a second reader would have
//! nothing to read, and handing a request to another thread would only cost two wake-ups.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Several programs that are at work take turns sooner than this.
const IN_A_ROW: u32 = 4;

#[derive(Default)]
pub struct Callers {
    last: AtomicU32,
    repeats: AtomicU32,
}

impl Callers {
    /// `caller` is the thread that waits for this reply alone, or 0.
    pub fn note(&self, caller: u32) {
        let is_same = caller != 0 && self.last.load(Relaxed) == caller;
        self.last.store(caller, Relaxed);
        self.repeats
            .store(if is_same { IN_A_ROW.min(self.repeats.load(Relaxed) + 1) } else { 0 }, Relaxed);
    }

    pub fn is_one(&self) -> bool {
        self.repeats.load(Relaxed) == IN_A_ROW
    }
}
