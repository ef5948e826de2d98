//! Storing small files in the kernel's cache before they are read, which spares each a READ and
//! the GETATTR that follows one.
//!
//! The kernel copies a store over whatever its pages hold, so a store goes only to a file that has
//! none. A request that would give it some marks the node first, and then deals with a store that
//! is under way:
//!
//! - A change waits for the store. Before a first write through its cache the kernel asks for the
//!   file's capabilities, and has locked no page yet.
//! - A READ cannot wait, because the store may be waiting for its locked pages. It cancels the store.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Shared;
use super::guesses::Scans;
use crate::node::{Node, Pages};
use crate::sys::{Result, ResultExt, RevocableBuffer};

/// The kernel reads this much of a file with one request.
const LARGEST_FILE: usize = 128 << 10;
/// The program that has asked waits for no more than this.
const LARGEST_BATCH: usize = 1 << 20;
/// Several programs are reading the same files, and a store would only be in their way.
const PAUSE_AFTER_COLLISION: Duration = Duration::from_secs(2);
const NO_NODE: u64 = 0;
const STORE_HEADER: usize = 40;

pub struct ReadAhead {
    device: OwnedFd,
    /// Locked by the one thread that reads ahead.
    scans: Mutex<Scans>,
    /// The node of the store that is under way.
    storing: AtomicU64,
    /// Held for each store, so that others can wait for it.
    under_way: Mutex<()>,
    /// Locked to cancel a store, and to end one.
    cancelled_at: Mutex<Option<Instant>>,
    buffer: RevocableBuffer,
    /// Each direct write has a clone. It marks no node, so that new files can be read ahead.
    direct_writes: Arc<()>,
}

impl ReadAhead {
    pub fn new(device: &OwnedFd) -> io::Result<Self> {
        Ok(Self {
            device: device.try_clone()?,
            scans: Mutex::default(),
            storing: NO_NODE.into(),
            under_way: Mutex::default(),
            cancelled_at: Mutex::default(),
            buffer: RevocableBuffer::new(LARGEST_FILE)?,
            direct_writes: Arc::default(),
        })
    }

    /// No store begins until the token is dropped.
    pub fn direct_write_begins(&self) -> Arc<()> {
        let token = self.direct_writes.clone();
        fence(SeqCst);
        token
    }

    pub fn is_storing(&self, node: &Node) -> bool {
        self.storing.load(SeqCst) == node.id
    }

    /// The caller must not hold the pause lock.
    pub fn wait_for_store(&self) {
        drop(self.under_way.lock());
    }

    /// Once this has returned, a store to `node` changes no page that it has not locked already.
    pub fn cancel_store(&self, node: &Node) -> Result<()> {
        if !self.is_storing(node) {
            return Ok(());
        }
        let mut cancelled_at = self.cancelled_at.lock();
        if self.is_storing(node) {
            self.buffer.revoke()?;
            *cancelled_at = Some(Instant::now());
        }
        Ok(())
    }

    fn has_requests_waiting(&self) -> bool {
        let mut device = [PollFd::new(&self.device, PollFlags::IN)];
        poll(&mut device, Some(&Timespec::default())) != Ok(0)
    }

    /// Tells the kernel that a file is at least `size` long, by storing its last byte. The pages
    /// must be dropped afterwards.
    pub fn extend(&self, id: u64, size: u64, last_byte: u8) -> Result<()> {
        let message = [&store_header(id, size - 1, 1)[..], &[last_byte]].concat();
        rustix::io::write(&self.device, &message).map(drop)
    }

    fn send(&self, id: u64, length: usize) -> Result<()> {
        self.buffer.send(self.device.as_fd(), &store_header(id, 0, length), length)
    }
}

/// A `fuse_out_header` and a `fuse_notify_store_out`, whose other fields are 0.
fn store_header(id: u64, offset: u64, length: usize) -> [u8; STORE_HEADER] {
    const NOTIFY_STORE: u32 = 4;
    let mut header = [0; STORE_HEADER];
    header[..4].copy_from_slice(&((STORE_HEADER + length) as u32).to_ne_bytes());
    header[4..8].copy_from_slice(&NOTIFY_STORE.to_ne_bytes());
    header[16..24].copy_from_slice(&id.to_ne_bytes());
    header[24..32].copy_from_slice(&offset.to_ne_bytes());
    header[32..36].copy_from_slice(&(length as u32).to_ne_bytes());
    header
}

impl Shared {
    /// Stores the files that are likely to be read after `node`, whose first READ is unanswered.
    /// Its reader therefore cannot get in the way. The caller must not hold the pause lock.
    pub fn read_ahead_of(&self, node: &Arc<Node>) {
        let ahead = &self.read_ahead;
        let Some(mut scans) = ahead.scans.try_lock() else { return };
        let Some(guesses) = scans.first_read(&self.overlay.tree.table, node) else { return };
        let mut stored = 0;
        for next in guesses {
            match self.store(&next) {
                Some(length) if stored + length < LARGEST_BATCH => stored += length,
                _ => break,
            }
        }
    }

    /// Returns how many bytes it has stored, or `None` if the mount has other things to do.
    fn store(&self, node: &Node) -> Option<usize> {
        let ahead = &self.read_ahead;
        let _under_way = ahead.under_way.lock();
        let cancelled_before = *ahead.cancelled_at.lock();
        if cancelled_before.is_some_and(|at| at.elapsed() < PAUSE_AFTER_COLLISION) {
            return None;
        }
        ahead.storing.store(node.id, SeqCst);
        // A direct write is either counted by now, or going to wait.
        fence(SeqCst);
        let stored =
            (Arc::strong_count(&ahead.direct_writes) == 1).then(|| self.fill_and_send(node));
        let cancelled_at = ahead.cancelled_at.lock();
        ahead.storing.store(NO_NODE, SeqCst);
        if *cancelled_at != cancelled_before {
            ahead.buffer.restore().or_log("read ahead");
        }
        // The file's own READ will report an error.
        stored?.unwrap_or(Some(0))
    }

    fn fill_and_send(&self, node: &Node) -> Result<Option<usize>> {
        let (ahead, tree) = (&self.read_ahead, &self.overlay.tree);
        if node.state().pages() != Pages::None {
            return Ok(Some(0));
        }
        let entered = tree.enter();
        let (file, size) = tree.data_for_one_read(node)?;
        let is_small = (1..=LARGEST_FILE as u64).contains(&size);
        let Some(whole) = file.whole_file().filter(|_| is_small) else { return Ok(Some(0)) };
        let length = ahead.buffer.fill(whole.as_fd(), size as usize)?;
        tree.confirm_data(node, &*file)?;
        drop(entered);
        // A short store would leave its last page unusable.
        if length as u64 != size {
            return Ok(Some(0));
        }
        if ahead.has_requests_waiting() {
            return Ok(None);
        }
        node.state().pages_cached(Pages::Read);
        ahead.send(node.id, length).map(|()| Some(length))
    }
}
