//! A tree walk that makes the system calls of `find`.

use std::ffi::{CStr, CString};
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat, fstat, openat, statat};

/// One entry of a tree, as [`walk`] shows it.
pub struct Entry<'a> {
    pub parent: BorrowedFd<'a>,
    pub name: &'a CStr,
    pub stat: &'a Stat,
}

impl Entry<'_> {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.st_mode)
    }
}

struct Level {
    name: CString,
    stat: Stat,
    unvisited: Vec<CString>,
}

impl Level {
    fn open(parent: BorrowedFd, name: CString) -> io::Result<(OwnedFd, Self)> {
        let dir = open_directory(parent, &name)?;
        let mut unvisited = Vec::new();
        for entry in Dir::read_from(&dir)? {
            unvisited.push(entry?.file_name().to_owned());
        }
        unvisited.retain(|name| !matches!(name.to_bytes(), b"." | b".."));
        let stat = fstat(&dir)?;
        Ok((dir, Self { name, stat, unvisited }))
    }
}

fn open_directory(parent: BorrowedFd, name: &CStr) -> io::Result<OwnedFd> {
    Ok(openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}

/// Visits everything below `root`, a directory after its entries, and follows no symlink.
///
/// It holds one descriptor and builds no path, so the depth has no limit.
pub fn walk(root: &Path, mut visit: impl FnMut(Entry) -> io::Result<()>) -> io::Result<()> {
    let (mut dir, mut level) =
        Level::open(CWD, CString::new(root.as_os_str().as_encoded_bytes())?)?;
    let mut ancestors = Vec::new();
    loop {
        if let Some(name) = level.unvisited.pop() {
            let stat = statat(&dir, &name, AtFlags::SYMLINK_NOFOLLOW)?;
            if !FileType::from_raw_mode(stat.st_mode).is_dir() {
                visit(Entry { parent: dir.as_fd(), name: &name, stat: &stat })?;
                continue;
            }
            let (child_dir, child) = Level::open(dir.as_fd(), name)?;
            ancestors.push(std::mem::replace(&mut level, child));
            dir = child_dir;
        } else {
            let Some(parent) = ancestors.pop() else { return Ok(()) };
            dir = open_directory(dir.as_fd(), c"..")?;
            let reached = fstat(&dir)?;
            if (reached.st_dev, reached.st_ino) != (parent.stat.st_dev, parent.stat.st_ino) {
                return Err(io::Error::other("a directory moved meanwhile"));
            }
            visit(Entry { parent: dir.as_fd(), name: &level.name, stat: &level.stat })?;
            level = parent;
        }
    }
}
