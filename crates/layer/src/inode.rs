//! What a kind of layer has to offer: its entries as they are stored, and their data.
//!
//! Whiteouts, markers and recorded owners mean the same in every kind, so [`Layer`](crate::Layer)
//! works those out on top of this. `directory.rs` has the kind that is a directory tree, and the
//! crate `archive` has the others.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;

use host::fs::{Access, Errno, Filesystem, Handle, Place, RawEntry, Result, Stat, StatVfs};

use crate::Data;

/// What sets a layer in an archive apart from a directory tree.
#[derive(Clone, Copy, Debug)]
pub struct ArchiveFacts {
    /// Stands for the archive's entries and their numbers. A copy of the archive has the same.
    pub id: u64,
    pub is_compressed: bool,
}

/// An open file or directory of a layer. A layer is known by the inode of its root.
///
/// `entry` is a name in this directory, or `None` for the inode itself. No call follows a symlink.
pub trait Inode: Data {
    fn stat_at(&self, entry: Option<&OsStr>) -> Result<Stat>;

    /// Like [`Self::stat_at`], but asks no server, since the entry may be our own mount.
    fn stat_cached_at(&self, entry: Option<&OsStr>) -> Result<Stat> {
        self.stat_at(entry)
    }

    /// `None` if there is no such xattr.
    fn xattr_at(&self, entry: Option<&OsStr>, name: &OsStr) -> Result<Option<Vec<u8>>>;

    fn xattr_names_at(&self, entry: Option<&OsStr>) -> Result<Vec<OsString>>;

    fn read_link_at(&self, entry: Option<&OsStr>) -> Result<OsString>;

    fn open_at(&self, entry: Option<&OsStr>, access: Access) -> Result<Arc<dyn Inode>>;

    /// ENOTDIR for any other type of entry.
    fn open_dir_at(&self, entry: &OsStr) -> Result<Arc<dyn Inode>>;

    /// All but `.` and `..`, in any order.
    fn entries(&self) -> Result<Vec<RawEntry>>;

    /// Where the inode is, for a message.
    fn describe(&self) -> PathBuf;

    fn filesystem(&self) -> Result<Filesystem> {
        Ok(Filesystem::Other)
    }

    /// The disk that the layer is on.
    fn statvfs(&self) -> Result<StatVfs> {
        self.whole_file().ok_or(Errno::OPNOTSUPP)?.statvfs()
    }

    fn archive(&self) -> Option<ArchiveFacts> {
        None
    }

    /// Whether this is a directory that only the paths of other entries name. It has the attributes
    /// that the layers below give it.
    fn is_implied(&self) -> bool {
        false
    }
}

impl dyn Inode + '_ {
    pub fn place(&self) -> LayerPlace<'_> {
        LayerPlace { inode: self, entry: None }
    }

    pub fn entry<'a>(&'a self, name: &'a OsStr) -> LayerPlace<'a> {
        LayerPlace { inode: self, entry: Some(name) }
    }
}

/// A [`Place`] in any kind of layer. It gives no descriptor away.
#[derive(Clone, Copy)]
pub struct LayerPlace<'a> {
    pub(crate) inode: &'a dyn Inode,
    pub(crate) entry: Option<&'a OsStr>,
}

impl<'a> LayerPlace<'a> {
    /// The attributes as they are stored. [`Layer::stat`](crate::Layer::stat) has what they mean.
    pub fn stat(self) -> Result<Stat> {
        self.inode.stat_at(self.entry)
    }

    pub fn describe(self) -> PathBuf {
        self.inode.describe().iter().chain(self.entry).collect()
    }

    /// `None` unless the layer is a directory tree.
    pub(crate) fn on_disk(self) -> Option<Place<'a>> {
        self.inode.whole_file().map(|handle| handle.at(self.entry))
    }
}

/// Either kind of place.
pub trait AsPlace: Copy {
    fn as_place(&self) -> LayerPlace<'_>;
}

impl AsPlace for LayerPlace<'_> {
    fn as_place(&self) -> LayerPlace<'_> {
        *self
    }
}

impl AsPlace for Place<'_> {
    fn as_place(&self) -> LayerPlace<'_> {
        let (handle, entry): (&Handle, _) = self.parts();
        LayerPlace { inode: handle, entry }
    }
}
