//! Looking for changes in the files that are watched.

use std::os::fd::AsFd;
use std::sync::Arc;

use crate::engine::Engine;
use crate::job::open_source;
use crate::source::{FileId, Source};
use crate::tracker::Change;
use crate::watch::{LONGEST_INTERVAL, SHORTEST_INTERVAL};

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
