//! fuser sends one number as both the node id and the inode number, which may have to differ.

use std::time::Duration;

use fuser::{FileAttr, INodeNo};

use crate::fuse::convert::{attr, bare_attr};
use crate::sys::{FileType, Stat};

/// The attributes for an entry that the kernel is to call `id`, and their timeout. Where `id` is
/// not the inode number they expire at once, and GETATTR tells the true one.
pub fn entry_attr(id: INodeNo, stat: &Stat, timeout: Duration) -> (FileAttr, Duration) {
    (FileAttr { ino: id, ..attr(stat) }, if id.0 == stat.ino { timeout } else { Duration::ZERO })
}

/// For a listing, where `d_ino` must be the inode number. An impossible size makes the kernel list
/// the entry, cache nothing, and send a FORGET for that number.
pub fn uncached_attr(number: u64, kind: FileType) -> FileAttr {
    FileAttr { size: u64::MAX, ..bare_attr(number, kind) }
}
