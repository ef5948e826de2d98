//! What is not yet durable. Plain data: no locks, no clock and no I/O.
//!
//! A file rests, is written in sweeps from its start to its end, and then waits for its fsync. Only an fsync makes it
//! clean, and only of the changes entered before that fsync began. The ranges serve pacing alone, so a wrong range can
//! cost time but never data.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use crate::ranges::Ranges;
use crate::source::{FileId, Source};

/// Counts changes. A barrier or an fsync covers every change up to the generation at which it began.
pub(crate) type Generation = u64;
pub(crate) type Callback = Box<dyn FnOnce() + Send>;

/// Past this many, the ages that an entry has inherited are merged.
const MOST_INHERITED: usize = 4;

/// A moment, in changes and in time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mark {
    pub generation: Generation,
    pub time: Duration,
}

impl Mark {
    fn earliest(self, other: Mark) -> Mark {
        Mark { generation: self.generation.min(other.generation), time: self.time.min(other.time) }
    }
}

/// Names one entry, and not a later one with the same id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Key {
    pub id: FileId,
    born: Generation,
}

pub(crate) enum Change {
    Data(Range<u64>),
    Metadata,
    Unknown,
}

/// Each phase has a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// Ageing, oldest change first.
    Resting,
    /// In a sweep; served in rotation.
    Writing,
    /// Waiting for its fsync, in order of arrival.
    Written,
}

/// One pass over a file. Its window only shrinks, so it ends however hot the file is.
#[derive(Debug, Default)]
pub(crate) struct Sweep {
    pub window: Range<u64>,
    /// The file's backlog when the sweep began.
    pub bytes: u64,
    /// The pass began with a barrier waiting and with all dirty ranges known.
    pub serves_barrier: bool,
}

pub(crate) struct Entry {
    pub source: Arc<dyn Source>,
    pub dirty: Ranges,
    /// Bytes taken from `dirty` that have not reached the disk yet.
    pub submitted: u64,
    /// `dirty` may be incomplete.
    pub suspect: bool,
    pub sweep: Sweep,
    /// No change before this one is outstanding.
    pub oldest: Mark,
    /// When it joined its queue.
    pub queued_at: Duration,
    born: Generation,
    newest: Generation,
    phase: Phase,
    place: u64,
    waiters: Vec<(Generation, Callback)>,
    /// The ages of discarded files, each with the change that an fsync must cover to end it.
    inherited: Vec<(Generation, Mark)>,
    /// An fsync has begun since the last of them, and is to pay that whatever comes after it.
    fsync_began: bool,
}

/// What leaves the tracker. It holds the caller's code, so it must be run and dropped outside the lock.
#[derive(Default)]
#[must_use]
pub(crate) struct Released {
    pub callbacks: Vec<Callback>,
    pub _source: Option<Arc<dyn Source>>,
}

#[derive(Default)]
pub(crate) struct Tracker {
    entries: HashMap<FileId, Box<Entry>>,
    by_age: BTreeSet<(Generation, FileId)>,
    queues: [BTreeSet<(u64, FileId)>; 3],
    generation: Generation,
    last_place: u64,
    /// Wide, because a caller may name ranges of any size.
    bytes: u128,
    ranges: usize,
    /// A barrier waits for the changes up to this one.
    urgent: Generation,
}

impl Entry {
    pub fn backlog(&self) -> u64 {
        self.dirty.bytes().saturating_add(self.submitted)
    }
}

impl Tracker {
    pub fn generation(&self) -> Generation {
        self.generation
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.try_into().unwrap_or(u64::MAX)
    }

    pub fn files(&self) -> usize {
        self.entries.len()
    }

    pub fn ranges(&self) -> usize {
        self.ranges
    }

    pub fn key(&self, id: FileId) -> Option<Key> {
        self.entries.get(&id).map(|entry| Key { id, born: entry.born })
    }

    pub fn get(&self, key: Key) -> Option<&Entry> {
        self.entries.get(&key.id).map(Box::as_ref).filter(|entry| entry.born == key.born)
    }

