//! The verdicts on the upper's entries that are no directories, with all names of a file together.

use std::collections::{BTreeMap, HashMap, HashSet};

use host::Result;
use layer::format::inode_key;
use layer::format::names::looks_like_whiteout;

use super::{Action, Item, Merge, UpperEntry};
use crate::base::{History, Initial, Record, Role, XattrDigests};
use crate::lower::{Lower, LowerEntry};
use crate::sys::{self, Access, Errno, FileType, ResultExt, nanoseconds};
use crate::tools::Context;
use crate::tools::attributes::same_data;

/// Which real entry each of the upper's copies was made from, wherever the run has put it since.
pub(super) struct Origins {
    /// `None` where that entry is gone.
    by_inode: HashMap<u64, Option<usize>>,
    /// By size and mtime, for an upper whose inodes are no longer those of the records.
    by_stamp: HashMap<(u64, i64), usize>,
    /// The numbers of the real files that the upper hides, where it has copies without a record.
    numbers: Option<HashSet<u64>>,
    /// Whether one of those lies under a name that has no copy.
    has_spare: bool,
}

impl Origins {
    pub fn of(&self, upper: &UpperEntry) -> Option<usize> {
        let stamp = (upper.stat.size, nanoseconds(upper.stat.mtime));
        let by_stamp = || self.by_stamp.get(&stamp).copied().filter(|_| !upper.stat.is_dir());
        self.by_inode.get(&inode_key(&upper.stat)).copied().flatten().or_else(by_stamp)
    }
}

/// How one name's upper file stands to its real one.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Likeness {
    /// The real file is all that the run's is.
    Same,
    /// The real file has changed, and the run's has not.
    Outdated,
    Different,
}

fn is_copy(upper: &UpperEntry) -> bool {
    upper.marks.origin.is_some() || upper.marks.note.origin.is_some()
}

fn has_attributes(upper: &UpperEntry, initial: &Initial, xattrs: XattrDigests) -> bool {
    let stat = &upper.stat;
    (stat.perm, stat.uid, stat.gid) == (initial.perm, initial.uid, initial.gid)
        && upper.digests == xattrs
}

