//! Freeing the upper from what only some overlays follow: redirects, metacopy and the index.
//!
//! Each step leaves the merged tree as it is.

use std::collections::{BTreeSet, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::Result;
use layer::Probe;
use layer::format::names::{self, Marker};
use serde::{Deserialize, Serialize};

use super::unfollowed::refuse_unfollowed_redirect;
use super::{Context, has_unlinked_names, keeping_times, make_durable, names_in, upper_names};
use crate::node::{Locator, Node};
use crate::ops::Need;
use crate::overlay::Overlay;
use crate::sys::{self, Access};
use crate::tree::Entry;
use crate::upper::{Slot, Upper};

/// What flattening an upper layer took.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Flattened {
    /// The renamed directories that now stand alone.
    pub directories: u64,
    /// The files that were copied up for that, or given their data.
    pub files: u64,
}

struct Visited {
    dir: Arc<Node>,
    path: PathBuf,
    has_redirect: bool,
    /// The directory was renamed, or lies in a directory that was.
    moved: bool,
}

/// The nodes that must be durable before anything relies on them.
type Written = Vec<(Arc<Node>, PathBuf)>;

/// The kernel lists the whiteouts of a directory that merges with nothing, and all `.wh.` files.
fn tidy_whiteouts(upper: &Upper, dir: &sys::Handle, merges: bool) -> sys::Result<()> {
    let can_convert = upper.abilities.whiteout_devices && upper.abilities.markers.is_some();
    for entry in upper.in_dir(dir, || dir.entries())? {
        let slot = Slot { dir, name: &entry.name };
        let needless = !merges && entry.name != names::OPAQUE_FILE;
        match upper.layer.probe(dir, slot.name, false)? {
            Probe::Found(_) => {}
            _ if needless => upper.unlink(slot)?,
            _ if can_convert => upper.free_marker_name(slot)?,
            _ => {}
        }
    }
    Ok(())
}

/// Each indexed file has all its names in the upper by now.
fn empty_index(Overlay { tree, quota, preserver, .. }: &Overlay, upper: &Upper) -> sys::Result<()> {
    let Some(index) = tree.index() else { return Ok(()) };
    for node in tree.table.nodes() {
        if matches!(node.state().locator(), Some(Locator::IndexEntry(_))) {
            let nameless = node.is_removed().then(|| tree.locate_upper(&node)).transpose()?;
            tree.table.part(node.state().number(), &node);
            node.state().left_index(nameless.map(|handle| tree.hold(handle)));
        }
    }
    for entry in index.entries(&upper.layer)? {
        let file = index.dir.entry(&entry.name).open(Access::Path)?;
        let stat = file.stat()?;
        let removal = preserver.before_removal(
            quota,
            (tree.numbering.number(&stat), &file),
            stat.nlink == 1,
        )?;
        index.dir.unlink(&entry.name)?;
        removal.commit();
        if stat.nlink == 1 {
            continue;
        }
        upper.strip(&file, |marker| matches!(marker, Marker::Origin | Marker::Nlink))?;
    }
    make_durable(&upper.layer, &index.dir)
}

/// Also writes each whiteout in the kernel's form, and removes those that hide nothing.
pub(super) fn flatten(overlay: &Overlay, upper: &Upper) -> Result<Flattened> {
    let (flattened, visited) = detach_from_lowers(overlay, upper, None)?;
    for Visited { dir, path, moved, .. } in &visited {
        let handle = overlay.tree.upper_dir(dir).doing("open", path)?;
        let merges = !moved && dir.stack().is_some();
        keeping_times(&handle, path, || {
            let tidied = tidy_whiteouts(upper, &handle, merges);
            tidied.doing("rewrite the whiteouts in", path)
        })?;
    }
    Ok(flattened)
}

/// Afterwards the index is empty, and the entries at `paths` rely on no lower entry at another path.
/// A renamed directory whose origin is gone keeps what the upper has in it.
pub(super) fn make_self_contained(
    overlay: &Overlay,
    upper: &Upper,
    paths: &HashSet<PathBuf>,
) -> Result<()> {
    detach_from_lowers(overlay, upper, Some(paths)).map(drop)
}

