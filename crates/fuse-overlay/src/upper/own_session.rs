//! This daemon's session. On a full disk it is begun later, once the user has made room.

use std::ffi::OsStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::workdir::{earliest_change, flag_trusted_markers};
use super::{Overhead, STATE_DIR, Session, Staged};
use crate::sys::{Handle, NO_ROOM, OrLog, Result, ResultExt};

type Listener = Box<dyn Fn(&Session) + Send + Sync>;

pub struct OwnSession {
    /// As in [`Session`].
    pub since: i64,
    pub overhead: Arc<Overhead>,
    session: OnceLock<Arc<Session>>,
    /// The work directory, until the session has begun. Locked while that is tried.
    work: Mutex<Option<Handle>>,
    has_trusted_markers: AtomicBool,
    on_begin: OnceLock<Listener>,
}

impl From<Arc<Session>> for OwnSession {
    fn from(session: Arc<Session>) -> Self {
        let (overhead, work, has_trusted_markers, on_begin) = Default::default();
        Self {
            since: session.since,
            session: session.into(),
            overhead,
            work,
            has_trusted_markers,
            on_begin,
        }
    }
}

impl OwnSession {
    /// For a workdir that has no room for a session now.
    pub fn postponed(work: Handle, inherited: Option<i64>) -> Self {
        let (overhead, session, has_trusted_markers, on_begin) = Default::default();
        let (since, work) = (earliest_change(inherited), Mutex::new(Some(work)));
        Self { since, overhead, session, work, has_trusted_markers, on_begin }
    }

    pub fn existing(&self) -> Option<&Arc<Session>> {
        self.session.get()
    }

    /// Calls `listener` now, or else when the session begins. No request may be running.
    pub fn when_begun(&self, listener: impl Fn(&Session) + Send + Sync + 'static) {
        let listener = self.on_begin.get_or_init(|| Box::new(listener));
        self.existing().inspect(|session| listener(session));
    }

    /// Begins the session if need be.
    pub fn get(&self) -> Result<&Arc<Session>> {
        if let Some(session) = self.existing() {
            return Ok(session);
        }
        let mut waiting = self.work.lock();
        let Some(work) = &*waiting else { return Ok(self.session.wait()) };
        let state_dir = Arc::new(work.ensure_dir(OsStr::new(STATE_DIR))?);
        let session = Session::begin(&state_dir, Some(self.since))?;
        if self.has_trusted_markers.load(Relaxed) {
            flag_trusted_markers(&session.state_dir)
                .or_log("note the kind of markers in the workdir");
        }
        self.on_begin.get().inspect(|listener| listener(&session));
        *waiting = None;
        Ok(self.session.get_or_init(|| session))
    }

    pub fn flag_trusted_markers(&self) -> Result<()> {
        self.has_trusted_markers.store(true, Relaxed);
        let flagged = self.existing().map_or(Ok(()), |it| flag_trusted_markers(&it.state_dir));
        flagged.unless(NO_ROOM).map(drop)
    }

    /// An unused name in the session's directory.
    pub fn reserve(&self) -> Result<Staged> {
        Ok(self.get()?.reserve())
    }

    pub fn remove(&self) -> Result<()> {
        self.existing().map_or(Ok(()), |session| session.remove())
    }
}
