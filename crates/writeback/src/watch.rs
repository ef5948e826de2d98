//! Files that are written behind our back, and so have to be polled.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use crate::device::Status;
use crate::engine::Engine;
use crate::job::open_source;
use crate::tracker::Change;
use crate::{FileId, Source};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);
/// Polls slow down to this while nothing changes.
const LONGEST_INTERVAL: Duration = Duration::from_secs(8);

struct Watch {
    source: Arc<dyn Source>,
    seen: Option<Status>,
}

#[derive(Default)]
pub(crate) struct Watches {
    files: HashMap<FileId, Watch>,
    interval: Duration,
    due: Duration,
}

impl Watches {
    /// Returns the source that this replaces, to be dropped outside the lock.
    pub fn insert(
        &mut self,
        id: FileId,
        source: Arc<dyn Source>,
        now: Duration,
    ) -> Option<Arc<dyn Source>> {
        self.interval = SHORTEST_INTERVAL;
        self.due = self.due().unwrap_or(Duration::MAX).min(now + self.interval);
        self.files.insert(id, Watch { source, seen: None }).map(|watch| watch.source)
    }

    pub fn remove(&mut self, id: FileId) -> Option<Arc<dyn Source>> {
        self.files.remove(&id).map(|watch| watch.source)
    }

    pub fn contains(&self, id: FileId) -> bool {
        self.files.contains_key(&id)
    }

    pub fn iter(&self) -> impl Iterator<Item = (FileId, Arc<dyn Source>)> {
        self.files.iter().map(|(&id, watch)| (id, Arc::clone(&watch.source)))
    }

    pub fn due(&self) -> Option<Duration> {
        (!self.files.is_empty()).then_some(self.due)
    }
}

/// Enters what has changed in each watched file since the last poll.
pub(crate) fn poll(engine: &Engine) {
    let began = engine.device.now();
    let files: Vec<_> = engine.state.lock().watches.iter().collect();
    let changed = files.iter().filter(|(id, source)| poll_file(engine, *id, source)).count();
    let now = engine.device.now();
    let watches = &mut engine.state.lock().watches;
    watches.interval =
        if changed > 0 { SHORTEST_INTERVAL } else { (watches.interval * 2).min(LONGEST_INTERVAL) };
    // However many files are watched, polling takes a tenth of the flusher's time at most.
    watches.due = now + watches.interval.max((now - began) * 9);
}

fn poll_file(engine: &Engine, id: FileId, source: &Arc<dyn Source>) -> bool {
    // A failure is no loss: barriers and `unwatch` enter the file whatever the polls saw.
    let Ok(Some(open)) = open_source(engine, &**source) else { return false };
    let dirty = engine.device.dirty_ranges(open.file.as_fd(), open.status.size);
    let mut state = engine.state.lock();
    let Some(watch) =
        state.watches.files.get_mut(&id).filter(|watch| Arc::ptr_eq(&watch.source, source))
    else {
        return false;
    };
    let is_unchanged = watch.seen.replace(open.status) == Some(open.status);
    if is_unchanged && dirty.as_ref().is_none_or(Vec::is_empty) {
        return false;
    }
    let change = if dirty.is_some() { Change::Metadata } else { Change::Unknown };
    state.tracker.enter(id, &change, source, engine.device.now());
    state.tracker.edit_by_id(id, |entry| {
        dirty.into_iter().flatten().for_each(|range| entry.dirty.insert(range))
    });
    true
}
