//! Visiting everything in the upper layer.

use std::sync::Arc;

use super::Tree;
use crate::node::Node;
use crate::sys::{Errno, RawEntry, Result, ResultExt};

impl Tree {
    /// Calls `visit` with each upper directory and its entries, whiteouts aside.
    ///
    /// What vanishes meanwhile, or is malformed, is left out.
    pub fn walk_upper(
        &self,
        visit: impl FnMut(&Arc<Node>, &[RawEntry]) -> Result<()>,
    ) -> Result<()> {
        self.walk_upper_from(&self.root, visit)
    }

    pub fn walk_upper_from(
        &self,
        top: &Arc<Node>,
        mut visit: impl FnMut(&Arc<Node>, &[RawEntry]) -> Result<()>,
    ) -> Result<()> {
        let layer = self.upper_layer()?;
        let gone = [Errno::NOENT, Errno::STALE];
        let mut waiting = vec![top.clone()];
        while let Some(dir) = waiting.pop() {
            let listed = self.upper_dir(&dir).and_then(|handle| layer.list(&*handle));
            let Some(listing) = listed.unless(&gone)? else { continue };
            visit(&dir, &listing.entries)?;
            for entry in listing.entries.iter().filter(|entry| entry.kind.is_dir()) {
                let child = self.child(&dir, &entry.name).unless(&[Errno::IO, Errno::PERM]);
                let child = child.unless(&gone)?.flatten().flatten();
                waiting.extend(child.filter(|child| child.is_dir()));
            }
        }
        Ok(())
    }
}
