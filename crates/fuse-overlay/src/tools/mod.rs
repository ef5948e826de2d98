//! Work on the upper layer as a whole: listing, packing, folding, rewriting and checking it.
//!
//! Everything here reads the layers through the overlay, and visits only what the upper names.

mod apply;
mod archive;
mod attributes;
mod changes;
mod check;
pub mod checkpoints;
mod comparison;
mod details;
mod export;
mod flatten;
mod layers;
mod merge;
mod problem;
mod prune;
mod review;
mod selection;
#[cfg(test)]
mod tests;
mod unfollowed;
mod versions;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use apply::{Applied, Request, SharedLower, Times, Usage, apply, check_live_apply};
pub use changes::{Change, ChangeKind, changes};
pub use checkpoints::{Checkpoint, Outdated, Restored};
pub(crate) use comparison::Comparison;
pub use details::Detail;
pub use export::{export, export_lowers};
pub use flatten::Flattened;
use host::{Error, Result, failure};
use layer::DirLayer;
pub use layer::Outside;
pub use layers::{Layers, has_checkpoints};
pub use problem::{Problem, ProblemKind};
pub use review::{Entry, Review};
pub use selection::Selection;
pub use versions::FileVersion;

use crate::listing::Listing;
use crate::node::Node;
use crate::sys::{self, Access, Errno, Handle, ResultExt};
use crate::tree::{Tree, check_name};

trait Context<T> {
    /// Says what could not be done to the entry `path` of the merged tree.
    ///
    /// Every walk calls this for each entry, so it is also where a cancelled one ends.
    fn doing(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> Context<T> for sys::Result<T> {
    fn doing(self, verb: &str, path: &Path) -> Result<T> {
        self.and_then(|value| host::cancel::check().map(|()| value)).map_err(|errno| {
            let error = Error::io(format!("cannot {verb} {path:?}"), errno);
            match errno {
                Errno::IO => error.remedy("`tricklefs check` finds malformed markers"),
                Errno::TOOBIG => {
                    error.remedy("its xattrs are too many to list; remove some, or leave it out")
                }
                Errno::NOSPC | Errno::DQUOT => error.remedy("free some space and try again"),
                Errno::ACCESS | Errno::PERM => {
                    error.remedy("run as root, or in the user namespace that wrote the layers")
                }
                _ => error,
            }
        })
    }
}

/// Whether an error is about one entry alone, so that a walk may go on with the next.
fn is_of_one_entry(errno: Errno) -> bool {
    !sys::SHORTAGE.contains(&errno)
        && ![Errno::CANCELED, Errno::NOENT, Errno::NOTDIR, Errno::STALE].contains(&errno)
}

/// Names a file that a review cannot show.
fn pass_over(errno: Errno, path: &Path) {
    if let Err(error) = Err::<(), _>(errno).doing("read", path) {
        log::warn!("{error}");
    }
}

fn no_upper() -> Error {
    failure!(InvalidInput, "there is no upper layer, and so no change";
        "name one with upperdir=DIR")
}

fn names_in(listing: &Listing) -> impl Iterator<Item = OsString> {
    listing.after(0).map(|entry| entry.name.to_owned())
}

/// `file` is a regular file or a directory, open for anything.
fn make_durable(layer: &DirLayer, file: &Handle) -> sys::Result<()> {
    let synced = match file.access() {
        Access::Path => layer.open(file.place(), Access::Read)?.fsync(),
        _ => file.fsync(),
    };
    // Some filesystems have no fsync for directories.
    synced.unless(&[Errno::INVAL]).map(drop)
}

/// Runs `change`, and puts the times of `dir` back even if it fails.
fn keeping_times<T>(dir: &Handle, path: &Path, change: impl FnOnce() -> Result<T>) -> Result<T> {
    let before = dir.stat().doing("read", path)?;
    let outcome = change();
    let restored = dir.set_times(before.atime, before.mtime).unless(&[Errno::PERM]);
    outcome.and_then(|value| restored.doing("keep the times of", path).map(|_| value))
}

/// The names that the upper has or hides in `dir`.
fn upper_names(tree: &Tree, dir: &Node) -> sys::Result<BTreeSet<OsString>> {
    if !dir.is_upper() {
        return Ok(BTreeSet::new());
    }
    let listing = tree.upper_layer()?.list(&*tree.upper_dir(dir)?)?;
    let entries = listing.entries.into_iter().map(|entry| entry.name);
    Ok(entries.chain(listing.whiteouts).filter(|name| check_name(name).is_ok()).collect())
}

/// The node at a path from the root. No symlink is followed. The caller holds the pause lock.
fn find(tree: &Tree, path: &Path) -> Result<Option<Arc<Node>>> {
    let (mut node, mut dir_path) = (tree.root.clone(), PathBuf::from("/"));
    for name in path.iter().skip(1) {
        let child = (node.is_dir() && check_name(name).is_ok()).then(|| tree.child(&node, name));
        let Some(child) = child.transpose().doing("look into", &dir_path)?.flatten() else {
            return Ok(None);
        };
        node = child;
        dir_path.push(name);
    }
    Ok(Some(node))
}

fn has_index_entries(tree: &Tree) -> sys::Result<bool> {
    tree.index().map_or(Ok(false), |index| Ok(!index.entries(tree.upper_layer()?)?.is_empty()))
}

/// Whether `index=on` has copied up a file that has names which the upper lacks.
fn has_unlinked_names(tree: &Tree) -> sys::Result<bool> {
    let Some(index) = tree.index() else { return Ok(false) };
    let layer = tree.upper_layer()?;
    for entry in index.entries(layer)? {
        // The entry itself counts as one link.
        let marks = layer.marks(index.dir.entry(&entry.name)).found()?;
        if marks.is_some_and(|marks| marks.extra_links >= 0) {
            return Ok(true);
        }
    }
    Ok(false)
}
