//! Finds nodes by id, and keeps those alive that the kernel knows.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use dashmap::mapref::one::RefMut;
use dashmap::{DashMap, Entry};
use writeback::Writeback;

use super::{Facts, Knowledge, Locator, Node, State};
use crate::lower::Caches;
use crate::saved::schema::ExpectedForgets;
use crate::saved::{Saved, SavedNodes};
use crate::sync::Mutex;
use crate::sys::{self, Errno, FileType, Result};

/// No inode number has the top bit.
const FIRST_SPARE_ID: u64 = 1 << 63;
/// Closing the last descriptor of an unlinked file this large takes noticeable time.
const SLOW_TO_FREE: u64 = 4 << 20;
/// Each takes some microseconds, which are worth a thread once this many have been deleted.
const MANY_DELETIONS: u64 = 64;
const FORGETS_BETWEEN_TRIMS: u64 = 512;

/// No program chooses these keys, so a quick hash will do.
type ById<T> = DashMap<u64, T, foldhash::fast::RandomState>;

fn by_id<T>(shards: usize) -> ById<T> {
    DashMap::with_hasher_and_shard_amount(Default::default(), shards)
}

enum Slot {
    Known {
        node: Arc<Node>,
        lookups: u64,
    },
    /// Only we refer to it.
    Private(Weak<Node>),
}

impl Slot {
    fn node(&self) -> Option<Arc<Node>> {
        match self {
            Self::Known { node, .. } => Some(node.clone()),
            Self::Private(node) => node.upgrade(),
        }
    }
}

pub struct Table {
    slots: ById<Slot>,
    /// Files that another name may lead to, by the number of their upper or lower inode.
    shared: ById<Weak<Node>>,
    /// FORGETs to come for entries that were listed without being looked up, or were written off.
    expected_forgets: ById<u64>,
    pub saved: Saved,
    pub records: SavedNodes,
    next_spare_id: AtomicU64,
    releases: AtomicU64,
    deletions: AtomicU64,
    caches: Arc<Caches>,
    writeback: Writeback,
}

impl Table {
    pub fn new(caches: Arc<Caches>, writeback: Writeback, saved: &Saved) -> Arc<Self> {
        let (records, mut expected_forgets) = (SavedNodes::new(saved.clone()), by_id(4));
        expected_forgets
            .extend(saved.all().into_iter().map(|(id, ExpectedForgets(count))| (id, count)));
        let next_spare_id =
            records.dormant_ids().iter().fold(FIRST_SPARE_ID, |next, id| next.max(id + 1));
        Arc::new(Self {
            slots: by_id(16),
            shared: by_id(4),
            expected_forgets,
            saved: saved.clone(),
            records,
            next_spare_id: next_spare_id.into(),
            releases: 0.into(),
            deletions: 0.into(),
            caches,
            writeback,
        })
    }

    /// Makes a node, with the id `wanted` if that is free.
    pub fn insert(self: &Arc<Self>, wanted: u64, kind: FileType, state: State) -> Arc<Node> {
        let is_free = !self.records.is_dormant(wanted);
        let mut id = if is_free { wanted } else { self.next_spare_id.fetch_add(1, Relaxed) };
        let slot = loop {
            let slot = self.slots.entry(id);
            match &slot {
                Entry::Vacant(_) => break slot,
                Entry::Occupied(taken) => match taken.get() {
                    Slot::Private(node) if node.strong_count() == 0 => break slot,
                    _ => id = self.next_spare_id.fetch_add(1, Relaxed),
                },
            }
        };
        // Any other node is saved when it gets its name.
        let has_locator = state.locator().is_some();
        let node = self.build(id, kind, state);
        slot.insert(Slot::Private(Arc::downgrade(&node)));
        if has_locator {
            self.save(&node, &node.state());
        }
        node
    }

    pub(super) fn build(self: &Arc<Self>, id: u64, kind: FileType, state: State) -> Arc<Node> {
        Arc::new(Node {
            id,
            kind,
            knowledge: Knowledge::default(),
            copy_up_lock: Mutex::new(()),
            state: Mutex::new(state),
            directory: (kind == FileType::Directory).then(Box::default),
            table: self.clone(),
        })
    }

