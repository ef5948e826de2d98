//! The options that go to the kernel with the mount, rather than to the overlay.

use std::ffi::{OsStr, OsString};

use nix::mount::MsFlags;

#[derive(Clone, Debug)]
pub(crate) struct MountFlags {
    /// `None` unless the user has named one.
    pub source: Option<OsString>,
    /// Switched on by name.
    set: MsFlags,
    /// Switched off by name, which overrides a default.
    cleared: MsFlags,
    /// `None` is everyone for uid 0, and the owner for others.
    pub access: Option<Access>,
    pub max_read: Option<u32>,
    /// SELinux's options, as name and label.
    pub contexts: Vec<(&'static str, String)>,
}

/// Who may enter the mount. File permissions apply on top of this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    OwnerAndRoot,
    Everyone,
}

impl Default for MountFlags {
    fn default() -> Self {
        let (set, cleared) = (MsFlags::empty(), MsFlags::empty());
        Self { source: None, set, cleared, access: None, max_read: None, contexts: Vec::new() }
    }
}

impl MountFlags {
    pub(super) const ATIME: MsFlags =
        MsFlags::MS_NOATIME.union(MsFlags::MS_RELATIME).union(MsFlags::MS_STRICTATIME);
    pub const NOSYMFOLLOW: MsFlags = MsFlags::from_bits_retain(libc::MS_NOSYMFOLLOW);

    pub(super) fn switch(&mut self, flags: MsFlags, on: bool) {
        self.set.set(flags, on);
        self.cleared.set(flags, !on);
    }

    pub fn source(&self) -> &OsStr {
        self.source.as_deref().unwrap_or(OsStr::new("tricklefs"))
    }

    /// Whether the kernel has to let in others than the owner. The server may sort them out further.
    pub fn allows_others(&self, as_root: bool) -> bool {
        match self.access {
            None => as_root,
            Some(Access::OwnerAndRoot) => !as_root,
            Some(Access::Everyone) => true,
        }
    }

    pub fn asks_for_atime(&self) -> bool {
        self.set.intersects(MsFlags::MS_RELATIME | MsFlags::MS_STRICTATIME)
    }

    pub fn is_synchronous(&self) -> bool {
        self.set.contains(MsFlags::MS_SYNCHRONOUS)
    }

    /// The flags for mount(2), defaults included.
    pub fn bits(&self, as_root: bool) -> MsFlags {
        let mut defaults = MsFlags::MS_NOATIME | MsFlags::MS_NODEV;
        defaults.set(MsFlags::MS_NOSUID, !as_root);
        defaults.difference(self.cleared).union(self.set)
    }
}
