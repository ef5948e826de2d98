//! The verdicts on directories and on removals.

use super::files::Origins;
use super::{Action, Base, Merge, Wanted};
use crate::base::{Trust, XattrDigests};
use crate::lower::LowerEntry;
use crate::sys::{Result, nanoseconds};
use crate::tools::selection::Take;

/// The attributes of a directory that are merged one by one.
fn parts(perm: u32, uid: u32, gid: u32, xattrs: XattrDigests) -> [u32; 6] {
    [perm, uid, gid, xattrs.access_acl, xattrs.default_acl, xattrs.others]
}

fn parts_of(attributes: &Wanted) -> [u32; 6] {
    parts(attributes.perm, attributes.uid, attributes.gid, attributes.digests())
}

/// The base's attributes, where they are known and may differ from the real directory's `now`.
fn parts_of_base(base: &Base, real: &LowerEntry, now: &Wanted) -> Option<[u32; 6]> {
    let record = base.record?;
    let base = record.lower?;
    let xattrs = record.initial.xattrs.unwrap_or_else(|| now.digests());
    (base.ctime != nanoseconds(real.stat.ctime))
        .then(|| parts(base.perm, base.uid, base.gid, xattrs))
}

impl Merge<'_> {
    /// Whether removing `real` would lose more than the base. A directory's entries do not count.
    pub(super) fn has_changed(&self, real: &LowerEntry, base: &Base) -> Result<bool> {
        if !real.stat.is_dir() || !base.is_same {
            return Ok(!base.is_same);
        }
        let now = self.attributes_of(real)?;
        Ok(base.trust == Trust::Doubtful
            || parts_of_base(base, real, &now).is_some_and(|base| base != parts_of(&now)))
    }

    pub(super) fn judge_removal(&mut self, at: usize) -> Result<()> {
        let item = &self.items[at];
        let Some(real) = item.real.as_ref().filter(|_| item.renamed_to.is_none()) else {
            return Ok(());
        };
        let is_conflict = self.has_changed(real, &item.base)?;
        let item = &mut self.items[at];
        (item.action, item.is_changed, item.is_conflict) = (Action::Remove, true, is_conflict);
        Ok(())
    }

    pub(super) fn judge_dir(&mut self, at: usize, origins: &Origins) -> Result<()> {
        let item = &self.items[at];
        let Some(upper) = &item.upper else { return Ok(()) };
        let own = parts(upper.stat.perm, upper.stat.uid, upper.stat.gid, upper.digests);
        let now = item.real.as_ref().map(|real| self.attributes_of(real)).transpose()?;
        let initial = self.initial(item, upper);
        let before = initial.map(|it| {
            let xattrs = it.xattrs.or(now.as_ref().map(Wanted::digests)).unwrap_or(upper.digests);
            parts(it.perm, it.uid, it.gid, xattrs)
        });
        let has_new_time = initial.is_none_or(|it| it.mtime != nanoseconds(upper.stat.mtime));
        let is_renamed = item.renamed_from.as_ref().is_some_and(|from| *from != item.real_path);
        let is_doubtful = !item.base.is_same || item.base.trust == Trust::Doubtful;
        let (wanted, replaced, is_changed, mut is_conflict) = match (now, initial) {
            // The root keeps its attributes in the upper.
            (now, _) if at == 0 => (now, None, false, false),
            (Some(now), Some(initial)) => {
                let base = item.real.as_ref().and_then(|it| parts_of_base(&item.base, it, &now));
                let real = parts_of(&now);
                let changes =
                    (0..own.len()).filter(|&it| before.is_some_and(|before| before[it] != own[it]));
                let changes: Vec<_> = changes.filter(|&it| real[it] != own[it]).collect();
                let is_unsure = !item.base.is_same || item.base.trust != Trust::Certain;
                let clashes =
                    |&it: &usize| is_unsure || base.is_some_and(|base| base[it] != real[it]);
                let wanted = now.clone().changed_by(upper, &initial);
                let replaced = Some(now).filter(|_| !changes.is_empty());
                let is_changed = !changes.is_empty() || has_new_time;
                (Some(wanted), replaced, is_changed, changes.iter().any(clashes))
            }
            _ => {
                // Unless the run has changed it, a directory that the user has removed stays away.
                let is_changed = before != Some(own) || upper.marks.opaque;
                let source = origins.of(upper).map_or(item, |at| &self.items[at]);
                (self.wanted(item, source)?, None, is_changed, is_changed && !item.base.is_same)
            }
        };
        is_conflict |= is_renamed && (is_doubtful || item.real.is_none());
        let item = &mut self.items[at];
        item.has_new_attributes = replaced.is_some();
        (item.wanted, item.replaced_attributes) = (wanted, replaced);
        (item.is_changed, item.is_conflict) = (is_changed || is_renamed, is_conflict);
        Ok(())
    }

    /// Decides what depends on the entries below a directory.
    pub(super) fn conclude_dirs(&mut self) {
        for at in (1..self.items.len()).rev() {
            let item = &mut self.items[at];
            let has_work_below = item.is_active;
            item.is_active |= item.is_taken() && (item.is_changed || item.renamed_to.is_some());
            if item.is_dir() {
                if !item.is_taken() {
                    item.is_conflict &= item.renamed_from.is_some();
                    item.wanted = item.replaced_attributes.take().or(item.wanted.take());
                }
                let is_swapped = item.base.record.is_some() && !item.base.is_same;
                item.is_conflict |= has_work_below && is_swapped;
                item.action = match item.real_in_top() {
                    _ if item.renamed_from.is_some() && item.take != Take::Nothing => {
                        Action::RenameDir
                    }
                    None if item.is_active => Action::MakeDir,
                    _ => Action::Nothing,
                };
                item.is_active |= item.action != Action::Nothing;
            } else if !item.is_taken() {
                // A directory that stays for the sake of some of its entries loses nothing.
                item.is_conflict &= !has_work_below;
            }
            if let (true, Some(parent)) = (item.is_active, item.parent) {
                self.items[parent].is_active = true;
            }
        }
    }
}
