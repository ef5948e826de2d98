//! Opening the upper's opaque directories, so that what moves from them to the lower still shows.

use std::ffi::OsStr;

use layer::format::names::{self, Marker};
use layer::{DirLayer, Probe};

use super::Attempt;
use crate::lower::Stack;
use crate::sys::{Handle, Result};
use crate::tools::merge::Item;
use crate::tools::{make_durable, names_in};
use crate::upper::Slot;

impl Attempt<'_> {
    /// Makes an item's upper directory merge with nothing.
    pub(super) fn seal(&self, item: &Item) -> Result<()> {
        let dir = self.ours.dir(&item.path)?;
        self.upper.make_opaque(&dir)?;
        make_durable(&self.upper.layer, &dir)
    }

    /// Makes an item's upper directory hide each real entry by itself, if it is opaque.
    pub(super) fn unseal(&self, item: &Item) -> Result<bool> {
        let (layer, (parent, name)) = (&self.upper.layer, self.ours.parent(&item.path)?);
        let dir = self.ours.dir(&item.path)?;
        if !layer.dir_marks(&*parent, name, &*dir)?.opaque {
            return Ok(false);
        }
        if let Some(below) = item.real.as_ref().and_then(|real| real.lower.dir()) {
            self.hide_each(&dir, below)?;
        }
        // An opaque directory's redirect means nothing, and must not come to life.
        self.upper.remove_redirect(&dir)?;
        self.upper.strip(&dir, |marker| marker == Marker::Opaque)?;
        if layer.has_opaque_file(&*dir)? {
            self.upper.unlink(Slot { dir: &dir, name: OsStr::new(names::OPAQUE_FILE) })?;
        }
        self.upper.uncover(Slot { dir: &parent, name })?;
        [&dir, &parent].into_iter().try_for_each(|it| self.sync_if_unordered(layer, it))?;
        Ok(true)
    }

    fn hide_each(&self, dir: &Handle, below: &Stack) -> Result<()> {
        let (upper, layer) = (self.upper, &self.upper.layer);
        for name in names_in(&*below.listing()?) {
            match layer.probe(dir, &name, true)? {
                Probe::Missing => {
                    let hidden = Slot { dir, name: &name };
                    upper.free_marker_name(hidden)?;
                    upper.hide(hidden)?;
                }
                Probe::Found(stat) if stat.is_dir() => {
                    let child = layer.open_dir(dir, &name)?;
                    if layer.marks(child.place())?.redirect.is_none() {
                        upper.make_opaque(&child)?;
                        self.sync_if_unordered(layer, &child)?;
                    }
                }
                _ => {}
            }
        }
        self.sync_if_unordered(layer, dir)
    }

    pub(super) fn sync_if_unordered(&self, layer: &DirLayer, dir: &Handle) -> Result<()> {
        if self.is_unordered() { make_durable(layer, dir) } else { Ok(()) }
    }

    /// Whether changes may reach the disks in another order than they were made in.
    pub(super) fn is_unordered(&self) -> bool {
        self.stagings.is_empty()
            || self.stagings.iter().any(|it| it.needs_fsync || !it.is_beside_upper)
    }
}
