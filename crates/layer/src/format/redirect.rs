//! Where the lower part of a renamed entry is.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use host::fs::NAME_MAX;

use super::Malformed;

/// Short enough for one ext4 xattr block.
pub const REDIRECT_MAX: usize = 3800;

/// Holds only plain names, so that following it cannot leave the layers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Redirect {
    /// Another name in the same directory.
    Sibling(OsString),
    /// A path from the root of the layers below. Never empty.
    Absolute(Vec<OsString>),
}

impl Redirect {
    pub fn parse(value: &[u8]) -> Result<Self, Malformed> {
        if value.len() > REDIRECT_MAX {
            return Err(Malformed("its redirect is longer than 3800 bytes"));
        }
        match value.strip_prefix(b"/") {
            Some(path) => {
                let names = path.split(|&byte| byte == b'/').map(plain_name);
                names.collect::<Result<_, _>>().map(Self::Absolute)
            }
            None => plain_name(value).map(Self::Sibling),
        }
    }
}

fn plain_name(name: &[u8]) -> Result<OsString, Malformed> {
    let special = matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0);
    if special || name.len() > NAME_MAX {
        return Err(Malformed("its redirect is not a path of plain names"));
    }
    Ok(OsStr::from_bytes(name).into())
}
