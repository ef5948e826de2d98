//! Reviewing and keeping some of the changes, of a mount or of layers that are not mounted.

use std::io;
use std::path::{Path, PathBuf};

use host::Result;

use super::Mount;
use crate::overlay::Overlay;
use crate::tools::{Applied, Change, FileVersion, Layers, Review, Selection, SharedLower};

/// Some of an upper layer's changes. [`Mount::select`] and [`Layers::select`] make it.
pub struct Selected<'a> {
    source: Source<'a>,
    selection: Selection,
}

enum Source<'a> {
    Mount(&'a Mount),
    Layers(&'a Layers),
}

impl Mount {
    /// The changes that `selection` takes, to look at or to apply.
    pub fn select(&self, selection: Selection) -> Selected<'_> {
        Selected { source: Source::Mount(self), selection }
    }
}

impl Layers {
    /// The changes that `selection` takes, to look at or to apply.
    pub fn select(&self, selection: Selection) -> Selected<'_> {
        Selected { source: Source::Layers(self), selection }
    }
}

impl Selected<'_> {
    fn read<T>(&self, look: impl FnOnce(&Overlay) -> Result<T>) -> Result<T> {
        match self.source {
            Source::Mount(mount) => mount.read(look),
            Source::Layers(layers) => look(&*layers.read()?),
        }
    }

    /// Runs `look` on the changes as they are now. That reads the layers once for several questions.
    pub fn review<T>(&self, look: impl FnOnce(&Review) -> T) -> Result<T> {
        self.read(|overlay| Ok(look(&Review::new(overlay, &self.selection)?)))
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
        match self.source {
            Source::Mount(mount) => mount.plan_apply_of(&self.selection, shared),
            Source::Layers(layers) => layers.plan_apply_of(&self.selection, shared),
        }
    }

    /// Like [`Mount::apply`], and leaves the other changes in the upper. Where the selection names
    /// paths, the lower may be `/`, and only the directories that change need be writable.
    pub fn apply(&self, shared: SharedLower) -> Result<Applied> {
        match self.source {
            Source::Mount(mount) => mount.apply_of(&self.selection, shared),
            Source::Layers(layers) => layers.apply_of(&self.selection, shared),
        }
    }
}
