//! Looking up the entries of the lower directories that a walk is about to list, while it is busy
//! with the last one.
//!
//! A directory is expected once its parent has been listed or prepared. Each expected one that is then listed pays
//! for two guesses, and any other ends them, so wrong guesses stay few beside the right ones.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{Entry, Tree};
use crate::listing::Listing;
use crate::lower::Lower;
use crate::node::Node;
use crate::sys::Stat;

/// Two listings in a row may be a person's.
const FIRST_GUESS_AFTER: u32 = 3;
const MOST_GUESSES: u32 = 32;
const MOST_EXPECTED: usize = 512;
/// Of a larger directory, the rest is looked up when it is listed.
const MOST_ENTRIES: usize = 256;
/// No directory is begun while this many entries wait.
const MOST_WAITING: usize = 1024;
/// Listing a directory of more bytes than this would keep the next request waiting.
const LARGEST_DIRECTORY: u64 = 32 << 10;
const ENTRIES_PER_STEP: usize = 3;
/// What was seen longer ago than this is not given out.
const FRESH_FOR: Duration = Duration::from_secs(1);

/// The first entries of one directory, in the order of its listing, with their stored attributes.
pub struct Prepared {
    dir: Arc<Node>,
    since: Instant,
    entries: VecDeque<(u32, Arc<Node>, Stat)>,
}

#[derive(Default)]
struct Walk {
    /// The ids of directories. A walk takes the last one first.
    expected: VecDeque<u64>,
    hits: u32,
    guesses: u32,
    /// The oldest comes first.
    prepared: VecDeque<Prepared>,
    /// The listing of the last of those while it is unfinished, and the cookie to go on after.
    unfinished: Option<(Arc<Listing>, u32)>,
}

#[derive(Default)]
pub struct ListAhead {
    /// Only ever tried, but by [`Self::clear`], since its holder may be stuck in a layer.
    walk: Mutex<Walk>,
    is_due: AtomicBool,
    /// A directory was copied up while another thread had the walk.
    is_outdated: AtomicBool,
}

fn push(expected: &mut VecDeque<u64>, dirs: impl DoubleEndedIterator<Item = u64>) {
    expected.extend(dirs.rev());
    expected.drain(..expected.len().saturating_sub(MOST_EXPECTED));
}

impl Walk {
    fn take(&mut self, dir: &Node) -> Option<Prepared> {
        let at = self.prepared.iter().rposition(|it| it.dir.id == dir.id)?;
        if at + 1 == self.prepared.len() {
            self.unfinished = None;
        }
        self.prepared.remove(at)
    }

    fn is_due(&self) -> bool {
        self.unfinished.is_some() || self.guesses > 0 && !self.expected.is_empty()
    }
}

impl ListAhead {
    pub fn is_due(&self) -> bool {
        self.is_due.load(Relaxed)
    }

    /// Lets go of the nodes. No request may be running.
    pub fn clear(&self) {
        *self.walk.lock() = Walk::default();
    }

    /// The files of `dir` may be changed and deleted from now on, and must not be kept alive here.
    pub(super) fn copied_up(&self, dir: &Node) {
        match self.walk.try_lock() {
            Some(mut walk) => drop(walk.take(dir)),
            None => self.is_outdated.store(true, Relaxed),
        }
    }

    /// `dir` is about to be listed from its start. Returns what is ready of it.
    pub(super) fn begin(&self, dir: &Node) -> Option<Prepared> {
        let mut walk = self.walk.try_lock()?;
        let prepared = walk.take(dir);
        let waiting = || walk.expected.iter().rposition(|&id| id == dir.id);
        let at = if prepared.is_some() { None } else { waiting() };
        if prepared.is_none() && at.and_then(|at| walk.expected.remove(at)).is_none() {
            (walk.hits, walk.guesses) = (0, 0);
        }
        walk.hits = walk.hits.saturating_add(1);
        if walk.hits > FIRST_GUESS_AFTER {
            walk.guesses = (walk.guesses + 2).min(MOST_GUESSES);
        }
        self.is_due.store(walk.is_due(), Relaxed);
        prepared.filter(|it| it.since.elapsed() < FRESH_FOR)
    }

