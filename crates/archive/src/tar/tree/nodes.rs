//! The files and directories of a tree, the paths that lead to them, and the limits on both.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use host::fs::{FileType, NAME_MAX, Timespec};
use host::{Result, ensure};

use crate::limits;
use crate::tar::index::{EXTENT, Extent, Status};

pub type Id = u32;
pub const ROOT: Id = 0;

/// What an xattr costs in memory besides its bytes.
const XATTR_OVERHEAD: usize = 64;

pub enum Content {
    Directory(BTreeMap<Box<[u8]>, Id>),
    File {
        size: u64,
        extents: Box<[Extent]>,
    },
    Symlink(Box<[u8]>),
    /// With a device's number.
    Special(FileType, u64),
}

impl Content {
    pub fn empty_file() -> Self {
        Self::File { size: 0, extents: Box::default() }
    }

    fn bytes(&self) -> usize {
        match self {
            Self::File { extents, .. } => extents.len().saturating_sub(1) * EXTENT,
            Self::Symlink(target) => target.len(),
            _ => 0,
        }
    }
}

pub struct Node {
    pub content: Content,
    pub status: Status,
    /// No header has described it.
    pub is_implied: bool,
    pub xattrs: BTreeMap<Box<[u8]>, Box<[u8]>>,
}

impl Node {
    pub fn new(content: Content) -> Self {
        let status = Status { perm: 0o755, uid: 0, gid: 0, mtime: Timespec::default() };
        let is_implied = matches!(content, Content::Directory(_));
        Self { content, status, is_implied, xattrs: BTreeMap::new() }
    }

    pub fn kind(&self) -> FileType {
        match self.content {
            Content::Directory(_) => FileType::Directory,
            Content::File { .. } => FileType::RegularFile,
            Content::Symlink(_) => FileType::Symlink,
            Content::Special(kind, _) => kind,
        }
    }

    pub fn is_dir(&self) -> bool {
        self.kind() == FileType::Directory
    }

    /// Such a device is a whiteout to every overlay.
    fn is_whiteout(&self) -> bool {
        matches!(self.content, Content::Special(FileType::CharacterDevice, 0))
    }

    pub fn children(&self) -> impl Iterator<Item = (&[u8], Id)> {
        let listing = if let Content::Directory(it) = &self.content { Some(it) } else { None };
        listing.into_iter().flatten().map(|(name, &id)| (&**name, id))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Missing {
    Imply,
    Stop,
}

/// The names in an entry's path.
pub fn split(path: &[u8]) -> Result<Vec<&[u8]>> {
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => ensure!(names.pop().is_some() || path.starts_with(b"/"), InvalidInput,
                "{:?} leads out of the layer", String::from_utf8_lossy(path);
                "build the archive again"),
            name => names.push(name),
        }
    }
    check_depth(names.len()).map(|()| names)
}

fn check_depth(depth: usize) -> Result<()> {
    ensure!(depth <= limits::PATH_DEPTH, InvalidInput, "it is nested past the limit of {}",
        limits::PATH_DEPTH; "shorten the path in the archive");
    Ok(())
}

/// A node that has lost its names stays, and counts towards the limits.
pub struct Nodes {
    all: Vec<Node>,
    entries: usize,
    bytes: usize,
}

impl Index<Id> for Nodes {
    type Output = Node;

    fn index(&self, id: Id) -> &Node {
        &self.all[id as usize]
    }
}

impl IndexMut<Id> for Nodes {
    fn index_mut(&mut self, id: Id) -> &mut Node {
        &mut self.all[id as usize]
    }
}

