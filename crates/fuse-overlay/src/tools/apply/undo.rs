//! The renames of a commit, and taking them back.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::Error;
use layer::Probe;
use layer::format::names::Marker;

use super::stage::Source;
use super::sweep::{Slots, fingerprint, sweep};
use super::widen::with_rights;
use super::{Attempt, Failure};
use crate::fds::Pin;
use crate::sys::{Access, Errno, GONE, Handle, OrLog, RenameFlags, Result, ResultExt, XattrFlags};
use crate::tools::Context;
use crate::upper::Slot;

pub type HeldDir = Arc<(Arc<Handle>, Pin)>;

/// A name that a commit renames to or from.
#[derive(Clone)]
pub enum Spot {
    /// The directory is held open if descriptors allow, in case the user moves it meanwhile.
    Real(PathBuf, Option<HeldDir>),
    Upper(PathBuf),
    Held(Arc<Handle>, OsString),
}

impl Spot {
    fn path(&self) -> &Path {
        match self {
            Self::Real(path, _) | Self::Upper(path) => path,
            Self::Held(..) => Path::new("/"),
        }
    }
}

pub enum Undo {
    /// The renames are taken back together, unless `guard` no longer has that fingerprint.
    Renames {
        renames: Vec<(Spot, Spot, RenameFlags)>,
        guard: Option<(Spot, u64)>,
        seal: Option<usize>,
    },
    /// The item's directory was renamed from one to the other.
    RenameDir(Spot, Spot),
    /// The item's upper directory had these redirects.
    Redirect(usize, Vec<(OsString, Vec<u8>)>),
    Whiteout(Spot),
    /// The item's empty directory could not be moved, and is gone.
    Rmdir(usize, Spot),
    Attributes(usize),
}

/// What a commit has done so far.
#[derive(Default)]
pub struct Done {
    pub undos: Vec<Undo>,
    /// Each item whose real entry was displaced, and where that is now.
    pub displaced: Vec<(usize, Spot)>,
    /// The items of the real directories whose entries or attributes have changed.
    pub real_dirs: BTreeSet<usize>,
    /// The same for the upper.
    pub upper_dirs: BTreeSet<usize>,
}

