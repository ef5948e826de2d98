//! Reaching the directories of a layer that is being unpacked, and never anything outside it.
//!
//! The kernel is given one name at a time, and follows no symlink. One that an entry's path leads
//! through is resolved here, with the layer as its root.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use host::{Context, Result, ensure};
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, Stat, Timespec, fstat, mkdirat, openat, statat, unlinkat,
};
use rustix::io::Errno;

use super::attributes::{self, Owners, mtime_of, set_mtime};
use crate::limits;

/// Marks a directory that has had no entry of its own. In memory, they would grow with the layer.
pub const IMPLIED: Timespec = Timespec { tv_sec: 98_142, tv_nsec: 0 };

/// The names in an entry's path.
pub fn split(path: &[u8]) -> Result<Vec<&[u8]>> {
    let names: Vec<_> =
        path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b".")).collect();
    ensure!(!names.contains(&&b".."[..]), InvalidInput,
        "{:?} has `..` in it, which could lead out of the layer", String::from_utf8_lossy(path);
        "build the image again");
    ensure!(names.len() <= limits::PATH_DEPTH, InvalidInput, "it is nested past the limit of {}",
        limits::PATH_DEPTH; "shorten the path in the image");
    Ok(names)
}

pub fn open_directory(
    parent: impl std::os::fd::AsFd,
    name: impl rustix::path::Arg,
) -> rustix::io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    openat(parent, name, flags, Mode::empty()).map(File::from)
}

/// The directory that the last entry went into.
struct Current {
    /// As the entry named it.
    names: Vec<Vec<u8>>,
    /// Without symlinks.
    path: PathBuf,
    dir: File,
    /// Put back when it is left.
    mtime: Timespec,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Missing {
    Create,
    Stop,
}

pub struct Tree {
    pub owners: Owners,
    root: PathBuf,
    current: Option<Current>,
    entries: u64,
    implied: u64,
}

impl Tree {
    pub fn create(root: &Path, owners: Owners) -> Result<Self> {
        fs::create_dir(root)?;
        let dir = open_directory(CWD, root)?;
        attributes::describe_default(&dir, owners)?;
        set_mtime(&dir, Timespec::default())?;
        Ok(Self { owners, root: root.into(), current: None, entries: 0, implied: 0 })
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    pub fn has_implied_directories(&self) -> bool {
        self.implied > 0
    }

    pub fn count_entry(&mut self) -> Result<()> {
        self.entries += 1;
        ensure!(self.entries <= limits::ENTRIES, InvalidInput,
            "the layer passes the limit of 4,000,000 entries"; "split the layer");
        Ok(())
    }

    /// The directory `names`, which is made if it is missing.
    pub fn enter(&mut self, names: &[&[u8]]) -> Result<&File> {
        Ok(&self.make_current(names)?.dir)
    }

    fn make_current(&mut self, names: &[&[u8]]) -> Result<&Current> {
        let current = match self.current.take_if(|current| current.names == names) {
            Some(current) => current,
            None => {
                self.leave()?;
                let (dir, path) = self
                    .resolve(names, Missing::Create)?
                    .context("a name on its path is not a directory")?;
                let names = names.iter().map(|name| name.to_vec()).collect();
                Current { names, path, mtime: mtime_of(&fstat(&dir)?), dir }
            }
        };
        Ok(self.current.insert(current))
    }

    pub fn leave(&mut self) -> Result<()> {
        self.current.take().map_or(Ok(()), |current| Ok(set_mtime(&current.dir, current.mtime)?))
    }

    pub fn find_directory(&mut self, names: &[&[u8]]) -> Result<Option<File>> {
        Ok(self.resolve(names, Missing::Stop)?.map(|(dir, _)| dir))
    }

    /// The directory `parent`, if it has `name`, and what that is.
    pub fn find(&mut self, parent: &[&[u8]], name: &[u8]) -> Result<Option<(File, Stat)>> {
        let Some(dir) = self.find_directory(parent)? else { return Ok(None) };
        match statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => Ok(None),
            found => Ok(Some((dir, found?))),
        }
    }

