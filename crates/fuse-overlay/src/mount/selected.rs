//! Reviewing, keeping and dropping some of the changes, of a mount or of layers that are not mounted.

use std::io;
use std::path::{Path, PathBuf};

use host::{Result, ensure};

use super::Mount;
use super::source::Source;
use crate::tools::{
    Applied, Change, Comparison, FileVersion, Layers, Review, Selection, SharedLower, checkpoints,
};

/// Some of an upper layer's changes. [`Mount::select`] and [`Layers::select`] make it.
pub struct Selected<'a> {
    source: Source<'a>,
    base: Base<'a>,
    selection: Selection,
}

/// What the merged tree is compared with.
enum Base<'a> {
    Lowers,
    Checkpoint(String),
    Other(&'a Layers),
}

impl Mount {
    /// The changes that `selection` takes, to look at, to apply or to discard.
    pub fn select(&self, selection: Selection) -> Selected<'_> {
        Selected { source: Source::Mount(self), base: Base::Lowers, selection }
    }
}

impl Layers {
    /// The changes that `selection` takes, to look at, to apply or to discard.
    pub fn select(&self, selection: Selection) -> Selected<'_> {
        Selected { source: Source::Layers(self), base: Base::Lowers, selection }
    }
}

impl<'a> Selected<'a> {
    /// Takes the changes since a checkpoint, in place of those to the lower layers. They can only be
    /// looked at.
    #[must_use]
    pub fn since(self, checkpoint: &str) -> Self {
        Self { base: Base::Checkpoint(checkpoint.into()), ..self }
    }

    /// The same for the changes that turn the merged tree of `other` into this one.
    #[must_use]
    pub fn against(self, other: &'a Layers) -> Self {
        Self { base: Base::Other(other), ..self }
    }

    /// For the calls that act on the changes.
    fn pending(&self) -> Result<Source<'a>> {
        ensure!(
            matches!(self.base, Base::Lowers),
            InvalidInput,
            "only changes to the lower layers can be applied or discarded"
        );
        Ok(self.source)
    }

    /// Runs `look` on the changes as they are now. That reads the layers once for several questions.
    pub fn review<T>(&self, look: impl FnOnce(&Review) -> T) -> Result<T> {
        self.source.read(|overlay| {
            let sides = match &self.base {
                Base::Lowers => return Ok(look(&Review::new(overlay, &self.selection)?)),
                Base::Checkpoint(name) => checkpoints::since(overlay, name)?,
                Base::Other(other) => Comparison::of_overlays(&*other.read()?, overlay)?,
            };
            Ok(look(&Review::between(&sides, &self.selection)?))
        })
    }

    /// Drops the changes, so that the lower layers show again: all of them, or none. It keeps no
    /// checkpoint. Open files fare as after [a restore](crate::Checkpoints::restore).
    pub fn discard(&self) -> Result<()> {
        self.pending()?.change(|overlay, live| checkpoints::discard(overlay, live, &self.selection))
    }

    /// As [`Review::changes`].
    pub fn changes(&self) -> Result<Vec<Change>> {
        self.review(|review| review.changes())
    }

    /// As [`Review::compare`].
    pub fn compare(
        &self,
        visit: impl FnMut(&Path, Option<&FileVersion>, Option<&FileVersion>) -> io::Result<()>,
    ) -> Result<()> {
        self.review(|review| review.compare(visit))?
    }

    /// As [`Review::conflicts`].
    pub fn conflicts(&self) -> Result<Vec<PathBuf>> {
        self.review(|review| review.conflicts())
    }

    /// What [`apply`](Self::apply) would change in the lower layers, or why it would refuse.
    pub fn plan_apply(&self, shared: SharedLower) -> Result<Vec<Change>> {
        match self.pending()? {
            Source::Mount(mount) => mount.plan_apply_of(&self.selection, shared),
            Source::Layers(layers) => layers.plan_apply_of(&self.selection, shared),
        }
    }

    /// Like [`Mount::apply`], and leaves the other changes in the upper. Where the selection names
    /// paths, the lower may be `/`, and only the directories that change need be writable.
    pub fn apply(&self, shared: SharedLower) -> Result<Applied> {
        match self.pending()? {
            Source::Mount(mount) => mount.apply_of(&self.selection, shared),
            Source::Layers(layers) => layers.apply_of(&self.selection, shared),
        }
    }
}
