//! Whether a real entry is still the one that the run started from.
//!
//! A record of the baseline says so exactly. Without one, the entry must be older than the upper's
//! hiding of it, as far as times can tell.

use foldhash::HashMap;
use layer::DirLayer;
use layer::format::inode_key;
use smallvec::SmallVec;

use crate::base::{Header, History, PathKey, Record, Role, Trust, Version};
use crate::lower::{Lower, LowerEntry};
use crate::overlay::Overlay;
use crate::sys::{Errno, Filesystem, Result, ResultExt, Stat, has_changed_since, nanoseconds};
use crate::upper::Contents;

/// How one real entry, or its absence, stands to the base.
#[derive(Clone, Copy)]
pub struct Base {
    pub record: Option<Record>,
    /// A file is unchanged, or a directory is the same one, whatever its attributes are now.
    pub is_same: bool,
    /// Whether the base has the attributes of a directory that the run saw.
    pub trust: Trust,
}

impl Base {
    /// For a name of which nothing is known, and that is free.
    pub const FREE: Self = Self { record: None, is_same: true, trust: Trust::Certain };
}

/// What the directory of an entry says about it, where the entry has no record.
#[derive(Clone, Copy)]
pub(super) struct Surroundings {
    pub is_same: bool,
    pub ctime: i64,
    /// When the upper got what hides the entry.
    pub hidden_at: Option<i64>,
}

pub struct Bases {
    pub contents: Contents,
    by_key: HashMap<PathKey, SmallVec<[usize; 1]>>,
    /// Whether the layers were copied since the baseline began, so their inodes and ctimes say nothing.
    pub upper_is_copy: bool,
    pub lower_is_copy: bool,
    lower_born: Option<i64>,
}

pub(super) fn birth(stat: &Stat) -> i64 {
    nanoseconds(stat.btime.unwrap_or(stat.ctime))
}

impl Bases {
    pub fn read(overlay: &Overlay, upper: &DirLayer) -> Result<Self> {
        let contents = overlay.baseline.read(upper, overlay.work.as_deref())?;
        let mut by_key: HashMap<_, SmallVec<_>> = HashMap::default();
        for (at, record) in contents.records.iter().enumerate() {
            by_key.entry(record.key).or_default().push(at);
        }
        let roots = [&upper.root_stat, &overlay.baseline.top_lower];
        let [upper_is_copy, lower_is_copy] =
            [0, 1].map(|at| contents.header.is_some_and(|it| it.roots[at] != inode_key(roots[at])));
        let lower_born = roots[1].btime.map(nanoseconds);
        Ok(Self { contents, by_key, upper_is_copy, lower_is_copy, lower_born })
    }

    pub fn history(&self) -> History {
        self.contents.header.map_or(History::Unknown, |header| header.history)
    }

    pub(super) fn needs_upper_times(&self) -> bool {
        self.history() == History::Unknown
    }

    /// Newest first.
    pub(super) fn records(&self, key: PathKey) -> impl Iterator<Item = &Record> {
        self.by_key.get(&key).into_iter().flatten().rev().map(|&at| &self.contents.records[at])
    }

    fn is_same_inode(&self, version: &Version, real: &LowerEntry) -> bool {
        version.inode == inode_key(&real.stat)
            || self.lower_is_copy
            || real.lower.layer().filesystem == Filesystem::Remote
    }

    /// Whether they differ in their ctimes at most, or are one directory.
    fn resembles(&self, version: Option<Version>, real: Option<&LowerEntry>) -> bool {
        let (version, real) = match (version, real) {
            (Some(version), Some(real)) if version.kind == real.stat.kind => (version, real),
            (version, real) => return version.is_none() && real.is_none(),
        };
        if real.stat.is_dir() {
            return !version.is_in_top_lower || self.is_same_inode(&version, real);
        }
        let now = Version::of(&real.stat, true);
        let state = |it: &Version| (it.size, it.mtime, it.perm, it.uid, it.gid);
        self.is_same_inode(&version, real) && state(&version) == state(&now)
    }

