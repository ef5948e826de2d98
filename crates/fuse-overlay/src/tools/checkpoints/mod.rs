//! The commands on checkpoints. Each stops all requests while it looks at the upper.

mod discard;
mod fork;
mod mountpoints;
mod present;
mod restore;
mod verify;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

pub use discard::discard;
pub use fork::fork;
use host::{Error, Result, ensure, failure};
use present::Present;
pub use restore::{Live, Outdated, Restored, restore};
use serde::{Deserialize, Serialize};
pub use verify::verify;
use writeback::FileId;

use super::{Change, Comparison, no_upper};
use crate::checkpoints::{Cause, Event, History, Label, Store};
use crate::overlay::Overlay;
use crate::sys::Errno;

const LONGEST_NAME: usize = 100;

/// One recorded state of an upper layer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The one that was given, or else a number.
    pub name: String,
    /// When it was taken.
    pub time: SystemTime,
    /// Why it was taken.
    pub cause: Cause,
    /// What a step ran.
    pub command: Option<String>,
    /// The checkpoint that its state was made from, to which an undo goes.
    pub parent: Option<String>,
    /// The entries that were added since the checkpoint before.
    pub added: u64,
    /// Those that were changed, without the directories whose entries or mtime alone were.
    pub changed: u64,
    /// Those that were deleted.
    pub deleted: u64,
    /// The space of its files that neither the upper nor a later checkpoint has.
    pub bytes: u64,
    /// Whether it is the one that was last taken or restored.
    pub is_current: bool,
    /// Whether an apply has changed the lower layers since.
    pub is_outdated: bool,
}

fn cannot_write(errno: Errno) -> Error {
    let error = Error::io("cannot write to the workdir", errno);
    match errno {
        Errno::NOSPC | Errno::DQUOT => error.remedy("free some space on its disk"),
        _ => error,
    }
}

fn find<'a>(history: &'a History, name: &str) -> Result<&'a Label> {
    history.label(name).ok_or_else(
        || failure!(NotFound, "there is no checkpoint {name:?}"; "`tricklefs log` lists them"),
    )
}

/// Runs `job` on the store while no request runs.
fn with_store<T>(overlay: &Overlay, job: impl FnOnce(&mut Store) -> Result<T>) -> Result<T> {
    overlay.tree.upper_layer().map_err(|_| no_upper())?;
    let _paused = overlay.tree.pause();
    overlay.preserver.open(&overlay.quota, job)
}

/// Returns the checkpoint's name.
pub fn take(overlay: &Overlay, name: Option<&str>) -> Result<String> {
    if let Some(name) = name {
        let is_odd = |it: char| it.is_control() || it.is_whitespace();
        ensure!(!name.is_empty() && name.len() <= LONGEST_NAME && !name.starts_with('-') && !name.contains(is_odd),
            InvalidInput, "{:?} is no name for a checkpoint", &name[..name.floor_char_boundary(LONGEST_NAME + 1)];
            "use one word of up to {LONGEST_NAME} bytes that does not start with -");
    }
    with_store(overlay, |store| {
        if let Some(name) = name.filter(|name| store.history.label(name).is_some()) {
            host::bail!(InvalidInput, "there is a checkpoint {name:?} already";
                "choose another name, or delete that one with --delete");
        }
        let present = Present::find(overlay, store)?;
        let changes = present.changes_since(store, store.history.current.as_deref())?;
        present.record_as(store, (name, Cause::Request, None), &changes, None)
    })
}

/// Records the present state if it differs from the current checkpoint, and returns how it does.
pub fn record_step(overlay: &Overlay, command: Option<&str>) -> Result<Vec<Change>> {
    with_store(overlay, |store| {
        let present = Present::find(overlay, store)?;
        let changes = present.changes_since(store, store.history.current.as_deref())?;
        // After an apply, what is left of the changes has no checkpoint.
        if !changes.is_empty() || store.history.current.is_none() && store.exists() {
            let cause = command.map_or(Cause::Found, |_| Cause::Step);
            present.starting_empty().record_as(store, (None, cause, command), &changes, None)?;
        }
        Ok(changes)
    })
}

pub fn delete(overlay: &Overlay, name: &str) -> Result<()> {
    with_store(overlay, |store| {
        find(&store.history, name)?;
        store.delete(vec![name.into()], None).map_err(cannot_write)
    })
}

/// Oldest first.
pub fn list(overlay: &Overlay) -> Result<Vec<Checkpoint>> {
    with_store(overlay, |store| {
        let History { points, current, .. } = &store.history;
        let mut bytes = vec![0; points.len()];
        for (content, at) in store.history.contents() {
            let stat = store
                .objects
                .stat(content)
                .map_err(|it| Error::io("cannot read the checkpoints", it))?;
            bytes[at] += stat.map_or(0, |stat| stat.allocated());
        }
        let describe = |(label, bytes): (&Label, u64)| {
            let Label { name, time, cause, command, parent, counts, is_outdated } = label.clone();
            let (time, [added, changed, deleted]) =
                (UNIX_EPOCH + Duration::from_nanos(time.max(0) as u64), counts);
            let is_current = current.as_ref() == Some(&name);
            Checkpoint {
                name,
                time,
                cause,
                command,
                parent,
                added,
                changed,
                deleted,
                bytes,
                is_current,
                is_outdated,
            }
        };
        Ok(points.iter().map(|point| &point.label).zip(bytes).map(describe).collect())
    })
}

/// From the checkpoint `name` to the present.
pub(crate) fn since(overlay: &Overlay, name: &str) -> Result<Comparison> {
    with_store(overlay, |store| {
        find(&store.history, name)?;
        Present::look(overlay, store)?.comparison(store, Some(name))
    })
}

/// An apply is about to take the upper `files` away. If it `changes_lower`, no checkpoint shows the
/// tree that it did. The caller holds the pause lock exclusively.
pub(super) fn before_apply(
    overlay: &Overlay,
    files: Vec<FileId>,
    changes_lower: bool,
) -> Result<()> {
    if !overlay.preserver.is_on() {
        return Ok(());
    }
    overlay.preserver.open(&overlay.quota, |store| {
        if changes_lower {
            let labels = store.history.points.iter().map(|point| &point.label);
            let steps = labels.filter(|it| it.cause != Cause::Request).map(|it| it.name.clone());
            store.delete(steps.collect(), Some(Event::Outdated)).map_err(cannot_write)?;
        }
        if !store.history.points.is_empty() {
            Present::find(overlay, store)?.record(store)?;
            let history = &store.history;
            let is_needed = |id: &FileId| {
                history.head.of_inode(*id).is_some_and(|it| history.needs(it.content))
            };
            store.preserve_all(Vec::from_iter(files.into_iter().filter(is_needed)))?;
            store.lose_track();
        }
        Ok(())
    })
}
