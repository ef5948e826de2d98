//! Mending the upper after an `apply` or a restore that was killed in the middle of a step.
//!
//! Two steps of an apply change the lower first and the upper next. This does their second half, and only reads
//! the lower.

use layer::Cursor;
use layer::format::inode_key;

use super::Overlay;
use crate::sys::{Access, Errno, RenameFlags, Result, ResultExt, fsync_dir};
use crate::upper::{Journal, JournalEntry, Slot};

impl Overlay {
    /// Comes before the first change to a writable upper, and after any other mending.
    pub fn recover_checkpoints(&self) -> host::Result<()> {
        let recover = || {
            self.preserver.look()?;
            let is_due = self.preserver.is_on() && !self.shares_upper();
            if is_due { self.preserver.recover() } else { Ok(()) }
        };
        host::Context::context(recover(), "cannot finish an interrupted restore")
    }

    /// The journal of an apply that may have left the upper in need of mending.
    pub fn pending_journal(&self) -> Result<Option<Journal>> {
        let journal = self.work.as_deref().map(Journal::find).transpose()?.flatten();
        journal.map_or(Ok(None), |journal| Ok(journal.is_pending()?.then_some(journal)))
    }

    /// The caller knows that the apply is no longer running.
    pub fn mend_after_apply(&self, journal: &Journal) -> Result<()> {
        // The apply was to another lower, which a later mount may have again.
        let (upper, Some(top)) = (self.tree.writable()?, &self.top_lower) else { return Ok(()) };
        let (ours, real) = (Cursor::new(&upper.layer), Cursor::new(top));
        let inode_at = |path| Ok(real.stat(path)?.as_ref().map(inode_key));
        for entry in &journal.entries()? {
            let changed = match entry {
                JournalEntry::Exchange { path, real_path, slot, old, new } => {
                    let Some(found) = ours.stat(path)? else { continue };
                    if top.fingerprint(&found) != *old && inode_at(real_path)? != Some(*new) {
                        continue;
                    }
                    let (dir, name) = ours.parent(path)?;
                    let to = Slot { dir: &journal.dir, name: slot };
                    upper.rename(Slot { dir: &dir, name }, to, RenameFlags::empty())?;
                    dir
                }
                JournalEntry::Rename { path, real_path, inode } => {
                    let dir = ours.dir(path).unless(&[Errno::NOENT, Errno::NOTDIR])?;
                    let Some(dir) = dir else { continue };
                    if inode_at(real_path)? != Some(*inode) {
                        continue;
                    }
                    upper.remove_redirect(&dir)?;
                    dir
                }
                _ => continue,
            };
            fsync_dir(&upper.layer.open(changed.place(), Access::Read)?)?;
        }
        journal.settle()?;
        fsync_dir(&journal.dir)
    }
}
