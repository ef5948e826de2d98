//! Extended attributes, under the names that they are stored by.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::fs;

use super::{Access, Errno, Handle, Place, Result, ResultExt, XattrFlags, call};
use crate::sys;

/// Whether this process can make the `*xattrat` calls of Linux 6.13. Without them, the xattrs of an
/// entry are read through /proc.
static HAS_XATTRAT: AtomicBool = AtomicBool::new(true);

impl Place<'_> {
    /// `None` if the file has no such xattr, or cannot have any.
    pub fn xattr(self, name: &OsStr) -> Result<Option<Vec<u8>>> {
        fetch("getxattr", |buffer| match self {
            Self::Open(handle) if handle.access > Access::Path => {
                fs::fgetxattr(handle, name, buffer)
            }
            Self::Open(handle) => fs::getxattr(handle.proc_path(), name, buffer),
            Self::Entry(dir, entry) => dir
                .try_at_call(|| sys::getxattrat(dir.as_fd(), entry, name, buffer))
                .unwrap_or_else(|| fs::lgetxattr(dir.proc_path().join(entry), name, buffer)),
        })
        .unless(&[Errno::NODATA, Errno::OPNOTSUPP])
    }

    pub fn xattr_names(self) -> Result<Vec<OsString>> {
        let packed = fetch("listxattr", |buffer| match self {
            Self::Open(handle) if handle.access > Access::Path => fs::flistxattr(handle, buffer),
            Self::Open(handle) => fs::listxattr(handle.proc_path(), buffer),
            Self::Entry(dir, entry) => dir
                .try_at_call(|| sys::listxattrat(dir.as_fd(), entry, buffer))
                .unwrap_or_else(|| fs::llistxattr(dir.proc_path().join(entry), buffer)),
        });
        let packed = packed.unless(&[Errno::OPNOTSUPP])?.unwrap_or_default();
        let names = packed.split(|&byte| byte == 0).filter(|name| !name.is_empty());
        Ok(names.map(|name| OsStr::from_bytes(name).into()).collect())
    }
}

impl Handle {
    fn try_at_call(&self, run: impl FnOnce() -> Result<usize>) -> Option<Result<usize>> {
        let outcome = (self.tries_xattrat.load(Relaxed) && HAS_XATTRAT.load(Relaxed)).then(run)?;
        // Seccomp filters answer a call that they do not know with either error.
        if matches!(outcome, Err(Errno::NOSYS | Errno::PERM)) {
            HAS_XATTRAT.store(false, Relaxed);
            return None;
        }
        Some(outcome)
    }

    /// Whether the filesystem has xattrs in the namespace of `name`. It writes nothing.
    pub fn supports_xattr(&self, name: &OsStr) -> bool {
        let size = call("getxattr", || rustix::fs::fgetxattr(self, name, &mut [0_u8; 0]));
        matches!(size, Ok(_) | Err(Errno::NODATA))
    }

    pub fn set_xattr(&self, name: &OsStr, value: &[u8], flags: XattrFlags) -> Result<()> {
        call("setxattr", || match self.access {
            Access::Path => fs::setxattr(self.proc_path(), name, value, flags),
            _ => fs::fsetxattr(self, name, value, flags),
        })
    }

    pub fn remove_xattr(&self, name: &OsStr) -> Result<()> {
        call("removexattr", || match self.access {
            Access::Path => fs::removexattr(self.proc_path(), name),
            _ => fs::fremovexattr(self, name),
        })
    }
}

/// Tries a buffer that nearly always suffices, then the largest that Linux allows.
fn fetch(name: &'static str, read: impl Fn(&mut [u8]) -> Result<usize>) -> Result<Vec<u8>> {
    let into = |buffer: &mut [u8]| call(name, || read(buffer)).map(|size| buffer[..size].to_vec());
    match into(&mut [0; 256]) {
        Err(Errno::RANGE) => into(&mut vec![0; 64 * 1024]),
        other => other,
    }
}

/// Takes from a new directory what its parent has passed on: ACLs, a group and the setgid bit.
/// What the filesystem cannot change, it has not passed on either.
pub fn disinherit(dir: &std::path::Path) {
    use std::os::unix::fs::MetadataExt;
    for acl in ["system.posix_acl_default", "system.posix_acl_access"] {
        rustix::fs::removexattr(dir, acl).ok();
    }
    if let Ok(found) = dir.metadata()
        && found.mode() & libc::S_ISGID != 0
    {
        rustix::fs::chown(dir, None, Some(rustix::process::getegid())).ok();
        rustix::fs::chmod(dir, rustix::fs::Mode::from_raw_mode(found.mode() & 0o777)).ok();
    }
}
