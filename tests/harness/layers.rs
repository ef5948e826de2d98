//! Building layers, and reading trees back.
//!
//! A tree is a list of `path=content` for files, `path/` for empty directories and `path->target` for
//! symlinks. Parent directories are implied. Any other type is listed as `path (Type)`.

use std::collections::BTreeMap;
use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::{make_node, set_xattr, stat, write, xattr, xattr_names};

/// Creates the entries under `root`.
#[track_caller]
pub fn populate(root: impl AsRef<Path>, entries: &[impl AsRef<str>]) {
    let root = root.as_ref();
    fs::create_dir_all(root).unwrap();
    for entry in entries.iter().map(AsRef::as_ref) {
        if let Some((path, content)) = entry.split_once('=') {
            write(with_parents(&root.join(path)), content);
        } else if let Some((path, target)) = entry.split_once("->") {
            symlink(target, with_parents(&root.join(path))).unwrap();
        } else {
            assert!(entry.ends_with('/'), "{entry:?} is no file, symlink or directory");
            fs::create_dir_all(root.join(entry)).unwrap();
        }
    }
}

fn with_parents(path: &Path) -> &Path {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    path
}

/// The sorted entries under `root`. Long content is abridged to its length and hash.
#[track_caller]
pub fn tree(root: impl AsRef<Path>) -> Vec<String> {
    let mut entries = Vec::new();
    describe(root.as_ref(), "", &mut entries);
    entries.sort();
    entries
}

fn describe(directory: &Path, prefix: &str, entries: &mut Vec<String>) {
    let children = super::list(directory);
    if children.is_empty() && !prefix.is_empty() {
        entries.push(prefix.to_owned());
    }
    for child in children {
        let (path, name) = (directory.join(&child), format!("{prefix}{child}"));
        match FileType::from_raw_mode(stat(&path).mode()) {
            FileType::Directory => describe(&path, &format!("{name}/"), entries),
            FileType::Symlink => {
                entries.push(format!("{name}->{}", fs::read_link(&path).unwrap().display()))
            }
            FileType::RegularFile => {
                entries.push(format!("{name}={}", abridge(&super::read_bytes(&path))))
            }
            other => entries.push(format!("{name} ({other:?})")),
        }
    }
}

/// The tree, and then each entry's metadata and xattrs. Times from this century's twenties on are left
/// out, since two overlays that did the same differ in them.
#[track_caller]
pub fn survey(root: impl AsRef<Path>) -> Vec<String> {
    let mut lines = tree(&root);
    let mut pending: Vec<PathBuf> = super::list(&root).into_iter().map(PathBuf::from).collect();
    while let Some(name) = pending.pop() {
        let path = root.as_ref().join(&name);
        let info = stat(&path);
        if info.is_dir() {
            pending.extend(super::list(&path).iter().map(|child| name.join(child)));
        }
        let xattrs: Vec<_> =
            xattr_names(&path).into_iter().map(|key| (xattr(&path, &key), key)).collect();
        let links = (!info.is_dir()).then_some(info.nlink());
        let mtime = (info.mtime() < 1_577_836_800).then_some((info.mtime(), info.mtime_nsec()));
        let (mode, owner) = (info.mode(), (info.uid(), info.gid()));
        lines.push(format!(
            "{name:?} {mode:o} {owner:?} links {links:?} mtime {mtime:?} {xattrs:?}"
        ));
    }
    lines
}

pub(super) fn abridge(content: &[u8]) -> String {
    if content.len() <= 200 {
        return String::from_utf8_lossy(content).into_owned();
    }
    let mut hasher = DefaultHasher::new();
    content.hash(&mut hasher);
    format!("<{} bytes, {:x}>", content.len(), hasher.finish())
}

/// A way of writing whiteouts and opaque directories.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Devices and `trusted.overlay.opaque`.
    Trusted,
    /// Devices and `user.overlay.opaque`.
    UserXattr,
    /// Empty files with `overlay.whiteout`, in the given xattr namespace.
    XattrWhiteouts(&'static str),
    /// Devices, `user.fuseoverlayfs.opaque` and a stray device `.wh..opq`.
    FuseOverlayfs,
    /// `.wh.NAME` and `.wh..wh..opq`, as engines unpack them.
    Files,
}

impl Format {
    pub fn whiteout(self, path: impl AsRef<Path>) {
        let path = with_parents(path.as_ref());
        match self {
            Self::Trusted | Self::UserXattr | Self::FuseOverlayfs => {
                make_node(path, FileType::CharacterDevice, 0).unwrap();
            }
            Self::XattrWhiteouts(namespace) => {
                write(path, "");
                set_xattr(path, &format!("{namespace}.overlay.whiteout"), "");
                set_xattr(path.parent().unwrap(), &format!("{namespace}.overlay.opaque"), "x");
            }
            Self::Files => write(
                path.with_file_name(format!(".wh.{}", path.file_name().unwrap().display())),
                "",
            ),
        }
    }

    pub fn opaque(self, path: impl AsRef<Path>) {
        let path = path.as_ref();
        fs::create_dir_all(path).unwrap();
        match self {
            Self::Trusted => set_xattr(path, "trusted.overlay.opaque", "y"),
            Self::UserXattr => set_xattr(path, "user.overlay.opaque", "y"),
            Self::XattrWhiteouts(namespace) => {
                set_xattr(path, &format!("{namespace}.overlay.opaque"), "y")
            }
            Self::FuseOverlayfs => {
                set_xattr(path, "user.fuseoverlayfs.opaque", "y");
                self.whiteout(path.join(".wh..opq"));
            }
            Self::Files => write(path.join(".wh..wh..opq"), ""),
        }
    }
}

/// All that shows a change to a tree, including the ctimes, which any change of metadata moves.
pub struct Snapshot {
    root: PathBuf,
    entries: BTreeMap<PathBuf, String>,
}

impl Snapshot {
    pub fn take(root: impl AsRef<Path>) -> Self {
        let mut snapshot = Self { root: root.as_ref().to_owned(), entries: BTreeMap::new() };
        snapshot.add(&root.as_ref().join("."));
        snapshot
    }

    /// What this user cannot read, or cannot name in one path, is covered by its parent's metadata alone.
    fn add(&mut self, path: &Path) {
        let Ok(info) = fs::symlink_metadata(path) else { return };
        let content =
            (info.is_file() && info.len() <= 8 << 20).then(|| fs::read(path).ok()).flatten();
        let times = [info.mtime(), info.mtime_nsec(), info.ctime(), info.ctime_nsec()];
        let facts = (
            info.ino(),
            info.mode(),
            info.uid(),
            info.gid(),
            info.len(),
            times,
            content.map(|c| abridge(&c)),
        );
        self.entries.insert(path.to_owned(), format!("{facts:?}"));
        if let Some(Ok(children)) = info.is_dir().then(|| fs::read_dir(path)) {
            let children: Vec<PathBuf> = children.map(|child| child.unwrap().path()).collect();
            children.iter().for_each(|child| self.add(child));
        }
    }

    #[track_caller]
    pub fn assert_unchanged(&self) {
        let now = Self::take(&self.root);
        for path in self.entries.keys().chain(now.entries.keys()) {
            assert_eq!(
                self.entries.get(path),
                now.entries.get(path),
                "{} has changed",
                path.display()
            );
        }
    }
}
