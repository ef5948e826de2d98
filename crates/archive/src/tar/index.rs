//! The bytes of a tar's index, as docs/dev/format.md describes them. A cache stores them, so they never change.

use host::fs::{FileType, Timespec};

use crate::cursor::field;

pub const MAGIC: &[u8; 16] = b"tricklefs-index1";
/// The magic, the id, and the length of the archive. The records follow, the root's first. The index
/// ends with that length again, by which it is found after the archive in a cache's file.
pub const HEADER: usize = 64;
pub const RECORD: usize = 64;
/// Of a directory: where the name is, the number of its record, the name's length, and the type.
pub const ROW: usize = 10;
pub const EXTENT: usize = 24;

const IMPLIED: u32 = 1 << 31;

/// A piece of a file that the archive has.
#[derive(Clone, Copy)]
pub struct Extent {
    pub offset: u64,
    pub length: u64,
    /// In the archive.
    pub position: u64,
}

/// What a header says of any type of file.
#[derive(Clone, Copy)]
pub struct Status {
    pub perm: u32,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Timespec,
}

pub struct Record {
    pub kind: FileType,
    pub status: Status,
    pub is_implied: bool,
    pub nlink: u32,
    /// Of a directory's rows, or a file's extents.
    pub count: u32,
    pub size: u64,
    pub filled: u64,
    /// Where the rows, the extents or a symlink's target are in the index. A device has its number here.
    pub content: u64,
    /// Where the xattrs are in the index, or 0.
    pub xattrs: u64,
}

impl Record {
    pub fn encode(&self) -> Vec<u8> {
        let Status { perm, uid, gid, mtime } = self.status;
        let mode = self.kind.as_raw_mode() | perm | if self.is_implied { IMPLIED } else { 0 };
        let short = [mode, uid, gid, self.nlink, self.count, mtime.tv_nsec as u32];
        let long = [mtime.tv_sec as u64, self.size, self.filled, self.content, self.xattrs];
        [short.map(u32::to_le_bytes).as_flattened(), long.map(u64::to_le_bytes).as_flattened()]
            .concat()
    }

    pub fn decode(bytes: &[u8; RECORD]) -> Self {
        let [mode, uid, gid, nlink, count, nanoseconds] =
            std::array::from_fn(|at| field::<4>(bytes, 4 * at) as u32);
        let [seconds, size, filled, content, xattrs] =
            std::array::from_fn(|at| field::<8>(bytes, 24 + 8 * at));
        let mtime =
            Timespec { tv_sec: seconds as i64, tv_nsec: (nanoseconds % 1_000_000_000).into() };
        let status = Status { perm: mode & 0o7777, uid, gid, mtime };
        let (kind, is_implied) = (FileType::from_raw_mode(mode), mode & IMPLIED != 0);
        Self { kind, status, is_implied, nlink, count, size, filled, content, xattrs }
    }
}
