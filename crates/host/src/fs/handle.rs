//! Descriptors, and the attributes that can be set through any of them.

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs::{self, AtFlags, CWD, Gid, Mode, OFlags, Timestamps, Uid};

use super::filesystem::{Filesystem, KnownMount};
use super::{Errno, Result, StatVfs, Timespec, call};

/// What a descriptor was opened for. Each level allows all that the one before does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Path,
    Read,
    Write,
}

impl Access {
    fn flags(self) -> OFlags {
        // NONBLOCK and NOCTTY make it harmless if a layer swaps a file for a FIFO or a terminal.
        let harmless = OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
        match self {
            Self::Path => OFlags::CLOEXEC | OFlags::PATH,
            Self::Read => harmless | OFlags::RDONLY | OFlags::NOATIME,
            Self::Write => harmless | OFlags::RDWR | OFlags::NOATIME,
        }
    }
}

#[derive(Debug)]
pub struct Handle {
    pub(super) fd: OwnedFd,
    pub(super) access: Access,
    /// Whether `getxattrat` and `listxattrat` may be tried. What is opened from here inherits this,
    /// and the next.
    pub(super) tries_xattrat: AtomicBool,
    pub(super) known_mount: KnownMount,
}

/// A file that can be examined without opening it.
#[derive(Clone, Copy, Debug)]
pub enum Place<'a> {
    Open(&'a Handle),
    Entry(&'a Handle, &'a OsStr),
}

impl<'a> Place<'a> {
    pub fn parts(self) -> (&'a Handle, Option<&'a OsStr>) {
        match self {
            Self::Open(handle) => (handle, None),
            Self::Entry(dir, name) => (dir, Some(name)),
        }
    }

    pub fn open(self, access: Access) -> Result<Handle> {
        let opened = match self {
            Self::Open(handle) => Handle::open(CWD, &handle.proc_path(), access, OFlags::empty()),
            Self::Entry(dir, name) => Handle::open(dir, name.as_ref(), access, OFlags::NOFOLLOW),
        };
        Ok(opened?.reached_from(self.parts().0))
    }

    /// The file's path, as far as it is known, for a log line.
    pub fn describe(self) -> PathBuf {
        let (handle, name) = self.parts();
        let path = std::fs::read_link(handle.proc_path()).unwrap_or_else(|_| "?".into());
        path.iter().chain(name).collect()
    }

    pub fn read_link(self) -> Result<OsString> {
        let (handle, name) = self.parts();
        let target =
            call("readlinkat", || fs::readlinkat(handle, name.unwrap_or_default(), Vec::new()))?;
        Ok(OsString::from_vec(target.into_bytes()))
    }
}

impl Handle {
    pub(super) fn new(fd: OwnedFd, access: Access) -> Self {
        Self { fd, access, tries_xattrat: true.into(), known_mount: KnownMount::default() }
    }

    pub(super) fn reached_from(self, other: &Self) -> Self {
        let tries_xattrat = other.tries_xattrat.load(Relaxed).into();
        Self { tries_xattrat, known_mount: other.known_mount.clone(), ..self }
    }

    pub fn allow_xattrat(&self, is_allowed: bool) {
        self.tries_xattrat.store(is_allowed, Relaxed);
    }

    fn open(dir: impl AsFd, path: &Path, access: Access, extra: OFlags) -> Result<Self> {
        let open = |flags| call("openat", || fs::openat(&dir, path, flags, Mode::empty()));
        let flags = access.flags() | extra;
        // Only a file's owner may ask for NOATIME.
        let fd = match open(flags) {
            Err(Errno::PERM) => open(flags - OFlags::NOATIME),
            other => other,
        }?;
        Ok(Self::new(fd, access))
    }

    fn open_dir_with(dir: impl AsFd, path: &Path, extra: OFlags) -> Result<Self> {
        let extra = extra | OFlags::DIRECTORY;
        match Self::open(&dir, path, Access::Read, extra) {
            Err(Errno::ACCESS) => Self::open(&dir, path, Access::Path, extra),
            other => other,
        }
    }

    /// Opens a directory that the user named. This alone follows symlinks.
    pub fn open_root(path: &Path) -> Result<Self> {
        Self::open_dir_with(CWD, path, OFlags::empty())
    }

    /// Like [`Self::open_root`], but asks nothing of the filesystem that `path` names.
    pub fn locate(path: &Path) -> Result<Self> {
        Self::open(CWD, path, Access::Path, OFlags::empty())
    }

