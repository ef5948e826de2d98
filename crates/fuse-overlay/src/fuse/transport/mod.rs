//! The threads that requests are served on, and the moment at which a reply goes out.

mod busy_poll;
mod callers;
mod decoders;
mod gate;
mod held;
mod pool;
mod readers;

use std::io;
use std::os::fd::OwnedFd;

pub use held::Waiter;
pub use pool::Pool;

use super::workarounds::threads_that_fit;
use crate::overlay::Overlay;

/// More are started when these are stuck.
const FEWEST_THREADS: usize = 2;
const MOST_THREADS: usize = 8;

/// Work that may spare a later request some. It is done only in time that would go to polling.
pub trait Chore {
    /// Asked after every request, so it must be cheap.
    fn is_due(&self) -> bool;

    /// Does a few microseconds of it. False if none can be done now.
    fn step(&self) -> bool;
}

pub struct Transport {
    /// How many threads read requests at first.
    pub threads: usize,
    pub readers: readers::Readers,
    pub callers: callers::Callers,
    /// For requests that may wait for the disk.
    pub pool: Pool,
    pub decoders: decoders::Decoders,
    pub held: std::sync::Arc<held::HeldReplies>,
    busy_poll: busy_poll::BusyPoll,
    gate: gate::Gate,
    /// Unmounting a `fuseblk` waits for DESTROY, and fuser has that wait for each resting thread.
    may_rest: bool,
}

impl Transport {
    pub fn new(
        device: &OwnedFd,
        Overlay { options, durability, tree, .. }: &Overlay,
    ) -> io::Result<Self> {
        let processors = rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count());
        let threads = (processors as usize).clamp(FEWEST_THREADS, MOST_THREADS);
        let threads = threads_that_fit(options.threads.unwrap_or(threads))?;
        let busy_poll = busy_poll::BusyPoll::new(device, options.busy_poll, processors);
        let held = held::HeldReplies::new(durability.writeback().clone()).into();
        let may_rest = !tree.layers.reading.exclusions.is_fuseblk();
        let (callers, pool, gate) = Default::default();
        Ok(Self {
            threads,
            readers: readers::Readers::new(threads)?,
            callers,
            pool,
            decoders: decoders::Decoders::new(processors as usize),
            held,
            busy_poll,
            gate,
            may_rest,
        })
    }

    /// Runs `handler` for a request that this thread has read. Returns when it should read again.
    // Inlined, all handlers would share one frame, whose 50 KiB each thread touches.
    #[inline(never)]
    pub fn serve(&self, request: &str, handler: impl FnOnce(), chore: &impl Chore) {
        self.readers.take_up_request();
        // fuser answers EIO for a reply that is dropped, and the thread must live to read again.
        let work = || {
            handler();
            // The thread still counts as serving, so that another is recalled if it gets stuck.
            while chore.is_due()
                && self.readers.is_alone()
                && self.busy_poll.is_idle()
                && chore.step()
            {}
        };
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err() {
            log::error!("{request} failed through a fault in tricklefs");
        }
        self.readers.finish_request(!self.may_rest || self.busy_poll.all_needed());
        self.gate.pass();
        self.busy_poll.before_reading(&self.readers, self.callers.is_one());
    }

    /// Whether a request that may wait for the disk can do so on the thread that has read it. If another
    /// program comes meanwhile, the watchdog recalls a thread for that one.
    pub fn may_wait_here(&self) -> bool {
        self.threads > 1 && self.callers.is_one() && self.readers.serving() == 1
    }

    /// Whether the thread that has read a request can stay busy with it, because another reads meanwhile.
    /// That costs the request no wake-up, as the pool would.
    pub fn hand_over_reading(&self) -> bool {
        self.readers.serving() == 1 && self.readers.keep_one_reading()
    }

    /// To be called on the thread that has read `request`.
    pub fn waiter(&self, request: &fuser::Request) -> Waiter {
        Waiter((!self.readers.is_extra_thread()).then(|| request.request_id()))
    }
}
