//! The threads that read requests. One reads while it keeps up, and the others rest.
//!
//! The kernel wakes a sleeping reader for each request, and a thread that has just served one is
//! the cheapest to run. A watchdog recalls a resting thread when requests wait and none reads, and
//! starts an extra one when all are stuck.

use std::cell::OnceCell;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};

/// How often the watchdog looks, while there are requests.
const TICK: Duration = Duration::from_millis(3);
/// A thread that was only preempted is back sooner than this.
const TICKS_UNTIL_STUCK: u32 = 4;
const TICKS_UNTIL_IDLE: u32 = 8;
const MOST_EXTRA_THREADS: usize = 512;

#[derive(Default)]
struct Resting {
    /// How many threads rest, and how many of those are recalled. The first are of the connection's
    /// own session, the second are extra.
    count: [usize; 2],
    recalled: [usize; 2],
    has_ended: bool,
}

pub struct Readers {
    /// The threads that read the device or are about to.
    reading: AtomicUsize,
    serving: AtomicUsize,
    taken_up: AtomicUsize,
    extra_threads: AtomicUsize,
    resting: Mutex<Resting>,
    recall: [Condvar; 2],
    /// An idle mount wakes nobody, so the next request has to wake the watchdog.
    watchdog_sleeps: AtomicBool,
    wake_watchdog: OwnedFd,
}

impl Readers {
    pub fn new(threads: usize) -> io::Result<Self> {
        Ok(Self {
            reading: threads.into(),
            serving: 0.into(),
            taken_up: 0.into(),
            extra_threads: 0.into(),
            resting: Mutex::default(),
            recall: Default::default(),
            watchdog_sleeps: false.into(),
            wake_watchdog: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        })
    }

    /// Whether the calling reader has a session of its own, which may miss its interrupts.
    pub fn is_extra_thread(&self) -> bool {
        thread_local!(static IS_EXTRA: OnceCell<bool> = const { OnceCell::new() });
        // No extra thread is started before each of the others has asked this.
        IS_EXTRA.with(|is_extra| *is_extra.get_or_init(|| self.extra_threads.load(SeqCst) > 0))
    }

    pub fn take_up_request(&self) {
        self.is_extra_thread();
        self.serving.fetch_add(1, SeqCst);
        self.reading.fetch_sub(1, SeqCst);
        self.taken_up.fetch_add(1, SeqCst);
        if self.watchdog_sleeps.load(SeqCst) && self.watchdog_sleeps.swap(false, SeqCst) {
            // The write fails only if the counter is full, which wakes the watchdog as well.
            rustix::io::write(&self.wake_watchdog, &1_u64.to_ne_bytes()).ok();
        }
    }

    pub fn taken_up(&self) -> usize {
        self.taken_up.load(SeqCst)
    }

    pub fn serving(&self) -> usize {
        self.serving.load(SeqCst)
    }

    /// Whether no thread is at work, and only `count` have not gone to rest.
    pub fn are_all_among(&self, count: usize) -> bool {
        self.reading.load(SeqCst) == count
            && self.serving() == 0
            && self.reading.load(SeqCst) == count
    }

    /// Whether all threads but the calling one rest, so that none of them can hold a request.
    pub fn is_alone(&self) -> bool {
        self.reading.load(SeqCst) == 0 && self.serving() == 1 && self.reading.load(SeqCst) == 0
    }

    /// Returns when the calling thread should read again: at once, unless another reads and
    /// `all_needed` is false.
    pub fn finish_request(&self, all_needed: bool) {
        let is_extra = self.is_extra_thread();
        let hands_over = is_extra && self.reading.load(SeqCst) == 0 && self.recall_one(0);
        let take_turn = |readers| (readers == 0 || all_needed && !is_extra).then_some(readers + 1);
        if !hands_over && self.reading.fetch_update(SeqCst, SeqCst, take_turn).is_ok() {
            self.serving.fetch_sub(1, SeqCst);
            return;
        }
        let (kind, mut resting) = (usize::from(is_extra), self.resting.lock());
        resting.count[kind] += 1;
        self.serving.fetch_sub(1, SeqCst);
        self.recall[kind].wait_while(&mut resting, |it| it.recalled[kind] == 0 && !it.has_ended);
        resting.count[kind] -= 1;
        resting.recalled[kind] = resting.recalled[kind].saturating_sub(1);
    }

