//! The time from which changes may not be durable. A successor adopts the files with a later ctime.
//!
//! A round notes when the oldest change under way began. Once all that the tracker had by then is
//! durable, the watermark rises to that time. If no change has come meanwhile, nothing is dirty.

use std::sync::Arc;

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use smallvec::SmallVec;
use writeback::Writeback;

use crate::saved::schema::Backlog;
use crate::saved::{SINGLE, Saved};
use crate::sys::{OrLog, nanoseconds};
use crate::upper::OwnSession;

/// A clock that steps back by less than this many milliseconds goes unnoticed.
const SMALLEST_STEP: i64 = 500;
/// The watermark at which every file may be dirty.
const EVER: i64 = 0;

/// One reading of the clock.
#[derive(Clone, Copy)]
struct Time {
    /// No file that changes from now on gets an earlier ctime, even after an unnoticed step.
    second: i64,
    /// How far the clock is ahead of the monotonic one, in milliseconds.
    lead: i64,
}

impl Time {
    fn new(real: i64, monotonic: i64) -> Self {
        Self { second: real / 1000 - 1, lead: real - monotonic }
    }

    fn now() -> Self {
        let read = |clock| nanoseconds(clock_gettime(clock)) / 1_000_000;
        Self::new(read(ClockId::RealtimeCoarse), read(ClockId::MonotonicCoarse))
    }
}

#[derive(Clone, Copy)]
struct Round {
    since: i64,
    /// The counts of [`State`] when the round began.
    ended: u64,
    steps: u64,
}

#[derive(Default)]
struct State {
    backlog: Backlog,
    /// The changes under way, each with its number and its start.
    changes: SmallVec<[(u64, i64); 4]>,
    begun: u64,
    ended: u64,
    /// How often the clock has stepped back.
    steps: u64,
    /// The rounds that wait for the disk.
    rounds: usize,
    /// The watermark that the workdir has.
    published: i64,
}

impl State {
    /// After a step back, a ctime says nothing until a round that began later has ended.
    fn observe(&mut self, now: Time) {
        if now.lead < self.backlog.lead - SMALLEST_STEP {
            self.backlog = Backlog { since: self.backlog.since.map(|_| EVER), lead: now.lead };
            self.changes.iter_mut().for_each(|(_, start)| *start = EVER);
            (self.steps, self.published) = (self.steps + 1, EVER);
        }
        self.backlog.lead = self.backlog.lead.max(now.lead);
    }

    fn begin_change(&mut self, start: i64) -> u64 {
        self.backlog.since = Some(self.backlog.since.map_or(start, |since| since.min(start)));
        self.begun += 1;
        self.changes.push((self.begun, start));
        self.begun
    }

    fn end_change(&mut self, number: u64) {
        self.changes.retain(|(other, _)| *other != number);
        self.ended += 1;
    }

    fn begin_round(&mut self, now: Time) -> Round {
        let since = self.changes.iter().fold(now.second, |since, (_, start)| since.min(*start));
        Round { since, ended: self.ended, steps: self.steps }
    }

    /// `sees_all` if no file can change without our knowledge.
    fn end_round(&mut self, round: Round, sees_all: bool) {
        if sees_all && round.ended == self.ended && self.changes.is_empty() {
            self.backlog.since = None;
        } else if round.steps == self.steps {
            self.backlog.since = self.backlog.since.map(|since| since.max(round.since));
        }
    }
}

pub struct Watermark {
    state: Mutex<State>,
    /// The tracker hears of every change. Otherwise only a barrier raises the watermark.
    sees_all: bool,
    /// False where a server gives the ctimes, whose clock may be anywhere.
    has_our_clock: bool,
    session: Option<Arc<OwnSession>>,
    writeback: Writeback,
    saved: Saved,
}

/// A change under way. It has to be in the tracker by the time that this is dropped.
#[must_use]
pub struct Changing {
    watermark: Arc<Watermark>,
    number: u64,
}

impl Drop for Changing {
    fn drop(&mut self) {
        let round = self.watermark.update(|state, now| {
            state.end_change(self.number);
            self.watermark.next_round(state, now)
        });
        round.into_iter().for_each(|round| self.watermark.wait_for(round));
    }
}

impl Watermark {
    pub fn new(
        session: Option<Arc<OwnSession>>,
        (sees_all, has_our_clock): (bool, bool),
        writeback: Writeback,
        saved: Saved,
    ) -> Arc<Self> {
        let backlog = saved.get(SINGLE).unwrap_or_else(|| {
            let since = session.as_ref().filter(|_| !sees_all).map(|session| session.since);
            Backlog { since, lead: Time::now().lead }
        });
        saved.put(SINGLE, &backlog);
        let state = Mutex::new(State { backlog, ..State::default() });
        Arc::new(Self { state, sees_all, has_our_clock, session, writeback, saved })
    }

