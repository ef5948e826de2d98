//! Layers made by running operations on an overlay, so that they hold all that it can write.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use proptest::prelude::*;
use tempfile::TempDir;

use super::view::{View, view};
use crate::node::Node;
use crate::ops::{Caller, Location, Need, NewEntry, RenameMode, SetAttr, Writer};
use crate::options::Options;
use crate::overlay::Overlay;
use crate::sys::process::Owner;
use crate::sys::{Errno, FileType, Result, Timespec, XattrFlags};
use crate::tools::Layers;
use crate::upper::FileSpec;

#[derive(Clone, Debug)]
pub enum Op {
    /// Creates the file and its parents if they are missing.
    Write(PathBuf, u8),
    Make(PathBuf, FileType),
    Remove(PathBuf),
    Link(PathBuf, PathBuf),
    Rename(PathBuf, PathBuf, RenameMode),
    Chmod(PathBuf, u32),
    Touch(PathBuf, i64),
    Xattr(PathBuf, Option<u8>),
    CopyUp(PathBuf),
}

pub fn ops(names: &'static [&'static str]) -> impl Strategy<Value = Vec<Op>> {
    let path = |most| {
        prop::collection::vec(prop::sample::select(names), 1..=most).prop_map(PathBuf::from_iter)
    };
    let kinds = prop::sample::select(&[FileType::Directory, FileType::Symlink, FileType::Fifo]);
    let modes = prop::sample::select(&[RenameMode::Replace, RenameMode::Exchange]);
    let op = prop_oneof![
        6 => (path(4), 0..4_u8).prop_map(|(path, byte)| Op::Write(path, byte)),
        2 => (path(3), kinds).prop_map(|(path, kind)| Op::Make(path, kind)),
        3 => path(3).prop_map(Op::Remove),
        3 => (path(3), path(3)).prop_map(|(from, to)| Op::Link(from, to)),
        6 => (path(2), path(2), modes).prop_map(|(from, to, mode)| Op::Rename(from, to, mode)),
        1 => (path(2), prop::sample::select(&[0o700, 0o555, 0o2775])).prop_map(|(p, m)| Op::Chmod(p, m)),
        1 => (path(2), -2..3_i64).prop_map(|(path, time)| Op::Touch(path, time)),
        1 => (path(2), prop::option::of(0..4_u8)).prop_map(|(path, value)| Op::Xattr(path, value)),
        1 => path(3).prop_map(Op::CopyUp),
    ];
    prop::collection::vec(op, 0..20)
}

pub fn caller() -> Caller {
    Caller { owner: Some(Owner::current()), pid: std::process::id() }
}

pub fn find(overlay: &Overlay, path: impl AsRef<Path>) -> Result<Arc<Node>> {
    let step = |dir: Arc<Node>, name| overlay.tree.child(&dir, name)?.ok_or(Errno::NOENT);
    path.as_ref().iter().try_fold(overlay.tree.root.clone(), step)
}

fn split<'a>(overlay: &Overlay, path: &'a Path) -> Result<(Arc<Node>, &'a OsStr)> {
    Ok((find(overlay, path.parent().unwrap())?, path.file_name().unwrap()))
}

fn ensure(overlay: &Overlay, path: &Path, kind: FileType) -> Result<Arc<Node>> {
    find(overlay, path).or_else(|_| {
        let parent = ensure(overlay, path.parent().unwrap(), FileType::Directory)?;
        let target = OsStr::new("target");
        let perm = if kind == FileType::Symlink { 0o777 } else { 0o755 };
        let spec = FileSpec { kind, perm, owner: Owner::current(), rdev: 0, target };
        Ok(overlay.create(&parent, path.file_name().unwrap(), &NewEntry { spec, umask: 0 })?.node)
    })
}

fn remove(overlay: &Overlay, path: &Path) -> Result<()> {
    let (node, (parent, name)) = (find(overlay, path)?, split(overlay, path)?);
    if !node.is_dir() {
        return overlay.unlink(&parent, name);
    }
    for entry in overlay.tree.listing(&node)?.after(0) {
        remove(overlay, &path.join(entry.name))?;
    }
    overlay.rmdir(&parent, name)
}

