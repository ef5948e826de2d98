//! Adding, moving and removing upper entries together with the whiteouts that they need.
//!
//! Where the filesystem cannot do that in one call, a `.wh.` file is put beside the name first.
//! An entry wins over the `.wh.` file beside it, so that changes nothing until the entry goes.

use std::ffi::OsStr;

use layer::Probe;
use layer::format::names::{self, Marker};

use super::abilities::SHARED_WHITEOUT;
use super::{Slot, Staged, Upper};
use crate::sys::{Errno, FileType, Handle, OrLog, RenameFlags, Result, ResultExt};

/// What has a name in the upper directory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occupant {
    Nothing,
    /// Nothing, but there is a `.wh.` file beside it.
    Cover,
    Whiteout,
    Entry,
}

/// An entry on its way to a name.
#[derive(Clone, Copy)]
pub struct Arrival<'a> {
    pub from: Slot<'a>,
    pub is_dir: bool,
    /// The lower layers have the name that it leaves.
    pub hide_source: bool,
}

impl Slot<'_> {
    /// Whether this is the `.wh.` name beside `other`.
    fn would_cover(self, other: Self) -> Result<bool> {
        Ok(names::hidden_by(self.name) == Some(other.name)
            && self.dir.stat()?.identity() == other.dir.stat()?.identity())
    }
}

impl Upper {
    pub fn occupant(&self, slot: Slot<'_>, lower_has_name: bool) -> Result<Occupant> {
        Ok(match self.layer.probe(slot.dir, slot.name, lower_has_name)? {
            Probe::Missing => Occupant::Nothing,
            Probe::Covered => Occupant::Cover,
            Probe::Whiteout => Occupant::Whiteout,
            Probe::Found(_) => Occupant::Entry,
        })
    }

    pub fn rename(&self, from: Slot<'_>, to: Slot<'_>, flags: RenameFlags) -> Result<()> {
        let rename = || from.dir.rename(from.name, to.dir, to.name, flags);
        self.layer.with_access(&[from.place(), to.place()], rename)
    }

    /// EEXIST if something has the name, even something that another daemon has just put there.
    pub fn rename_to_free_name(&self, from: Slot<'_>, to: Slot<'_>) -> Result<()> {
        if self.abilities.noreplace {
            return self.rename(from, to, RenameFlags::NOREPLACE);
        }
        match self.layer.with_access(&[to.place()], || to.place().stat()).found()? {
            Some(_) => Err(Errno::EXIST),
            None => self.rename(from, to, RenameFlags::empty()),
        }
    }

    pub fn link(&self, file: &Handle, to: Slot<'_>) -> Result<()> {
        self.in_dir(to.dir, || file.link_self(to.dir, to.name))
    }

    pub fn in_dir<T>(&self, dir: &Handle, change: impl Fn() -> Result<T>) -> Result<T> {
        self.layer.with_access(&[dir.place()], change)
    }

    pub fn unlink(&self, slot: Slot<'_>) -> Result<()> {
        self.in_dir(slot.dir, || slot.dir.unlink(slot.name))
    }

    pub fn rmdir(&self, slot: Slot<'_>) -> Result<()> {
        self.in_dir(slot.dir, || slot.dir.rmdir(slot.name))
    }

    fn make_whiteout_device(&self, Slot { dir, name }: Slot<'_>) -> Result<()> {
        let mknod = |dir: &Handle, name| dir.mknod(name, FileType::CharacterDevice, 0, 0);
        let Some(session) = self.session.existing() else {
            return self.in_dir(dir, || mknod(dir, name));
        };
        let (shared, home) = (OsStr::new(SHARED_WHITEOUT), &session.dir);
        self.in_dir(dir, || match home.link(shared, dir, name) {
            Err(Errno::MLINK) => {
                home.unlink(shared).and_then(|()| mknod(home, shared)).or_log("renew the whiteout");
                mknod(dir, name)
            }
            Err(Errno::NOENT | Errno::PERM | Errno::OPNOTSUPP | Errno::XDEV) => mknod(dir, name),
            other => other,
        })
    }

