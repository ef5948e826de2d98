//! The state that callers and the flusher share, under one lock, and the steps that both take.
//!
//! The lock is a leaf. No system call that can block, and none of the caller's code, runs under it.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::budget::Budget;
use crate::device::Device;
use crate::errors::{Errors, WriteError};
use crate::share::Share;
use crate::source::FileId;
use crate::throttle::Throttle;
use crate::tracker::{Callback, Generation, Key, Mark, Released, Tracker};
use crate::watch::Watches;

pub(crate) struct Engine {
    pub state: Mutex<State>,
    /// Wakes the flusher.
    pub work: Condvar,
    /// Wakes barriers: something was retired or reaped.
    pub progress: Condvar,
    /// Wakes those who wait for the outcome of another thread's system call.
    call_ended: Condvar,
    pub device: Arc<dyn Device>,
    pub share: Share,
}

#[derive(Default)]
pub(crate) struct State {
    pub budget: Budget,
    pub tracker: Tracker,
    pub throttle: Throttle,
    pub errors: Errors,
    pub watches: Watches,
    pub reaper: Reaper,
    pub flusher: Activity,
    /// The oldest change of each retired file whose callbacks still run, and of each `DirtySince`. Barriers wait for those too.
    pub releasing: Vec<Generation>,
    /// While a job runs, the oldest change when it began. Barriers wait for the job, because a process that exits with
    /// the turn in hand keeps the device's other users waiting.
    pub job: Option<Generation>,
    /// No job begins before this.
    pub paused_until: Duration,
    /// What each blocked barrier waits for, so that it is woken once and not for every file.
    pub barriers: Vec<Generation>,
    /// Each runs once its generation is reached. Oldest first.
    pub milestones: VecDeque<(Generation, Callback)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Activity {
    #[default]
    Stopped,
    Running,
    /// Nothing is due before `until`.
    Asleep {
        until: Duration,
    },
    /// There is work, but it has to wait. New changes make no difference.
    Pacing,
}

#[derive(Default)]
pub(crate) struct Reaper {
    pub queue: VecDeque<Box<dyn Send>>,
    /// Queued, or being dropped.
    pub pending: usize,
    /// Wakes the thread, while there is one.
    pub thread: Option<Arc<Condvar>>,
}

pub(crate) type Locked<'a> = MutexGuard<'a, State>;

/// An fsync that has taken over a file's ranges.
pub(crate) struct PendingFsync {
    pub id: FileId,
    key: Option<Key>,
    covers: Mark,
    bytes: u64,
}

impl Engine {
    pub fn new(budget: Budget, device: Arc<dyn Device>, share: Share) -> Arc<Engine> {
        let state = Mutex::new(State { budget: budget.usable(), ..State::default() });
        let [work, progress, call_ended] = Default::default();
        Arc::new(Engine { state, work, progress, call_ended, device, share })
    }

    pub fn mark(&self, state: &State) -> Mark {
        Mark { generation: state.tracker.generation(), time: self.device.now() }
    }

    /// Makes a system call that may take the file's write error from the kernel, and latches that error.
    pub fn observe(&self, id: FileId, call: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let number = self.state.lock().errors.begin_call(id);
        let result = call();
        let failure = result.as_ref().err().map(|error| self.describe(id, error));
        let mut state = self.state.lock();
        let file = state.errors.end_call(number);
        self.call_ended.notify_all();
        if let (Some(_), Some(failure)) = (file, failure) {
            Self::latch(state, failure);
        }
        result
    }

    fn describe(&self, id: FileId, error: &io::Error) -> WriteError {
        let state = self.state.lock();
        let entry = state.tracker.key(id).and_then(|key| state.tracker.get(key));
        let source = entry.map(|entry| Arc::clone(&entry.source));
        drop(state);
        WriteError::new(id, source.and_then(|source| source.path()), error)
    }

    pub fn latch(mut state: Locked, error: WriteError) {
        let is_news = !state.errors.has_failed(error.file);
        state.errors.latch(error.clone());
        let failed = state.errors.failed_files();
        drop(state);
        // A dead disk fails for every file, which must not flood the log.
        if is_news && (failed <= 16 || failed.is_power_of_two()) {
            log::error!("{error}");
        }
    }

