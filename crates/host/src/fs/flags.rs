//! Inode flags, as `lsattr` and `chattr` know them.

pub use rustix::fs::IFlags as InodeFlags;
use rustix::fs::{self, Mode, OFlags};

use super::{Access, Handle, Result, call};

impl Handle {
    pub fn inode_flags(&self) -> Result<InodeFlags> {
        call("getflags", || fs::ioctl_getflags(self))
    }

    pub fn set_inode_flags(&self, flags: InodeFlags) -> Result<()> {
        call("setflags", || fs::ioctl_setflags(self, flags))
    }

    /// The only way to open an append-only file for writing. Each write ignores its offset.
    pub fn reopen_to_append(&self) -> Result<Self> {
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CLOEXEC;
        let fd = call("openat", || fs::open(self.proc_path(), flags, Mode::empty()))?;
        Ok(Self::new(fd, Access::Write).reached_from(self))
    }
}
