//! Turns the policy's choice into one job.

use std::ops::Range;
use std::time::Duration;

use crate::budget::Budget;
use crate::policy::{self, BYTES_PER_OPERATION, Cost, FILES_PER_WRITE};
use crate::tracker::{Entry, Key, Phase, Tracker};

/// Bounds how long the lock is held after a burst of new files.
const RIPENED_PER_PLAN: usize = 512;

pub(crate) struct Job {
    pub work: Work,
    pub cost: Cost,
}

pub(crate) enum Work {
    Write(Vec<(Key, Vec<Range<u64>>)>),
    Fsync(Vec<Key>),
}

/// Returns the next job, or `None` if every file rests. The job may be empty, when planning only moved files along.
pub(crate) fn plan(tracker: &mut Tracker, budget: &Budget, now: Duration) -> Option<Job> {
    for _ in 0..RIPENED_PER_PLAN {
        let is_ripe = policy::ripens_at(tracker, budget).is_some_and(|time| time <= now);
        let Some((key, _)) = tracker.queue(Phase::Resting).next().filter(|_| is_ripe) else {
            break;
        };
        tracker.begin_sweep(key, now);
    }
    let limit = policy::job_limit(budget);
    Some(match policy::next_phase(tracker, now)? {
        Phase::Written => plan_fsyncs(tracker, limit, now),
        _ => plan_writes(tracker, limit, now),
    })
}

fn plan_writes(tracker: &mut Tracker, limit: Cost, now: Duration) -> Job {
    let keys: Vec<Key> =
        tracker.queue(Phase::Writing).take(FILES_PER_WRITE).map(|(key, _)| key).collect();
    let (mut files, mut cost) = (Vec::new(), Cost::default());
    for key in keys {
        let Some((ranges, has_more)) = tracker.edit(key, |entry| submit(entry, &mut cost, limit))
        else {
            continue;
        };
        if has_more && ranges.is_empty() {
            break;
        }
        tracker.enqueue(key, if has_more { Phase::Writing } else { Phase::Written }, now);
        if !ranges.is_empty() {
            files.push((key, ranges));
        }
    }
    Job { work: Work::Write(files), cost }
}

/// Takes as much of a file's sweep as the job has room for, and tells whether more is left.
fn submit(entry: &mut Entry, cost: &mut Cost, limit: Cost) -> (Vec<Range<u64>>, bool) {
    let mut ranges = Vec::new();
    while let Some(dirty) = entry.dirty.first_in(&entry.sweep.window) {
        let room = (limit.bytes - cost.bytes)
            .min((limit.operations - cost.operations) * BYTES_PER_OPERATION);
        let bytes = room.min(dirty.end - dirty.start);
        if bytes == 0 {
            return (ranges, true);
        }
        let range = dirty.start..dirty.start + bytes;
        entry.dirty.remove(range.clone());
        entry.submitted = entry.submitted.saturating_add(bytes);
        entry.sweep.window.start = range.end;
        *cost = cost.plus(Cost::of_write(bytes));
        ranges.push(range);
    }
    (ranges, false)
}

fn plan_fsyncs(tracker: &mut Tracker, limit: Cost, now: Duration) -> Job {
    let (mut files, mut too_dirty, mut cost) = (Vec::new(), Vec::new(), Cost::default());
    for (key, entry) in tracker.queue(Phase::Written).take(RIPENED_PER_PLAN) {
        // A suspect file is judged once the flusher has looked at it.
        let own =
            if entry.suspect { Cost { bytes: 0, operations: 1 } } else { Cost::of_fsync(entry) };
        if !entry.suspect && policy::needs_sweep(entry, limit) {
            too_dirty.push(key);
        } else if files.is_empty() || cost.plus(own).fits(limit) {
            cost = cost.plus(own);
            files.push(key);
        } else {
            break;
        }
    }
    for key in too_dirty {
        tracker.begin_sweep(key, now);
    }
    // A barrier's burst is paid for afterwards: the backlog would only grow during the wait.
    Job { work: Work::Fsync(files), cost: if cost.fits(limit) { cost } else { limit } }
}
