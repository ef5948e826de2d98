//! System calls: those on files come from `host`, and `raw` has those that only a FUSE server needs.

mod raw;

pub use host::fs::*;
pub use host::{OrLog, credentials, process};
pub use raw::*;

/// Some filesystems have no fsync for directories.
pub fn fsync_dir(dir: &Handle) -> Result<()> {
    dir.fsync().unless(&[Errno::INVAL]).map(drop)
}