    pub fn queue(&self, phase: Phase) -> impl ExactSizeIterator<Item = (Key, &Entry)> {
        self.queues[phase as usize].iter().map(|&(_, id)| {
            let entry = &*self.entries[&id];
            (Key { id, born: entry.born }, entry)
        })
    }

    /// The entries with a change at or before `generation`, oldest first.
    pub fn outstanding(&self, generation: Generation) -> impl Iterator<Item = &Entry> {
        self.by_age.range(..=(generation, FileId::MAX)).map(|(_, id)| &*self.entries[id])
    }

    pub fn hurry(&mut self, generation: Generation) {
        self.urgent = self.urgent.max(generation);
    }

    pub fn is_urgent(&self, entry: &Entry) -> bool {
        self.is_awaited(entry.oldest)
    }

    pub fn is_awaited(&self, change: Mark) -> bool {
        change.generation <= self.urgent
    }

    pub fn has_urgent(&self) -> bool {
        self.by_age.first().is_some_and(|&(oldest, _)| oldest <= self.urgent)
    }

    /// Enters a change, and starts to track the file if it was clean.
    pub fn enter(&mut self, id: FileId, change: &Change, source: &Arc<dyn Source>, now: Duration) {
        if !self.entries.contains_key(&id) {
            self.admit(id, Arc::clone(source), now);
        }
        self.record(id, change);
    }

    fn admit(&mut self, id: FileId, source: Arc<dyn Source>, now: Duration) {
        let born = self.generation + 1;
        let entry = Entry {
            source,
            dirty: Ranges::default(),
            submitted: 0,
            suspect: false,
            sweep: Sweep::default(),
            oldest: Mark { generation: born, time: now },
            queued_at: now,
            born,
            newest: born,
            phase: Phase::Resting,
            place: born,
            waiters: Vec::new(),
            inherited: Vec::new(),
            fsync_began: false,
        };
        self.entries.insert(id, Box::new(entry));
        self.by_age.insert((born, id));
        self.queues[Phase::Resting as usize].insert((born, id));
    }

    /// Enters a change to a tracked file. Returns false, and does nothing, if the file is clean.
    pub fn record(&mut self, id: FileId, change: &Change) -> bool {
        let generation = self.generation + 1;
        let recorded = self.edit_by_id(id, |entry| {
            entry.newest = generation;
            match change {
                Change::Data(range) => entry.dirty.insert(range.clone()),
                Change::Metadata => {}
                Change::Unknown => entry.suspect = true,
            }
        });
        self.generation += u64::from(recorded.is_some());
        recorded.is_some()
    }

    /// Changes an entry and keeps the totals right.
    pub fn edit<T>(&mut self, key: Key, change: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        self.edit_by_id(key.id, |entry| (entry.born == key.born).then(|| change(entry)))?
    }

    pub fn edit_by_id<T>(&mut self, id: FileId, change: impl FnOnce(&mut Entry) -> T) -> Option<T> {
        let entry = self.entries.get_mut(&id)?;
        let (bytes, ranges) = (entry.backlog(), entry.dirty.count());
        let result = change(entry);
        self.bytes = self.bytes + u128::from(entry.backlog()) - u128::from(bytes);
        self.ranges = self.ranges + entry.dirty.count() - ranges;
        Some(result)
    }

    /// Moves an entry to the back of a queue; among the resting, to the place of its age.
    pub fn enqueue(&mut self, key: Key, phase: Phase, now: Duration) {
        let Some(entry) = self.entries.get_mut(&key.id).filter(|entry| entry.born == key.born)
        else {
            return;
        };
        self.queues[entry.phase as usize].remove(&(entry.place, key.id));
        self.last_place += 1;
        entry.place =
            if phase == Phase::Resting { entry.oldest.generation } else { self.last_place };
        entry.phase = phase;
        entry.queued_at = now;
        self.queues[phase as usize].insert((entry.place, key.id));
    }

