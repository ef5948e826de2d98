//! Reading and changing the entries of a directory.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{self, AtFlags, Mode, OFlags, RawDir};

use super::{Access, Errno, FileType, Handle, RenameFlags, Result, ResultExt, call};

#[derive(Clone, Debug)]
pub struct RawEntry {
    pub name: OsString,
    pub ino: u64,
    /// May be `Unknown`.
    pub kind: FileType,
}

impl Handle {
    /// All but `.` and `..`.
    pub fn entries(&self) -> Result<Vec<RawEntry>> {
        // A descriptor of its own, because the position is part of it.
        let reader = self.entry(OsStr::new(".")).open(Access::Read)?;
        call("getdents", || {
            let mut buffer = [MaybeUninit::uninit(); 16 * 1024];
            let mut raw = RawDir::new(&reader, &mut buffer);
            let mut entries = Vec::new();
            while let Some(entry) = raw.next().transpose()? {
                let name = OsStr::from_bytes(entry.file_name().to_bytes());
                if name != "." && name != ".." {
                    let (ino, kind) = (entry.ino(), entry.file_type());
                    entries.push(RawEntry { name: name.into(), ino, kind });
                }
            }
            Ok(entries)
        })
    }

    /// Takes the same time for a directory of any size.
    pub fn is_empty(&self) -> Result<bool> {
        let reader = self.entry(OsStr::new(".")).open(Access::Read)?;
        call("getdents", || {
            let mut buffer = [MaybeUninit::uninit(); 512];
            let mut raw = RawDir::new(&reader, &mut buffer);
            while let Some(entry) = raw.next().transpose()? {
                if !matches!(entry.file_name().to_bytes(), b"." | b"..") {
                    return Ok(false);
                }
            }
            Ok(true)
        })
    }

    pub fn create_file(&self, name: &OsStr, perm: u32) -> Result<Self> {
        let file = self.create_with(name, perm, OFlags::empty())?;
        // Asked for at the open, a refusal would come after the file was made.
        fs::fcntl_setfl(&file, OFlags::NOATIME).ok();
        Ok(file)
    }

    /// Saves a call on a [local](super::Filesystem::is_local) filesystem, which gives a file to its maker.
    pub fn create_local_file(&self, name: &OsStr, perm: u32) -> Result<Self> {
        self.create_with(name, perm, OFlags::NOATIME)
    }

    fn create_with(&self, name: &OsStr, perm: u32, flags: OFlags) -> Result<Self> {
        let flags = flags | OFlags::CREATE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
        let fd = call("openat", || fs::openat(self, name, flags, Mode::from_raw_mode(perm)))?;
        Ok(Self::new(fd, Access::Write).reached_from(self))
    }

    /// Creates it if it is missing. Linux then writes to its end, whatever the offset.
    pub fn open_to_append(&self, name: &OsStr) -> Result<Self> {
        let harmless = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let flags = harmless | OFlags::CREATE | OFlags::RDWR | OFlags::APPEND;
        let fd = call("openat", || fs::openat(self, name, flags, Mode::from_raw_mode(0o600)))?;
        Ok(Self::new(fd, Access::Write).reached_from(self))
    }

    pub fn mkdir(&self, name: &OsStr, perm: u32) -> Result<()> {
        call("mkdirat", || fs::mkdirat(self, name, Mode::from_raw_mode(perm)))
    }

    /// Opens the directory `name`, which is first made, for its owner alone, if it is missing.
    pub fn ensure_dir(&self, name: &OsStr) -> Result<Self> {
        self.mkdir(name, 0o700).unless(&[Errno::EXIST])?;
        self.open_dir(name)
    }

    pub fn mknod(&self, name: &OsStr, kind: FileType, perm: u32, rdev: u64) -> Result<()> {
        call("mknodat", || fs::mknodat(self, name, kind, Mode::from_raw_mode(perm), rdev))
    }

    pub fn symlink(&self, name: &OsStr, target: &OsStr) -> Result<()> {
        call("symlinkat", || fs::symlinkat(target, self, name))
    }

