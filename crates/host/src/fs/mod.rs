//! Every system call that the core makes on a layer.
//!
//! Calls are relative to a descriptor, take a single name and never follow a symlink.

mod btrfs;
mod entries;
#[cfg(feature = "faults")]
pub mod fault;
mod file;
mod filesystem;
mod flags;
mod handle;
mod holes;
mod locks;
pub mod mount_options;
mod read_only;
mod stat;
mod xattr;

pub use entries::{RawEntry, remove_tree};
pub use filesystem::Filesystem;
pub use flags::InodeFlags;
pub use handle::{Access, Handle, Place};
pub use holes::{bytes_in, data_ranges};
pub use read_only::ReadOnlyMounts;
pub use rustix::fs::{FileType, RenameFlags, SeekFrom, StatVfs, Timespec, XattrFlags};
pub use rustix::io::Errno;
pub use stat::{
    SETGID, SETUID, STICKY, Stat, TIME_NOW, TIME_UNCHANGED, from_nanoseconds, has_changed_since,
    nanoseconds, now, timespec,
};

pub use xattr::disinherit;

pub use crate::sys::{Extent, clone_mount_read_only};

pub type Result<T> = std::result::Result<T, Errno>;

/// One component of a path, cheap to clone.
pub type Name = std::sync::Arc<std::ffi::OsStr>;

pub const NAME_MAX: usize = 255;

/// The errors of a full disk and of a full quota.
pub const NO_ROOM: &[Errno] = &[Errno::NOSPC, Errno::DQUOT];
/// The errors of a machine that is short of memory or descriptors for the moment.
pub const SHORTAGE: &[Errno] =
    &[Errno::NOMEM, Errno::MFILE, Errno::NFILE, Errno::AGAIN, Errno::NOBUFS];
/// The errors of an entry that was removed after its directory was listed.
pub const VANISHED: &[Errno] = &[Errno::NOENT, Errno::STALE];
/// The errors of a path that no longer leads to what it did.
pub const GONE: &[Errno] = &[Errno::NOENT, Errno::NOTDIR, Errno::LOOP];

/// Makes one call, again if a signal interrupts it. Tests count and fail calls here.
fn call<T>(_name: &'static str, run: impl FnMut() -> Result<T>) -> Result<T> {
    #[cfg(feature = "faults")]
    fault::before(_name)?;
    rustix::io::retry_on_intr(run)
}

pub trait ResultExt<T> {
    /// `None` for any of the `expected` errors.
    fn unless(self, expected: &[Errno]) -> Result<Option<T>>;

    /// Logs any error but a [`SHORTAGE`], for a step that is worth another try after one.
    fn or_log_unless_short(self, doing: &str) -> Result<Option<T>>;

    /// `None` where the name does not exist.
    fn found(self) -> Result<Option<T>>
    where
        Self: Sized,
    {
        self.unless(&[Errno::NOENT])
    }
}

impl<T> ResultExt<T> for Result<T> {
    fn unless(self, expected: &[Errno]) -> Result<Option<T>> {
        match self {
            Ok(value) => Ok(Some(value)),
            Err(errno) if expected.contains(&errno) => Ok(None),
            Err(errno) => Err(errno),
        }
    }

    fn or_log_unless_short(self, doing: &str) -> Result<Option<T>> {
        match self {
            Err(errno) if SHORTAGE.contains(&errno) => Err(errno),
            other => Ok(crate::OrLog::or_log(other, doing)),
        }
    }
}

pub fn errno_of(error: &std::io::Error) -> Errno {
    Errno::from_io_error(error).unwrap_or(Errno::IO)
}
