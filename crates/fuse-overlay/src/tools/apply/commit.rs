//! The steps that change the real tree. Each leaves a way back.

use std::path::Path;
use std::sync::Arc;

use layer::Probe;
use layer::format::{inode_key, names};

use super::attributes::set_attributes;
use super::order::Step;
use super::stage::{Prepared, Source};
use super::sweep::fingerprint;
use super::undo::{Done, HeldDir, Spot, Undo};
use super::widen::with_rights;
use super::{Attempt, Failure, Times};
use crate::lower::LowerEntry;
use crate::sys::{self, Errno, FileType, Handle, RenameFlags, ResultExt, TIME_NOW, nanoseconds};
use crate::tools::merge::{Action, Item, Wanted};
use crate::tools::selection::Take;
use crate::tools::{Context, make_durable};

const FREE: RenameFlags = RenameFlags::NOREPLACE;
/// From a step, these say that the real tree is not what the plan saw.
const CHANGED: [Errno; 5] = [Errno::STALE, Errno::NOENT, Errno::NOTDIR, Errno::LOOP, Errno::EXIST];

struct Commit<'c, 'a> {
    attempt: &'c Attempt<'a>,
    done: &'c mut Done,
    /// The last directory that a step has worked in, by its item.
    last_dir: Option<(usize, Option<HeldDir>)>,
    /// By item: its upper directory was opaque.
    unsealed: Vec<bool>,
}

