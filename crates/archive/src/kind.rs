//! Telling the formats apart by their first bytes, since names and media types cannot be relied on.

use host::fs::{Handle, Result};

use crate::tar::{BLOCK, is_header};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compression {
    Gzip,
    Zstd,
    Xz,
    Bzip2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Squashfs,
    Sif,
    Compressed(Compression),
    /// Or else nothing that we know.
    Tar,
}

impl Kind {
    /// How much of a file's start decides.
    pub const BYTES: usize = BLOCK as usize;

    pub fn of(start: &[u8]) -> Self {
        match start {
            // A tar starts with a name, which may be anything.
            _ if start.first_chunk().is_some_and(is_header) => Self::Tar,
            [b'h', b's', b'q', b's', ..] => Self::Squashfs,
            _ if start.get(32..42) == Some(b"SIF_MAGIC\0") => Self::Sif,
            [0x1f, 0x8b, 8, ..] => Self::Compressed(Compression::Gzip),
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
                Self::Compressed(Compression::Zstd)
            }
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Compressed(Compression::Xz),
            [b'B', b'Z', b'h', b'1'..=b'9', ..] => Self::Compressed(Compression::Bzip2),
            _ => Self::Tar,
        }
    }

    pub fn of_file(file: &Handle) -> Result<Self> {
        let mut start = [0; Self::BYTES];
        let length = file.read_at(&mut start, 0)?;
        Ok(Self::of(&start[..length]))
    }
}
