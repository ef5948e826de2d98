//! Which kind of filesystem a file is on. A layer may have others mounted inside it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs;

use super::{Access, Handle, Place, Result, Stat, call};

/// The kinds of filesystem that need different treatment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filesystem {
    Ext4,
    Xfs,
    Btrfs,
    Memory,
    Overlay,
    /// Served by a daemon or another machine, so that cached attributes may be stale.
    Remote,
    Other,
}

impl Filesystem {
    const ALL: [Self; 7] = [
        Self::Ext4,
        Self::Xfs,
        Self::Btrfs,
        Self::Memory,
        Self::Overlay,
        Self::Remote,
        Self::Other,
    ];

    /// Whether a call may go to a daemon or another machine. An overlay passes calls on to its layers.
    pub fn may_be_served(self) -> bool {
        matches!(self, Self::Remote | Self::Overlay)
    }
}

/// The id of a mount that a handle is on or was reached from, with its kind of filesystem.
#[derive(Debug, Default)]
pub(super) struct KnownMount(AtomicU64);

impl KnownMount {
    pub fn get(&self, mount: u64) -> Option<Filesystem> {
        let known = self.0.load(Relaxed).checked_sub(1).filter(|known| known >> 8 == mount)?;
        Some(Filesystem::ALL[known as u8 as usize])
    }

    fn set(&self, mount: u64, filesystem: Filesystem) {
        self.0.store((mount << 8 | filesystem as u64) + 1, Relaxed);
    }
}

impl Clone for KnownMount {
    fn clone(&self) -> Self {
        Self(self.0.load(Relaxed).into())
    }
}

impl Handle {
    pub fn filesystem(&self) -> Result<Filesystem> {
        const REMOTE: [u32; 6] =
            [0x6573_5546, 0x6969, 0x0102_1997, 0xff53_4d42, 0xfe53_4d42, 0x00c3_6400];
        Ok(match call("fstatfs", || fs::fstatfs(self))?.f_type as u32 {
            0xef53 => Filesystem::Ext4,
            0x5846_5342 => Filesystem::Xfs,
            0x9123_683e => Filesystem::Btrfs,
            0x0102_1994 | 0x8584_58f6 => Filesystem::Memory,
            0x794c_7630 => Filesystem::Overlay,
            // FUSE, NFS, 9p, CIFS, SMB2 and Ceph.
            magic if REMOTE.contains(&magic) => Filesystem::Remote,
            _ => Filesystem::Other,
        })
    }
}

impl Place<'_> {
    /// The filesystem of this file, which has `stat`. That takes a call only on entering a mount.
    pub fn filesystem(self, stat: &Stat) -> Result<Filesystem> {
        let (handle, name) = self.parts();
        match handle.known_mount.get(stat.mount) {
            Some(known) => Ok(known),
            None if name.is_some() && stat.is_mountpoint => self.open(Access::Path)?.filesystem(),
            None => handle.filesystem().inspect(|&it| handle.known_mount.set(stat.mount, it)),
        }
    }
}
