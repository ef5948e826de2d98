//! Lets a process without CAP_DAC_OVERRIDE work on its own closed or write-protected upper files.
//!
//! The process gives itself the owner's permissions for the length of one call. A file in the workdir has
//! the true modes meanwhile, so that not even a kill leaves them changed.

use std::cell::Cell;
use std::ffi::OsStr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use host::OrLog;
use host::fs::{Access, FileType, Handle, NO_ROOM, Place, Result, ResultExt, Stat};
use parking_lot::ReentrantMutex;

use crate::format::inode_key;

/// The file has two words for each entry: the inode key, and the true mode.
pub const NOTES: &str = "modes";

#[derive(Default)]
pub struct TemporaryModes {
    /// Has whether an outer call of this thread is going to remove the notes.
    pub lock: ReentrantMutex<Cell<bool>>,
    pub begun: AtomicU64,
    pub ended: AtomicU64,
    /// Where the notes are kept.
    pub state_dir: OnceLock<Arc<Handle>>,
}

/// Puts the mode back when dropped.
pub struct TemporaryMode {
    file: Handle,
    perm: u32,
}

pub fn owners_rights(stat: &Stat) -> u32 {
    if stat.is_dir() { 0o700 } else { 0o600 }
}

impl Drop for TemporaryMode {
    fn drop(&mut self) {
        self.file.chmod(self.perm).or_log("restore a mode in the upper layer");
    }
}

/// Whether modes are widened now, or were when a process was killed.
pub fn has_temporary_modes(state_dir: &Handle) -> Result<bool> {
    Ok(state_dir.entry(OsStr::new(NOTES)).stat().found()?.is_some())
}

impl TemporaryModes {
    pub fn widen(&self, place: Place<'_>) -> Option<TemporaryMode> {
        let file = place.open(Access::Path).ok()?;
        let stat = file.stat().ok()?;
        let needed = owners_rights(&stat);
        if stat.perm & needed == needed || stat.kind == FileType::Symlink {
            return None;
        }
        let note = [inode_key(&stat), stat.perm.into()].map(u64::to_le_bytes);
        self.change_notes(|dir| {
            dir.open_to_append(OsStr::new(NOTES))?.write_all_at(note.as_flattened(), 0)
        });
        file.chmod(stat.perm | needed).ok()?;
        Some(TemporaryMode { file, perm: stat.perm })
    }

    /// Files must be deletable on a full disk too, and an engine may have removed the workdir.
    fn change_notes(&self, change: impl FnOnce(&Handle) -> Result<()>) {
        let changed = self.state_dir.get().map_or(Ok(()), |dir| change(dir));
        changed.unless(NO_ROOM).found().or_log("note a mode in the workdir");
    }

    /// Runs `work`, which has put back all modes when it returns.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        let is_nested = self.lock.lock();
        let was_nested = is_nested.replace(true);
        self.begun.fetch_add(1, SeqCst);
        let outcome = work();
        self.ended.fetch_add(1, SeqCst);
        is_nested.set(was_nested);
        if !was_nested {
            self.change_notes(|dir| dir.unlink(OsStr::new(NOTES)));
        }
        outcome
    }
}
