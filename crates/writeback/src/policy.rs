//! What may be written now: pure functions of the tracker, the budget and the time.

use std::time::Duration;

use crate::budget::Budget;
use crate::ranges::PAGE;
use crate::tracker::{Entry, Phase, Tracker};

/// The number of files at which writers are held back, as they are at `max_dirty`.
pub(crate) const MAX_FILES: usize = 1 << 16;
/// The same for separate dirty ranges.
pub(crate) const MAX_RANGES: usize = 1 << 18;
/// Cloud volumes count a longer write as several operations.
pub(crate) const BYTES_PER_OPERATION: u64 = 256 << 10;
/// Also the most descriptors that the flusher holds.
pub(crate) const FILES_PER_WRITE: usize = 16;
const OPERATIONS_PER_JOB: u64 = 128;
/// Under a cap, a job is this part of a second's allowance, which keeps the flow even.
const JOBS_PER_SECOND: u64 = 10;
/// How long written files wait for company, so that one journal commit serves many.
const FSYNC_DELAY: Duration = Duration::from_secs(1);
/// How long past `flush_age` a file may wait for others to ripen.
const LONGEST_BATCH: Duration = Duration::from_millis(250);

/// An amount of disk work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cost {
    pub bytes: u64,
    pub operations: u64,
}

impl Cost {
    pub fn of_write(bytes: u64) -> Cost {
        Cost { bytes, operations: bytes.div_ceil(BYTES_PER_OPERATION) }
    }

    /// An fsync, and the dirty ranges that it takes along.
    pub fn of_fsync(entry: &Entry) -> Cost {
        let bytes = entry.dirty.bytes();
        Cost { bytes, operations: 1 + entry.dirty.count() as u64 + bytes / BYTES_PER_OPERATION }
    }

    pub fn plus(self, other: Cost) -> Cost {
        Cost {
            bytes: self.bytes.saturating_add(other.bytes),
            operations: self.operations.saturating_add(other.operations),
        }
    }

    pub fn fits(self, limit: Cost) -> bool {
        self.bytes <= limit.bytes && self.operations <= limit.operations
    }

    /// How long the caps take to allow this much.
    pub fn time(self, budget: &Budget) -> Duration {
        let at = |amount: u64, cap: Option<u64>| {
            let nanoseconds =
                cap.map_or(0, |cap| (u128::from(amount) * 1_000_000_000).div_ceil(cap.into()));
            Duration::from_nanos(nanoseconds.try_into().unwrap_or(u64::MAX))
        };
        at(self.bytes, budget.flush_rate).max(at(self.operations, budget.flush_iops))
    }
}

/// The most that one job may do. Only one job is in flight at a time.
pub(crate) fn job_limit(budget: &Budget) -> Cost {
    let share = |cap: Option<u64>| cap.map_or(u64::MAX, |cap| cap / JOBS_PER_SECOND);
    let bytes = budget.flush_inflight.min(share(budget.flush_rate));
    let most_operations = OPERATIONS_PER_JOB.max(bytes / BYTES_PER_OPERATION);
    // Two operations let a file be synced along with its last page.
    Cost {
        bytes: (bytes / PAGE).max(1) * PAGE,
        operations: share(budget.flush_iops).clamp(2, most_operations),
    }
}

/// Whether the backlog is past half of a limit. Nothing rests then.
pub(crate) fn under_pressure(tracker: &Tracker, budget: &Budget) -> bool {
    budget.max_dirty.is_some_and(|limit| tracker.bytes() > limit / 2)
        || tracker.files() > MAX_FILES / 2
        || tracker.ranges() > MAX_RANGES / 2
}

/// When a change has rested enough. The time is rounded up so that files ripen in batches: one by
/// one, each would cost a journal commit.
pub(crate) fn due(changed_at: Duration, budget: &Budget) -> Duration {
    let (due, batch) = (changed_at + budget.flush_age, (budget.flush_age / 10).min(LONGEST_BATCH));
    let rounded = due.as_nanos().checked_next_multiple_of(batch.as_nanos());
    rounded.map_or(due, Duration::from_nanos_u128)
}

/// When the oldest resting file is due to be written.
pub(crate) fn ripens_at(tracker: &Tracker, budget: &Budget) -> Option<Duration> {
    let (_, entry) = tracker.queue(Phase::Resting).next()?;
    // Pressure wakes only enough files to fill a job, so that the youngest still get their chance to be deleted.
    let is_needed = under_pressure(tracker, budget)
        && tracker.queue(Phase::Writing).len() < FILES_PER_WRITE
        && tracker.queue(Phase::Written).len() < MAX_FILES / 16;
    Some(if tracker.is_urgent(entry) || is_needed {
        Duration::ZERO
    } else {
        due(entry.oldest.time, budget)
    })
}

/// Which queue to serve. Writes go first, until a written file has waited long enough.
pub(crate) fn next_phase(tracker: &Tracker, now: Duration) -> Option<Phase> {
    let has_writes = tracker.queue(Phase::Writing).len() > 0;
    match tracker.queue(Phase::Written).next() {
        Some((_, entry)) if !has_writes || entry.queued_at + FSYNC_DELAY <= now => {
            Some(Phase::Written)
        }
        _ => has_writes.then_some(Phase::Writing),
    }
}

/// Whether a written file needs another sweep first. An fsync writes all that is dirty, at no pace.
///
/// A barrier must end even if a writer outruns the disk, so it takes the burst once sweeps stop gaining.
pub(crate) fn needs_sweep(entry: &Entry, limit: Cost) -> bool {
    let is_outrun = entry.sweep.serves_barrier
        && entry.sweep.bytes > 0
        && entry.dirty.bytes() > entry.sweep.bytes / 2;
    !Cost::of_fsync(entry).fits(limit) && !is_outrun
}