    /// Whether a file that resembles its base has other data or xattrs all the same.
    fn was_edited_in_disguise(&self, record: &Record, real: &LowerEntry) -> Result<bool> {
        let (Some(version), Lower::File(file)) = (record.lower, &real.lower) else {
            return Ok(false);
        };
        if version.ctime == nanoseconds(real.stat.ctime) {
            return Ok(false);
        }
        let has_no_data = !real.stat.is_file() || real.stat.size == 0;
        let is_explained = has_no_data || version.is_linked || real.stat.nlink > 1;
        let is_intact = || {
            let xattrs = real.lower.xattr_digests()?;
            // Xattrs that were not recorded may be new.
            let has_xattrs = record.initial.xattrs.unwrap_or_default() == xattrs;
            Ok(match record.content {
                Some(content) => has_xattrs && file.open_data()?.hash(version.size)? == content,
                None => has_xattrs && is_explained || self.lower_is_copy,
            })
        };
        Ok(is_intact().unless(&[Errno::ACCESS, Errno::STALE, Errno::NOENT])? != Some(true))
    }

    pub(super) fn judge(
        &self,
        key: PathKey,
        real: Option<&LowerEntry>,
        around: Surroundings,
    ) -> Result<Base> {
        let mut found = None;
        for record in self.records(key) {
            match record.role {
                // A deeper entry shows between a removal and its whiteout.
                Role::Expected
                    if self.resembles(
                        record.lower,
                        real.filter(|it| record.lower.is_some() || it.lower.depth() == 0),
                    ) =>
                {
                    return Ok(Base { record: Some(*record), is_same: true, trust: record.trust });
                }
                Role::Expected => {}
                Role::Fallback => found = Some(record),
                Role::Base => {
                    found = Some(record);
                    break;
                }
            }
        }
        let Some(record) = found else {
            return Ok(real.map_or(Base::FREE, |real| self.judge_by_times(&real.stat, around)));
        };
        let is_dir = real.is_some_and(|real| real.stat.is_dir());
        let is_same = self.resembles(record.lower, real)
            && (is_dir || record.trust == Trust::Certain)
            && !real.map_or(Ok(false), |real| self.was_edited_in_disguise(record, real))?;
        Ok(Base { record: Some(*record), is_same, trust: record.trust })
    }

    /// Whether the upper had deleted `real` before it got the entry `since` in its place.
    pub fn was_deleted(&self, real: &LowerEntry, since: &Stat) -> Result<bool> {
        if !has_changed_since(real.stat.ctime, birth(since)) {
            return Ok(true);
        }
        let around = Surroundings { is_same: true, ctime: i64::MAX, hidden_at: Some(birth(since)) };
        let base = self.judge(real.lower.key(), Some(real), around)?;
        Ok(base.record.map_or(base.is_same, |record| record.lower.is_some()))
    }

    fn judge_by_times(&self, real: &Stat, around: Surroundings) -> Base {
        // The lower may well have been written in the same tick of the clock, just before.
        let hidden_at = around.hidden_at.map_or(i64::MAX, |at| at.saturating_add(1));
        let since = match self.contents.header {
            Some(Header { history: History::Unknown, since, .. }) => since.min(hidden_at),
            Some(header) => header.since,
            None => hidden_at,
        };
        let is_complete = self.history() == History::Complete;
        let is_copy = self.lower_is_copy || self.lower_born.is_some_and(|born| born >= since);
        // Other links move the ctime. A baseline would have a record of such a file.
        let ignores_ctime = is_copy || self.needs_upper_times() && real.nlink > 1 && !real.is_dir();
        let is_old = !has_changed_since(if ignores_ctime { real.mtime } else { real.ctime }, since)
            || self.contents.superseded.has(real);
        let trust = match () {
            () if is_old => Trust::Certain,
            () if real.is_dir() && !is_complete && (is_copy || real.ctime == real.mtime) => {
                Trust::Touched
            }
            () => Trust::Doubtful,
        };
        // A rename sets the ctime of a directory and of its new parent, but not its own mtime.
        let has_kept_its_name =
            real.is_dir() && !is_complete && around.ctime < nanoseconds(real.ctime);
        let is_same = around.is_same && (trust != Trust::Doubtful || has_kept_its_name);
        Base { record: None, is_same, trust }
    }
}