    fn make_marker_file(&self, dir: &Handle, name: &OsStr) -> Result<()> {
        match self.in_dir(dir, || dir.create_file(name, 0o600)) {
            Err(Errno::EXIST) if self.layer.is_marker_file(dir, name)? => Ok(()),
            other => other.map(drop),
        }
    }

    /// Puts a `.wh.` file beside the name.
    fn cover(&self, slot: Slot<'_>) -> Result<()> {
        self.make_marker_file(slot.dir, &names::whiteout_file(slot.name).ok_or(Errno::NAMETOOLONG)?)
    }

    pub fn uncover(&self, slot: Slot<'_>) -> Result<()> {
        match names::whiteout_file(slot.name) {
            Some(name) if self.layer.is_marker_file(slot.dir, &name)? => {
                self.unlink(Slot { name: &name, ..slot })
            }
            _ => Ok(()),
        }
    }

    /// Runs `vacate`, which takes the entry away, without letting the lower one show.
    fn vacate_covered(&self, slot: Slot<'_>, vacate: impl FnOnce() -> Result<()>) -> Result<()> {
        let devices = self.abilities.whiteout_devices;
        let was_covered = self.layer.has_whiteout_file(slot.dir, slot.name)?;
        match self.cover(slot) {
            Err(Errno::NAMETOOLONG | Errno::EXIST) if devices => {
                return self.vacate_bare(slot, vacate);
            }
            other => other?,
        }
        let vacated = vacate();
        if vacated.is_err() && !was_covered {
            self.uncover(slot).or_log("remove a needless whiteout file");
        } else if vacated.is_ok() && devices {
            let converted = self.make_whiteout_device(slot).and_then(|()| self.uncover(slot));
            converted.or_log("turn a whiteout file into a device");
        }
        vacated
    }

    /// For a name that can have no `.wh.` file. Only here is the lower entry visible for a moment.
    fn vacate_bare(&self, slot: Slot<'_>, vacate: impl FnOnce() -> Result<()>) -> Result<()> {
        // A full disk shows here, before anything has changed.
        let whiteout = self.staged_whiteout()?;
        vacate()?;
        self.rename(whiteout.slot(), slot, RenameFlags::empty()).map(|()| whiteout.moved_away())
    }

    /// Hides a name that only the lower layers have.
    pub fn hide(&self, slot: Slot<'_>) -> Result<()> {
        match self.abilities.whiteout_devices {
            true => self.make_whiteout_device(slot),
            false => self.cover(slot),
        }
    }

    fn staged_whiteout(&self) -> Result<Staged> {
        let staged = self.session.reserve()?;
        self.make_whiteout_device(staged.slot())?;
        Ok(staged)
    }

    pub fn remove_file(&self, slot: Slot<'_>, hide: bool) -> Result<()> {
        if !hide {
            return self.unlink(slot);
        }
        // On a full disk there may be no session to stage a whiteout in.
        if !self.abilities.whiteout_devices || self.session.existing().is_none() {
            return self.vacate_covered(slot, || self.unlink(slot));
        }
        let whiteout = self.staged_whiteout()?;
        self.rename(whiteout.slot(), slot, RenameFlags::empty())?;
        whiteout.moved_away();
        Ok(())
    }

    /// Removes a directory that holds only whiteouts. Returns it, if they have yet to be deleted.
    pub fn remove_dir(&self, slot: Slot<'_>, hide: bool) -> Result<Option<Staged>> {
        if hide && self.abilities.whiteout_devices && self.abilities.exchange {
            let staged = self.staged_whiteout()?;
            self.rename(staged.slot(), slot, RenameFlags::EXCHANGE)?;
            return Ok(Some(staged));
        }
        let mut remains = None;
        let mut vacate = || match self.rmdir(slot) {
            Err(Errno::NOTEMPTY | Errno::EXIST) => {
                let staged = remains.insert(self.session.reserve()?);
                self.rename(slot, staged.slot(), RenameFlags::empty())
            }
            other => other,
        };
        if hide { self.vacate_covered(slot, vacate) } else { vacate() }?;
        Ok(remains)
    }

