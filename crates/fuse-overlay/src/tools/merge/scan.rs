//! Reading all of the upper. The origins of renamed directories must be known before the walk.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use host::Result;
use layer::format::{Redirect, names};
use layer::{Marks, Probe};

use super::Merge;
use crate::base::XattrDigests;
use crate::lower::LowerFile;
use crate::sys::{self, Errno, Handle, ResultExt, Stat};
use crate::tools::unfollowed::refuse_misread_markers;
use crate::tools::{Context, is_of_one_entry};
use crate::tree::check_name;

/// On a live mount, entries come and go while we look.
const VANISHED: [Errno; 2] = [Errno::NOENT, Errno::NOTDIR];

pub struct UpperEntry {
    pub stat: Stat,
    pub marks: Marks,
    pub xattrs: BTreeMap<OsString, Vec<u8>>,
    pub digests: XattrDigests,
    /// Where a metadata-only copy has its data, unless that is gone.
    pub data: Option<LowerFile>,
    /// Why the markers or the xattrs of a file are not known. It then differs from every other.
    pub unreadable: Option<Errno>,
}

impl UpperEntry {
    fn new(stat: Stat, marks: Marks, xattrs: BTreeMap<OsString, Vec<u8>>) -> Self {
        Self {
            stat,
            marks,
            digests: XattrDigests::of(&xattrs),
            xattrs,
            data: None,
            unreadable: None,
        }
    }
}

pub(super) enum Scanned {
    /// With its own attributes, where those say when it was made.
    Whiteout(Option<Stat>),
    File(UpperEntry),
    /// With its position in [`Scan::dirs`].
    Dir(UpperEntry, usize),
}

#[derive(Default)]
pub(super) struct ScannedDir {
    pub entries: BTreeMap<OsString, Scanned>,
    /// The path of the lower directory that its redirect names.
    pub origin: Option<PathBuf>,
}

pub(super) struct Scan {
    pub root: UpperEntry,
    /// The root first.
    pub dirs: Vec<ScannedDir>,
    pub holds_own_mount: bool,
    /// Some entry has an xattr of the overlay's.
    pub has_markers: bool,
}

impl Merge<'_> {
    pub(super) fn scan(&self) -> Result<Scan> {
        let root = PathBuf::from("/");
        let read_root = || self.entry(self.upper.root.place(), Marks::default());
        let (entry, dirs) = (read_root().doing("read", &root)?, vec![ScannedDir::default()]);
        let mut scan = Scan { root: entry, dirs, holds_own_mount: false, has_markers: false };
        // With the path of the lower directory that it merges with.
        let mut waiting = vec![(0, root.clone(), Some(root))];
        while let Some((at, path, below)) = waiting.pop() {
            let open = || self.cursor.dir(&path).and_then(|dir| Ok((self.upper.list(&*dir)?, dir)));
            let Some((listing, dir)) = open().unless(&VANISHED).doing("list", &path)? else {
                continue;
            };
            refuse_misread_markers(self.tree, &dir, &listing.whiteouts, &path)?;
            let mut entries = BTreeMap::new();
            for name in listing.whiteouts.into_iter().filter(|name| check_name(name).is_ok()) {
                let stat = self.whiteout_stat(&dir, &name).doing("read", &path.join(&name))?;
                entries.insert(name, Scanned::Whiteout(stat));
            }
            for name in listing.entries.into_iter().map(|entry| entry.name) {
                let path = path.join(&name);
                let entry = self.read_entry(&dir, &name).unless(&VANISHED).doing("read", &path)?;
                let Some(entry) = entry.flatten() else {
                    let is_own = |stat: Stat| self.upper.reading().exclusions.is_own_mount(&stat);
                    scan.holds_own_mount |= dir.entry(&name).stat_cached().is_ok_and(is_own);
                    continue;
                };
                let marks = &entry.marks;
                scan.has_markers |= marks.redirect.is_some() || marks.note.origin.is_some();
                if !entry.stat.is_dir() {
                    entries.insert(name, Scanned::File(entry));
                    continue;
                }
                let in_below = |name: &OsStr| below.as_ref().map(|below| below.join(name));
                let origin = match &entry.marks.redirect {
                    Some(Redirect::Absolute(names)) => {
                        Some(Path::new("/").join(PathBuf::from_iter(names)))
                    }
                    Some(Redirect::Sibling(other)) => in_below(other),
                    None => None,
                };
                let merges = entry.marks.redirect.is_none() && !entry.marks.opaque;
                let below = if merges { in_below(&name) } else { origin.clone() };
                waiting.push((scan.dirs.len(), path, below));
                entries.insert(name, Scanned::Dir(entry, scan.dirs.len()));
                scan.dirs.push(ScannedDir { origin, ..ScannedDir::default() });
            }
            scan.dirs[at].entries = entries;
        }
        Ok(scan)
    }

    fn whiteout_stat(&self, dir: &Handle, name: &OsStr) -> sys::Result<Option<Stat>> {
        if !self.bases.needs_upper_times() {
            return Ok(None);
        }
        let stat = |name: &OsStr| self.upper.with_access(&[dir.place()], || dir.entry(name).stat());
        match (stat(name).found()?, names::whiteout_file(name)) {
            (None, Some(file)) => stat(&file).found(),
            (device, _) => Ok(device),
        }
    }

    fn read_entry(&self, dir: &Handle, name: &OsStr) -> sys::Result<Option<UpperEntry>> {
        let Probe::Found(stat) = self.upper.probe(dir, name, false)? else { return Ok(None) };
        if !stat.is_dir() {
            let place = dir.entry(name);
            let read = self.upper.marks(place).and_then(|mut marks| {
                marks.metacopy &= stat.is_file() && stat.size > 0;
                self.entry_with(stat, place, marks)
            });
            return match read {
                Err(errno) if is_of_one_entry(errno) => {
                    let xattrs = [(names::UNLISTED.into(), Vec::new())].into();
                    let entry = UpperEntry::new(stat, Marks::default(), xattrs);
                    Ok(Some(UpperEntry { unreadable: Some(errno), ..entry }))
                }
                read => read.map(Some),
            };
        }
        let child = self.upper.open_dir(dir, name)?;
        self.entry_with(stat, child.place(), self.upper.dir_marks(dir, name, &*child)?).map(Some)
    }

    fn entry(&self, place: sys::Place<'_>, marks: Marks) -> sys::Result<UpperEntry> {
        self.entry_with(self.upper.stat(place)?, place, marks)
    }

    fn entry_with(&self, stat: Stat, place: sys::Place, marks: Marks) -> sys::Result<UpperEntry> {
        Ok(UpperEntry::new(stat, marks, self.upper.xattrs(place)?))
    }
}
