//! The files that somebody refers to. A node knows its parents and names, never a path.

mod knowledge;
mod links;
mod saved;
mod state;
mod table;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Weak};

pub use knowledge::{Attributes, Facts, Knowledge, Moment};
pub use links::Link;
pub use saved::StateGuard;
use smallvec::SmallVec;
pub use state::{Content, DurabilityTag, Locator, State, UpperFile};
pub use table::Table;
use writeback::FileId;

use crate::cache::Key;
use crate::listing::Positions;
use crate::lower::Stack;
pub use crate::saved::schema::{Pages, Passthrough};
use crate::sync::{Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};
use crate::sys::{Errno, FileType, Name, Result};

/// Dropping a node takes only leaf locks, so it is safe anywhere but under one of those.
pub struct Node {
    /// How the kernel addresses it: the inode number, unless another node had that first.
    pub id: u64,
    pub kind: FileType,
    pub knowledge: Knowledge,
    copy_up_lock: Mutex<()>,
    state: Mutex<State>,
    directory: Option<Box<Directory>>,
    table: Arc<Table>,
}

// With its two counts and the allocator's header, a node fills 208 bytes.
#[cfg(not(feature = "shuttle"))]
const _: () = assert!(size_of::<Node>() <= 184);

#[derive(Default)]
pub struct Directory {
    entries: RwLock<()>,
    new_child: Mutex<()>,
    times: Mutex<()>,
    positions: parking_lot::Mutex<Positions>,
    /// How many more of its files may be read before the kernel should list it afresh.
    relist_after: AtomicU32,
    /// How often read-ahead may still go through its children, which a listing has paid for.
    scans_left: AtomicU8,
    /// The lookups that the upper directory was asked in vain, since its names were last known.
    pub wasted_probes: AtomicU32,
    children: parking_lot::Mutex<HashMap<Name, Weak<Node>>>,
}

impl Directory {
    /// Held to read the upper directory.
    pub fn share_entries(&self) -> RwLockReadGuard<'_, ()> {
        self.entries.read()
    }

    /// Held to change the upper directory.
    pub fn lock_entries(&self) -> RwLockWriteGuard<'_, ()> {
        self.entries.write()
    }

    /// Held to add a child that was looked up, so that one name gets one node.
    pub fn lock_new_child(&self) -> MutexGuard<'_, ()> {
        self.new_child.lock()
    }

    /// Held to read or set the directory's times, and while a copy-up has disturbed them.
    pub fn lock_times(&self) -> MutexGuard<'_, ()> {
        self.times.lock()
    }

    /// Only the directory's live listing, and the cache of those, may be locked under this.
    pub fn positions(&self) -> parking_lot::MutexGuard<'_, Positions> {
        self.positions.lock()
    }

    /// Sets how many files may be read before listing the directory again is worth its cost.
    pub fn relist_after(&self, reads: impl Fn(u32) -> u32) {
        self.relist_after.update(Relaxed, Relaxed, reads);
    }

    /// Counts the first read of one of its files. True for the read that makes a listing due.
    pub fn count_first_read(&self) -> bool {
        self.relist_after.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)) == Ok(1)
    }

    pub fn allow_scans(&self, count: u8) {
        self.scans_left.store(count, Relaxed);
    }

    pub fn take_scan(&self) -> bool {
        self.scans_left.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok()
    }

    pub fn child(&self, name: &OsStr) -> Option<Arc<Node>> {
        self.children.lock().get(name)?.upgrade()
    }

    /// Unlike [`Self::child`], this counts a node that is being dropped.
    pub fn has_child(&self, name: &OsStr) -> bool {
        self.children.lock().contains_key(name)
    }

    pub fn child_count(&self) -> usize {
        self.children.lock().len()
    }

    pub fn children(&self) -> Vec<(Name, Arc<Node>)> {
        let children = self.children.lock();
        children.iter().filter_map(|(name, node)| Some((name.clone(), node.upgrade()?))).collect()
    }

    fn forget_child(&self, name: &OsStr, node: &Node) {
        let mut children = self.children.lock();
        if children.get(name).is_some_and(|known| std::ptr::eq(known.as_ptr(), node)) {
            children.remove(name);
        }
        if children.len() < children.capacity() / 8 {
            children.shrink_to_fit();
        }
    }
}

