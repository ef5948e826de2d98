//! What each filesystem operation means. The kernel has checked permissions already.

mod attr;
mod copy;
mod copy_up;
mod create;
mod index;
mod io;
mod readdir;
mod remove;
mod rename;
mod replace;
mod settle;
mod xattr;

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

pub use attr::{SetAttr, timespec};
pub use copy::Original;
pub use copy_up::Need;
pub use create::NewEntry;
pub use readdir::DirEntry;
pub use rename::{Location, RenameMode};

use crate::node::Node;
use crate::overlay::Overlay;
use crate::sync::RwLockWriteGuard;
use crate::sys::process::{self, Owner};
use crate::sys::{Handle, Result, ResultExt};

/// The process that made a request, with ids as the mount shows them.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub owner: Owner,
    pub pid: u32,
}

impl Caller {
    /// Whether the caller's change leaves a file of group `gid` setgid.
    fn keeps_setgid(&self, gid: u32) -> bool {
        self.owner.gid == gid || process::keeps_setgid(self.pid, gid).unwrap_or(self.owner.uid == 0)
    }
}

/// Locks directories for a change, in the order of their ids.
fn lock_entries<'a>(
    nodes: impl IntoIterator<Item = &'a Arc<Node>>,
) -> Vec<RwLockWriteGuard<'a, ()>> {
    let mut nodes: Vec<_> = nodes.into_iter().collect();
    nodes.sort_by_key(|node| node.id);
    nodes.dedup_by_key(|node| node.id);
    nodes.into_iter().filter_map(|node| Some(node.directory().ok()?.entries.write())).collect()
}

/// Whether `name` still leads to `node`, now that its directory is locked.
fn still_leads_to(parent: &Node, name: &OsStr, node: Option<&Arc<Node>>) -> Result<bool> {
    Ok(parent.directory()?.child(name).as_ref().map(Arc::as_ptr) == node.map(Arc::as_ptr))
}

impl Overlay {
    pub fn lower_has(&self, parent: &Node, name: &OsStr) -> Result<bool> {
        parent.stack().map_or(Ok(false), |stack| stack.has(name))
    }

    fn entries_changed(&self, dir: &Arc<Node>) {
        if let Ok(directory) = dir.directory() {
            directory.listing_outdated.store(true, Relaxed);
        }
        self.track_metadata(dir);
    }

    /// Runs a change to the upper directory `dir` that is none to the merged one.
    pub fn keeping_times<T>(
        &self,
        node: &Node,
        dir: &Handle,
        change: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let _times = node.directory()?.times.lock();
        let before = dir.stat()?;
        let changed = change();
        dir.restore_times(&before).or_log("restore a directory's times");
        changed
    }
}
