//! Tracks dirty files and makes them durable on a budget, without a filesystem-wide sync.
//!
//! A program writes to its files as usual and tells a [`Writeback`] what it changed. A background thread lets the
//! changes rest, paces them out with `sync_file_range` under a bound on the bytes in flight, and then makes them durable
//! with `fsync`, in batches. Other users of the disk never wait behind more than that bound. The crate is for Linux, and
//! knows nothing of overlays or FUSE.
//!
//! The program names each file by a [`FileId`] of its choice, and gives a [`Source`] by which the flusher can open it
//! later. A [`Budget`] sets the pace, [`Writeback::throttle`] holds a quick writer back, and a [`Barrier`] waits until
//! the changes are durable.
//!
//! # Example
//!
//! ```
//! use std::fs::{self, File};
//! use std::os::fd::AsFd;
//! use std::os::unix::fs::MetadataExt;
//! use std::path::PathBuf;
//! use std::sync::Arc;
//! use std::time::Duration;
//!
//! use writeback::{Config, Source, Writeback};
//!
//! struct ByPath(PathBuf);
//!
//! impl Source for ByPath {
//!     fn open(&self) -> std::io::Result<Option<Arc<dyn AsFd + Send + Sync>>> {
//!         Ok(Some(Arc::new(File::open(&self.0)?)))
//!     }
//! }
//!
//! let writeback = Writeback::new(Config::default());
//! let dir = tempfile::tempdir()?;
//! let path = dir.path().join("log");
//! fs::write(&path, "a line\n")?;
//! // The data has changed, and so has the directory, which has a new name.
//! writeback.wrote(path.metadata()?.ino(), 0..7, || Arc::new(ByPath(path.clone())));
//! writeback.changed(dir.path().metadata()?.ino(), || Arc::new(ByPath(dir.path().into())));
//!
//! let barrier = writeback.barrier();
//! while !barrier.wait(Duration::from_secs(1))?.done {}
//! assert_eq!(writeback.stats().dirty_inodes, 0);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! `examples/trickle.rs` is a whole program, with a budget and throttling.

mod barrier;
mod budget;
mod device;
mod dirty_since;
mod engine;
mod errors;
mod flusher;
mod job;
mod ledger;
mod plan;
mod policy;
mod poll;
mod ranges;
mod reaper;
mod share;
mod source;
mod sys;
#[cfg(test)]
mod tests;
mod throttle;
mod tracker;
mod units;
mod watch;

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use crate::barrier::{Barrier, Drained, Progress};
pub use crate::budget::{Budget, BudgetError};
use crate::device::{Kernel, Transfer};
pub use crate::dirty_since::DirtySince;
use crate::engine::Engine;
pub use crate::errors::{Failure, WriteError};
use crate::ranges::{MAX_OFFSET, PAGE, pieces, whole_pages};
use crate::share::Share;
pub use crate::source::{FileId, Source};
use crate::tracker::{Change, Generation};
pub use crate::units::{format_size, parse_duration, parse_limit, parse_size};

/// How to set up a [`Writeback`].
#[derive(Clone, Debug, Default)]
pub struct Config {
    /// The limits to begin with.
    pub budget: Budget,
    /// The `st_dev` of the files. With it, the budget is shared with this user's other processes on that device.
    pub share_device: Option<u64>,
    /// Works as on kernels without `cachestat(2)`, where all of a suspect file's data counts as dirty.
    pub no_cachestat: bool,
}

/// The backlog and the work done so far.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    /// Bytes that have not reached the disk, in whole pages.
    pub dirty_bytes: u64,
    /// Files and directories that are not yet durable.
    pub dirty_inodes: u64,
    /// The age of the oldest change that is not yet durable.
    pub oldest_age_ms: u64,
    /// Bytes written so far.
    pub flushed_bytes: u64,
    /// Bytes per second written in the background lately.
    pub flush_rate: u64,
    /// The total time for which writers were held back.
    pub throttled_ms: u64,
    /// Write errors so far.
    pub errors: u64,
    /// The latest of them.
    pub last_error: Option<String>,
    /// Whether the budget is shared with other processes.
    pub shared: bool,
}

/// A cheap handle to a tracker and its flusher. Threads run only while there is work.
///
/// Report each change after it is made. Those calls never wait for the disk and never open a [`Source`].
#[derive(Clone)]
pub struct Writeback {
    engine: Arc<Engine>,
}

impl Writeback {
    /// Makes an empty tracker.
    pub fn new(config: Config) -> Self {
        let kernel = Kernel::new(!config.no_cachestat);
        Writeback {
            engine: Engine::new(config.budget, Arc::new(kernel), Share::join(config.share_device)),
        }
    }

    /// Reports written bytes. `source` is called only if the file was clean.
    pub fn wrote(&self, id: FileId, range: Range<u64>, source: impl FnOnce() -> Arc<dyn Source>) {
        flusher::enter(&self.engine, id, Change::Data(range), source);
    }

