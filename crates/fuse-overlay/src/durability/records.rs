//! Records in the workdir that say which files a power cut may have left incomplete.
//!
//! A record is only metadata, so the journal brings it to the disk before the rename that it
//! guards. Each file names its record in its note.

use std::collections::{HashMap, HashSet};
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use writeback::FileId;

use crate::sync::Mutex;
use crate::sys::{Errno, GONE, Handle, OrLog, Result, ResultExt, Stat};
use crate::upper::{OwnSession, random};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RecordKind {
    /// An empty file: copies or uncommitted files were published whose data may not be on the disk.
    Copies,
    /// The replaced file, or a directory if only a lower layer had one.
    Replaced,
    /// A symlink to `INODE/NAME`: the replacement may still have its old name, in that directory.
    Moving,
}

impl RecordKind {
    fn prefix(self) -> &'static str {
        match self {
            Self::Copies => "copies",
            Self::Replaced => "replaced",
            Self::Moving => "moving",
        }
    }

    pub fn name(self, id: u32) -> OsString {
        format!("{}-{id:08x}", self.prefix()).into()
    }

    pub fn parse(name: &OsStr) -> Option<(Self, u32)> {
        let (prefix, id) = name.to_str()?.split_once('-')?;
        let all = [Self::Copies, Self::Replaced, Self::Moving];
        let kind = all.into_iter().find(|kind| kind.prefix() == prefix)?;
        Some((kind, u32::from_str_radix(id, 16).ok()?))
    }
}

/// The target of a `RecordKind::Moving` record.
pub fn old_name_record(dir: &Handle, name: &OsStr) -> Result<OsString> {
    let mut record = OsString::from(format!("{}/", dir.stat()?.ino));
    record.push(name);
    Ok(record)
}

/// The name of an empty file which says that the disk failed to take the data of `file`.
pub fn failure_name(record: u32, file: FileId) -> OsString {
    format!("failed-{record:08x}-{file}").into()
}

#[derive(Default)]
struct Open {
    /// How many files rely on each record.
    users: HashMap<(RecordKind, u32), usize>,
    copies: Option<u32>,
    replacements: HashMap<FileId, u32>,
    /// The records of the last server, in the order in which to remove them.
    inherited: Vec<(RecordKind, u32)>,
    abandoned: bool,
}

pub struct Records {
    session: Arc<OwnSession>,
    open: Mutex<Open>,
}

/// One file's reliance on a record. Dropping it leaves the record for the next mount to judge.
#[must_use]
pub struct RecordRef {
    records: Arc<Records>,
    kind: RecordKind,
    pub id: u32,
    file: FileId,
}

impl Records {
    pub fn new(session: Arc<OwnSession>) -> Arc<Self> {
        Arc::new(Self { session, open: Mutex::default() })
    }

    fn add_user(
        self: &Arc<Self>,
        open: &mut Open,
        kind: RecordKind,
        id: u32,
        file: FileId,
    ) -> RecordRef {
        *open.users.entry((kind, id)).or_default() += 1;
        if kind == RecordKind::Replaced {
            open.replacements.insert(file, id);
        }
        RecordRef { records: self.clone(), kind, id, file }
    }

    /// `must_sync` where a later name may reach the disk before the record.
    pub fn for_copy(self: &Arc<Self>, file: FileId, must_sync: bool) -> Result<RecordRef> {
        let mut open = self.open.lock();
        let id = open.copies.unwrap_or_else(|| random() as u32);
        if open.copies.is_none() {
            let record =
                self.session.get()?.dir.create_file(&RecordKind::Copies.name(id), 0o600)?;
            if must_sync {
                record.fsync().inspect_err(|_| self.remove(RecordKind::Copies, id))?;
            }
            open.copies = Some(id);
        }
        Ok(self.add_user(&mut open, RecordKind::Copies, id, file))
    }

    /// The caller makes the record itself.
    pub fn for_replacement(self: &Arc<Self>, file: FileId) -> RecordRef {
        self.add_user(&mut self.open.lock(), RecordKind::Replaced, random() as u32, file)
    }

    /// If `replaced` is itself an unfinished replacement, `file` falls back on the same old file.
    pub fn take_over(self: &Arc<Self>, replaced: FileId, file: FileId) -> Option<RecordRef> {
        let mut open = self.open.lock();
        let id = *open.replacements.get(&replaced)?;
        Some(self.add_user(&mut open, RecordKind::Replaced, id, file))
    }

    /// The files whose records keep an old file.
    pub fn replacements(&self) -> HashSet<FileId> {
        self.open.lock().replacements.keys().copied().collect()
    }

    fn remove(&self, kind: RecordKind, id: u32) {
        let removed = self.session.get().and_then(|it| it.dir.remove_tree(&kind.name(id)));
        if removed.or_log("retire a record").is_some() && kind == RecordKind::Replaced {
            self.session.overhead.remove_replaced(id);
        }
    }

