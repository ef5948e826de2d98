//! Files that are written behind our back, and so have to be polled.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::device::Status;
use crate::source::{FileId, Source};

pub const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);
/// Polls slow down to this while nothing changes.
pub const LONGEST_INTERVAL: Duration = Duration::from_secs(8);

pub struct Watch {
    pub source: Arc<dyn Source>,
    pub seen: Option<Status>,
}

#[derive(Default)]
pub(crate) struct Watches {
    pub files: HashMap<FileId, Watch>,
    pub interval: Duration,
    pub due: Duration,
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
