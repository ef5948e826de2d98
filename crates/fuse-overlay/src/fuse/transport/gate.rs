//! Stopping for an upgrade, at a moment when no request is half done.
//!
//! Where the kernel can send requests again, it is enough that none is at work on the layers.
//! Elsewhere each that was read has to be answered, and no thread may be left to read another.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use super::Server;
use crate::sys;

/// A request may be waiting for others that nobody reads now, so they get their turn after this.
const ATTEMPT: Duration = Duration::from_millis(50);
const PATIENCE: Duration = Duration::from_secs(20);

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

impl Server {
    /// After success the process has to exit. After an error it serves as before.
    pub fn stop(&self) -> io::Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !self.can_resend() && !self.finish_requests() {
            self.shared.gate.open();
            if Instant::now() > deadline || self.has_ended() {
                return Err(io::Error::other(
                    "before Linux 6.9 that needs a quiet moment, and a mount that is still attached",
                ));
            }
            std::thread::sleep(ATTEMPT);
        }
        self.shared.overlay.tree.stop();
        Ok(())
    }

    /// Closes the gate, and tells whether everything has come to rest behind it.
    fn finish_requests(&self) -> bool {
        let (shared, deadline) = (&self.shared, Instant::now() + ATTEMPT);
        shared.gate.is_closed.store(true, SeqCst);
        while Instant::now() < deadline {
            shared.held.release_all();
            let waiting = *shared.gate.waiting.lock();
            if !shared.readers.are_all_among(waiting) {
                self.wake_a_reader();
            } else if shared.attempts.is_idle() && shared.held.is_empty() {
                return true;
            }
            std::thread::sleep(ATTEMPT / 25);
        }
        false
    }

    /// Only a request gets a thread out of its read. One that nobody reads is left to the successor.
    fn wake_a_reader(&self) {
        let Some((root, device)) = self.mounted.clone() else { return };
        let ask = move || sys::on_own_mount(&root, device, |root| root.statvfs().map(drop));
        if let Err(error) = std::thread::Builder::new().spawn(ask) {
            log::debug!("cannot wake a reader: {error}");
        }
    }
}
