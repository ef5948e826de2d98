//! The changes as an OCI layer.

use std::collections::BTreeSet;
use std::collections::hash_map::{Entry, HashMap};
use std::ffi::{OsStr, OsString};
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::{Error, Result, bail, ensure};
use layer::Data;
use layer::format::names;
use tar::EntryType;

use super::attributes::{Attributes, attributes};
use super::changes::{Changed, changed_nodes};
use super::{Change, ChangeKind, Context, archive, names_in};
use crate::node::Node;
use crate::options::Options;
use crate::overlay::Overlay;
use crate::sys::{self, FileType, Timespec, bytes_in};
use crate::tree::Tree;

const BUFFER: usize = 256 << 10;
/// A file with more is written as a sparse one. The OCI format advises against those, with reason.
const MOST_HOLE_BYTES: u64 = 256 << 20;

struct Exporter<'a> {
    tree: &'a Tree,
    out: BufWriter<&'a mut dyn Write>,
    latest_mtime: Option<i64>,
    /// The name under which each file with hard links was written in full.
    first_names: HashMap<u64, OsString>,
    buffer: Vec<u8>,
}

fn cannot_write(error: io::Error) -> Error {
    Error::io("cannot write the layer", error)
}

/// `None` unless the file has large holes. Blocks that are reserved and unwritten are none.
fn sparse_map(file: &dyn Data, size: u64) -> sys::Result<Option<Vec<Range<u64>>>> {
    let is_hollow = |filled: u64| size.saturating_sub(filled) > MOST_HOLE_BYTES;
    if !is_hollow(0) || !is_hollow(file.stat()?.allocated()) {
        return Ok(None);
    }
    let data = Some(file.data_ranges(size)?).filter(|data| is_hollow(bytes_in(data)));
    Ok(data.map(|data| archive::fit_to_sparse_map(data, size)))
}

fn member_name(path: &Path) -> OsString {
    path.strip_prefix("/").unwrap_or(path).into()
}

fn entry_type(kind: FileType) -> Option<EntryType> {
    Some(match kind {
        FileType::RegularFile => EntryType::Regular,
        FileType::Directory => EntryType::Directory,
        FileType::Symlink => EntryType::Symlink,
        FileType::Fifo => EntryType::Fifo,
        FileType::CharacterDevice => EntryType::Char,
        FileType::BlockDevice => EntryType::Block,
        FileType::Socket | FileType::Unknown => return None,
    })
}

impl<'a> Exporter<'a> {
    fn new(tree: &'a Tree, out: &'a mut dyn Write, latest_mtime: Option<i64>) -> Self {
        let out = BufWriter::with_capacity(BUFFER, out);
        Self { tree, out, latest_mtime, first_names: HashMap::new(), buffer: vec![0; BUFFER] }
    }

    fn whiteout(&mut self, path: &Path) -> Result<()> {
        let mut name = OsString::from(".wh.");
        name.push(path.file_name().unwrap_or_default());
        let empty = Attributes {
            kind: FileType::RegularFile,
            perm: 0o600,
            uid: 0,
            gid: 0,
            rdev: 0,
            size: 0,
            mtime: Timespec::default(),
            target: OsString::new(),
            xattrs: Default::default(),
        };
        let name = member_name(&path.with_file_name(name));
        archive::write_header(&mut self.out, name.as_bytes(), EntryType::Regular, &empty)
            .map_err(cannot_write)
    }

    fn entry(&mut self, path: &Path, node: &Arc<Node>) -> Result<()> {
        let tree = self.tree;
        // The output may be slow, or lie in this very mount, so it is written outside the lock.
        let read = || {
            let _entered = tree.enter();
            let attributes = tree.with_place(node, |layer, at| attributes(tree, layer, at))?;
            let data = (attributes.size > 0).then(|| tree.data(node)).transpose()?;
            Ok((tree.getattr(node)?, attributes, data))
        };
        let (stat, mut attributes, mut data) = read().doing("read", path)?;
        self.adapt(&mut attributes, path)?;
        let (mut name, mut kind) = (member_name(path), entry_type(node.kind));
        if node.is_dir() {
            name.push("/");
        } else if stat.nlink > 1 {
            match self.first_names.entry(stat.ino) {
                Entry::Vacant(first) => drop(first.insert(name.clone())),
                Entry::Occupied(first) => {
                    (attributes.target, attributes.size) = (first.get().clone(), 0);
                    (kind, data) = (Some(EntryType::Link), None);
                }
            }
        }
        let (kind, size) = (kind.unwrap_or(EntryType::Regular), attributes.size);
        let sparse = data.as_ref().map(|data| sparse_map(&**data, size)).transpose();
        let sparse = sparse.doing("read", path)?.flatten();
        if sparse.is_some() {
            log::warn!(
                "{path:?} is stored without its holes; podman imports such a layer, and cannot save it again"
            );
        }
        match &sparse {
            Some(data) => {
                archive::write_sparse_header(&mut self.out, name.as_bytes(), &attributes, data)
            }
            None => archive::write_header(&mut self.out, name.as_bytes(), kind, &attributes),
        }
        .map_err(cannot_write)?;
        let Some(data) = data else { return Ok(()) };
        let ranges = sparse.unwrap_or_else(|| Vec::from_iter(Some(0..size)));
        ranges.iter().try_for_each(|range| self.data(path, &*data, range.clone()))?;
        archive::pad(&mut self.out, bytes_in(&ranges)).map_err(cannot_write)
    }

