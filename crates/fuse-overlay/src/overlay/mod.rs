//! The overlay itself: synchronous, addressed by node, and in no need of a mount.
//!
//! Locks are taken in this order:
//!
//! 1. the pause lock, shared by every request and exclusive for `refresh` and `apply`
//! 2. a node's gate, one at a time; data is copied and synced under this alone
//! 3. directories' `entries`, by node id
//! 4. a directory's `admission`
//! 5. nodes' `state`, by node id
//! 6. a directory's `times`, then the upper layer's modes
//! 7. leaves: children, table shards, caches, records, the writeback tracker

mod backlog;
mod facts;
mod open;
mod reach;
mod recovery;
mod reload;
mod resolve;
mod walk;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock, Weak};

use dashmap::DashMap;
pub use facts::Facts;
pub use recovery::{data_bytes, old_name_record, same_content};
pub use reload::Stale;
pub use resolve::{Entry, check_name};
use writeback::{FileId, Writeback};

use crate::ids::Ids;
use crate::ino::Numbering;
use crate::layer::Layer;
use crate::lower::{Caches, Lowers};
use crate::node::{Node, State, Table};
use crate::options::Options;
use crate::sync::{Mutex, RwLock, RwLockReadGuard};
use crate::sys::{Errno, Handle, Result};
use crate::upper::{Index, Upper};

type Listener = Box<dyn Fn(&Node) + Send + Sync>;

pub struct Overlay {
    pub options: Options,
    pub root: Arc<Node>,
    pub table: Arc<Table>,
    pub lowers: Arc<Lowers>,
    pub caches: Arc<Caches>,
    pub numbering: Numbering,
    pub ids: Ids,
    pub index: Option<Index>,
    /// The numbers of copied-up files that cannot carry a note.
    pub unstored_numbers: DashMap<FileId, u64>,
    pub copy_ups: AtomicU64,
    /// Bytes that copy-ups have left unwritten, and that no caller has been held back for.
    pub unthrottled_bytes: AtomicU64,
    /// Told of each node that a copy-up gives another inode number.
    pub on_renumbering: OnceLock<Listener>,
    upper_layer: Option<Arc<Layer>>,
    /// `None` if read-only.
    upper: Option<Upper>,
    pub reading: Arc<crate::layer::Reading>,
    writeback: Writeback,
    inheritance: backlog::Inheritance,
    /// Locked, shared, while we serve the upper, so that other daemons and the tools can tell.
    serving: Mutex<Option<Handle>>,
    warnings: Vec<String>,
    pause: RwLock<()>,
    this: Weak<Self>,
}

impl Overlay {
    /// To be held for the length of a request, by those who may run beside `refresh` or `apply`.
    pub fn enter(&self) -> RwLockReadGuard<'_, ()> {
        self.pause.read()
    }

    pub fn is_read_only(&self) -> bool {
        self.upper.is_none()
    }

    /// Whether the kernel may hold data of `node` that it has not sent yet.
    pub fn may_be_dirty_in_kernel(&self, node: &Node, state: &State) -> bool {
        node.is_file() && !self.is_read_only() && (state.paged || self.options.writeback_cache)
    }

    pub fn writable(&self) -> Result<&Upper> {
        self.upper.as_ref().ok_or(Errno::ROFS)
    }

    pub fn upper_layer(&self) -> Result<&Layer> {
        self.upper_layer.as_deref().ok_or(Errno::ROFS)
    }

    pub fn writeback(&self) -> &Writeback {
        &self.writeback
    }

    pub fn warnings(&self) -> Vec<String> {
        self.warnings.clone()
    }

    pub fn stop_serving(&self) {
        drop(self.serving.lock().take());
    }

    pub fn shares_upper(&self) -> bool {
        self.serving.lock().as_ref().is_some_and(|lock| lock.share_lock() == Ok(false))
    }

    /// Tells the layers which device is our own mount, so that they never enter it.
    pub fn mounted_as(&self, device: u64) {
        self.reading.fence.mounted_as(device);
    }
}
