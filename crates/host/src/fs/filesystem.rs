//! Which kind of filesystem a file is on. A layer may have others mounted inside it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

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

    pub(super) fn of_magic(magic: u32) -> Self {
        const REMOTE: [u32; 6] =
            [0x6573_5546, 0x6969, 0x0102_1997, 0xff53_4d42, 0xfe53_4d42, 0x00c3_6400];
        match magic {
            0xef53 => Self::Ext4,
            0x5846_5342 => Self::Xfs,
            0x9123_683e => Self::Btrfs,
            0x0102_1994 | 0x8584_58f6 => Self::Memory,
            0x794c_7630 => Self::Overlay,
            // FUSE, NFS, 9p, CIFS, SMB2 and Ceph.
            magic if REMOTE.contains(&magic) => Self::Remote,
            _ => Self::Other,
        }
    }

    /// Whether this kernel alone keeps the files, and does so in the ways that we have tested.
    pub fn is_local(self) -> bool {
        matches!(self, Self::Ext4 | Self::Xfs | Self::Btrfs | Self::Memory)
    }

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

    pub fn set(&self, mount: u64, filesystem: Filesystem) {
        self.0.store((mount << 8 | filesystem as u64) + 1, Relaxed);
    }
}

impl Clone for KnownMount {
    fn clone(&self) -> Self {
        Self(self.0.load(Relaxed).into())
    }
}
