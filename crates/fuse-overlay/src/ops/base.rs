//! Recording what the upper is about to hide, as the base for a later `apply`.
//!
//! No request fails over a record. Without one, `apply` judges that entry by its times.

use std::ffi::OsStr;

use layer::Data;
use layer::format::inode_key;

use crate::base::{Initial, Record, Role, Trust, Version};
use crate::lower::Lower;
use crate::node::Node;
use crate::overlay::Overlay;
use crate::sys::{Errno, NO_ROOM, OrLog, Result, ResultExt, Stat};
use crate::upper::{Copied, Original};

/// A hash of the data tells a new or lost hard link, which moves the ctime, from an edit that put
/// the mtime back. Files that are likely to be linked get one up to this size.
pub const LARGEST_HASHED: u64 = 64 << 20;
/// Any other file gets one up to this size, and only if its data is read anyway.
const LARGEST_HASHED_COPY: u64 = 256 << 10;

/// What is at hand of a lower file's data.
#[derive(Clone, Copy)]
enum AtHand<'a> {
    Closed,
    Open(&'a dyn Data),
    Hashed(u64),
}

impl Overlay {
    /// For a mount that has succeeded, and for `apply`.
    pub fn begin_baseline(&self) {
        self.baseline.allow();
        self.record(|| Ok(None));
    }

    fn record(&self, make: impl FnOnce() -> Result<Option<Record>>) {
        let append = || {
            let (upper, since) = (self.tree.writable()?, self.tree.caches.sightings.since());
            let record = make()?;
            let file = self.baseline.append(upper, since, record.as_slice())?;
            file.filter(|_| record.is_some()).inspect(|file| self.durability.track_baseline(file));
            Ok(())
        };
        let expected = [NO_ROOM, &[Errno::ROFS]].concat();
        append().unless(&expected).or_log("record what a lower layer had");
    }

    /// `stat` is what `lower` has now.
    fn base_of(&self, lower: &Lower, stat: &Stat, data: AtHand<'_>) -> Result<Record> {
        let sightings = &self.tree.caches.sightings;
        let (trust, content) = match lower {
            Lower::Dir(stack) => (sightings.judge_dir(stack.top(), stat)?, None),
            Lower::File(file) => {
                let may_be_linked = stat.nlink > 1 || sightings.is_recent(stat);
                let hash = || match data {
                    _ if !stat.is_file() || stat.size > LARGEST_HASHED => Ok(None),
                    AtHand::Hashed(hash) => Ok(Some(hash)),
                    AtHand::Open(data) if may_be_linked || stat.size <= LARGEST_HASHED_COPY => {
                        data.hash(stat.size).map(Some)
                    }
                    AtHand::Closed if may_be_linked => file.open_data()?.hash(stat.size).map(Some),
                    _ => Ok(None),
                };
                let content = hash().unless(&[Errno::ACCESS, Errno::STALE])?.flatten();
                (sightings.judge_file(file, lower.key(), stat, content), content)
            }
        };
        let version = Some(Version::of(stat, lower.depth() == 0));
        let (key, initial) = (lower.key(), Initial::of(stat, None));
        Ok(Record { key, role: Role::Base, trust, lower: version, content, copy: 0, initial })
    }

    /// `copied` is about to take the place of `lower`, whose attributes are `stat`.
    pub(super) fn record_copy(
        &self,
        lower: &Lower,
        stat: &Stat,
        original: &Original<'_>,
        copied: &Copied,
    ) {
        let data = match (copied.content, original.data) {
            (Some(hash), _) if original.stat.size == stat.size => AtHand::Hashed(hash),
            (_, Some(data)) => AtHand::Open(data),
            (_, None) => AtHand::Closed,
        };
        self.record(|| {
            let base = self.base_of(lower, stat, data)?;
            let initial = Initial { mtime: base.initial.mtime, ..copied.attributes };
            Ok(Some(Record { copy: inode_key(&copied.temp.stat), initial, ..base }))
        });
    }

    /// `node` is about to lose its name. The caller holds no node's state.
    pub(super) fn record_removal(&self, node: &Node) {
        let (lower, is_upper) = {
            let state = node.state();
            (state.lower().cloned(), state.upper_id().is_some())
        };
        // An upper directory may have come to merge with one that it was not copied from.
        if let Some(lower) = lower.filter(|_| !is_upper || node.is_dir()) {
            self.record_hidden(&lower, if is_upper { Role::Fallback } else { Role::Base });
        }
    }

    pub(super) fn record_hidden(&self, lower: &Lower, role: Role) {
        self.record(|| {
            let read = lower.with_place(|layer, place| {
                let mut base = self.base_of(lower, &layer.stat(place)?, AtHand::Closed)?;
                if lower.dir().is_some() || base.content.is_some() {
                    base.initial.xattrs = lower.xattr_digests().unless(&[Errno::ACCESS])?;
                }
                Ok(Record { role, ..base })
            });
            let gone = Record::absent(lower.key(), role, Trust::Doubtful);
            Ok(Some(read.unless(&[Errno::NOENT, Errno::STALE])?.unwrap_or(gone)))
        });
    }

    /// The upper is about to get `name`, which no layer has.
    pub(super) fn record_vacancy(&self, parent: &Node, name: &OsStr) {
        let sightings = &self.tree.caches.sightings;
        if let Some(dir) = parent.stack().filter(|dir| sightings.has_vanished(dir, name)) {
            let key = dir.key().child(name);
            self.record(|| Ok(Some(Record::absent(key, Role::Base, Trust::Doubtful))));
        }
    }
}
