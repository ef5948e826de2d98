//! What the kernel may have cached or dirtied of the mount. Nothing else acts on that.
//!
//! Without OPEN the daemon never hears of a mapping, so any cached page may have been stored to. A
//! handler says what it is about to do with [`PageCache::begin`], keeps the guard until it has
//! replied, and decides none of the following itself.
//!
//! | The rule | Kept by |
//! |---|---|
//! | Data that is read ahead never lands on top of a change | `begin`, `read_ahead` |
//! | A dirty page never arrives after a change that it would undo | `begin` |
//! | No page keeps data that the file does not have, or mixes two versions | `data` |
//! | A barrier gets every dirty page | `dirty` |
//! | What has changed behind the kernel's back is dropped | `expire` |

mod data;
mod dirty;
mod expire;
mod fetched;
mod guesses;
mod read_ahead;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

pub use data::{Write, WritePath};
pub use dirty::Mounted;
use fuser::Notifier;

use super::root::Root;
use super::transport::{Pool, Transport};
use crate::node::{Node, Pages};
use crate::ops;
use crate::sync::Counted;
use crate::tree::{Entered, Tree};

/// Dropping the pages of a file up to this size takes no noticeable time.
const QUICK_TO_DROP: u64 = 32 << 20;

pub struct PageCache {
    tree: Arc<Tree>,
    transport: Arc<Transport>,
    root: Root,
    pub mounted: Option<Mounted>,
    device: Arc<OwnedFd>,
    notifier: OnceLock<Notifier>,
    /// For notifications that wait for other requests, which may need the transport's pool.
    notifying: Pool,
    dirty: dirty::DirtyPages,
    read_ahead: read_ahead::ReadAhead,
    /// The kernel keeps the pages of other descriptors in step with a direct write.
    has_coherent_direct_writes: bool,
}

/// What a request is about to do with a file.
#[derive(Clone, Copy)]
pub enum Intent {
    Write(Write),
    Truncate,
    /// Any other change of data. The kernel's look for capabilities counts, since that is the only
    /// sign of a write before a page is filled with it.
    ChangeData,
    SetMtime,
    /// Set what a later write would take away or be refused by: a capability, or an inode flag.
    Protect,
    /// Give the file the name of another one.
    Replace,
    /// Look for data or for a hole.
    Seek,
}

/// Pages of a node: an offset and a length, of which 0 means to the end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageRange(u64, u64, u64);

#[derive(Default)]
#[must_use]
pub struct Guard {
    /// The request has to wait until these are [flushed](PageCache::flush_then).
    pub flush_first: Option<PageRange>,
    /// They are many, and most likely clean, so they are dropped only if that cannot be shown.
    pub spares_pages: bool,
    _under_way: Option<Counted>,
}

impl PageCache {
    /// After a restart, nothing is known of the pages that the last server has heard of.
    pub fn new(
        tree: Arc<Tree>,
        transport: Arc<Transport>,
        device: &OwnedFd,
        (root, mounted): (Root, Option<Mounted>),
        is_restart: bool,
    ) -> io::Result<Self> {
        let device = Arc::new(device.try_clone()?);
        Ok(Self {
            tree,
            transport: transport.clone(),
            root,
            mounted,
            notifier: OnceLock::new(),
            notifying: Pool::default(),
            dirty: dirty::DirtyPages::new(is_restart),
            read_ahead: read_ahead::ReadAhead::new(device.clone(), transport)?,
            device,
            has_coherent_direct_writes: host::kernel_version() >= [6, 19, 0],
        })
    }

    /// To be called before the first request.
    pub fn connect(&self, notifier: Notifier) {
        self.notifier.get_or_init(|| notifier);
    }

    /// Waits for the notifications that are under way.
    pub fn finish(&self) {
        self.notifying.finish();
    }

    pub fn begin(&self, entered: &mut Entered<'_>, node: &Arc<Node>, intent: Intent) -> Guard {
        let writeback_cache = self.tree.options().writeback_cache;
        let flush_if = |is_needed: bool| {
            let is_needed = is_needed && self.may_be_dirty(node);
            Guard { flush_first: is_needed.then_some(PageRange(node.id, 0, 0)), ..Guard::default() }
        };
        // Where all pages came from write(2), no store can have gone to a hole.
        let may_be_unseen = || writeback_cache || node.state().pages() == Pages::Read;
        match intent {
            Intent::Write(write) => self.begin_write(entered, node, write),
            Intent::Truncate | Intent::ChangeData => {
                node.state().pages_cached(Pages::Expected);
                self.read_ahead.wait_for_store_to(entered, node);
                if matches!(intent, Intent::Truncate) && self.may_be_dirty(node) {
                    self.dirty.suspect(node.id);
                }
                Guard::default()
            }
            // A later page would move the mtime again. The writeback cache sees to that itself.
            Intent::SetMtime => flush_if(!writeback_cache),
            Intent::Protect => flush_if(true),
            Intent::Replace => {
                let is_large = || self.tree.getattr(node).is_ok_and(|it| it.size > QUICK_TO_DROP);
                let spares_pages = self.may_be_dirty(node) && !may_be_unseen() && is_large();
                Guard { spares_pages, ..flush_if(true) }
            }
            // What looks like a hole, or like the end, may be data in a dirty page.
            Intent::Seek => {
                let has_holes = || writeback_cache || ops::has_holes(&self.tree, node) != Ok(false);
                flush_if(self.may_be_dirty(node) && may_be_unseen() && has_holes())
            }
        }
    }

    pub fn wants_to_fetch(&self) -> bool {
        self.read_ahead.wants_to_fetch()
    }

    /// Reads one more of the files that are expected next. False if there is none.
    pub fn fetch_ahead(&self) -> bool {
        self.read_ahead.fetch(&self.tree)
    }

    /// A file has been created, and its descriptor uses the cache.
    pub fn created(&self, node: &Node) {
        node.state().pages_cached(Pages::Written);
    }

    fn may_be_dirty(&self, node: &Node) -> bool {
        self.tree.may_be_dirty_in_kernel(node, &node.state())
    }
}
