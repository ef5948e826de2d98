//! The file that holds a history: a snapshot of it, and the events since. docs/dev/format.md has the bytes.

use std::ffi::OsStr;

use host::{Error, failure};
use serde::Serialize;
use serde::de::DeserializeOwned;
use twox_hash::XxHash3_64;

use super::history::{Event, History};
use crate::sys::{Access, Errno, Handle, OrLog, RenameFlags, Result, ResultExt, fsync_dir};
use crate::upper::CHECKPOINTS_LOG as FILE;

const STAGED: &str = "log.new";
const MAGIC: &[u8] = b"tricklefs-checkpoints";
const VERSION: &[u8] = b" 1\n";
const FRAME_HEADER: usize = 16;
/// Room that is kept past the end, so that a checkpoint can be deleted on a full disk.
const SPARE: u64 = 16 << 10;
/// Events may take this many bytes more than the snapshot, before a new one is written.
const SLACK: u64 = 256 << 10;

/// Why a history cannot be read.
pub enum Unreadable {
    Failed(Errno),
    Damaged,
    Newer,
}

impl From<Errno> for Unreadable {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

impl From<Unreadable> for Error {
    fn from(why: Unreadable) -> Self {
        match why {
            Unreadable::Failed(errno) => Self::io("cannot read the checkpoints", errno),
            Unreadable::Damaged => failure!(InvalidInput, "the log of the checkpoints is damaged";
                "`tricklefs check --repair --force` removes them all, and leaves the changes"),
            Unreadable::Newer => failure!(Unsupported, "a newer tricklefs wrote the checkpoints";
                "upgrade this one"),
        }
    }
}

/// The hash depends on where the frame starts, so that no old one passes for it.
fn frame(payload: &[u8], offset: u64) -> Vec<u8> {
    let words = [payload.len() as u64, XxHash3_64::oneshot_with_seed(offset, payload)];
    [words.map(u64::to_le_bytes).as_flattened(), payload].concat()
}

pub fn encode(value: &impl Serialize, offset: u64) -> Result<Vec<u8>> {
    Ok(frame(&postcard::to_allocvec(value).map_err(|_| Errno::INVAL)?, offset))
}

/// `None` unless a whole frame starts at `offset`.
fn payload(file: &[u8], offset: usize) -> Option<&[u8]> {
    let (header, rest) = file.get(offset..)?.split_first_chunk::<FRAME_HEADER>()?;
    let [length, hash] = [0, 1].map(|at| u64::from_le_bytes(header.as_chunks().0[at]));
    let payload = rest.get(..usize::try_from(length).ok()?)?;
    (XxHash3_64::oneshot_with_seed(offset as u64, payload) == hash).then_some(payload)
}

/// The value in the frame that `file` starts with.
pub fn decode<T: DeserializeOwned>(file: &[u8]) -> Option<T> {
    postcard::from_bytes(payload(file, 0)?).ok()
}

#[derive(Default)]
pub struct Log {
    /// 0 while there is no file.
    pub end: u64,
    snapshot_bytes: u64,
    /// After a failure, the file may have events that the history lacks.
    pub is_doubtful: bool,
}

impl Log {
    /// `None` if there is no log.
    pub fn read(dir: &Handle) -> std::result::Result<Option<(Self, History)>, Unreadable> {
        let Some(file) = dir.entry(OsStr::new(FILE)).open(Access::Read).found()? else {
            return Ok(None);
        };
        let bytes = file.read_all()?;
        if !bytes.strip_prefix(MAGIC).ok_or(Unreadable::Damaged)?.starts_with(VERSION) {
            return Err(Unreadable::Newer);
        }
        let mut end = MAGIC.len() + VERSION.len();
        let snapshot = payload(&bytes, end).ok_or(Unreadable::Damaged)?;
        let mut history: History =
            postcard::from_bytes(snapshot).map_err(|_| Unreadable::Damaged)?;
        end += FRAME_HEADER + snapshot.len();
        let (snapshot_bytes, mut is_sealed) = (end as u64, true);
        while let Some(payload) = payload(&bytes, end) {
            (end, is_sealed) = (end + FRAME_HEADER + payload.len(), payload.is_empty());
            if !is_sealed {
                let events: Vec<Event> =
                    postcard::from_bytes(payload).map_err(|_| Unreadable::Damaged)?;
                events.into_iter().for_each(|event| history.apply(event));
            }
        }
        // A seal follows only what is durable, so no power cut has torn a frame before one.
        if end < bytes.len() && payload(&bytes, bytes.len() - FRAME_HEADER).is_some() {
            return Err(Unreadable::Damaged);
        }
        if !is_sealed {
            file.fsync().unless(&[Errno::ROFS, Errno::INVAL])?;
        }
        Ok(Some((Self { end: end as u64, snapshot_bytes, is_doubtful: false }, history)))
    }

    /// Makes the events durable, all or none, and then applies them.
    pub fn commit(
        &mut self,
        dir: &Handle,
        history: &mut History,
        events: Vec<Event>,
    ) -> Result<()> {
        let appended = (self.end > 0).then(|| encode(&events, self.end)).transpose()?;
        let Some(frame) = appended else {
            let mut first = history.clone();
            events.into_iter().for_each(|event| first.apply(event));
            return self.rewrite(dir, &first).map(|()| *history = first);
        };
        self.append(dir, &frame)?;
        events.into_iter().for_each(|event| history.apply(event));
        if self.end > 2 * self.snapshot_bytes + SLACK {
            self.rewrite(dir, history).or_debug("shorten the log of the checkpoints");
        }
        Ok(())
    }

    fn append(&mut self, dir: &Handle, bytes: &[u8]) -> Result<()> {
        let file = dir.entry(OsStr::new(FILE)).open(Access::Write)?;
        if file.stat()?.size > self.end {
            file.truncate(self.end)?;
        }
        let written = file.write_all_at(bytes, self.end).and_then(|()| {
            reserve(&file, self.end + bytes.len() as u64);
            file.fsync()
        });
        if written.is_err() {
            self.is_doubtful = file.truncate(self.end).and_then(|()| file.fsync()).is_err();
            return written;
        }
        self.end += bytes.len() as u64;
        let seal = frame(&[], self.end);
        if file.write_all_at(&seal, self.end).or_debug("seal the log of the checkpoints").is_some()
        {
            self.end += seal.len() as u64;
        }
        Ok(())
    }

    fn rewrite(&mut self, dir: &Handle, history: &History) -> Result<()> {
        let (staged, start) = (OsStr::new(STAGED), [MAGIC, VERSION].concat());
        let snapshot = encode(history, start.len() as u64)?;
        let end = (start.len() + snapshot.len()) as u64;
        dir.unlink(staged).found()?;
        let file = dir.create_file(staged, 0o600)?;
        let write = || {
            file.write_all_at(&start, 0)?;
            file.write_all_at(&snapshot, start.len() as u64)?;
            reserve(&file, end);
            file.fsync()?;
            dir.rename(staged, dir, OsStr::new(FILE), RenameFlags::empty())
        };
        write().inspect_err(|_| _ = dir.unlink(staged).or_debug("remove a staging file"))?;
        *self = Self { end, snapshot_bytes: end, is_doubtful: true };
        fsync_dir(dir)?;
        self.is_doubtful = false;
        Ok(())
    }
}

fn reserve(file: &Handle, end: u64) {
    file.fallocate(libc::FALLOC_FL_KEEP_SIZE as u32, end, SPARE).or_debug("reserve room in a log");
}
