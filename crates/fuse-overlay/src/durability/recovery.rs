//! Finishing what a dead daemon left: its staging files, and the files that have a record.
//!
//! A file is judged by what the disk has of it, and never by the page cache. Only what a crash or a
//! failed write can cause is repaired: missing blocks. So a file that lost nothing is never touched.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;

use layer::format::names::Marker;
use layer::format::{Pending, Risk, time_key};
use layer::{AsPlace, Data};

use super::records::{RecordKind, failure_name, old_name_record};
use super::{Durability, Guarantee};
use crate::lower::{LowerEntry, LowerFile};
use crate::node::Node;
use crate::sys::{Access, Errno, Handle, Name, OrLog, RenameFlags, Result, ResultExt, Stat};
use crate::tree::or_pass_over;
use crate::upper::{Copied, Original, Session, Slot, Staged};

/// Where the incomplete files go that a rollback takes out of the upper.
const DISPLACED_DIR: &str = "displaced";

/// One name of a file whose note refers to a record.
struct RecordedFile {
    parent: Arc<Node>,
    name: Name,
    stat: Stat,
    pending: Pending,
}

impl RecordedFile {
    fn is_unchanged(&self) -> bool {
        self.pending.mtimes.contains(&time_key(self.stat.mtime))
    }
}

/// Whether a file still needs its record after recovery.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Outcome {
    Done,
    Needed,
}

#[derive(PartialEq, Eq)]
enum Writes {
    /// The disk has taken all that was written to the file since it was last in the page cache.
    Complete,
    Failed,
}

/// The directory of each session that has records, dead or not, with those. No session is locked.
pub struct LeftRecords(Vec<(Handle, HashSet<(RecordKind, u32)>)>);

