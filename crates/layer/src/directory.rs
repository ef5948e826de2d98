//! The kind of layer that is a directory tree. No other kind can be written to.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;

use host::fs::{Access, Filesystem, Handle, Place, RawEntry, Result, SeekFrom, Stat};

use crate::{Data, Inode, Layer};

/// A layer with the descriptor of its root: the upper, or the lower that `apply` writes to.
pub struct DirLayer {
    pub layer: Arc<Layer>,
    pub root: Arc<Handle>,
}

impl std::ops::Deref for DirLayer {
    type Target = Layer;

    fn deref(&self) -> &Layer {
        &self.layer
    }
}

impl DirLayer {
    pub fn open(&self, place: Place<'_>, access: Access) -> Result<Handle> {
        self.with_access(&[place], || place.open(access))
    }

    /// Where our own mount has the name, this opens the directory that the mount covers.
    pub fn open_dir(&self, dir: &Handle, name: &OsStr) -> Result<Arc<Handle>> {
        self.with_access(&[dir.entry(name)], || {
            let covered = self.reading.exclusions.covered_at(dir, name)?;
            covered.map_or_else(|| dir.open_dir(name).map(Arc::new), Ok)
        })
    }
}

impl Data for Handle {
    fn stat(&self) -> Result<Stat> {
        self.stat()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.read_at(buffer, offset)
    }

    fn seek(&self, whence: SeekFrom) -> Result<u64> {
        self.seek(whence)
    }

    fn whole_file(&self) -> Option<&Handle> {
        Some(self)
    }
}

impl Inode for Handle {
    fn stat_at(&self, entry: Option<&OsStr>) -> Result<Stat> {
        self.at(entry).stat()
    }

    fn stat_cached_at(&self, entry: Option<&OsStr>) -> Result<Stat> {
        self.at(entry).stat_cached()
    }

    fn xattr_at(&self, entry: Option<&OsStr>, name: &OsStr) -> Result<Option<Vec<u8>>> {
        self.at(entry).xattr(name)
    }

    fn xattr_names_at(&self, entry: Option<&OsStr>) -> Result<Vec<OsString>> {
        self.at(entry).xattr_names()
    }

    fn read_link_at(&self, entry: Option<&OsStr>) -> Result<OsString> {
        self.at(entry).read_link()
    }

    fn open_at(&self, entry: Option<&OsStr>, access: Access) -> Result<Arc<dyn Inode>> {
        Ok(Arc::new(self.at(entry).open(access)?))
    }

    fn open_dir_at(&self, entry: &OsStr) -> Result<Arc<dyn Inode>> {
        Ok(Arc::new(self.open_dir(entry)?))
    }

    fn entries(&self) -> Result<Vec<RawEntry>> {
        self.entries()
    }

    fn describe(&self) -> PathBuf {
        self.place().describe()
    }

    fn filesystem(&self) -> Result<Filesystem> {
        self.filesystem()
    }
}