    /// Locks the state once the calls under way on `id` have ended. One of them may have taken our error.
    pub fn lock_after_calls(&self, id: FileId) -> Locked<'_> {
        let mut state = self.state.lock();
        let last = state.errors.last_call();
        self.call_ended.wait_while(&mut state, |state| state.errors.has_call(id, last));
        state
    }

    pub fn begin_fsync(&self, state: &mut State, id: FileId) -> PendingFsync {
        let key = state.tracker.key(id);
        let (covers, bytes) =
            (self.mark(state), key.map_or(0, |key| state.tracker.submit_all(key)));
        PendingFsync { id, key, covers, bytes }
    }

    /// Runs the fsync. A failed file is retired too: the kernel has dropped its pages, so a retry proves nothing.
    pub fn run_fsync(
        &self,
        pending: PendingFsync,
        file: BorrowedFd,
        data_only: bool,
    ) -> io::Result<()> {
        let result = self.observe(pending.id, || self.device.fsync(file, data_only));
        let mut state = self.lock_after_calls(pending.id);
        let Some(key) = pending.key else { return result };
        state.landed(key, pending.bytes, result.is_ok());
        // fdatasync leaves times and modes behind, so the flusher must still fsync the file.
        if !data_only {
            self.retire(state, key, pending.covers);
        }
        result
    }

    pub fn retire(&self, mut state: Locked, key: Key, covered: Mark) {
        let oldest = state.tracker.get(key).map(|entry| entry.oldest.generation);
        let released = state.tracker.retire(key, covered);
        let has_failed = state.errors.has_failed(key.id);
        self.release(state, released, oldest, !has_failed);
    }

    pub fn discard(&self, id: FileId) {
        let mut state = self.state.lock();
        state.errors.forget(id);
        let _watched_source = state.watches.remove(id);
        let entry = state.tracker.key(id).and_then(|key| state.tracker.get(key));
        let oldest = entry.map(|entry| entry.oldest.generation);
        let released = state.tracker.remove(id);
        self.release(state, released, oldest, true);
    }

    /// Unlocks, then runs or drops what left the tracker.
    fn release(
        &self,
        mut state: Locked,
        released: Released,
        oldest: Option<Generation>,
        run_callbacks: bool,
    ) {
        if let Some(oldest) = oldest.filter(|_| run_callbacks && !released.callbacks.is_empty()) {
            state.releasing.push(oldest);
            MutexGuard::unlocked(&mut state, || {
                let Released { callbacks, _source } = released;
                callbacks.into_iter().for_each(contain_panic);
            });
            remove_one(&mut state.releasing, oldest);
        }
        self.wake_barriers(&state);
        drop(state);
    }

    /// Runs the oldest milestone if it is reached, and returns whether it was. That unlocks the state.
    pub fn pass_milestone(&self, state: &mut Locked) -> bool {
        let is_reached = state.milestones.front().is_some_and(|(at, _)| state.has_reached(*at));
        let Some((generation, done)) = state.milestones.pop_front_if(|_| is_reached) else {
            return false;
        };
        let has_failed = state.errors.last.is_some();
        state.releasing.push(generation);
        MutexGuard::unlocked(state, || if has_failed { drop(done) } else { contain_panic(done) });
        remove_one(&mut state.releasing, generation);
        self.wake_barriers(state);
        true
    }

    pub fn wake_barriers(&self, state: &State) {
        if state.barriers.iter().any(|&barrier| state.has_reached(barrier)) {
            self.progress.notify_all();
        }
    }
}

impl State {
    pub fn landed(&mut self, key: Key, bytes: u64, was_written: bool) {
        self.tracker.landed(key, bytes);
        if was_written {
            self.throttle.flushed_bytes = self.throttle.flushed_bytes.saturating_add(bytes);
        }
    }

    /// Whether every change up to `generation` is retired.
    pub fn has_reached(&self, generation: Generation) -> bool {
        self.tracker.outstanding(generation).next().is_none()
            && self.releasing.iter().chain(&self.job).all(|&other| other > generation)
    }
}

/// Keeps a panic in the caller's code from ending a thread that barriers wait for.
pub(crate) fn contain_panic(action: impl FnOnce()) {
    if catch_unwind(AssertUnwindSafe(action)).is_err() {
        log::error!("a writeback callback panicked");
    }
}

pub(crate) fn remove_one(generations: &mut Vec<Generation>, generation: Generation) {
    if let Some(index) = generations.iter().position(|&other| other == generation) {
        generations.swap_remove(index);
    }
}
