//! Listing merged directories.

use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::list_ahead::Prepared;
use super::{Entry, Tree};
use crate::listing::{FIRST_COOKIE, Listing, LiveListing, Merger, Positions};
use crate::node::Node;
use crate::sys::{Errno, FileType, Filesystem, Name, Result};

/// How many entries are taken from a live listing at once. They are looked up outside its lock.
const BATCH: usize = 64;

pub struct DirEntry<'a> {
    pub name: &'a OsStr,
    /// Where to go on after this entry.
    pub cookie: u64,
    pub kind: FileType,
    /// `None` for one that is there but cannot be looked up.
    pub entry: Option<Entry>,
}

enum ForReader {
    /// Of a lower directory in which each name's hash is its cookie.
    Fixed(Arc<Listing>),
    Live(Arc<Mutex<LiveListing>>),
}

/// Whether libfuse or NFS has made this name, for a file that was deleted while we had it open.
/// Such a name goes away by itself, a moment after the close.
fn stands_for_deleted_file(name: &OsStr) -> bool {
    [(".fuse_hidden", 16), (".nfs", 24)].into_iter().any(|(prefix, digits)| {
        let rest = name.as_encoded_bytes().strip_prefix(prefix.as_bytes());
        rest.is_some_and(|rest| rest.len() == digits && rest.iter().all(u8::is_ascii_hexdigit))
    })
}

fn next_batch(live: &Mutex<LiveListing>, cookie: u64) -> Vec<(u32, Name, FileType)> {
    let live = live.lock();
    live.after(cookie).take(BATCH).map(|(at, name, kind)| (at, name.clone(), kind)).collect()
}

