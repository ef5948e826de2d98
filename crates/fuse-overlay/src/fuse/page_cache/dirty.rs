//! Bringing the dirty pages of the mount's cache to the upper, without a look at each file.
//!
//! A syncfs of the FUSE mount itself makes the kernel queue a WRITE for every such page. It reaches
//! no other filesystem, and waits for no reply. Requests arrive in order, so a STATFS that is sent
//! afterwards tells when those WRITEs are through.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::PageCache;
use crate::sync::{Counted, Counter};
use crate::sys::{self, Handle, Result};
use crate::tree::Stale;

const MOST_SUSPECTS: usize = 1 << 16;
/// The kernel lets at least this many background requests out at once, and keeps the rest back.
const FEWEST_BACKGROUND: usize = 12;
/// A mount that is never quiet for this long has its files looked at one by one.
const PATIENCE: Duration = Duration::from_millis(500);
/// The same where the other way is to drop one large file's pages.
const BRIEF_PATIENCE: Duration = Duration::from_millis(5);
/// Up to this many files are opened and closed as quickly as the dirty ones could be found.
const FEW_NODES: usize = 256;

/// Where the mount was made, and its `st_dev`.
pub type Mounted = (PathBuf, u64);

#[derive(Default)]
pub struct DirtyPages {
    /// The WRITEs of dirty pages.
    unanswered: Counter,
    writes: AtomicUsize,
    /// The kernel keeps a file's pages back around a truncation, and while it waits for its earlier
    /// pages. So the files that have had either are still closed one by one.
    suspects: Mutex<HashSet<u64>>,
    statfs_was_alone: AtomicBool,
    /// The thread that is in that syncfs, or 0.
    fetching_thread: AtomicU32,
    /// The suspects of the last server are not known.
    all_are_suspect: AtomicBool,
    /// Held for a flush, which takes over the suspects that another would have to see.
    flushing: Mutex<()>,
}

impl DirtyPages {
    pub fn new(is_restart: bool) -> Self {
        Self { all_are_suspect: is_restart.into(), ..Self::default() }
    }

    /// Returns a token to keep until the WRITE is answered.
    pub fn write_begins(&self, node: u64) -> Counted {
        let token = self.unanswered.add();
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

    fn is_suspect(&self, node: u64) -> bool {
        let suspects = self.suspects.lock();
        suspects.contains(&node)
            || suspects.len() >= MOST_SUSPECTS
            || self.all_are_suspect.load(SeqCst)
    }

    /// The suspects since the last call. `None` if there were too many to keep.
    pub(super) fn take_suspects(&self) -> Option<HashSet<u64>> {
        let (suspects, are_all) =
            (std::mem::take(&mut *self.suspects.lock()), self.all_are_suspect.swap(false, SeqCst));
        (suspects.len() < MOST_SUSPECTS && !are_all).then_some(suspects)
    }
}

/// `None` if the mount is no longer where it was made, or `work` fails.
fn on_mount<T: Send>(
    at: Option<&Mounted>,
    work: impl FnOnce(&Handle) -> Result<T> + Send,
) -> Option<T> {
    at.and_then(|(root, device)| sys::on_own_mount(root, *device, work).ok())
}

impl PageCache {
    /// If no other thread is at work, every request that came before this one has been counted.
    pub fn statfs_arrived(&self) {
        self.dirty.statfs_was_alone.store(self.transport.readers.is_alone(), SeqCst);
    }

    /// Whether a SYNCFS comes from [`Self::flush`], which must not wait for the disk.
    pub fn is_own_syncfs(&self, caller: u32) -> bool {
        caller != 0 && caller == self.dirty.fetching_thread.load(SeqCst)
    }

    /// Has the kernel send every dirty page, as of shared mappings. No request may call this, since
    /// the kernel could be waiting for that request.
    pub fn flush(&self) -> io::Result<()> {
        let mounted = self.mounted.as_ref();
        let (_one_at_a_time, table) = (self.dirty.flushing.lock(), &self.tree.table);
        if table.records.has_dormant() {
            let _entered = self.tree.enter();
            self.tree.wake_all();
        }
        let is_fetched = table.len() > FEW_NODES
            && on_mount(mounted, |root| self.fetch(root, PATIENCE)) == Some(true);
        let nodes = match is_fetched.then(|| self.dirty.take_suspects()).flatten() {
            Some(ids) => ids.into_iter().flat_map(|id| table.get(id)).collect(),
            None => table.nodes(),
        };
        let files = nodes.into_iter().filter(|node| self.may_be_dirty(node));
        let (ids, paths): (Vec<_>, Vec<_>) =
            files.filter_map(|node| Some((node.id, node.path()?))).unzip();
        if ids.is_empty() {
            return Ok(());
        }
        // A close waits for the file's inode lock, which a throttled writer holds.
        self.transport.held.release_all();
        // A close writes a file's pages and keeps them. Expiring them works for any file, wherever
        // the mount is now, but makes the next read a cold one.
        let close =
            |root: &Handle| Ok(Vec::from_iter(paths.iter().map(|it| root.reopen_beneath(it))));
        let closed = on_mount(mounted, close).into_iter().flatten().chain(std::iter::repeat(false));
        let mut unclosed = ids.into_iter().zip(closed).filter(|(_, closed)| !closed);
        unclosed.try_for_each(|(id, _)| self.drop_stale(Stale::Content(id)))
    }

    /// Whether the kernel is sure to have no dirty page of a file. This opens no name, so a rename can wait for it.
    pub(super) fn is_clean(&self, node: u64) -> bool {
        // A flush may be waiting for that rename.
        let Some(_one_at_a_time) = self.dirty.flushing.try_lock() else { return false };
        !self.dirty.is_suspect(node)
            && on_mount(self.mounted.as_ref(), |root| self.fetch(root, BRIEF_PATIENCE))
                == Some(true)
            && !self.dirty.is_suspect(node)
    }

    /// Has the kernel send all dirty pages of the mount `root`. False if some may still be missing.
    fn fetch(&self, root: &Handle, patience: Duration) -> Result<bool> {
        let (pages, readers, started) = (&self.dirty, &self.transport.readers, Instant::now());
        pages.fetching_thread.store(rustix::thread::gettid().as_raw_pid().cast_unsigned(), SeqCst);
        let queued = root.queue_dirty_pages();
        pages.fetching_thread.store(0, SeqCst);
        queued?;
        while started.elapsed() < patience {
            let (writes, taken_up) = (pages.writes.load(SeqCst), readers.taken_up());
            if pages.unanswered.get() > 0 {
                self.transport.held.release_all();
                std::thread::sleep(Duration::from_micros(200));
                continue;
            }
            let serving = readers.serving();
            root.statvfs()?;
            // With so few requests out, the kernel was keeping none back.
            if pages.statfs_was_alone.load(SeqCst)
                && pages.writes.load(SeqCst) == writes
                && serving + (readers.taken_up() - taken_up) < FEWEST_BACKGROUND
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
