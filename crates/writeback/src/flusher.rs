//! The thread that plans jobs and keeps their pace. It exists only while there is something to flush or watch.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::MutexGuard;

use crate::budget::Budget;
use crate::engine::{Activity, Engine, Locked};
use crate::plan::{Job, plan};
use crate::source::{FileId, Source};
use crate::tracker::{Change, Generation};
use crate::{job, policy, poll};

/// The wait after running out of descriptors, memory or threads.
pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(50);
const LONGEST_BREATHER: Duration = Duration::from_millis(100);

/// What the flusher's thread does after a step.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Next {
    Continue,
    Sleep(Duration),
    Pace(Duration),
    Stop,
}

/// A job whose share of the caps is booked.
struct Booking {
    job: Job,
    budget: Budget,
    paid: Duration,
    starts_at: Duration,
}

#[derive(Default)]
pub(crate) struct Flusher {
    booking: Option<Booking>,
    /// Time booked and not used, because files had gone.
    credit: Duration,
    /// Time used and not booked, because files had grown.
    excess_time: Duration,
    breathe_until: Duration,
    /// When work on the next job began, waits included.
    busy_since: Option<Duration>,
}

pub(crate) fn enter(
    engine: &Arc<Engine>,
    id: FileId,
    change: Change,
    source: impl FnOnce() -> Arc<dyn Source>,
) {
    let mut state = engine.state.lock();
    if state.tracker.record(id, &change) {
        return wake_if_due(engine, state, None);
    }
    drop(state);
    let source = source();
    let mut state = engine.state.lock();
    let now = engine.device.now();
    state.tracker.enter(id, &change, &source, now);
    let due = policy::due(now, &state.budget);
    wake_if_due(engine, state, Some(due));
}

/// Wakes the flusher only if it would otherwise be late.
pub(crate) fn wake_if_due(engine: &Arc<Engine>, state: Locked, due: Option<Duration>) {
    let due = due.map(|due| if state.tracker.has_urgent() { Duration::ZERO } else { due });
    let is_late = match state.flusher {
        Activity::Stopped => true,
        Activity::Asleep { until } => {
            due.is_some_and(|due| due < until)
                || policy::under_pressure(&state.tracker, &state.budget)
        }
        Activity::Running | Activity::Pacing => false,
    };
    if is_late {
        wake(engine, state);
    }
}

/// Makes the flusher look at the state again, and starts it if need be.
pub(crate) fn wake(engine: &Arc<Engine>, mut state: Locked) {
    let was = std::mem::replace(&mut state.flusher, Activity::Running);
    drop(state);
    if was != Activity::Stopped {
        engine.work.notify_one();
        return;
    }
    let own = Arc::clone(engine);
    if let Err(error) = thread::Builder::new().name("flusher".into()).spawn(move || run(&own)) {
        // The next change tries again, and so do barriers.
        log::debug!("cannot start the flusher: {error}");
        engine.state.lock().flusher = Activity::Stopped;
    }
}

fn run(engine: &Arc<Engine>) {
    let mut flusher = Flusher::default();
    let mut state = engine.state.lock();
    loop {
        let (activity, until) = match flusher.step(engine, &mut state) {
            Next::Continue => continue,
            Next::Sleep(until) => (Activity::Asleep { until }, until),
            Next::Pace(until) => (Activity::Pacing, until),
            Next::Stop => break,
        };
        state.flusher = activity;
        engine.work.wait_for(&mut state, until.saturating_sub(engine.device.now()));
        state.flusher = Activity::Running;
    }
    state.flusher = Activity::Stopped;
}

impl Flusher {
    /// Does one thing. It unlocks only on the way to [`Next::Continue`], so no wake-up is missed.
    pub fn step(&mut self, engine: &Arc<Engine>, state: &mut Locked) -> Next {
        if engine.pass_milestone(state) {
            return Next::Continue;
        }
        let now = engine.device.now();
        if state.watches.due().is_some_and(|due| due <= now) {
            MutexGuard::unlocked(state, || poll::poll(engine));
            // Go on to a job even if the poll took so long that the next one is due.
            self.advance(engine, state, engine.device.now());
            return Next::Continue;
        }
        match (self.advance(engine, state, now), state.watches.due()) {
            (Next::Stop, Some(poll)) => Next::Sleep(poll),
            (Next::Sleep(until), Some(poll)) => Next::Sleep(until.min(poll)),
            (next, _) => next,
        }
    }

    fn advance(&mut self, engine: &Arc<Engine>, state: &mut Locked, now: Duration) -> Next {
        if now < state.paused_until {
            return Next::Pace(state.paused_until);
        }
        if let Some(booking) = self.booking.take() {
            // A new budget ends the wait that the old one asked for.
            if now < booking.starts_at
                && booking.budget == state.budget
                && state.tracker.files() > 0
            {
                return Next::Pace(self.booking.insert(booking).starts_at);
            }
            self.execute(engine, state, booking);
            return Next::Continue;
        }
        let is_hurried =
            state.tracker.has_urgent() || policy::under_pressure(&state.tracker, &state.budget);
        if now < self.breathe_until && !is_hurried {
            return Next::Sleep(self.breathe_until);
        }
        let budget = state.budget.clone();
        let Some(job) = plan(&mut state.tracker, &budget, now) else {
            self.busy_since = None;
            return policy::ripens_at(&state.tracker, &budget).map_or(Next::Stop, Next::Sleep);
        };
        self.busy_since.get_or_insert(now);
        let paid = job.cost.time(&budget);
        let due = paid + std::mem::take(&mut self.excess_time);
        let uncovered = due.saturating_sub(self.credit);
        self.credit = self.credit.saturating_sub(due);
        let wait = if uncovered.is_zero() {
            uncovered
        } else {
            engine.device.reserve(&engine.share, uncovered)
        };
        self.booking = Some(Booking { job, budget, paid, starts_at: now + wait });
        Next::Continue
    }

    fn execute(&mut self, engine: &Arc<Engine>, state: &mut Locked, booking: Booking) {
        let Booking { job, budget, paid, .. } = booking;
        if job.cost.operations == 0 {
            return MutexGuard::bump(state);
        }
        let oldest =
            state.tracker.outstanding(Generation::MAX).next().map(|entry| entry.oldest.generation);
        state.job = Some(oldest.unwrap_or(Generation::MAX));
        let (outcome, began) = MutexGuard::unlocked(state, || {
            let is_at_disk = || engine.state.lock().errors.has_calls();
            engine.share.in_turn(is_at_disk, || {
                let began = engine.device.now();
                (job::run(engine, job.work, policy::job_limit(&budget)), began)
            })
        });
        state.job = None;
        engine.wake_barriers(state);
        let now = engine.device.now();
        let used = outcome.cost.time(&budget);
        self.credit += paid.saturating_sub(used);
        self.excess_time += used.saturating_sub(paid);
        if outcome.must_retry {
            state.paused_until = now + RETRY_DELAY;
        }
        // While nobody waits, the disk and the processor are left to others for half of the time.
        self.breathe_until = now + (now - began).saturating_sub(used).min(LONGEST_BREATHER);
        let since = self.busy_since.replace(now).unwrap_or(began);
        state.throttle.measured(outcome.cost.bytes, now - since, now);
    }
}
