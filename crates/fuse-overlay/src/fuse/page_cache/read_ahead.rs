//! Storing small files in the kernel's cache before they are read, which spares each a READ and
//! the GETATTR that follows one.
//!
//! The kernel copies a store over whatever its pages hold, so a store goes only to a file that has
//! none. A request that would give it some marks the node first, and then deals with a store that
//! is under way:
//!
//! - A change waits for the store. Before a first write through its cache the kernel asks for the
//!   file's capabilities, and has locked no page yet.
//! - A READ cannot wait, because the store may be waiting for its locked pages. The READ cancels it.
//!
//! A guess is made while a READ waits for its reply, so it must wait for nothing that this READ does
//! not need. It stays on the READ's own device, asks no server, and takes only what is in memory.

use std::cell::LazyCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use layer::Inode;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::guesses::Scans;
use crate::fuse::workarounds;
use crate::lower::Seen;
use crate::node::{Node, Pages};
use crate::sync::{Counted, Counter};
use crate::sys::{Filesystem, OrLog, Result, RevocableBuffer};
use crate::tree::{Entered, Tree};

/// The kernel reads this much of a file with one request.
const LARGEST_FILE: usize = 128 << 10;
/// The program that has asked waits for no more than this.
const LARGEST_BATCH: usize = 1 << 20;
/// Several programs are reading the same files, and a store would only be in their way.
const PAUSE_AFTER_COLLISION: Duration = Duration::from_secs(2);
/// Another request waits for no more stores than this.
const STORES_PER_LOOK: usize = 8;
const NO_NODE: u64 = 0;

pub struct ReadAhead {
    device: Arc<OwnedFd>,
    /// Locked by the one thread that reads ahead.
    scans: Mutex<Scans>,
    /// The node of the store that is under way.
    storing: AtomicU64,
    /// Held for each store, so that others can wait for it.
    under_way: Mutex<()>,
    /// Locked to cancel a store, and to end one.
    cancelled_at: Mutex<Option<Instant>>,
    buffer: RevocableBuffer,
    /// A direct write marks no node, so that new files can be read ahead.
    direct_writes: Counter,
}

/// The device that has the data of a file that is being read. Other filesystems than these ask a
/// server, or cannot read without waiting.
fn local_device(tree: &Tree, node: &Node) -> Option<u64> {
    let _entered = tree.enter();
    let data = tree.data(node).ok()?;
    let (place, stat) = (data.whole_file()?.place(), data.stat_cached().ok()?);
    place.filesystem(&stat).is_ok_and(Filesystem::is_local).then_some(stat.dev)
}

impl ReadAhead {
    pub fn new(device: Arc<OwnedFd>) -> io::Result<Self> {
        Ok(Self {
            device,
            scans: Mutex::default(),
            storing: NO_NODE.into(),
            under_way: Mutex::default(),
            cancelled_at: Mutex::default(),
            buffer: RevocableBuffer::new(LARGEST_FILE)?,
            direct_writes: Counter::default(),
        })
    }

    /// No store begins until the token is dropped.
    pub fn direct_write_begins(&self) -> Counted {
        let token = self.direct_writes.add();
        fence(SeqCst);
        token
    }

    fn is_storing(&self, node: &Node) -> bool {
        self.storing.load(SeqCst) == node.id
    }

    /// The caller must not hold the pause lock.
    pub fn wait_for_store(&self) {
        drop(self.under_way.lock());
    }

    pub fn wait_for_store_to(&self, entered: &mut Entered<'_>, node: &Node) {
        if self.is_storing(node) {
            entered.unlocked(|| self.wait_for_store());
        }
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
        workarounds::store_last_byte(self.device.as_fd(), id, size, last_byte)
    }

    /// Stores the files that are likely to be read after `node`, whose first READ is unanswered.
    /// That reader therefore cannot get in the way. The caller must not hold the pause lock.
    pub fn store_files_after(&self, tree: &Tree, node: &Arc<Node>) {
        let Some(mut scans) = self.scans.try_lock() else { return };
        let Some(guesses) = scans.first_read(&tree.table, node) else { return };
        let (device, mut stored) = (LazyCell::new(|| local_device(tree, node)), 0);
        let guesses = guesses.filter(|next| device.is_some() && tree.device_of(next) == *device);
        for (count, next) in guesses.enumerate() {
            match self.store(tree, &next, count.is_multiple_of(STORES_PER_LOOK)) {
                Some(length) if stored + length < LARGEST_BATCH => stored += length,
                _ => break,
            }
        }
    }

    /// Returns how many bytes it has stored, or `None` if the mount has other things to do.
    fn store(&self, tree: &Tree, node: &Node, looks_for_requests: bool) -> Option<usize> {
        let _under_way = self.under_way.lock();
        let cancelled_before = *self.cancelled_at.lock();
        if cancelled_before.is_some_and(|at| at.elapsed() < PAUSE_AFTER_COLLISION) {
            return None;
        }
        self.storing.store(node.id, SeqCst);
        // A direct write is either counted by now, or going to wait.
        fence(SeqCst);
        let stored = (self.direct_writes.get() == 0)
            .then(|| self.fill_and_send(tree, node, looks_for_requests));
        let cancelled_at = self.cancelled_at.lock();
        self.storing.store(NO_NODE, SeqCst);
        if *cancelled_at != cancelled_before {
            self.buffer.restore().or_log("read ahead");
        }
        // The file's own READ will report an error.
        stored?.unwrap_or(Some(0))
    }

    fn fill_and_send(
        &self,
        tree: &Tree,
        node: &Node,
        looks_for_requests: bool,
    ) -> Result<Option<usize>> {
        if node.state().pages() != Pages::None {
            return Ok(Some(0));
        }
        let fill = |file: &dyn Inode, size: u64| {
            let Some(whole) = file.whole_file() else { return Ok(Seen::Nothing) };
            // A short store would leave its last page unusable.
            let look = |data: &[u8]| {
                if data.len() as u64 == size { Seen::whole(data) } else { Seen::Nothing }
            };
            self.buffer.fill(whole.as_fd(), size as usize, look)
        };
        let entered = tree.enter();
        let Some(size) = tree.read_once(node, 1..=LARGEST_FILE as u64, fill)? else {
            return Ok(Some(0));
        };
        drop(entered);
        if looks_for_requests && self.has_requests_waiting() {
            return Ok(None);
        }
        let length = size as usize;
        node.state().pages_cached(Pages::Read);
        workarounds::store(self.device.as_fd(), node.id, &self.buffer, length)
            .map(|()| Some(length))
    }
}
