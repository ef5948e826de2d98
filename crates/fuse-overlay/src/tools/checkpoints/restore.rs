//! Going to another state of the upper, also under programs that have its files open.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::{Result, bail, ensure, failure};
use layer::format::names;
use serde::{Deserialize, Serialize};
use writeback::FileId;

use super::present::Present;
use super::{find, mountpoints};
use crate::checkpoints::{Area, Cause, Changes, Key, Plan, Store, is_in_the_way};
use crate::node::{Locator, Node};
use crate::overlay::Overlay;
use crate::sys;
use crate::tools::{Change, Context};
use crate::tree::{Paused, Stale, entry_hidden_by};

/// What to do about a checkpoint that would not show the tree that it did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outdated {
    /// Fail, and change nothing.
    Refuse,
    /// Lay it over the lower layers as an apply has left them, and pass over the files whose data
    /// another program has destroyed.
    Restore,
}

/// What a command must know of the mount, and what it leaves for the mount to do.
#[derive(Default)]
pub struct Live {
    /// The entries that something is mounted on.
    pub mountpoints: BTreeSet<PathBuf>,
    /// The kernel must drop this, whether or not the command has succeeded.
    pub stale: Vec<Stale>,
}

/// What a restore or an undo has done.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Restored {
    /// The checkpoint whose state the upper has now.
    pub name: String,
    /// The one that was taken first, because none had the state before.
    pub saved: Option<String>,
}

/// Restores the checkpoint `name`, or else undoes a step.
pub fn restore(
    overlay: &Overlay,
    live: &mut Live,
    name: Option<&str>,
    outdated: Outdated,
) -> Result<Restored> {
    let paused = overlay.tree.pause();
    overlay.preserver.open(&overlay.quota, |store| {
        name.map(|name| find(&store.history, name)).transpose()?;
        let present = Present::find(overlay, store)?;
        // An earlier restore may have had to leave a mountpoint as it was.
        let is_spared = |it: &Change| live.mountpoints.iter().any(|at| at.starts_with(&it.path));
        let changes_since = |name: Option<&str>| {
            let mut changes = present.changes_since(store, name)?;
            changes.retain(|change| !is_spared(change));
            Result::<_>::Ok(changes)
        };
        let current = store.history.current.as_deref();
        let unrecorded = changes_since(current)?;
        let mut target = name.or(current);
        let mut steps_left = if name.is_none() && unrecorded.is_empty() { store.history.points.len() } else { 0 };
        while let Some(same) = target.filter(|_| steps_left > 0) {
            target = find(&store.history, same)?.parent.as_deref();
            steps_left = if changes_since(target)?.is_empty() { steps_left - 1 } else { 0 };
        }
        let nothing = || failure!(NotFound, "there is nothing to undo"; "`tricklefs log` lists the checkpoints");
        let target = target.ok_or_else(nothing)?.to_owned();
        ensure!(outdated == Outdated::Restore || !find(&store.history, &target)?.is_outdated, Conflict,
            "an apply has changed the lower layer since the checkpoint {target:?}";
            "`tricklefs restore --force` lays it over the lower layers as they are now");
        let saved = match unrecorded.is_empty() {
            true => present.record(store).map(|()| None),
            false => present.record_as(store, (None, Cause::Found, None), &unrecorded, Some(&target)).map(Some),
        }?;
        let mut changes = store.history.way_back(&target).unwrap_or_default();
        pass_over_lost(store, (&target, &mut changes), outdated)?;
        travel(overlay, (&paused, live), store, changes, Some(target.clone()))?;
        Ok(Restored { name: target, saved })
    })
}

/// `None` if there is no path.
fn first_and_count(mut paths: impl ExactSizeIterator<Item: AsRef<Path>>) -> Option<String> {
    let first = format!("{:?}", paths.next()?.as_ref());
    Some(if paths.len() > 0 { format!("{first} and {} more", paths.len()) } else { first })
}

fn pass_over_lost(
    store: &Store,
    (name, changes): (&str, &mut Changes),
    outdated: Outdated,
) -> Result<()> {
    let lost = store
        .lost(&store.history.head, changes)
        .doing("read the checkpoints of", Path::new("/"))?;
    let Some(files) = first_and_count(lost.iter().map(Key::path)) else { return Ok(()) };
    if outdated == Outdated::Refuse {
        bail!(Conflict, "another program has changed or removed what the checkpoint {name:?} had of {files}";
            "`tricklefs restore --force` restores the rest of it");
    }
    for key in lost {
        let kept = store.history.head.get(&key).filter(|entry| entry.has_data());
        changes.insert(key, kept.cloned());
    }
    log::warn!("not restored, since another program has destroyed the data: {files}");
    Ok(())
}

