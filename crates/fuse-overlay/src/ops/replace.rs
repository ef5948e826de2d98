//! Replace-by-rename that is quick, and shows the old or the new content after a power cut.
//!
//! A small file is written out first. A large one takes its place unwritten, while a record keeps
//! the old file until the new one is durable.

use std::ops::Range;
use std::sync::Arc;

use writeback::{Debt, FileId};

use crate::format::{Pending, Risk, time_key};
use crate::node::Node;
use crate::overlay::{Overlay, data_bytes, old_name_record};
use crate::sys::{Access, Errno, Extent, Handle, RenameFlags, Result, ResultExt, Stat};
use crate::upper::records::{Kind, Ticket};
use crate::upper::{Arrival, Occupant, Ordering, Slot};

/// Up to here, writing the file out takes about as long as keeping a record.
const SMALL: u64 = 2 << 20;

pub(super) struct Protection {
    ticket: Ticket,
    /// The record has its file already, because the target was itself a replacement.
    inherited: bool,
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

impl Overlay {
    /// Makes sure that the node's data reaches the disk before its next name does.
    pub(super) fn secure_whole(&self, node: &Node) -> Result<()> {
        if !node.is_file() || self.writable()?.ordering() == Ordering::Moot {
            return Ok(());
        }
        let file = self.upper_file(node, Access::Read)?;
        match file.stat()?.size {
            0 => Ok(()),
            size => self.secure_data(node.upper_id()?, &file, 0..size),
        }
    }

    /// `None` if an ordinary rename is safe now.
    pub(super) fn protect_replacement(
        &self,
        source: &Arc<Node>,
        target: &Arc<Node>,
        debt: Option<&Debt>,
    ) -> Result<Option<Protection>> {
        let upper = self.writable()?;
        if !source.is_file() {
            return Ok(None);
        }
        let file = self.upper_file(source, Access::Read)?;
        let (stat, old) = (file.stat()?, self.getattr(target)?);
        // With other names, it would not be clear which of them a rollback is for.
        let alone = stat.nlink == 1 && (old.nlink == 1 || !target.is_upper());
        let plain = !source.state().indexed && !target.state().indexed;
        let possible = upper.abilities.exchange && upper.abilities.markers.is_some();
        // Where order is moot, a record gets around ext4's flush, and covers a kill between steps.
        let guardable = alone && plain && possible && upper.ordering() != Ordering::Fsync;
        // A write that goes past us would not release the file from its record first.
        let watched = source.state().has_writers_past_us && upper.ordering() != Ordering::Moot;
        if stat.size > SMALL
            && guardable
            && !watched
            && !debt.is_some_and(Debt::is_overdue)
            && let Some(protection) = self.guard(source, &file, &stat, target, &old)?
        {
            return Ok(Some(protection));
        }
        self.secure_whole(source).map(|()| None)
    }

    /// Notes in the source what it must look like after a crash. `None` if that cannot be done.
    fn guard(
        &self,
        source: &Arc<Node>,
        file: &Handle,
        stat: &Stat,
        target: &Arc<Node>,
        old: &Stat,
    ) -> Result<Option<Protection>> {
        let (upper, id) = (self.writable()?, source.upper_id()?);
        let expendable = source.state().upper.as_ref().is_some_and(|file| file.expendable);
        let Some(data_bytes) = self.data_to_expect(id, file, stat.size, expendable)? else {
            return Ok(None);
        };
        let risk = Risk::Replacement { data_bytes };
        let unfinished = target.upper_id().ok().filter(|_| target.state().is_unsettled());
        let inherited = unfinished.and_then(|replaced| upper.records.take_over(replaced, id));
        if inherited.is_none() && target.is_upper() {
            // What a rollback brings back must be whole. Of the two, the lesser work is done.
            if old.size > stat.size && self.unwritten_bytes(target)? > stat.size {
                return Ok(None);
            }
            self.copy_up(target, super::Need::Name)?;
            self.secure_whole(target)?;
        }
        let protection = Protection {
            inherited: inherited.is_some(),
            ticket: inherited.unwrap_or_else(|| upper.records.for_replacement(id)),
        };
        let mtimes = [time_key(stat.mtime); 2];
        let pending = Pending { record: protection.ticket.id, size: stat.size, mtimes, risk };
        let _gate = source.gate.lock();
        if upper.edit_note(file, |note| note.pending = Some(pending)).is_err() {
            protection.ticket.close();
            return Ok(None);
        }
        source.edit_upper(|file| file.pending = true);
        Ok(Some(protection))
    }

