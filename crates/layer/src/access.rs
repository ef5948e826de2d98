//! Calls on a layer that may need a temporary mode, and mending such modes after a kill.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use host::fs::{Access, Errno, Handle, Place, Result, ResultExt};
use parking_lot::ReentrantMutexGuard;

use crate::format::inode_key;
use crate::temporary_mode::{NOTES, owners_rights};
use crate::{Cursor, DirLayer, Layer, LayerPlace, Role};

impl Layer {
    /// From now on modes are noted in `state_dir`, and widened in a frozen upper too.
    pub fn note_modes_in(&self, state_dir: Arc<Handle>) {
        self.temporary_modes.state_dir.get_or_init(|| state_dir);
    }

    /// Runs `operation`, and again with access to `places` and their directories if it lacks that.
    pub fn with_access<T>(&self, places: &[Place], operation: impl Fn() -> Result<T>) -> Result<T> {
        let modes = &self.temporary_modes;
        match operation() {
            Err(Errno::ACCESS) if self.role == Role::Upper || modes.state_dir.get().is_some() => {}
            other => return other,
        }
        modes.during(|| {
            // A mode that cannot be widened shows as the operation's own EACCES.
            let mut widened = Vec::new();
            for &place in places {
                if let Place::Entry(dir, _) = place {
                    widened.extend(modes.widen(dir.place()));
                }
                widened.extend(modes.widen(place));
            }
            operation()
        })
    }

    /// Like [`Self::with_access`], in any kind of layer.
    pub(crate) fn with_access_to<T>(
        &self,
        place: LayerPlace<'_>,
        operation: impl Fn() -> Result<T>,
    ) -> Result<T> {
        self.with_access(place.on_disk().as_slice(), operation)
    }

    /// Held to change a mode, so that restoring a temporary one cannot undo the change.
    pub fn lock_modes(&self) -> ReentrantMutexGuard<'_, impl Sized> {
        self.temporary_modes.lock.lock()
    }

    /// How often modes have been widened and put back, which moves ctimes.
    pub fn widenings(&self) -> u64 {
        self.temporary_modes.ended.load(SeqCst)
    }

    /// Runs `read` so that it sees no temporary mode of another thread.
    pub(crate) fn with_true_modes<T>(&self, read: impl Fn() -> T) -> T {
        let ended = self.temporary_modes.ended.load(SeqCst);
        let seen = read();
        if self.temporary_modes.begun.load(SeqCst) == ended {
            return seen;
        }
        let _modes = self.lock_modes();
        read()
    }
}

impl DirLayer {
    /// Puts back the modes that a killed process has left widened. Nobody else uses the layer.
    pub fn restore_modes(&self) -> Result<()> {
        let open = |dir: &Arc<Handle>| dir.entry(OsStr::new(NOTES)).open(Access::Read).found();
        let Some(file) = self.temporary_modes.state_dir.get().map(open).transpose()?.flatten()
        else {
            return Ok(());
        };
        let bytes = file.read_all()?;
        let words: Vec<_> = bytes.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)).collect();
        let noted = words.as_chunks().0.iter().map(|&[inode, perm]| (inode, perm as u32));
        self.temporary_modes.during(|| self.find_and_restore(noted.collect()))
    }

    /// A note has no path, since the call that it is for may be a rename.
    fn find_and_restore(&self, mut noted: HashMap<u64, u32>) -> Result<()> {
        let (cursor, mut waiting) = (Cursor::new(self), vec![PathBuf::from("/")]);
        let mut restore = |place: Place<'_>| {
            // Our own mount may be on top of a directory, and does not answer yet.
            let stat = match place {
                Place::Entry(dir, _) => self.with_access(&[dir.place()], || place.stat_cached()),
                Place::Open(_) => place.stat(),
            }?;
            let perm = noted.remove(&inode_key(&stat));
            if let Some(perm) = perm.filter(|perm| stat.perm == perm | owners_rights(&stat)) {
                self.open(place, Access::Path)?.chmod(perm)?;
            }
            Ok(stat.is_dir() && !stat.is_mountpoint)
        };
        restore(self.root.place())?;
        while let Some(path) = waiting.pop() {
            let list =
                |dir: Arc<Handle>| Ok((self.with_access(&[dir.place()], || dir.entries())?, dir));
            // What another user has closed holds nothing that we have widened.
            let Some((entries, dir)) = cursor.dir(&path).and_then(list).unless(&[Errno::ACCESS])?
            else {
                continue;
            };
            for entry in entries {
                if restore(dir.entry(&entry.name)).unless(&[Errno::ACCESS])? == Some(true) {
                    waiting.push(path.join(entry.name));
                }
            }
        }
        Ok(())
    }
}