impl Node {
    pub fn state(&self) -> StateGuard<'_> {
        StateGuard::new(self)
    }

    /// `None` while another thread has the state, as one may that is stuck in a layer.
    pub fn try_state(&self) -> Option<StateGuard<'_>> {
        StateGuard::try_new(self)
    }

    /// Like [`Self::first_link`], without waiting.
    pub fn try_first_link(&self) -> Option<(Arc<Self>, Name)> {
        self.try_state()?.links.first().map(|link| (link.parent.clone(), link.name.clone()))
    }

    /// Held to copy the node up, and to change what its note says.
    pub fn lock_copy_up(&self) -> MutexGuard<'_, ()> {
        self.copy_up_lock.lock()
    }

    pub fn directory(&self) -> Result<&Directory> {
        self.directory.as_deref().ok_or(Errno::NOTDIR)
    }

    pub fn is_dir(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.kind == FileType::RegularFile
    }

    pub fn is_root(&self) -> bool {
        self.id == crate::ino::ROOT
    }

    pub fn is_upper(&self) -> bool {
        self.state().upper.is_some()
    }

    pub fn is_removed(&self) -> bool {
        !self.is_root() && self.state().links.is_empty()
    }

    pub fn upper_id(&self) -> Result<FileId> {
        self.state().upper_id().ok_or(Errno::STALE)
    }

    pub fn stack(&self) -> Option<Arc<Stack>> {
        self.state().stack().cloned()
    }

    pub fn first_link(&self) -> Option<(Arc<Self>, Name)> {
        self.state().links.first().map(|link| (link.parent.clone(), link.name.clone()))
    }

    pub fn parent(&self) -> Option<Arc<Self>> {
        self.state().links.first().map(|link| link.parent.clone())
    }

    /// From the root, through the first of its names. `None` if it has lost them all.
    pub fn path(self: &Arc<Self>) -> Option<PathBuf> {
        self.path_through(Self::first_link)
    }

    /// Like [`Self::path`], for a caller who may hold the state of a node.
    pub fn try_path(self: &Arc<Self>) -> Option<PathBuf> {
        self.path_through(|node| (0..100).find_map(|_| node.try_first_link()))
    }

    fn path_through(
        self: &Arc<Self>,
        first_link: impl Fn(&Self) -> Option<(Arc<Self>, Name)>,
    ) -> Option<PathBuf> {
        let mut names = Vec::new();
        let mut at = self.clone();
        while !at.is_root() {
            let (parent, name) = first_link(&at)?;
            names.push(name);
            at = parent;
        }
        Some(names.iter().rev().map(|name| &**name).collect())
    }

    /// Nearest first.
    pub fn ancestors(&self) -> impl Iterator<Item = Arc<Self>> + use<> {
        std::iter::successors(self.parent(), |node| node.parent())
    }

    /// The key of its upper descriptor and of its listing.
    pub fn upper_key(&self) -> Key {
        Key::of(self)
    }

    pub fn lower_key(&self) -> Key {
        Key::of(self).second()
    }

    /// Records a name. Returns the locator that the name makes needless, to drop outside the lock.
    pub fn add_link(
        self: &Arc<Self>,
        state: &mut State,
        parent: &Arc<Self>,
        name: &Name,
    ) -> Option<Box<Locator>> {
        if let Some(directory) = &parent.directory {
            directory.children.lock().insert(name.clone(), Arc::downgrade(self));
        }
        state.links.add(Link { parent: parent.clone(), name: name.clone() });
        let locator = &mut state.upper.as_mut()?.locator;
        locator.take_if(|locator| !matches!(**locator, Locator::IndexEntry(_)))
    }

    /// Like [`Self::add_link`], for a name that was just made for the upper file.
    pub fn add_hard_link(
        self: &Arc<Self>,
        state: &mut State,
        parent: &Arc<Self>,
        name: &Name,
    ) -> Option<Box<Locator>> {
        if let Some(file) = &mut state.upper {
            file.unlinked = false;
        }
        state.deleted = None;
        self.add_link(state, parent, name)
    }

    /// Gives up a name that the upper may still have.
    pub fn leave_link(&self, state: &mut State, parent: &Self, name: &OsStr) {
        parent.knowledge.forget(Facts::NAMES);
        self.knowledge.forget(Facts::all());
        self.remove_link(state, parent, name);
    }

    /// For a name that has just been removed or renamed, which may have left a whiteout.
    pub fn remove_link(&self, state: &mut State, parent: &Self, name: &OsStr) {
        parent.knowledge.forget(Facts::NO_WHITEOUTS);
        self.knowledge.forget(Facts::TIMES);
        if let Some(directory) = &parent.directory {
            directory.forget_child(name, self);
        }
        state.links.remove(parent, name);
    }

    /// Leaves the directories that know this node, and returns them.
    fn orphan(&self) -> impl Iterator<Item = Arc<Self>> + use<> {
        let mut state = self.state.lock();
        let (links, is_upper) = (std::mem::take(&mut state.links), state.upper.is_some());
        drop(state);
        for link in links.iter() {
            if is_upper {
                link.parent.knowledge.forget(Facts::NAMES);
            }
            if let Some(directory) = &link.parent.directory {
                directory.forget_child(&link.name, self);
            }
        }
        links.iter().map(|link| link.parent.clone()).collect::<SmallVec<[_; 1]>>().into_iter()
    }
}

thread_local! {
    /// The parents that nodes being dropped on this thread have yet to let go of.
    static RELEASING: std::cell::RefCell<Option<Vec<Arc<Node>>>> = const { std::cell::RefCell::new(None) };
}

impl Drop for Node {
    fn drop(&mut self) {
        let had_name = !self.state.get_mut().links.is_empty();
        let parents = self.orphan();
        let state = std::mem::take(self.state.get_mut());
        if had_name {
            self.table.remember_sighting(&state);
        }
        self.table.release(self, state);
        // Only the outermost drop lets go of parents, or a deep tree would overflow the stack.
        // While the thread itself ends there is no list, and they go the ordinary way.
        let outermost = RELEASING.try_with(|list| {
            let mut list = list.borrow_mut();
            let outermost = list.is_none();
            list.get_or_insert_default().extend(parents);
            outermost
        });
        if outermost == Ok(true) {
            while let Some(parent) = RELEASING.with_borrow_mut(|list| list.as_mut()?.pop()) {
                drop(parent);
            }
            RELEASING.set(None);
        }
    }
}
