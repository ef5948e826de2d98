//! Recording what the upper is about to hide, as the base for a later `apply`.
//!
//! No request fails over a record. Without one, `apply` judges that entry by its times.
//! No request that can be repeated adds a record each time, so the lower layers bound their number.

use std::ffi::OsStr;

use layer::Data;
use layer::format::inode_key;

use crate::base::{Initial, PathKey, Record, Role, Trust, Version};
use crate::lower::Lower;
use crate::node::Node;
use crate::overlay::Overlay;
use crate::sys::{Errno, OrLog, Result, ResultExt, Stat};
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

/// The record of a change that may yet be refused. Dropping it says that it was.
#[must_use]
pub(super) struct Recording<'a> {
    overlay: &'a Overlay,
    /// `None` once the change is made, or if there is no record.
    key: Option<PathKey>,
    /// After a refusal the name has a record already, and gets another only once that is needed.
    deferred: Option<Record>,
}

impl Recording<'_> {
    pub(super) fn commit(mut self) {
        self.key = None;
        self.deferred.take().inspect(|&record| _ = self.overlay.append(Some(record)));
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        self.key.inspect(|&key| self.overlay.baseline.note_refused(key));
    }
}

/// Neither a full disk nor a mount that is read-only is worth a line in the log.
fn or_log<T>(outcome: Result<T>) -> Option<T> {
    outcome
        .unless(&[Errno::NOSPC, Errno::DQUOT, Errno::ROFS])
        .or_log("record what a lower layer had")?
}

impl Overlay {
    /// For a mount that has succeeded, and for `apply`.
    pub fn begin_baseline(&self) {
        self.baseline.allow();
        self.append(None);
    }

    /// For a baseline that was closed, and then given other content.
    pub fn reopen_baseline(&self) {
        self.append(None);
    }

    /// Returns whether the baseline has the record now.
    fn append(&self, record: Option<Record>) -> bool {
        if record.is_some() && !self.quota.has_room_for_baseline() {
            return false;
        }
        let since = self.tree.caches.sightings.since();
        let file =
            self.tree.writable().and_then(|it| self.baseline.append(it, since, record.as_slice()));
        let file = or_log(file).flatten().filter(|_| record.is_some());
        file.inspect(|file| self.durability.track_baseline(file)).is_some()
    }

    fn record(&self, make: impl FnOnce() -> Result<Record>) -> Recording<'_> {
        let record = or_log(make());
        let deferred = record.filter(|record| self.baseline.was_refused(record.key));
        let recorded = record.filter(|_| deferred.is_some() || self.append(record));
        Recording { overlay: self, key: recorded.map(|record| record.key), deferred }
    }

    /// `stat` is what `lower` has now.
    fn base_of(&self, lower: &Lower, stat: &Stat, data: AtHand<'_>) -> Result<Record> {
        let sightings = &self.tree.caches.sightings;
        let (trust, content) = match lower {
            Lower::Dir(stack) => (sightings.judge_dir(stack.top(), stat)?, None),
            Lower::File(file) => {
                // Nobody can link a file in an archive, and so move its ctime.
                let may_be_linked = lower.layer().archive.is_none()
                    && (stat.nlink > 1 || sightings.is_recent(stat));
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
    ) -> Recording<'_> {
        let data = match (copied.content, original.data) {
            (Some(hash), _) if original.stat.size == stat.size => AtHand::Hashed(hash),
            (_, Some(data)) => AtHand::Open(data),
            (_, None) => AtHand::Closed,
        };
        self.record(|| {
            let base = self.base_of(lower, stat, data)?;
            let initial = Initial { mtime: base.initial.mtime, ..copied.attributes };
            Ok(Record { copy: inode_key(&copied.temp.stat), initial, ..base })
        })
    }

    /// `node` is about to lose its name. The caller holds no node's state.
    pub(super) fn record_removal(&self, node: &Node) -> Option<Recording<'_>> {
        let (lower, is_upper) = {
            let state = node.state();
            (state.lower().cloned(), state.upper_id().is_some())
        };
        // An upper directory may have come to merge with one that it was not copied from.
        let lower = lower.filter(|_| !is_upper || node.is_dir())?;
        Some(self.record_hidden(&lower, if is_upper { Role::Fallback } else { Role::Base }))
    }

    pub(super) fn record_hidden(&self, lower: &Lower, role: Role) -> Recording<'_> {
        self.record(|| {
            let read = lower.with_place(|layer, place| {
                let mut base = self.base_of(lower, &layer.stat(place)?, AtHand::Closed)?;
                if lower.dir().is_some() || base.content.is_some() {
                    base.initial.xattrs = lower.xattr_digests().unless(&[Errno::ACCESS])?;
                }
                Ok(Record { role, ..base })
            });
            let gone = Record::absent(lower.key(), role, Trust::Doubtful);
            Ok(read.unless(&[Errno::NOENT, Errno::STALE])?.unwrap_or(gone))
        })
    }

    /// The upper is about to get `name`, which no layer has.
    pub(super) fn record_vacancy(&self, parent: &Node, name: &OsStr) {
        let sightings = &self.tree.caches.sightings;
        if let Some(dir) = parent.stack().filter(|dir| sightings.has_vanished(dir, name)) {
            let key = dir.key().child(name);
            let absent = Record::absent(key, Role::Base, Trust::Doubtful);
            if !self.baseline.is_vacant(key) && self.append(Some(absent)) {
                self.baseline.note_vacant(key);
            }
        }
    }
}
