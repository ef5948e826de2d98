//! Writing to the upper layer and its workdir. Knows nothing of nodes or of the lower layers.
//!
//! Every step leaves a tree that reads as before the operation or as after it.

mod abilities;
mod baseline;
mod baseline_v1;
mod copier;
mod copy;
mod entries;
mod index;
mod journal;
mod lease;
mod overhead;
mod own_session;
mod temp_file;
mod workdir;

use std::ffi::OsStr;
use std::sync::Arc;

pub use baseline::{BASELINE_FILE, Baseline, Contents};
pub use baseline_v1::SUPERSEDED_FILE;
pub use copier::Copier;
pub use copy::{Copied, Original};
pub use entries::{Arrival, Occupant};
use host::ids::is_real_root;
pub use index::Index;
pub use journal::{Entry as JournalEntry, Journal};
use layer::DirLayer;
use layer::format::Note;
use layer::format::names::Marker;
pub use lease::{Claim, Epoch, Lease, Sharing};
pub use overhead::Overhead;
pub use own_session::OwnSession;
pub use temp_file::{FileSpec, SETID, TempFile};
pub use workdir::{
    CHECKPOINTS_DIR, CHECKPOINTS_LOG, OBJECTS_DIR, Predecessors, STATE_DIR, Session, Staged,
    flag_trusted_markers, had_trusted_markers, random,
};

pub use crate::saved::schema::Abilities;
use crate::sync::Counter;
use crate::sys::process::Owner;
use crate::sys::{Errno, Filesystem, Handle, Place, Result, ResultExt, XattrFlags};

/// A name in a directory, whether or not something has it.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub dir: &'a Handle,
    pub name: &'a OsStr,
}

impl<'a> Slot<'a> {
    pub fn place(self) -> Place<'a> {
        self.dir.entry(self.name)
    }
}

pub struct Upper {
    pub layer: DirLayer,
    pub session: Arc<OwnSession>,
    pub abilities: Abilities,
    pub lease: Lease,
    pub ours: Owner,
    /// The filesystem keeps blocks for root, which we are.
    pub has_reserved_blocks: bool,
    /// The files without a name, whose space is kept until the kernel forgets them.
    pub deleted: Counter,
    pub copier: Copier,
}

impl Upper {
    pub fn new(
        layer: DirLayer,
        session: Arc<OwnSession>,
        abilities: Abilities,
        claim: Option<Claim>,
    ) -> Self {
        let ours = Owner::current();
        let has_reserved_blocks = layer.filesystem == Filesystem::Ext4 && is_real_root();
        let (lease, deleted) = (Lease::new(claim, &layer), Counter::default());
        let copier = Copier::new(abilities.reflink, abilities.copy_file_range);
        Self { layer, session, abilities, lease, ours, has_reserved_blocks, deleted, copier }
    }

    pub fn set_xattr(
        &self,
        file: &Handle,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
    ) -> Result<()> {
        self.layer.with_access(&[file.place()], || file.set_xattr(name, value, flags))
    }

    pub fn remove_xattr(&self, file: &Handle, name: &OsStr) -> Result<()> {
        self.layer.with_access(&[file.place()], || file.remove_xattr(name))
    }

    /// EOPNOTSUPP where the filesystem, or this type of file, cannot have one.
    pub fn set_marker(&self, file: &Handle, marker: Marker, value: &[u8]) -> Result<()> {
        let name = self.abilities.markers.ok_or(Errno::OPNOTSUPP)?.xattr(marker);
        self.set_xattr(file, &name, value, XattrFlags::empty()).map_err(|errno| match errno {
            Errno::PERM => Errno::OPNOTSUPP,
            other => other,
        })
    }

    pub fn remove_marker(&self, file: &Handle, marker: Marker) -> Result<()> {
        let name = self.abilities.markers.ok_or(Errno::OPNOTSUPP)?.xattr(marker);
        self.remove_xattr(file, &name).unless(&[Errno::NODATA]).map(drop)
    }

    /// Removes the markers that `unwanted` picks, whichever overlay wrote them.
    pub fn strip(&self, file: &Handle, unwanted: impl Fn(Marker) -> bool) -> Result<()> {
        for name in self.layer.marker_names(file.place())? {
            if Marker::of(&name).is_some_and(|(_, marker)| unwanted(marker)) {
                self.remove_xattr(file, &name)?;
            }
        }
        Ok(())
    }

    pub fn remove_redirect(&self, dir: &Handle) -> Result<()> {
        self.strip(dir, |marker| marker == Marker::Redirect)
    }

    pub fn edit_note(&self, file: &Handle, edit: impl FnOnce(&mut Note)) -> Result<()> {
        let old = self.layer.marks(file.place())?.note;
        let mut new = old;
        edit(&mut new);
        if new == old {
            Ok(())
        } else if new == Note::default() {
            self.remove_marker(file, Marker::Note)
        } else {
            self.set_marker(file, Marker::Note, &new.encode())
        }
    }

    /// Lets the file have a name that starts with `.wh.`.
    pub fn mark_ordinary(&self, file: &Handle) -> Result<()> {
        let marked = self.edit_note(file, |note| note.ordinary = true);
        marked.unless(&[Errno::OPNOTSUPP])?.ok_or(Errno::INVAL)
    }
}