    pub fn link(&self, name: &OsStr, new_dir: &Self, new_name: &OsStr) -> Result<()> {
        call("linkat", || fs::linkat(self, name, new_dir, new_name, AtFlags::empty()))
    }

    /// Gives the file that `self` is open on another name.
    pub fn link_self(&self, new_dir: &Self, new_name: &OsStr) -> Result<()> {
        let follow = AtFlags::SYMLINK_FOLLOW;
        call("linkat", || match fs::linkat(self, "", new_dir, new_name, AtFlags::EMPTY_PATH) {
            // Only the slower way is open to everyone.
            Err(Errno::NOENT) => fs::linkat(fs::CWD, self.proc_path(), new_dir, new_name, follow),
            linked => linked,
        })
    }

    pub fn rename(
        &self,
        name: &OsStr,
        new_dir: &Self,
        new_name: &OsStr,
        flags: RenameFlags,
    ) -> Result<()> {
        call("renameat2", || fs::renameat_with(self, name, new_dir, new_name, flags))
    }

    pub fn unlink(&self, name: &OsStr) -> Result<()> {
        call("unlinkat", || fs::unlinkat(self, name, AtFlags::empty()))
    }

    pub fn rmdir(&self, name: &OsStr) -> Result<()> {
        call("unlinkat", || fs::unlinkat(self, name, AtFlags::REMOVEDIR))
    }

    /// Removes `name` and all below it, whatever the depth and the modes.
    pub fn remove_tree(&self, name: &OsStr) -> Result<()> {
        self.remove_tree_but(name, &[])
    }

    /// EBUSY at a mount, or at a directory with one of the `protected` identities. No file is
    /// changed but by unlinking.
    pub fn remove_tree_but(&self, name: &OsStr, protected: &[(u64, u64)]) -> Result<()> {
        self.remove_below(name, protected, None, 0)
    }

    /// What lies too deep moves up into the tree's `top`, which bounds the stack and the
    /// descriptors, and needs no climb through `..`.
    fn remove_below(
        &self,
        name: &OsStr,
        protected: &[(u64, u64)],
        top: Option<&Top>,
        depth: u32,
    ) -> Result<()> {
        const DEEPEST: u32 = 64;
        match self.unlink(name).found() {
            Err(Errno::ISDIR | Errno::PERM) => {}
            other => return other.map(drop),
        }
        // Our own mount may be there, which answers nothing now.
        if !protected.is_empty() && protected.contains(&self.entry(name).stat_cached()?.identity())
        {
            return Err(Errno::BUSY);
        }
        match self.rmdir(name).found() {
            Err(Errno::NOTEMPTY | Errno::EXIST) => {}
            other => return other.map(drop),
        }
        let mut dir = self.open_dir(name)?;
        let stat = dir.stat()?;
        if stat.perm & 0o700 != 0o700 {
            dir.chmod(stat.perm | 0o700).unless(&[Errno::PERM])?;
            dir = self.open_dir(name)?;
        }
        if let Some(top) = top.filter(|_| depth == DEEPEST) {
            let moved = OsString::from(format!(".deep.{}", stat.ino));
            self.rename(name, top.dir, &moved, RenameFlags::empty())?;
            top.moved.borrow_mut().push(moved);
            return Ok(());
        }
        let own = Top { dir: &dir, moved: RefCell::default() };
        let names = dir.entries()?.into_iter().map(|entry| entry.name);
        for entry in names.chain(std::iter::from_fn(|| own.moved.borrow_mut().pop())) {
            dir.remove_below(&entry, protected, top.or(Some(&own)), depth + 1)?;
        }
        self.rmdir(name).found().map(drop)
    }
}

/// The topmost directory of a tree that is being removed, and the names that were moved into it.
struct Top<'a> {
    dir: &'a Handle,
    moved: RefCell<Vec<OsString>>,
}

/// Removes a file, or a directory and all below it. A symlink is removed, not followed.
pub fn remove_tree(path: &Path) -> std::io::Result<()> {
    let name = path.file_name().ok_or(Errno::INVAL)?;
    Ok(Handle::locate(&path.with_file_name("."))?.remove_tree(name)?)
}