impl Op {
    pub fn run(&self, overlay: &Overlay) -> Result<()> {
        let set =
            |path, change| overlay.setattr(&find(overlay, path)?, &change, &caller()).map(drop);
        let xattr = OsStr::new("user.test");
        match self {
            Self::Write(path, byte) => {
                let file = ensure(overlay, path, FileType::RegularFile)?;
                overlay.write(&file, (*byte).into(), &[*byte; 3], Writer::ROOT).map(drop)
            }
            Self::Make(path, kind) => ensure(overlay, path, *kind).map(drop),
            Self::Remove(path) => remove(overlay, path),
            Self::Link(from, to) => {
                let file = ensure(overlay, from, FileType::RegularFile)?;
                let (parent, name) = split(overlay, to)?;
                overlay.link(&file, &parent, name).map(drop)
            }
            Self::Rename(from, to, mode) => {
                let (from, to) = (split(overlay, from)?, split(overlay, to)?);
                let [from, to] = [&from, &to].map(|(parent, name)| Location { parent, name });
                overlay.rename(from, to, *mode)
            }
            Self::Chmod(path, perm) => {
                set(path, SetAttr { perm: Some(*perm), ..Default::default() })
            }
            Self::Touch(path, tv_sec) => {
                let mtime = Some(Timespec { tv_sec: *tv_sec, tv_nsec: 250 });
                set(path, SetAttr { mtime, ..Default::default() })
            }
            Self::Xattr(path, Some(byte)) => {
                // The kernel allows `user.` xattrs on no other type.
                let node = Some(find(overlay, path)?).filter(|it| it.is_dir() || it.is_file());
                let node = node.ok_or(Errno::PERM)?;
                overlay.set_xattr(&node, xattr, &[*byte], XattrFlags::empty(), &caller())
            }
            Self::Xattr(path, None) => overlay.remove_xattr(&find(overlay, path)?, xattr, || ()),
            Self::CopyUp(path) => overlay.copy_up(&find(overlay, path)?, Need::Attributes),
        }
    }
}

/// Random operations often make no sense, and those change nothing.
pub fn attempt(overlay: &Overlay, ops: &[Op]) {
    use Errno as E;
    let senseless = [E::NOENT, E::NOTDIR, E::ISDIR, E::EXIST, E::NOTEMPTY, E::INVAL, E::PERM];
    let unsupported = [E::NODATA, E::OPNOTSUPP, E::XDEV];
    for op in ops {
        if let Err(errno) = op.run(overlay) {
            assert!(senseless.contains(&errno) || unsupported.contains(&errno), "{op:?}: {errno}");
        }
    }
}

pub struct World {
    pub home: TempDir,
    /// Topmost first.
    pub lowers: Vec<PathBuf>,
    pub settings: &'static str,
}

impl World {
    /// In memory where that has xattrs, since these tests sync a lot.
    pub fn new(settings: &'static str) -> Self {
        let takes_xattrs = |dir: &TempDir| {
            rustix::fs::setxattr(dir.path(), "user.test", b"", XattrFlags::empty()).is_ok()
        };
        let home = TempDir::new_in("/dev/shm").ok().filter(takes_xattrs);
        let home = home.unwrap_or_else(|| TempDir::new().unwrap());
        let world = Self { lowers: vec![home.path().join("bottom")], home, settings };
        for dir in ["bottom", "upper", "work"] {
            fs::create_dir(world.path(dir)).unwrap();
        }
        world
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.home.path().join(name)
    }

    fn lower_options(&self) -> Options {
        let mut options = self.lowers.iter().fold(Options::new(), Options::lower);
        options.parse(self.settings).unwrap();
        options
    }

    pub fn options(&self) -> Options {
        self.lower_options().upper(self.path("upper")).work(self.path("work"))
    }

    pub fn layers(&self) -> Layers {
        Layers::new(&self.options()).unwrap()
    }

    pub fn with_overlay<T>(&self, work: impl FnOnce(&Arc<Overlay>) -> T) -> T {
        let overlay = Overlay::open(&self.options(), None).unwrap();
        overlay.begin_baseline();
        let outcome = work(&overlay);
        assert!(overlay.drain(None).unwrap().complete);
        outcome
    }

    pub fn change(&self, ops: &[Op]) {
        self.with_overlay(|overlay| attempt(overlay, ops));
    }

    /// Makes the upper the topmost lower, under a new upper.
    pub fn commit(&mut self) {
        self.lowers.insert(0, self.path(&format!("lower{}", self.lowers.len())));
        fs::rename(self.path("upper"), &self.lowers[0]).unwrap();
        fs::remove_dir_all(self.path("work")).unwrap();
        ["upper", "work"].into_iter().for_each(|dir| fs::create_dir(self.path(dir)).unwrap());
    }

    pub fn merged(&self) -> View {
        let mut options = self.options();
        options.read_only = true;
        view(&Overlay::open(&options, None).unwrap())
    }

    pub fn lowers_alone(&self) -> View {
        view(&Overlay::open(&self.lower_options(), None).unwrap())
    }

    pub fn upper_is_empty(&self) -> bool {
        fs::read_dir(self.path("upper")).unwrap().next().is_none()
    }
}

impl Drop for World {
    /// An ordinary user cannot empty a read-only directory.
    fn drop(&mut self) {
        if !rustix::process::geteuid().is_root() {
            let mut chmod = std::process::Command::new("chmod");
            chmod.args(["-R", "u+rwx"]).arg(self.home.path()).status().unwrap();
        }
    }
}
