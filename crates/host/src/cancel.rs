//! Ending a long job that only reads, once nobody waits for it any more.
//!
//! A job runs on one thread and through many layers of code, so the thread holds the question.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use rustix::io::Errno;

const INTERVAL: Duration = Duration::from_millis(20);

struct Watch {
    is_unwanted: Box<dyn Fn() -> bool>,
    due: Instant,
}

thread_local!(static WATCH: RefCell<Option<Watch>> = const { RefCell::new(None) });

/// Runs `job`, in which [`check`] fails once `is_unwanted`.
pub fn when<T>(is_unwanted: impl Fn() -> bool + 'static, job: impl FnOnce() -> T) -> T {
    WATCH.set(Some(Watch { is_unwanted: Box::new(is_unwanted), due: Instant::now() + INTERVAL }));
    let outcome = job();
    WATCH.set(None);
    outcome
}

/// ECANCELED if the job is to end. It is cheap enough for each turn of a loop.
pub fn check() -> Result<(), Errno> {
    WATCH.with_borrow_mut(|watch| match watch {
        Some(watch) if watch.due <= Instant::now() => match (watch.is_unwanted)() {
            true => Err(Errno::CANCELED),
            false => {
                watch.due = Instant::now() + INTERVAL;
                Ok(())
            }
        },
        _ => Ok(()),
    })
}