    /// Reports a change to a directory's entries, or to any metadata.
    pub fn changed(&self, id: FileId, source: impl FnOnce() -> Arc<dyn Source>) {
        flusher::enter(&self.engine, id, Change::Metadata, source);
    }

    /// Reports a file that may be dirty anywhere. That includes a nameless file that has just been given a name.
    pub fn suspect(&self, id: FileId, source: impl FnOnce() -> Arc<dyn Source>) {
        flusher::enter(&self.engine, id, Change::Unknown, source);
    }

    /// Polls a file that others write to, until [`Writeback::unwatch`]. Barriers cover it.
    pub fn watch(&self, id: FileId, source: Arc<dyn Source>) {
        let mut state = self.engine.state.lock();
        let _replaced = state.watches.insert(id, source, self.engine.device.now());
        let due = state.watches.due();
        flusher::wake_if_due(&self.engine, state, due);
    }

    /// Stops polling a file, which is then suspect.
    pub fn unwatch(&self, id: FileId) {
        let mut state = self.engine.state.lock();
        let Some(source) = state.watches.remove(id) else { return };
        let now = self.engine.device.now();
        state.tracker.enter(id, &Change::Unknown, &source, now);
        let due = policy::due(now, &state.budget);
        flusher::wake_if_due(&self.engine, state, Some(due));
    }

    /// Forgets the dirty ranges past `size`. The new size itself is a change to report with [`Writeback::changed`].
    pub fn truncated(&self, id: FileId, size: u64) {
        let gone = size.min(MAX_OFFSET).next_multiple_of(PAGE)..MAX_OFFSET;
        self.engine.state.lock().tracker.edit_by_id(id, |entry| entry.dirty.remove(gone));
    }

    /// To be taken before a file is unlinked or replaced. `None` if it is clean.
    pub fn dirty_since(&self, id: FileId) -> Option<DirtySince> {
        DirtySince::of(&self.engine, id)
    }

    /// Forgets an unlinked file, so that it is never written. The id may be reused at once.
    pub fn discard(&self, id: FileId) {
        self.engine.discard(id);
    }

    /// Reports data that was accepted for a file and then lost. It counts as a write error met in the background.
    pub fn lost(&self, id: FileId, source: &dyn Source, error: &io::Error) {
        let error = WriteError::new(id, source.path(), error);
        Engine::latch(self.engine.state.lock(), error);
    }

    /// Has `listener` told of write errors, so that they can outlast this process. It must not use the tracker.
    pub fn on_failure(&self, listener: impl Fn(FileId, Failure) + Send + 'static) {
        self.engine.state.lock().errors.listener = Some(Box::new(listener));
    }

    /// Takes over what the [listener](Writeback::on_failure) of an earlier tracker was told.
    pub fn replay_failure(&self, id: FileId, failure: Failure) {
        let errors = &mut self.engine.state.lock().errors;
        match failure {
            Failure::Latched(error) => errors.latch(error),
            Failure::Reported => drop(errors.take_unreported(id)),
            Failure::Discarded => errors.forget(id),
        }
    }

    /// Whether the file has had a write error. Its pages may then look right and not be on the disk.
    pub fn has_failed(&self, id: FileId) -> bool {
        self.engine.state.lock().errors.has_failed(id)
    }

    /// Whether any file that was not [discarded](Writeback::discard) has had a write error.
    pub fn has_failed_files(&self) -> bool {
        self.engine.state.lock().errors.has_failed_files()
    }

    /// Runs `done`, outside any lock, once all that was entered so far for `id` is durable, discarded or gone.
    ///
    /// `done` runs at once if the file is clean, and never if the file has had a write error. Barriers wait for it.
    pub fn when_durable(&self, id: FileId, done: Box<dyn FnOnce() + Send>) {
        let mut state = self.engine.state.lock();
        let has_failed = state.errors.has_failed(id);
        let done = state.tracker.wait_for(id, done);
        drop(state);
        if let Some(done) = done.filter(|_| !has_failed) {
            done();
        }
    }

    /// Runs `done`, outside any lock, once all that was entered so far is durable. It hurries nothing.
    ///
    /// `done` never runs after a write error.
    pub fn when_all_durable(&self, done: Box<dyn FnOnce() + Send>) {
        let mut state = self.engine.state.lock();
        let generation = state.tracker.generation();
        state.milestones.push_back((generation, done));
        while self.engine.pass_milestone(&mut state) {}
    }

    /// How long the caller should sleep after writing `bytes`, or with 0 after any other change.
    ///
    /// The delay is what bounds both the backlog and the tracker's memory.
    pub fn throttle(&self, bytes: u64) -> Duration {
        let state = &mut *self.engine.state.lock();
        if !policy::under_pressure(&state.tracker, &state.budget) {
            return Duration::ZERO;
        }
        state.throttle.delay(bytes, &state.tracker, &state.budget, self.engine.device.now())
    }

