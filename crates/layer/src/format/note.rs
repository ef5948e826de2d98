//! The one xattr that holds all that tricklefs stores about a file beyond the kernel's format.
//!
//! The note is binary, and at most 50 bytes, so that it fits inside an ext4 inode.

use host::fs::Timespec;

use super::Malformed;

const VERSION: u8 = 1;
const ORDINARY: u8 = 1;
const ORIGIN: u8 = 2;
const COPY: u8 = 4;
const REPLACEMENT: u8 = 8;
const UNCOMMITTED: u8 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Note {
    /// The file is no whiteout, even if its name starts with `.wh.`.
    pub ordinary: bool,
    pub origin: Option<Origin>,
    pub pending: Option<Pending>,
}

/// The inode number that the file had in its lower layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin {
    pub number: u64,
    /// Ties the number to this inode and these layers. In a copy of either it means nothing.
    pub seal: u32,
}

/// The file was published before its data was on the disk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pending {
    /// Names the record in the workdir. Without that record, this means nothing.
    pub record: u32,
    pub size: u64,
    /// Keys of the mtimes that the file may have while nothing has changed its data.
    pub mtimes: [u32; 2],
    pub risk: Risk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Risk {
    /// The file is a copy of a lower one, and must have this many bytes outside holes. The first
    /// release did not note them.
    Copy { data_bytes: Option<u64> },
    /// The file replaced another, and must have this many bytes outside holes.
    Replacement { data_bytes: u64 },
    /// The file hides a lower one. Its data was written, but btrfs may replay its name without that. It
    /// must have this many bytes outside holes, and may have been written to since.
    Uncommitted { data_bytes: u64 },
}

pub fn time_key(time: Timespec) -> u32 {
    (time.tv_sec as u32).wrapping_mul(1_000_000_007).wrapping_add(time.tv_nsec as u32)
}

impl Note {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = vec![VERSION, if self.ordinary { ORDINARY } else { 0 }];
        if let Some(origin) = self.origin {
            bytes[1] |= ORIGIN;
            bytes.extend(origin.number.to_le_bytes());
            bytes.extend(origin.seal.to_le_bytes());
        }
        if let Some(pending) = self.pending {
            bytes.extend(pending.record.to_le_bytes());
            bytes.extend(pending.size.to_le_bytes());
            bytes.extend(pending.mtimes.iter().flat_map(|key| key.to_le_bytes()));
            match pending.risk {
                Risk::Copy { data_bytes } => {
                    bytes[1] |= COPY;
                    bytes.extend(data_bytes.into_iter().flat_map(u64::to_le_bytes));
                }
                Risk::Uncommitted { data_bytes } => {
                    bytes[1] |= UNCOMMITTED;
                    bytes.extend(data_bytes.to_le_bytes());
                }
                Risk::Replacement { data_bytes } => {
                    bytes[1] |= REPLACEMENT;
                    bytes.extend(data_bytes.to_le_bytes());
                }
            }
        }
        bytes
    }

    pub fn parse(value: &[u8]) -> Result<Self, Malformed> {
        let mut input = Input(value);
        let [version, flags] = input.take()?;
        if version != VERSION {
            return Err(Malformed("a newer tricklefs wrote it; upgrade this one"));
        }
        let mut note = Self { ordinary: flags & ORDINARY != 0, ..Self::default() };
        if flags & ORIGIN != 0 {
            note.origin = Some(Origin { number: input.u64()?, seal: input.u32()? });
        }
        if flags & (COPY | REPLACEMENT | UNCOMMITTED) != 0 {
            note.pending = Some(Pending {
                record: input.u32()?,
                size: input.u64()?,
                mtimes: [input.u32()?, input.u32()?],
                risk: match flags & (COPY | UNCOMMITTED) {
                    0 => Risk::Replacement { data_bytes: input.u64()? },
                    UNCOMMITTED => Risk::Uncommitted { data_bytes: input.u64()? },
                    _ => Risk::Copy { data_bytes: input.u64().ok() },
                },
            });
        }
        Ok(note)
    }
}

struct Input<'a>(&'a [u8]);

impl Input<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (head, rest) =
            self.0.split_first_chunk().ok_or(Malformed("its tricklefs xattr is cut short"))?;
        self.0 = rest;
        Ok(*head)
    }

    fn u32(&mut self) -> Result<u32, Malformed> {
        self.take().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64, Malformed> {
        self.take().map(u64::from_le_bytes)
    }
}
