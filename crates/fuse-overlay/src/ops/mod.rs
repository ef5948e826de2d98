//! What each filesystem operation means. The kernel has checked permissions already.

mod attr;
mod base;
mod copy_up;
mod create;
mod flags;
mod index;
mod io;
mod metacopy;
mod need;
mod passthrough;
mod remove;
mod rename;
mod resent;
mod space;
mod writer;
mod xattr;

use std::ffi::OsStr;
use std::sync::Arc;

pub use attr::{SetAttr, loses_setid, read_link, statfs};
pub use base::LARGEST_HASHED;
pub use create::NewEntry;
pub use flags::inode_flags;
pub use io::{has_holes, read, seek};
pub use need::Need;
pub use passthrough::{data_is_in_upper, data_to_share, was_handed_over, was_passed_through};
pub use rename::{Location, RenameMode};

#[cfg(test)]
pub use resent::RESENT;
pub use resent::{Attempt, Attempts, RestartCause};
use smallvec::SmallVec;
pub use writer::Writer;
pub use xattr::OWNER_XATTR;

use crate::node::Node;
use crate::sync::RwLockWriteGuard;
use crate::sys::credentials::keeps_setgid;
use crate::sys::process::Owner;
use crate::sys::{Result, Stat};

/// The process that made a request, with ids as the mount shows them.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    /// The kernel leaves this out of every request once it may make id-mapped mounts.
    pub owner: Option<Owner>,
    pub pid: u32,
}

impl Caller {
    /// May read /proc, so it is for rare cases. `None` for a process that we cannot see.
    fn ids(&self) -> Option<Owner> {
        self.owner.or_else(|| Owner::of_process(self.pid))
    }

    fn is_root(&self) -> bool {
        self.ids().is_some_and(|ids| ids.uid == 0)
    }

    /// Whether the caller's change leaves this file setgid.
    fn keeps_setgid(&self, &Stat { uid, gid, .. }: &Stat) -> bool {
        self.ids().is_some_and(|ids| ids.gid == gid)
            || keeps_setgid(self.pid, Owner { uid, gid }).unwrap_or_else(|| self.is_root())
    }
}

/// Locks directories for a change, in the order of their ids.
fn lock_entries<'a>(
    nodes: impl IntoIterator<Item = &'a Arc<Node>>,
) -> SmallVec<[RwLockWriteGuard<'a, ()>; 3]> {
    let mut nodes: SmallVec<[_; 3]> = nodes.into_iter().collect();
    nodes.sort_by_key(|node| node.id);
    nodes.dedup_by_key(|node| node.id);
    nodes.into_iter().filter_map(|node| Some(node.directory().ok()?.lock_entries())).collect()
}

/// Whether `name` still leads to `node`. The caller holds the entries lock of `parent`.
fn still_leads_to(parent: &Node, name: &OsStr, node: Option<&Arc<Node>>) -> Result<bool> {
    Ok(parent.directory()?.child(name).as_ref().map(Arc::as_ptr) == node.map(Arc::as_ptr))
}
