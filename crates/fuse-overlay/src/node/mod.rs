//! The files that somebody refers to. A node knows its parents and names, never a path.

mod table;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Weak};

use smallvec::SmallVec;
pub use table::Table;
use writeback::FileId;

use crate::cache::Key;
use crate::fds::Pin;
use crate::lower::{Lower, Stack};
use crate::sync::{Mutex, MutexGuard, RwLock};
use crate::sys::{Errno, FileType, Handle, Result};
use crate::upper::Staged;

pub type Name = Arc<OsStr>;

/// Dropping a node takes only leaf locks, so it is safe anywhere but under one of those.
pub struct Node {
    /// How the kernel addresses it: the inode number, unless another node had that first.
    pub id: u64,
    pub kind: FileType,
    /// Held to copy the node up, and to change what its note says.
    pub gate: Mutex<()>,
    state: Mutex<State>,
    directory: Option<Box<Directory>>,
    table: Arc<Table>,
}

/// A node's upper entry is renamed or removed only with this locked, so that whoever holds it can
/// reach the file through the first link.
#[derive(Default)]
pub struct State {
    pub number: u64,
    pub links: SmallVec<[Link; 1]>,
    /// Dropped at copy-up, except for directories.
    pub lower: Option<Lower>,
    pub upper: Option<UpperFile>,
    /// One node serves all names of this lower file, as `index=on` asks.
    pub indexed: bool,
    /// A change through the mount is bound to leave no setuid or setgid bit to clear.
    pub known_not_setid: bool,
    /// The kernel may have pages of it.
    pub paged: bool,
    /// It has been read, as it is before a mapping can store to it.
    pub was_read: bool,
    /// Somebody was given the upper file itself to write to.
    pub passed_through: bool,
    /// And has it open still.
    pub has_writers_past_us: bool,
}

pub struct Link {
    pub parent: Arc<Node>,
    pub name: Name,
}

#[derive(Default)]
pub struct UpperFile {
    pub id: FileId,
    /// How to reach the file, if not through a link.
    pub anchor: Option<Box<Anchor>>,
    /// It has no name left in the upper layer, so its data is not worth writing.
    pub unlinked: bool,
    /// Its note may say that its data was not on the disk when it was published.
    pub pending: bool,
    /// It holds only metadata. The data is in `State::lower`.
    pub metacopy: bool,
    /// Its number was worked out from the lower file of the same name, and is stored nowhere.
    pub number_inferred: bool,
    /// An fsync of this file alone makes it durable under its name.
    pub rooted: bool,
    /// It was created through this mount, and no fsync or barrier has promised any of its data.
    pub expendable: bool,
}

pub enum Anchor {
    Held {
        handle: Arc<Handle>,
        _pin: Option<Pin>,
    },
    /// A name in the workdir, where descriptors are short.
    Parked(Staged),
    /// A name in the index of hard links.
    Indexed(Name),
}

#[derive(Default)]
pub struct Directory {
    /// Exclusive to change the upper directory, shared to read it.
    pub entries: RwLock<()>,
    /// Held to add a looked-up child, so that one name gets one node.
    pub admission: Mutex<()>,
    /// Held while a copy-up has disturbed the times, and to read or set them. A leaf.
    pub times: Mutex<()>,
    /// Entries have changed since the cached listing was made.
    pub listing_outdated: AtomicBool,
    /// How many more of its files may be read before the kernel should list it afresh.
    pub relist_after: AtomicU32,
    children: parking_lot::Mutex<HashMap<Name, Weak<Node>>>,
}

impl Directory {
    pub fn child(&self, name: &OsStr) -> Option<Arc<Node>> {
        self.children.lock().get(name)?.upgrade()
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

impl State {
    pub fn stack(&self) -> Option<&Arc<Stack>> {
        self.lower.as_ref()?.dir()
    }

    pub fn anchor(&self) -> Option<&Anchor> {
        self.upper.as_ref()?.anchor.as_deref()
    }

    /// Whether something must be done before the file's data or name may change.
    pub fn is_unsettled(&self) -> bool {
        self.upper.as_ref().is_some_and(|upper| upper.pending || upper.metacopy)
    }

    pub fn has_link(&self, parent: &Node, name: &OsStr) -> bool {
        self.links.iter().any(|link| link.is(parent, name))
    }
}

impl Link {
    fn is(&self, parent: &Node, name: &OsStr) -> bool {
        std::ptr::eq(&*self.parent, parent) && *self.name == *name
    }
}

impl Node {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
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
        self.state().upper.as_ref().map(|upper| upper.id).ok_or(Errno::STALE)
    }

    pub fn edit_upper(&self, edit: impl FnOnce(&mut UpperFile)) {
        if let Some(upper) = &mut self.state().upper {
            edit(upper);
        }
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

    /// Records a name. Returns the anchor that the name makes needless, to drop outside the lock.
    pub fn add_link(
        self: &Arc<Self>,
        state: &mut State,
        parent: &Arc<Self>,
        name: &Name,
    ) -> Option<Box<Anchor>> {
        if let Some(directory) = &parent.directory {
            directory.children.lock().insert(name.clone(), Arc::downgrade(self));
        }
        state.links.push(Link { parent: parent.clone(), name: name.clone() });
        state.upper.as_mut()?.anchor.take_if(|anchor| !matches!(**anchor, Anchor::Indexed(_)))
    }

    pub fn remove_link(&self, state: &mut State, parent: &Self, name: &OsStr) {
        if let Some(directory) = &parent.directory {
            directory.forget_child(name, self);
        }
        state.links.retain(|link| !link.is(parent, name));
    }

    /// Leaves the directories that know this node, and returns them.
    fn orphan(&self) -> impl Iterator<Item = Arc<Self>> + use<> {
        let links = std::mem::take(&mut self.state().links);
        for link in &links {
            if let Some(directory) = &link.parent.directory {
                directory.forget_child(&link.name, self);
            }
        }
        links.into_iter().map(|link| link.parent)
    }
}

thread_local! {
    /// The parents that nodes being dropped on this thread have yet to let go of.
    static RELEASING: std::cell::RefCell<Option<Vec<Arc<Node>>>> = const { std::cell::RefCell::new(None) };
}

impl Drop for Node {
    fn drop(&mut self) {
        let parents = self.orphan();
        let state = std::mem::take(self.state.get_mut());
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
