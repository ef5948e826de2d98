//! Layers in every format that the core reads: written to disk, and merged into a model.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::rc::Rc;

use proptest::prelude::*;
use proptest::sample::select;
use rustix::fs::{AtFlags, CWD, Mode, Timestamps};

use super::model::{Id, Inode, LINK_TARGET, Model, Mtime, SETUID, pattern, time};
use super::setup::Setup;
use super::steps::{Name, XATTRS};
use crate::options::Feature;
use crate::sys::process::Owner;
use crate::sys::{FileType, XattrFlags};

type LayerPath = &'static str;
pub type Placement = (LayerPath, Item);

/// The one file of the data-only layer.
pub const BLOB: &str = "blob";

pub fn blob() -> Vec<u8> {
    pattern(99, 5000)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Item {
    Dir,
    Opaque(Opacity),
    /// A directory with a redirect to this path, which is relative if it can be.
    Moved(LayerPath),
    /// Of this size, with a hole if it is large.
    File(usize),
    Symlink,
    Fifo,
    Link(LayerPath),
    Whiteout(Whiteout),
    /// Metadata for the data at this path.
    Metacopy(LayerPath),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Opacity {
    Xattr,
    ForeignXattr,
    FileInside,
    FileBeside,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Whiteout {
    Device,
    File,
    Xattr,
}

pub fn any_layer(most: usize) -> impl Strategy<Value = Vec<Placement>> {
    use Opacity::*;
    let paths = ["a", "b", "c", "d", "a/a", "a/b", "a/c", "b/a", "b/b", "c/a", "a/a/a", "a/a/b"];
    let path = move || select(paths.to_vec());
    let whiteout = select(vec![Whiteout::Device, Whiteout::File, Whiteout::Xattr]);
    let item = prop_oneof![
        6 => select(vec![9, 0, 30, 5000, 100_000]).prop_map(Item::File),
        3 => Just(Item::Dir),
        2 => select(vec![Xattr, ForeignXattr, FileInside, FileBeside]).prop_map(Item::Opaque),
        3 => select(vec!["a", "b", "c", "a/a", "a/b"]).prop_map(Item::Moved),
        1 => Just(Item::Symlink),
        1 => Just(Item::Fifo),
        8 => path().prop_map(Item::Link),
        3 => whiteout.prop_map(Item::Whiteout),
        4 => path().prop_map(Item::Metacopy),
        1 => Just(Item::Metacopy(BLOB)),
    ];
    let placement = prop_oneof![
        12 => (path(), item),
        1 => path().prop_map(|path| (path, Item::Metacopy(path))),
    ];
    prop::collection::vec(placement, 0..most)
}

fn split(path: LayerPath) -> (LayerPath, Name) {
    path.rsplit_once('/').unwrap_or(("", path))
}

impl Item {
    fn kind(self) -> FileType {
        match self {
            Self::Dir | Self::Opaque(_) | Self::Moved(_) => FileType::Directory,
            Self::Symlink => FileType::Symlink,
            Self::Fifo => FileType::Fifo,
            _ => FileType::RegularFile,
        }
    }
}

/// What the layers from the bottom up to some layer show under one name.
#[derive(Clone)]
pub struct Merged {
    inode: Inode,
    /// The layer and path of the inode, and its names there.
    identity: (usize, LayerPath),
    nlink: u32,
    /// Each entry of a layer that went into it.
    parts: Vec<(usize, LayerPath)>,
    children: BTreeMap<Name, Merged>,
}

impl Merged {
    pub fn empty() -> Self {
        let (parts, children) = Default::default();
        Self { inode: Inode::root(), identity: (0, ""), nlink: 1, parts, children }
    }

    fn find(&self, path: &str) -> Option<&Self> {
        path.split('/').try_fold(self, |dir, name| dir.children.get(name))
    }

    /// No overlay writes a redirect that makes an entry show twice.
    fn shows_each_once(&self, seen: &mut HashSet<(usize, LayerPath)>) -> bool {
        self.parts.iter().all(|part| seen.insert(*part))
            && self.children.values().all(|child| child.shows_each_once(seen))
    }

    pub fn into_model(self, setup: &Setup) -> Model {
        let mut model = Model { setup: setup.clone(), inodes: Vec::new() };
        let mut known = HashMap::new();
        self.enter(&mut model, &mut known);
        let mut files: Vec<_> = known.into_values().collect();
        files.sort_unstable();
        for (id, nlink) in files {
            if nlink > 1 && model.inodes[id].from_lower {
                model.make_lower_links(id, nlink);
            }
        }
        model
    }

    fn enter(self, model: &mut Model, known: &mut HashMap<(usize, LayerPath), (Id, u32)>) -> Id {
        let (id, _) = *known.entry(self.identity).or_insert_with(|| {
            model.inodes.push(self.inode);
            (model.inodes.len() - 1, self.nlink)
        });
        for (name, child) in self.children {
            let child = child.enter(model, known);
            model.inodes[id].children.insert(name, child);
        }
        id
    }
}

#[derive(Clone)]
pub struct Layer<'a> {
    setup: &'a Setup,
    height: usize,
    is_upper: bool,
    below: &'a Merged,
    items: BTreeMap<LayerPath, Item>,
}

impl<'a> Layer<'a> {
    pub fn new(setup: &'a Setup, height: usize, is_upper: bool, below: &'a Merged) -> Self {
        Self { setup, height, is_upper, below, items: BTreeMap::new() }
    }

    /// Adds what makes sense of `placements`, writes it to `root`, and merges it.
    pub fn build(mut self, placements: &[Placement], root: &Path) -> Merged {
        for &(path, item) in placements {
            let mut tried = self.clone();
            let sound = tried.place(path, item).is_some()
                && (!matches!(item, Item::Moved(_) | Item::Metacopy(_))
                    || tried.merge().is_some_and(|all| all.shows_each_once(&mut HashSet::new())));
            if sound {
                self = tried;
            }
        }
        let merged = self.merge().unwrap();
        self.write(root, &merged);
        merged
    }

    pub fn uses_blob(placements: &[Placement]) -> bool {
        placements.iter().any(|(_, item)| *item == Item::Metacopy(BLOB))
    }

    fn place(&mut self, path: LayerPath, mut item: Item) -> Option<()> {
        let (dir, _) = split(path);
        if !dir.is_empty() && !self.items.contains_key(dir) {
            self.place(dir, Item::Dir)?;
        }
        let parent = self.items.get(dir).copied().unwrap_or(Item::Dir);
        (parent.kind().is_dir() && !self.items.contains_key(path)).then_some(())?;
        match item {
            Item::Link(other) if other != path => {
                self.place(other, Item::File(9));
                let linkable = matches!(self.items.get(other)?, Item::File(_) | Item::Symlink);
                (linkable && !self.items.contains_key(path)).then_some(())?;
            }
            Item::Link(_) => return None,
            Item::Whiteout(Whiteout::Xattr) if self.is_upper || parent != Item::Dir => {
                item = Item::Whiteout(Whiteout::Device);
            }
            _ => {}
        }
        self.items.insert(path, item);
        if let Item::Moved(origin) = item {
            self.place(origin, Item::Whiteout(Whiteout::Device));
        }
        Some(())
    }

    /// Attributes that differ from entry to entry.
    fn inode(&self, path: LayerPath, item: Item) -> Inode {
        let seed = path.bytes().fold(self.height, |seed, byte| seed * 31 + usize::from(byte));
        let privileged = self.setup.is_privileged();
        let perm = match item.kind() {
            FileType::Directory => [0o755, 0o700, 0o2775, 0o1777, 0o755, 0o750, 0o555][seed % 7],
            _ => [0o644, 0o600, 0o4755, 0o666, 0o644, 0o640, 0o444][seed % 7],
        };
        let mut inode = match privileged {
            true => {
                Inode::new(item.kind(), perm, Owner { uid: seed as u32 % 3, gid: seed as u32 % 4 })
            }
            false => Inode::new(item.kind(), perm & !SETUID, Owner::current()),
        };
        inode.mtime = Mtime::Exactly(time(10_000 + seed as i64));
        inode.from_lower = !self.is_upper;
        if let Item::File(size) = item {
            let mut data = pattern(seed, size);
            if size > 90_000 {
                data[4096..81_920].copy_from_slice(&[0; 77_824]);
            }
            inode.data = Rc::new(data);
        }
        let takes_xattrs = inode.is_file() || inode.is_dir();
        if takes_xattrs && self.setup.has(Feature::UpperXattrs) && seed % 2 == 0 {
            inode.xattrs.insert(XATTRS[seed % 3], pattern(seed, seed % 20));
        }
        inode
    }

    fn merge(&self) -> Option<Merged> {
        Some(Merged { children: self.merge_dir("", Some(self.below))?, ..Merged::empty() })
    }

    fn merge_dir(&self, dir: LayerPath, below: Option<&Merged>) -> Option<BTreeMap<Name, Merged>> {
        let mut children = below.map(|below| below.children.clone()).unwrap_or_default();
        for (&path, &item) in self.items.iter().filter(|(path, _)| split(path).0 == dir) {
            match item {
                Item::Whiteout(_) => children.remove(split(path).1),
                _ => children.insert(split(path).1, self.merge_entry(path, item, below)?),
            };
        }
        Some(children)
    }

    fn merge_entry(
        &self,
        path: LayerPath,
        item: Item,
        dir_below: Option<&Merged>,
    ) -> Option<Merged> {
        let follow = |origin: LayerPath| match split(origin).0 == split(path).0 {
            true => dir_below?.children.get(split(origin).1),
            false => self.below.find(origin),
        };
        let first_name = if let Item::Link(other) = item { other } else { path };
        let links = self.items.values().filter(|item| **item == Item::Link(first_name)).count();
        let mut merged = Merged {
            inode: self.inode(first_name, self.items[first_name]),
            identity: (self.height, first_name),
            nlink: 1 + links as u32,
            parts: vec![(self.height, path)],
            children: BTreeMap::new(),
        };
        let below = match item {
            Item::Dir => follow(path),
            Item::Moved(origin) => follow(origin),
            Item::Opaque(_) => None,
            Item::Metacopy(origin) => {
                merged.inode.metacopy = true;
                merged.inode.data = match origin {
                    BLOB => Rc::new(blob()),
                    _ => follow(origin).filter(|file| file.inode.is_file())?.inode.data.clone(),
                };
                return Some(merged);
            }
            _ => return Some(merged),
        };
        let below = below.filter(|below| below.inode.is_dir());
        merged.parts.extend(below.iter().flat_map(|below| &below.parts));
        merged.inode.from_lower |= below.is_some();
        merged.children = self.merge_dir(path, below)?;
        Some(merged)
    }

    fn write(&self, root: &Path, merged: &Merged) {
        fs::create_dir(root).unwrap();
        fs::set_permissions(root, Permissions::from_mode(0o755)).unwrap();
        let (links, others): (Vec<_>, Vec<_>) =
            self.items.iter().partition(|(_, item)| matches!(item, Item::Link(_)));
        for &(&path, &item) in others.iter().chain(&links) {
            self.write_item(root, path, item, merged.find(path).map(|entry| &entry.inode));
        }
        for (path, _) in others.iter().rev() {
            if let Some(entry) = merged.find(path) {
                write_attributes(&root.join(path), &entry.inode);
            }
        }
    }

    fn write_item(&self, root: &Path, path: LayerPath, item: Item, inode: Option<&Inode>) {
        let (file, (dir, name)) = (root.join(path), split(path));
        let mark = |file: &Path, marker: &str, value: &str| {
            set_xattr(
                file,
                &format!("{}{marker}", self.setup.namespace().prefix()),
                value.as_ref(),
            );
        };
        let redirect = |origin: LayerPath| match split(origin) {
            (origin_dir, name) if origin_dir == dir && origin != BLOB => {
                mark(&file, "redirect", name)
            }
            _ => mark(&file, "redirect", &format!("/{origin}")),
        };
        let mknod = |kind| rustix::fs::mknodat(CWD, &file, kind, Mode::empty(), 0).unwrap();
        let touch = |file: &Path| File::create(file).unwrap();
        if item.kind().is_dir() {
            fs::create_dir(&file).unwrap();
        }
        match item {
            Item::Dir => {}
            Item::Opaque(Opacity::Xattr) => mark(&file, "opaque", "y"),
            Item::Opaque(Opacity::ForeignXattr) => {
                set_xattr(&file, "user.fuseoverlayfs.opaque", b"y")
            }
            Item::Opaque(Opacity::FileInside) => drop(touch(&file.join(".wh..wh..opq"))),
            Item::Opaque(Opacity::FileBeside) | Item::Whiteout(Whiteout::File) => {
                touch(&root.join(dir).join(format!(".wh.{name}")));
            }
            Item::Moved(origin) => redirect(origin),
            Item::File(size) => {
                let file = touch(&file);
                let pages = inode.unwrap().data.chunks(4096).enumerate();
                for (page, bytes) in pages.filter(|(_, bytes)| bytes[0] != 0) {
                    file.write_all_at(bytes, page as u64 * 4096).unwrap();
                }
                file.set_len(size as u64).unwrap();
            }
            Item::Symlink => std::os::unix::fs::symlink(LINK_TARGET, &file).unwrap(),
            Item::Fifo => mknod(FileType::Fifo),
            Item::Link(other) => fs::hard_link(root.join(other), &file).unwrap(),
            Item::Whiteout(Whiteout::Device) => mknod(FileType::CharacterDevice),
            Item::Whiteout(Whiteout::Xattr) => {
                touch(&file);
                mark(&file, "whiteout", "");
                mark(&root.join(dir), "opaque", "x");
            }
            Item::Metacopy(origin) => {
                touch(&file).set_len(inode.unwrap().data.len() as u64).unwrap();
                mark(&file, "metacopy", "");
                if origin != path {
                    redirect(origin);
                }
            }
        }
    }
}

fn set_xattr(file: &Path, name: &str, value: &[u8]) {
    rustix::fs::lsetxattr(file, name, value, XattrFlags::empty()).unwrap();
}

fn write_attributes(file: &Path, inode: &Inode) {
    for (name, value) in &inode.xattrs {
        set_xattr(file, &name.replace("user.overlay.", "user.overlay.overlay."), value);
    }
    std::os::unix::fs::lchown(file, Some(inode.owner.uid), Some(inode.owner.gid)).unwrap();
    if inode.kind != FileType::Symlink {
        fs::set_permissions(file, Permissions::from_mode(inode.perm)).unwrap();
    }
    if let Mtime::Exactly(time) = inode.mtime {
        let times = Timestamps { last_access: time, last_modification: time };
        rustix::fs::utimensat(CWD, file, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
    }
}
