//! One daemon's own directory in the workdir, and those that other daemons have there.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use layer::format::names::DEFAULT_ACL;

use super::Slot;
use crate::sys::{Errno, Handle, OrLog, Result, ResultExt, XattrFlags};

/// The digit is the version of all that is inside.
pub const STATE_DIR: &str = "tricklefs.1";
/// In that directory, and in one another.
pub const CHECKPOINTS_DIR: &str = "checkpoints";
pub const OBJECTS_DIR: &str = "objects";
pub const CHECKPOINTS_LOG: &str = "log";
/// On the first, for those who cannot see the markers themselves.
const TRUSTED_FLAG: &str = "user.tricklefs.trusted";

/// On a session's directory: a second, in decimal, that stands in for the one in its name.
const WATERMARK: &str = "user.tricklefs.since";

/// Whether a mount with the workdir `work` wrote `trusted.` markers, or may have.
pub fn had_trusted_markers(work: &Handle) -> bool {
    let flag = work.entry(OsStr::new(STATE_DIR)).xattr(OsStr::new(TRUSTED_FLAG));
    matches!(flag, Ok(Some(_)) | Err(Errno::ACCESS))
}

/// Says in `state_dir` that the upper has `trusted.` markers.
pub fn flag_trusted_markers(state_dir: &Handle) -> Result<()> {
    let set = state_dir.set_xattr(OsStr::new(TRUSTED_FLAG), b"y", XattrFlags::CREATE);
    set.unless(&[Errno::EXIST, Errno::OPNOTSUPP, Errno::PERM]).map(drop)
}

pub fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// The second from which a daemon that starts now must count changes as not durable.
pub(super) fn earliest_change(inherited: Option<i64>) -> i64 {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs());
    // File times come from a coarser clock.
    inherited.unwrap_or(i64::MAX).min(now.saturating_sub(1) as i64)
}

/// A directory `SINCE-RANDOM`, locked for as long as its daemon lives. Changes made to the upper
/// from second SINCE on may not be durable while it exists.
pub struct Session {
    pub state_dir: Arc<Handle>,
    pub dir: Arc<Handle>,
    pub since: i64,
    name: OsString,
    next_name: AtomicU64,
}

#[derive(Default)]
pub struct Predecessors {
    /// The earliest time from which one of them, dead or alive, may have a backlog.
    pub since: Option<i64>,
    /// Locked by us, so that nobody else recovers them too.
    pub dead: Vec<Session>,
    pub alive: usize,
}

impl Predecessors {
    pub fn find(state_dir: &Arc<Handle>) -> Result<Self> {
        let mut found = Self::default();
        for entry in state_dir.entries()? {
            let Some(named) = Session::time_in(&entry.name) else { continue };
            let watermark =
                state_dir.entry(&entry.name).xattr(OsStr::new(WATERMARK)).ok().flatten();
            let since = watermark.and_then(|it| str::from_utf8(&it).ok()?.parse().ok());
            let since = since.unwrap_or(named);
            found.since = Some(found.since.map_or(since, |earlier| earlier.min(since)));
            // A session that cannot be opened or locked may be alive, and is left alone.
            match Session::claim(state_dir, entry.name, since) {
                Ok(Some(dead)) => found.dead.push(dead),
                _ => found.alive += 1,
            }
        }
        Ok(found)
    }
}

impl Session {
    /// The time that a session's name starts with. `None` for any other entry of the workdir.
    pub fn time_in(name: &OsStr) -> Option<i64> {
        name.to_str()?.split_once('-')?.0.parse().ok()
    }

    pub fn begin(state_dir: &Arc<Handle>, inherited: Option<i64>) -> Result<Arc<Self>> {
        let since = earliest_change(inherited);
        for _ in 0..16 {
            let name = OsString::from(format!("{since}-{:016x}", random()));
            state_dir.mkdir(&name, 0o700)?;
            // Until it is locked, another daemon may take it for a dead one's and remove it.
            if let Some(session) = Self::claim(state_dir, name, since).found()?.flatten() {
                session.clear_inherited_attributes()?;
                return Ok(Arc::new(session));
            }
        }
        Err(Errno::BUSY)
    }