fn detach_from_lowers(
    overlay: &Overlay,
    upper: &Upper,
    only: Option<&HashSet<PathBuf>>,
) -> Result<(Flattened, Vec<Visited>)> {
    let mut written = Written::new();
    let visited = copy_up_dependencies(overlay, upper, only, &mut written)?;
    let files = written.iter().filter(|(node, _)| !node.is_dir()).count() as u64;
    link_up_indexed(overlay, &mut written)?;
    for (node, path) in written.iter().filter(|(node, _)| node.is_dir() || node.is_file()) {
        let file = overlay.tree.upper_handle(node);
        file.and_then(|file| make_durable(&upper.layer, &file)).doing("sync", path)?;
    }
    empty_index(overlay, upper).doing("empty the index of", Path::new("/"))?;
    let mut directories = 0;
    // Children first, for a redirect to a sibling leads through its parent's.
    for Visited { dir, path, .. } in visited.iter().rev().filter(|it| it.has_redirect) {
        let cut_off = || {
            let handle = overlay.tree.upper_dir(dir)?;
            upper.make_opaque(&handle)?;
            upper.remove_redirect(&handle)?;
            make_durable(&upper.layer, &handle)
        };
        cut_off().doing("flatten", path)?;
        directories += 1;
    }
    Ok((Flattened { directories, files }, visited))
}

/// Returns every upper directory, each after its parent.
fn copy_up_dependencies(
    overlay: &Overlay,
    upper: &Upper,
    only: Option<&HashSet<PathBuf>>,
    written: &mut Written,
) -> Result<Vec<Visited>> {
    let mut visited = Vec::new();
    let mut waiting = vec![(overlay.tree.root.clone(), PathBuf::from("/"), false)];
    while let Some((dir, path, in_moved)) = waiting.pop() {
        if only.is_none() {
            refuse_unfollowed_redirect(&overlay.tree, &dir, &path)?;
        }
        let is_chosen = |path: &Path| in_moved || only.is_none_or(|paths| paths.contains(path));
        let marks =
            overlay.tree.upper_dir(&dir).and_then(|handle| upper.layer.marks(handle.place()));
        let has_redirect =
            marks.doing("read", &path)?.redirect.is_some() && !dir.is_root() && is_chosen(&path);
        let moved = in_moved || has_redirect;
        let names: sys::Result<BTreeSet<OsString>> = match moved {
            true => overlay.tree.listing(&dir).map(|listing| names_in(&listing).collect()),
            false => upper_names(&overlay.tree, &dir),
        };
        for name in names.doing("list", &path)? {
            let path = path.join(&name);
            // A lookup, unlike `child`, notices a lower file that has changed.
            let Some(Entry { node, .. }) = overlay.tree.lookup(&dir, &name).doing("read", &path)?
            else {
                continue;
            };
            if !(node.is_dir() || moved || is_chosen(&path)) {
                continue;
            }
            let borrows_data = !node.is_dir() && node.state().lower().is_some();
            overlay.copy_up(&node, Need::Name).doing("copy up", &path)?;
            if node.is_dir() {
                waiting.push((node, path, moved));
            } else if borrows_data {
                written.push((node, path));
            }
        }
        if moved {
            written.push((dir.clone(), path.clone()));
        }
        visited.push(Visited { dir, path, has_redirect, moved });
    }
    Ok(visited)
}

/// Nothing tells where an indexed file's other names are, so this searches the whole tree.
fn link_up_indexed(overlay: &Overlay, written: &mut Written) -> Result<()> {
    let root = PathBuf::from("/");
    if !has_unlinked_names(&overlay.tree).doing("read the index of", &root)? {
        return Ok(());
    }
    let mut waiting = vec![(overlay.tree.root.clone(), root)];
    while let Some((dir, dir_path)) = waiting.pop() {
        let mut linked = false;
        for name in names_in(&*overlay.tree.listing(&dir).doing("list", &dir_path)?) {
            let path = dir_path.join(&name);
            match overlay.tree.child(&dir, &name).doing("read", &path)? {
                Some(node) if node.is_dir() => waiting.push((node, path)),
                Some(node) if node.is_upper() && node.state().is_indexed() => {
                    let copied = overlay.copy_up(&node, Need::Name);
                    let name = name.into();
                    copied
                        .and_then(|()| overlay.link_up(&node, &dir, &name))
                        .doing("link", &path)?;
                    written.push((node, path));
                    linked = true;
                }
                _ => {}
            }
        }
        if linked {
            let lineage = [dir.clone()].into_iter().chain(dir.ancestors());
            written.extend(lineage.zip(dir_path.ancestors().map(PathBuf::from)));
        }
    }
    Ok(())
}