    /// Opens a directory or a regular file that the user named. ENOTDIR for any other type, which
    /// is never opened.
    pub fn open_root_or_file(path: &Path) -> Result<Self> {
        match Self::open_root(path) {
            Err(Errno::NOTDIR) => {
                let found = Self::locate(path)?;
                let is_file = found.stat()?.is_file();
                if is_file { found.place().open(Access::Read) } else { Err(Errno::NOTDIR) }
            }
            opened => opened,
        }
    }

    /// Takes over a descriptor that was opened elsewhere, such as by the last server.
    pub fn adopt(fd: OwnedFd) -> Result<Self> {
        let access = match fs::fcntl_getfl(&fd)? {
            flags if flags.contains(OFlags::PATH) => Access::Path,
            flags if flags.contains(OFlags::RDWR) => Access::Write,
            _ => Access::Read,
        };
        Ok(Self::new(fd, access))
    }

    /// For reading where that is allowed, else just as a starting point.
    pub fn open_dir(&self, name: &OsStr) -> Result<Self> {
        Ok(Self::open_dir_with(self, name.as_ref(), OFlags::NOFOLLOW)?.reached_from(self))
    }

    /// Whether `path`, within this directory's mount, could be opened and closed without error.
    pub fn reopen_beneath(&self, path: &Path) -> bool {
        let flags = Access::Read.flags() - OFlags::NOATIME;
        let within = fs::ResolveFlags::NO_SYMLINKS | fs::ResolveFlags::NO_XDEV;
        let file = fs::openat2(self, path, flags, Mode::empty(), within);
        file.is_ok_and(|file| nix::unistd::close(file).is_ok())
    }

    /// Only for the root of our own FUSE mount, where syncfs reaches no disk.
    pub fn queue_dirty_pages(&self) -> Result<()> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        fs::syncfs(fs::openat(self, ".", flags, Mode::empty())?)
    }

    /// Lets go of the file, although others still have this handle. Their calls fail from now on.
    pub fn disconnect(&self) -> Result<()> {
        crate::sys::disconnect(self.as_fd())
    }

    /// Fails as adding an entry to this directory would for lack of rights.
    pub fn check_writable(&self) -> Result<()> {
        let rights = fs::Access::WRITE_OK | fs::Access::EXEC_OK;
        call("faccessat", || fs::accessat(self, ".", rights, AtFlags::EACCESS))
    }

    pub fn access(&self) -> Access {
        self.access
    }

    pub fn place(&self) -> Place<'_> {
        Place::Open(self)
    }

    pub fn entry<'a>(&'a self, name: &'a OsStr) -> Place<'a> {
        Place::Entry(self, name)
    }

    pub fn at<'a>(&'a self, entry: Option<&'a OsStr>) -> Place<'a> {
        entry.map_or(self.place(), |name| self.entry(name))
    }

    /// Reaches the very inode, even a symlink or one without a name.
    pub(super) fn proc_path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd()).into()
    }

    pub fn chmod(&self, perm: u32) -> Result<()> {
        let mode = Mode::from_raw_mode(perm);
        call("chmod", || match self.access {
            Access::Path => fs::chmod(self.proc_path(), mode),
            _ => fs::fchmod(self, mode),
        })
    }

    pub fn chown(&self, uid: Option<u32>, gid: Option<u32>) -> Result<()> {
        if uid == Some(u32::MAX) || gid == Some(u32::MAX) {
            return Err(Errno::INVAL);
        }
        let (uid, gid) = (uid.map(Uid::from_raw), gid.map(Gid::from_raw));
        call("chown", || fs::chownat(self, "", uid, gid, AtFlags::EMPTY_PATH))
    }

    pub fn set_times(&self, atime: Timespec, mtime: Timespec) -> Result<()> {
        let times = Timestamps { last_access: atime, last_modification: mtime };
        call("utimensat", || match self.access {
            Access::Path => fs::utimensat(self, "", &times, AtFlags::EMPTY_PATH),
            _ => fs::futimens(self, &times),
        })
    }

    pub fn statvfs(&self) -> Result<StatVfs> {
        call("fstatfs", || fs::fstatvfs(self))
    }

    pub fn filesystem(&self) -> Result<Filesystem> {
        call("fstatfs", || fs::fstatfs(self)).map(|found| Filesystem::of_magic(found.f_type as u32))
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
