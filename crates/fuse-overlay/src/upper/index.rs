//! `index=on`: the one upper file that all names of a lower hard link share.

use std::ffi::OsStr;

use layer::{Layer, format};

use crate::sys::{Handle, Name, RawEntry, Result, Stat};

pub struct Index {
    pub dir: Handle,
}

impl Index {
    pub const DIR: &str = "index";

    pub fn entry_name(origin: &[u8]) -> Name {
        format::index::entry_name(origin).into()
    }

    /// Leaves out what is no entry, since a workdir may have been named by mistake.
    pub fn entries(&self, upper: &Layer) -> Result<Vec<RawEntry>> {
        let mut entries = upper.list(&self.dir)?.entries;
        entries.retain(|entry| format::index::is_entry_name(&entry.name));
        Ok(entries)
    }

    pub fn find(&self, upper: &Layer, name: &OsStr) -> Result<Option<Stat>> {
        if name.len() > crate::sys::NAME_MAX || name.is_empty() {
            return Ok(None);
        }
        Ok(match upper.probe(&self.dir, name, false)? {
            layer::Probe::Found(stat) if !stat.is_dir() => Some(stat),
            _ => None,
        })
    }
}
