//! Replace-by-rename that is quick, and shows the old or the new content after a power cut.
//!
//! A small file is written out first. A large one takes its place unwritten, while a record keeps
//! the old file until the new one is durable.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::Arc;

use layer::Data;
use layer::format::{Pending, Risk, time_key};
use writeback::DirtySince;

use super::records::{AwaitingData, RecordKind, RecordRef, old_name_record};
use super::tracking::RemoveGuard;
use super::{Durability, Guarantee};
use crate::node::{Facts, Node, Passthrough};
use crate::sys::{
    self, Access, Errno, Extent, Filesystem, Handle, NO_ROOM, OrLog, RenameFlags, Result,
    ResultExt, Stat,
};
use crate::upper::{Arrival, Occupant, Slot, Staged};

/// Up to here, writing the file out takes about as long as keeping a record.
const SMALL: u64 = 2 << 20;

/// The directory that a source is leaving, and its name there.
type OldName<'a> = (&'a Node, &'a OsStr);

/// What lets recovery undo a replacement.
struct Rollback {
    record: RecordRef,
    /// The record has its file already, because the target was itself a replacement.
    inherited: bool,
    /// The space that the target takes.
    old_bytes: u64,
}

/// Why a rename over another file is safe.
enum Safety {
    /// The source is written, so that an ordinary rename will do.
    Written,
    /// The same, for as long as only a lower layer has the target. This is the source.
    Uncommitted(Arc<Handle>),
    Recorded(Rollback),
}

/// One rename over another file. Dropping it says that the rename was not done.
pub struct ReplaceGuard<'a> {
    durability: &'a Durability,
    source: &'a Arc<Node>,
    removal: RemoveGuard<'a>,
    safety: Safety,
    /// Where nothing is in order, the old file keeps a name until the directory is on the disk.
    /// Otherwise the entry there could lead to an inode that has been freed, or used again.
    old_file: OnceCell<Staged>,
}

/// The bytes that are in both lists, each of which is sorted and disjoint.
fn overlap(ranges: &[Range<u64>], extents: &[(Range<u64>, Extent)]) -> u64 {
    let shared_with = |range: &Range<u64>| {
        let first = extents.partition_point(|(extent, _)| extent.end <= range.start);
        let touching = extents[first..].iter().take_while(|(extent, _)| extent.start < range.end);
        touching
            .map(|(extent, _)| {
                extent.end.min(range.end).saturating_sub(extent.start.max(range.start))
            })
            .sum::<u64>()
    };
    ranges.iter().map(shared_with).sum()
}

fn delayed_bytes(extents: &[(Range<u64>, Extent)]) -> u64 {
    let delayed = extents.iter().filter(|(_, state)| *state == Extent::Delayed);
    delayed.map(|(range, _)| range.end - range.start).sum()
}

impl Durability {
    /// Whether replacing a file with `source` may wait for the disk.
    pub fn replace_may_wait(&self, source: &Node) -> bool {
        source.is_file() && !self.options.volatile
    }