    /// Reads the clock, runs `change`, and saves what either has done to the watermark.
    fn update<T>(&self, change: impl FnOnce(&mut State, Time) -> T) -> T {
        let (mut state, mut now) = (self.state.lock(), Time::now());
        if let Some(session) = self.session.as_ref().filter(|_| !self.has_our_clock) {
            now.second = session.since;
        }
        let (before, steps) = (state.backlog, state.steps);
        state.observe(now);
        let outcome = change(&mut state, now);
        if state.backlog != before {
            self.saved.put(SINGLE, &state.backlog);
        }
        if state.steps != steps {
            self.publish(EVER);
        }
        outcome
    }

    /// For the next mount, if all of our processes are killed.
    fn publish(&self, since: i64) {
        if let Some(session) = self.session.as_ref().and_then(|it| it.existing()) {
            session.set_watermark(since).or_debug("note in the workdir what is durable");
        }
    }

    /// `None` if nothing is dirty.
    pub fn since(&self) -> Option<i64> {
        self.update(|state, _| state.backlog.since)
    }

    pub fn begin_change(self: &Arc<Self>) -> Changing {
        let number = self.update(|state, now| state.begin_change(now.second));
        Changing { watermark: self.clone(), number }
    }

    /// Stands for the changes that others have made from `since` on, until they are adopted.
    pub fn hold_at(self: &Arc<Self>, since: i64) -> Changing {
        Changing { watermark: self.clone(), number: self.update(|it, _| it.begin_change(since)) }
    }

    /// Raises the watermark to the present, once all is durable that `track` leaves in the tracker.
    pub fn raise_after<E>(
        self: &Arc<Self>,
        track: impl FnOnce() -> Result<(), E>,
    ) -> Result<(), E> {
        let round = self.update(State::begin_round);
        track()?;
        self.state.lock().rounds += 1;
        self.wait_for(round);
        Ok(())
    }

    fn next_round(&self, state: &mut State, now: Time) -> Option<Round> {
        (self.sees_all && state.rounds == 0).then(|| {
            state.rounds += 1;
            state.begin_round(now)
        })
    }

    fn wait_for(self: &Arc<Self>, round: Round) {
        let watermark = Arc::downgrade(self);
        let end = move || watermark.upgrade().into_iter().for_each(|it| it.end_round(round));
        self.writeback.when_all_durable(Box::new(end));
    }

    fn end_round(self: &Arc<Self>, round: Round) {
        let (is_news, next) = self.update(|state, now| {
            state.rounds -= 1;
            state.end_round(round, self.sees_all);
            let has_more = state.ended != round.ended;
            let is_news = state.steps == round.steps
                && std::mem::replace(&mut state.published, round.since) != round.since;
            (is_news, has_more.then(|| self.next_round(state, now)).flatten())
        });
        // The call may wait for the journal, so it is made outside the lock, and a step may cross it.
        if is_news {
            self.publish(round.since);
            if self.state.lock().steps != round.steps {
                self.publish(EVER);
            }
        }
        next.into_iter().for_each(|round| self.wait_for(round));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The oracle is the list of the ctimes that are not durable. Each run ends with a quiet round.
    #[test]
    fn no_dirty_file_is_below_the_watermark_whatever_the_clock_does() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut state, mut real, mut monotonic) = (State::default(), 1_000_000_000, 0);
            // Each change has its ctime once it has acted, and its place in the tracker once it has ended.
            let (mut under_way, mut tracked, mut rounds) = (Vec::new(), Vec::new(), Vec::new());
            for step in 0..80 {
                let passed = [0, 300, 4000][rng.usize(..3)];
                (real, monotonic) = (real + passed, monotonic + passed);
                // Two steps that cancel out between two readings cannot be noticed.
                if step % 2 == 0 && rng.u8(..8) == 0 {
                    real += [-100_000, -3000, -400, 100_000][rng.usize(..4)];
                }
                if let Some((_, ctime)) = under_way.last_mut().filter(|_| rng.bool()) {
                    *ctime = Some(real / 1000);
                }
                let now = Time::new(real, monotonic);
                state.observe(now);
                match rng.u8(..4) {
                    0 => under_way.push((state.begin_change(now.second), None)),
                    1 if !under_way.is_empty() => {
                        let (number, ctime) = under_way.remove(rng.usize(..under_way.len()));
                        tracked.extend(ctime.map(|ctime| (step, ctime)));
                        state.end_change(number);
                    }
                    2 => rounds.push((step, state.begin_round(now))),
                    3 if !rounds.is_empty() => {
                        let (began, round) = rounds.remove(0);
                        tracked.retain(|(entered, _)| *entered > began);
                        state.end_round(round, true);
                    }
                    _ => {}
                }
                let dirty =
                    tracked.iter().map(|it| it.1).chain(under_way.iter().flat_map(|it| it.1));
                let (oldest, since) = (dirty.min(), state.backlog.since);
                assert!(oldest.is_none_or(|it| since.is_some_and(|since| since <= it)), "{seed}");
            }
            under_way.into_iter().for_each(|(number, _)| state.end_change(number));
            let now = Time::new(real, monotonic);
            let (round, change) = (state.begin_round(now), state.begin_change(now.second));
            state.end_round(round, true);
            assert_eq!(state.backlog.since, Some(now.second), "{seed}");
            state.end_change(change);
            let round = state.begin_round(now);
            state.end_round(round, true);
            assert_eq!(state.backlog.since, None, "{seed}");
        }
    }
}
