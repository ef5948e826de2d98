//! The xattr that stands in for an owner, mode and type: `uid:gid:octal[:TYPE]`.

use host::fs::{FileType, Stat};
use rustix::fs::{major, makedev, minor};

use super::Malformed;

const PLAIN_TYPES: [(&str, FileType); 5] = [
    ("file", FileType::RegularFile),
    ("dir", FileType::Directory),
    ("symlink", FileType::Symlink),
    ("pipe", FileType::Fifo),
    ("socket", FileType::Socket),
];
const DEVICE_TYPES: [(&str, FileType); 2] =
    [("block", FileType::BlockDevice), ("char", FileType::CharacterDevice)];

/// The xattr in which a layer keeps owners and modes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnerOverride {
    /// `xattr_permissions=1`
    Security,
    /// `xattr_permissions=2`
    Containers,
    /// What old releases of fuse-overlayfs wrote for `xattr_permissions=2`.
    Legacy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Override {
    pub uid: u32,
    pub gid: u32,
    pub perm: u32,
    /// `Unknown` leaves the type as it is.
    pub kind: FileType,
    pub rdev: u64,
}

impl Override {
    pub fn of(stat: &Stat) -> Self {
        Self { uid: stat.uid, gid: stat.gid, perm: stat.perm, kind: stat.kind, rdev: stat.rdev }
    }

    pub fn parse(value: &[u8]) -> Result<Self, Malformed> {
        let text = str::from_utf8(value).ok().map(|text| text.trim_end_matches(['\0', '\n']));
        text.and_then(Self::from_text).ok_or(Malformed("its owner override is not uid:gid:mode"))
    }

    fn from_text(text: &str) -> Option<Self> {
        let mut fields = text.splitn(4, ':');
        // Ids of 2^31 and more have been written as negative numbers.
        let mut id = || {
            let field = fields.next()?;
            field.parse().ok().or(field.parse().ok().map(i32::cast_unsigned))
        };
        let (uid, gid) = (id()?, id()?);
        let mode = u32::from_str_radix(fields.next()?, 8).ok()?;
        let (kind, rdev) = match fields.next() {
            Some(name) => parse_type(name)?,
            None => (FileType::from_raw_mode(mode), 0),
        };
        Some(Self { uid, gid, perm: mode & 0o7777, kind, rdev })
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut text = format!("{}:{}:0{:o}", self.uid, self.gid, self.perm);
        if let Some((name, _)) = PLAIN_TYPES.iter().find(|(_, kind)| *kind == self.kind) {
            text += &format!(":{name}");
        } else if let Some((name, _)) = DEVICE_TYPES.iter().find(|(_, kind)| *kind == self.kind) {
            text += &format!(":{name}-{}-{}", major(self.rdev), minor(self.rdev));
        }
        text.into_bytes()
    }

    pub fn apply(&self, stat: &mut Stat) {
        (stat.uid, stat.gid, stat.perm) = (self.uid, self.gid, self.perm);
        // Only a regular file can stand in for something else, and never for a directory.
        if stat.is_file() && !matches!(self.kind, FileType::Unknown | FileType::Directory) {
            (stat.kind, stat.rdev) = (self.kind, self.rdev);
        }
    }
}

fn parse_type(text: &str) -> Option<(FileType, u64)> {
    let named = |table: &[(&str, FileType)], wanted| {
        table.iter().find(|(name, _)| *name == wanted).map(|(_, kind)| *kind)
    };
    match text.split('-').collect::<Vec<_>>()[..] {
        [name] => Some((named(&PLAIN_TYPES, name)?, 0)),
        [name, major, minor] => {
            Some((named(&DEVICE_TYPES, name)?, makedev(major.parse().ok()?, minor.parse().ok()?)))
        }
        _ => None,
    }
}