    /// Makes it safe to rename `source` over `target`. The caller holds no lock of either, nor of
    /// a directory, and none when the guard is committed or dropped.
    pub fn begin_replace<'a>(
        &'a self,
        source: &'a Arc<Node>,
        old_name: OldName<'_>,
        target: &Arc<Node>,
    ) -> Result<ReplaceGuard<'a>> {
        let removal = self.begin_remove(target);
        let pages = self.page_writes.watch(source);
        let safety =
            self.record_or_write(source, old_name, target, removal.dirty_since.as_ref())?;
        let guard =
            ReplaceGuard { durability: self, source, removal, safety, old_file: OnceCell::new() };
        // A write that came too early to see the record has outdated the note, and released nothing.
        if pages.has_seen_one() {
            self.release(source, u64::MAX)?;
        }
        Ok(guard)
    }

    fn record_or_write(
        &self,
        source: &Arc<Node>,
        old_name: OldName<'_>,
        target: &Arc<Node>,
        dirty_since: Option<&DirtySince>,
    ) -> Result<Safety> {
        let upper = self.tree.writable()?;
        if !source.is_file() {
            return Ok(Safety::Written);
        }
        let file = self.tree.upper_file(source, Access::Read)?;
        let (stat, old) = (file.stat()?, self.tree.getattr(target)?);
        // With other names, it would not be clear which of them a rollback is for.
        let alone = stat.nlink == 1 && (old.nlink == 1 || !target.is_upper());
        let plain = !source.state().is_indexed() && !target.state().is_indexed();
        let possible = upper.abilities.exchange && upper.abilities.markers.is_some();
        // On a volatile mount a record still avoids ext4's flush, and covers a kill between steps.
        let recordable = alone
            && plain
            && possible
            && (self.guarantee().allows_records() || self.guarantee() == Guarantee::Volatile);
        // A passthrough write would not release the file from its record first.
        let watched = source.state().passthrough() == Passthrough::Open
            && self.guarantee() != Guarantee::Volatile;
        let may_record = recordable
            && !watched
            // The record of a file that has had a write error would never be retired.
            && !self.writeback.has_failed(source.upper_id()?)
            && !dirty_since.is_some_and(DirtySince::is_overdue);
        if may_record
            && stat.size > SMALL
            && let Some(rollback) = self.record((source, old_name), &file, &stat, target, &old)?
        {
            return Ok(Safety::Recorded(rollback));
        }
        if may_record
            && self.guarantee() == Guarantee::Transactions
            && !target.is_upper()
            && self.states.of(source).is_new()
            && self.note_uncommitted(source, &file, &stat)?
        {
            return Ok(Safety::Uncommitted(file.share()));
        }
        self.write_before_rename(source).map(|()| Safety::Written)
    }

    /// Notes in the source what it must look like after a crash. `None` if that cannot be done.
    fn record(
        &self,
        (source, old_name): (&Arc<Node>, OldName<'_>),
        file: &Handle,
        stat: &Stat,
        target: &Arc<Node>,
        old: &Stat,
    ) -> Result<Option<Rollback>> {
        let id = source.upper_id()?;
        let records = self.records()?;
        let Some(data_bytes) = self.data_to_expect(source, file, stat.size)? else {
            return Ok(None);
        };
        let risk = Risk::Replacement { data_bytes };
        let unfinished = target.upper_id().ok().filter(|_| self.has_record(target));
        let inherited = unfinished.and_then(|replaced| records.take_over(replaced, id));
        if inherited.is_none() && target.is_upper() {
            // What a rollback brings back must be whole. Of the two, the lesser work is done.
            if self.writeback.has_failed(target.upper_id()?)
                || old.size > stat.size && self.unwritten_bytes(target)? > stat.size
            {
                return Ok(None);
            }
            self.release(target, u64::MAX)?;
            match self.guarantee() {
                // That transaction is closed before the rename.
                Guarantee::Transactions if target.is_file() => {
                    let old_file = self.tree.open_and_keep(target, Access::Read)?;
                    self.write_into_transaction(target.upper_id()?, &old_file, old.size)?;
                }
                _ => self.write_before_rename(target)?,
            }
        }
        let rollback = Rollback {
            inherited: inherited.is_some(),
            old_bytes: old.allocated(),
            record: inherited.unwrap_or_else(|| records.for_replacement(id)),
        };
        let mtimes = [time_key(stat.mtime); 2];
        let pending = Pending { record: rollback.record.id, size: stat.size, mtimes, risk };
        if self.note_replacement((source, old_name), file, pending, rollback.inherited).is_err() {
            rollback.record.close();
            return Ok(None);
        }
        Ok(Some(rollback))
    }

    /// The source's old name goes on record before its note. An inherited record has its old file
    /// already, and recovery would otherwise put that in the place of a source that has not moved yet.
    fn note_replacement(
        &self,
        (source, (parent, name)): (&Arc<Node>, OldName<'_>),
        file: &Handle,
        pending: Pending,
        inherited: bool,
    ) -> Result<()> {
        let upper = self.tree.writable()?;
        let (home, moving) = (&upper.session.get()?.dir, RecordKind::Moving.name(pending.record));
        home.symlink(&moving, &old_name_record(&*self.tree.upper_dir(parent)?, name)?)?;
        let note = || {
            if inherited {
                self.order_records()?;
            }
            let _copy_up = source.lock_copy_up();
            upper.edit_note(file, |note| note.pending = Some(pending))?;
            self.states.recorded(source);
            Ok(())
        };
        note().inspect_err(|_| _ = home.unlink(&moving).or_log("withdraw a record"))
    }

    /// On btrfs, an fsync of a directory could otherwise bring a later change to the disk before the records.
    fn order_records(&self) -> Result<()> {
        let upper = self.tree.writable()?;
        if upper.layer.filesystem == Filesystem::Btrfs && !self.options.volatile {
            upper.session.get()?.dir.close_btrfs_transaction()?;
        }
        Ok(())
    }

    /// The bytes of a file that have no blocks yet, as far as the filesystem tells.
    fn unwritten_bytes(&self, node: &Node) -> Result<u64> {
        if self.guarantee() == Guarantee::Volatile {
            return Ok(0);
        }
        let extents = self.tree.open_and_keep(node, Access::Read)?.extents();
        Ok(extents.or_debug("map a file").map_or(0, |extents| delayed_bytes(&extents)))
    }

    /// How many bytes of data the file has on the disk once it is whole there. `None` if no record
    /// is needed, or none is possible.
    fn data_to_expect(&self, node: &Node, file: &Handle, size: u64) -> Result<Option<u64>> {
        let (id, guarantee) = (node.upper_id()?, self.guarantee());
        if guarantee == Guarantee::Volatile {
            return file.data_bytes(size).map(Some);
        }
        // XFS reserves all of a file's blocks once any is written. Without gaps, each is due to get data.
        let has_no_gaps = guarantee == Guarantee::Journal && self.tree.knows(node, Facts::NO_GAPS);
        if has_no_gaps {
            // A write that is on its way may have data that is outdated by now.
            let finished = self.writeback.finish_writes(id, file.as_fd(), 0..size);
            finished.map_err(|error| sys::errno_of(&error))?;
        }
        let Ok(mut extents) = file.extents() else { return Ok(None) };
        for (_, state) in extents.iter_mut().filter(|it| has_no_gaps && it.1 == Extent::Reserved) {
            *state = Extent::Delayed;
        }
        let (delayed, placed): (Vec<_>, Vec<_>) =
            extents.into_iter().partition(|(_, state)| *state == Extent::Delayed);
        // A rollback takes the whole file away, as it must not do with a log that is being rotated.
        if delayed_bytes(&delayed) <= SMALL || !placed.is_empty() && !self.states.of(node).is_new()
        {
            return Ok(None);
        }
        // Recovery can tell data that is missing, but not data that is outdated.
        let is_clean =
            |range| host::unwritten(file, range).is_ok_and(|it| it.dirty + it.in_flight == 0);
        for (range, _) in &placed {
            match guarantee {
                // btrfs cannot be made to wait for a part of a file.
                Guarantee::Transactions if is_clean(range) => {}
                Guarantee::Transactions => return Ok(None),
                _ => self.write_first(id, file, range.clone())?,
            }
        }
        if has_no_gaps {
            return Ok(Some(size));
        }
        // Reserved blocks pass for data while their zeros are cached, so they are not counted.
        let data = file.data_ranges(size)?;
        let mut expected = overlap(&data, &delayed);
        let mut written = file.extents()?;
        written.retain(|(_, state)| *state == Extent::Written);
        let written: Vec<_> =
            written.into_iter().map(|(range, _)| range.start..range.end.min(size)).collect();
        expected += overlap(&written, &placed);
        Ok(Some(expected))
    }
}

impl ReplaceGuard<'_> {
    /// Does the rename in the upper. The caller holds both directories' entries locks and both
    /// nodes' states.
    pub fn rename(&self, arrival: Arrival<'_>, to: Slot<'_>, occupant: Occupant) -> Result<()> {
        let upper = self.durability.tree.writable()?;
        let Safety::Recorded(rollback) = &self.safety else {
            // A page of a mapping may have had the target copied up meanwhile.
            if let (Safety::Uncommitted(source), Occupant::Entry) = (&self.safety, occupant) {
                source.fsync()?;
            }
            if self.keeps_old_file(arrival, occupant)
                && let Some(staged) = upper.session.reserve().unless(NO_ROOM)?
            {
                let kept = self.old_file.get_or_init(|| staged).slot();
                // A filesystem without hard links, or a full one, must still be able to rename.
                let unable =
                    [Errno::PERM, Errno::OPNOTSUPP, Errno::MLINK, Errno::NOSPC, Errno::DQUOT];
                upper
                    .in_dir(to.dir, || to.dir.link(to.name, kept.dir, kept.name))
                    .unless(&unable)?;
            }
            return upper.arrive(arrival, to, occupant);
        };
        // A plain rename over the target would make ext4 flush the source.
        let (home, from, id) = (&upper.session.get()?.dir, arrival.from, rollback.record.id);
        let link = |from: Slot<'_>, name: &_| {
            upper.in_dir(from.dir, || from.dir.link(from.name, home, name))
        };
        let replace = || {
            match occupant {
                _ if rollback.inherited => {}
                Occupant::Entry => {
                    link(to, &RecordKind::Replaced.name(id))?;
                    upper.session.overhead.add_replaced(id, rollback.old_bytes);
                }
                _ => home.mkdir(&RecordKind::Replaced.name(id), 0o700)?,
            }
            self.durability.order_records()?;
            if occupant != Occupant::Entry {
                return upper.arrive(arrival, to, occupant);
            }
            let swap = upper.session.reserve()?;
            link(from, swap.slot().name)?;
            upper.rename(swap.slot(), to, RenameFlags::EXCHANGE)?;
            upper.remove_file(from, arrival.hide_source).inspect_err(|_| {
                upper.rename(swap.slot(), to, RenameFlags::EXCHANGE).or_log("undo a rename");
            })
        };
        let replaced = replace();
        // After a failure it stays, to say that the source never left, until the note goes.
        if replaced.is_ok() {
            home.unlink(&RecordKind::Moving.name(id)).or_log("finish a record");
        }
        replaced
    }

    fn keeps_old_file(&self, arrival: Arrival<'_>, occupant: Occupant) -> bool {
        let Durability { tree, .. } = self.durability;
        let reuses_early = match self.durability.guarantee() {
            Guarantee::Unordered => true,
            // With data=writeback, ext4 gives freed blocks to another file before it commits.
            Guarantee::OrderedMetadata => {
                tree.upper_layer().is_ok_and(|upper| upper.filesystem == Filesystem::Ext4)
            }
            Guarantee::Journal | Guarantee::Transactions | Guarantee::Volatile => false,
        };
        occupant == Occupant::Entry && !arrival.is_dir && reuses_early
    }

    fn take_record(&mut self) -> Option<RecordRef> {
        match std::mem::replace(&mut self.safety, Safety::Written) {
            Safety::Recorded(rollback) => Some(rollback.record),
            _ => None,
        }
    }

    /// The rename is done, and its change to `directory` is tracked.
    pub fn commit(mut self, directory: &Node) {
        let Self { durability, source, .. } = self;
        if self.old_file.get().is_some() {
            durability.fsync_alone(directory, false).or_log("make a replacement durable");
        }
        if let Some(record) = self.take_record() {
            match source.upper_id() {
                Ok(id) if durability.guarantee().allows_records() => {
                    durability.track_unseen_data(source);
                    let writeback = durability.writeback.clone();
                    let awaiting = AwaitingData::new(record);
                    let retire = move || {
                        let Some(record) = awaiting.durable() else { return };
                        record.stop_handing_on();
                        writeback.reap(Box::new(Retirement(Some(record))));
                    };
                    durability.writeback.when_durable(id, Box::new(retire));
                }
                _ => record.close(),
            }
            self.removal.commit(source);
        }
        self.removal.commit(directory);
    }
}

impl Drop for ReplaceGuard<'_> {
    fn drop(&mut self) {
        let Some(record) = self.take_record() else { return };
        let (tree, moving) = (&self.durability.tree, RecordKind::Moving.name(record.id));
        let _copy_up = self.source.lock_copy_up();
        let unmark = || {
            let upper = tree.writable()?;
            upper.edit_note(&*tree.upper_handle(self.source)?, |note| note.pending = None)?;
            upper.session.get()?.dir.unlink(&moving).unless(&[Errno::NOENT])
        };
        unmark().or_log("withdraw a record");
        record.close();
    }
}

/// Closes a record on the reaper's thread, since freeing the old file may take long.
struct Retirement(Option<RecordRef>);

impl Drop for Retirement {
    fn drop(&mut self) {
        if let Some(record) = self.0.take() {
            record.close();
        }
    }
}
