//! Carries out one job: opens its files, and writes or syncs them.

use std::ops::Range;
use std::os::fd::AsFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{io, thread};

use parking_lot::Mutex;

use crate::device::{Status, Transfer};
use crate::engine::Engine;
use crate::errors::WriteError;
use crate::plan::Work;
use crate::policy::{self, Cost};
use crate::source::Source;
use crate::tracker::{Key, Phase};

/// Each fsync flushes the disk's cache, and the kernel merges the flushes that wait together.
const FSYNC_THREADS: usize = 8;
const FILES_PER_FSYNC_THREAD: usize = 4;

#[derive(Default)]
pub(crate) struct Outcome {
    pub cost: Cost,
    /// A file could not be opened for now.
    pub must_retry: bool,
}

pub(crate) struct OpenFile {
    pub file: Arc<dyn AsFd + Send + Sync>,
    pub status: Status,
}

/// Why a file was not opened.
enum Skipped {
    /// The file needs no more work.
    Finished,
    ForNow,
}

pub(crate) fn run(engine: &Engine, work: Work, limit: Cost) -> Outcome {
    match work {
        Work::Write(files) => write(engine, files),
        Work::Fsync(files) => fsync_all(engine, files, limit),
    }
}

/// `None` means that the file is gone, or has no name by which it could be found after a power cut.
pub(crate) fn open_source(engine: &Engine, source: &dyn Source) -> io::Result<Option<OpenFile>> {
    let opened = catch_unwind(AssertUnwindSafe(|| source.open()))
        .unwrap_or_else(|_| Err(io::ErrorKind::Other.into()));
    let inspect = |file: Arc<dyn AsFd + Send + Sync>| {
        Ok(OpenFile { status: engine.device.status(file.as_fd())?, file })
    };
    match opened.and_then(|file| file.map(inspect).transpose()) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => Ok(None),
        result => Ok(result?.filter(|open| open.status.is_linked)),
    }
}

fn is_transient(error: &io::Error) -> bool {
    let passing = [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::EINTR, libc::EAGAIN];
    error.raw_os_error().is_some_and(|errno| passing.contains(&errno))
}

/// Opens a tracked file. One that is gone or cannot be opened is retired.
fn open(engine: &Engine, key: Key) -> Result<OpenFile, Skipped> {
    let (source, before) = {
        let state = engine.state.lock();
        (Arc::clone(&state.tracker.get(key).ok_or(Skipped::Finished)?.source), engine.mark(&state))
    };
    match open_source(engine, &*source) {
        Ok(Some(open)) => return Ok(open),
        Ok(None) => {}
        Err(error) if is_transient(&error) => return Err(Skipped::ForNow),
        Err(error) => {
            let error = WriteError::new(key.id, source.path(), &error);
            let state = engine.state.lock();
            if state.tracker.get(key).is_some() {
                Engine::latch(state, error);
            }
        }
    }
    let mut state = engine.state.lock();
    state.tracker.edit(key, |entry| entry.dirty = Default::default());
    engine.retire(state, key, before);
    Err(Skipped::Finished)
}