impl Attempt<'_> {
    pub(super) fn commit(&self, done: &mut Done) -> Result<(), Failure> {
        let unsealed = vec![false; self.merge.items.len()];
        let mut commit = Commit { attempt: self, done, last_dir: None, unsealed };
        for &step in self.steps {
            let (at, outcome) = match step {
                Step::Enter(at) => (at, commit.enter(at)),
                Step::Leave(at) => (at, commit.leave(at)),
            };
            self.explain(at, outcome)?;
        }
        self.real.forget();
        // A removed directory stays if only some of its entries are taken.
        let stays = |it: &Item| it.is_dir() || it.action == Action::Remove && !it.is_taken();
        let dirs = self.merge.items.iter().enumerate().filter(|(_, it)| stays(it) && it.is_active);
        for (at, _) in dirs {
            self.explain(at, self.conclude_dir(at, done))?;
        }
        for staging in &self.stagings {
            // In a journal, the fsync of a later change commits all the earlier ones.
            let dir = &staging.session.dir;
            let synced =
                dir.set_times(TIME_NOW, TIME_NOW).and_then(|()| make_durable(self.top, dir));
            synced.doing("sync", &self.merge.items[staging.host].path)?;
        }
        // Last, so that it also sees what was written through a descriptor meanwhile.
        for (at, spot) in &done.displaced {
            let found =
                self.open_spot(spot).and_then(|(dir, name)| fingerprint(self.top, &dir, &name));
            let is_intact = found.map(|found| found == Some(self.merge.items[*at].fingerprint));
            self.explain(*at, is_intact.and_then(unless_changed))?;
        }
        Ok(())
    }

    fn explain(&self, at: usize, outcome: sys::Result<()>) -> Result<(), Failure> {
        let item = &self.merge.items[at];
        let is_moved =
            matches!(self.prepared.get(&at), Some(Prepared { new: Some((Source::Upper, _)), .. }));
        match outcome {
            Err(errno) if CHANGED.contains(&errno) => {
                Err(Failure::Conflict(item.real_home().into()))
            }
            Err(Errno::XDEV) if is_moved => {
                outcome.doing("move", &item.path).map_err(Failure::CannotMove)
            }
            _ => Ok(outcome.doing("apply", &item.path)?),
        }
    }

    /// The inode key that the real directory of an item has, or has got.
    fn inode_of_dir(&self, at: usize) -> Option<u64> {
        let made = self.prepared.get(&at).and_then(|it| it.new.as_ref()).map(|(_, stat)| stat);
        made.or(self.merge.items[at].real_in_top().map(|real| &real.stat)).map(inode_key)
    }

    fn confirm_dir(&self, at: usize, dir: &Handle) -> sys::Result<()> {
        let is_renumbering = self.top.filesystem == sys::Filesystem::Remote;
        unless_changed(is_renumbering || Some(inode_key(&dir.stat()?)) == self.inode_of_dir(at))
    }

    /// Checks that a directory is still where its changes belong, and makes them durable.
    fn conclude_dir(&self, at: usize, done: &mut Done) -> sys::Result<()> {
        let item = &self.merge.items[at];
        if !done.real_dirs.contains(&at) && !item.is_changed {
            return Ok(());
        }
        // The directory's new mode may keep us out.
        let Some(dir) = self.real.dir(&item.path).unless(&[Errno::ACCESS])? else { return Ok(()) };
        self.confirm_dir(at, &dir)?;
        done.real_dirs.insert(at);
        self.set_dir_times(item, &dir)?;
        self.sync_if_unordered(self.top, &dir).unless(&[Errno::ACCESS]).map(drop)
    }

    /// Gives a real directory the mtime of the upper's, unless the user's or the present one is due.
    pub(super) fn set_dir_times(&self, item: &Item, dir: &Handle) -> sys::Result<()> {
        let Some(upper) = item.upper_stat().filter(|_| item.is_taken() && item.parent.is_some())
        else {
            return Ok(());
        };
        let base = item.base.record.and_then(|record| record.lower).map(|base| base.mtime);
        let has_new_entries = base
            .zip(item.real.as_ref())
            .is_some_and(|(base, real)| base != nanoseconds(real.stat.mtime));
        if has_new_entries || self.request.times == Times::OfTheApply && self.was_written(item) {
            return Ok(());
        }
        dir.set_times(upper.atime, upper.mtime).unless(&[Errno::PERM]).map(drop)
    }

    /// Gives the real directory of an item its wanted attributes, or else those that it had.
    pub(super) fn set_dir_attributes(&self, at: usize, is_undo: bool) -> sys::Result<()> {
        let item = &self.merge.items[at];
        let (wanted, path) = (item.wanted.as_ref().ok_or(Errno::INVAL)?, item.real_home());
        let opened = Wanted { perm: wanted.perm | 0o700, ..wanted.clone() };
        let old = item.replaced_attributes.as_ref().filter(|_| item.action != Action::MakeDir);
        let wanted = if is_undo { old.unwrap_or(&opened) } else { wanted };
        let dir = self.real.dir(path)?;
        let with_access =
            |call: &dyn Fn() -> _| with_rights(self.journal, &[(&dir, [path; 2])], call);
        let entry = (&*dir, FileType::Directory, 0);
        let lost = set_attributes(self.top, entry, wanted, self.merge.outside, &with_access)?;
        lost.tolerate(wanted, path).map(drop).map_err(|_| Errno::PERM)
    }
}

fn unless_changed(is_as_planned: bool) -> sys::Result<()> {
    if is_as_planned { Ok(()) } else { Err(Errno::STALE) }
}

impl Commit<'_, '_> {
    /// The real name of an item, in a directory that is the planned one.
    fn real_spot(&mut self, at: usize) -> sys::Result<Spot> {
        let (attempt, item) = (self.attempt, &self.attempt.merge.items[at]);
        let parent = item.parent.ok_or(Errno::INVAL)?;
        if self.last_dir.as_ref().is_none_or(|(last, _)| *last != parent) {
            let (dir, _) = attempt.real.parent(&item.real_path)?;
            attempt.confirm_dir(parent, &dir)?;
            let pin = attempt.merge.tree.caches.fds.pin();
            self.last_dir = Some((parent, pin.map(|pin| Arc::new((dir, pin)))));
        }
        self.done.real_dirs.insert(parent);
        let held = self.last_dir.as_ref().and_then(|(_, held)| held.clone());
        Ok(Spot::Real(item.real_path.clone(), held))
    }

