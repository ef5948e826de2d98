//! Finishing what a dead daemon left: its staging files, and files that its records guard.
//!
//! A file is judged by its own state alone, so one that lost nothing is never touched.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use super::Overlay;
use crate::format::{Pending, Risk, time_key};
use crate::lower::LowerEntry;
use crate::node::{Name, Node};
use crate::sys::{Access, Errno, Handle, RenameFlags, Result, ResultExt, Stat};
use crate::upper::records::Kind;
use crate::upper::{Ordering, Session, Slot};

/// Where the incomplete files go that a rollback takes out of the upper.
const DISPLACED_DIR: &str = "displaced";

/// One name of a file whose note refers to a record.
struct Guarded {
    parent: Arc<Node>,
    name: Name,
    stat: Stat,
    pending: Pending,
}

impl Guarded {
    fn is_unchanged(&self) -> bool {
        self.pending.mtimes.contains(&time_key(self.stat.mtime))
    }
}

pub fn data_bytes(file: &Handle, size: u64) -> Result<u64> {
    Ok(file.data_ranges(size)?.iter().map(|range| range.end - range.start).sum())
}

/// The target of a `Kind::Moving` record.
pub fn old_name_record(dir: &Handle, name: &OsStr) -> Result<OsString> {
    let mut record = OsString::from(format!("{}/", dir.stat()?.ino));
    record.push(name);
    Ok(record)
}

