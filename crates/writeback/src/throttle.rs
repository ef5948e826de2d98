//! Measures the flusher's pace, and holds writers to it when the backlog is large.

use std::time::Duration;

use crate::budget::Budget;
use crate::policy::{MAX_FILES, MAX_RANGES};
use crate::tracker::Tracker;

/// The part of a limit from which writers begin to slow down.
const ONSET: f64 = 0.75;
/// The disk's speed in bytes per second, until it is measured.
const ASSUMED_SPEED: f64 = 100e6;
/// What one more file or range is taken to cost the flusher, in seconds.
const ENTRY_COST: f64 = 0.0005;
/// Shorter delays add up until they are worth a sleep.
const SHORTEST_DELAY: Duration = Duration::from_millis(1);
const LONGEST_DELAY: Duration = Duration::from_secs(10);
/// A write waits for at most this many others of its own size, or else for this long.
const MOST_AHEAD: u32 = 64;
const SMALL_WRITE_DELAY: Duration = Duration::from_millis(5);
/// The most, in seconds, that a write waits on the suspicion of a stall.
const STALL_DELAY: f64 = 0.05;
/// The span, in seconds, over which rates are averaged.
const MEMORY: f64 = 1.0;

#[derive(Default)]
pub(crate) struct Throttle {
    /// Recent bytes, and the time that the flusher needed for them, waits included. Both fade.
    recent_bytes: f64,
    recent_seconds: f64,
    last_job: Duration,
    /// All writers queue on this one clock, so many are held as well as one.
    held_until: Duration,
    pub flushed_bytes: u64,
    /// The time during which at least one writer was held, up to `counted_until`.
    throttled: Duration,
    counted_until: Duration,
}

impl Throttle {
    /// Notes a job of the flusher that ended at `now`.
    pub fn measured(&mut self, bytes: u64, took: Duration, now: Duration) {
        let kept = fading(took);
        self.recent_bytes = self.recent_bytes * kept + bytes as f64;
        self.recent_seconds = self.recent_seconds * kept + took.as_secs_f64();
        self.last_job = now;
    }

    /// Bytes per second lately; zero soon after the flusher stops.
    pub fn recent_rate(&self, now: Duration) -> u64 {
        let is_recent = now.saturating_sub(self.last_job).as_secs_f64() < MEMORY;
        self.speed().filter(|_| is_recent).unwrap_or(0.0) as u64
    }

    /// The time for which writers have been held so far. It never goes back.
    pub fn throttled(&self, now: Duration) -> Duration {
        self.throttled.saturating_sub(self.counted_until.saturating_sub(now))
    }

    fn speed(&self) -> Option<f64> {
        (self.recent_seconds > 0.0).then(|| self.recent_bytes / self.recent_seconds)
    }

    /// At a limit a writer gets the flusher's own pace: more below it, and less above.
    pub fn delay(
        &mut self,
        bytes: u64,
        tracker: &Tracker,
        budget: &Budget,
        now: Duration,
    ) -> Duration {
        // Small files and fsyncs make a disk look slow. Too high a guess is safe, because the brake rises steeply.
        let speed = self.speed().unwrap_or(ASSUMED_SPEED).max(ASSUMED_SPEED / 10.0);
        let speed = budget.flush_rate.map_or(speed, |cap| speed.min(cap as f64));
        let fullness = budget.max_dirty.map_or(0.0, |limit| brake(tracker.bytes(), limit));
        let at_full_speed = bytes as f64 / speed;
        // Past the limit the disk has probably stalled, and its last speed says little.
        let for_stall = (fullness.powi(4) * at_full_speed).min(STALL_DELAY);
        let for_bytes = (fullness * at_full_speed).max(for_stall);
        let crowding = brake(tracker.files() as u64, MAX_FILES as u64);
        let scattering = brake(tracker.ranges() as u64, MAX_RANGES as u64);
        let entry_cost =
            budget.flush_iops.map_or(ENTRY_COST, |cap| ENTRY_COST.max(2.0 / cap as f64));
        let seconds = for_bytes.max(crowding.max(scattering) * entry_cost);
        if seconds <= 0.0 {
            return Duration::ZERO;
        }
        let own = Duration::from_secs_f64(seconds.min(LONGEST_DELAY.as_secs_f64()));
        self.held_until = (self.held_until.max(now) + own).min(now + LONGEST_DELAY);
        // A small write does not wait for all the large ones before it.
        let delay = Some((self.held_until - now).min(SMALL_WRITE_DELAY.max(own * MOST_AHEAD)))
            .filter(|&delay| delay >= SHORTEST_DELAY)
            .unwrap_or_default();
        self.throttled += (now + delay).saturating_sub(self.counted_until.max(now));
        self.counted_until = self.counted_until.max(now + delay);
        delay
    }

    /// A delay is reckoned from the backlog of one moment. Far above a limit it is much too long.
    pub fn end_if_drained(&mut self, tracker: &Tracker, budget: &Budget, now: Duration) -> bool {
        let is_drained = budget.max_dirty.is_none_or(|limit| brake(tracker.bytes(), limit) == 0.0)
            && brake(tracker.files() as u64, MAX_FILES as u64) == 0.0
            && brake(tracker.ranges() as u64, MAX_RANGES as u64) == 0.0;
        if is_drained {
            self.throttled = self.throttled(now);
            (self.held_until, self.counted_until) = (now, now);
        }
        is_drained
    }
}

fn fading(elapsed: Duration) -> f64 {
    (-elapsed.as_secs_f64() / MEMORY).exp()
}

/// 0 up to the onset, 1 at the limit, 8 at a quarter above it.
fn brake(amount: u64, limit: u64) -> f64 {
    ((amount as f64 / limit as f64 - ONSET) / (1.0 - ONSET)).max(0.0).powi(3)
}
