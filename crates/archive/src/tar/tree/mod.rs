//! What extracting a tar would leave, worked out in memory. No name in it ever reaches the kernel.

mod borrow;
mod nodes;
mod write;

use std::collections::HashMap;
use std::io::Read;

use host::fs::{FileType, NAME_MAX};
use host::{Context, Result, bail, ensure};
use layer::format::acl;
use layer::format::names::{ACCESS_ACL, CAPABILITY, DEFAULT_ACL, OPAQUE_FILE};

use self::nodes::{Content, Id, Missing, Node, Nodes, ROOT, split};
use super::dialect::Dialect;
use super::header::Type;
use super::index::{Extent, Status};
use super::reader::{Entry, Reader, at_entry, malformed};
use super::text_acl::Accounts;
use crate::limits;

const WHITEOUT: &[u8] = b".wh.";
/// A run of zeros becomes a hole in pieces of this size.
const HOLE: usize = 128 << 10;

/// What becomes of a file's long runs of zeros.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Zeros {
    /// No data is read.
    Stay,
    /// Holes, which is what they were before a builder packed them.
    BecomeHoles,
}

pub struct Tree {
    nodes: Nodes,
    dialect: Dialect,
    /// The files that hard links name and this archive lacks, by their paths.
    borrowed: HashMap<Vec<u8>, Id>,
    accounts: Accounts,
}

impl Tree {
    /// Reads all of the input.
    pub fn read(archive: &mut Reader<impl Read>, dialect: Dialect, zeros: Zeros) -> Result<Self> {
        // An image's root does not take after the layers below, which are often packed from a private one.
        let nodes = Nodes::new(dialect == Dialect::Plain);
        if dialect == Dialect::Plain {
            archive.heed_global_headers();
        }
        let (mut tree, mut buffer) = (
            Self { nodes, dialect, borrowed: HashMap::new(), accounts: Accounts::default() },
            Vec::new(),
        );
        while let Some(entry) = archive.next_entry()? {
            let mut add = || tree.add(&entry, extents(&entry, archive, zeros, &mut buffer)?);
            add().with_context(|| at_entry(&entry.path))?;
        }
        archive.finish().map(|()| tree)
    }

    fn add(&mut self, entry: &Entry, extents: Vec<Extent>) -> Result<()> {
        self.nodes.count_entry()?;
        let path = split(&entry.path)?;
        let Some((&name, parent)) = path.split_last() else {
            ensure!(entry.kind == Type::New(FileType::Directory), InvalidInput,
                "the root must be a directory"; "build the archive again");
            return self.describe(ROOT, entry);
        };
        let hidden = name.strip_prefix(WHITEOUT);
        ensure!(!matches!(hidden, Some(b"" | b"." | b"..")), InvalidInput,
            "it is a whiteout for no name"; "build the archive again");
        // Some builders delete a directory, and then each of its entries.
        if hidden.is_some() && self.nodes.has_deleted(parent) {
            return Ok(());
        }
        let dir = self.nodes.directory(parent, Missing::Imply)?;
        let dir = dir.context("a name on its path is not a directory; build the archive again")?;
        if let Some(hidden) = hidden.filter(|_| name.len() > NAME_MAX) {
            return self.hide_long_name(dir, hidden);
        }
        let old = self.nodes.child(dir, name);
        let kind = match entry.kind {
            // Builders link whiteouts to each other, and only the name counts.
            Type::HardLink if hidden.is_some() && self.dialect == Dialect::Image => {
                FileType::RegularFile
            }
            Type::HardLink => {
                let file = self.link_target(&entry.link)?;
                self.nodes.put(dir, name, file)?;
                return self.describe(file, entry);
            }
            Type::New(kind) => kind,
        };
        let content = match kind {
            FileType::Directory => match old.filter(|&old| self.nodes[old].is_dir()) {
                Some(old) => return self.describe(old, entry),
                None => Content::Directory(Default::default()),
            },
            FileType::RegularFile => Content::File { size: entry.size, extents: extents.into() },
            FileType::Symlink if entry.link.is_empty() || entry.link.contains(&0) => {
                bail!(InvalidInput, "it is a symlink without a valid target"; "build the archive again")
            }
            FileType::Symlink => Content::Symlink(entry.link.as_slice().into()),
            kind => Content::Special(kind, entry.rdev),
        };
        let new = self.nodes.add(Node::new(content))?;
        self.nodes.put(dir, name, new)?;
        self.describe(new, entry)
    }