    fn staged(&self, prepared: &Prepared, name: &std::ffi::OsStr) -> Spot {
        Spot::Held(self.attempt.stagings[prepared.staging].dir.clone(), name.into())
    }

    /// Renames, and adds that to the last undo.
    fn rename(&mut self, from: &Spot, to: &Spot, flags: RenameFlags) -> sys::Result<()> {
        self.attempt.rename(from, to, flags)?;
        if let Some(Undo::Renames { renames, .. }) = self.done.undos.last_mut() {
            renames.push((from.clone(), to.clone(), flags));
        }
        Ok(())
    }

    fn begin_renames(&mut self) {
        self.done.undos.push(Undo::Renames { renames: Vec::new(), guard: None, seal: None });
    }

    /// The last renames have put `fingerprint` at `spot`, and are undone only while that is there.
    fn guard(&mut self, spot: &Spot, fingerprint: u64, sealed: Option<usize>) {
        if let Some(Undo::Renames { guard, seal, .. }) = self.done.undos.last_mut() {
            (*guard, *seal) = (Some((spot.clone(), fingerprint)), sealed);
        }
    }

    /// Spares the user's newest version a trip to the slot and back, and sees the ctime, which a
    /// rename is about to move.
    fn confirm_entry(&self, spot: &Spot, planned: &LowerEntry) -> sys::Result<()> {
        let (top, (dir, name)) = (self.attempt.top, self.attempt.open_spot(spot)?);
        let (now, planned) = (top.stat(dir.entry(&name))?, &planned.stat);
        let may_have_new_ctime = now.is_dir() || now.nlink > 1 || planned.nlink > 1;
        let is_same = top.fingerprint(&now) == top.fingerprint(planned);
        unless_changed(is_same && (may_have_new_ctime || now.ctime == planned.ctime))
    }

    /// Takes away a whiteout that has the name.
    fn free_name(&mut self, spot: &Spot, prepared: &Prepared) -> sys::Result<()> {
        let (attempt, (dir, name)) = (self.attempt, self.attempt.open_spot(spot)?);
        let staging = &attempt.stagings[prepared.staging];
        if names::looks_like_whiteout(&name) {
            // Another program's file of that name is no marker of ours.
            let is_empty =
                dir.entry(&name).stat_cached().found()?.is_none_or(|stat| stat.size == 0);
            unless_changed(is_empty || !attempt.top.is_marker_file(&*dir, &name)?)?;
            attempt.change_real(spot, |slot| staging.lower.free_marker_name(slot))?;
        }
        match attempt.top.probe(&*dir, &name, false)? {
            Probe::Whiteout => {
                self.begin_renames();
                self.rename(spot, &self.staged(prepared, &staging.unused_name()), FREE)
            }
            _ => Ok(()),
        }
    }

    /// Takes away a `.wh.` file beside a name that has an entry now.
    fn uncover(&mut self, spot: &Spot, prepared: &Prepared) -> sys::Result<()> {
        let (attempt, (dir, name)) = (self.attempt, self.attempt.open_spot(spot)?);
        let (Spot::Real(path, held), Some(cover)) = (spot, names::whiteout_file(&name)) else {
            return Ok(());
        };
        if !attempt.top.is_marker_file(&*dir, &cover)? || dir.entry(&cover).stat()?.size > 0 {
            return Ok(());
        }
        let slot = self.staged(prepared, &attempt.stagings[prepared.staging].unused_name());
        self.begin_renames();
        self.rename(&Spot::Real(path.with_file_name(cover), held.clone()), &slot, FREE)
    }

