//! Making a faithful copy of one file in the workdir.

use std::ffi::{OsStr, OsString};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use layer::format::acl;
use layer::format::names::{self, ACCESS_ACL};
use layer::{Data, Layer, LayerPlace};

use super::{FileSpec, TempFile, Upper};
use crate::base::{Initial, XattrDigests};
use crate::fds::Descriptors;
use crate::sys::process::Owner;
use crate::sys::{Errno, FileType, Handle, Result, ResultExt, Stat, XattrFlags};

/// Below this size, looking for holes costs more than it saves.
const DENSE_UP_TO: u64 = 64 << 10;
const BUFFER: u64 = 256 << 10;

fn is_small(size: u64, source: &Stat) -> bool {
    size <= DENSE_UP_TO && !source.may_have_holes()
}

/// The last mount from which the upper could not take data in some way, which is then not tried again.
#[derive(Default)]
pub struct Refusal(AtomicU64);

impl Refusal {
    fn covers(&self, source: &Stat) -> bool {
        self.0.load(Relaxed) == !source.mount
    }

    /// Other errors may be about the one file.
    fn note(&self, errno: Errno, from: &dyn Data) {
        if matches!(errno, Errno::XDEV | Errno::OPNOTSUPP | Errno::NOTTY | Errno::NOSYS) {
            from.stat().into_iter().for_each(|source| self.0.store(!source.mount, Relaxed));
        }
    }
}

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
                content = self.copy_small(data, &temp.handle, &stat)?;
            }
            Some(data) => self.copy_data(data, &temp.handle, stat.size)?,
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

    /// Returns whether `to` shares the blocks of `from` now.
    fn reflink(&self, (from, source): (&dyn Data, &Stat), to: &Handle, size: u64) -> Result<bool> {
        // Whatever keeps a reflink from working either shows again in the copy, or does not matter.
        let share =
            |whole| to.reflink_from(whole).inspect_err(|&it| self.no_reflinks.note(it, from));
        let is_shared = self.abilities.reflink
            && !self.no_reflinks.covers(source)
            && from.whole_file().is_some_and(|whole| share(whole).is_ok());
        if is_shared && to.stat()?.size != size {
            to.truncate(size)?;
        }
        Ok(is_shared)
    }

    /// Returns a hash of the data if it was read, which spares the baseline a second reading.
    fn copy_small(&self, from: &dyn Data, to: &Handle, stat: &Stat) -> Result<Option<u64>> {
        let size = stat.size;
        if self.reflink((from, stat), to, size)? {
            return Ok(None);
        }
        let mut data = vec![0; size as usize];
        let length = from.read_at(&mut data, 0)?;
        to.write_all_at(&data[..length], 0)?;
        if length < data.len() {
            return to.truncate(size).map(|()| None);
        }
        Ok(Some(layer::hash(&data)))
    }

    /// Gives `to` the first `size` bytes of `from`, and that size. Holes stay holes.
    pub fn copy_data(&self, from: &dyn Data, to: &Handle, size: u64) -> Result<()> {
        let source = from.stat()?;
        if self.reflink((from, &source), to, size)? {
            return Ok(());
        }
        let wanted = size.min(source.size);
        let mut end = 0;
        if is_small(wanted, &source) {
            end = self.copy_range((from, &source), to, 0..wanted)?;
        } else {
            for range in from.data_ranges(wanted)? {
                end = self.copy_range((from, &source), to, range)?;
            }
        }
        if end == size { Ok(()) } else { to.truncate(size) }
    }

    /// Returns where the copy ends, which is early if `from` has shrunk.
    fn copy_range(
        &self,
        (from, source): (&dyn Data, &Stat),
        to: &Handle,
        range: Range<u64>,
    ) -> Result<u64> {
        let unable = [Errno::XDEV, Errno::INVAL, Errno::NOSYS, Errno::OPNOTSUPP, Errno::PERM];
        let mut offset = range.start;
        let may_work = self.abilities.copy_file_range && !self.no_copied_ranges.covers(source);
        let whole = from.whole_file().filter(|_| may_work);
        while let Some(whole) = whole.filter(|_| offset < range.end) {
            let copied = to.copy_range_from(whole, offset, offset, range.end - offset);
            match copied.inspect_err(|&it| self.no_copied_ranges.note(it, from)).unless(&unable)? {
                None | Some(0) => break,
                Some(copied) => offset += copied,
            }
        }
        let mut buffer = vec![0; (range.end - offset).min(BUFFER) as usize];
        while offset < range.end {
            let length = (range.end - offset).min(BUFFER) as usize;
            let count = from.read_at(&mut buffer[..length], offset)?;
            if count == 0 {
                break;
            }
            to.write_all_at(&buffer[..count], offset)?;
            offset += count as u64;
        }
        Ok(offset)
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