    fn claim(state_dir: &Arc<Handle>, name: OsString, since: i64) -> Result<Option<Self>> {
        let dir = Arc::new(state_dir.open_dir(&name)?);
        let ours = dir.try_lock()? && dir.stat()?.nlink > 0;
        let (state_dir, next_name) = (state_dir.clone(), 0.into());
        Ok(ours.then(|| Self { state_dir, dir, since, name, next_name }))
    }

    /// Goes on with the session of a server that has died. `dir` still has its lock.
    pub fn restore(
        state_dir: Arc<Handle>,
        dir: Arc<Handle>,
        since: i64,
        name: OsString,
    ) -> Result<Arc<Self>> {
        let session = Self { state_dir, dir, since, name, next_name: 0.into() };
        let taken = session.staged_names()?.into_iter().map(|(number, _)| number + 1).max();
        session.next_name.store(taken.unwrap_or(0), Relaxed);
        Ok(Arc::new(session))
    }

    /// An engine may have deleted the workdir of a mount that is still draining.
    fn staged_names(&self) -> Result<Vec<(u64, OsString)>> {
        let names = self.dir.entries().found()?.into_iter().flatten().map(|entry| entry.name);
        Ok(names.filter_map(|name| Some((name.to_str()?.parse().ok()?, name))).collect())
    }

    /// Takes over a name that the last server had reserved.
    pub fn staged(self: &Arc<Self>, name: OsString) -> Staged {
        Staged { session: self.clone(), name: Some(name) }
    }

    /// Removes what the last server had staged. Nothing else may be staged yet.
    pub fn clear_staged(self: &Arc<Self>, in_use: &HashSet<OsString>) -> Result<()> {
        let left = self.staged_names()?.into_iter().filter(|(_, name)| !in_use.contains(name));
        left.for_each(|(_, name)| drop(self.staged(name)));
        Ok(())
    }

    pub fn name(&self) -> &OsStr {
        &self.name
    }

    /// Staged files must not inherit a group or an ACL from the workdir.
    fn clear_inherited_attributes(&self) -> Result<()> {
        let absent = [Errno::NODATA, Errno::OPNOTSUPP, Errno::ACCESS, Errno::NOSYS];
        self.dir.remove_xattr(OsStr::new(DEFAULT_ACL)).unless(&absent)?;
        self.dir.chmod(0o700)
    }

    /// Says that all changes before the second `since` are durable.
    pub fn set_watermark(&self, since: i64) -> Result<()> {
        self.dir.set_xattr(OsStr::new(WATERMARK), since.to_string().as_bytes(), XattrFlags::empty())
    }

    pub fn slot<'a>(&'a self, name: &'a OsStr) -> Slot<'a> {
        Slot { dir: &self.dir, name }
    }

    /// An unused name.
    pub fn reserve(self: &Arc<Self>) -> Staged {
        let name = self.next_name.fetch_add(1, Relaxed).to_string().into();
        Staged { session: self.clone(), name: Some(name) }
    }

    pub fn remove(&self) -> Result<()> {
        self.state_dir.remove_tree(&self.name)
    }
}

/// A name in the session's directory. Whatever has it is removed when this is dropped.
pub struct Staged {
    session: Arc<Session>,
    name: Option<OsString>,
}

impl Staged {
    pub fn slot(&self) -> Slot<'_> {
        self.session.slot(self.name.as_deref().unwrap_or_default())
    }

    /// Leaves whatever has the name where it is.
    pub fn keep(mut self) -> OsString {
        self.name.take().unwrap_or_default()
    }

    /// The name is known to be free again.
    pub fn moved_away(mut self) {
        self.name = None;
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        if let Some(name) = &self.name {
            self.session.dir.remove_tree(name).or_log("remove a staging file");
        }
    }
}