impl Attempt<'_> {
    pub(super) fn open_spot(&self, spot: &Spot) -> Result<(Arc<Handle>, OsString)> {
        let (dir, name) = match spot {
            Spot::Real(path, Some(held)) => (held.0.clone(), path.file_name().ok_or(Errno::INVAL)?),
            Spot::Real(path, None) => self.real.parent(path)?,
            Spot::Upper(path) => self.ours.parent(path)?,
            Spot::Held(dir, name) => (dir.clone(), &**name),
        };
        Ok((dir, name.into()))
    }

    /// Runs `change` on a real name, with the right to write to its directory.
    pub fn change_real<T>(&self, spot: &Spot, change: impl Fn(Slot) -> Result<T>) -> Result<T> {
        let ((dir, name), path) =
            (self.open_spot(spot)?, spot.path().parent().unwrap_or(spot.path()));
        with_rights(self.journal, &[(&dir, [path; 2])], || change(Slot { dir: &dir, name: &name }))
    }

    /// With NOREPLACE it gives EEXIST on any filesystem.
    pub(super) fn rename(&self, from: &Spot, to: &Spot, flags: RenameFlags) -> Result<()> {
        let ((source, old), (target, new)) = (self.open_spot(from)?, self.open_spot(to)?);
        let rename = || match source.rename(&old, &target, &new, flags) {
            Err(Errno::INVAL) if flags == RenameFlags::NOREPLACE => {
                match target.entry(&new).stat_cached().found()? {
                    Some(_) => Err(Errno::EXIST),
                    None => source.rename(&old, &target, &new, RenameFlags::empty()),
                }
            }
            outcome => outcome,
        };
        let ends = [(from, &*source), (to, &*target)];
        let rename = || match ends.iter().find(|(spot, _)| matches!(spot, Spot::Upper(_))) {
            Some((_, dir)) => self.upper.in_dir(dir, rename),
            None => rename(),
        };
        match rename() {
            Err(Errno::ACCESS) => {}
            outcome => return outcome,
        }
        let real = ends.iter().filter(|(spot, _)| matches!(spot, Spot::Real(..)));
        let mut dirs: Vec<_> =
            real.filter_map(|(spot, dir)| Some((*dir, [spot.path().parent()?; 2]))).collect();
        // A directory's `..` changes too.
        let moved = source.entry(&old).open(Access::Path).unless(&[Errno::ACCESS])?;
        let moved = moved.filter(|moved| moved.stat().is_ok_and(|stat| stat.is_dir()));
        dirs.extend(moved.iter().map(|moved| (moved, [from.path(), to.path()])));
        with_rights(self.journal, &dirs, rename)
    }

    /// Returns whether the real tree is as it was at this place.
    fn undo(&self, undo: &Undo) -> Result<bool> {
        self.real.forget();
        match undo {
            Undo::Renames { renames, guard, seal } => {
                if let Some((spot, expected)) = guard {
                    let (dir, name) = self.open_spot(spot)?;
                    if fingerprint(self.top, &dir, &name)? != Some(*expected) {
                        return Ok(false);
                    }
                }
                seal.iter().try_for_each(|&at| self.seal(&self.merge.items[at]))?;
                for (from, to, flags) in renames.iter().rev() {
                    if self.rename(to, from, *flags).unless(&[Errno::EXIST])?.is_none() {
                        return Ok(false);
                    }
                }
            }
            Undo::RenameDir(from, to) => self.rename(to, from, RenameFlags::NOREPLACE)?,
            Undo::Redirect(at, redirects) => {
                let dir = self.ours.dir(&self.merge.items[*at].path)?;
                for (name, value) in redirects {
                    self.upper.set_xattr(&dir, name, value, XattrFlags::empty())?;
                }
            }
            Undo::Whiteout(spot) => {
                self.change_real(spot, |slot| match self.top.probe(slot.dir, slot.name, true)? {
                    Probe::Whiteout => slot.dir.unlink(slot.name),
                    Probe::Covered => self.stagings[0].lower.uncover(slot),
                    Probe::Missing | Probe::Found(_) => Ok(()),
                })?
            }
            Undo::Rmdir(at, spot) => {
                let perm = self.merge.items[*at].real.as_ref().map_or(0, |real| real.stat.perm);
                self.change_real(spot, |slot| slot.dir.mkdir(slot.name, perm))?;
                return Ok(false);
            }
            Undo::Attributes(at) => self.set_dir_attributes(*at, true)?,
        }
        Ok(true)
    }

    /// The redirects of an item's upper directory, to put them back with.
    pub(super) fn redirects(&self, dir: &Handle) -> Result<Vec<(OsString, Vec<u8>)>> {
        let (layer, mut redirects) = (&self.upper.layer, Vec::new());
        for name in layer.marker_names(dir.place())? {
            if Marker::of(&name).is_some_and(|(_, marker)| marker == Marker::Redirect) {
                redirects
                    .extend(layer.stored_xattr(dir.place(), &name)?.map(|value| (name, value)));
            }
        }
        Ok(redirects)
    }

    /// Takes back all that was done, and returns what to report.
    pub(super) fn roll_back(&self, done: Done, failure: Failure) -> Failure {
        let mut is_whole = true;
        let undone = done.undos.iter().rev().try_for_each(|undo| {
            // The user may have removed or moved the very directory.
            self.undo(undo).unless(GONE).map(|whole| is_whole &= whole == Some(true))
        });
        if let Err(errno) = undone {
            // The state is that after a kill.
            let mended = self.overlay.mend_after_apply(self.journal);
            mended.or_log("mend the upper after a failed apply");
            let problem = "the apply has failed, and what it had done could not be undone";
            return Error::io(problem, errno)
                .remedy("nothing is lost; apply again to finish")
                .into();
        }
        if !is_whole {
            log::warn!(
                "entries that changed while they were being applied have been left as they are"
            );
        }
        let tidy = || {
            self.journal.settle().doing("tidy the workdir of", Path::new("/"))?;
            sweep(self.overlay, self.journal, &self.stagings, Slots::Unverified)?;
            self.restore_after_undo(&done, matches!(failure, Failure::Conflict(_)))
                .doing("restore", Path::new("/"))
        };
        if let Err(error) = tidy() {
            log::warn!("{error}");
        }
        failure
    }

    /// After a conflict the real directories keep their new times, which may be the user's.
    fn restore_after_undo(&self, done: &Done, is_conflict: bool) -> Result<()> {
        self.real.forget();
        self.record_new_ctimes(done)?;
        for (&at, prepared) in &self.prepared {
            let item = &self.merge.items[at];
            if let Some(((Source::Upper, new), old)) = prepared.new.as_ref().zip(item.upper_stat())
                && new.mtime != old.mtime
            {
                let file = self.merge.open_upper(item, Access::Path).found()?;
                file.iter().try_for_each(|file| file.restore_times(old))?;
            }
        }
        self.restore_upper_times(&done.upper_dirs)?;
        let hosts = self.stagings.iter().map(|staging| &staging.host);
        for item in done.real_dirs.iter().chain(hosts).map(|&at| &self.merge.items[at]) {
            if let Some(real) = item.real_in_top().filter(|_| !is_conflict) {
                let restored =
                    self.real.dir(item.real_home()).and_then(|dir| dir.restore_times(&real.stat));
                restored.unless(&[Errno::PERM, Errno::NOENT])?;
            }
        }
        Ok(())
    }
}
