//! What the xattrs in a tar mean to an overlay.

use host::fs::{FileType, NAME_MAX};
use layer::format::names::{ACCESS_ACL, DEFAULT_ACL, SECURITY_LABEL, is_foreign};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// A directory that was packed. Its markers mean what they did there.
    Plain,
    /// A layer of an image, in which only names can be markers.
    Image,
}

impl Dialect {
    /// In a name, GNU tar writes `%` and `=` as `%25` and `%3D`, and bsdtar also all that is not printable ASCII.
    pub(super) fn unquoted(self, mut name: &[u8]) -> Vec<u8> {
        let mut plain = Vec::new();
        while let [byte, rest @ ..] = name {
            let quoted =
                rest.get(..2).and_then(|it| u8::from_str_radix(str::from_utf8(it).ok()?, 16).ok());
            let quoted = quoted.filter(|it| !it.is_ascii_graphic() || b"%=".contains(it));
            let quoted = quoted.filter(|_| *byte == b'%' && self == Self::Plain);
            plain.push(quoted.unwrap_or(*byte));
            name = if quoted.is_some() { &rest[2..] } else { rest };
        }
        plain
    }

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
            Self::Image if is_foreign(name) => return None,
            Self::Image if is_marker && space != b"security." => {
                [space, b"overlay.", rest].concat()
            }
            _ => name.to_vec(),
        };
        (is_possible && !rest.is_empty() && !name.contains(&0) && stored.len() <= NAME_MAX)
            .then_some(stored)
    }
}
