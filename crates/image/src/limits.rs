//! What an image may ask of this machine. docs/reference/images.md states the same figures.

pub const LAYERS: usize = 500;
/// Of an index, a manifest or a configuration.
pub const DOCUMENT_BYTES: u64 = 8 << 20;
pub const NESTED_INDEXES: usize = 8;
pub const INDEX_ENTRIES: usize = 2000;
/// In the archive around an image.
pub const MEMBERS: usize = 100_000;
/// For a window of 128 MiB, which is zstd's own limit too.
pub const XZ_MEMORY_KIB: u32 = 129 << 10;