/// Compares only where `b` has no hole.
pub fn same_content(a: &Handle, b: &Handle) -> Result<bool> {
    let (mut left, mut right) = (vec![0; 256 << 10], vec![0; 256 << 10]);
    let size = a.stat()?.size;
    if size != b.stat()?.size {
        return Ok(false);
    }
    for range in b.data_ranges(size)? {
        for offset in range.step_by(left.len()) {
            let counts = (a.read_at(&mut left, offset)?, b.read_at(&mut right, offset)?);
            if left[..counts.0] != right[..counts.1] {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

impl Overlay {
    pub(super) fn recover(&self, dead: &[Session]) -> Result<()> {
        for session in dead {
            let entries = session.dir.entries()?;
            let records: HashSet<_> = entries.iter().filter_map(|e| Kind::parse(&e.name)).collect();
            if !records.is_empty() {
                for names in self.find_guarded(&records)?.into_values() {
                    self.recover_file(session, names)?;
                }
            }
            session.remove().or_log("clear a dead daemon's staging files");
        }
        Ok(())
    }

    fn find_guarded(&self, records: &HashSet<(Kind, u32)>) -> Result<HashMap<u64, Vec<Guarded>>> {
        let layer = self.upper_layer()?;
        let mut by_inode = HashMap::<_, Vec<_>>::new();
        self.walk_upper(|parent, entries| {
            let dir = self.upper_dir(parent)?;
            for entry in entries.iter().filter(|entry| entry.kind.is_file()) {
                let place = dir.entry(&entry.name);
                let marks = layer.marks(place).unless(&[Errno::IO, Errno::NOENT])?;
                let Some(pending) = marks.and_then(|marks| marks.note.pending) else { continue };
                let kind = if pending.risk == Risk::Copy { Kind::Copies } else { Kind::Replaced };
                if records.contains(&(kind, pending.record)) {
                    let (stat, name) = (layer.stat(place)?, entry.name.as_os_str().into());
                    let guarded = Guarded { parent: parent.clone(), name, stat, pending };
                    by_inode.entry(stat.ino).or_default().push(guarded);
                }
            }
            Ok(())
        })?;
        Ok(by_inode)
    }

    fn recover_file(&self, session: &Session, mut names: Vec<Guarded>) -> Result<()> {
        let upper = self.writable()?;
        let Some(&Guarded { pending, .. }) = names.first() else { return Ok(()) };
        let Risk::Replacement { data_bytes } = pending.risk else {
            return names.iter().try_for_each(|file| self.restore_copy(file));
        };
        let moving = session.dir.entry(&Kind::Moving.name(pending.record)).read_link().found()?;
        let arrived = names.len() > 1;
        for position in (0..names.len()).rev() {
            let Guarded { parent, name, .. } = &names[position];
            let dir = self.upper_dir(parent)?;
            if moving == Some(old_name_record(&dir, name)?) {
                if arrived {
                    upper.remove_file(Slot { dir: &dir, name }, self.lower_has(parent, name)?)?;
                }
                names.remove(position);
            }
        }
        match &names[..] {
            [file] if file.is_unchanged() => self.judge_replacement(session, file, data_bytes),
            // A mapping may have changed it without our knowledge. The old file may be all there is.
            [file] if file.stat.size < pending.size => {
                let old = Kind::Replaced.name(pending.record);
                let displaced = session.state_dir.ensure_dir(OsStr::new(DISPLACED_DIR))?;
                let kept = session.dir.link(&old, &displaced, &old);
                kept.unless(&[Errno::EXIST, Errno::PERM]).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// After a mere kill a file is whole, but perhaps only in the page cache.
    fn outlast_record(&self, file: &Handle, stat: &Stat) -> Result<()> {
        match self.writable()?.ordering() {
            Ordering::Journal => self.secure_data(self.numbering.number(stat), file, 0..stat.size),
            _ => file.fsync(),
        }
    }

    fn restore_copy(&self, file: &Guarded) -> Result<()> {
        let upper = self.writable()?;
        let below = file.parent.stack().map(|stack| stack.lookup(&file.name)).transpose()?;
        let below = below.flatten().filter(|entry| entry.stat.size == file.pending.size);
        let Some(original) = below.and_then(LowerEntry::into_regular_file) else { return Ok(()) };
        let dir = self.upper_dir(&file.parent)?;
        let slot = Slot { dir: &dir, name: &file.name };
        let (copy, data) = (upper.layer.open(slot.place(), Access::Read)?, original.open_data()?);
        if !file.is_unchanged() {
            return Ok(());
        }
        if same_content(&copy, &data)? {
            return self.outlast_record(&copy, &file.stat);
        }
        log::warn!("restoring {:?}, whose copy-up a crash cut short", slot.place().describe());
        let whole = self.copy_again(&copy, &data)?;
        self.keeping_times(&file.parent, &dir, || {
            upper.rename(whole.slot(), slot, RenameFlags::empty())
        })?;
        dir.fsync().unless(&[Errno::BADF]).map(drop)
    }

    fn judge_replacement(&self, session: &Session, file: &Guarded, expected: u64) -> Result<()> {
        let upper = self.writable()?;
        let dir = self.upper_dir(&file.parent)?;
        let slot = Slot { dir: &dir, name: &file.name };
        let new = upper.layer.open(slot.place(), Access::Read)?;
        if file.stat.size == file.pending.size && data_bytes(&new, file.stat.size)? >= expected {
            return self.outlast_record(&new, &file.stat);
        }
        let displaced = session.state_dir.ensure_dir(OsStr::new(DISPLACED_DIR))?;
        let kept_as = OsString::from(format!("{:08x}-{}", file.pending.record, file.stat.ino));
        log::warn!(
            "a crash cut short the replacement of {:?}; the old file is back, and the incomplete one is {:?}",
            slot.place().describe(),
            displaced.entry(&kept_as).describe(),
        );
        upper.link(&new, Slot { dir: &displaced, name: &kept_as }).unless(&[Errno::EXIST])?;
        let old = Kind::Replaced.name(file.pending.record);
        match session.slot(&old).place().stat()?.is_dir() {
            true => upper.remove_file(slot, false)?,
            false => upper.rename(session.slot(&old), slot, RenameFlags::empty())?,
        }
        dir.fsync().unless(&[Errno::BADF]).map(drop)
    }
}
