//! Lets a daemon without CAP_DAC_OVERRIDE work on its own write-protected upper files.
//!
//! It gives itself the owner's permissions for the length of one call.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use super::{Layer, Role};
use crate::sys::{Access, Errno, FileType, Handle, Place, Result, ResultExt};

#[derive(Default)]
pub struct Grants {
    lock: ReentrantMutex<()>,
    begun: AtomicU64,
    ended: AtomicU64,
}

/// Puts the mode back when dropped.
struct Grant {
    file: Handle,
    perm: u32,
}

impl Grant {
    fn on(place: Place<'_>) -> Option<Self> {
        let file = place.open(Access::Path).ok()?;
        let stat = file.stat().ok()?;
        let needed = if stat.is_dir() { 0o700 } else { 0o600 };
        if stat.perm & needed == needed || stat.kind == FileType::Symlink {
            return None;
        }
        file.chmod(stat.perm | needed).ok()?;
        Some(Self { file, perm: stat.perm })
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        self.file.chmod(self.perm).or_log("restore a mode in the upper layer");
    }
}

impl Layer {
    /// Runs `operation`, and again with access to `places` and their directories if it lacks that.
    pub fn with_access<T>(
        &self,
        places: &[Place<'_>],
        operation: impl Fn() -> Result<T>,
    ) -> Result<T> {
        match operation() {
            Err(Errno::ACCESS) if self.role == Role::Upper => {}
            other => return other,
        }
        let _modes = self.lock_modes();
        self.grants.begun.fetch_add(1, SeqCst);
        // A grant that cannot be made shows as the operation's own EACCES.
        let mut grants = Vec::new();
        for &place in places {
            if let Place::Entry(dir, _) = place {
                grants.extend(Grant::on(dir.place()));
            }
            grants.extend(Grant::on(place));
        }
        let outcome = operation();
        drop(grants);
        self.grants.ended.fetch_add(1, SeqCst);
        outcome
    }

    /// Held to change a mode, so that the end of a grant cannot undo the change.
    pub fn lock_modes(&self) -> ReentrantMutexGuard<'_, ()> {
        self.grants.lock.lock()
    }

    /// Runs `read` so that it sees no mode that another thread has granted itself.
    pub(super) fn between_grants<T>(&self, read: impl Fn() -> T) -> T {
        let ended = self.grants.ended.load(SeqCst);
        let seen = read();
        if self.grants.begun.load(SeqCst) == ended {
            return seen;
        }
        let _modes = self.lock_modes();
        read()
    }
}