    /// Takes over the records that the last server has left in our directory. A record that keeps
    /// one of the files `still_in_place` is of a rename that did not happen, and goes at once.
    pub fn inherit(&self, still_in_place: impl Fn(&Stat) -> bool) -> Result<()> {
        let Some(session) = self.session.existing() else { return Ok(()) };
        let entries = session.dir.entries().found()?.into_iter().flatten();
        let mut inherited: Vec<_> = entries.filter_map(|it| RecordKind::parse(&it.name)).collect();
        for &(kind, id) in inherited.iter().filter(|(kind, _)| *kind == RecordKind::Replaced) {
            let old = session.dir.entry(&kind.name(id)).stat()?;
            match still_in_place(&old) {
                true => self.remove(kind, id),
                false if old.is_dir() => {}
                false => self.session.overhead.add_replaced(id, old.allocated()),
            }
        }
        // Such a record says how to read another, and so has to outlast it.
        inherited.sort_by_key(|(kind, _)| *kind == RecordKind::Moving);
        self.open.lock().inherited = inherited;
        Ok(())
    }

    pub fn has_inherited(&self) -> bool {
        !self.open.lock().inherited.is_empty()
    }

    /// The files of the last server's records of these kinds are durable.
    pub fn retire_inherited(&self, is_done: impl Fn(RecordKind) -> bool) {
        let inherited = self.open.lock().inherited.clone();
        inherited
            .into_iter()
            .filter(|it| is_done(it.0))
            .for_each(|(kind, id)| self.remove(kind, id));
        self.open.lock().inherited.retain(|it| !is_done(it.0));
    }

    /// Leaves all records for the next mount to judge.
    pub fn abandon(&self) {
        self.open.lock().abandoned = true;
    }

    pub fn are_abandoned(&self) -> bool {
        self.open.lock().abandoned
    }
}

impl RecordRef {
    /// From now on, a file that replaces this one falls back on this one, and not on the record.
    pub fn stop_handing_on(&self) {
        let replacements = &mut self.records.open.lock().replacements;
        if self.kind == RecordKind::Replaced && replacements.get(&self.file) == Some(&self.id) {
            replacements.remove(&self.file);
        }
    }

    /// The failure is noted by an inode number, which a later user of the record could have again.
    fn stop_all_handing_on(&self) {
        if self.kind == RecordKind::Replaced {
            self.records.open.lock().replacements.retain(|_, id| *id != self.id);
        }
    }

    /// The file is durable, or gone.
    pub fn close(self) {
        self.stop_handing_on();
        let Self { records, kind, id, .. } = self;
        let mut open = records.open.lock();
        let users = open.users.entry((kind, id)).or_insert(1);
        *users -= 1;
        if *users == 0 && !open.abandoned {
            open.users.remove(&(kind, id));
            open.copies.take_if(|_| kind == RecordKind::Copies);
            drop(open);
            records.remove(kind, id);
        }
    }
}

/// Waits for a file to become durable. The tracker drops it instead if a write has failed.
pub struct AwaitingData(Option<RecordRef>);

impl AwaitingData {
    pub fn new(record: RecordRef) -> Self {
        Self(Some(record))
    }

    /// `None` if a later daemon has met a write error, which the kernel then no longer told us of.
    pub fn durable(mut self) -> Option<RecordRef> {
        let record = self.0.take()?;
        let name = failure_name(record.id, record.file);
        let noted = record.records.session.get().and_then(|it| it.dir.entry(&name).stat().found());
        if !matches!(noted, Ok(None)) {
            record.stop_all_handing_on();
            record.records.abandon();
            return None;
        }
        Some(record)
    }
}

/// Like [`AwaitingData`], for a file whose record is in the directory of an earlier daemon.
pub struct AwaitingInheritedData(Option<(Arc<Handle>, u32, FileId)>);

impl AwaitingInheritedData {
    pub fn new(state_dir: Arc<Handle>, record: u32, file: FileId) -> Self {
        Self(Some((state_dir, record, file)))
    }

    pub fn durable(mut self) {
        self.0 = None;
    }
}

impl Drop for AwaitingInheritedData {
    fn drop(&mut self) {
        let Some((state_dir, record, file)) = &self.0 else { return };
        let note = || {
            for entry in state_dir.entries()? {
                let Some(dir) = state_dir.open_dir(&entry.name).unless(GONE)? else { continue };
                let has = |kind: RecordKind| dir.entry(&kind.name(*record)).stat().is_ok();
                if has(RecordKind::Copies) || has(RecordKind::Replaced) {
                    dir.create_file(&failure_name(*record, *file), 0o600)
                        .unless(&[Errno::EXIST])?;
                }
            }
            Result::Ok(())
        };
        note().or_log("note a write error in the workdir");
    }
}

impl Drop for AwaitingData {
    /// The page cache hides the failure from the next mount, so it is noted beside the record.
    fn drop(&mut self) {
        if let Some(record @ RecordRef { records, id, file, .. }) = &self.0 {
            record.stop_all_handing_on();
            let name = failure_name(*id, *file);
            let noted = records.session.get().and_then(|it| it.dir.create_file(&name, 0o600));
            noted.or_log("note a write error in the workdir");
        }
    }
}
