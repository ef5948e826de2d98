//! What an `apply` is about to do, written down in the workdir for whoever comes after a kill.
//!
//! The next writable overlay mends the upper, and the next `apply` tidies the lower.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;

use super::STATE_DIR;
use crate::saved::{Reader, Words};
use crate::sys::{Access, Handle, RenameFlags, Result, ResultExt};

const DIR: &str = "apply";
const PENDING: &str = "journal";
/// Its name once the upper needs no more mending.
const SETTLED: &str = "journal.settled";
const MODES: &str = "modes";

/// Paths have a leading slash. A `real_path` is where an entry lies before directories are renamed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry {
    /// The staging directory in this directory of the topmost lower has `name` for this apply.
    Staging { path: PathBuf, real_path: PathBuf, name: OsString },
    /// `slot` may come to hold what the lower had at `path`. It lies in the staging directory of
    /// that number, or else beside the journal. What has another fingerprint than one of the
    /// `disposable` ones is somebody's work.
    Slot { staging: Option<u64>, slot: PathBuf, path: PathBuf, disposable: [u64; 2] },
    /// The upper's file, whose inode key is `new`, changes places with the lower's, whose
    /// fingerprint is `old`. That one then goes on to `slot`.
    Exchange { path: PathBuf, real_path: PathBuf, slot: OsString, old: u64, new: u64 },
    /// The lower directory with this inode key is renamed, and the upper's redirect then removed.
    Rename { path: PathBuf, real_path: PathBuf, inode: u64 },
    /// A directory at one of these paths has all of its owner's permissions for a while.
    Mode { path: PathBuf, real_path: PathBuf, inode: u64, perm: u32 },
}

impl Entry {
    fn write(&self, words: Words) -> Words {
        match self {
            Self::Staging { path, real_path, name } => {
                words.word(1).text(path).text(real_path).text(name)
            }
            Self::Slot { staging, slot, path, disposable } => {
                let words = words.word(2).text(path).text(slot);
                words.word(staging.map_or(0, |number| number + 1)).words(disposable)
            }
            Self::Exchange { path, real_path, slot, old, new } => {
                words.word(3).text(path).text(real_path).text(slot).word(*old).word(*new)
            }
            Self::Rename { path, real_path, inode } => {
                words.word(4).text(path).text(real_path).word(*inode)
            }
            Self::Mode { path, real_path, inode, perm } => {
                words.word(5).text(path).text(real_path).word(*inode).word((*perm).into())
            }
        }
    }

    fn read(it: &mut Reader) -> Option<Self> {
        let (tag, path, real_path) = (it.word(), it.text().into(), it.text().into());
        Some(match tag {
            1 => Self::Staging { path, real_path, name: it.text() },
            2 => {
                let (staging, disposable) = (it.word().checked_sub(1), [it.word(), it.word()]);
                Self::Slot { staging, slot: real_path, path, disposable }
            }
            3 => {
                Self::Exchange { path, real_path, slot: it.text(), old: it.word(), new: it.word() }
            }
            4 => Self::Rename { path, real_path, inode: it.word() },
            5 => Self::Mode { path, real_path, inode: it.word(), perm: it.word() as u32 },
            _ => return None,
        })
    }
}

pub struct Journal {
    pub dir: Arc<Handle>,
}

impl Journal {
    /// That of an apply which is under way, or did not finish.
    pub fn find(work: &Handle) -> Result<Option<Self>> {
        let dir = work.open_dir(OsStr::new(STATE_DIR)).and_then(|it| it.open_dir(OsStr::new(DIR)));
        Ok(dir.found()?.map(|dir| Self { dir: Arc::new(dir) }))
    }

    pub fn begin(state_dir: &Handle) -> Result<Self> {
        Ok(Self { dir: Arc::new(state_dir.ensure_dir(OsStr::new(DIR))?) })
    }

    fn append_to(&self, file: &str, entries: &[Entry]) -> Result<Handle> {
        let words = entries.iter().fold(Words::new(), |words, entry| entry.write(words));
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let file = self.dir.open_to_append(OsStr::new(file))?;
        file.write_all_at(&bytes, 0).map(|()| file)
    }

    fn read_from(&self, file: &str) -> Result<Vec<Entry>> {
        let file = self.dir.entry(OsStr::new(file)).open(Access::Read).found()?;
        let bytes = file.map(|file| file.read_all()).transpose()?.unwrap_or_default();
        let mut reader = bytes.as_chunks().0.iter().map(|it| u64::from_le_bytes(*it)).collect();
        Ok(std::iter::from_fn(|| Entry::read(&mut reader)).collect())
    }

    /// Returns the file, for the caller to make durable.
    pub fn append(&self, entries: &[Entry]) -> Result<Handle> {
        self.append_to(PENDING, entries)
    }

    pub fn is_pending(&self) -> Result<bool> {
        Ok(self.dir.entry(OsStr::new(PENDING)).stat().found()?.is_some())
    }

    /// Says that the upper needs no more mending.
    pub fn settle(&self) -> Result<()> {
        let [from, to] = [PENDING, SETTLED].map(OsStr::new);
        self.dir.rename(from, &self.dir, to, RenameFlags::empty()).found().map(drop)
    }

    /// Returns whether earlier ones are still noted.
    pub fn note_modes(&self, modes: &[Entry]) -> Result<bool> {
        let has_others = self.dir.entry(OsStr::new(MODES)).stat().found()?.is_some();
        self.append_to(MODES, modes).map(|_| has_others)
    }

    pub fn clear_modes(&self) -> Result<()> {
        self.dir.unlink(OsStr::new(MODES)).found().map(drop)
    }

    pub fn entries(&self) -> Result<Vec<Entry>> {
        Ok([self.read_from(PENDING)?, self.read_from(SETTLED)?, self.read_from(MODES)?].concat())
    }

    /// Also removes what the slots beside it hold.
    pub fn remove(&self, state_dir: &Handle) -> Result<()> {
        state_dir.remove_tree(OsStr::new(DIR))
    }
}
