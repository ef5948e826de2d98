//! The handle's methods that work on the upper layer as a whole.

use std::io::Write;

use host::{Context, Result, bail};

use super::Mount;
use crate::overlay::Overlay;
use crate::tools::{self, Applied, Change, Request, Review, Selection, SharedLower, Usage};

impl Mount {
    /// How the merged tree differs from the lower layers alone, sorted by the bytes of the path.
    ///
    /// A file that was copied up and is still the same is no change, and the root is never one.
    pub fn changes(&self) -> Result<Vec<Change>> {
        self.read(|overlay| tools::changes(&overlay.tree))
    }

    /// Runs `look` once the layers have all that the kernel had cached.
    pub(super) fn read<T>(&self, look: impl FnOnce(&Overlay) -> Result<T>) -> Result<T> {
        self.overlay.tree.end_epoch();
        let _lowers = self.open_lowers()?;
        self.flush_cache().and_then(|()| look(&self.overlay))
    }

    /// Writes the [changes](Self::changes) as an OCI layer: a tar archive, not compressed.
    ///
    /// Mtimes after `latest_mtime`, in seconds since 1970, are written as that time. The same
    /// changes then give the same bytes.
    pub fn export(&self, mut out: impl Write, latest_mtime: Option<i64>) -> Result<()> {
        self.read(|overlay| tools::export(&overlay.tree, &mut out, latest_mtime))
    }

    /// Folds the upper layer into the topmost lower one, durably. The upper ends up empty, and the
    /// merged tree as it was. Requests wait meanwhile.
    ///
    /// Only what the run changed is applied. Lower files are replaced by rename and never written
    /// to. An error leaves the lower as it was, and after a kill another call finishes the work.
    /// What cannot be kept, and where `shared` has made it save something, is logged as a warning.
    pub fn apply(&self, shared: SharedLower) -> Result<Applied> {
        self.apply_of(&Selection::default(), shared)
    }

    pub(super) fn apply_of(&self, selection: &Selection, shared: SharedLower) -> Result<Applied> {
        let _lowers = self.open_lowers()?;
        let request = Request::new(selection, shared, Usage::Mounted);
        request.check(&self.overlay)?;
        tools::check_live_apply(&self.overlay)?;
        // The bulk of the waiting for the disk is done while requests still run.
        if let Err(error) = self.barrier()?.finish()
            && self.overlay.durability.has_damaged_files()
        {
            bail!(NotDurable, "a damaged file could replace a sound one: {error}";
                "delete or replace the files that the log names, and apply again");
        }
        let (applied, stale) = tools::apply(&self.overlay, request, || self.server.backed_nodes());
        let expired = self.server.expire(stale);
        let applied = applied?;
        expired.context("cannot expire the mount's cache")?;
        Ok(applied)
    }

    /// What [`apply`](Self::apply) would change in the lower layers, or why it would refuse.
    pub fn plan_apply(&self, shared: SharedLower) -> Result<Vec<Change>> {
        self.plan_apply_of(&Selection::default(), shared)
    }

    pub(super) fn plan_apply_of(&self, of: &Selection, shared: SharedLower) -> Result<Vec<Change>> {
        self.read(|overlay| {
            tools::check_live_apply(overlay)?;
            let merge = Request::new(of, shared, Usage::Mounted).rehearse(overlay)?;
            Ok(Review::of(merge, of)?.changes())
        })
    }
}
