//! Finding out which files have dirty pages in the mount's cache, without a look at each file.
//!
//! A syncfs of the FUSE mount itself makes the kernel queue a WRITE for every such page. It reaches
//! no other filesystem, and waits for no reply. Requests arrive in order, so a STATFS that is sent
//! afterwards tells when those WRITEs are through.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Shared;
use super::readers::Readers;
use crate::sys::{Handle, Result};

const MOST_SUSPECTS: usize = 1 << 16;
/// The kernel lets at least this many background requests out at once, and keeps the rest back.
const FEWEST_BACKGROUND: usize = 12;
/// A mount that is never quiet for this long has its files looked at one by one.
const PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct DirtyPages {
    /// Each unanswered WRITE of dirty pages has a clone.
    unanswered: Arc<()>,
    writes: AtomicUsize,
    /// The kernel keeps a file's pages back around a truncation, and while it waits for its earlier
    /// pages. So the files that have had either are still closed one by one.
    suspects: Mutex<HashSet<u64>>,
    statfs_was_alone: AtomicBool,
    /// An earlier server has taken its suspects with it.
    all_are_suspect: AtomicBool,
}

impl DirtyPages {
    pub fn new(predecessor: Option<super::RestartCause>) -> Self {
        Self { all_are_suspect: predecessor.is_some().into(), ..Self::default() }
    }

    /// Returns a token to keep until the WRITE is answered.
    pub fn write_begins(&self, node: u64) -> Arc<()> {
        let token = self.unanswered.clone();
        self.writes.fetch_add(1, SeqCst);
        self.suspect(node);
        token
    }

    pub fn suspect(&self, node: u64) {
        let mut suspects = self.suspects.lock();
        if suspects.len() < MOST_SUSPECTS {
            suspects.insert(node);
        }
    }

    /// If no other thread is at work, every request that came before this one has been counted.
    pub fn statfs_arrived(&self, readers: &Readers) {
        self.statfs_was_alone.store(readers.is_alone(), SeqCst);
    }

    /// The suspects since the last call. `None` if there were too many to keep.
    pub fn take_suspects(&self) -> Option<HashSet<u64>> {
        let (suspects, are_all) =
            (std::mem::take(&mut *self.suspects.lock()), self.all_are_suspect.swap(false, SeqCst));
        (suspects.len() < MOST_SUSPECTS && !are_all).then_some(suspects)
    }
}

impl Shared {
    /// Has the kernel send all dirty pages of the mount `root`. `None` if they may not all be here.
    pub fn fetch_dirty_pages(&self, root: &Handle) -> Result<Option<()>> {
        let (pages, started) = (&self.dirty_pages, Instant::now());
        root.queue_dirty_pages()?;
        while started.elapsed() < PATIENCE {
            let (writes, taken_up) = (pages.writes.load(SeqCst), self.readers.taken_up());
            if Arc::strong_count(&pages.unanswered) > 1 {
                self.held.release_all();
                std::thread::sleep(Duration::from_micros(200));
                continue;
            }
            let serving = self.readers.serving();
            root.statvfs()?;
            // With so few requests out, the kernel was keeping none back.
            if pages.statfs_was_alone.load(SeqCst)
                && pages.writes.load(SeqCst) == writes
                && serving + (self.readers.taken_up() - taken_up) < FEWEST_BACKGROUND
            {
                return Ok(Some(()));
            }
        }
        Ok(None)
    }
}
