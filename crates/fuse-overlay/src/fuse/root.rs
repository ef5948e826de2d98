//! Where in the FUSE filesystem the overlay's root directory is.
//!
//! The kernel does not cache the ACL of a FUSE filesystem's own root. All but its owner would pay a
//! request for each path that leads through it, which in a container is every absolute one.

use std::path::{Path, PathBuf};

use fuser::INodeNo;

use crate::ino::ROOT;

/// The spare ids count up from 2^63, and never get this far.
const SUBDIRECTORY: INodeNo = INodeNo(u64::MAX - 1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Root {
    Top,
    /// The overlay's root is [`Root::NAME`] in the filesystem's own root, which is not mounted anywhere.
    Subdirectory,
}

impl Root {
    pub const NAME: &str = "merged";

    /// `path` starts at the filesystem's own root, as in the mount table.
    pub fn path_in_tree(self, path: &Path) -> Option<PathBuf> {
        let top = Path::new("/").join(if self == Self::Top { "" } else { Self::NAME });
        Some(Path::new("/").iter().chain(path.strip_prefix(top).ok()?).collect())
    }

    /// The node that the kernel means.
    pub fn node_id(id: INodeNo) -> u64 {
        if id == SUBDIRECTORY { ROOT } else { id.0 }
    }

    /// What the kernel calls the node.
    pub fn kernel_id(self, id: u64) -> INodeNo {
        if self == Self::Subdirectory && id == ROOT { SUBDIRECTORY } else { INodeNo(id) }
    }

    /// Whether this is the directory above the overlay's root. Only mounting looks into that.
    pub fn is_above(self, id: INodeNo) -> bool {
        self == Self::Subdirectory && id == INodeNo::ROOT
    }
}