    /// True if the backlog is small again, so that the writers who are sleeping may go on.
    pub fn end_throttle_if_drained(&self) -> bool {
        let state = &mut *self.engine.state.lock();
        state.throttle.end_if_drained(&state.tracker, &state.budget, self.engine.device.now())
    }

    /// Calls `fsync` or `fdatasync` now. It also reports, once, an error that the file met in the background.
    pub fn fsync(&self, id: FileId, file: BorrowedFd, data_only: bool) -> io::Result<()> {
        let pending = self.engine.begin_fsync(&mut self.engine.state.lock(), id);
        let result = self.engine.run_fsync(pending, file, data_only);
        let latched = self.engine.state.lock().errors.take_unreported(id);
        result.and(latched.map_or(Ok(()), Err))
    }

    /// Writes a range to the disk now, `flush_inflight` at a time and under no other cap. It is not yet durable.
    pub fn write_out(&self, id: FileId, file: BorrowedFd, range: Range<u64>) -> io::Result<()> {
        let (engine, mut range) = (&self.engine, whole_pages(range));
        let piece_size = engine.state.lock().budget.flush_inflight / PAGE * PAGE;
        let mut parts = vec![range.clone()];
        if range.end - range.start > piece_size {
            range.end = range.end.min(whole_pages(0..engine.device.status(file)?.size).end);
            parts = engine.device.data_ranges(file, range.end);
        }
        let parts = parts
            .into_iter()
            .map(|part| whole_pages(part.start.max(range.start)..part.end.min(range.end)));
        for piece in parts.flat_map(|part| pieces(part, piece_size)) {
            let mut state = engine.state.lock();
            let before = state.tracker.bytes();
            state.tracker.edit_by_id(id, |entry| entry.dirty.remove(piece.clone()));
            state.throttle.flushed_bytes += before - state.tracker.bytes();
            drop(state);
            engine.observe(id, || engine.device.transfer(file, &piece, Transfer::Whole))?;
        }
        engine.lock_after_calls(id).errors.unreported(id).map_or(Ok(()), Err)
    }

    /// Waits for the writes in `range` that are on their way, whoever began them. It begins none.
    pub fn finish_writes(&self, id: FileId, file: BorrowedFd, range: Range<u64>) -> io::Result<()> {
        let (engine, range) = (&self.engine, whole_pages(range));
        engine.observe(id, || engine.device.transfer(file, &range, Transfer::Finish))
    }

    /// Makes a barrier for all that was entered so far, which then rests no longer.
    pub fn barrier(&self) -> Barrier {
        Barrier::new(&self.engine)
    }

    /// Ends all watches and all resting, for good, and waits until everything is durable or `limit` has passed.
    pub fn drain(&self, limit: Option<Duration>) -> Result<Drained, WriteError> {
        let watched: Vec<_> = self.engine.state.lock().watches.iter().collect();
        watched.into_iter().for_each(|(id, _)| self.unwatch(id));
        barrier::drain(&self.engine, limit)
    }

    /// Drops `garbage` on another thread, unless much is waiting there already. [`Writeback::drain`] waits for it.
    pub fn reap(&self, garbage: Box<dyn Send>) {
        reaper::reap(&self.engine, garbage);
    }

    /// Whether [`Self::reap`] has a thread already, and so costs next to nothing.
    pub fn is_reaping(&self) -> bool {
        reaper::is_at_work(&self.engine)
    }

    /// Changes the budget, with immediate effect.
    pub fn tune(&self, budget: Budget) {
        let mut state = self.engine.state.lock();
        state.budget = budget.usable();
        if state.tracker.files() > 0 {
            flusher::wake(&self.engine, state);
        }
    }

    /// The budget in force.
    pub fn budget(&self) -> Budget {
        self.engine.state.lock().budget.clone()
    }

    /// The backlog and the work done so far.
    pub fn stats(&self) -> Stats {
        let state = self.engine.state.lock();
        let now = self.engine.device.now();
        let oldest = state.tracker.outstanding(Generation::MAX).next();
        let oldest = oldest.map_or(now, |entry| entry.oldest.time);
        let milliseconds = |duration: Duration| duration.as_millis().try_into().unwrap_or(u64::MAX);
        Stats {
            dirty_bytes: state.tracker.bytes(),
            dirty_inodes: state.tracker.files() as u64,
            oldest_age_ms: milliseconds(now.saturating_sub(oldest)),
            flushed_bytes: state.throttle.flushed_bytes,
            flush_rate: state.throttle.recent_rate(now),
            throttled_ms: milliseconds(state.throttle.throttled(now)),
            errors: state.errors.count,
            last_error: state.errors.last.as_ref().map(WriteError::to_string),
            shared: matches!(self.engine.share, Share::Shared(_)),
        }
    }
}
