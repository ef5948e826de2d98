//! Folding the upper into the topmost lower.
//!
//! The merged tree is the same after every step, so an interrupted fold can simply be run again.
//! The rule behind that: a name of the lower changes only while the upper covers it, and the upper
//! lets go only when the lower has the same, durably.

mod directory;
mod guard;
mod partial;
mod plan;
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
use plan::Plan;
pub use plan::{Request, Usage, find_conflicts};
pub(super) use target::STAGING_DIR;
use target::Target;

use super::changes::Requests;
use super::flatten::make_self_contained;
use super::selection::Take;
use super::{Context, keeping_times, make_durable};
use crate::error::{Error, Result};
use crate::lower::Stack;
use crate::node::Locator;
use crate::ops::Need;
use crate::overlay::Overlay;
use crate::sys::{self, Access, Handle, ResultExt, Stat};
use crate::tree::{Stale, Tree};
use crate::upper::{Baseline, Upper};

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
    tree: &'a Tree,
    upper: &'a Upper,
    baseline: &'a Baseline,
    /// `None` where all of the upper is taken.
    plan: Option<&'a Plan>,
    /// Upper files that somebody can still write to, other than by a name.
    exposed: HashSet<FileId>,
    /// The upper and the workdir, which may lie inside the lower.
    protected: Vec<(u64, u64)>,
    /// The path of the directory being folded.
    path: PathBuf,
    applied: Applied,
}

/// An upper directory that merges with a directory of the topmost lower.
struct Level {
    /// The lower directories that it merges with. The first is the topmost lower's.
    stack: Arc<Stack>,
    target: Rc<Target>,
    /// The upper directory's attributes before the fold.
    stat: Stat,
    take: Take,
    subdirectories: Vec<OsString>,
}

/// What only a mounted overlay has to refuse.
pub fn check_live_apply(overlay: &Overlay) -> Result<()> {
    let upper = overlay.tree.writable().map_err(|_| read_only())?;
    if overlay.shares_upper() {
        return Err(Error::new("another mount is using the upper layer")
            .remedy("unmount that one, and close its files"));
    }
    let session = upper.session.get().map_err(|errno| {
        Error::io("cannot write to the workdir", errno).remedy("free some space on its disk")
    })?;
    let state_dir = session.state_dir.place().describe();
    let layers = [upper.layer.root.place().describe(), state_dir.with_file_name("")];
    let mountpoint = overlay.tree.layers.reading.exclusions.mountpoint();
    let holds = |at: PathBuf| layers.iter().any(|dir| dir.is_absolute() && at.starts_with(dir));
    match mountpoint.is_some_and(|dir| holds(dir.place().describe())) {
        true => Err(mounted_inside()),
        false => Ok(()),
    }
}

/// Stops all requests meanwhile. `backed` gives the nodes that are passed through. The kernel's
/// caches must be expired whether or not the fold has succeeded.
pub fn apply(
    overlay: &Overlay,
    request: Request,
    backed: impl FnOnce() -> Vec<u64>,
) -> (Result<Applied>, Vec<Stale>) {
    let tree = &*overlay.tree;
    let paused = tree.pause();
    // Folding may first have to copy up, and is the way out for an upper that is full.
    let _uncapped = overlay.quota.suspend();
    if let Err(errno) = copy_up_deleted_files(overlay) {
        return (
            Err(Error::io("cannot keep a deleted file that is still open", errno)),
            Vec::new(),
        );
    }
    let fold = || {
        let upper = tree.writable().map_err(|_| read_only())?;
        let _exclusive = lock_top_lower(tree)?;
        let plan = request.plan(overlay, Requests::Paused)?;
        make_self_contained(overlay, upper)?;
        let path = PathBuf::from("/");
        let mut exposed =
            hold_exposed(tree, upper, &backed()).doing("keep the open files of", &path)?;
        let protected = protected(tree, upper).doing("read", &path)?;
        exposed.extend(plan.iter().flat_map(|plan| &plan.split));
        let (plan, applied) = (plan.as_ref(), Applied::default());
        let baseline = &overlay.baseline;
        let mut fold = Fold { tree, upper, baseline, plan, exposed, protected, path, applied };
        match plan {
            Some(plan) => fold.run_partly(plan)?,
            None => {
                fold.run()?;
                baseline.restart(upper).or_log("record when the upper was empty");
            }
        }
        Ok(fold.applied)
    };
    (fold(), overlay.finish_reload(paused.reload_after_apply()))
}

/// Keeps other applies out from the first read of the lower to the last write.
fn lock_top_lower(tree: &Tree) -> Result<Option<Handle>> {
    let Some(top) = tree.layers.lowers.layers().next() else { return Ok(None) };
    let lock = top.root.place().open(Access::Read).doing("open", &top.path)?;
    match lock.lock_soon() {
        Ok(true) => Ok(Some(lock)),
        Ok(false) => {
            Err(Error::new(format!("another apply or a mount is writing to {:?}", top.path))
                .remedy("wait for it to end"))
        }
        // NFS cannot lock a directory that is open for reading. The staging directory's lock then
        // fails in the same way, before anything is written to the lower.
        Err(_) => Ok(None),
    }
}

