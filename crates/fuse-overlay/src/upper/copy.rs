//! Making a faithful copy of one file in the workdir.

use std::ffi::{OsStr, OsString};

use layer::format::acl;
use layer::format::names::{self, ACCESS_ACL};
use layer::{Data, Layer, LayerPlace};

use super::copier::is_small;
use super::{FileSpec, TempFile, Upper};
use crate::base::{Initial, XattrDigests};
use crate::fds::Descriptors;
use crate::sys::process::Owner;
use crate::sys::{Errno, FileType, Handle, Result, ResultExt, Stat, XattrFlags};

/// A file to copy.
pub struct Original<'a> {
    pub layer: &'a Layer,
    pub place: LayerPlace<'a>,
    /// What the copy is to have.
    pub stat: Stat,
    /// `None` if there is none to copy.
    pub data: Option<&'a dyn Data>,
}

pub struct Copied {
    pub temp: TempFile,
    /// The original's attributes, as far as the copy could be given them.
    pub attributes: Initial,
    /// A hash of the data, if that went through memory in one piece.
    pub content: Option<u64>,
}

impl Upper {
    /// `mark` runs while the copy is still ours to write to, and is told if that is known to have no holes.
    pub fn copy(
        &self,
        fds: &Descriptors,
        original: &Original<'_>,
        mark: impl FnOnce(&TempFile, bool) -> Result<()>,
    ) -> Result<Copied> {
        let stat = original.stat;
        let target = match stat.kind {
            FileType::Symlink => original.layer.read_link(original.place)?,
            _ => OsString::new(),
        };
        let owner = Owner { uid: stat.uid, gid: stat.gid };
        let mut spec =
            FileSpec { kind: stat.kind, perm: stat.perm, owner, rdev: stat.rdev, target: &target };
        let temp = fds.opening(|| self.temp_file(&spec))?;
        let mut content = None;
        match original.data {
            Some(data) if is_small(stat.size, &stat) => {
                content = self.copier.copy_small(data, &temp.handle, &stat)?;
            }
            Some(data) => self.copier.copy_data(data, &temp.handle, stat.size)?,
            None => {}
        }
        mark(&temp, content.is_some())?;
        self.give_owner(&temp, &mut spec)?;
        let (has_acl, xattrs) = self.copy_xattrs(original, &temp.handle, &mut spec.perm)?;
        self.give_mode(&temp, &spec, has_acl)?;
        temp.handle.set_times(stat.atime, stat.mtime)?;
        let FileSpec { perm, owner: Owner { uid, gid }, .. } = spec;
        let attributes = Initial::of(&Stat { perm, uid, gid, ..stat }, Some(xattrs));
        Ok(Copied { temp, attributes, content })
    }

    /// Returns whether the copy has an access ACL, and what it got. Xattrs that it may not have are
    /// left behind.
    fn copy_xattrs(
        &self,
        original: &Original<'_>,
        copy: &Handle,
        perm: &mut u32,
    ) -> Result<(bool, XattrDigests)> {
        let refused = [Errno::OPNOTSUPP, Errno::PERM, Errno::INVAL, Errno::ACCESS, Errno::OVERFLOW];
        let (layer, place) = (original.layer, original.place);
        let (mut has_acl, mut digests) = (false, XattrDigests::default());
        let names = layer.xattr_names(place);
        if names == Err(Errno::TOOBIG) {
            log::warn!("cannot copy {:?}, whose xattrs are too many to list", place.describe());
        }
        for name in names? {
            let Some(value) = layer.xattr(place, &name).unless(&refused)?.flatten() else {
                continue;
            };
            let Some(stored) = names::stored_xattr(&name, self.layer.owner_override) else {
                continue;
            };
            // One id that this namespace cannot name must not cost the whole ACL.
            let value = if names::is_acl(&name) { acl::nameable(&value) } else { value };
            let set = match self.abilities.markers {
                Some(_) => self.set_xattr(copy, &stored, &value, XattrFlags::empty()),
                None => Err(Errno::OPNOTSUPP),
            };
            let kept = set.unless(&refused)?.is_some();
            if kept {
                digests.add(&name, &value);
            } else {
                log::info!("the copy of {:?} cannot have its xattr {name:?}", place.describe());
            }
            if name == OsStr::new(ACCESS_ACL) {
                has_acl = kept;
                *perm = if kept { *perm } else { acl::mode_without(&value, *perm) };
            }
        }
        Ok((has_acl, digests))
    }
}
