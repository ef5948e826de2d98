//! Sparing the entries that something is mounted on. The kernel would detach a mount that loses its place.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use host::{Result, bail};
use layer::format::names;

use crate::checkpoints::{Changes, Entry, Key, State, WHITEOUT, is_in_the_way};

/// Whether the two states merge the directory at `key` with the same lower ones.
fn merge_alike(key: &Key, now: &State, changes: &Changes) -> bool {
    let beside = key.name().and_then(names::whiteout_file).and_then(|name| key.sibling(&name));
    let files = beside.into_iter().chain([key.child(OsStr::new(names::OPAQUE_FILE))]);
    let wanted = changes.get(key).map_or_else(|| now.get(key), Option::as_ref);
    let [old, new] = [now.get(key), wanted].map(|it| it.into_iter().flat_map(Entry::merge_markers));
    let stays =
        |file: Key| changes.get(&file).is_none_or(|it| it.is_some() == now.get(&file).is_some());
    old.eq(new) && files.into_iter().all(stays)
}

/// Takes from `changes` what would remove or replace one of the `mountpoints`, or a directory above it.
/// Returns the mountpoints that it has done so for.
pub fn spare<'a>(
    mountpoints: &'a BTreeSet<PathBuf>,
    now: &State,
    changes: &mut Changes,
) -> Result<Vec<&'a Path>> {
    let mut spared = Vec::new();
    for mountpoint in mountpoints {
        for path in mountpoint.ancestors().filter(|path| path.parent().is_some()) {
            let (key, is_last) = (Key::of(path), path == mountpoint);
            let (old, new) = (now.get(&key), changes.get(&key).map(Option::as_ref));
            let is_file =
                |it: Option<&Entry>| it.is_none_or(|it| !it.is_dir() && it.content != WHITEOUT);
            let is_dir = |it: Option<&Entry>| it.is_none_or(Entry::is_dir);
            let stays = match new {
                None => true,
                Some(new) => old.map_or(is_dir(new), |old| !is_in_the_way(old, new)),
            };
            let can_stay = stays
                || is_dir(old) && is_dir(new.flatten())
                || is_last && is_file(old) && is_file(new.flatten());
            // What lies under the mount itself does not show.
            let hides_alike = merge_alike(&key, now, changes) || is_last && old.is_some();
            if !can_stay || !hides_alike {
                bail!(InUse, "something is mounted on {mountpoint:?}, which would lose its place";
                    "unmount that first");
            }
            if !stays {
                changes.remove(&key);
                spared.extend((spared.last() != Some(&&**mountpoint)).then_some(&**mountpoint));
            }
        }
    }
    Ok(spared)
}
