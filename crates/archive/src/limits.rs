//! What an archive may ask of this machine.

/// Of one tar archive, without its compression.
pub const ARCHIVE_BYTES: u64 = 64 << 30;
/// After the end of a tar archive.
pub const TRAILING_BYTES: u64 = 16 << 20;
/// In one layer, with the directories that their names imply.
pub const ENTRIES: u64 = 4_000_000;
/// Of all that precedes one entry's data: long names, xattrs and the map of its holes.
pub const HEADER_BYTES: u64 = 1 << 20;
pub const PATH_BYTES: usize = 4095;
pub const PATH_DEPTH: usize = 256;
pub const SYMLINKS_IN_PATH: usize = 40;
