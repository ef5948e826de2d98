//! Both sides of each changed file, for a program that shows how they differ.

use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use host::{Error, Result};
use layer::Inode;

use super::attributes::{Attributes, attributes, same_data};
use super::changes::Changed;
use super::selection::{Choices, Take};
use super::{Context, is_of_one_entry, pass_over};
use crate::lower::LowerEntry;
use crate::node::Node;
use crate::sys::{self, Errno, FileType, ResultExt};
use crate::tree::Tree;

/// A regular file or a symlink, as it is in the lower layers or in the merged tree.
pub struct FileVersion {
    /// As `st_mode`, with the type.
    pub mode: u32,
    /// Of its data, or of a symlink's target.
    pub size: u64,
    content: Content,
    /// Why a read has failed.
    failure: OnceLock<Errno>,
}

enum Content {
    File(Arc<dyn Inode>),
    Bytes(Vec<u8>),
}

impl FileVersion {
    fn new(
        found: Attributes,
        open: impl FnOnce() -> sys::Result<Arc<dyn Inode>>,
    ) -> sys::Result<Option<Self>> {
        let mode = found.kind.as_raw_mode() | found.perm;
        let (size, content) = match found.kind {
            FileType::RegularFile if found.size > 0 => (found.size, Content::File(open()?)),
            FileType::RegularFile | FileType::Symlink => {
                (found.target.len() as u64, Content::Bytes(found.target.into_vec()))
            }
            _ => return Ok(None),
        };
        Ok(Some(Self { mode, size, content, failure: OnceLock::new() }))
    }

    pub(super) fn of_node(tree: &Tree, node: &Arc<Node>) -> sys::Result<Option<Self>> {
        let found = tree.with_place(node, |layer, place| attributes(tree, layer, place))?;
        Self::new(found, || tree.data(node))
    }

    pub(super) fn of_lower(tree: &Tree, entry: &LowerEntry) -> sys::Result<Option<Self>> {
        let Some(file) = entry.lower.file() else { return Ok(None) };
        let found = file.with_place(|layer, place| attributes(tree, layer, place))?;
        Self::new(found, || file.open_data())
    }

    fn noting<T>(&self, outcome: sys::Result<T>) -> sys::Result<T> {
        outcome.inspect_err(|&errno| _ = self.failure.get_or_init(|| errno))
    }

    /// How many of its bytes lie in holes.
    pub fn hole_bytes(&self) -> io::Result<u64> {
        match &self.content {
            Content::File(file) => Ok(self.size - self.noting(file.data_bytes(self.size))?),
            Content::Bytes(_) => Ok(0),
        }
    }

    /// Whether both have the same bytes. It reads no hole that they share.
    pub fn has_data_of(&self, other: &Self) -> io::Result<bool> {
        match (&self.content, &other.content) {
            _ if self.size != other.size => Ok(false),
            (Content::File(ours), Content::File(theirs)) => {
                Ok(self.noting(same_data(&**ours, &**theirs))?)
            }
            (Content::Bytes(ours), Content::Bytes(theirs)) => Ok(ours == theirs),
            (Content::File(_), Content::Bytes(_)) => other.has_data_of(self),
            (Content::Bytes(ours), Content::File(_)) => {
                let mut theirs = vec![0; ours.len()];
                other.read_exact_at(&mut theirs, 0).map(|()| *ours == theirs)
            }
        }
    }

    /// Fills `buffer`. It fails past the end, which may have moved on a live mount.
    pub fn read_exact_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        host::cancel::check()?;
        let length = match &self.content {
            Content::File(file) => self.noting(file.read_at(buffer, offset))?,
            Content::Bytes(bytes) => {
                io::Read::read(&mut bytes.get(offset as usize..).unwrap_or_default(), buffer)?
            }
        };
        match length == buffer.len() {
            true => Ok(()),
            false => Err(io::Error::other("it shrank while it was being read")),
        }
    }
}

/// Is given a path, what the lower layers have there, and what the merged tree has.
pub type Visitor<'a> =
    &'a mut dyn FnMut(&Path, Option<&FileVersion>, Option<&FileVersion>) -> io::Result<()>;

pub(super) fn compare(tree: &Tree, choices: &Choices, visit: Visitor) -> Result<()> {
    let mut taken: Vec<_> = choices.taken().collect();
    taken.sort_unstable_by_key(|choice| choice.changed.change.path.as_os_str());
    for choice in taken {
        let Changed { change, node, before, .. } = &choice.changed;
        // The visitor may be slow, or write to this very mount, so it runs outside the lock.
        let read = || {
            let _entered = tree.enter();
            let old = before.as_ref().map(|entry| FileVersion::of_lower(tree, entry));
            let new = node.as_ref().filter(|node| !node.is_dir() && choice.take == Take::Whole);
            let new = new.map(|node| FileVersion::of_node(tree, node));
            Ok((old.transpose()?.flatten(), new.transpose()?.flatten()))
        };
        let (old, new) = match read() {
            Err(errno) if is_of_one_entry(errno) => {
                pass_over(errno, &change.path);
                continue;
            }
            read => read.found().doing("read", &change.path)?.unwrap_or_default(),
        };
        if (old.is_some() || new.is_some())
            && let Err(error) = visit(&change.path, old.as_ref(), new.as_ref())
        {
            match old.iter().chain(&new).find_map(|it| it.failure.get()) {
                Some(&errno) if is_of_one_entry(errno) && error.raw_os_error().is_some() => {
                    pass_over(errno, &change.path)
                }
                _ => return Err(Error::io(format!("cannot compare {:?}", change.path), error)),
            }
        }
    }
    Ok(())
}
