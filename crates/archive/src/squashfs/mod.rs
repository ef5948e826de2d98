//! squashfs 4. Every table is read where it is needed, so opening costs the same at any size.

mod data;
mod directory;
mod inode;
mod tables;
mod xattrs;

use std::ops::Range;

use host::fs::RawEntry;

use self::inode::{Body, Inode};
use self::tables::Tables;
use crate::cursor::Cursor;
use crate::fault::Result;
use crate::format::{Format, Visit};
use crate::volume::Volume;

pub struct Squashfs(Tables);

impl Squashfs {
    pub fn open(volume: Volume) -> host::Result<Self> {
        Tables::open(volume).map(Self)
    }

    pub fn id(&self) -> Result<u64> {
        self.0.id()
    }
}

impl Format for Squashfs {
    type Body = Body;

    fn volume(&self) -> &Volume {
        &self.0.volume
    }

    fn root(&self) -> Result<Inode> {
        inode::read(&self.0, self.0.root)
    }

    fn find(&self, dir: &Inode, name: &[u8]) -> Result<Option<Inode>> {
        directory::find(&self.0, dir, name)
    }

    fn list(&self, dir: &Inode) -> Result<Vec<RawEntry>> {
        directory::list(&self.0, dir)
    }

    fn target(&self, symlink: &Inode) -> Result<Vec<u8>> {
        Cursor::new(&self.0, symlink.body.rest)?.bytes(symlink.attributes.size as usize)
    }

    fn xattr_names(&self, entry: &Inode) -> Result<Vec<Vec<u8>>> {
        xattrs::names(&self.0, entry.body.xattrs)
    }

    fn xattr(&self, entry: &Inode, name: &[u8]) -> Result<Option<Vec<u8>>> {
        xattrs::value(&self.0, entry.body.xattrs, name)
    }

    fn map(&self, file: &Inode, range: Range<u64>, visit: Visit) -> Result<()> {
        data::map(&self.0, file, range, visit)
    }
}
