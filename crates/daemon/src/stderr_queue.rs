//! A server's log on stderr, which a thread of its own writes.
//!
//! Stderr may be a pipe whose reader waits for a request. So may a writer that holds the pipe's
//! lock, as `cat` does in sendfile(2).

use std::collections::VecDeque;
use std::thread::Builder;
use std::time::Duration;

use host::OrLog;
use log::Level;
use parking_lot::{Condvar, Mutex, MutexGuard};
use terminal::output;

use crate::settings::Stop;

/// Further lines are only counted.
const MOST_LINES: usize = 100_000;
/// How long a reader that has stalled can put off an exit or an upgrade.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Queue {
    lines: VecDeque<(Level, String)>,
    dropped: u64,
    is_writing: bool,
}

/// `None` while there is no [`Writer`].
static QUEUE: Mutex<Option<Queue>> = Mutex::new(None);
static CHANGED: Condvar = Condvar::new();

/// Dropping it waits for the lines to be written.
pub struct Writer(Option<Duration>);

impl Writer {
    pub fn start(stop: Stop) -> Option<Self> {
        Builder::new().name("log".into()).spawn(write_queued).or_log("start the log's thread")?;
        *QUEUE.lock() = Some(Queue::default());
        // The warnings of a run are part of its output, which waits for a pager.
        Some(Self((stop == Stop::OnSignal).then_some(PATIENCE)))
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        wait_until_written(self.0).take();
    }
}

/// For a server that leaves without dropping its [`Writer`].
pub fn flush() {
    drop(wait_until_written(Some(PATIENCE)));
}

fn wait_until_written(limit: Option<Duration>) -> MutexGuard<'static, Option<Queue>> {
    let is_busy = |it: &mut Option<Queue>| {
        it.as_ref().is_some_and(|it| it.is_writing || !it.lines.is_empty())
    };
    let mut queue = QUEUE.lock();
    CHANGED.wait_while_for(&mut queue, is_busy, limit.unwrap_or(Duration::MAX));
    queue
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
    CHANGED.notify_all();
}

fn write_queued() {
    let mut guard = QUEUE.lock();
    loop {
        let Some(queue) = guard.as_mut().filter(|queue| !queue.lines.is_empty()) else {
            CHANGED.notify_all();
            CHANGED.wait(&mut guard);
            continue;
        };
        let Queue { lines, dropped, .. } =
            std::mem::replace(queue, Queue { is_writing: true, ..Queue::default() });
        MutexGuard::unlocked(&mut guard, || {
            lines.iter().for_each(|(level, message)| print(*level, message));
            if dropped > 0 {
                output::warn(format!("stderr was not read in time; lines lost: {dropped}"));
            }
        });
        guard.iter_mut().for_each(|queue| queue.is_writing = false);
    }
}

fn print(level: Level, message: &str) {
    match level {
        Level::Error => output::error(message),
        Level::Warn => output::warn(message),
        _ => output::note(message),
    }
}