    /// These directories have just been given out in a listing, in this order.
    pub(super) fn expect(&self, dirs: &[u64]) {
        let Some(mut walk) = self.walk.try_lock().filter(|_| !dirs.is_empty()) else { return };
        push(&mut walk.expected, dirs.iter().copied());
        self.is_due.store(walk.is_due(), Relaxed);
    }
}

impl Tree {
    /// The entry that has `cookie`, if it is ready and its node still stands for what was seen.
    pub(super) fn take_prepared(
        &self,
        prepared: &mut Prepared,
        cookie: u32,
        name: &OsStr,
    ) -> Option<Entry> {
        let (_, node, stat) = prepared.entries.pop_front_if(|(at, ..)| *at == cookie)?;
        let state = node.state();
        let is_current = state.upper_id().is_none()
            && state.has_link(&prepared.dir, name)
            && state.lower_file().is_none_or(|file| file.is_as_looked_up(&stat));
        drop(state);
        is_current.then(|| self.entry(node, stat).ok())?
    }

    /// Does a little of the work. False if there is none, or now is not the time.
    pub fn list_ahead_step(&self) -> bool {
        let Some(_entered) = self.try_enter().filter(|_| self.list_ahead.is_due()) else {
            return false;
        };
        let Some(mut walk) = self.list_ahead.walk.try_lock() else { return false };
        walk.unfinished = layer::guessing(|| match walk.unfinished.take() {
            Some((listing, cookie)) => {
                let Walk { prepared, expected, .. } = &mut *walk;
                let next = prepared.back_mut().and_then(|it| self.prepare(it, &listing, cookie));
                if let Some(done) = prepared.back().filter(|_| next.is_none()) {
                    let subdirs = done.entries.iter().filter(|(_, node, _)| node.is_dir());
                    push(expected, subdirs.map(|(_, node, _)| node.id));
                }
                next.map(|cookie| (listing, cookie))
            }
            None => self.prepare_next(&mut walk).map(|listing| (listing, 0)),
        });
        if self.list_ahead.is_outdated.swap(false, Relaxed) {
            *walk = Walk::default();
        }
        self.list_ahead.is_due.store(walk.is_due(), Relaxed);
        true
    }

    /// An error is left for the request to meet.
    fn prepare_next(&self, walk: &mut Walk) -> Option<Arc<Listing>> {
        while walk.prepared.pop_front_if(|it| it.since.elapsed() >= FRESH_FOR).is_some() {}
        if walk.prepared.iter().map(|it| 1 + it.entries.len()).sum::<usize>() >= MOST_WAITING {
            walk.guesses = 0;
            return None;
        }
        let dir = self.table.get(walk.expected.pop_back()?).ok()?;
        let is_prepared = walk.prepared.iter().any(|it| it.dir.id == dir.id);
        if is_prepared || dir.directory().ok()?.positions().was_read() {
            return None;
        }
        walk.guesses = walk.guesses.checked_sub(1)?;
        let stack = {
            let state = dir.state();
            state.lower().and_then(Lower::dir).filter(|_| state.upper_id().is_none())?.clone()
        };
        let is_cheap = stack.size() <= LARGEST_DIRECTORY
            && stack.dirs().iter().all(|it| it.is_on_local_disk());
        let listing = is_cheap.then(|| stack.listing().ok())??;
        walk.prepared.push_back(Prepared { dir, since: Instant::now(), entries: VecDeque::new() });
        Some(listing)
    }

    /// Returns the cookie to go on after, unless this was all.
    fn prepare(&self, prepared: &mut Prepared, listing: &Listing, cookie: u32) -> Option<u32> {
        let mut names = listing.after(cookie.into());
        let mut last = None;
        for _ in 0..ENTRIES_PER_STEP {
            let listed = names.next().filter(|_| prepared.entries.len() < MOST_ENTRIES)?;
            // A node that was there already has no attributes at hand.
            if let Some((node, Some(stat))) = self.find(&prepared.dir, listed.name).ok()? {
                prepared.entries.push_back((listed.hash, node, stat));
            }
            last = Some(listed.hash);
        }
        last
    }
}
