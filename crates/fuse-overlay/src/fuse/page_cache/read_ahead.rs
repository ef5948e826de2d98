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
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use layer::Inode;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::fetched::{self, Fetched};
use super::guesses::{MOST_GUESSES, Scans};
use crate::fuse::transport::Transport;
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

#[derive(Default)]
struct Guessing {
    scans: Scans,
    fetched: Option<Fetched>,
}

pub struct ReadAhead {
    device: Arc<OwnedFd>,
    transport: Arc<Transport>,
    /// Locked by the one thread that reads ahead.
    guessing: Mutex<Guessing>,
    wants_to_fetch: AtomicBool,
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
    let stat = data.stat_cached().ok()?;
    let filesystem =
        data.whole_file().map_or_else(|| data.filesystem(), |it| it.place().filesystem(&stat));
    filesystem.is_ok_and(Filesystem::is_local).then_some(stat.dev)
}

impl ReadAhead {
    pub fn new(device: Arc<OwnedFd>, transport: Arc<Transport>) -> io::Result<Self> {
        Ok(Self {
            device,
            transport,
            guessing: Mutex::default(),
            wants_to_fetch: false.into(),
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
        let Some(mut guessing) = self.guessing.try_lock() else { return };
        let Guessing { scans, fetched } = &mut *guessing;
        let (device, is_whole) = match fetched.take_if(|fetched| fetched.has(node)) {
            Some(fetched) => {
                scans.confirm();
                let (device, files) = (fetched.device, fetched.after(node, tree.pauses()));
                let files = files.filter_map(|file| Some((tree.table.get(file.id).ok()?, file)));
                (Some(device), self.store_each(files, |node, file| self.fill_from(node, file)))
            }
            None => {
                let Some(guesses) = scans.first_read(&tree.table, node) else { return };
                let device = LazyCell::new(|| local_device(tree, node));
                let nodes =
                    guesses.filter(|next| device.is_some() && tree.device_of(next) == *device);
                let is_whole =
                    self.store_each(nodes.map(|node| (node, ())), |node, ()| self.fill(tree, node));
                (scans.is_confident().then(|| *device).flatten(), is_whole)
            }
        };
        *fetched = device.filter(|_| is_whole).map(|device| Fetched::new(device, tree.pauses()));
        self.wants_to_fetch.store(fetched.is_some(), SeqCst);
    }

    pub fn wants_to_fetch(&self) -> bool {
        self.wants_to_fetch.load(SeqCst)
    }

    /// Adds one file to the next batch. The caller must not hold the pause lock.
    pub fn fetch(&self, tree: &Tree) -> bool {
        let Some(mut guessing) = self.guessing.try_lock().filter(|_| self.wants_to_fetch()) else {
            return false;
        };
        let (Guessing { scans, fetched: Some(fetched) }, Some(_entered)) =
            (&mut *guessing, tree.try_enter())
        else {
            return false;
        };
        fetched.guesses += 1;
        let has_room = fetched.guesses <= MOST_GUESSES && fetched.bytes() < LARGEST_BATCH;
        // The data of an upper file may change at any time.
        let is_lower =
            |node: &Node| !node.is_upper() && tree.device_of(node) == Some(fetched.device);
        let next = has_room.then(|| scans.go_on(&tree.table, is_lower)).flatten();
        self.wants_to_fetch.store(next.is_some(), SeqCst);
        if let Some(node) = next.filter(|node| node.state().pages() == Pages::None) {
            let (version, mut data) = (node.state().lower_file().cloned(), Vec::new());
            // The file's own READ will report an error.
            let read = self.read(tree, &node, |bytes| data = bytes.to_vec());
            if let (Ok(Some(_)), Some(version)) = (read, version) {
                fetched.push(fetched::File { id: node.id, version, data });
            }
        }
        true
    }

    /// `fill` puts a file in the buffer, and returns its length. False if the mount has other things to do.
    fn store_each<T>(
        &self,
        files: impl Iterator<Item = (Arc<Node>, T)>,
        fill: impl Fn(&Node, T) -> Result<Option<usize>>,
    ) -> bool {
        let mut stored = 0;
        for (count, (node, file)) in files.enumerate() {
            let looks_for_requests = count.is_multiple_of(STORES_PER_LOOK);
            match self.store(&node, || fill(&node, file), looks_for_requests) {
                Some(length) if stored + length < LARGEST_BATCH + LARGEST_FILE => stored += length,
                outcome => return outcome.is_some(),
            }
        }
        true
    }

    /// Returns how many bytes it has stored, or `None` if the mount has other things to do.
    fn store(
        &self,
        node: &Node,
        fill: impl FnOnce() -> Result<Option<usize>>,
        looks_for_requests: bool,
    ) -> Option<usize> {
        let _under_way = self.under_way.lock();
        let cancelled_before = *self.cancelled_at.lock();
        if cancelled_before.is_some_and(|at| at.elapsed() < PAUSE_AFTER_COLLISION) {
            return None;
        }
        self.storing.store(node.id, SeqCst);
        // A direct write is either counted by now, or going to wait.
        fence(SeqCst);
        let stored = (self.direct_writes.get() == 0)
            .then(|| self.fill_and_send(node, fill, looks_for_requests));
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
        node: &Node,
        fill: impl FnOnce() -> Result<Option<usize>>,
        looks_for_requests: bool,
    ) -> Result<Option<usize>> {
        if node.state().pages() != Pages::None {
            return Ok(Some(0));
        }
        let Some(length) = fill()? else { return Ok(Some(0)) };
        if looks_for_requests && self.has_requests_waiting() {
            return Ok(None);
        }
        node.state().pages_cached(Pages::Read);
        workarounds::store(self.device.as_fd(), node.id, &self.buffer, length)
            .map(|()| Some(length))
    }

    fn fill(&self, tree: &Tree, node: &Node) -> Result<Option<usize>> {
        let _entered = tree.enter();
        self.read(tree, node, |_| ())
    }

    fn fill_from(
        &self,
        node: &Node,
        fetched::File { version, data, .. }: fetched::File,
    ) -> Result<Option<usize>> {
        let state = node.state();
        let is_current = state.upper_id().is_none()
            && state.lower_file().is_some_and(|it| it.is_same_version(&version));
        drop(state);
        is_current.then(|| self.buffer.copy_from(&data)).transpose()
    }

    /// Reads a small file into the buffer, and shows it to `look`. The caller holds the pause lock.
    fn read(&self, tree: &Tree, node: &Node, look: impl FnOnce(&[u8])) -> Result<Option<usize>> {
        let fill = |file: &dyn Inode, size: u64| {
            let Some(whole) = file.whole_file() else {
                let mut data = vec![0; size as usize];
                if !file.read_cached_at(&mut data, 0)? {
                    self.transport.decoders.run_ahead(|| file.decoding_jobs(0..size));
                    return Ok(Seen::Nothing);
                }
                look(&data);
                return self.buffer.copy_from(&data).map(|_| Seen::whole(&data));
            };
            self.buffer.fill(whole.as_fd(), size as usize, |data| {
                look(data);
                // A short store would leave its last page unusable.
                if data.len() as u64 == size { Seen::whole(data) } else { Seen::Nothing }
            })
        };
        Ok(tree.read_once(node, 1..=LARGEST_FILE as u64, fill)?.map(|size| size as usize))
    }
}