    /// Has `make` create `name` in `parent`. A later entry takes the place of an earlier one.
    pub fn replace<T>(
        &mut self,
        parent: &[&[u8]],
        name: &[u8],
        make: impl Fn(&File) -> rustix::io::Result<T>,
    ) -> Result<T> {
        let Current { dir, path, .. } = self.make_current(parent)?;
        match make(dir) {
            Err(Errno::EXIST) => {}
            made => return Ok(made?),
        }
        match unlinkat(dir, name, AtFlags::empty()) {
            Err(Errno::ISDIR) => fs::remove_dir_all(path.join(OsStr::from_bytes(name)))?,
            removed => removed?,
        }
        Ok(make(dir)?)
    }

    /// A directory that is there already keeps its entries.
    pub fn make_directory(&mut self, parent: &[&[u8]], name: &[u8]) -> Result<File> {
        let existing = statat(self.enter(parent)?, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        match existing.filter(|found| FileType::from_raw_mode(found.st_mode).is_dir()) {
            Some(found) if mtime_of(&found) == IMPLIED => {
                self.implied = self.implied.saturating_sub(1)
            }
            Some(_) => {}
            None => self.replace(parent, name, |dir| mkdirat(dir, name, Mode::RWXU))?,
        }
        Ok(open_directory(self.enter(parent)?, name)?)
    }

    /// `None` if a name on the way is no directory.
    fn resolve(&mut self, names: &[&[u8]], missing: Missing) -> Result<Option<(File, PathBuf)>> {
        let mut ahead: Vec<Vec<u8>> = names.iter().rev().map(|name| name.to_vec()).collect();
        let (mut dir, mut path) = (open_directory(CWD, &self.root)?, self.root.clone());
        let (mut depth, mut symlinks) = (0, 0);
        while let Some(name) = ahead.pop() {
            match &name[..] {
                b"" | b"." => continue,
                b".." if depth == 0 => continue,
                b".." => {
                    (dir, depth) = (open_directory(&dir, "..")?, depth - 1);
                    path.pop();
                    continue;
                }
                _ => ensure!(depth < limits::PATH_DEPTH, InvalidInput,
                    "it is nested past the limit of {}", limits::PATH_DEPTH;
                    "shorten the path in the image"),
            }
            dir = match open_directory(&dir, &*name) {
                Err(Errno::NOENT) if missing == Missing::Stop => return Ok(None),
                Err(Errno::NOENT) => self.imply(&dir, &name)?,
                Err(Errno::NOTDIR | Errno::LOOP) => {
                    let Some(target) = attributes::read_symlink(&dir, &name, self.owners)? else {
                        return Ok(None);
                    };
                    symlinks += 1;
                    ensure!(symlinks <= limits::SYMLINKS_IN_PATH, InvalidInput,
                        "the symlinks on its path form a loop"; "build the image again");
                    if target.starts_with(b"/") {
                        (dir, path, depth) =
                            (open_directory(CWD, &self.root)?, self.root.clone(), 0);
                    }
                    ahead.extend(target.rsplit(|&byte| byte == b'/').map(<[u8]>::to_vec));
                    continue;
                }
                opened => opened?,
            };
            path.push(OsStr::from_bytes(&name));
            depth += 1;
        }
        Ok(Some((dir, path)))
    }

    fn imply(&mut self, parent: &File, name: &[u8]) -> Result<File> {
        self.count_entry()?;
        let mtime = mtime_of(&fstat(parent)?);
        mkdirat(parent, name, Mode::RWXU)?;
        set_mtime(parent, mtime)?;
        let dir = open_directory(parent, name)?;
        attributes::describe_default(&dir, self.owners)?;
        set_mtime(&dir, IMPLIED)?;
        self.implied += 1;
        Ok(dir)
    }
}
