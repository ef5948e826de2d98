//! Removing a tree of any depth from a lower layer.

use std::ffi::{OsStr, OsString};

use crate::sys::{Access, Errno, Handle, Result, ResultExt};
use crate::upper::Slot;

struct Level {
    name: OsString,
    identity: (u64, u64),
    entries: Vec<OsString>,
}

/// EBUSY at a mount, or at one of the `protected` directories. No file is changed but by unlinking.
pub fn prune(slot: Slot<'_>, protected: &[(u64, u64)]) -> Result<()> {
    let mut levels: Vec<Level> = Vec::new();
    let Some((mut dir, top)) = remove_or_enter(slot, protected)? else {
        return Ok(());
    };
    levels.push(top);
    while let Some(mut level) = levels.pop() {
        if let Some(name) = level.entries.pop() {
            levels.push(level);
            if let Some((child, below)) =
                remove_or_enter(Slot { dir: &dir, name: &name }, protected)?
            {
                dir = child;
                levels.push(below);
            }
        } else if let Some(above) = levels.last() {
            dir = dir.open_dir(OsStr::new(".."))?;
            // Somebody has moved the directory, maybe out of the layer.
            if dir.stat()?.identity() != above.identity {
                return Err(Errno::STALE);
            }
            dir.rmdir(&level.name)?;
        }
    }
    slot.dir.rmdir(slot.name)
}

fn remove_or_enter(slot: Slot<'_>, protected: &[(u64, u64)]) -> Result<Option<(Handle, Level)>> {
    // Our own mount may be there, which answers nothing now.
    let Some(stat) = slot.place().stat_cached().found()? else { return Ok(None) };
    if !stat.is_dir() {
        return slot.dir.unlink(slot.name).map(|()| None);
    }
    if protected.contains(&stat.identity()) {
        return Err(Errno::BUSY);
    }
    // The rmdir is what fails on a mountpoint.
    if slot.dir.rmdir(slot.name).unless(&[Errno::NOTEMPTY, Errno::EXIST])?.is_some() {
        return Ok(None);
    }
    if stat.perm & 0o700 != 0o700 {
        slot.place().open(Access::Path)?.chmod(stat.perm | 0o700).unless(&[Errno::PERM])?;
    }
    let dir = slot.dir.open_dir(slot.name)?;
    let entries = dir.entries()?.into_iter().map(|entry| entry.name).collect();
    Ok(Some((dir, Level { name: slot.name.into(), identity: stat.identity(), entries })))
}