impl LeftRecords {
    pub fn in_workdir(state_dir: &Handle) -> Result<Self> {
        let mut all = Vec::new();
        for entry in state_dir.entries()? {
            if Session::time_in(&entry.name).is_some()
                && let Some(dir) = state_dir.open_dir(&entry.name).found()?
                && let Some(records) = records_in(&dir).found()?.filter(|it| !it.is_empty())
            {
                all.push((dir, records));
            }
        }
        Ok(Self(all))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn records_in(session: &Handle) -> Result<HashSet<(RecordKind, u32)>> {
    Ok(session.entries()?.iter().filter_map(|entry| RecordKind::parse(&entry.name)).collect())
}

impl Durability {
    /// A file that lacks data which its record promises. This changes nothing, and waits for no disk.
    pub fn find_incomplete(&self, left: &LeftRecords) -> Result<Option<PathBuf>> {
        for (session, records) in &left.0 {
            for file in self.find_recorded(records)?.0.into_values().flatten() {
                let Pending { size, record, risk, .. } = file.pending;
                let expected = match risk {
                    Risk::Copy { data_bytes } => data_bytes.unwrap_or(size),
                    Risk::Replacement { data_bytes } | Risk::Uncommitted { data_bytes } => {
                        data_bytes
                    }
                };
                let dir = self.tree.upper_dir(&file.parent)?;
                let opened = self.tree.upper_layer()?.open(dir.entry(&file.name), Access::Read)?;
                // Zeros that were read from missing blocks would count as data.
                opened.drop_cached_pages()?;
                let failure = failure_name(record, self.tree.numbering.number(&file.stat));
                if file.stat.size < size
                    || opened.data_bytes(size)? < expected
                    || session.entry(&failure).stat().found()?.is_some()
                {
                    return Ok(Some(opened.place().describe()));
                }
            }
        }
        Ok(None)
    }

    /// Runs before the first request.
    pub fn recover(&self, dead: &[Session]) -> Result<()> {
        for session in dead {
            let records = records_in(&session.dir)?;
            let (mut outcomes, mut judged) = (Vec::new(), HashSet::new());
            if !records.is_empty() {
                let (files, has_read_all) = self.find_recorded(&records)?;
                // What could not be read may have a record, and be readable at the next mount.
                outcomes.extend((!has_read_all).then_some(Outcome::Needed));
                for names in files.into_values() {
                    let replacement =
                        |it: &&RecordedFile| matches!(it.pending.risk, Risk::Replacement { .. });
                    judged.extend(names.iter().filter(replacement).map(|it| it.pending.record));
                    outcomes.push(self.recover_file(session, names)?);
                }
            }
            if !outcomes.contains(&Outcome::Needed) {
                session.remove().or_log("clear a dead daemon's staging files");
                continue;
            }
            // These would be judged again, however their files have been moved or copied by then.
            for name in judged.into_iter().map(|record| RecordKind::Replaced.name(record)) {
                session.dir.remove_tree(&name).or_log("retire a record");
            }
        }
        Ok(())
    }

    /// Also returns whether all of the upper could be read.
    fn find_recorded(
        &self,
        records: &HashSet<(RecordKind, u32)>,
    ) -> Result<(HashMap<u64, Vec<RecordedFile>>, bool)> {
        let layer = self.tree.upper_layer()?;
        let mut by_inode = HashMap::<_, Vec<_>>::new();
        let mut has_read_all = true;
        let unread = self.tree.walk_upper(&self.tree.root, |parent, dir, entries| {
            for entry in entries.iter().filter(|entry| entry.kind.is_file()) {
                let place = dir.entry(&entry.name);
                // A file with a malformed marker is never served, and the log has named it.
                let marks =
                    or_pass_over(layer.marks(place).unless(&[Errno::IO, Errno::NOENT]), place)?;
                has_read_all &= marks.is_some();
                let Some(pending) = marks.flatten().and_then(|marks| marks.note.pending) else {
                    continue;
                };
                let kind = match pending.risk {
                    Risk::Copy { .. } | Risk::Uncommitted { .. } => RecordKind::Copies,
                    Risk::Replacement { .. } => RecordKind::Replaced,
                };
                if records.contains(&(kind, pending.record)) {
                    let (stat, name) = (layer.stat(place)?, entry.name.as_os_str().into());
                    let recorded = RecordedFile { parent: parent.clone(), name, stat, pending };
                    by_inode.entry(stat.ino).or_default().push(recorded);
                }
            }
            Ok(())
        })?;
        Ok((by_inode, has_read_all && unread.is_empty()))
    }

    fn recover_file(&self, session: &Session, names: Vec<RecordedFile>) -> Result<Outcome> {
        match names.first().map(|file| file.pending.risk) {
            // A recorded copy has one name, since a link releases it from its record.
            Some(Risk::Copy { data_bytes: Some(data_bytes) })
                if self.guarantee() == Guarantee::Transactions && !names[0].is_unchanged() =>
            {
                // btrfs may have given the name to the inode as it was committed while being copied.
                self.recover_uncommitted(session, &names, data_bytes).map(|()| Outcome::Done)
            }
            Some(Risk::Copy { data_bytes }) => self.recover_copy(session, &names[0], data_bytes),
            Some(Risk::Replacement { data_bytes }) => {
                self.recover_replacement(session, names, data_bytes).map(|()| Outcome::Done)
            }
            Some(Risk::Uncommitted { data_bytes }) => {
                self.recover_uncommitted(session, &names, data_bytes).map(|()| Outcome::Done)
            }
            None => Ok(Outcome::Done),
        }
    }

    fn recover_replacement(
        &self,
        session: &Session,
        mut names: Vec<RecordedFile>,
        data_bytes: u64,
    ) -> Result<()> {
        let (upper, pending) = (self.tree.writable()?, names[0].pending);
        let moving =
            session.dir.entry(&RecordKind::Moving.name(pending.record)).read_link().found()?;
        let arrived = names.len() > 1;
        for position in (0..names.len()).rev() {
            let RecordedFile { parent, name, .. } = &names[position];
            let dir = self.tree.upper_dir(parent)?;
            if moving == Some(old_name_record(&dir, name)?) {
                if arrived {
                    let hides = self.tree.lower_has(parent, name)?;
                    upper.remove_file(Slot { dir: &dir, name }, hides)?;
                }
                names.remove(position);
            }
        }
        match &names[..] {
            [file] if file.is_unchanged() => self.judge_replacement(session, file, data_bytes),
            // A mapping may have changed it without our knowledge. The old file may be all there is.
            [file] if file.stat.size < pending.size => {
                let old = RecordKind::Replaced.name(pending.record);
                let displaced = session.state_dir.ensure_dir(OsStr::new(DISPLACED_DIR))?;
                let kept = session.dir.link(&old, &displaced, &old);
                kept.unless(&[Errno::EXIST, Errno::PERM]).map(drop)
            }
            _ => Ok(()),
        }
    }

    /// After a mere kill a file may be whole only in the page cache, so it is written. After a write
    /// error the cache has bytes that the disk lacks, so it is then dropped.
    fn expose_disk(
        &self,
        session: &Session,
        recorded: &RecordedFile,
        file: &Handle,
    ) -> Result<Writes> {
        let id = self.tree.numbering.number(&recorded.stat);
        let written = match self.guarantee() {
            Guarantee::Journal => self.write_first(id, file, 0..recorded.stat.size),
            _ => file.fsync(),
        };
        let written = written.unless(&[Errno::IO, Errno::NOSPC, Errno::DQUOT])?;
        file.drop_cached_pages()?;
        let failure = failure_name(recorded.pending.record, id);
        let noted = session.dir.entry(&failure).stat().found()?;
        if written.is_some() && noted.is_none() {
            return Ok(Writes::Complete);
        }
        if noted.is_none() {
            // The kernel reports the error once, and the repair may fail on the same disk.
            session.dir.create_file(&failure, 0o600).or_log("note a write error in the workdir");
        }
        self.discard(id);
        Ok(Writes::Failed)
    }

    fn recover_copy(
        &self,
        session: &Session,
        file: &RecordedFile,
        expected: Option<u64>,
    ) -> Result<Outcome> {
        if !file.is_unchanged() {
            return Ok(Outcome::Done);
        }
        let (upper, size) = (self.tree.writable()?, file.pending.size);
        let dir = self.tree.upper_dir(&file.parent)?;
        let slot = Slot { dir: &dir, name: &file.name };
        let copy = upper.layer.open(slot.place(), Access::Read)?;
        let writes = self.expose_disk(session, file, &copy)?;
        let present = copy.data_bytes(file.stat.size)?;
        let has = |bytes| writes == Writes::Complete && file.stat.size == size && present >= bytes;
        if has(expected.unwrap_or(size)) {
            return Ok(Outcome::Done);
        }
        let below = file.parent.stack().map(|stack| stack.lookup(&file.name)).transpose()?;
        let below = below.flatten().filter(|entry| entry.stat.size == size);
        let has_same_time =
            |entry: &LowerEntry| file.pending.mtimes.contains(&time_key(entry.stat.mtime));
        let is_original = below.as_ref().is_some_and(has_same_time);
        let data =
            below.and_then(LowerEntry::into_regular_file).map(|it| it.open_data()).transpose()?;
        let data = match data {
            // Cached zeros may have been counted as data, and be holes on the disk.
            Some(data) if has(0) && copy.has_data_of(&*data)? => return Ok(Outcome::Done),
            Some(data) if expected.is_none() && has(data.data_bytes(size)?) => {
                return Ok(Outcome::Done);
            }
            Some(data) if is_original || data.contains_data_of(&copy)? => data,
            _ => {
                log::warn!(
                    "a crash cut short the copy-up of {:?}, and no lower layer has its original; \
                     mount with the lowers that it had, or delete the file",
                    slot.place().describe()
                );
                return Ok(Outcome::Needed);
            }
        };
        log::warn!("restoring {:?}, whose copy-up did not reach the disk", slot.place().describe());
        let whole = self.copy_again(&copy, &*data)?;
        self.tree.keeping_times(&file.parent, &dir, || {
            upper.rename(whole.slot(), slot, RenameFlags::empty())
        })?;
        dir.fsync().unless(&[Errno::BADF]).map(|_| Outcome::Done)
    }

    /// A durable copy of the upper file `damaged`, with the data of `data`.
    fn copy_again(&self, damaged: &Handle, data: &dyn Data) -> Result<Staged> {
        let (upper, numbering) = (self.tree.writable()?, &self.tree.numbering);
        let old = upper.layer.stat(damaged.place())?;
        let stat = Stat { size: data.stat()?.size, ..old };
        let mut note = upper.layer.marks(damaged.place())?.note;
        let place = damaged.place();
        let original =
            Original { layer: &upper.layer, place: place.as_place(), stat, data: Some(data) };
        let Copied { temp, .. } = upper.copy(&self.tree.caches.fds, &original, |temp, _| {
            let number = note.origin.and_then(|origin| numbering.unseal(origin, &old));
            note.origin = number.map(|number| numbering.origin(number, &temp.stat));
            note.pending = None;
            upper.set_marker(&temp.handle, Marker::Note, &note.encode())
        })?;
        temp.handle.fsync()?;
        Ok(temp.staged)
    }

    fn judge_replacement(
        &self,
        session: &Session,
        file: &RecordedFile,
        expected: u64,
    ) -> Result<()> {
        let upper = self.tree.writable()?;
        let dir = self.tree.upper_dir(&file.parent)?;
        let slot = Slot { dir: &dir, name: &file.name };
        let new = upper.layer.open(slot.place(), Access::Read)?;
        if self.expose_disk(session, file, &new)? == Writes::Complete
            && file.stat.size == file.pending.size
            && new.data_bytes(file.stat.size)? >= expected
        {
            return Ok(());
        }
        self.displace(session, file, &new)?;
        let old = RecordKind::Replaced.name(file.pending.record);
        match session.slot(&old).place().stat()?.is_dir() {
            true => upper.remove_file(slot, false)?,
            false => upper.rename(session.slot(&old), slot, RenameFlags::empty())?,
        }
        dir.fsync().unless(&[Errno::BADF]).map(drop)
    }

    /// btrfs may replay a rename as a link. The source's old name is then among `names`, and hides nothing.
    fn recover_uncommitted(
        &self,
        session: &Session,
        names: &[RecordedFile],
        expected: u64,
    ) -> Result<()> {
        let mut hiding = None;
        for file in names {
            let stack = file.parent.stack().filter(|_| hiding.is_none());
            let below = stack.map(|stack| stack.lookup(&file.name)).transpose()?.flatten();
            hiding = hiding.or(below.map(|below| (file, below)));
        }
        let Some((file, below)) = hiding else { return Ok(()) };
        let (upper, size) = (self.tree.writable()?, file.pending.size);
        let dir = self.tree.upper_dir(&file.parent)?;
        let slot = Slot { dir: &dir, name: &file.name };
        let new = upper.layer.open(slot.place(), Access::Read)?;
        // The data in question was written before the file got its name, so a failure is of a later write.
        self.expose_disk(session, file, &new)?;
        if file.stat.size >= size && new.data_bytes(size)? >= expected {
            return Ok(());
        }
        // A crash leaves a copy nothing but parts of its original. Anything else is another program's work.
        let is_part_of = |original: LowerFile| original.open_data()?.contains_data_of(&new);
        if !(file.is_unchanged() || below.into_regular_file().map_or(Ok(false), is_part_of)?) {
            return Ok(());
        }
        self.displace(session, file, &new)?;
        names.iter().try_for_each(|RecordedFile { parent, name, .. }| {
            let dir = self.tree.upper_dir(parent)?;
            upper.remove_file(Slot { dir: &dir, name }, false)?;
            dir.fsync().unless(&[Errno::BADF]).map(drop)
        })
    }

    /// Keeps an incomplete file that is about to give way to the old one.
    fn displace(&self, session: &Session, file: &RecordedFile, new: &Handle) -> Result<()> {
        let displaced = session.state_dir.ensure_dir(OsStr::new(DISPLACED_DIR))?;
        let kept_as = OsString::from(format!("{:08x}-{}", file.pending.record, file.stat.ino));
        log::warn!(
            "the replacement of {:?} did not reach the disk; the old file is back, and the incomplete one is {:?}",
            new.place().describe(),
            displaced.entry(&kept_as).describe(),
        );
        let slot = Slot { dir: &displaced, name: &kept_as };
        self.tree.writable()?.link(new, slot).unless(&[Errno::EXIST]).map(drop)
    }
}
