//! Keeping a node's inode number while its file moves between layers and names.

use layer::format::names::Namespace;
use writeback::FileId;

use super::Tree;
use crate::node::{Content, Node, UpperFile};
use crate::sys::{Errno, Result, ResultExt};

impl Tree {
    /// The `st_ino` that programs see.
    pub fn shown_number(&self, node: &Node) -> u64 {
        self.numbering.shown(node.state().number())
    }

    /// Has `listener` told of each node that a copy-up gives another inode number.
    pub fn on_renumbering(&self, listener: impl Fn(&Node) + Send + Sync + 'static) {
        *self.on_renumbering.write() = Some(Box::new(listener));
    }

    /// Points `node` at its copy. The caller holds the node's copy-up lock.
    pub fn become_upper(&self, node: &Node, file: UpperFile, content: Content, number: u64) {
        let mut state = node.state();
        let renumbered = state.number() != number;
        let needless = state.copied_up(file, content, number);
        drop(state);
        drop(needless);
        if node.is_dir() {
            self.list_ahead.copied_up(node);
        }
        if renumbered && let Some(listener) = &*self.on_renumbering.read() {
            listener(node);
        }
    }

    /// The upper filesystem may give this inode's number to another file from now on.
    pub fn forget_upper_inode(&self, id: FileId) {
        self.table.unshare(id);
        self.numbering.forget_unstored(id);
    }

    /// Stores the number of a merged directory that is made opaque in order to be removed. The
    /// removal may still fail.
    pub fn keep_dir_number(&self, node: &Node) -> Result<()> {
        let dir = self.upper_dir(node)?;
        let number = node.state().number();
        let origin = self.numbering.origin(number, &dir.stat()?);
        let stored = self.writable()?.edit_note(&dir, |note| note.origin = Some(origin));
        stored.unless(&[Errno::OPNOTSUPP]).map(drop)
    }

    /// Stores a number that was inferred from the file's name, before that name changes. The caller
    /// holds no lock of the node.
    pub fn keep_number(&self, node: &Node) -> Result<()> {
        let upper = self.writable()?;
        let state = node.state();
        let (number, is_inferred) = (state.number(), state.has_inferred_number());
        let Some(id) = state.upper_id() else { return Ok(()) };
        drop(state);
        if !is_inferred {
            // A file that can have no note might be taken for a copy of the one whose name it gets.
            if !node.is_file() && upper.abilities.markers != Some(Namespace::Trusted) {
                self.numbering.keep_unstored(id, number);
            }
            return Ok(());
        }
        let _copy_up = node.lock_copy_up();
        let file = self.upper_handle(node)?;
        let origin = self.numbering.origin(number, &file.stat()?);
        let stored = upper.edit_note(&file, |note| note.origin = Some(origin));
        if stored.unless(&[Errno::OPNOTSUPP])?.is_none() {
            self.numbering.keep_unstored(id, number);
        }
        node.state().number_stored();
        Ok(())
    }
}