    /// For a node that was dormant, so that its id is free.
    pub(super) fn enter(&self, node: &Arc<Node>, lookups: u64) {
        let slot = match lookups {
            0 => Slot::Private(Arc::downgrade(node)),
            _ => Slot::Known { node: node.clone(), lookups },
        };
        self.slots.insert(node.id, slot);
    }

    /// The node that all names of `inode` share: the one there is, or else `new`.
    pub fn share(&self, inode: u64, new: &Arc<Node>) -> Arc<Node> {
        let mut known = self.shared.entry(inode).or_default();
        known.upgrade().unwrap_or_else(|| {
            *known = Arc::downgrade(new);
            new.clone()
        })
    }

    /// The node that was shared while `inode` had other names, if it still lives.
    pub fn shared(&self, inode: u64) -> Option<Arc<Node>> {
        self.shared.get(&inode)?.upgrade()
    }

    /// For an inode whose number may be given to another file from now on.
    pub fn unshare(&self, inode: u64) {
        self.shared.remove(&inode);
    }

    /// The names of a lower file no longer lead to `node`. They may lead to another by now.
    pub fn part(&self, inode: u64, node: &Node) {
        self.shared.remove_if(&inode, |_, known| std::ptr::eq(known.as_ptr(), node));
    }

    pub fn get(&self, id: u64) -> Result<Arc<Node>> {
        self.slots.get(&id).and_then(|slot| slot.node()).ok_or(Errno::STALE)
    }

    pub fn nodes(&self) -> Vec<Arc<Node>> {
        self.slots.iter().filter_map(|slot| slot.node()).collect()
    }

    pub fn len(&self) -> usize {
        self.slots.len() + self.records.dormant_count()
    }

    /// Whether the kernel has a node with this id.
    pub fn is_known(&self, id: u64) -> bool {
        self.records.dormant(id).is_some_and(|(lookups, _)| lookups > 0)
            || self.slots.get(&id).is_some_and(|slot| matches!(*slot, Slot::Known { .. }))
    }

    /// The kernel has been told of `node` once more.
    pub fn remember(&self, node: &Arc<Node>) {
        let Some(mut slot) = self.slots.get_mut(&node.id) else { return };
        match &mut *slot {
            Slot::Known { lookups, .. } => *lookups += 1,
            Slot::Private(_) => *slot = Slot::Known { node: node.clone(), lookups: 1 },
        }
        if let Slot::Known { lookups, .. } = *slot {
            self.records.set_lookups(node.id, lookups);
        }
    }

    pub fn expect_forget(&self, id: u64) {
        self.expect_forgets(id, 1);
    }

    fn expect_forgets(&self, id: u64, count: u64) {
        let mut expected = self.expected_forgets.entry(id).or_default();
        *expected += count;
        self.save_expected_forgets(id, *expected);
    }

    /// The caller holds the id's shard of the expected FORGETs.
    fn save_expected_forgets(&self, id: u64, count: u64) {
        match count {
            0 => self.saved.remove::<ExpectedForgets>(id),
            _ => self.saved.put(id, &ExpectedForgets(count)),
        }
    }

    /// Returns what is left of `count` for the node that has the id now.
    fn take_expected_forgets(&self, id: u64, mut count: u64) -> u64 {
        self.expected_forgets.remove_if_mut(&id, |_, expected| {
            let arrived = count.min(*expected);
            count -= arrived;
            *expected -= arrived;
            self.save_expected_forgets(id, *expected);
            *expected == 0
        });
        count
    }

    pub fn forget(&self, id: u64, mut count: u64) {
        if self.records.is_dormant(id) {
            count = self.take_expected_forgets(id, count);
            if self.records.forget_dormant(id, count) {
                return;
            }
        }
        // Under the shard's lock, so that the id cannot be written off and used again in between.
        let slot = self.slots.get_mut(&id);
        let count = self.take_expected_forgets(id, count);
        slot.into_iter().for_each(|slot| self.count_down(slot, count));
    }

