//! What a filesystem promises about the order in which changes reach its disk.
//!
//! The promise depends on the type and on the mount options. What is not known to be safe gets an fsync.

use layer::Layer;

use crate::options::{Feature, Options};
use crate::sys::{Filesystem, mount_options};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Guarantee {
    /// None is needed: the mount is volatile, or the filesystem is in memory.
    Volatile,
    /// Metadata reaches the disk in order, and after the data that was written before it. A block
    /// that was never written reads as a hole. So data need only be written, and records work.
    Journal,
    /// btrfs. A transaction is like the journal, but an fsync takes a short cut: that of a directory
    /// brings new names to the disk with their xattrs, and without their data. So records work once
    /// they are on the disk themselves, and data that no record covers needs an fsync.
    Transactions,
    /// Metadata reaches the disk in order, but data is safe only after an fsync.
    OrderedMetadata,
    /// Nothing is in order. Each step that another depends on is fsynced first.
    Unordered,
}

impl Guarantee {
    /// What a mount with these options relies on.
    pub(super) fn chosen(options: &Options, upper: &Layer) -> Self {
        if options.volatile { Self::Volatile } else { Self::of_upper(options, upper) }
    }

    /// What the upper's filesystem promises, whether or not the mount is volatile.
    pub fn of_upper(options: &Options, upper: &Layer) -> Self {
        match () {
            () if !options.allows(Feature::OrderedJournal) => Self::Unordered,
            #[cfg(test)]
            () if options.overrides.transactions => Self::Transactions,
            #[cfg(test)]
            () if options.overrides.journal => Self::Journal,
            () => Self::of(upper.filesystem, upper.root_stat.dev),
        }
    }

    pub fn of(filesystem: Filesystem, device: u64) -> Self {
        match filesystem {
            Filesystem::Memory => Self::Volatile,
            Filesystem::Ext4 => Self::of_ext4(mount_options::of_journalled_ext4(device)),
            Filesystem::Xfs => Self::of_xfs(mount_options::in_mount_table(device)),
            Filesystem::Btrfs => Self::Transactions,
            Filesystem::Overlay | Filesystem::Remote | Filesystem::Other => Self::Unordered,
        }
    }

    fn of_ext4(options: Option<Vec<String>>) -> Self {
        let Some(options) = options else { return Self::Unordered };
        // Without dioread_nolock, a block whose write has failed passes for data.
        let needed = ["data=ordered", "dioread_nolock"];
        match needed.iter().all(|needed| options.iter().any(|option| option == needed)) {
            true => Self::Journal,
            false => Self::OrderedMetadata,
        }
    }

    fn of_xfs(options: Option<Vec<String>>) -> Self {
        // Committing the log is known to flush only the device that holds it.
        let is_device =
            |option: &String| ["logdev=", "rtdev="].iter().any(|it| option.starts_with(it));
        match options.is_some_and(|options| !options.iter().any(is_device)) {
            true => Self::Journal,
            false => Self::OrderedMetadata,
        }
    }

    /// Whether recovery can tell that a file lacks some of its data.
    pub(super) fn allows_records(self) -> bool {
        matches!(self, Self::Journal | Self::Transactions)
    }

    /// The word for it in `status`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Volatile => "none",
            Self::Journal => "journal",
            Self::Transactions => "transactions",
            Self::OrderedMetadata | Self::Unordered => "fsync",
        }
    }
}