    /// False if no thread of this kind rests.
    fn recall_one(&self, kind: usize) -> bool {
        let mut resting = self.resting.lock();
        if resting.recalled[kind] == resting.count[kind] {
            return false;
        }
        resting.recalled[kind] += 1;
        self.reading.fetch_add(1, SeqCst);
        self.recall[kind].notify_one();
        true
    }

    /// False if no thread reads, and none rests.
    pub fn keep_one_reading(&self) -> bool {
        self.reading.load(SeqCst) > 0 || self.recall_one(0)
    }

    pub fn recall_all(&self) {
        while self.recall_one(0) {}
    }

    /// The watchdog. It returns when the connection has ended, and every thread is then recalled to
    /// find that out. `add_thread` is `None` if their number is fixed. `each_second` is called for as
    /// long as there are requests, also on other threads, as `is_idle` tells.
    pub fn watch(
        &self,
        device: BorrowedFd<'_>,
        mut add_thread: Option<impl FnMut() -> io::Result<()>>,
        is_idle: impl Fn() -> bool,
        each_second: impl Fn(),
    ) {
        let (mut seen, mut quiet_ticks, mut last_second) = (0, TICKS_UNTIL_IDLE, Instant::now());
        loop {
            if quiet_ticks >= TICKS_UNTIL_IDLE {
                let second = Timespec { tv_sec: 1, tv_nsec: 0 };
                self.sleep_while_idle(device, seen, (!is_idle()).then_some(&second));
            }
            if last_second.elapsed() >= Duration::from_secs(1) {
                last_second = Instant::now();
                each_second();
            }
            let waiting = events_after_tick(device, quiet_ticks > 0);
            if waiting.contains(PollFlags::ERR) {
                break;
            }
            let before = std::mem::replace(&mut seen, self.taken_up());
            quiet_ticks = if seen == before { quiet_ticks.saturating_add(1) } else { 0 };
            let unread = waiting.contains(PollFlags::IN) && self.reading.load(SeqCst) == 0;
            if !unread || self.recall_one(0) || self.recall_one(1) {
                continue;
            }
            // Threads that have been stuck for a while are no reason to wait for each new one.
            let extra = self.extra_threads.load(Relaxed);
            if let Some(add_thread) = &mut add_thread
                && (quiet_ticks >= TICKS_UNTIL_STUCK || extra > 0 && quiet_ticks > 0)
                && extra < MOST_EXTRA_THREADS
            {
                self.extra_threads.fetch_add(1, SeqCst);
                self.reading.fetch_add(1, SeqCst);
                if let Err(error) = add_thread() {
                    log::debug!("cannot add a thread for requests: {error}");
                    self.take_back_extra_thread();
                }
            }
        }
        self.resting.lock().has_ended = true;
        self.recall.iter().for_each(|threads| _ = threads.notify_all());
    }

    /// For one that was counted, and could not be started.
    pub fn take_back_extra_thread(&self) {
        self.reading.fetch_sub(1, SeqCst);
        self.extra_threads.fetch_sub(1, SeqCst);
    }

    fn sleep_while_idle(&self, device: BorrowedFd<'_>, seen: usize, limit: Option<&Timespec>) {
        self.watchdog_sleeps.store(true, SeqCst);
        if self.serving() == 0 && self.taken_up() == seen {
            // Without events, the device reports only the end of the connection.
            let wake = PollFd::new(&self.wake_watchdog, PollFlags::IN);
            let mut watched = [PollFd::new(&device, PollFlags::empty()), wake];
            // After an error, or with nothing to read, the next tick looks again.
            poll(&mut watched, limit).ok();
            rustix::io::read(&self.wake_watchdog, &mut [0; 8]).ok();
        }
        self.watchdog_sleeps.store(false, SeqCst);
    }
}

/// Waiting on the device itself would have each request wake the watchdog.
fn events_after_tick(device: BorrowedFd<'_>, may_have_ended: bool) -> PollFlags {
    let look = || {
        let mut watched = [PollFd::new(&device, PollFlags::IN)];
        poll(&mut watched, Some(&Timespec::default()))
            .map_or(PollFlags::empty(), |_| watched[0].revents())
    };
    if !(may_have_ended && look().contains(PollFlags::ERR)) {
        std::thread::sleep(TICK);
    }
    look()
}
