//! Inode flags. The upper filesystem stores and enforces them.
//!
//! The kernel lets only the owner set flags, and wants CAP_LINUX_IMMUTABLE if the immutable or the
//! append-only flag differs from what we report. So we must never report one that is not in force.

use std::sync::Arc;

use super::Need;
use crate::node::Node;
use crate::options::IoMode;
use crate::overlay::Overlay;
use crate::sys::{Access, Errno, Handle, InodeFlags, Result, ResultExt};
use crate::tree::{Changing, Tree};

const PROTECTING: InodeFlags = InodeFlags::IMMUTABLE.union(InodeFlags::APPEND);
/// Others need a privilege that the upper filesystem would look for in us and not in the caller, or
/// change how names are matched.
const SETTABLE: InodeFlags = PROTECTING
    .union(InodeFlags::COMPRESSED)
    .union(InodeFlags::DIRSYNC)
    .union(InodeFlags::NOATIME)
    .union(InodeFlags::NOCOW)
    .union(InodeFlags::NODUMP)
    .union(InodeFlags::SECURE_REMOVAL)
    .union(InodeFlags::SYNC)
    .union(InodeFlags::TOPDIR)
    .union(InodeFlags::UNRM);

fn upper_file(tree: &Tree, node: &Node) -> Result<Arc<Handle>> {
    if node.is_dir() { tree.readable_dir(node) } else { tree.open_upper(node, Access::Read) }
}

pub fn inode_flags(tree: &Tree, node: &Node) -> Result<InodeFlags> {
    if !node.is_dir() && !node.is_file() {
        return Err(Errno::NOTTY);
    }
    let lower = {
        let state = node.state();
        state.lower().filter(|_| state.upper_id().is_none()).cloned()
    };
    let flags = match &lower {
        None => upper_file(tree, node)?.inode_flags(),
        Some(lower) => lower.open(Access::Read)?.inode_flags(),
    };
    let absent = [Errno::NOTTY, Errno::OPNOTSUPP, Errno::NOSYS, Errno::INVAL, Errno::BADF];
    let flags = flags.unless(&absent)?.unwrap_or(InodeFlags::empty());
    Ok(if lower.is_some() { flags - PROTECTING } else { flags })
}

impl Overlay {
    pub fn set_inode_flags(&self, node: &Arc<Node>, wanted: InodeFlags) -> Result<()> {
        self.tree.writable()?;
        let changed = inode_flags(&self.tree, node)? ^ wanted;
        if !SETTABLE.contains(changed) || !self.can_enforce(node, changed & wanted) {
            return Err(Errno::OPNOTSUPP);
        }
        if changed.is_empty() {
            return Ok(());
        }
        // A protected file can no longer be given its data, or be freed from a record.
        let protects = wanted.intersects(PROTECTING);
        self.copy_up(node, if protects { Need::Data } else { Need::Attributes })?;
        let file = Changing::new(node, upper_file(&self.tree, node)?);
        file.set_inode_flags((file.inode_flags()? - SETTABLE) | (wanted & SETTABLE))?;
        if protects && node.is_file() {
            // Most filesystems check these flags only when a file is opened.
            self.tree.caches.fds.remove(node.upper_key());
        }
        self.durability.track_metadata(node);
        Ok(())
    }

    fn can_enforce(&self, node: &Node, added: InodeFlags) -> bool {
        let appends = added.contains(InodeFlags::APPEND);
        if node.is_dir() {
            // Deleting a lower entry only adds a whiteout, which an append-only directory allows.
            return !appends || node.stack().is_none();
        }
        // The writeback cache would accept writes, and send whole pages later.
        !(self.options.writeback_cache && added.intersects(PROTECTING)
            || self.options.io == IoMode::Passthrough && appends)
    }
}

/// For a write at `offset` to an upper file that may be append-only.
pub(super) fn open_to_append<'a>(tree: &Tree, node: &'a Node, offset: u64) -> Result<Changing<'a>> {
    let file = tree.open_upper(node, Access::Path)?.reopen_to_append()?;
    if file.stat()?.size != offset {
        return Err(Errno::PERM);
    }
    Ok(Changing::new(node, file.into()))
}
