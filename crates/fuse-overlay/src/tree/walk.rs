//! Visiting everything in the upper layer.

use std::ffi::OsString;
use std::sync::Arc;

use super::Tree;
use crate::node::Node;
use crate::sys::{Handle, Place, RawEntry, Result, ResultExt, SHORTAGE, VANISHED};

/// `None` for an entry that has vanished, or that cannot be read and is then named in the log. Only a
/// shortage, which would fail the next entry too, ends a walk.
pub fn or_pass_over<T>(outcome: Result<T>, place: Place<'_>) -> Result<Option<T>> {
    match outcome.unless(VANISHED) {
        Err(errno) if !SHORTAGE.contains(&errno) => {
            log::warn!("passing over {:?}, which cannot be read: {errno}", place.describe());
            Ok(None)
        }
        outcome => outcome,
    }
}

/// A directory that a walk could not enter: `name` in `parent`, or `parent` itself as `.`.
pub struct Unread {
    pub parent: Arc<Node>,
    pub name: OsString,
}

impl Tree {
    /// Calls `visit` with each upper directory at and below `top`, and its entries, whiteouts aside.
    pub fn walk_upper(
        &self,
        top: &Arc<Node>,
        mut visit: impl FnMut(&Arc<Node>, &Handle, &[RawEntry]) -> Result<()>,
    ) -> Result<Vec<Unread>> {
        let (layer, mut unread) = (self.upper_layer()?, Vec::new());
        let mut pass_over = |dir: &Arc<Node>, name: OsString, errno| {
            if SHORTAGE.contains(&errno) {
                return Err(errno);
            }
            if !VANISHED.contains(&errno) {
                let path = layer.path.join(dir.path().unwrap_or_default()).join(&name);
                log::warn!("passing over {path:?}, which cannot be read: {errno}");
                unread.push(Unread { parent: dir.clone(), name });
            }
            Ok(())
        };
        let mut waiting = vec![top.clone()];
        while let Some(dir) = waiting.pop() {
            let list = |handle: Arc<Handle>| Ok((layer.list(&*handle)?, handle));
            let (listing, handle) = match self.upper_dir(&dir).and_then(list) {
                Ok(listed) => listed,
                Err(errno) => {
                    pass_over(&dir, ".".into(), errno)?;
                    continue;
                }
            };
            visit(&dir, &handle, &listing.entries)?;
            for entry in listing.entries.into_iter().filter(|entry| entry.kind.is_dir()) {
                match self.child(&dir, &entry.name) {
                    Ok(child) => waiting.extend(child.filter(|child| child.is_dir())),
                    Err(errno) => pass_over(&dir, entry.name, errno)?,
                }
            }
        }
        Ok(unread)
    }
}
