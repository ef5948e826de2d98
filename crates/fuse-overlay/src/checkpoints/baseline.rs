//! The baseline as a part of each checkpoint, so that a restored file has the base that it had.
//!
//! The baseline only grows, so it is kept in pieces, of which checkpoints share all but the last.

use std::ffi::OsStr;

use foldhash::HashMap;

use super::entry::Entry;
use super::key::{Area, Key};
use super::manifest::{Changes, Manifest};
use crate::base::{RECORD_BYTES, Record};
use crate::sys::{Access, Handle, Result, ResultExt};
use crate::upper::{BASELINE_FILE, STATE_DIR};

const PIECE: usize = 32 * RECORD_BYTES;

fn key_of(piece: usize) -> Key {
    Key::root(Area::Baseline).child(OsStr::new(&format!("{piece:08x}")))
}

/// What gives `head` a baseline that has `bytes` from the piece `first` on.
pub fn changes(head: &Manifest, first: usize, bytes: &[u8]) -> Changes {
    let rest = head.entries().range(key_of(first)..Key::root(Area::Baseline).subtree().end);
    let (mut old, mut changes) = (rest, Changes::new());
    for (piece, bytes) in (first..).zip(bytes.chunks(PIECE)) {
        if old.next().is_none_or(|(_, old)| *old.bytes != *bytes) {
            changes.insert(key_of(piece), Some(Entry { bytes: bytes.into(), ..Entry::default() }));
        }
    }
    changes.extend(old.map(|(key, _)| (key.clone(), None)));
    changes
}

/// `has_only_grown` spares reading what the head has already.
pub fn scan(work: &Handle, head: &Manifest, has_only_grown: bool) -> Result<Changes> {
    let open = |dir: Handle| dir.entry(OsStr::new(BASELINE_FILE)).open(Access::Read);
    let Some(file) = work.open_dir(OsStr::new(STATE_DIR)).and_then(open).found()? else {
        return Ok(changes(head, 0, &[]));
    };
    let size = file.stat()?.size as usize;
    let is_whole = |piece| head.get(&key_of(piece)).is_some_and(|it| it.bytes.len() == PIECE);
    let known = (1..=size / PIECE).rev().find(|&count| has_only_grown && is_whole(count - 1));
    let first = known.unwrap_or(0);
    let mut bytes = vec![0; size - first * PIECE];
    let length = file.read_at(&mut bytes, (first * PIECE) as u64)?;
    Ok(changes(head, first, &bytes[..length]))
}

/// Makes `bytes` the baseline, durably. `inodes` has the new keys of the copies that were made again.
pub fn write(state_dir: &Handle, mut bytes: Vec<u8>, inodes: &HashMap<u64, u64>) -> Result<()> {
    for record in bytes.as_chunks_mut().0.iter_mut().skip(1) {
        if let Some((&copy, old)) =
            inodes.get(&Record::copy_in(record)).and_then(|new| Some((new, Record::parse(record)?)))
        {
            *record = Record { copy, ..old }.encode();
        }
    }
    let name = OsStr::new(BASELINE_FILE);
    let file = match state_dir.entry(name).open(Access::Write).found()? {
        Some(file) => file,
        None if bytes.is_empty() => return Ok(()),
        None => state_dir.create_file(name, 0o600)?,
    };
    let old = file.read_all()?;
    if old == bytes {
        return Ok(());
    }
    let same = old.chunks(PIECE).zip(bytes.chunks(PIECE)).take_while(|(old, new)| old == new);
    let start = same.count() * PIECE;
    file.write_all_at(&bytes[start..], start as u64)?;
    file.truncate(bytes.len() as u64)?;
    file.fsync()
}