impl Nodes {
    pub fn new(is_root_implied: bool) -> Self {
        let root = Node::new(Content::Directory(BTreeMap::new()));
        Self { all: vec![Node { is_implied: is_root_implied, ..root }], entries: 0, bytes: 0 }
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn count_entry(&mut self) -> Result<()> {
        self.entries += 1;
        ensure!(self.entries <= limits::ENTRIES, InvalidInput,
            "the archive passes the limit of 4,000,000 entries"; "split it, or make a squashfs of it");
        Ok(())
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        ensure!(self.bytes <= limits::METADATA_BYTES, InvalidInput,
            "the archive's names, xattrs and maps of holes pass the limit of 256 MiB";
            "split it, or make a squashfs of it");
        Ok(())
    }

    pub fn add(&mut self, node: Node) -> Result<Id> {
        self.spend(node.content.bytes())?;
        self.all.push(node);
        Ok(self.all.len() as Id - 1)
    }

    pub fn set_content(&mut self, id: Id, content: Content) -> Result<()> {
        self.spend(content.bytes()).map(|()| self[id].content = content)
    }

    pub fn set_xattr(&mut self, id: Id, name: &[u8], value: &[u8]) -> Result<()> {
        self.spend(name.len() + value.len() + XATTR_OVERHEAD)?;
        self[id].xattrs.insert(name.into(), value.into());
        Ok(())
    }

    pub fn child(&self, dir: Id, name: &[u8]) -> Option<Id> {
        if let Content::Directory(listing) = &self[dir].content {
            listing.get(name).copied()
        } else {
            None
        }
    }

    /// A later entry takes the place of an earlier one.
    pub fn put(&mut self, dir: Id, name: &[u8], id: Id) -> Result<()> {
        ensure!(name.len() <= NAME_MAX && !name.contains(&0), InvalidInput,
            "a name in it has a NUL, or passes the limit of 255 bytes"; "rename it in the archive");
        self.spend(name.len())?;
        let Content::Directory(listing) = &mut self[dir].content else { return Ok(()) };
        let old = listing.insert(name.into(), id);
        // A directory that follows its own whiteout hides what the layers below have there.
        if old.is_some_and(|old| self[old].is_whiteout()) && self[id].is_dir() {
            let marker = self.add(Node::new(Content::empty_file()))?;
            return self.put(id, layer::format::names::OPAQUE_FILE.as_bytes(), marker);
        }
        Ok(())
    }

    /// Whether this archive has put a whiteout or a file in the place of a directory on `path`.
    pub fn has_deleted(&self, path: &[&[u8]]) -> bool {
        let mut dir = ROOT;
        for name in path {
            match self.child(dir, name) {
                Some(next) if self[next].is_dir() => dir = next,
                Some(other) => return self[other].kind() != FileType::Symlink,
                None => return self.child(dir, &[b".wh.", *name].concat()).is_some(),
            }
        }
        false
    }

    /// `None` if a name on the way is no directory. A symlink is followed with this tree as its root.
    pub fn directory(&mut self, path: &[&[u8]], missing: Missing) -> Result<Option<Id>> {
        let (mut trail, mut symlinks) = (vec![ROOT], 0);
        let is_found = self.descend(&mut trail, path, missing, &mut symlinks)?;
        Ok(trail.last().copied().filter(|_| is_found))
    }

    fn descend(
        &mut self,
        trail: &mut Vec<Id>,
        path: &[&[u8]],
        missing: Missing,
        symlinks: &mut usize,
    ) -> Result<bool> {
        for &name in path.iter().filter(|name| !matches!(**name, b"" | b".")) {
            let dir = trail.last().copied().unwrap_or(ROOT);
            if name == b".." {
                trail.truncate((trail.len() - 1).max(1));
                continue;
            }
            check_depth(trail.len())?;
            match self.child(dir, name).map(|id| (id, &self[id].content)) {
                Some((id, Content::Directory(_))) => trail.push(id),
                Some((_, Content::Symlink(target))) => {
                    *symlinks += 1;
                    ensure!(*symlinks <= limits::SYMLINKS_IN_PATH, InvalidInput,
                        "the symlinks on its path form a loop"; "build the archive again");
                    let target = target.clone();
                    // That also bounds the time that long targets take.
                    self.spend(target.len())?;
                    if target.starts_with(b"/") {
                        trail.truncate(1);
                    }
                    let names: Vec<_> = target.split(|&byte| byte == b'/').collect();
                    if !self.descend(trail, &names, missing, symlinks)? {
                        return Ok(false);
                    }
                }
                Some((id, _)) if !self[id].is_whiteout() => return Ok(false),
                _ if missing == Missing::Stop => return Ok(false),
                _ => {
                    self.count_entry()?;
                    let implied = self.add(Node::new(Content::Directory(BTreeMap::new())))?;
                    self.put(dir, name, implied)?;
                    trail.push(implied);
                }
            }
        }
        Ok(true)
    }
}
