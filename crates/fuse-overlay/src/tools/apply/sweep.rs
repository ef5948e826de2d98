//! Emptying the slots of an apply that has ended, by what its journal says.
//!
//! Only what the plan has seen is deleted. Anything else is somebody's work, and is saved.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::{Error, Result};
use layer::{AsPlace, Cursor, DirLayer};

use super::staging::{OWN_PREFIX, STAGING_DIR, Staging};
use super::widen::{self, with_rights};
use crate::overlay::Overlay;
use crate::sys::{self, Access, Errno, GONE, Handle, RenameFlags, ResultExt};
use crate::tools::{Context, make_durable};
use crate::upper::{Journal, JournalEntry, Original, Slot, Upper};

/// In the workdir's state directory. Nothing in it is ever deleted.
const SAVED_DIR: &str = "displaced";

/// Whether the commit has just compared the slots with the plan.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Slots {
    Verified,
    Unverified,
}

/// Of an entry and all below it. `None` if there is no such entry.
pub fn fingerprint(layer: &DirLayer, dir: &Handle, name: &OsStr) -> sys::Result<Option<u64>> {
    let Some(top) = layer.stat(dir.entry(name)).found()? else { return Ok(None) };
    let mut sum = layer.fingerprint(&top);
    if top.is_dir() {
        let cursor = Cursor::within(layer, Arc::new(dir.open_dir(name)?));
        let mut waiting = vec![PathBuf::from("/")];
        while let Some(path) = waiting.pop() {
            let dir = cursor.dir(&path)?;
            let above = layer.stat(dir.place())?;
            for entry in dir.entries()? {
                let stat = layer.stat(dir.entry(&entry.name))?;
                sum = sum.wrapping_add(layer.fingerprint(&stat));
                let name = crate::base::name_fingerprint(layer, &above, &entry.name, &stat);
                sum = sum.wrapping_add(name);
                waiting.extend(stat.is_dir().then(|| path.join(entry.name)));
            }
        }
    }
    Ok(Some(sum))
}

struct Sweep<'a> {
    overlay: &'a Overlay,
    upper: &'a Upper,
    top: &'a DirLayer,
    journal: &'a Journal,
    real: Cursor<'a>,
    /// The directory that this sweep saves entries in, once there is one.
    saved: Option<Arc<Handle>>,
}

/// Removes the journal too. After an error, another call goes on. The apply's `own` staging
/// directories are found even if the user has moved them with their parents.
pub fn sweep(overlay: &Overlay, journal: &Journal, own: &[Staging], slots: Slots) -> Result<()> {
    let (root, top) = (Path::new("/"), super::guard::top_lower(overlay)?);
    let upper = overlay.tree.writable().doing("write to", root)?;
    let entries = journal.entries().doing("read the journal of", root)?;
    let mut sweep = Sweep { overlay, upper, top, journal, real: Cursor::new(top), saved: None };
    let mut stagings = Vec::new();
    for entry in &entries {
        match entry {
            JournalEntry::Mode { path, real_path, inode, perm } => {
                let restore =
                    |path: &PathBuf| widen::restore(&*sweep.real.dir(path)?, *inode, *perm);
                let restored = [path, real_path]
                    .into_iter()
                    .try_for_each(|it| restore(it).unless(GONE).map(drop));
                restored.doing("restore the mode of", real_path)?;
            }
            JournalEntry::Staging { path, real_path, name } => {
                let found = sweep.find_staging(own.get(stagings.len()), [path, real_path], name);
                stagings.push(found.doing("open", path)?);
            }
            _ => {}
        }
    }
    journal.clear_modes().doing("tidy the workdir of", root)?;
    for entry in &entries {
        let JournalEntry::Slot { staging, slot, path, disposable } = entry else { continue };
        let is_forced = disposable[0] == disposable[1];
        let home = match staging.map(|number| stagings.get(number as usize)) {
            _ if slots == Slots::Verified && !is_forced => continue,
            None => &journal.dir,
            Some(Some(Some(found))) => &found.own,
            Some(_) => continue,
        };
        sweep.save_unless(disposable, home, slot, path).map_err(|errno| {
            let place = home.place().describe().join(slot);
            Error::io(format!("cannot save the former {path:?}, which is at {place:?}"), errno)
                .remedy("move it from there by hand")
        })?;
    }
    for staging in stagings.iter().flatten() {
        sweep.remove_staging(staging).map_err(|errno| {
            Error::io(format!("cannot remove {:?}", staging.own.place().describe()), errno)
                .remedy("remove it by hand")
        })?;
    }
    let remove = || journal.remove(&upper.session.get()?.state_dir);
    remove().doing("tidy the workdir of", root)
}

/// An apply's own directory in a staging directory.
struct Found<'a> {
    host: Arc<Handle>,
    path: &'a Path,
    name: &'a OsStr,
    own: Arc<Handle>,
}

