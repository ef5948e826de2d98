//! The merged tree: what one name means across the layers, and how a node's file is opened.
//!
//! Nothing here decides what an operation means, or when data must be on the disk.

mod dormant;
mod handles;
mod knowledge;
mod list_ahead;
mod name_change;
mod numbers;
mod preserve;
mod readdir;
mod reload;
mod resolve;
mod restored;
mod versions;
mod walk;

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

pub use knowledge::Changing;
use layer::{DirLayer, Reading};
pub use name_change::Step;
pub use preserve::times_of;

#[cfg(test)]
pub use readdir::DirEntry;
pub use reload::{Paused, Reloaded, Stale};
pub use resolve::{Entry, check_name, entry_hidden_by};
pub use walk::{Unread, or_pass_over};
use writeback::Writeback;

use crate::ids::Ids;
use crate::ino::{Numbering, ROOT};
use crate::lower::{Caches, Lower, Lowers};
use crate::node::{DurabilityTag, Node, Pages, State, Table, UpperFile};
use crate::options::Options;
use crate::saved::Saved;
use crate::sync::{RwLock, RwLockReadGuard};
use crate::sys::{Errno, FileType, Result};
use crate::upper::{Index, Upper};

type Listener = Box<dyn Fn(&Node) + Send + Sync>;

/// The layer above the lower ones.
pub enum Top {
    None,
    ReadOnly(DirLayer),
    Writable(Upper),
}

/// The directories that a tree merges.
pub struct LayerSet {
    pub lowers: Arc<Lowers>,
    pub top: Top,
    pub index: Option<Index>,
    pub reading: Arc<Reading>,
}

pub struct Tree {
    pub root: Arc<Node>,
    pub table: Arc<Table>,
    pub layers: LayerSet,
    pub caches: Arc<Caches>,
    pub numbering: Numbering,
    pub ids: Ids,
    pub list_ahead: list_ahead::ListAhead,
    /// Empty entries that were made only to be mounted on, for a review to look through.
    pub placeholders: OnceLock<HashMap<PathBuf, Beneath>>,
    options: Arc<Options>,
    on_renumbering: parking_lot::RwLock<Option<Listener>>,
    pause: RwLock<()>,
    pauses: AtomicU64,
    /// Held for work that follows a restart. It is taken before the pause lock.
    catching_up: parking_lot::Mutex<()>,
}

/// What the merged tree would have in a placeholder's place.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Beneath {
    Nothing,
    /// An entry that a lower layer has got since.
    Lower,
}

/// Holds the pause lock, shared.
pub struct Entered<'a> {
    tree: &'a Tree,
    guard: Option<RwLockReadGuard<'a, ()>>,
}

impl Entered<'_> {
    /// Lets `refresh` and `apply` run while `job` does.
    pub fn unlocked(&mut self, job: impl FnOnce()) {
        self.guard = None;
        job();
        self.guard = Some(self.tree.pause.read());
    }
}

impl Tree {
    /// `upper_root` is the number of the upper layer's root. `reaper` frees large deleted files.
    pub fn new(
        options: Arc<Options>,
        layers: LayerSet,
        numbering: Numbering,
        ids: Ids,
        upper_root: Option<u64>,
        reaper: Writeback,
        saved: &Saved,
    ) -> Arc<Self> {
        let caches = layers.lowers.caches().clone();
        let (table, below) =
            (Table::new(caches.clone(), reaper, saved), Lower::Dir(layers.lowers.root()));
        let root = match upper_root.map(|id| UpperFile::new(id, DurabilityTag::default())) {
            Some(upper) => State::in_upper(ROOT, upper, Some(below)),
            None => State::lower_only(ROOT, below, false),
        };
        let root = table.insert(ROOT, FileType::Directory, root);
        let (list_ahead, on_renumbering, pause, pauses, catching_up) = Default::default();
        Arc::new(Self {
            root,
            table,
            layers,
            caches,
            numbering,
            ids,
            list_ahead,
            placeholders: OnceLock::new(),
            options,
            on_renumbering,
            pause,
            pauses,
            catching_up,
        })
    }

    /// `None` unless `path` is an empty placeholder.
    pub fn beneath(&self, path: &Path) -> Option<Beneath> {
        self.placeholders.get()?.get(path).copied()
    }

    /// Takes the pause lock, shared. A request holds it so that `refresh` and `apply` wait.
    pub fn enter(&self) -> Entered<'_> {
        Entered { tree: self, guard: Some(self.pause.read()) }
    }

    /// `None` while `refresh` or `apply` runs or waits.
    pub fn try_enter(&self) -> Option<Entered<'_>> {
        Some(Entered { tree: self, guard: Some(self.pause.try_read()?) })
    }

    /// How often `refresh` and `apply` have run. What was read ahead before one is worthless.
    pub fn pauses(&self) -> u64 {
        self.pauses.load(Relaxed)
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn is_read_only(&self) -> bool {
        self.writable().is_err()
    }

    pub fn writable(&self) -> Result<&Upper> {
        match &self.layers.top {
            Top::Writable(upper) => Ok(upper),
            _ => Err(Errno::ROFS),
        }
    }

    pub fn upper_layer(&self) -> Result<&DirLayer> {
        match &self.layers.top {
            Top::None => Err(Errno::ROFS),
            Top::ReadOnly(layer) => Ok(layer),
            Top::Writable(upper) => Ok(&upper.layer),
        }
    }

    pub fn index(&self) -> Option<&Index> {
        self.layers.index.as_ref()
    }

    pub fn lower_has(&self, parent: &Node, name: &OsStr) -> Result<bool> {
        parent.stack().map_or(Ok(false), |stack| stack.has(name))
    }

    /// Whether the kernel may hold data of `node` that it has not sent yet.
    pub fn may_be_dirty_in_kernel(&self, node: &Node, state: &State) -> bool {
        node.is_file()
            && !self.is_read_only()
            && (state.pages() >= Pages::Written || self.options.writeback_cache)
    }
}

impl Drop for Tree {
    /// The table and the nodes that the kernel knew hold each other.
    fn drop(&mut self) {
        self.table.forget_all();
    }
}