    /// As far as the filesystem tells.
    fn unwritten_bytes(&self, node: &Node) -> Result<u64> {
        if self.writable()?.ordering() == Ordering::Moot {
            return Ok(0);
        }
        Ok(delayed_bytes(&self.upper_file(node, Access::Read)?.extents().unwrap_or_default()))
    }

    /// How many bytes of data the file has on the disk once it is whole there. `None` if no record
    /// is needed, or none is possible.
    fn data_to_expect(
        &self,
        id: FileId,
        file: &Handle,
        size: u64,
        expendable: bool,
    ) -> Result<Option<u64>> {
        if self.writable()?.ordering() == Ordering::Moot {
            return data_bytes(file, size).map(Some);
        }
        let Ok(extents) = file.extents() else { return Ok(None) };
        let (delayed, placed): (Vec<_>, Vec<_>) =
            extents.into_iter().partition(|(_, state)| *state == Extent::Delayed);
        // A rollback takes the whole file away, as it must not do with a log that is being rotated.
        if delayed_bytes(&delayed) <= SMALL || !placed.is_empty() && !expendable {
            return Ok(None);
        }
        // Recovery can tell data that is missing, but not data that is outdated.
        for (range, _) in &placed {
            self.secure_data(id, file, range.clone())?;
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

    /// Like `Upper::arrive`, by steps that do not make ext4 flush the file.
    pub(super) fn replace_unflushed(
        &self,
        protection: &Protection,
        arrival: Arrival<'_>,
        to: Slot<'_>,
        occupant: Occupant,
    ) -> Result<()> {
        let upper = self.writable()?;
        let (home, from, id) = (&upper.session.dir, arrival.from, protection.ticket.id);
        let link = |from: Slot<'_>, name: &_| {
            upper.in_dir(from.dir, || from.dir.link(from.name, home, name))
        };
        let moving = Kind::Moving.name(id);
        home.symlink(&moving, &old_name_record(from.dir, from.name)?)?;
        let replace = || {
            match occupant {
                _ if protection.inherited => {}
                Occupant::Entry => link(to, &Kind::Replaced.name(id))?,
                _ => home.mkdir(&Kind::Replaced.name(id), 0o700)?,
            }
            if occupant != Occupant::Entry {
                return upper.arrive(arrival, to, occupant);
            }
            let swap = upper.session.reserve();
            link(from, swap.slot().name)?;
            upper.rename(swap.slot(), to, RenameFlags::EXCHANGE)?;
            upper.remove_file(from, arrival.hide_source).inspect_err(|_| {
                upper.rename(swap.slot(), to, RenameFlags::EXCHANGE).or_log("undo a rename");
            })
        };
        let replaced = replace();
        // After a failure it stays, to say that the source never left, until the record goes.
        if replaced.is_ok() {
            home.unlink(&moving).or_log("finish a record");
        }
        replaced
    }

    pub(super) fn end_protection(&self, source: &Arc<Node>, protection: Protection, done: bool) {
        let (Protection { ticket, .. }, Ok(upper)) = (protection, self.writable()) else { return };
        match source.upper_id() {
            Ok(id) if done && upper.ordering() == Ordering::Journal => {
                self.track_unseen_data(source);
                let writeback = self.writeback().clone();
                let retire = move || {
                    ticket.end_succession();
                    writeback.reap(Box::new(Retirement(Some(ticket))));
                };
                self.writeback().when_durable(id, Box::new(retire));
            }
            _ if done => ticket.close(),
            _ => {
                let _gate = source.gate.lock();
                let moving = Kind::Moving.name(ticket.id);
                let unmarked = self.upper_handle(source).and_then(|file| {
                    upper.edit_note(&file, |note| note.pending = None)?;
                    upper.session.dir.unlink(&moving).unless(&[Errno::NOENT])
                });
                unmarked.or_log("withdraw a record");
                ticket.close();
            }
        }
    }
}

/// Closes a ticket on the reaper's thread, since freeing the old file may take long.
struct Retirement(Option<Ticket>);

impl Drop for Retirement {
    fn drop(&mut self) {
        if let Some(ticket) = self.0.take() {
            ticket.close();
        }
    }
}
