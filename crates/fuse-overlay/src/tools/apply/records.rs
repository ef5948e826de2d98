//! Keeping the baseline true while an apply changes the real tree, however far it gets.

use std::collections::HashSet;

use super::stage::Source;
use super::undo::Done;
use super::{Attempt, Usage};
use crate::base::{Initial, PathKey, Record, Role, Trust, Version};
use crate::sys::{Errno, Result, ResultExt, Stat};
use crate::tools::merge::{Action, Item};
use crate::tools::selection::Take;

/// Says that the run has made no change to what the real tree has as `stat`, but for a directory's mode.
fn as_applied(item: &Item, key: PathKey, role: Role, stat: &Stat) -> Option<Record> {
    let upper = item.upper.as_ref()?;
    let mut initial = Initial::of(&upper.stat, Some(upper.digests));
    if stat.is_dir() && item.wanted.as_ref().is_some_and(|wanted| wanted.perm != stat.perm) {
        initial.perm = stat.perm;
    }
    let lower = Some(Version::of(stat, true));
    Some(Record { lower, initial, ..Record::absent(key, role, Trust::Certain) })
}

impl Attempt<'_> {
    fn append(&self, records: &[Record]) -> Result<()> {
        let since = self.merge.tree.caches.sightings.since();
        self.overlay.baseline.append(self.upper, since, records).map(drop)
    }

    /// The record of a real entry that is still the base, or one as good.
    fn base_record(&self, item: &Item) -> Option<Record> {
        let real = item.real.as_ref().filter(|_| item.base.is_same && item.parent.is_some())?;
        let made_up = || {
            let initial = item.upper.as_ref().and_then(|upper| self.merge.initial(item, upper));
            Record {
                lower: Some(Version::of(&real.stat, real.lower.depth() == 0)),
                initial: initial.unwrap_or_else(|| Initial::of(&real.stat, None)),
                ..Record::absent(item.key, Role::Base, item.base.trust)
            }
        };
        Some(item.base.record.filter(|record| record.lower.is_some()).unwrap_or_else(made_up))
    }

    /// For a real file that is about to get another link.
    pub(super) fn expect_new_ctime(&self, item: &Item) -> Result<()> {
        let record = self.base_record(item).map(|it| Record { role: Role::Expected, ..it });
        self.append(record.as_slice())
    }

    /// Records each state that the commit can leave a real entry in, for a plan after a kill.
    pub(super) fn write_expectations(&self) -> Result<()> {
        // The commit moves the times by which entries without a record are judged.
        let unrecorded = self.merge.items.iter().filter(|item| item.base.record.is_none());
        let mut records: Vec<_> = unrecorded.filter_map(|item| self.base_record(item)).collect();
        for (at, item) in
            self.merge.items.iter().enumerate().filter(|(_, it)| it.take != Take::Nothing)
        {
            let (prepared, is_moved) =
                (self.prepared.get(&at), item.is_carried || item.renamed_from.is_some());
            let final_key = is_moved.then(|| PathKey::of(&item.path));
            let unchanged = self.base_record(item).zip(final_key);
            let expect = |(it, key)| Record { key, role: Role::Expected, copy: 0, ..it };
            records.extend(unchanged.map(expect));
            let is_vacated = match prepared.map(|it| (&it.new, &self.stagings[it.staging])) {
                _ if item.upper.is_none() => item.take == Take::Whole,
                Some((Some(_), staging)) => {
                    item.real.is_none() || !staging.lower.abilities.exchange
                }
                _ => false,
            };
            for key in [Some(item.key), final_key].into_iter().flatten() {
                if is_vacated && item.base.is_same {
                    records.push(Record::absent(key, Role::Expected, Trust::Certain));
                }
                // A file that is moved leaves nothing in the upper to be judged.
                if let Some((Source::Staged(_), stat)) = prepared.and_then(|it| it.new.as_ref()) {
                    records.extend(as_applied(item, key, Role::Expected, stat));
                }
            }
        }
        self.append(&records)
    }

    /// After an undo nothing is expected any more. The files that went to a slot and back have new
    /// ctimes, and are still the base.
    pub(super) fn record_new_ctimes(&self, done: &Done) -> Result<()> {
        let taken = self.merge.items.iter().filter(|item| item.take != Take::Nothing);
        let bases = taken.filter_map(|item| self.base_record(item));
        let mut records: Vec<_> = bases.map(|it| Record { role: Role::Base, ..it }).collect();
        let anchors = self.prepared.keys().filter_map(|&at| match self.merge.items[at].action {
            Action::Link(anchor) => Some(anchor),
            _ => None,
        });
        for at in done.displaced.iter().map(|(at, _)| *at).chain(anchors) {
            let item = &self.merge.items[at];
            let Some((record, now)) = self.base_record(item).zip(self.real.stat(&item.real_path)?)
            else {
                continue;
            };
            if !now.is_dir() && self.top.fingerprint(&now) == item.fingerprint {
                let lower = Some(Version::of(&now, true));
                records.push(Record { role: Role::Base, lower, ..record });
            }
        }
        self.append(&records)
    }

    /// Leaves the baseline only what the `remaining` items need.
    pub(super) fn rewrite_baseline(&self, remaining: &[usize]) -> Result<()> {
        let (baseline, durability) = (&self.overlay.baseline, &self.overlay.durability);
        if remaining.is_empty() {
            durability.discard_baseline();
            baseline.remove(self.upper)?;
            if self.request.usage == Usage::Mounted {
                self.overlay.begin_baseline();
            }
            return Ok(());
        }
        let contents = baseline.read(&self.upper.layer, self.overlay.work.as_deref())?;
        let items = || remaining.iter().map(|&at| &self.merge.items[at]);
        let mut keys: HashSet<_> = items().map(|item| item.key).collect();
        let mut renewed = Vec::new();
        let is_renewed = |item: &&Item| {
            item.action == Action::MakeDir || item.is_dir() && item.is_taken() && item.is_active
        };
        for item in items().filter(is_renewed) {
            let Some(stat) = self.real.stat(&item.path).unless(&[Errno::ACCESS])?.flatten() else {
                continue;
            };
            let record = as_applied(item, item.key, Role::Base, &stat);
            // The run's changes to a directory that was only in the way are still pending.
            let pending = self.base_record(item).filter(|_| !item.is_taken()).map(|it| it.initial);
            renewed
                .extend(record.map(|it| Record { initial: pending.unwrap_or(it.initial), ..it }));
            keys.remove(&item.key);
        }
        let kept = contents.records.into_iter().filter(|record| keys.contains(&record.key));
        durability.discard_baseline();
        let header = contents.header.ok_or(Errno::IO)?;
        baseline.rewrite(self.upper, header, &Vec::from_iter(kept.chain(renewed)))
    }

    /// Tells a mount that goes on which real entries are the apply's own work.
    pub(super) fn note_sightings(&self, done: &Done) -> Result<()> {
        let (tree, items) = (self.merge.tree, &self.merge.items);
        let (sightings, root) = (&tree.caches.sightings, tree.layers.lowers.root());
        let is_gone = |item: &&Item| item.upper.is_none() && item.take == Take::Whole;
        let gone = items.iter().filter(is_gone).flat_map(|item| &item.real);
        gone.for_each(|it| sightings.removed(&it.lower));
        let replaced = items.iter().filter(|item| item.is_taken() && item.is_changed);
        replaced
            .filter_map(Item::real_in_top)
            .filter(|real| real.stat.nlink > 1 && !real.stat.is_dir())
            .for_each(|real| sightings.lost_link(real.stat.ino));
        for (at, item) in items.iter().enumerate().skip(1) {
            let prepared = self.prepared.get(&at);
            if item.upper.is_none() || prepared.is_none() && !done.real_dirs.contains(&at) {
                continue;
            }
            let read = || {
                let (dir, name) = self.real.parent(&item.path)?;
                Ok((dir.stat()?.ino, name, self.top.stat(dir.entry(name))?))
            };
            let Some((dir, name, stat)) = read().unless(&[Errno::ACCESS, Errno::NOENT])? else {
                continue;
            };
            let new =
                prepared.and_then(|it| it.new.as_ref()).map(|(_, new)| self.top.fingerprint(new));
            if stat.is_dir() || new == Some(self.top.fingerprint(&stat)) {
                let content = prepared.and_then(|it| it.content);
                sightings.applied(root.top(), (dir, name), &stat, content);
            }
            let stack = item.real.as_ref().and_then(|it| it.lower.dir());
            if let Some(stack) = stack.filter(|_| item.action == Action::RenameDir) {
                sightings.renamed(stack.top(), (dir, name));
            }
        }
        Ok(())
    }
}
