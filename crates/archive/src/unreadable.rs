//! Stands for an archive that a restart can no longer read. The mount goes on, and each name in it gives EIO.

use std::ops::Range;

use host::fs::{FileType, RawEntry, Timespec};
use layer::format::names::OPAQUE_FILE;

use crate::fault::{Fault, Result};
use crate::format::{Attributes, Entry, Format, Visit};
use crate::volume::Volume;

pub struct Unreadable(pub Volume);

impl Format for Unreadable {
    type Body = ();

    fn volume(&self) -> &Volume {
        &self.0
    }

    fn root(&self) -> Result<Entry<()>> {
        let attributes = Attributes {
            ino: 2,
            kind: FileType::Directory,
            perm: 0o555,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            size: 0,
            filled: 0,
            mtime: Timespec::default(),
            is_implied: false,
        };
        Ok(Entry { attributes, body: () })
    }

    /// Opening a layer asks for the marker. No other name gets past this layer, so it hides nothing.
    fn find(&self, _: &Entry<()>, name: &[u8]) -> Result<Option<Entry<()>>> {
        if name == OPAQUE_FILE.as_bytes() { Ok(None) } else { Err(Fault::Changed) }
    }

    fn list(&self, _: &Entry<()>) -> Result<Vec<RawEntry>> {
        Err(Fault::Changed)
    }

    fn target(&self, _: &Entry<()>) -> Result<Vec<u8>> {
        Err(Fault::Changed)
    }

    fn xattr_names(&self, _: &Entry<()>) -> Result<Vec<Vec<u8>>> {
        Ok(Vec::new())
    }

    fn xattr(&self, _: &Entry<()>, _: &[u8]) -> Result<Option<Vec<u8>>> {
        Ok(None)
    }

    fn map(&self, _: &Entry<()>, _: Range<u64>, _: Visit) -> Result<()> {
        Err(Fault::Changed)
    }
}