    fn enter(&mut self, at: usize) -> sys::Result<()> {
        let (attempt, item) = (self.attempt, &self.attempt.merge.items[at]);
        let Some((upper, parent)) = item.upper.as_ref().zip(item.parent).filter(|_| item.is_dir())
        else {
            return Ok(());
        };
        if item.action == Action::MakeDir {
            self.put(at)?;
            self.done.real_dirs.insert(at);
        }
        let has_real = item.real.is_some() || item.action == Action::MakeDir;
        let may_be_opaque =
            upper.marks.opaque || self.unsealed[parent] || item.action == Action::MakeDir;
        if has_real && may_be_opaque && item.take != Take::Nothing && item.renamed_from.is_none() {
            if item.action == Action::MakeDir
                && attempt.is_unordered()
                && (upper.marks.opaque || self.unsealed[parent])
            {
                make_durable(attempt.top, &attempt.real.parent(&item.real_path)?.0)?;
            }
            self.done.upper_dirs.extend([at, parent]);
            self.unsealed[at] = attempt.unseal(item)?;
        }
        Ok(())
    }

    fn leave(&mut self, at: usize) -> sys::Result<()> {
        let (attempt, item) = (self.attempt, &self.attempt.merge.items[at]);
        let is_closed = item.wanted.as_ref().is_some_and(|wanted| wanted.perm & 0o700 != 0o700);
        let changes_attributes = match item.action {
            Action::MakeDir => is_closed,
            _ => item.replaced_attributes.is_some() && item.real_in_top().is_some(),
        };
        if changes_attributes {
            self.change_attributes(at)?;
        }
        match item.action {
            _ if !attempt.merge.is_due(item) => Ok(()),
            Action::Remove => self.remove(at),
            Action::Write | Action::Link(_) => self.put(at),
            Action::RenameDir => self.rename_dir(at),
            Action::MakeDir | Action::Nothing => Ok(()),
        }
    }

    fn change_attributes(&mut self, at: usize) -> sys::Result<()> {
        let (attempt, item) = (self.attempt, &self.attempt.merge.items[at]);
        let dir = attempt.real.dir(item.real_home())?;
        attempt.confirm_dir(at, &dir)?;
        if let Some(old) =
            item.replaced_attributes.as_ref().filter(|_| item.action != Action::MakeDir)
        {
            let now = attempt.top.stat(dir.place())?;
            let xattrs = crate::base::XattrDigests::of(&attempt.top.xattrs(dir.place())?);
            unless_changed(
                (now.perm, now.uid, now.gid, xattrs) == (old.perm, old.uid, old.gid, old.digests()),
            )?;
        }
        self.done.real_dirs.insert(at);
        self.done.undos.push(Undo::Attributes(at));
        attempt.set_dir_attributes(at, false)
    }

    fn remove(&mut self, at: usize) -> sys::Result<()> {
        let (attempt, item) = (self.attempt, &self.attempt.merge.items[at]);
        let (prepared, spot) = (&attempt.prepared[&at], self.real_spot(at)?);
        if let Some(real) = item.real_in_top() {
            self.confirm_entry(&spot, real)?;
            let slot = self.staged(prepared, &prepared.slot);
            self.begin_renames();
            match self.rename(&spot, &slot, FREE) {
                // Another user's empty directory can be removed, but not moved.
                Err(Errno::ACCESS) if real.stat.is_dir() => {
                    attempt.change_real(&spot, |slot| slot.dir.rmdir(slot.name))?;
                    self.done.undos.push(Undo::Rmdir(at, spot.clone()));
                }
                moved => moved.map(|()| self.done.displaced.push((at, slot)))?,
            }
            if real.stat.is_dir() {
                attempt.real.forget();
            }
        }
        if attempt.merge.is_deeper(item)? {
            let lower = &attempt.stagings[prepared.staging].lower;
            self.done.undos.push(Undo::Whiteout(spot.clone()));
            attempt.change_real(&spot, |slot| {
                lower.free_marker_name(slot).and_then(|()| lower.hide(slot))
            })?;
        }
        Ok(())
    }

