//! How much an upper layer changes.

use std::fmt;
use std::io;
use std::path::Path;

use rustix::fs::FileType;

use crate::output::{count, size};
use crate::scratch::{Entry, Locked, walk};

#[derive(Default, PartialEq, Eq)]
pub struct Changes {
    files: u64,
    bytes: u64,
    /// Only those with nothing in them: the others are there for their entries' sake.
    directories: u64,
    deleted: u64,
}

impl Changes {
    pub fn of(upper: &Path) -> io::Result<Self> {
        let mut changes = Self::default();
        walk(upper, Locked::Leave, |entry| {
            changes.add(&entry);
            Ok(())
        })?;
        Ok(changes)
    }

    fn add(&mut self, entry: &Entry) {
        let name = entry.name.to_bytes();
        match entry.kind() {
            FileType::Directory => self.directories += u64::from(entry.children == 0),
            // This marks a directory that was replaced.
            _ if name == b".wh..wh..opq" => self.directories += 1,
            FileType::CharacterDevice if entry.stat.st_rdev == 0 => self.deleted += 1,
            FileType::RegularFile if name.starts_with(b".wh.") && entry.stat.st_size == 0 => {
                self.deleted += 1;
            }
            kind => {
                self.files += 1;
                self.bytes += if kind.is_file() { entry.stat.st_size.cast_unsigned() } else { 0 };
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for Changes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files = format!("{} ({})", count(self.files, "file", "files"), size(self.bytes));
        let directories = count(self.directories, "directory", "directories");
        let changed = match (self.files, self.directories) {
            (0, 0) => "nothing".to_owned(),
            (_, 0) => files,
            (0, _) => directories,
            _ => format!("{files} and {directories}"),
        };
        let deleted = count(self.deleted, "entry", "entries");
        match (self.files + self.directories, self.deleted) {
            (_, 0) => write!(out, "{changed} changed"),
            (0, _) => write!(out, "{deleted} deleted"),
            _ => write!(out, "{changed} changed, {deleted} deleted"),
        }
    }
}
