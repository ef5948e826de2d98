//! Opening a layer's directories by their paths, one name at a time, so that no symlink is followed.

use std::cell::RefCell;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::sync::Arc;

use host::fs::{Errno, GONE, Handle, Result, ResultExt, Stat};

use crate::DirLayer;

/// Remembers the way to the last directory, since the next one is usually near. A tree may be of
/// any depth and descriptors are few, so only one directory stays open for each bit of the depth.
pub struct Cursor<'a> {
    layer: &'a DirLayer,
    root: Arc<Handle>,
    trail: RefCell<Vec<(OsString, Option<Arc<Handle>>)>>,
}

impl<'a> Cursor<'a> {
    pub fn new(layer: &'a DirLayer) -> Self {
        Self::within(layer, layer.root.clone())
    }

    /// A cursor whose paths start at `root`.
    pub fn within(layer: &'a DirLayer, root: Arc<Handle>) -> Self {
        Self { layer, root, trail: RefCell::default() }
    }

    /// `path` has a leading slash, which stands for the root.
    pub fn dir(&self, path: &Path) -> Result<Arc<Handle>> {
        let mut trail = self.trail.borrow_mut();
        let shared = trail.iter().zip(path.iter().skip(1)).take_while(|(a, b)| a.0 == *b).count();
        let open = trail[..shared].iter().rposition(|(_, handle)| handle.is_some());
        trail.truncate(open.map_or(0, |at| at + 1));
        let last = trail.last().and_then(|(_, handle)| handle.clone());
        let mut dir = last.unwrap_or_else(|| self.root.clone());
        for name in path.iter().skip(1 + trail.len()) {
            // A path may come from a file in the workdir.
            dir = if name == ".." { Err(Errno::INVAL) } else { self.layer.open_dir(&dir, name) }?;
            trail.push((name.into(), Some(dir.clone())));
            // This one takes the place of the last whose depth has as many trailing zeros.
            let depth = trail.len();
            if let Some(old) = depth.checked_sub((2 << depth.trailing_zeros()) + 1) {
                trail[old].1 = None;
            }
        }
        Ok(dir)
    }

    /// The directory that holds `path`, and the name there.
    pub fn parent<'p>(&self, path: &'p Path) -> Result<(Arc<Handle>, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.dir(parent)?, name))
    }

    /// `None` if nothing has that path.
    pub fn stat(&self, path: &Path) -> Result<Option<Stat>> {
        let stat = self.parent(path).and_then(|(dir, name)| self.layer.stat(dir.entry(name)));
        stat.unless(GONE)
    }

    /// Directories have been moved or removed.
    pub fn forget(&self) {
        self.trail.borrow_mut().clear();
    }
}