/// Gives the upper the head's state with `changes`, and the nodes too. The head must be exact.
pub(super) fn travel(
    overlay: &Overlay,
    (paused, live): (&Paused, &mut Live),
    store: &mut Store,
    mut changes: Changes,
    name: Option<String>,
) -> Result<()> {
    let (tree, root) = (&overlay.tree, Path::new("/"));
    let _changing = overlay.durability.begin_change();
    let spared =
        mountpoints::spare(&live.mountpoints, &store.history.state(Changes::new()), &mut changes)?;
    if let Some(spared) = first_and_count(spared.into_iter()) {
        log::warn!("left in place, for the mount on it: {spared}");
    }
    let is_everywhere = changes.keys().any(|key| key.area() == Area::Index);
    let head = &store.history.head;
    let replaced = changes.iter().filter_map(|(key, wanted)| {
        head.get(key).filter(|now| is_in_the_way(now, wanted.as_ref()))
    });
    let going: HashSet<FileId> = replaced.map(|entry| entry.stamp.id).collect();
    let linked = changes.values().flatten().filter_map(|it| head.holders(it.content).next());
    let renamed: HashSet<_> = linked.map(|(_, it)| it.stamp.id).chain(going.clone()).collect();
    let nodes = match is_everywhere {
        true => tree.table.nodes(),
        false => {
            let names = renamed.iter().flat_map(|&id| head.names_of(id));
            let shared = renamed.iter().filter_map(|&id| tree.table.shared(id));
            names.filter_map(|key| tree.known(&key.path())).chain(shared).collect()
        }
    };
    let held =
        hold(overlay, nodes, |id| renamed.contains(&id)).doing("keep the open files of", root)?;

    let plan = Plan { changes: changes.into(), name };
    overlay.durability.discard_baseline();
    overlay.baseline.close();
    let done = store.travel(&plan, &overlay.preserver.deleted_files());
    let is_gone = |id: &FileId| store.history.head.names_of(*id).next().is_none();

    let mut paths = BTreeSet::new();
    for path in plan.changes.keys().filter(|key| key.area() == Area::Upper).map(|key| key.path()) {
        let hidden = path.file_name().and_then(entry_hidden_by);
        paths.extend(hidden.map(|name| path.with_file_name(name)));
        paths.extend(path.parent().filter(|_| path.ends_with(names::OPAQUE_FILE)).map(Into::into));
        paths.insert(path);
    }
    live.stale.extend(overlay.finish_reload(paused.reload_upper(&paths, is_everywhere)));
    for (node, id, locator) in held {
        release(overlay, &node, (id, is_gone(&id)), locator);
        live.stale.push(Stale::Attributes(node.id));
    }
    for id in going.into_iter().filter(is_gone) {
        overlay.durability.discard(id);
        tree.forget_upper_inode(id);
    }
    overlay.reopen_baseline();
    overlay.quota.recount();
    done
}

type Held = (Arc<Node>, FileId, Option<Box<Locator>>);

/// Keeps the files that may lose or gain a name within reach of their descriptors.
fn hold(
    overlay: &Overlay,
    nodes: Vec<Arc<Node>>,
    is_renamed: impl Fn(FileId) -> bool,
) -> sys::Result<Vec<Held>> {
    let (tree, mut seen, mut held) = (&overlay.tree, HashSet::new(), Vec::new());
    for node in nodes {
        let Some(id) = node.upper_id().ok().filter(|&id| is_renamed(id) && seen.insert(node.id))
        else {
            continue;
        };
        let locator = tree.locator_for(&node, tree.locate_upper(&node)?)?;
        held.push((node, id, locator));
    }
    Ok(held)
}

/// A file that has lost its last name is a deleted one. Another is found again by its next lookup.
fn release(
    overlay: &Overlay,
    node: &Arc<Node>,
    (id, is_gone): (FileId, bool),
    locator: Option<Box<Locator>>,
) {
    let (tree, mut state) = (&overlay.tree, node.state());
    let has_name = !state.links().is_empty();
    if state.upper_id() != Some(id) || has_name && (is_gone || node.is_dir()) {
        return;
    }
    if is_gone || node.is_dir() {
        tree.table.part(state.number(), node);
        state.left_index(None);
        state.lost_last_name(locator);
        tree.writable().into_iter().for_each(|upper| state.count_as_deleted(upper.deleted.add()));
        return;
    }
    let is_in_index = |it: &Locator| {
        tree.place_of(it).and_then(|it| it.stat()).is_ok_and(|it| tree.numbering.number(&it) == id)
    };
    if !has_name && !state.locator().is_some_and(|it| state.is_indexed() && is_in_index(it)) {
        state.left_index(locator);
    }
    drop(state);
    tree.table.share(id, node);
}
