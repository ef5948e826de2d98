//! How the caller names a file.

use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;

/// The caller's name for an inode.
pub type FileId = u64;

/// A reference to a file that can be opened again, so that a dirty file costs no descriptor.
///
/// A source is never called, and never dropped, under a lock of this crate.
pub trait Source: Send + Sync + 'static {
    /// Opens the file, for reading at least. `None` means that it is gone.
    ///
    /// A lack of descriptors or memory is retried; any other error counts as a write error. The descriptor's offset
    /// may be moved.
    fn open(&self) -> io::Result<Option<Arc<dyn AsFd + Send + Sync>>>;

    /// What to call the file in an error. It must not wait for whoever is syncing the file.
    fn path(&self) -> Option<PathBuf> {
        None
    }

    /// Does what the flusher's fsync of this file would leave undone. An error counts as a write error.
    fn before_fsync(&self) -> io::Result<()> {
        Ok(())
    }
}
