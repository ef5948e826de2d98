//! Telling entries from whiteouts, for one name or a whole directory.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};

use host::fs::{Errno, FileType, RawEntry, Result, ResultExt, Stat};

use crate::format::Note;
use crate::format::names::{self, Marker};
use crate::{Inode, Layer, Role};

/// What one layer says about a name.
#[derive(Clone, Copy, Debug)]
pub enum Probe {
    Missing,
    /// A whiteout has the name.
    Whiteout,
    /// The name is free, and a `.wh.` file beside it hides what is below.
    Covered,
    Found(Stat),
}

#[derive(Default)]
pub struct LayerListing {
    pub entries: Vec<RawEntry>,
    /// The names that are hidden in the layers below.
    pub whiteouts: Vec<OsString>,
}

thread_local!(static IS_GUESSING: Cell<bool> = const { Cell::new(false) });

/// Runs `guess`, for which an entry on another filesystem than its layer's gives EXDEV. That one may
/// hang, and no program has asked for it.
pub fn guessing<T>(guess: impl FnOnce() -> T) -> T {
    struct Reset;
    impl Drop for Reset {
        fn drop(&mut self) {
            IS_GUESSING.set(false);
        }
    }
    IS_GUESSING.set(true);
    let _reset = Reset;
    guess()
}

fn is_whiteout_device(stat: &Stat) -> bool {
    stat.kind == FileType::CharacterDevice && stat.rdev == 0
}

impl Layer {
    fn stored_stat(&self, dir: &dyn Inode, name: &OsStr) -> Result<Option<Stat>> {
        let (place, exclusions) = (dir.entry(name), &self.reading.exclusions);
        let read = || {
            let cached = dir.stat_cached_at(Some(name))?;
            if exclusions.is_own_mount(&cached) {
                exclusions.covered_dir(dir, name)?.stat()
            } else if self.role == Role::Lower && exclusions.hides(&cached) {
                Err(Errno::NOENT)
            } else if cached.dev != self.root_stat.dev || self.filesystem.may_be_served() {
                if IS_GUESSING.get() { Err(Errno::XDEV) } else { place.stat() }
            } else {
                Ok(cached)
            }
        };
        self.with_true_modes(|| self.with_access_to(dir.place(), read)).found()
    }

    /// `more_below` is false where `Covered` and `Missing` come to the same, which saves a call.
    pub fn probe(&self, dir: &dyn Inode, name: &OsStr, more_below: bool) -> Result<Probe> {
        Ok(match self.stored_stat(dir, name)? {
            Some(stat) if self.is_whiteout(dir, name, &stat)? => Probe::Whiteout,
            Some(stat) if !names::looks_like_whiteout(name) || self.is_ordinary(dir, name)? => {
                // Our mount may be on top of a directory, so it is not looked at by name.
                Probe::Found(match stat.is_dir() && self.owner_override.is_some() {
                    true => self.interpret(self.open_subdir(dir, name)?.place(), stat)?,
                    false => self.interpret(dir.entry(name), stat)?,
                })
            }
            _ if more_below && self.has_whiteout_file(dir, name)? => Probe::Covered,
            _ => Probe::Missing,
        })
    }

    fn is_whiteout(&self, dir: &dyn Inode, name: &OsStr, stat: &Stat) -> Result<bool> {
        Ok(is_whiteout_device(stat)
            || stat.is_file()
                && stat.size == 0
                && self.may_have_xattr_whiteouts(dir)?
                && self.has_marker(dir.entry(name), Marker::Whiteout, |_| true)?)
    }

    fn may_have_xattr_whiteouts(&self, dir: &dyn Inode) -> Result<bool> {
        Ok(self.role == Role::Lower
            && self.has_marker(dir.place(), Marker::Opaque, |it| it == b"x")?)
    }

    fn is_ordinary(&self, dir: &dyn Inode, name: &OsStr) -> Result<bool> {
        // Engines make whiteout files of mode 0, but those have no xattr to be denied.
        // A malformed note must not fail the whole directory.
        let says_so = |value: &[u8]| Note::parse(value).is_ok_and(|note| note.ordinary);
        self.find_marker(dir.entry(name), Marker::Note, says_so)
    }

    /// Whether the `.wh.` name `file` exists and is a marker.
    pub fn is_marker_file(&self, dir: &dyn Inode, file: &OsStr) -> Result<bool> {
        match self.stored_stat(dir, file)? {
            Some(stat) => Ok(!is_whiteout_device(&stat) && !self.is_ordinary(dir, file)?),
            None => Ok(false),
        }
    }

    pub fn has_whiteout_file(&self, dir: &dyn Inode, name: &OsStr) -> Result<bool> {
        names::whiteout_file(name).map_or(Ok(false), |file| self.is_marker_file(dir, &file))
    }

    pub fn list(&self, dir: &dyn Inode) -> Result<LayerListing> {
        let xattr_whiteouts = self.may_have_xattr_whiteouts(dir)?;
        let mut listing = LayerListing::default();
        // Whiteouts are mostly links to one inode.
        let mut known_whiteout = None;
        for mut entry in self.with_access_to(dir.place(), || dir.entries())? {
            let mut whiteout = known_whiteout == Some((entry.kind, entry.ino));
            let doubtful = matches!(entry.kind, FileType::CharacterDevice | FileType::Unknown)
                || xattr_whiteouts && entry.kind == FileType::RegularFile;
            if doubtful && !whiteout {
                let Some(stat) = self.stored_stat(dir, &entry.name)? else { continue };
                entry.kind = stat.kind;
                whiteout = self.is_whiteout(dir, &entry.name, &stat)?;
                if whiteout && stat.ino == entry.ino {
                    known_whiteout = Some((entry.kind, entry.ino));
                }
            }
            match names::hidden_by(&entry.name) {
                _ if whiteout => listing.whiteouts.push(entry.name),
                Some(hidden) if !self.is_ordinary(dir, &entry.name)? => {
                    listing.whiteouts.push(hidden.into());
                }
                _ => listing.entries.push(entry),
            }
        }
        Ok(listing)
    }
}
