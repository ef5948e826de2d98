//! After the commit: taking from the upper what the real tree has now, and saying what was done.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use host::Result;
use layer::Probe;

use super::undo::Done;
use super::{Applied, Attempt, Usage};
use crate::sys::{self, Errno, ResultExt};
use crate::tools::merge::{Action, Item};
use crate::tools::selection::Take;
use crate::tools::{Context, make_durable};
use crate::upper::Slot;

impl Attempt<'_> {
    pub(super) fn count(&self) -> Applied {
        let (items, mut applied) = (&self.merge.items, Applied::default());
        let replaced: HashSet<_> = items.iter().filter_map(|item| item.replaces).collect();
        for (at, prepared) in &self.prepared {
            match items[*at].action {
                Action::Remove => applied.deleted += u64::from(!replaced.contains(at)),
                Action::Write | Action::Link(_) if prepared.is_copy => applied.copied += 1,
                Action::Write | Action::Link(_) => applied.moved += 1,
                Action::RenameDir => {
                    applied.renamed += u64::from(self.merge.sources.contains_key(at))
                }
                Action::MakeDir | Action::Nothing => {}
            }
        }
        applied
    }

    /// A directory's attributes have no slot to be saved from, so the user is told of them.
    pub(super) fn warn_of_what_was_forced(&self) {
        for item in self.merge.items.iter().filter(|item| item.is_conflict) {
            if let Some(old) = &item.replaced_attributes {
                let (path, names) = (item.real_home(), Vec::from_iter(old.xattrs.keys()));
                let (perm, owner) = (old.perm, format!("{}:{}", old.uid, old.gid));
                log::warn!(
                    "{path:?} had the mode {perm:o}, the owner {owner} and the xattrs {names:?}"
                );
            }
        }
    }

    /// The files that the run has left alone and the user has not. The user's show from now on.
    pub(super) fn outdated(&self) -> impl Iterator<Item = PathBuf> {
        let items = self.merge.items.iter().filter(|item| item.is_outdated && item.is_taken());
        items.map(|item| item.path.clone())
    }

    pub(super) fn retire(&self, done: &Done) -> Result<()> {
        let (items, on_the_way) = (&self.merge.items, self.request.selection.on_the_way());
        let (mut is_retired, mut changed) = (vec![false; items.len()], done.upper_dirs.clone());
        let replaced: HashSet<_> = items.iter().filter_map(|item| item.replaces).collect();
        for (at, item) in items.iter().enumerate().rev() {
            let Some(parent) = item.parent else { continue };
            is_retired[at] = item.take == Take::Whole;
            let may_be_needless =
                item.is_dir() && (item.take != Take::Nothing || on_the_way.contains(&*item.path));
            // What lay in a removed directory has nothing in the upper.
            if (is_retired[at] || may_be_needless)
                && items[parent].upper.is_some()
                && !replaced.contains(&at)
            {
                is_retired[at] =
                    self.retire_entry(item).doing("remove from the upper", &item.path)?;
                changed.insert(parent);
            }
        }
        changed.retain(|&at| !is_retired[at]);
        let sync = |&at: &usize| make_durable(&self.upper.layer, &*self.ours.dir(&items[at].path)?);
        let remaining = Vec::from_iter((1..items.len()).filter(|&at| !is_retired[at]));
        self.ours.forget();
        self.restore_upper_times(&changed)
            .and_then(|()| changed.iter().try_for_each(sync))
            .and_then(|()| self.rewrite_baseline(&remaining))
            .doing("record the apply in the workdir of", Path::new("/"))
    }

    /// Returns whether the upper has nothing for the item any more.
    fn retire_entry(&self, item: &Item) -> sys::Result<bool> {
        let (upper, (dir, name)) = (self.upper, self.ours.parent(&item.path)?);
        let slot = Slot { dir: &dir, name };
        if !item.is_dir() {
            upper.uncover(slot)?;
            // A whiteout file may have the name of a removed `.wh.` entry.
            if !matches!(upper.layer.probe(&*dir, name, false)?, Probe::Missing) {
                upper.unlink(slot)?;
            }
            return Ok(true);
        }
        if item.take == Take::Whole {
            upper.uncover(slot)?;
            upper.clear_whiteouts(&*self.ours.dir(&item.path)?)?;
            return upper.in_dir(&dir, || dir.rmdir(name)).map(|()| true);
        }
        let marks = upper.layer.dir_marks(&*dir, name, &*self.ours.dir(&item.path)?)?;
        let has_pending_change = match item.action {
            Action::MakeDir if item.real.is_none() => false,
            _ => {
                item.has_new_attributes && !item.is_taken()
                    || item.real.is_none() && item.is_changed
            }
        };
        if has_pending_change || marks.opaque || marks.redirect.is_some() {
            return Ok(false);
        }
        let removed = upper.in_dir(&dir, || dir.rmdir(name));
        Ok(removed.unless(&[Errno::NOTEMPTY, Errno::EXIST])?.is_some())
    }

    pub(super) fn restore_upper_times(&self, dirs: &BTreeSet<usize>) -> sys::Result<()> {
        for item in dirs.iter().map(|&at| &self.merge.items[at]) {
            let (dir, before) =
                (self.ours.dir(&item.path)?, item.upper_stat().ok_or(Errno::INVAL)?);
            dir.restore_times(before).unless(&[Errno::PERM])?;
        }
        Ok(())
    }

    /// Once the staging directories are gone.
    pub(super) fn finish(&self, done: &Done) -> Result<()> {
        self.real.forget();
        for host in self.stagings.iter().map(|staging| &self.merge.items[staging.host]) {
            let conclude = || {
                let dir = self.real.dir(&host.path)?;
                self.set_dir_times(host, &dir).and_then(|()| make_durable(self.top, &dir))
            };
            conclude().unless(&[Errno::ACCESS]).doing("sync", &host.path)?;
        }
        match self.request.usage {
            Usage::Mounted => self.note_sightings(done).doing("read", Path::new("/")),
            Usage::Unmounted => Ok(()),
        }
    }
}