impl Merge<'_> {
    pub(super) fn origins(&self) -> Origins {
        let records = self.bases.contents.records.iter().filter(|record| record.copy != 0);
        // An earlier apply may have moved or removed the original itself.
        let is_in_force = |record: &&Record| {
            self.bases.records(record.key).find(|it| it.role != Role::Fallback) == Some(record)
        };
        let by_inode = records.filter(is_in_force).map(|record| (record.copy, None)).collect();
        let numbers = (self.bases.history() != History::Complete).then(HashSet::new);
        let mut origins = Origins { by_inode, by_stamp: HashMap::new(), numbers, has_spare: false };
        for (at, item) in self.items.iter().enumerate() {
            let Some(real) = &item.real else { continue };
            if let Some((copy, base)) = item.base.record.and_then(|it| Some((it.copy, it.lower?)))
                && copy != 0
            {
                origins.by_inode.insert(copy, Some(at));
                if self.bases.upper_is_copy && !real.stat.is_dir() {
                    origins.by_stamp.insert((base.size, base.mtime), at);
                }
            }
            if let Some(numbers) = origins.numbers.as_mut().filter(|_| !real.stat.is_dir()) {
                numbers.insert(self.tree.numbering.number(&real.stat));
                origins.has_spare |=
                    item.upper.as_ref().is_none_or(|it| !is_copy(it) || it.stat.nlink > 1);
            }
        }
        origins
    }

    pub(super) fn judge_files(&mut self, origins: &Origins) -> Result<()> {
        let (mut files, mut first_names) = (BTreeMap::<_, Vec<_>>::new(), HashMap::new());
        for (at, item) in self.items.iter().enumerate() {
            if let Some(stat) = item.upper_stat().filter(|stat| !stat.is_dir()) {
                let first = *first_names.entry(stat.identity()).or_insert(at);
                files.entry(first).or_default().push(at);
            }
        }
        let mut anchors = HashSet::new();
        for (first, names) in files {
            // On a live mount, entries come and go while we look.
            let judged = self.judge_file(&names, origins, &mut anchors).found();
            judged.doing("read", &self.items[first].path)?;
        }
        Ok(())
    }

    /// `names` are the items of one upper file. `anchors` are the real files that others have claimed.
    fn judge_file(
        &mut self,
        names: &[usize],
        origins: &Origins,
        anchors: &mut HashSet<usize>,
    ) -> sys::Result<()> {
        let first = &self.items[names[0]];
        let Some(upper) = &first.upper else { return Ok(()) };
        let likeness = names.iter().map(|&at| self.likeness(&self.items[at]));
        let likeness = likeness.collect::<sys::Result<Vec<_>>>()?;
        let origin = origins.of(upper).filter(|&at| {
            self.items[at].real.as_ref().is_some_and(|real| real.stat.kind == upper.stat.kind)
        });
        let is_orphan = self.is_orphan(first, upper, origins);

        // The real file that is already what the run has made, and so only lacks names.
        let alike = names.iter().zip(&likeness).filter(|(_, it)| **it == Likeness::Same);
        let alike = alike.map(|(&at, _)| at).filter(|&at| self.items[at].real_in_top().is_some());
        let mut anchor = alike.min_by_key(|&at| Some(at) != origin);
        if let Some(at) = origin.filter(|at| anchor.is_none() && !names.contains(at)) {
            let old = &self.items[at];
            let is_renamed = old.is_taken() && old.base.is_same && old.real_in_top().is_some();
            anchor =
                (is_renamed && self.is_as_copied(first, old)? && anchors.insert(at)).then_some(at);
        }
        // A marker would have to be put on the real file, or would be read under another name.
        let has_marker_name =
            |&at: &usize| self.items[at].path.file_name().is_some_and(looks_like_whiteout);
        let lends_data = |real: &LowerEntry| {
            real.lower.with_place(|layer, it| layer.marks(it)).map(|it| it.metacopy)
        };
        if let Some(at) = anchor.filter(|at| names != [*at])
            && (names.iter().any(has_marker_name)
                || self.items[at].real.as_ref().map_or(Ok(false), lends_data)?)
        {
            anchor = None;
        }
        let inode_of = |item: &Item| item.real.as_ref().map(|real| real.stat.identity());
        let anchor_inode = anchor.and_then(|at| inode_of(&self.items[at]));
        for (&at, &likeness) in names.iter().zip(&likeness) {
            let item = &self.items[at];
            let is_linked = names.len() == 1 || anchor.is_some() && inode_of(item) == anchor_inode;
            if is_linked && likeness != Likeness::Different {
                self.items[at].is_outdated = likeness == Likeness::Outdated;
                continue;
            }
            // Another file may have taken the old name, and its attributes are not for this one.
            let source = origin.map(|at| &self.items[at]).filter(|source| source.base.is_same);
            let wanted = self.wanted(item, source.unwrap_or(item))?;
            let item = &mut self.items[at];
            (item.action, item.wanted) = (anchor.map_or(Action::Write, Action::Link), wanted);
            item.is_changed = true;
            item.is_conflict = is_orphan || !item.base.is_same && likeness != Likeness::Same;
        }
        Ok(())
    }

    /// Whether the file is a copy of a real one that has been deleted or moved away since.
    fn is_orphan(&self, item: &Item, upper: &UpperEntry, origins: &Origins) -> bool {
        if let Some(origin) = origins.by_inode.get(&inode_key(&upper.stat)) {
            return origin.is_none();
        }
        let is_unknown = is_copy(upper) && item.real.is_none() && item.base.record.is_none();
        let number =
            upper.marks.note.origin.and_then(|it| self.tree.numbering.unseal(it, &upper.stat));
        origins.numbers.as_ref().filter(|_| is_unknown).is_some_and(|numbers| {
            !number.map_or(origins.has_spare, |number| numbers.contains(&number))
        })
    }

    fn likeness(&self, item: &Item) -> sys::Result<Likeness> {
        let is_same = match (&item.upper, &item.real) {
            _ if item.base.is_same => self.is_as_copied(item, item)?,
            (Some(upper), Some(real)) => {
                let xattrs = real.lower.xattr_digests();
                let xattrs = xattrs.unless(&[Errno::ACCESS])?;
                xattrs.is_some_and(|it| has_attributes(upper, &Initial::of(&real.stat, None), it))
                    && self.has_content_of(item, real)?
            }
            _ => false,
        };
        Ok(match () {
            () if is_same => Likeness::Same,
            () if !item.base.is_same && self.is_as_recorded(item)? => Likeness::Outdated,
            () => Likeness::Different,
        })
    }

    /// Whether the upper file of `item` is just what a copy-up made of the real file of `source`,
    /// which is still the base.
    fn is_as_copied(&self, item: &Item, source: &Item) -> sys::Result<bool> {
        let Some((upper, real)) = item.upper.as_ref().zip(source.real.as_ref()) else {
            return Ok(false);
        };
        let initial = self.initial(source, upper);
        let Some(initial) = initial.filter(|it| it.mtime == nanoseconds(upper.stat.mtime)) else {
            return Ok(false);
        };
        let read = || real.lower.xattr_digests();
        let xattrs = initial.xattrs.map_or_else(read, Ok).unless(&[Errno::ACCESS])?;
        Ok(xattrs.is_some_and(|it| has_attributes(upper, &initial, it))
            && self.has_content_of(item, real)?)
    }

    /// The same where only the record is left of the base.
    fn is_as_recorded(&self, item: &Item) -> sys::Result<bool> {
        let Some((upper, record)) = item.upper.as_ref().zip(item.base.record) else {
            return Ok(false);
        };
        let (stat, initial) = (&upper.stat, &record.initial);
        let is_alike = record.copy != 0
            && record.lower.is_some_and(|base| (base.kind, base.size) == (stat.kind, stat.size))
            && initial.mtime == nanoseconds(stat.mtime)
            && initial.xattrs.is_some_and(|xattrs| has_attributes(upper, initial, xattrs));
        Ok(match record.content {
            _ if !is_alike => false,
            _ if upper.marks.metacopy => upper.marks.redirect.is_none(),
            _ if !stat.is_file() => record.copy == inode_key(stat),
            Some(content) => self.open_data(item)?.hash(stat.size)? == content,
            None => stat.size == 0,
        })
    }

    pub fn has_content_of(&self, item: &Item, real: &LowerEntry) -> sys::Result<bool> {
        let (Some(ours), Lower::File(file)) = (item.upper_stat(), &real.lower) else {
            return Ok(false);
        };
        let compare = || match ours.kind {
            _ if (ours.kind, ours.rdev) != (real.stat.kind, real.stat.rdev) => Ok(false),
            FileType::RegularFile if ours.size != real.stat.size => Ok(false),
            FileType::RegularFile if ours.size > 0 => {
                same_data(&*self.open_data(item)?, &*file.open_data()?)
            }
            FileType::Symlink => {
                let target = file.with_place(|layer, place| layer.read_link(place))?;
                Ok(self.upper.read_link(self.open_upper(item, Access::Path)?.place())? == target)
            }
            _ => Ok(true),
        };
        Ok(compare().unless(&[Errno::ACCESS, Errno::STALE, Errno::NOENT])? == Some(true))
    }
}
