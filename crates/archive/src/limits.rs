//! What an archive may ask of this machine. docs/reference/images.md states the same figures.

/// Of one tar archive, without its compression.
pub const ARCHIVE_BYTES: u64 = 64 << 30;
/// After the end of a tar archive.
pub const TRAILING_BYTES: u64 = 16 << 20;
/// In one tar, with the directories that their names imply, or in one directory of a squashfs.
pub const ENTRIES: usize = 4_000_000;
/// Of the names, link targets, xattrs and maps of holes in one tar, or of one squashfs listing.
pub const METADATA_BYTES: usize = 256 << 20;
/// Of all that precedes one entry's data: long names and xattrs.
pub const HEADER_BYTES: u64 = 1 << 20;
/// Of the map of one file's holes, where that is not among its headers.
pub const MAP_BYTES: u64 = 16 << 20;
pub const PATH_BYTES: usize = 4095;
pub const PATH_DEPTH: usize = 256;
pub const SYMLINKS_IN_PATH: usize = 40;
/// Linux allows no longer value, and lists no more names than fit in as much.
pub const XATTR_BYTES: usize = 64 << 10;
/// Of one entry in a squashfs.
pub const XATTRS: u32 = 16_384;
