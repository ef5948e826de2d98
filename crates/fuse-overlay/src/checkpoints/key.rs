//! Where an entry of a checkpoint belongs.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use layer::format::index::is_entry_name;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::tree::check_name;

/// Bytes that are cheap to clone, and are stored in one piece.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(Arc<[u8]>);

impl Bytes {
    pub fn as_os_str(&self) -> &OsStr {
        OsStr::from_bytes(self)
    }
}

impl From<&[u8]> for Bytes {
    fn from(bytes: &[u8]) -> Self {
        Self(if bytes.is_empty() { Arc::default() } else { bytes.into() })
    }
}

impl std::ops::Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(input).map(Self::from)
    }
}

/// The parts of the upper and its workdir that a checkpoint covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Area {
    /// The baseline, in numbered pieces.
    Baseline = b'b',
    Index = b'i',
    Upper = b'u',
}

/// An area's letter, and then each name after a NUL. So a directory sorts just before all that it holds.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Bytes")]
pub struct Key(Bytes);

impl TryFrom<Bytes> for Key {
    type Error = &'static str;

    /// A stored key must not lead out of its area.
    fn try_from(bytes: Bytes) -> Result<Self, Self::Error> {
        let mut parts = bytes.split(|&byte| byte == 0).map(OsStr::from_bytes);
        let is_valid = match parts.next().map(OsStrExt::as_bytes) {
            Some(b"u") => parts.all(|name| check_name(name).is_ok()),
            Some(b"i") => parts.next().is_some_and(is_entry_name) && parts.next().is_none(),
            area => area == Some(b"b"),
        };
        is_valid.then_some(Self(bytes)).ok_or("a key is malformed")
    }
}

impl Key {
    pub fn root(area: Area) -> Self {
        Self([area as u8][..].into())
    }

    /// Sorts before all others, and costs no allocation.
    pub fn first() -> Self {
        Self(Bytes::default())
    }

    /// `path` starts at the upper's root, with a slash.
    pub fn of(path: &Path) -> Self {
        let names = path.iter().skip(1).flat_map(|name| [&[0], name.as_bytes()]);
        let bytes = Vec::from_iter([Area::Upper as u8].iter().chain(names.flatten()).copied());
        Self(bytes[..].into())
    }

    fn followed_by(&self, byte: u8, rest: &[u8]) -> Self {
        Self(Bytes(self.0.iter().chain(&[byte]).chain(rest).copied().collect()))
    }

    pub fn child(&self, name: &OsStr) -> Self {
        self.followed_by(0, name.as_bytes())
    }

    pub fn area(&self) -> Area {
        match self.0[0] {
            b'b' => Area::Baseline,
            b'i' => Area::Index,
            _ => Area::Upper,
        }
    }

    fn split(&self) -> Option<(&[u8], &OsStr)> {
        let at = self.0.iter().rposition(|&byte| byte == 0)?;
        Some((&self.0[..at], OsStr::from_bytes(&self.0[at + 1..])))
    }

    /// `None` for the root of an area.
    pub fn name(&self) -> Option<&OsStr> {
        Some(self.split()?.1)
    }

    pub fn parent(&self) -> Option<Self> {
        Some(Self(self.split()?.0.into()))
    }

    pub fn is_beside(&self, other: &Self) -> bool {
        self.split().map(|it| it.0) == other.split().map(|it| it.0)
    }

    pub fn sibling(&self, name: &OsStr) -> Option<Self> {
        Some(self.parent()?.child(name))
    }

    /// From the root of its area, with a leading slash.
    pub fn path(&self) -> PathBuf {
        let names = self.0[1..].iter().map(|&byte| if byte == 0 { b'/' } else { byte });
        let root = (self.0.len() == 1).then_some(b'/');
        std::ffi::OsString::from_vec(names.chain(root).collect()).into()
    }

    /// Itself, and all below it.
    pub fn subtree(&self) -> Range<Self> {
        self.clone()..self.followed_by(1, &[])
    }

    pub fn below(&self) -> Range<Self> {
        self.followed_by(0, &[])..self.followed_by(1, &[])
    }
}