    fn count_down(&self, mut slot: RefMut<'_, u64, Slot>, count: u64) {
        let Slot::Known { node, lookups } = &mut *slot else { return };
        *lookups = lookups.saturating_sub(count);
        self.records.set_lookups(node.id, *lookups);
        if *lookups == 0 {
            let last = node.clone();
            *slot = Slot::Private(Arc::downgrade(&last));
            drop(slot);
            drop(last);
        }
    }

    /// The node and its count of lookups, unless that is 0.
    pub fn known(&self, id: u64) -> Option<(Arc<Node>, u64)> {
        match &*self.slots.get(&id)? {
            Slot::Known { node, lookups } => Some((node.clone(), *lookups)),
            Slot::Private(_) => None,
        }
    }

    /// Lets go of a node that the kernel did not have while its count was `count`. A FORGET that is
    /// still on its way then does not hit the id's next node.
    pub fn write_off(&self, node: &Node, count: u64) {
        if let Some(slot) = self.slots.get_mut(&node.id)
            && matches!(*slot, Slot::Known { lookups, .. } if lookups == count)
        {
            self.expect_forgets(node.id, count);
            self.count_down(slot, count);
        }
    }

    /// The kernel sends no FORGET when it unmounts.
    pub fn forget_all(&self) {
        self.expected_forgets.clear();
        self.records.drop_dormant(|_| true);
        for node in self.nodes() {
            self.forget(node.id, u64::MAX);
        }
    }

    /// Removes every trace of a node that is being dropped.
    pub(super) fn release(&self, node: &Node, state: State) {
        let is_it = |known: &Weak<Node>| std::ptr::eq(known.as_ptr(), node);
        self.slots.remove_if(&node.id, |_, slot| {
            let is_ours = matches!(slot, Slot::Private(it) if is_it(it));
            // Under the shard's lock, so that the record cannot be that of the id's next node.
            is_ours.then(|| self.records.remove(node.id)).is_some()
        });
        for inode in [state.number()].into_iter().chain(state.upper_id()) {
            self.shared.remove_if(&inode, |_, known| is_it(known));
        }
        if node.is_dir() {
            self.caches.live_listings.remove(node.upper_key());
        }
        let handles = [node.upper_key(), node.lower_key()].map(|key| self.caches.fds.remove(key));
        // A size from an epoch that is over is good enough for this.
        let size = state.attributes().filter(|_| node.knowledge.forget(Facts::ATTRIBUTES));
        let size = size.map(|attributes| attributes.size);
        if let Some(locator) = state.upper.and_then(|upper| upper.locator)
            && node.is_file()
            && (self.is_one_of_many(&locator)
                || size.or_else(|| size_at(&locator)).is_some_and(|size| size >= SLOW_TO_FREE))
        {
            self.writeback.reap(Box::new((locator, handles)));
        }
        if (self.releases.fetch_add(1, Relaxed) + 1).is_multiple_of(FORGETS_BETWEEN_TRIMS) {
            self.give_memory_back();
        }
    }

    fn is_one_of_many(&self, locator: &Locator) -> bool {
        matches!(locator, Locator::Descriptor { .. })
            && ((self.deletions.fetch_add(1, Relaxed) + 1).is_multiple_of(MANY_DELETIONS)
                || self.writeback.is_reaping())
    }

    /// For a node that is about to stop standing for its name.
    pub fn remember_sighting(&self, state: &State) {
        if let Some(lower) = state.lower().filter(|_| state.upper_id().is_none()) {
            self.caches.sightings.forgotten(lower);
        }
    }

    fn give_memory_back(&self) {
        if self.slots.len().max(FORGETS_BETWEEN_TRIMS as usize) < self.slots.capacity() / 4 {
            self.slots.shrink_to_fit();
            self.shared.shrink_to_fit();
            sys::return_free_memory();
        }
    }
}

fn size_at(locator: &Locator) -> Option<u64> {
    let stat = match locator {
        Locator::Descriptor { handle, .. } => handle.stat(),
        Locator::WorkdirLink(staged) => staged.slot().place().stat(),
        Locator::IndexEntry(_) => return None,
    };
    stat.ok().map(|stat| stat.size)
}