    /// `.wh.` before it would be too long for a name, so the other markers have to do.
    fn hide_long_name(&mut self, dir: Id, name: &[u8]) -> Result<()> {
        let (dir, name, content) = match self.nodes.child(dir, name) {
            None => (dir, name, Content::Special(FileType::CharacterDevice, 0)),
            Some(own) if self.nodes[own].is_dir() => {
                (own, OPAQUE_FILE.as_bytes(), Content::empty_file())
            }
            Some(_) => return Ok(()),
        };
        let marker = self.nodes.add(Node::new(content))?;
        self.nodes.put(dir, name, marker)
    }

    fn link_target(&mut self, target: &[u8]) -> Result<Id> {
        let path = split(target)?;
        let (&name, parent) = path.split_last().unwrap_or((&&b""[..], &[]));
        let dir = self.nodes.directory(parent, Missing::Stop)?;
        let found = dir
            .and_then(|dir| if path.is_empty() { Some(ROOT) } else { self.nodes.child(dir, name) });
        if let Some(file) = found {
            ensure!(!self.nodes[file].is_dir(), InvalidInput, "it is a hard link to a directory";
                "build the archive again");
            return Ok(file);
        }
        let path = path.join(&b'/');
        if let Some(&file) = self.borrowed.get(&path) {
            return Ok(file);
        }
        self.nodes.spend(path.len())?;
        let file = self.nodes.add(Node::new(Content::empty_file()))?;
        self.borrowed.insert(path, file);
        Ok(file)
    }

    /// A later header for one file counts too, as it does when an engine extracts it.
    fn describe(&mut self, id: Id, entry: &Entry) -> Result<()> {
        let Entry { perm, uid, gid, mtime, .. } = *entry;
        let node = &mut self.nodes[id];
        if (node.status.uid, node.status.gid) != (uid, gid) && !node.is_dir() {
            node.xattrs.remove(CAPABILITY.as_bytes());
        }
        (node.status, node.is_implied) = (Status { perm, uid, gid, mtime }, false);
        let kind = node.kind();
        // Engines take only the xattrs, which have the same ACLs by number if they have them.
        let texts = [ACCESS_ACL, DEFAULT_ACL].into_iter().zip(&entry.text_acls);
        let mut acls = Vec::new();
        for (name, text) in texts.filter(|it| self.dialect == Dialect::Plain && !it.1.is_empty()) {
            let value = self.accounts.acl(text).ok_or_else(|| malformed("ACL"))?;
            if name == ACCESS_ACL {
                node.status.perm = perm & !0o777 | acl::mode_bits(&value);
            }
            acls.extend(
                (name == DEFAULT_ACL || acl::is_extended(&value)).then(|| (name.into(), value)),
            );
        }
        for (name, value) in acls.iter().chain(&entry.xattrs) {
            let Some(name) = self.dialect.stored_xattr(&self.dialect.unquoted(name), kind) else {
                continue;
            };
            ensure!(value.len() <= limits::XATTR_BYTES, InvalidInput,
                "an xattr passes the limit of 64 KiB"; "shorten it in the archive");
            self.nodes.set_xattr(id, &name, value)?;
        }
        Ok(())
    }
}

/// Where the archive has the data of the entry that it has just given.
fn extents(
    entry: &Entry,
    archive: &mut Reader<impl Read>,
    zeros: Zeros,
    buffer: &mut Vec<u8>,
) -> Result<Vec<Extent>> {
    let (mut position, mut extents) = (archive.position(), Vec::<Extent>::new());
    let is_scanned = zeros == Zeros::BecomeHoles && entry.size >= HOLE as u64;
    let step = if is_scanned { HOLE as u64 } else { u64::MAX };
    for &(mut offset, mut left) in &entry.extents {
        while left > 0 {
            let length = left.min(step);
            if is_scanned {
                buffer.resize(length as usize, 0);
                archive.read_data(buffer)?;
            }
            match extents.last_mut() {
                _ if is_scanned && *buffer == [0; HOLE] => {}
                Some(last)
                    if (last.offset + last.length, last.position + last.length)
                        == (offset, position) =>
                {
                    last.length += length;
                }
                _ => extents.push(Extent { offset, length, position }),
            }
            (offset, position, left) = (offset + length, position + length, left - length);
        }
    }
    Ok(extents)
}