/// Starts every range before it waits for any, so that small files travel together.
fn write(engine: &Engine, files: Vec<(Key, Vec<Range<u64>>)>) -> Outcome {
    let mut outcome = Outcome::default();
    let transfer = |key: Key, open: &OpenFile, ranges: &[Range<u64>], step| {
        let each = |range| engine.device.transfer(open.file.as_fd(), range, step);
        // An error is latched. The other ranges still go ahead, so that none is left in flight.
        engine.observe(key.id, || ranges.iter().map(each).fold(Ok(()), Result::and)).is_ok()
    };
    let mut started = Vec::new();
    for (key, ranges) in files {
        let costs = ranges.iter().map(|range| Cost::of_write(range.end - range.start));
        let cost = costs.fold(Cost::default(), Cost::plus);
        match open(engine, key) {
            Ok(open) => {
                let has_started = transfer(key, &open, &ranges, Transfer::Start);
                outcome.cost = outcome.cost.plus(cost);
                started.push((key, open, ranges, cost, has_started));
            }
            Err(Skipped::Finished) => engine.state.lock().landed(key, cost.bytes, false),
            Err(Skipped::ForNow) => {
                // If others were opened, closing them frees descriptors at once.
                outcome.must_retry = started.is_empty();
                let mut state = engine.state.lock();
                state.landed(key, cost.bytes, false);
                state.tracker.edit(key, |entry| {
                    entry.sweep.window.start = ranges[0].start;
                    ranges.into_iter().for_each(|range| entry.dirty.insert(range));
                });
                state.tracker.enqueue(key, Phase::Writing, engine.device.now());
            }
        }
    }
    for (key, open, ranges, cost, has_started) in started {
        let has_finished = transfer(key, &open, &ranges, Transfer::Finish);
        engine.state.lock().landed(key, cost.bytes, has_started && has_finished);
    }
    outcome
}

fn fsync_all(engine: &Engine, files: Vec<Key>, limit: Cost) -> Outcome {
    let threads =
        (files.len() / FILES_PER_FSYNC_THREAD).min(FSYNC_THREADS).min(engine.device.most_threads());
    let (files, outcome) = (Mutex::new(files.into_iter()), Mutex::new(Outcome::default()));
    let next = || files.lock().next();
    let work = || std::iter::from_fn(next).for_each(|key| fsync_one(engine, key, limit, &outcome));
    thread::scope(|scope| {
        for _ in 1..threads {
            if let Err(error) =
                thread::Builder::new().name("fsync".into()).spawn_scoped(scope, work)
            {
                log::debug!("syncing with fewer threads: {error}");
                break;
            }
        }
        work();
    });
    outcome.into_inner()
}

fn fsync_one(engine: &Engine, key: Key, limit: Cost, outcome: &Mutex<Outcome>) {
    let OpenFile { file, status } = match open(engine, key) {
        Ok(open) => open,
        Err(Skipped::Finished) => return,
        Err(Skipped::ForNow) => {
            outcome.lock().must_retry = true;
            return engine.state.lock().tracker.enqueue(key, Phase::Written, engine.device.now());
        }
    };
    let mut state = engine.state.lock();
    let is_suspect = state.tracker.get(key).is_some_and(|entry| entry.suspect);
    if is_suspect || state.watches.contains(key.id) {
        drop(state);
        let mut found = engine.device.dirty_ranges(file.as_fd(), status.size);
        if found.is_none() && is_suspect {
            found = Some(engine.device.data_ranges(file.as_fd(), status.size));
        }
        state = engine.state.lock();
        state.tracker.edit(key, |entry| {
            entry.suspect = false;
            found.into_iter().flatten().for_each(|range| entry.dirty.insert(range));
        });
    }
    let Some(entry) = state.tracker.get(key) else { return drop(state) };
    if policy::needs_sweep(entry, limit) {
        state.tracker.begin_sweep(key, engine.device.now());
        return drop(state);
    }
    let mut so_far = outcome.lock();
    let total = so_far.cost.plus(Cost::of_fsync(entry));
    if so_far.cost != Cost::default() && !total.fits(limit) {
        // The file has grown since the plan, and stays at the head of the queue for the next job.
        return drop((so_far, state));
    }
    so_far.cost = total;
    let source = Arc::clone(&entry.source);
    let pending = engine.begin_fsync(&mut state, key.id);
    drop((so_far, state));
    if let Err(error) = engine.observe(key.id, || source.before_fsync()) {
        log::debug!("inode {} has a latched error before its fsync: {error}", key.id);
    }
    if let Err(error) = engine.run_fsync(pending, file.as_fd(), false) {
        log::debug!("inode {} is retired with a latched error: {error}", key.id);
    }
}
