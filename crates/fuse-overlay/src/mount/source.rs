//! A mount, or layers that are not mounted, for the handles that work on either.

use std::ffi::OsStr;

use host::{Context, Result, mount_table};

use super::Mount;
use crate::overlay::Overlay;
use crate::sys::{Errno, OrLog, ResultExt};
use crate::tools::checkpoints::Live;
use crate::tools::{self, Layers};
use crate::tree::Stale;

/// In the session's directory, while the kernel may have cached what a restore has changed.
const RESTORING: &str = "restoring";

#[derive(Clone, Copy)]
pub(super) enum Source<'a> {
    Mount(&'a Mount),
    Layers(&'a Layers),
}

impl Source<'_> {
    pub fn read<T>(self, look: impl FnOnce(&Overlay) -> Result<T>) -> Result<T> {
        match self {
            Self::Mount(mount) => mount.read(look),
            Self::Layers(layers) => look(&*layers.read()?),
        }
    }

    /// Runs `job`, which writes to the workdir and leaves the upper as it is.
    pub fn record<T>(self, job: impl FnOnce(&Overlay) -> Result<T>) -> Result<T> {
        match self {
            Self::Mount(mount) => {
                mount.read(|overlay| tools::check_live_apply(overlay).and_then(|()| job(overlay)))
            }
            Self::Layers(layers) => layers.write(|overlay, _| job(overlay)),
        }
    }

    /// Runs `job`, which gives the upper another state.
    pub fn change<T>(self, job: impl FnOnce(&Overlay, &mut Live) -> Result<T>) -> Result<T> {
        let Self::Mount(mount) = self else {
            return self.record(|overlay| job(overlay, &mut Live::default()));
        };
        self.record(|overlay| {
            let inner = mount.device_number().into_iter().flat_map(mount_table::mountpoints_in);
            let root = mount.server.root();
            let mountpoints = inner.filter_map(|path| root.path_in_tree(&path)).collect();
            let (mut live, session) =
                (Live { mountpoints, stale: Vec::new() }, overlay.tree.writable()?.session.get()?);
            let _turn = mount.restoring.lock();
            session
                .dir
                .create_file(OsStr::new(RESTORING), 0o600)
                .unless(&[Errno::EXIST])
                .context("cannot write to the workdir")?;
            let outcome = job(overlay, &mut live);
            let expired =
                mount.server.expire(live.stale).context("cannot expire the mount's cache");
            session.dir.unlink(OsStr::new(RESTORING)).or_log("tidy the workdir");
            outcome.and_then(|value| expired.map(|()| value))
        })
    }
}

impl Mount {
    /// After a restart: has the kernel drop all that it knows, if the last server died during a restore.
    pub(crate) fn expire_after_interrupted_restore(&self) {
        let Some(session) = self.overlay.tree.writable().ok().and_then(|it| it.session.existing())
        else {
            return;
        };
        if session.dir.entry(OsStr::new(RESTORING)).stat().is_err() {
            return;
        }
        let (overlay, session, expire) =
            (self.overlay.clone(), session.clone(), self.server.expirer());
        let run = move || {
            let mut stale = overlay.refresh(&[])?;
            stale.extend(overlay.tree.table.nodes().iter().map(|node| Stale::Content(node.id)));
            stale.extend(overlay.tree.table.records.dormant_ids().into_iter().map(Stale::Content));
            expire(stale)?;
            std::io::Result::Ok(session.dir.unlink(OsStr::new(RESTORING))?)
        };
        let thread = std::thread::Builder::new().name("catch-up".into());
        thread
            .spawn(move || run().or_log("expire the mount's cache"))
            .or_log("expire the mount's cache");
    }
}
