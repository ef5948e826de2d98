//! What the xattrs in a tar mean to an overlay.

use host::fs::{FileType, NAME_MAX};
use layer::format::names::{ACCESS_ACL, DEFAULT_ACL, SECURITY_LABEL};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// A directory that was packed. Its markers mean what they did there.
    Plain,
    /// A layer of an image, in which only names can be markers.
    Image,
}

/// The xattrs with which overlays record owners.
const RECORDS: [&[u8]; 3] =
    [b"user.containers.override_", b"user.fuseoverlayfs.", b"security.fuseoverlayfs."];

impl Dialect {
    /// The name that a layer has for an xattr of a file of this `kind`. `None` for one that is left out.
    pub(super) fn stored_xattr(self, name: &[u8], kind: FileType) -> Option<Vec<u8>> {
        let (space, rest) = name.split_at(name.iter().position(|&byte| byte == b'.')? + 1);
        let is_possible = match space {
            b"system." if name == DEFAULT_ACL.as_bytes() => kind == FileType::Directory,
            b"system." => name == ACCESS_ACL.as_bytes() && kind != FileType::Symlink,
            b"user." => matches!(kind, FileType::RegularFile | FileType::Directory),
            // The label is the machine's to give.
            b"trusted." | b"security." => name != SECURITY_LABEL.as_bytes(),
            _ => false,
        };
        // An exported layer has its markers escaped already.
        let is_marker = rest.starts_with(b"overlay.") && !rest.starts_with(b"overlay.overlay.");
        let stored = match self {
            Self::Image if RECORDS.iter().any(|prefix| name.starts_with(prefix)) => return None,
            Self::Image if is_marker && space != b"security." => {
                [space, b"overlay.", rest].concat()
            }
            _ => name.to_vec(),
        };
        (is_possible && !rest.is_empty() && !name.contains(&0) && stored.len() <= NAME_MAX)
            .then_some(stored)
    }
}
