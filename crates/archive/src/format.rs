//! What a format of archive has to tell: its entries, and where their data is.

use std::ops::{ControlFlow, Range};

use host::fs::{FileType, NAME_MAX, RawEntry, Timespec};

use crate::fault::{Result, check};
use crate::volume::{CodedBlock, Volume};

#[derive(Clone, Copy, Debug)]
pub struct Attributes {
    /// The same for all names of one file, and above 1.
    pub ino: u64,
    pub kind: FileType,
    pub perm: u32,
    pub nlink: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u64,
    pub size: u64,
    /// The bytes that are not in holes.
    pub filled: u64,
    pub mtime: Timespec,
    pub is_implied: bool,
}

#[derive(Clone, Copy)]
pub struct Entry<B> {
    pub attributes: Attributes,
    /// How the format finds the rest.
    pub body: B,
}

/// Where some bytes of a file are.
#[derive(Clone, Copy)]
pub enum Source {
    Hole,
    /// From this position on.
    Stored(u64),
    /// From this offset of the block's content on.
    Coded(CodedBlock, usize),
}

/// Gets a range of a file, and where that is.
pub type Visit<'a> = &'a mut dyn FnMut(Range<u64>, Source) -> Result<ControlFlow<()>>;

/// Each call is for an entry of the type that it needs.
pub trait Format: Send + Sync + 'static {
    type Body: Copy + Send + Sync;

    /// Holds the files' data.
    fn volume(&self) -> &Volume;

    fn root(&self) -> Result<Entry<Self::Body>>;

    fn find(&self, dir: &Entry<Self::Body>, name: &[u8]) -> Result<Option<Entry<Self::Body>>>;

    fn list(&self, dir: &Entry<Self::Body>) -> Result<Vec<RawEntry>>;

    fn target(&self, symlink: &Entry<Self::Body>) -> Result<Vec<u8>>;

    fn xattr_names(&self, entry: &Entry<Self::Body>) -> Result<Vec<Vec<u8>>>;

    fn xattr(&self, entry: &Entry<Self::Body>, name: &[u8]) -> Result<Option<Vec<u8>>>;

    /// Visits all of `range` in order. The range is not empty, and lies within the file.
    fn map(&self, file: &Entry<Self::Body>, range: Range<u64>, visit: Visit) -> Result<()>;
}

pub fn check_name(name: &[u8]) -> Result<()> {
    let is_plain =
        !matches!(name, b"" | b"." | b"..") && !name.iter().any(|it| b"/\0".contains(it));
    check(is_plain && name.len() <= NAME_MAX, "a directory has a name that no file can have")
}
