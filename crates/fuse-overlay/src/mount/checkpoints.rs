//! The handle on the checkpoints of a mount, or of layers that are not mounted.

use std::ffi::OsString;
use std::os::fd::AsFd;

use host::{Result, ensure};

use super::source::Source;
use super::{Layout, Mount};
use crate::sys::{Handle, OrLog};
use crate::tools::{Change, Checkpoint, Layers, Outdated, Restored, checkpoints};

/// A larger backlog is written before requests are stopped for a checkpoint.
const QUICK_TO_WRITE: u64 = 4 << 20;

/// The recorded states of an upper layer. [`Mount::checkpoints`] and [`Layers::checkpoints`] make it.
///
/// On a mount, requests wait while a call works on the upper. A kill or a power cut during a call
/// leaves the old state or the new one.
///
/// ```no_run
/// use fuse_overlay::{Mount, Options, Outdated};
///
/// let mount = Mount::new(&Options::new().lower("image").upper("upper").work("work"), "merged")?;
/// mount.checkpoints().take(Some("before"))?;
/// std::fs::remove_dir_all("merged/usr")?;
/// mount.checkpoints().restore("before", Outdated::Refuse)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Checkpoints<'a>(Source<'a>);

impl Mount {
    /// The recorded states of the upper layer.
    pub fn checkpoints(&self) -> Checkpoints<'_> {
        Checkpoints(Source::Mount(self))
    }
}

impl Layers {
    /// The recorded states of the upper layer. All but listing and forking fail while a daemon serves it.
    pub fn checkpoints(&self) -> Checkpoints<'_> {
        Checkpoints(Source::Layers(self))
    }
}

impl Checkpoints<'_> {
    fn write_backlog(&self) -> Result<()> {
        let Source::Mount(mount) = self.0 else { return Ok(()) };
        let durability = &mount.overlay.durability;
        if durability.writeback().stats().dirty_bytes > QUICK_TO_WRITE {
            // What matters of a write error is the file that it has damaged.
            mount.barrier()?.finish().or_debug("write the backlog");
        }
        ensure!(!durability.has_damaged_files(), NotDurable, "the disk has failed to take some files";
            "delete or replace those that the log names, and try again");
        Ok(())
    }

    /// Records the present state durably, and copies no data. Returns `name`, or else a new number.
    /// The checkpoint stays until it is deleted.
    pub fn take(&self, name: Option<&str>) -> Result<String> {
        self.write_backlog()?;
        self.0.record(|overlay| checkpoints::take(overlay, name))
    }

    /// Ends a step that ran `command`, or with `None` begins one. If the state differs from the current
    /// checkpoint, it gets one of its own. Those of the last 20 steps are kept.
    ///
    /// Returns the changes since, without the directories whose entries or mtime alone have changed.
    pub fn record_step(&self, command: Option<&str>) -> Result<Vec<Change>> {
        self.write_backlog()?;
        self.0.record(|overlay| checkpoints::record_step(overlay, command))
    }

    /// Oldest first.
    pub fn list(&self) -> Result<Vec<Checkpoint>> {
        match self.0 {
            Source::Mount(mount) => checkpoints::list(&mount.overlay),
            layers => layers.read(checkpoints::list),
        }
    }

    /// Deletes a checkpoint, and frees the data that only it has.
    pub fn delete(&self, name: &str) -> Result<()> {
        self.0.record(|overlay| checkpoints::delete(overlay, name))
    }

    /// Goes back, or forward, to a checkpoint. A state that has none gets one first.
    /// A descriptor whose file is replaced or removed keeps that file, as after a rename over it.
    pub fn restore(&self, name: &str, outdated: Outdated) -> Result<Restored> {
        self.0.change(|overlay, live| checkpoints::restore(overlay, live, Some(name), outdated))
    }

    /// Restores the state before the last step. Changes that no checkpoint has count as a step.
    pub fn undo(&self) -> Result<Restored> {
        self.0.change(|overlay, live| checkpoints::restore(overlay, live, None, Outdated::Refuse))
    }

    /// Makes the directories `upper` and `work` in the open directory `dir`, with the present state or
    /// with that of the checkpoint `at`. They rely on nothing but the lower layers.
    ///
    /// Returns the options that a mount of them needs, besides its lowers, to show the same tree.
    pub fn fork(&self, dir: impl AsFd, at: Option<&str>) -> Result<Vec<OsString>> {
        let dir = Handle::adopt(dir.as_fd().try_clone_to_owned()?)?;
        let here = match self.0 {
            Source::Mount(mount) => mount.layout.here.clone(),
            Source::Layers(layers) => layers.refuse_if_served().map(|()| Layout::current_dir())?,
        };
        self.0.read(|overlay| {
            checkpoints::fork(overlay, &dir, at).map(|()| overlay.options.of_layers(&here))
        })
    }
}