impl Tree {
    /// Offers `add` the entries after `cookie`, without `.` and `..`, until it has had enough.
    pub fn read_dir(
        &self,
        dir: &Arc<Node>,
        cookie: u64,
        mut add: impl FnMut(DirEntry<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let may_guess = !self.layers.reading.lowers_change;
        let prepared = (may_guess && cookie == 0).then(|| self.list_ahead.begin(dir)).flatten();
        let mut subdirs = SmallVec::<[u64; 32]>::new();
        let listed = self.offer_entries(dir, cookie, prepared, |listed| {
            let subdir =
                listed.entry.as_ref().map(|it| &it.node).filter(|it| it.is_dir()).map(|it| it.id);
            add(listed)?;
            subdirs.extend(subdir.filter(|_| may_guess));
            ControlFlow::Continue(())
        });
        self.list_ahead.expect(&subdirs);
        listed
    }

    fn offer_entries(
        &self,
        dir: &Arc<Node>,
        mut cookie: u64,
        mut prepared: Option<Prepared>,
        mut add: impl FnMut(DirEntry<'_>) -> ControlFlow<()>,
    ) -> Result<()> {
        let mut offer = |cookie: u32, name: &OsStr, kind, prepared: Option<Entry>| {
            let entry = match prepared.map_or_else(|| self.lookup(dir, name), |it| Ok(Some(it))) {
                Ok(None) => return Ok(ControlFlow::Continue(())),
                Ok(entry) => entry,
                Err(errno @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => return Err(errno),
                Err(_) => None,
            };
            let kind = entry.as_ref().map_or(kind, |entry| entry.stat.kind);
            Ok(add(DirEntry { name, cookie: cookie.into(), kind, entry }))
        };
        if cookie < FIRST_COOKIE.into() && self.layers.reading.lowers_change {
            self.caches.live_listings.remove(dir.upper_key());
        }
        let live = match self.listing_for_reader(dir)? {
            ForReader::Live(live) => live,
            ForReader::Fixed(listing) => {
                for listed in listing.after(cookie) {
                    let ready = prepared
                        .as_mut()
                        .and_then(|it| self.take_prepared(it, listed.hash, listed.name));
                    if offer(listed.hash, listed.name, listed.kind, ready)?.is_break() {
                        break;
                    }
                }
                return Ok(());
            }
        };
        if cookie < FIRST_COOKIE.into() {
            live.lock().begin_pass();
        }
        loop {
            let batch = next_batch(&live, cookie);
            for (at, name, kind) in &batch {
                if offer(*at, name, *kind, None)?.is_break() {
                    return Ok(());
                }
                cookie = (*at).into();
            }
            if batch.len() < BATCH {
                return Ok(());
            }
        }
    }

    fn listing_for_reader(&self, dir: &Node) -> Result<ForReader> {
        let (directory, cache) = (dir.directory()?, &self.caches.live_listings);
        let _entries = directory.share_entries();
        if let Some(live) = cache.get(dir.upper_key()) {
            return Ok(ForReader::Live(live));
        }
        let (listing, is_upper) = (self.listing_locked(dir)?, dir.is_upper());
        let mut positions = directory.positions();
        if !is_upper && !self.layers.reading.lowers_change && positions.read_as_it_is(&listing) {
            return Ok(ForReader::Fixed(listing));
        }
        Ok(ForReader::Live(self.keep_listing(dir, positions.place_all(&listing))))
    }

    fn keep_listing(&self, dir: &Node, live: LiveListing) -> Arc<Mutex<LiveListing>> {
        let (bytes, live) = (live.bytes(), Arc::new(Mutex::new(live)));
        self.caches.live_listings.insert(dir.upper_key(), live.clone(), bytes);
        live
    }

    /// The caller holds the entries lock of `dir` exclusively.
    pub fn name_added(&self, dir: &Node, name: &OsStr, kind: FileType) {
        self.change_listing(dir, |positions, live| positions.added(live, name, kind));
    }

    /// The caller holds the entries lock of `dir` exclusively.
    pub fn name_removed(&self, dir: &Node, name: &OsStr) {
        self.change_listing(dir, |positions, live| positions.removed(live, name));
    }

    fn change_listing(
        &self,
        dir: &Node,
        change: impl FnOnce(&mut Positions, Option<&mut LiveListing>),
    ) {
        let positions = dir.directory().ok().map(|directory| directory.positions());
        let Some(mut positions) = positions.filter(|it| it.was_read()) else { return };
        let cache = &self.caches.live_listings;
        let Some(cached) = cache.get(dir.upper_key()) else { return change(&mut positions, None) };
        let mut live = cached.lock();
        change(&mut positions, Some(&mut live));
        // The cache learns of the new size now and then.
        if live.len().is_multiple_of(BATCH) {
            cache.insert(dir.upper_key(), cached.clone(), live.bytes());
        }
    }

    /// The names that the directory has now.
    pub fn listing(&self, dir: &Node) -> Result<Arc<Listing>> {
        let _entries = dir.directory()?.share_entries();
        self.listing_locked(dir)
    }

    /// The caller holds the entries lock of `dir`.
    pub fn is_empty(&self, dir: &Node) -> Result<bool> {
        let live = self.caches.live_listings.get(dir.upper_key());
        let first = live.and_then(|live| Some(live.lock().after(0).next()?.1.clone()));
        if first.is_some_and(|name| matches!(self.resolve(dir, &name), Ok(Some(_)))) {
            return Ok(false);
        }
        // Another daemon may have added to it, and what is taken for empty gets deleted.
        self.caches.live_listings.remove(dir.upper_key());
        let listing = self.listing_locked(dir)?;
        // Some programs try to remove a directory after each of its entries.
        if dir.is_upper() && !listing.is_empty() {
            let mut positions = dir.directory()?.positions();
            self.keep_listing(dir, positions.place_all(&listing));
        }
        Ok(listing.is_empty())
    }

    /// The caller holds the entries lock of `dir`.
    fn listing_locked(&self, dir: &Node) -> Result<Arc<Listing>> {
        if dir.is_removed() {
            return Ok(Arc::default());
        }
        let stack = dir.stack();
        if !dir.is_upper() {
            return stack.ok_or(Errno::STALE)?.listing();
        }
        let (layer, handle) = (self.upper_layer()?, self.upper_dir(dir)?);
        let mut own = self.caches.fds.opening(|| layer.list(&*handle))?;
        self.check_names(dir, &own);
        if layer.filesystem == Filesystem::Remote {
            own.entries.retain(|entry| !stands_for_deleted_file(&entry.name));
        }
        let mut merger = Merger::default();
        merger.add(own, stack.is_some());
        if let Some(stack) = stack {
            merger.add_merged(&*stack.listing()?);
        }
        Ok(Arc::new(merger.finish()))
    }
}