    fn adapt(&self, attributes: &mut Attributes, path: &Path) -> Result<()> {
        if let Some(tv_sec) = self.latest_mtime.filter(|&last| attributes.mtime.tv_sec >= last) {
            attributes.mtime = Timespec { tv_sec, tv_nsec: 0 };
        }
        if attributes.xattrs.remove(OsStr::new(names::UNLISTED)).is_some() {
            log::warn!(
                "the xattrs of {path:?} are too many to list, so the layer has only its ACLs and capabilities"
            );
        }
        for (name, value) in std::mem::take(&mut attributes.xattrs) {
            ensure!(!name.as_bytes().contains(&b'='), InvalidInput,
                "tar cannot hold the xattr {name:?} of {path:?}"; "give it a name without =");
            // Escaped, so that no xattr set inside the mount becomes a marker once it is unpacked.
            let stored = names::stored_xattr(&name, None);
            attributes.xattrs.extend(stored.map(|stored| (stored.into_owned(), value)));
        }
        Ok(())
    }

    fn data(&mut self, path: &Path, file: &dyn Data, range: Range<u64>) -> Result<()> {
        for offset in range.clone().step_by(BUFFER) {
            let piece = &mut self.buffer[..(range.end - offset).min(BUFFER as u64) as usize];
            ensure!(file.read_at(piece, offset).doing("read", path)? >= piece.len(), InUse,
                "{path:?} shrank while it was being exported";
                "stop whatever writes to it, and export again");
            self.out.write_all(piece).map_err(cannot_write)?;
        }
        Ok(())
    }
}

/// By path, but with each directory's whiteouts before its other entries, as the OCI format advises.
fn order(changed: &Changed) -> impl Iterator<Item = (bool, &OsStr)> {
    let path = &changed.change.path;
    let is_entry = changed.node.as_ref().is_some_and(|node| entry_type(node.kind).is_some());
    let dirs = path.parent().into_iter().flatten().map(|name| (true, name));
    dirs.chain(path.file_name().map(|name| (is_entry, name)))
}

pub fn export(tree: &Tree, out: &mut dyn Write, latest_mtime: Option<i64>) -> Result<()> {
    let mut changes = changed_nodes(tree, None)?;
    changes.sort_unstable_by(|a, b| order(a).cmp(order(b)));
    let mut paths = changes.iter().map(|it| &it.change.path);
    if let Some(path) = paths.find(|it| it.file_name().is_some_and(names::looks_like_whiteout)) {
        bail!(InvalidInput, "a layer would take {path:?} for a whiteout";
            "leave names that start with .wh. out of the changes");
    }
    let mut exporter = Exporter::new(tree, out, latest_mtime);
    for Changed { change: Change { kind, path }, node, .. } in changes {
        match node {
            Some(node) if entry_type(node.kind).is_some() => exporter.entry(&path, &node)?,
            // Tar has no sockets, but what one replaced must go.
            _ if kind == ChangeKind::Added => {}
            _ => exporter.whiteout(&path)?,
        }
    }
    archive::finish(&mut exporter.out).map_err(cannot_write)
}

/// Writes all that the lower layers of `options` show as one OCI layer, like [`Mount::export`](crate::Mount::export).
pub fn export_lowers(
    options: &Options,
    mut out: impl Write,
    latest_mtime: Option<i64>,
) -> Result<()> {
    let mut options = options.clone();
    (options.upper, options.work, options.read_only, options.index) = (None, None, true, false);
    let overlay = Overlay::open(&options, None)?;
    let tree = &overlay.tree;
    let mut exporter = Exporter::new(tree, &mut out, latest_mtime);
    let entries_of = |path: PathBuf, dir: Arc<Node>| {
        let listing = tree.listing(&dir).doing("list", &path)?;
        Result::<_>::Ok((path, dir, BTreeSet::from_iter(names_in(&listing)).into_iter()))
    };
    let mut open = vec![entries_of("/".into(), tree.root.clone())?];
    while let Some((dir_path, dir, names)) = open.last_mut() {
        let Some(name) = names.next() else {
            open.pop();
            continue;
        };
        let path = dir_path.join(&name);
        let node = tree.child(dir, &name).doing("read", &path)?;
        let Some(node) = node.filter(|node| entry_type(node.kind).is_some()) else { continue };
        exporter.entry(&path, &node)?;
        if node.is_dir() {
            open.push(entries_of(path, node)?);
        }
    }
    archive::finish(&mut exporter.out).map_err(cannot_write)
}
