//! Folding the upper into the topmost lower.
//!
//! The merged tree is the same after every step, so an interrupted fold can simply be run again.
//! The rule behind that: a name of the lower changes only while the upper covers it, and the upper
//! lets go only when the lower has the same, durably.

mod directory;
mod guard;
mod prune;
mod target;

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use writeback::FileId;

pub use guard::SharedLower;
pub(super) use target::STAGING_DIR;
use target::Target;

use super::{Context, keeping_times, make_durable, no_upper};
use crate::error::{Error, Result};
use crate::lower::Stack;
use crate::node::Anchor;
use crate::overlay::{Overlay, Stale};
use crate::sys::{self, Access, Handle, Stat};
use crate::upper::Upper;

/// What folding an upper layer into a lower one took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Applied {
    /// The files, of any type but directory, that were renamed into the lower layer.
    pub moved: u64,
    /// Those that had to be copied.
    pub copied: u64,
    /// The deletions that were carried out.
    pub deleted: u64,
}

struct Fold<'a> {
    overlay: &'a Overlay,
    upper: &'a Upper,
    /// Upper files that somebody can still write to, other than by a name.
    exposed: HashSet<FileId>,
    /// The upper and the workdir, which may lie inside the lower.
    protected: Vec<(u64, u64)>,
    /// Of the directory being folded.
    path: PathBuf,
    applied: Applied,
}

/// An upper directory that merges with a directory of the topmost lower.
struct Level {
    /// Starts with that directory.
    stack: Arc<Stack>,
    target: Rc<Target>,
    /// Of the upper directory, before the fold.
    stat: Stat,
    subdirectories: Vec<OsString>,
}

impl Overlay {
    /// Refuses what `apply` would refuse before it changes anything.
    pub fn check_apply(&self, shared: SharedLower) -> Result<()> {
        self.upper_layer().map_err(|_| no_upper())?;
        guard::check(&self.lowers, shared)
    }

    /// What only a mounted overlay has to refuse.
    pub fn check_live_apply(&self) -> Result<()> {
        let upper = self.writable().map_err(|_| read_only())?;
        if self.shares_upper() {
            return Err(Error::new("another mount is using the upper layer")
                .remedy("unmount that one, and close its files"));
        }
        let state_dir = upper.session.state_dir.place().describe();
        let layers = [upper.layer.root.place().describe(), state_dir.with_file_name("")];
        let mountpoint = self.reading.fence.mountpoint().map(|dir| dir.place().describe());
        match mountpoint
            .is_some_and(|at| layers.iter().any(|dir| dir.is_absolute() && at.starts_with(dir)))
        {
            true => Err(mounted_inside()),
            false => Ok(()),
        }
    }

    /// `backed` gives the nodes that the kernel reads and writes past us. The kernel's caches must
    /// be expired whether or not the fold has succeeded.
    pub fn apply(&self, backed: impl FnOnce() -> Vec<u64>) -> (Result<Applied>, Vec<Stale>) {
        let fold = || {
            let upper = self.writable().map_err(|_| read_only())?;
            self.make_self_contained(upper)?;
            let path = PathBuf::from("/");
            let exposed =
                self.hold_exposed(upper, &backed()).doing("keep the open files of", &path)?;
            let protected = protected(upper).doing("read", &path)?;
            Fold { overlay: self, upper, exposed, protected, path, applied: Applied::default() }
                .run()
        };
        self.folding(fold).unwrap_or_else(|errno| {
            (Err(Error::io("cannot keep a deleted file that is still open", errno)), Vec::new())
        })
    }

    /// Finds the files that must not move, and keeps them within reach of their descriptors.
    fn hold_exposed(&self, upper: &Upper, backed: &[u64]) -> sys::Result<HashSet<FileId>> {
        for node in backed.iter().flat_map(|&id| self.table.get(id)) {
            node.state().passed_through = true;
        }
        let mut exposed = HashSet::new();
        for node in self.table.nodes().iter().filter(|node| !node.is_dir() && node.is_upper()) {
            let (passed_through, anchored) = {
                let state = node.state();
                (state.passed_through, state.anchor().is_some())
            };
            if passed_through && !anchored {
                let handle = self.upper_handle(node)?;
                let anchor = match self.caches.fds.pin() {
                    Some(pin) => Anchor::Held { handle, _pin: Some(pin) },
                    None => {
                        let parked = upper.session.reserve();
                        upper.link(&handle, parked.slot())?;
                        Anchor::Parked(parked)
                    }
                };
                node.edit_upper(|file| file.anchor = Some(Box::new(anchor)));
            }
            if passed_through || anchored {
                exposed.insert(node.upper_id()?);
            }
        }
        Ok(exposed)
    }
}

fn read_only() -> Error {
    Error::new("the mount is read-only").remedy("unmount it, and name its layers")
}

/// A look at our own mount would wait for the fold to end.
fn mounted_inside() -> Error {
    Error::new("the overlay is mounted on or inside its own upper or work directory")
        .remedy("unmount it, and name its layers")
}

fn parent_of(upper: &Upper, dir: &Handle) -> sys::Result<Handle> {
    upper.in_dir(dir, || dir.open_dir(OsStr::new("..")))
}

fn protected(upper: &Upper) -> sys::Result<Vec<(u64, u64)>> {
    let work = upper.session.state_dir.entry(OsStr::new("..")).open(Access::Path)?;
    Ok(vec![upper.layer.root.stat()?.identity(), work.place().stat_cached()?.identity()])
}

impl Fold<'_> {
    /// Holds one upper directory open, and climbs through `..`, since a tree may be of any depth.
    fn run(mut self) -> Result<Applied> {
        let (upper, stack) = (self.upper, self.overlay.lowers.root());
        let mut dir = upper.layer.root.clone();
        let lower_root = stack.top().layer().root.clone();
        let is_empty = upper.in_dir(&dir, || dir.entries()).doing("list", &self.path)?.is_empty();
        if is_empty && lower_root.entry(OsStr::new(STAGING_DIR)).stat_cached().is_err() {
            return Ok(self.applied);
        }
        let target = Rc::new(Target::open(self.overlay, stack.top().layer(), &lower_root)?);
        let stat = dir.stat().doing("read", &self.path)?;
        let mut levels = vec![self.fold_files(&dir, stack, target, stat)?];
        while let Some(mut level) = levels.pop() {
            if let Some(name) = level.subdirectories.pop() {
                let (child, below) = self.descend(&dir, &level, &name)?;
                dir = child;
                levels.extend([level, below]);
                continue;
            }
            let path = self.path.clone();
            keeping_times(&dir, &path, || self.finish(&dir, level, levels.is_empty()))?;
            if let Some(name) = path.file_name() {
                dir = Arc::new(parent_of(upper, &dir).doing("leave", &path)?);
                let remove = || upper.in_dir(&dir, || dir.rmdir(name)).doing("remove", &path);
                self.path.pop();
                keeping_times(&dir, &self.path, remove)?;
            }
        }
        make_durable(&upper.layer, &dir).doing("sync", &self.path)?;
        Ok(self.applied)
    }
}
