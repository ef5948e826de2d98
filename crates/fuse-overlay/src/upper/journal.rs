//! What an `apply` is about to do, written down in the workdir for whoever comes after a kill.
//!
//! The next writable overlay mends the upper, and the next `apply` tidies the lower.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::STATE_DIR;
use crate::sys::{Access, Errno, Handle, RenameFlags, Result, ResultExt};

const DIR: &str = "apply";
const PENDING: &str = "journal";
/// The journal's name once the upper needs no more mending.
const SETTLED: &str = "journal.settled";
const MODES: &str = "modes";

/// Paths have a leading slash. A `real_path` is where an entry lies before directories are renamed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Entry {
    /// The staging directory in this directory of the topmost lower has `name` for this apply.
    Staging {
        #[serde(with = "any_path")]
        path: PathBuf,
        #[serde(with = "any_path")]
        real_path: PathBuf,
        name: OsString,
    },
    /// `slot` may come to hold what the lower had at `path`. It lies in the staging directory of
    /// that number, or else beside the journal. What has another fingerprint than one of the
    /// `disposable` ones is somebody's work.
    Slot {
        staging: Option<u64>,
        #[serde(with = "any_path")]
        slot: PathBuf,
        #[serde(with = "any_path")]
        path: PathBuf,
        disposable: [u64; 2],
    },
    /// The upper's file, whose inode key is `new`, changes places with the lower's, whose
    /// fingerprint is `old`. That one then goes on to `slot`.
    Exchange {
        #[serde(with = "any_path")]
        path: PathBuf,
        #[serde(with = "any_path")]
        real_path: PathBuf,
        slot: OsString,
        old: u64,
        new: u64,
    },
    /// The lower directory with this inode key is renamed, and the upper's redirect then removed.
    Rename {
        #[serde(with = "any_path")]
        path: PathBuf,
        #[serde(with = "any_path")]
        real_path: PathBuf,
        inode: u64,
    },
    /// A directory at one of these paths has all of its owner's permissions for a while.
    Mode {
        #[serde(with = "any_path")]
        path: PathBuf,
        #[serde(with = "any_path")]
        real_path: PathBuf,
        inode: u64,
        perm: u32,
    },
}

/// By itself, serde refuses a path that is not UTF-8.
mod any_path {
    use super::*;

    pub fn serialize<S: Serializer>(path: &Path, to: S) -> std::result::Result<S::Ok, S::Error> {
        path.as_os_str().serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> std::result::Result<PathBuf, D::Error> {
        OsString::deserialize(from).map(Into::into)
    }
}

pub struct Journal {
    pub dir: Arc<Handle>,
}

impl Journal {
    /// The journal of an apply which is under way, or did not finish.
    pub fn find(work: &Handle) -> Result<Option<Self>> {
        let dir = work.open_dir(OsStr::new(STATE_DIR)).and_then(|it| it.open_dir(OsStr::new(DIR)));
        Ok(dir.found()?.map(|dir| Self { dir: Arc::new(dir) }))
    }

    pub fn begin(state_dir: &Handle) -> Result<Self> {
        Ok(Self { dir: Arc::new(state_dir.ensure_dir(OsStr::new(DIR))?) })
    }

    fn append_to(&self, file: &str, entries: &[Entry]) -> Result<Handle> {
        // As `Some`, each starts with a byte that is not 0, so zeros from a power cut end the list.
        let encode = |bytes, entry| postcard::to_extend(&Some(entry), bytes);
        let bytes = entries.iter().try_fold(Vec::new(), encode).map_err(|_| Errno::INVAL)?;
        let file = self.dir.open_to_append(OsStr::new(file))?;
        file.write_all_at(&bytes, 0).map(|()| file)
    }

    fn read_from(&self, file: &str) -> Result<Vec<Entry>> {
        let file = self.dir.entry(OsStr::new(file)).open(Access::Read).found()?;
        let bytes = file.map(|file| file.read_all()).transpose()?.unwrap_or_default();
        let (mut entries, mut rest) = (Vec::new(), &bytes[..]);
        while let Ok((Some(entry), after)) = postcard::take_from_bytes(rest) {
            entries.push(entry);
            rest = after;
        }
        Ok(entries)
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
