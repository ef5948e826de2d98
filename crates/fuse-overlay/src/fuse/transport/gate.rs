//! Coming to rest for an upgrade, on a kernel that cannot send requests again.
//!
//! Each request that was read has to be answered, and no thread may be left to read another.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::Transport;

/// A request may be waiting for others that nobody reads now, so they get their turn after this.
const ATTEMPT: Duration = Duration::from_millis(50);

/// Holds the threads that are about to read a request.
#[derive(Default)]
pub struct Gate {
    is_closed: AtomicBool,
    waiting: Mutex<usize>,
    opened: Condvar,
}

impl Gate {
    pub fn pass(&self) {
        if self.is_closed.load(SeqCst) {
            let mut waiting = self.waiting.lock();
            *waiting += 1;
            self.opened.wait_while(&mut waiting, |_| self.is_closed.load(SeqCst));
            *waiting -= 1;
        }
    }

    fn open(&self) {
        let _waiting = self.waiting.lock();
        self.is_closed.store(false, SeqCst);
        self.opened.notify_all();
    }
}

impl Transport {
    /// Closes the gate, and tells whether everything has come to rest behind it. If not, requests
    /// are served again for a while. `is_idle` says whether all that were read are answered.
    pub fn try_to_rest(&self, is_idle: impl Fn() -> bool, wake_a_reader: impl Fn()) -> bool {
        let deadline = Instant::now() + ATTEMPT;
        self.gate.is_closed.store(true, SeqCst);
        while Instant::now() < deadline {
            self.held.release_all();
            let waiting = *self.gate.waiting.lock();
            if !self.readers.are_all_among(waiting) {
                wake_a_reader();
            } else if is_idle() && self.held.is_empty() {
                return true;
            }
            std::thread::sleep(ATTEMPT / 25);
        }
        self.gate.open();
        std::thread::sleep(ATTEMPT);
        false
    }
}