    pub fn make_opaque(&self, dir: &Handle) -> Result<()> {
        if self.abilities.markers.is_some() {
            return self.set_marker(dir, Marker::Opaque, b"y");
        }
        let before = dir.stat()?;
        self.make_marker_file(dir, OsStr::new(names::OPAQUE_FILE))?;
        dir.restore_times(&before)
    }

    /// Makes the directory at `slot` opaque by nothing that is inside it.
    pub fn seal_from_outside(&self, slot: Slot<'_>, dir: &Handle) -> Result<()> {
        match self.abilities.markers {
            Some(_) => self.make_opaque(dir),
            None => self.cover(slot),
        }
    }

    /// Deletes the whiteouts in a directory that is opaque and holds nothing else.
    pub fn clear_whiteouts(&self, dir: &Handle) -> Result<()> {
        for entry in self.in_dir(dir, || dir.entries())? {
            if matches!(self.layer.probe(dir, &entry.name, false)?, Probe::Found(_)) {
                return Err(Errno::NOTEMPTY);
            }
            self.in_dir(dir, || dir.remove_tree(&entry.name))?;
        }
        Ok(())
    }

    /// Frees a `.wh.` name for an ordinary file, if a marker has it.
    pub fn free_marker_name(&self, slot: Slot<'_>) -> Result<()> {
        let Some(hidden) = names::hidden_by(slot.name) else { return Ok(()) };
        if !self.abilities.whiteout_devices || self.abilities.markers.is_none() {
            return Err(Errno::INVAL);
        }
        if !self.layer.is_marker_file(slot.dir, slot.name)? {
            return Ok(());
        }
        let hidden = Slot { name: hidden, ..slot };
        if slot.name == names::OPAQUE_FILE {
            self.make_opaque(slot.dir)?;
        } else if !matches!(hidden.name.as_encoded_bytes(), b"" | b"." | b"..") {
            match self.layer.probe(hidden.dir, hidden.name, false)? {
                Probe::Found(stat) if stat.is_dir() => {
                    let dir = self.layer.open_dir(hidden.dir, hidden.name)?;
                    if self.layer.marks(dir.place())?.redirect.is_none() {
                        self.make_opaque(&dir)?;
                    }
                }
                Probe::Found(_) | Probe::Whiteout => {}
                Probe::Missing | Probe::Covered => self.make_whiteout_device(hidden)?,
            }
        }
        self.unlink(slot)
    }

    /// Moves an entry to `to`. A directory must be opaque or redirected already, if it needs to be.
    pub fn arrive(&self, arrival: Arrival<'_>, to: Slot<'_>, mut occupant: Occupant) -> Result<()> {
        let Arrival { from, is_dir, hide_source } = arrival;
        if occupant == Occupant::Whiteout && self.abilities.exchange {
            // Unlike a rename over the whiteout, this does not make ext4 flush the file.
            self.rename(from, to, RenameFlags::EXCHANGE)?;
            if !hide_source {
                self.unlink(from).or_log("remove a needless whiteout");
            }
            return Ok(());
        }
        if occupant == Occupant::Whiteout && is_dir {
            // A name too long to be covered has to be bare for a moment.
            self.cover(to).unless(&[Errno::NAMETOOLONG, Errno::EXIST])?;
            self.unlink(to)?;
            occupant = Occupant::Cover;
        }
        let rename = || match occupant {
            Occupant::Nothing | Occupant::Cover => self.rename_to_free_name(from, to),
            Occupant::Whiteout | Occupant::Entry => self.rename(from, to, RenameFlags::empty()),
        };
        let moved = match hide_source {
            false => rename(),
            true if self.abilities.rename_whiteout => self.rename(from, to, RenameFlags::WHITEOUT),
            true if to.would_cover(from)? => self.vacate_bare(from, rename),
            true => self.vacate_covered(from, rename),
        };
        if occupant == Occupant::Cover || occupant == Occupant::Entry && is_dir {
            let tidied = match moved {
                Ok(()) => self.uncover(to),
                Err(_) if occupant == Occupant::Cover => self.hide(to),
                Err(_) => Ok(()),
            };
            tidied.or_log("tidy the whiteouts after a rename");
        }
        moved
    }
}
