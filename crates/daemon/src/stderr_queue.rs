//! A server's log on stderr, which a thread of its own writes.
//!
//! Stderr may be a pipe whose reader waits for a request. So may a writer that holds the pipe's
//! lock, as `cat` does in sendfile(2).

use std::collections::VecDeque;
use std::thread::{Builder, JoinHandle};

use host::OrLog;
use log::Level;
use parking_lot::{Condvar, Mutex};
use terminal::output;

/// Further lines are only counted.
const MOST_LINES: usize = 100_000;

#[derive(Default)]
struct Queue {
    lines: VecDeque<(Level, String)>,
    dropped: u64,
    is_closing: bool,
}

/// `None` while there is no [`Writer`].
static QUEUE: Mutex<Option<Queue>> = Mutex::new(None);
static CHANGED: Condvar = Condvar::new();

/// Dropping it waits until all lines are written.
pub struct Writer(Option<JoinHandle<()>>);

impl Writer {
    pub fn start() -> Option<Self> {
        let mut queue = QUEUE.lock();
        let thread = Builder::new().name("log".into()).spawn(write_queued);
        *queue = thread.is_ok().then(Queue::default);
        drop(queue);
        thread.or_log("start the log's thread").map(|thread| Self(Some(thread)))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        QUEUE.lock().iter_mut().for_each(|queue| queue.is_closing = true);
        CHANGED.notify_one();
        // A panic has been printed already.
        self.0.take().map(JoinHandle::join);
    }
}

pub fn write(level: Level, message: String) {
    let mut queue = QUEUE.lock();
    match &mut *queue {
        Some(queue) if queue.lines.len() >= MOST_LINES => queue.dropped += 1,
        Some(queue) => queue.lines.push_back((level, message)),
        None => {
            drop(queue);
            return print(level, &message);
        }
    }
    CHANGED.notify_one();
}

fn write_queued() {
    let mut guard = QUEUE.lock();
    while let Some(queue) = &mut *guard {
        let (lines, dropped) =
            (std::mem::take(&mut queue.lines), std::mem::take(&mut queue.dropped));
        match lines.is_empty() {
            true if queue.is_closing => *guard = None,
            true => CHANGED.wait(&mut guard),
            false => parking_lot::MutexGuard::unlocked(&mut guard, || {
                lines.iter().for_each(|(level, message)| print(*level, message));
                if dropped > 0 {
                    output::warn(format!("stderr was not read in time; lines lost: {dropped}"));
                }
            }),
        }
    }
}

fn print(level: Level, message: &str) {
    match level {
        Level::Error => output::error(message),
        Level::Warn => output::warn(message),
        _ => output::note(message),
    }
}
