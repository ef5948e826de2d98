//! A whole tree read by brute force, and an OCI layer unpacked over one.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use layer::format::names;
use tar::EntryType;

use super::world::caller;
use crate::node::Node;
use crate::overlay::Overlay;
use crate::sys::FileType;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub kind: FileType,
    pub perm: u32,
    pub owner: (u32, u32),
    /// In nanoseconds.
    pub mtime: i128,
    /// Or a symlink's target.
    pub content: Vec<u8>,
    pub xattrs: BTreeMap<OsString, Vec<u8>>,
}

#[derive(Clone, Default)]
pub struct View {
    pub items: BTreeMap<PathBuf, Item>,
    /// Of the entries that the upper has, the names of each file.
    pub upper_files: BTreeMap<u64, BTreeSet<PathBuf>>,
    pub numbers: BTreeMap<PathBuf, u64>,
    /// Keeps them alive, as a kernel would.
    pub nodes: BTreeMap<PathBuf, Arc<Node>>,
}

pub fn item(overlay: &Overlay, node: &Arc<Node>) -> Item {
    let stat = overlay.tree.getattr(node).unwrap();
    let mut content = vec![0; 64];
    match stat.kind {
        FileType::RegularFile => {
            let length = crate::ops::read(&overlay.tree, node, 0, &mut content).unwrap();
            content.truncate(length);
        }
        FileType::Symlink => {
            content = crate::ops::read_link(&overlay.tree, node).unwrap().into_vec()
        }
        _ => content.clear(),
    }
    let names = overlay.list_xattrs(node, &caller()).unwrap().into_iter();
    let names = names.filter(|name| name != "security.selinux");
    Item {
        kind: stat.kind,
        perm: stat.perm,
        owner: (stat.uid, stat.gid),
        mtime: i128::from(stat.mtime.tv_sec) * 1_000_000_000 + i128::from(stat.mtime.tv_nsec),
        content,
        xattrs: names.map(|it| (it.clone(), overlay.get_xattr(node, &it).unwrap())).collect(),
    }
}

pub fn view(overlay: &Overlay) -> View {
    let mut view = View::default();
    let mut waiting = vec![(overlay.tree.root.clone(), PathBuf::from("/"))];
    while let Some((dir, parent)) = waiting.pop() {
        for listed in overlay.tree.listing(&dir).unwrap().after(0) {
            let (entry, path) = (overlay.tree.lookup(&dir, listed.name), parent.join(listed.name));
            let entry = entry.unwrap().unwrap_or_else(|| panic!("{path:?} is listed but missing"));
            view.items.insert(path.clone(), item(overlay, &entry.node));
            view.numbers.insert(path.clone(), entry.stat.ino);
            view.nodes.insert(path.clone(), entry.node.clone());
            if entry.node.is_dir() {
                waiting.push((entry.node, path));
            } else if entry.node.is_upper() {
                view.upper_files.entry(entry.stat.ino).or_default().insert(path);
            }
        }
    }
    view
}

impl View {
    pub fn without_directory_times(&self) -> BTreeMap<PathBuf, Item> {
        let mut items = self.items.clone();
        items.values_mut().filter(|item| item.kind.is_dir()).for_each(|item| item.mtime = 0);
        items
    }

    /// Whether the names of each upper file of `earlier` still lead to one file.
    pub fn keeps_links_of(&self, earlier: &Self) -> bool {
        let numbers = |names: &BTreeSet<PathBuf>| -> BTreeSet<_> {
            names.iter().map(|name| self.numbers[name]).collect()
        };
        earlier.upper_files.values().all(|names| numbers(names).len() == 1)
    }

    fn remove_tree(&mut self, top: &Path) {
        self.items.retain(|path, _| !path.starts_with(top));
    }

    /// Applies a layer as the OCI image specification says.
    pub fn unpack(&mut self, layer: &[u8]) {
        let mut unpacked = BTreeSet::new();
        for entry in tar::Archive::new(layer).entries().unwrap() {
            let mut entry = entry.unwrap();
            let path: PathBuf = Path::new("/").join(entry.path().unwrap()).components().collect();
            let parent = path.parent().unwrap();
            assert!(parent == Path::new("/") || unpacked.contains(parent), "{path:?} is an orphan");
            if let Some(hidden) = names::hidden_by(path.file_name().unwrap()) {
                assert!(self.items.contains_key(&parent.join(hidden)), "{path:?} hides nothing");
                self.remove_tree(&parent.join(hidden));
                continue;
            }
            let (item, number) = match entry.header().entry_type() {
                EntryType::Link => {
                    let first = Path::new("/").join(entry.link_name().unwrap().unwrap());
                    assert!(unpacked.contains(&first), "{path:?} links out of the layer");
                    (self.items[&first].clone(), self.numbers[&first])
                }
                _ => (item_of(&mut entry), u64::MAX - unpacked.len() as u64),
            };
            if !item.kind.is_dir() {
                self.remove_tree(&path);
            }
            self.items.insert(path.clone(), item);
            self.numbers.insert(path.clone(), number);
            assert!(unpacked.insert(path));
        }
    }
}

fn item_of(entry: &mut tar::Entry<'_, &[u8]>) -> Item {
    let header = entry.header().clone();
    let mut item = Item {
        kind: match header.entry_type() {
            EntryType::Regular => FileType::RegularFile,
            EntryType::Directory => FileType::Directory,
            EntryType::Symlink => FileType::Symlink,
            EntryType::Fifo => FileType::Fifo,
            other => panic!("unexpected {other:?}"),
        },
        perm: header.mode().unwrap(),
        owner: (header.uid().unwrap() as u32, header.gid().unwrap() as u32),
        mtime: i128::from(header.mtime().unwrap()) * 1_000_000_000,
        content: entry.link_name_bytes().unwrap_or_default().into_owned(),
        xattrs: BTreeMap::new(),
    };
    for record in entry.pax_extensions().unwrap().into_iter().flatten() {
        let record = record.unwrap();
        if let Some(name) = record.key_bytes().strip_prefix(b"SCHILY.xattr.") {
            item.xattrs.insert(OsStr::from_bytes(name).into(), record.value_bytes().into());
        } else if record.key_bytes() == b"mtime" {
            item.mtime = record.value().unwrap().replace('.', "").parse().unwrap();
        }
    }
    entry.read_to_end(&mut item.content).unwrap();
    item
}
