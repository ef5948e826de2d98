//! Waiting until changes are durable.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::engine::{Activity, Engine, Locked, State, remove_one};
use crate::errors::WriteError;
use crate::flusher::{self, RETRY_DELAY};
use crate::tracker::{Change, Generation};

/// Covers every change that was entered before it was made.
pub struct Barrier {
    engine: Arc<Engine>,
    covers: Generation,
}

/// How far a [`Barrier`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    /// All that the barrier covers is durable.
    pub done: bool,
    /// The unwritten bytes of the files that it waits for.
    pub bytes_left: u64,
    /// The files and directories that it waits for.
    pub inodes_left: u64,
}

/// The result of [`Writeback::drain`](crate::Writeback::drain).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Drained {
    /// False if the time ran out first.
    pub complete: bool,
}

impl Barrier {
    pub(crate) fn new(engine: &Arc<Engine>) -> Barrier {
        let watched: Vec<_>;
        let mut state = engine.state.lock();
        watched = state.watches.iter().collect();
        for (id, source) in &watched {
            state.tracker.enter(*id, &Change::Unknown, source, engine.device.now());
        }
        let covers = state.tracker.generation();
        hurry(engine, state, covers);
        Barrier { engine: Arc::clone(engine), covers }
    }

    /// Waits until the barrier is done, or for `timeout`. It may be called again.
    ///
    /// Once a write has failed, every barrier ends with that error, after it has saved what it can.
    pub fn wait(&self, timeout: Duration) -> Result<Progress, WriteError> {
        let (state, done) = wait_for(&self.engine, self.covers, Some(timeout), |_| true);
        if let Some(error) = state.errors.last.as_ref().filter(|_| done) {
            return Err(error.clone());
        }
        let mut progress = Progress { done, bytes_left: 0, inodes_left: 0 };
        for entry in state.tracker.outstanding(self.covers) {
            progress.bytes_left = progress.bytes_left.saturating_add(entry.backlog());
            progress.inodes_left += 1;
        }
        Ok(progress)
    }

    /// Like [`wait`](Self::wait), for as long as it takes.
    pub fn finish(&self) -> Result<(), WriteError> {
        let (state, _) = wait_for(&self.engine, self.covers, None, |_| true);
        state.errors.last.clone().map_or(Ok(()), Err)
    }
}

pub(crate) fn drain(engine: &Arc<Engine>, limit: Option<Duration>) -> Result<Drained, WriteError> {
    hurry(engine, engine.state.lock(), Generation::MAX);
    let (mut state, complete) =
        wait_for(engine, Generation::MAX, limit, |state| state.reaper.pending == 0);
    if !complete {
        // The process is likely to exit now, and should not do so with the turn in hand.
        state.paused_until = engine.device.now() + 4 * RETRY_DELAY;
        let started = Instant::now();
        while state.job.is_some() && started.elapsed() < RETRY_DELAY {
            engine.progress.wait_for(&mut state, Duration::from_millis(1));
        }
    }
    state.errors.last.clone().map_or(Ok(Drained { complete }), Err)
}

fn hurry(engine: &Arc<Engine>, mut state: Locked, generation: Generation) {
    state.tracker.hurry(generation);
    state.paused_until = Duration::ZERO;
    if state.tracker.has_urgent() {
        flusher::wake(engine, state);
    }
}

/// Waits until `generation` is reached and `also` holds, and tells whether that happened in time.
fn wait_for(
    engine: &Arc<Engine>,
    generation: Generation,
    timeout: Option<Duration>,
    also: impl Fn(&State) -> bool,
) -> (Locked<'_>, bool) {
    let started = Instant::now();
    let mut state = engine.state.lock();
    state.barriers.push(generation);
    let done = loop {
        while engine.pass_milestone(&mut state) {}
        let done = state.has_reached(generation) && also(&state);
        let left = timeout.unwrap_or(Duration::MAX).saturating_sub(started.elapsed());
        if done || left.is_zero() {
            break done;
        }
        // The wait ends now and then, in case the flusher's thread could not be started.
        let timed_out =
            engine.progress.wait_for(&mut state, left.min(RETRY_DELAY * 10)).timed_out();
        if timed_out && state.flusher == Activity::Stopped && state.tracker.files() > 0 {
            flusher::wake(engine, state);
            state = engine.state.lock();
        }
    };
    remove_one(&mut state.barriers, generation);
    (state, done)
}
