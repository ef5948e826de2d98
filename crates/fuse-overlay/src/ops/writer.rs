//! Keeps the blocks that ext4 reserves for root from the users whom root's daemon writes for.

use std::sync::Arc;

use super::Caller;
use crate::node::Node;
use crate::sys::process::{self, Owner};
use crate::sys::{Result, Stat};
use crate::tree::Tree;

/// The uid of the user on whose behalf data is written.
#[derive(Clone, Copy, Debug)]
pub struct Writer(pub u32);

impl Writer {
    pub const ROOT: Self = Self(0);
    const UNPRIVILEGED: Self = Self(65534);

    /// For dirty pages, of which the kernel does not say who changed them.
    pub fn owner_of(tree: &Tree, node: &Arc<Node>) -> Self {
        let matters = tree.writable().is_ok_and(|upper| upper.has_reserved_blocks);
        // If the file cannot be looked at, the write will report why.
        let stat = matters.then(|| tree.rough_attributes(node).ok()).flatten();
        stat.map_or(Self::ROOT, |stat| Self(stat.uid))
    }

    /// `write` must start no thread, which would stay this user.
    pub fn acts<T>(self, tree: &Tree, write: impl FnOnce() -> Result<T>) -> Result<T> {
        match tree.writable()? {
            upper if upper.has_reserved_blocks => {
                process::act_as(Owner { uid: self.0, ..upper.ours }, upper.ours, write)
            }
            _ => write(),
        }
    }
}

impl Caller {
    /// Where the kernel does not name the caller, the file's mode mostly spares a look in /proc.
    pub fn as_writer(&self, tree: &Tree, node: &Arc<Node>) -> Writer {
        if let Some(owner) = self.owner {
            return Writer(owner.uid);
        }
        let matters = tree.writable().is_ok_and(|upper| upper.has_reserved_blocks);
        let is_roots_alone = |stat: Stat| stat.uid == 0 && stat.perm & 0o022 == 0;
        if !matters || tree.rough_attributes(node).is_ok_and(is_roots_alone) {
            return Writer::ROOT;
        }
        self.ids().map_or(Writer::UNPRIVILEGED, |ids| Writer(ids.uid))
    }

    /// A WRITE that names no caller still says whether that lacks CAP_FSETID, as all but root do.
    pub fn as_sender_of_write(&self, lacks_fsetid: bool) -> Writer {
        let guess = if lacks_fsetid { Writer::UNPRIVILEGED } else { Writer::ROOT };
        self.owner.map_or(guess, |owner| Writer(owner.uid))
    }
}
