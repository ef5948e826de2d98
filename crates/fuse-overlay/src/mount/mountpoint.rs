//! Finding and unmounting a mount, without asking its daemon anything: it may be dead or stopped.

use std::io;
use std::path::{Path, PathBuf};

use host::{Error, Result, ensure, failure, mount_table};
use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use rustix::fs::{AtFlags, CWD, Statx, StatxAttributes, StatxFlags, makedev, statx};

use super::fusermount::{self, BUSY_REMEDY};
use super::prompt;
use crate::fuse::Root;
use crate::sys::Handle;

/// A directory, and the filesystem that was mounted there when it was looked at.
#[derive(Clone, Debug)]
pub struct Mountpoint {
    pub(crate) path: PathBuf,
    pub(crate) device_number: u64,
}

impl Mountpoint {
    /// Looks at whatever is mounted at `path`. This works on a mount whose daemon is gone.
    pub fn find(path: impl AsRef<Path>) -> Result<Self> {
        let given = path.as_ref();
        let path = resolve(given).map_err(|error| unreachable(given, error))?;
        let found = glance(&path)?;
        ensure!(
            found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
            NotFound,
            "nothing is mounted on {}",
            given.display()
        );
        Ok(Self { path, device_number: device_number(&found) })
    }

    pub(super) fn at(path: PathBuf) -> Result<Self> {
        Ok(Self { device_number: device_number(&glance(&path)?), path })
    }

    /// The absolute path, free of symlinks.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The filesystem's `st_dev`, which is the same in every namespace.
    pub fn device_number(&self) -> u64 {
        self.device_number
    }

    /// Unmounts the filesystem. Fails if it is in use, or no longer the one at this path.
    pub fn unmount(&self) -> Result<()> {
        self.confirm().and_then(|()| unmount(&self.path, MntFlags::empty()))
    }

    /// The same as [`unmount`](Self::unmount), but lazily, so that it works on a mount in use.
    pub fn detach(&self) -> Result<()> {
        self.confirm().and_then(|()| detach(&self.path))
    }

    /// Like [`unmount`](Self::unmount), or with `lazy` like [`detach`](Self::detach), but takes no longer
    /// for a mount of which the kernel has cached much.
    ///
    /// A child process is left to free that. Nobody reaps it, so this is for a program that exits soon.
    pub fn unmount_promptly(&self, lazy: bool) -> Result<()> {
        // A look at the path itself could make the mount busy.
        let is_it =
            |it: &&mount_table::Entry| it.device == self.device_number && it.path == self.path;
        let count = || mount_table::read().map(|table| table.iter().filter(is_it).count()).ok();
        let before = count();
        self.unmount_until(lazy, || count().is_some_and(|now| Some(now) < before))
    }

    /// Waits for the child process only until `is_gone`.
    pub(super) fn unmount_until(&self, lazy: bool, is_gone: impl Fn() -> bool) -> Result<()> {
        self.confirm()?;
        match prompt::unmount(&self.path, lazy, is_gone) {
            true => Ok(()),
            false if lazy => self.detach(),
            false => self.unmount(),
        }
    }

    /// Where the filesystem is now, if the mount or a directory above it has been moved.
    pub(super) fn follow(&self, root: Root) -> Self {
        let device_number = self.device_number;
        let table = self.confirm().err().and_then(|_| mount_table::read().ok());
        // Any other mount of it is a user's own, of a directory within.
        let shown = Path::new("/").join(if root == Root::Subdirectory { Root::NAME } else { "" });
        let is_it =
            |entry: &mount_table::Entry| entry.device == device_number && entry.root == shown;
        let moved = table.into_iter().flatten().find(is_it);
        moved.map_or_else(|| self.clone(), |entry| Self { path: entry.path, device_number })
    }

    fn confirm(&self) -> Result<()> {
        if device_number(&glance(&self.path)?) == self.device_number {
            return Ok(());
        }
        let path = self.path.display();
        Err(failure!(NotFound, "the mount at {path} has been detached, moved or covered"))
    }
}

/// Checks a directory that is about to be mounted on, and returns its absolute path.
pub(super) fn prepare(given: &Path) -> Result<PathBuf> {
    let shown = given.display();
    let checked = resolve(given).and_then(|path| {
        if Handle::locate(&path)?.stat()?.is_dir() { Ok(path) } else { Err(Errno::ENOTDIR.into()) }
    });
    checked.map_err(|cause| {
        let errno = cause.raw_os_error().map(Errno::from_raw);
        let error = Error::io(format!("cannot use the mountpoint {shown}"), cause);
        match errno {
            Some(Errno::ENOENT) => error.remedy("create the directory first"),
            Some(Errno::ENOTCONN | Errno::ECONNABORTED) => {
                error.remedy(format!("a dead mount is in the way: run `tricklefs unmount {shown}`"))
            }
            _ => error,
        }
    })
}

pub(super) fn detach(path: &Path) -> Result<()> {
    unmount(path, MntFlags::MNT_DETACH)
}

fn unmount(path: &Path, flags: MntFlags) -> Result<()> {
    let failure = |errno| Error::io(format!("cannot unmount {}", path.display()), errno);
    match umount2(path, flags | MntFlags::UMOUNT_NOFOLLOW) {
        Ok(()) => Ok(()),
        Err(Errno::EPERM) => fusermount::unmount(path, flags.contains(MntFlags::MNT_DETACH)),
        Err(Errno::EBUSY) => Err(failure(Errno::EBUSY).remedy(BUSY_REMEDY)),
        Err(Errno::EINVAL) => Err(failure!(InvalidInput,
            "cannot unmount {}: it is not a mountpoint, or belongs to an outer namespace",
            path.display(); "`tricklefs status` lists the mounts")),
        Err(errno) => Err(failure(errno)),
    }
}

/// Asking for no attribute keeps FUSE from sending a request, and from checking who asks.
fn glance(path: &Path) -> Result<Statx> {
    statx(CWD, path, AtFlags::STATX_DONT_SYNC | AtFlags::NO_AUTOMOUNT, StatxFlags::empty())
        .map_err(|errno| unreachable(path, errno.into()))
}

fn device_number(found: &Statx) -> u64 {
    makedev(found.stx_dev_major, found.stx_dev_minor)
}

fn resolve(path: &Path) -> io::Result<PathBuf> {
    // After a trailing slash or dot, realpath(3) would look inside the mount.
    path.components().collect::<PathBuf>().canonicalize()
}

fn unreachable(path: &Path, cause: io::Error) -> Error {
    Error::io(format!("cannot reach {}", path.display()), cause)
}
