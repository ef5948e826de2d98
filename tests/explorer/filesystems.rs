//! The filesystems under the upper directory.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;

use host::fs::Handle;
use nix::mount::{MsFlags, mount};

use super::device::Device;
use super::log::Image;
use crate::harness::{eventually, require_tool};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Filesystem {
    Ext4Ordered,
    Ext4Writeback,
    Ext4NoJournal,
    Xfs,
    Btrfs,
}

use Filesystem::*;

impl Filesystem {
    pub const ALL: [Self; 5] = [Ext4Ordered, Ext4Writeback, Ext4NoJournal, Xfs, Btrfs];

    /// The type, the arguments of its mkfs, and its mount options.
    fn recipe(self) -> (&'static str, &'static str, &'static str) {
        const JOURNALLED: &str = "-b4096 -N256 -Jsize=4 -Enodiscard,lazy_itable_init=0";
        match self {
            Ext4Ordered => ("ext4", JOURNALLED, "commit=600,data=ordered"),
            Ext4Writeback => ("ext4", JOURNALLED, "commit=600,data=writeback"),
            Ext4NoJournal => (
                "ext4",
                "-b4096 -N256 -O^has_journal,^resize_inode -Enodiscard,lazy_itable_init=0",
                "",
            ),
            Xfs => ("xfs", "-K -dagcount=2", ""),
            Btrfs => ("btrfs", "-K -msingle", "commit=300,nodiscard"),
        }
    }

    /// Copying on write is as good as one.
    pub fn has_journal(self) -> bool {
        self != Ext4NoJournal
    }

    pub fn require_tools(self) {
        require_tool(&format!("mkfs.{}", self.recipe().0));
    }

    pub fn make(self, device: &Device) -> Image {
        let (kind, arguments, _) = self.recipe();
        device.load(Image::new());
        let mut mkfs = Command::new(format!("mkfs.{kind}"));
        mkfs.arg("-q").args(arguments.split(' ')).arg(&device.path);
        // A child of another worker may hold the device for a moment.
        eventually("mkfs gets the device", || mkfs.status().unwrap().success());
        device.sync().unwrap();
        device.image()
    }

    /// Does what a machine does with this filesystem when it starts after a crash.
    pub fn repair(self, device: &Device) -> Result<(), String> {
        if self.has_journal() {
            return Ok(());
        }
        // A second pass mends what the first one's repairs leave.
        for _ in 0..3 {
            let output = Command::new("e2fsck").arg("-fy").arg(&device.path).output().unwrap();
            if output.status.success() {
                return Ok(());
            }
        }
        Err("e2fsck cannot repair the filesystem".to_owned())
    }

    pub fn mount(self, device: &Device, mountpoint: &Path) -> Result<(), String> {
        let (kind, _, options) = self.recipe();
        let mut mounted = Ok(());
        // A child of another worker may hold the device for a moment, which says nothing of its content.
        eventually("the device is free", || {
            let flags = MsFlags::MS_NOATIME;
            mounted = mount(Some(&device.path), mountpoint, Some(kind), flags, Some(options));
            mounted != Err(nix::errno::Errno::EBUSY)
        });
        mounted.map_err(|errno| format!("the filesystem does not mount: {errno}"))
    }

    /// Brings metadata to the disk ahead of data, as a timer or a neighbour's fsync may at any time.
    pub fn commit(self, device: &Device, mountpoint: &Path) -> io::Result<()> {
        match self {
            Ext4NoJournal => device.sync(),
            Btrfs => Ok(Handle::open_root(mountpoint)?.commit_btrfs_transaction()?),
            Ext4Ordered | Ext4Writeback | Xfs => {
                let path = mountpoint.join("neighbour");
                let mut file = File::options().append(true).create(true).open(path)?;
                file.write_all(b"x")?;
                file.sync_all()
            }
        }
    }
}
