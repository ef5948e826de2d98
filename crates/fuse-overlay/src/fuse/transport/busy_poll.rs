//! Busy polling for a moment after a reply. Much of a request's cost is waking the thread that
//! serves it, and a program that has just been answered is likely to ask again.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::readers::Readers;

/// How long a look at the machine's load is believed.
const LOAD_VALID_FOR: Duration = Duration::from_millis(2);
/// After polling in vain this often in a row, only one reply in 2^this is followed by a poll.
const MOST_MISSES: u32 = 7;
/// One program leaves no queue but for a RELEASE or FORGET. This many waiting in a row means more.
const BACKLOG: u32 = 4;
/// All threads then read for at least this long.
const ALL_NEEDED_FOR: Duration = Duration::from_millis(5);

/// Makes polling rarer while it finds no request.
#[derive(Default)]
struct Backoff {
    misses: u32,
    replies_to_skip: u32,
}

impl Backoff {
    fn wants_to_poll(&mut self) -> bool {
        let skips = self.replies_to_skip;
        self.replies_to_skip = skips.saturating_sub(1);
        skips == 0
    }

    fn record(&mut self, found_request: bool) {
        self.misses = if found_request { 0 } else { (self.misses + 1).min(MOST_MISSES) };
        // One miss is a program that had something else to do.
        self.replies_to_skip = (1 << self.misses) / 4;
    }
}

struct Poller {
    device: OwnedFd,
    loadavg: File,
    processors: u32,
    backoff: Backoff,
    has_spare_processor: bool,
    load_read_at: Instant,
    found_waiting: u32,
    all_needed_until: Instant,
}

/// The fourth field of /proc/loadavg starts with the number of threads that want to run.
fn runnable_threads(loadavg: &[u8]) -> Option<u32> {
    str::from_utf8(loadavg).ok()?.split(' ').nth(3)?.split_once('/')?.0.parse().ok()
}

impl Poller {
    fn has_spare_processor(&mut self, now: Instant) -> bool {
        if now > self.load_read_at + LOAD_VALID_FOR {
            let mut text = [0; 128];
            let runnable =
                self.loadavg.read_at(&mut text, 0).ok().and_then(|n| runnable_threads(&text[..n]));
            // The count includes this thread and the program that it has just woken.
            self.has_spare_processor = runnable.is_some_and(|count| count <= self.processors);
            self.load_read_at = now;
        }
        self.has_spare_processor
    }

    fn has_request(&self) -> bool {
        poll(&mut [PollFd::new(&self.device, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
    }

    fn poll_until(&mut self, deadline: Instant) {
        let mut found_request = self.has_request();
        self.found_waiting = if found_request { self.found_waiting.saturating_add(1) } else { 0 };
        while !found_request && Instant::now() < deadline {
            // The program that we have just woken may be waiting for this very processor.
            std::thread::yield_now();
            found_request = self.has_request();
        }
        self.backoff.record(found_request);
    }
}

pub struct BusyPoll {
    /// Locked by the one thread that polls.
    poller: Option<Mutex<Poller>>,
    longest: Duration,
    all_needed: AtomicBool,
}

impl BusyPoll {
    pub fn new(device: &OwnedFd, longest: Duration, processors: u32) -> Self {
        let poller = || {
            Some(Mutex::new(Poller {
                device: device.try_clone().ok()?,
                loadavg: File::open("/proc/loadavg").ok()?,
                processors,
                backoff: Backoff::default(),
                has_spare_processor: false,
                load_read_at: Instant::now(),
                found_waiting: 0,
                all_needed_until: Instant::now(),
            }))
        };
        let poller = (processors > 1 && !longest.is_zero()).then(poller).flatten();
        Self { poller, longest, all_needed: false.into() }
    }

    /// Whether requests have queued up lately, while there was a processor for another thread.
    pub fn all_needed(&self) -> bool {
        self.all_needed.load(Relaxed)
    }

    /// Whether no request waits, and nobody else wants this processor.
    pub fn is_idle(&self) -> bool {
        let Some(mut poller) = self.poller.as_ref().and_then(Mutex::try_lock) else { return false };
        poller.has_spare_processor(Instant::now()) && {
            // The program that we have just woken may be waiting for this very processor.
            std::thread::yield_now();
            !poller.has_request()
        }
    }

    /// To be called by a thread that is about to read the next request.
    pub fn before_reading(&self, readers: &Readers, has_one_caller: bool) {
        let Some(mut poller) = self.poller.as_ref().and_then(Mutex::try_lock) else { return };
        let now = Instant::now();
        if poller.has_spare_processor(now) && poller.backoff.wants_to_poll() {
            poller.poll_until(now + self.longest);
        }
        if has_one_caller {
            poller.found_waiting = 0;
        } else if poller.found_waiting >= BACKLOG {
            (poller.found_waiting, poller.all_needed_until) = (0, now + ALL_NEEDED_FOR);
            readers.recall_all();
        }
        self.all_needed.store(now < poller.all_needed_until, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn polls_in(replies: u32, backoff: &mut Backoff, found_request: bool) -> usize {
        let polls =
            |_: &u32| backoff.wants_to_poll().then(|| backoff.record(found_request)).is_some();
        (0..replies).filter(polls).count()
    }

    #[test]
    fn polling_backs_off_while_it_finds_nothing_and_comes_back() {
        let mut backoff = Backoff::default();
        assert!((30..40).contains(&polls_in(1000, &mut backoff, false)));
        assert!(polls_in(1000, &mut backoff, true) >= 968);
    }

    #[test]
    fn the_load_is_the_count_of_runnable_threads() {
        assert_eq!(runnable_threads(b"0.52 0.58 0.59 3/1024 4711\n"), Some(3));
        assert_eq!(runnable_threads(b""), None);
    }
}