    /// Gives the real name of an item to its new file or directory.
    fn put(&mut self, at: usize) -> sys::Result<()> {
        let (attempt, item) = (self.attempt, &self.attempt.merge.items[at]);
        let (prepared, spot) = (&attempt.prepared[&at], self.real_spot(at)?);
        let (source, new) = prepared.new.as_ref().ok_or(Errno::INVAL)?;
        let from = match source {
            Source::Upper => {
                self.done.upper_dirs.extend(item.parent);
                Spot::Upper(item.path.clone())
            }
            Source::Staged(name) => self.staged(prepared, name),
        };
        let new = attempt.top.fingerprint(new);
        let Some(real) = item.real_in_top() else {
            self.free_name(&spot, prepared)?;
            self.begin_renames();
            self.rename(&from, &spot, FREE)?;
            // A directory that is taken back may have to hide what was there before, or lies deeper.
            let hides = item.is_dir()
                && item.real.is_none()
                && (item.replaces.is_some() || attempt.merge.is_deeper(item) != Ok(false));
            self.guard(&spot, new, hides.then_some(at));
            return self.uncover(&spot, prepared);
        };
        self.confirm_entry(&spot, real)?;
        self.begin_renames();
        if !attempt.stagings[prepared.staging].lower.abilities.exchange {
            return self.replace_without_exchange(at, &from, &spot, new);
        }
        self.rename(&from, &spot, RenameFlags::EXCHANGE)?;
        self.guard(&spot, new, None);
        self.done.displaced.push((at, from.clone()));
        if *source == Source::Upper {
            let slot = Spot::Held(attempt.journal.dir.clone(), prepared.slot.clone());
            self.rename(&from, &slot, FREE)?;
            self.done.displaced.pop();
            self.done.displaced.push((at, slot));
        }
        Ok(())
    }

    /// The name is free for a moment. No other way shows what a rename has replaced.
    fn replace_without_exchange(
        &mut self,
        at: usize,
        from: &Spot,
        spot: &Spot,
        new: u64,
    ) -> sys::Result<()> {
        let prepared = &self.attempt.prepared[&at];
        let slot = self.staged(prepared, &prepared.slot);
        self.rename(spot, &slot, FREE)?;
        self.done.displaced.push((at, slot));
        self.rename(from, spot, FREE)?;
        self.guard(spot, new, None);
        Ok(())
    }

    fn rename_dir(&mut self, at: usize) -> sys::Result<()> {
        let (attempt, item) = (self.attempt, &self.attempt.merge.items[at]);
        let sync = |path: &Path| match attempt.is_unordered() {
            true => make_durable(attempt.top, &attempt.real.parent(path)?.0),
            false => Ok(()),
        };
        if let Some(&source) = attempt.merge.sources.get(&at) {
            let (from, to) = (self.real_spot(source)?, self.real_spot(at)?);
            let (dir, name) = attempt.open_spot(&from)?;
            attempt.confirm_dir(at, &dir.open_dir(&name)?)?;
            self.free_name(&to, &attempt.prepared[&at])?;
            attempt.rename(&from, &to, FREE)?;
            self.done.undos.push(Undo::RenameDir(from, to.clone()));
            attempt.real.forget();
            self.uncover(&to, &attempt.prepared[&at])?;
            [item.real_home(), &item.real_path].into_iter().try_for_each(sync)?;
        }
        let ((parent, name), dir) =
            (attempt.ours.parent(&item.path)?, attempt.ours.dir(&item.path)?);
        // Without its redirect, a `.wh.` file beside it would make it opaque.
        self.done.upper_dirs.extend(item.parent);
        attempt.upper.uncover(crate::upper::Slot { dir: &parent, name })?;
        self.done.undos.push(Undo::Redirect(at, attempt.redirects(&dir)?));
        attempt.upper.remove_redirect(&dir)?;
        attempt.sync_if_unordered(&attempt.upper.layer, &dir)
    }
}