    /// Begins a sweep over what is dirty now.
    pub fn begin_sweep(&mut self, key: Key, now: Duration) {
        let urgent = self.urgent;
        let has_data = self.edit(key, |entry| {
            let serves_barrier = entry.oldest.generation <= urgent && !entry.suspect;
            entry.sweep =
                Sweep { window: 0..entry.dirty.end(), bytes: entry.dirty.bytes(), serves_barrier };
            entry.sweep.bytes > 0
        });
        let phase = if has_data == Some(true) { Phase::Writing } else { Phase::Written };
        self.enqueue(key, phase, now);
    }

    /// Hands all of a file's ranges to an fsync that is about to begin. Returns their size.
    pub fn submit_all(&mut self, key: Key) -> u64 {
        let submit = |entry: &mut Entry| {
            let bytes = std::mem::take(&mut entry.dirty).bytes();
            entry.submitted = entry.submitted.saturating_add(bytes);
            (entry.suspect, entry.fsync_began) = (false, true);
            bytes
        };
        self.edit(key, submit).unwrap_or(0)
    }

    /// Notes that submitted bytes are no longer on their way.
    pub fn landed(&mut self, key: Key, bytes: u64) {
        self.edit(key, |entry| entry.submitted = entry.submitted.saturating_sub(bytes));
    }

    /// Keeps `callback` until the changes entered so far are retired. Hands it back if there are none.
    pub fn wait_for(&mut self, id: FileId, callback: Callback) -> Option<Callback> {
        let Some(entry) = self.entries.get_mut(&id) else { return Some(callback) };
        entry.waiters.push((entry.newest, callback));
        None
    }

    /// Dates a file's changes back to `since`. Returns false if it has none.
    pub fn inherit(&mut self, id: FileId, since: Mark) -> bool {
        let Some(entry) = self.entries.get_mut(&id) else { return false };
        let merges =
            !std::mem::take(&mut entry.fsync_began) || entry.inherited.len() >= MOST_INHERITED;
        let last = entry.inherited.pop_if(|_| merges);
        entry.inherited.push((entry.newest, last.map_or(since, |(_, last)| last.earliest(since))));
        self.by_age.remove(&(entry.oldest.generation, id));
        entry.oldest = entry.oldest.earliest(since);
        self.by_age.insert((entry.oldest.generation, id));
        if entry.phase == Phase::Resting {
            let (key, now) = (Key { id, born: entry.born }, entry.queued_at);
            self.enqueue(key, Phase::Resting, now);
        }
        true
    }

    /// Forgets the changes up to `covered`. Later ones go back to rest.
    pub fn retire(&mut self, key: Key, covered: Mark) -> Released {
        let Some(entry) = self.entries.get_mut(&key.id).filter(|entry| entry.born == key.born)
        else {
            return Released::default();
        };
        if entry.newest <= covered.generation {
            return self.remove(key.id);
        }
        if entry.oldest.generation > covered.generation {
            return Released::default();
        }
        self.by_age.remove(&(entry.oldest.generation, key.id));
        entry.inherited.retain(|(change, _)| *change > covered.generation);
        let next = Mark { generation: covered.generation + 1, time: covered.time };
        entry.oldest =
            entry.inherited.iter().fold(next, |oldest, (_, since)| oldest.earliest(*since));
        self.by_age.insert((entry.oldest.generation, key.id));
        let due = entry.waiters.extract_if(.., |(generation, _)| *generation <= covered.generation);
        let callbacks = due.map(|(_, callback)| callback).collect();
        self.enqueue(key, Phase::Resting, covered.time);
        Released { callbacks, _source: None }
    }

    pub fn remove(&mut self, id: FileId) -> Released {
        let Some(entry) = self.entries.remove(&id) else { return Released::default() };
        self.by_age.remove(&(entry.oldest.generation, id));
        self.queues[entry.phase as usize].remove(&(entry.place, id));
        self.bytes -= u128::from(entry.backlog());
        self.ranges -= entry.dirty.count();
        if self.entries.capacity() > 8 * self.entries.len().max(8) {
            self.entries.shrink_to(2 * self.entries.len());
        }
        let callbacks = entry.waiters.into_iter().map(|(_, callback)| callback).collect();
        Released { callbacks, _source: Some(entry.source) }
    }
}