impl Sweep<'_> {
    fn find_staging<'p>(
        &self,
        own: Option<&Staging>,
        paths: [&'p PathBuf; 2],
        name: &'p OsStr,
    ) -> sys::Result<Option<Found<'p>>> {
        let mut fallback = None;
        for path in paths {
            let open = || {
                let host =
                    own.map_or_else(|| self.real.dir(path), |it| Ok(it.lower.layer.root.clone()))?;
                Ok((host.open_dir(OsStr::new(STAGING_DIR))?, host))
            };
            let Some((shared, host)) = open().unless(GONE)? else { continue };
            match shared.open_dir(name).found()? {
                Some(own) => return Ok(Some(Found { host, path, name, own: Arc::new(own) })),
                // The apply was killed before it had its own directory, or after removing it.
                None => fallback = Some(Found { host, path, name, own: Arc::new(shared) }),
            }
        }
        Ok(fallback)
    }

    fn remove_staging(&self, Found { host, path, name, .. }: &Found) -> sys::Result<()> {
        let (staging, hidden) = (OsStr::new(STAGING_DIR), self.top.reading().exclusions.hidden());
        let shared = host.open_dir(staging)?;
        // Version 0.1.0 kept only copies there.
        let is_ours = |entry: &OsStr| {
            entry == *name || !entry.as_encoded_bytes().starts_with(OWN_PREFIX.as_bytes())
        };
        for entry in shared.entries()?.iter().filter(|entry| is_ours(&entry.name)) {
            shared.remove_tree_but(&entry.name, hidden)?;
        }
        let removed = with_rights(self.journal, &[(host, [path; 2])], || host.rmdir(staging));
        if removed.unless(&[Errno::NOTEMPTY, Errno::EXIST])?.is_none() {
            let place = shared.place().describe();
            log::warn!("{place:?} holds files of another upper's apply, which did not finish");
        }
        Ok(())
    }

    /// `slot` lies in `home`, and may hold what the real tree had at `path`.
    fn save_unless(
        &mut self,
        disposable: &[u64; 2],
        home: &Arc<Handle>,
        slot: &Path,
        path: &Path,
    ) -> sys::Result<()> {
        let (cursor, slot) = (Cursor::within(self.top, home.clone()), Path::new("/").join(slot));
        let Some((dir, name)) = cursor.parent(&slot).found()? else { return Ok(()) };
        // What cannot be read cannot be known to be disposable.
        let found = fingerprint(self.top, &dir, name).unless(&[Errno::ACCESS])?;
        if found.is_some_and(|found| found.is_none_or(|it| disposable.contains(&it))) {
            return Ok(());
        }
        let (target, saved_name) = self.place_to_save(path)?;
        let (from, to) = (Slot { dir: &dir, name }, Slot { dir: &target, name: &saved_name });
        match dir.rename(name, &target, &saved_name, RenameFlags::empty()) {
            Err(Errno::XDEV | Errno::ACCESS) => self.copy_tree(from, to)?,
            moved => moved?,
        }
        make_durable(&self.upper.layer, &target)?;
        log::warn!("the former {path:?} is saved as {:?}", to.place().describe());
        Ok(())
    }

    /// A free name at `path` below a directory of this sweep's own.
    fn place_to_save(&mut self, path: &Path) -> sys::Result<(Arc<Handle>, OsString)> {
        let mut dir = match &self.saved {
            Some(dir) => dir.clone(),
            None => {
                let state_dir = &self.upper.session.get()?.state_dir;
                let all = state_dir.ensure_dir(OsStr::new(SAVED_DIR))?;
                let mut names = (1..).map(|number| OsString::from(format!("apply.{number}")));
                let made = names.find_map(|it| {
                    let made = all.mkdir(&it, 0o700).unless(&[Errno::EXIST]);
                    made.transpose().map(|made| made.map(|()| it))
                });
                let dir = all.open_dir(&made.ok_or(Errno::NOSPC)??)?;
                [&all, &**state_dir]
                    .into_iter()
                    .try_for_each(|it| make_durable(&self.upper.layer, it))?;
                self.saved.insert(Arc::new(dir)).clone()
            }
        };
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        for name in parent.iter().skip(1).filter(|name| *name != "..") {
            let child = Arc::new(dir.ensure_dir(name)?);
            make_durable(&self.upper.layer, &dir)?;
            dir = child;
        }
        let mut name = name.to_owned();
        while dir.entry(&name).stat().found()?.is_some() {
            name.push("~");
        }
        Ok((dir, name))
    }

    fn copy_tree(&self, from: Slot<'_>, to: Slot<'_>) -> sys::Result<()> {
        if !self.copy_entry(from, to)? {
            return Ok(());
        }
        let within = |layer, slot: Slot<'_>| {
            Ok(Cursor::within(layer, Arc::new(slot.dir.open_dir(slot.name)?)))
        };
        let (source, target) = (within(self.top, from)?, within(&self.upper.layer, to)?);
        let mut waiting = vec![PathBuf::from("/")];
        while let Some(path) = waiting.pop() {
            let (from, to) = (source.dir(&path)?, target.dir(&path)?);
            for name in from.entries()?.iter().map(|entry| &entry.name) {
                if self.copy_entry(Slot { dir: &from, name }, Slot { dir: &to, name })? {
                    waiting.push(path.join(name));
                }
            }
            make_durable(&self.upper.layer, &to)?;
        }
        Ok(())
    }

    /// Returns whether it is a directory, whose copy is empty and open to us.
    fn copy_entry(&self, from: Slot<'_>, to: Slot<'_>) -> sys::Result<bool> {
        let mut stat = self.top.stat(from.place())?;
        stat.perm |= if stat.is_dir() { 0o700 } else { 0 };
        let file = from.place().open(if stat.is_file() { Access::Read } else { Access::Path })?;
        let place = file.place();
        let data = stat.is_file().then_some(&file as _);
        let original = Original { layer: self.top, place: place.as_place(), stat, data };
        let temp = self.upper.copy(&self.overlay.tree.caches.fds, &original, |_, _| Ok(()))?.temp;
        if temp.stat.is_file() {
            temp.handle.fsync()?;
        }
        self.upper.rename(temp.staged.slot(), to, RenameFlags::empty())?;
        temp.staged.moved_away();
        Ok(stat.is_dir())
    }
}
