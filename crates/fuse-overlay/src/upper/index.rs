//! `index=on`: the one upper file that all names of a lower hard link share.

use std::ffi::OsStr;

use layer::{Layer, format};

use crate::sys::{Errno, Handle, Name, RawEntry, Result, ResultExt, Stat};

pub struct Index {
    pub dir: Handle,
}

impl Index {
    pub const DIR: &str = "index";

    /// What identifies the lower file `file`, whose inode number in the overlay is `number`.
    pub fn origin(layer: &Layer, file: &Handle, number: u64) -> Result<Vec<u8>> {
        /// No filesystem uses this type of handle.
        const NUMBER: u8 = 0xff;
        // Falling back after a passing error would give the file a second entry.
        let never = [
            Errno::OPNOTSUPP,
            Errno::NOSYS,
            Errno::NOTTY,
            Errno::PERM,
            Errno::ACCESS,
            Errno::INVAL,
            Errno::BADF,
            Errno::OVERFLOW,
        ];
        let exported =
            file.export_handle().unless(&never)?.filter(|(_, handle)| handle.len() <= 100);
        Ok(match (exported, layer.root.filesystem_uuid().unless(&never)?) {
            (Some((kind, handle)), Some(uuid)) => format::index::origin(kind as u8, uuid, &handle),
            _ => format::index::origin(NUMBER, [0; 16], &number.to_le_bytes()),
        })
    }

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
