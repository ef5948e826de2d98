//! The age of the unwritten changes of a file that is about to be deleted or replaced.

use std::sync::Arc;
use std::time::Duration;

use crate::engine::{Engine, remove_one};
use crate::flusher;
use crate::source::FileId;
use crate::tracker::Mark;

/// How long past `flush_age` one heir after another may be discarded unwritten.
const GRACE: Duration = Duration::from_secs(30);

/// The age of a file's changes, and their place before any barrier.
///
/// A discarded file counts as written only once its removal is durable. Barriers wait while this lives.
pub struct DirtySince {
    engine: Arc<Engine>,
    since: Mark,
}

impl DirtySince {
    pub(crate) fn of(engine: &Arc<Engine>, id: FileId) -> Option<DirtySince> {
        let mut state = engine.state.lock();
        let since = state.tracker.get(state.tracker.key(id)?)?.oldest;
        state.releasing.push(since.generation);
        Some(DirtySince { engine: Arc::clone(engine), since })
    }

    /// Whether an heir that can be discarded in turn would keep a barrier, or durability itself, waiting for ever.
    pub fn is_overdue(&self) -> bool {
        let state = self.engine.state.lock();
        let due = self.since.time.saturating_add(state.budget.flush_age).saturating_add(GRACE);
        state.tracker.is_awaited(self.since) || due < self.engine.device.now()
    }

    /// Makes the changes entered so far for `heir`, the directory or the replacement, as old as these.
    pub fn pass_to(&self, heir: FileId) {
        let mut state = self.engine.state.lock();
        if state.tracker.inherit(heir, self.since) {
            let due = crate::policy::due(self.since.time, &state.budget);
            flusher::wake_if_due(&self.engine, state, Some(due));
        }
    }
}

impl Drop for DirtySince {
    fn drop(&mut self) {
        let mut state = self.engine.state.lock();
        remove_one(&mut state.releasing, self.since.generation);
        self.engine.wake_barriers(&state);
    }
}
