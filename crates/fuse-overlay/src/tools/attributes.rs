//! What makes two entries the same.

use std::collections::BTreeMap;
use std::ffi::OsString;

use layer::{Data, Layer, LayerPlace};

use crate::sys::{FileType, Result, Timespec};
use crate::tree::Tree;

/// All that the mount shows of an entry but its data, its identity, its atime and its ctime.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Attributes {
    pub kind: FileType,
    pub perm: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u64,
    /// Zero unless it is a regular file.
    pub size: u64,
    pub mtime: Timespec,
    /// Empty unless it is a symlink.
    pub target: OsString,
    pub xattrs: BTreeMap<OsString, Vec<u8>>,
}

pub fn same_data(a: &dyn Data, b: &dyn Data) -> Result<bool> {
    let second = b.stat()?;
    Ok(a.stat()?.identity() == second.identity()
        || a.has_data_of(b)? && (second.size == b.data_bytes(second.size)? || b.has_data_of(a)?))
}

pub(super) fn attributes(tree: &Tree, layer: &Layer, place: LayerPlace<'_>) -> Result<Attributes> {
    let stat = layer.stat(place)?;
    let mut xattrs = layer.xattrs(place)?;
    for (name, value) in &mut xattrs {
        *value = tree.ids.shown_xattr(name, std::mem::take(value));
    }
    let is_symlink = stat.kind == FileType::Symlink;
    Ok(Attributes {
        kind: stat.kind,
        perm: if is_symlink { 0o777 } else { stat.perm },
        uid: tree.ids.users.shown(stat.uid),
        gid: tree.ids.groups.shown(stat.gid),
        rdev: stat.rdev,
        size: if stat.is_file() { stat.size } else { 0 },
        mtime: stat.mtime,
        target: if is_symlink { layer.read_link(place)? } else { OsString::new() },
        xattrs,
    })
}