/// Deleted lower files that are still open are about to lose their data.
fn copy_up_deleted_files(overlay: &Overlay) -> sys::Result<()> {
    for node in overlay.tree.table.nodes() {
        if node.is_file() && node.is_removed() && node.state().lower().is_some() {
            overlay.copy_up(&node, Need::Data).unless(&[sys::Errno::STALE])?;
        }
    }
    Ok(())
}

/// Finds the files that must not move, and keeps them within reach of their descriptors.
fn hold_exposed(tree: &Tree, upper: &Upper, backed: &[u64]) -> sys::Result<HashSet<FileId>> {
    for node in backed.iter().flat_map(|&id| tree.table.get(id)) {
        node.state().may_pass_through();
    }
    let mut exposed = HashSet::new();
    for node in tree.table.nodes().iter().filter(|node| !node.is_dir() && node.is_upper()) {
        let (passed_through, has_locator) = {
            let state = node.state();
            (state.was_passed_through(), state.locator().is_some())
        };
        if passed_through && !has_locator {
            let handle = tree.upper_handle(node)?;
            let locator = match tree.caches.fds.pin() {
                Some(pin) => Locator::Descriptor { handle, _pin: Some(pin) },
                None => {
                    let in_workdir = upper.session.reserve()?;
                    upper.link(&handle, in_workdir.slot())?;
                    Locator::WorkdirLink(in_workdir)
                }
            };
            node.state().keep_reachable(Some(Box::new(locator)));
        }
        if passed_through || has_locator {
            exposed.insert(node.upper_id()?);
        }
    }
    Ok(exposed)
}

fn read_only() -> Error {
    Error::new("the mount is read-only").remedy("unmount it, and name its layers")
}

/// A look at our own mount would wait for the fold to end.
fn mounted_inside() -> Error {
    Error::new("the overlay is mounted on or inside its own upper or work directory")
        .remedy("unmount it, and name its layers")
}

/// ESTALE if somebody has moved `dir` from `expected`, maybe out of the layer.
fn parent_of(upper: &Upper, dir: &Handle, expected: &Level) -> sys::Result<Handle> {
    let parent = upper.in_dir(dir, || dir.open_dir(OsStr::new("..")))?;
    let arrived = expected.stat.identity() == parent.stat()?.identity();
    if arrived { Ok(parent) } else { Err(sys::Errno::STALE) }
}

fn protected(tree: &Tree, upper: &Upper) -> sys::Result<Vec<(u64, u64)>> {
    let work = upper.session.get()?.state_dir.entry(OsStr::new("..")).open(Access::Path)?;
    let own = [upper.layer.root.stat()?.identity(), work.place().stat_cached()?.identity()];
    Ok([&own, tree.layers.reading.exclusions.hidden()].concat())
}

impl Fold<'_> {
    fn run(&mut self) -> Result<()> {
        let (dir, stack) = (self.upper.layer.root.clone(), self.tree.layers.lowers.root());
        let entries = self.upper.in_dir(&dir, || dir.entries()).doing("list", &self.path)?;
        let staging = stack.top().layer().root.entry(OsStr::new(STAGING_DIR));
        if entries.is_empty() && staging.stat_cached().is_err() {
            return Ok(());
        }
        self.fold_tree(dir, stack, Take::Whole)
    }

    /// Folds `dir`, which is at `self.path` and merges with `stack`, and leaves `dir` itself there.
    ///
    /// It holds one upper directory open, and climbs through `..`, since a tree may be of any depth.
    fn fold_tree(&mut self, mut dir: Arc<Handle>, stack: Arc<Stack>, take: Take) -> Result<()> {
        let (upper, top) = (self.upper, stack.top().handle().doing("open", &self.path)?);
        let target = Rc::new(Target::open(self.tree, stack.top().layer(), &top)?);
        let stat = dir.stat().doing("read", &self.path)?;
        let first = Level { stack, target, stat, take, subdirectories: Vec::new() };
        let mut levels = vec![self.fold_files(&dir, first)?];
        while let Some(mut level) = levels.pop() {
            if let Some(name) = level.subdirectories.pop() {
                let (child, below) = self.descend(&dir, &level, &name)?;
                dir = child;
                levels.extend([level, below]);
                continue;
            }
            let (path, take) = (self.path.clone(), level.take);
            keeping_times(&dir, &path, || self.finish(&dir, level))?;
            if let (Some(above), Some(name)) = (levels.last(), path.file_name()) {
                dir = Arc::new(parent_of(upper, &dir, above).doing("leave", &path)?);
                self.path.pop();
                let remove = || match take {
                    Take::Whole => upper.in_dir(&dir, || dir.rmdir(name)),
                    _ => self.remove_if_needless(&dir, &above.stack, name),
                };
                keeping_times(&dir, &self.path, || remove().doing("remove", &path))?;
            }
        }
        make_durable(&upper.layer, &dir).doing("sync", &self.path)
    }
}
