//! Giving a node an upper file, and making that ready for the change that is to come.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use super::copy::Original;
use crate::format::names::{self, Marker};
use crate::format::{Note, Pending, Risk, index, time_key};
use crate::layer::Probe;
use crate::lower::{Lower, LowerFile};
use crate::node::{Anchor, Node, UpperFile};
use crate::overlay::Overlay;
use crate::sys::{Access, Errno, Result, ResultExt, Stat};
use crate::upper::records::Ticket;
use crate::upper::{Draft, Index, Ordering, Slot};

/// What is about to change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// The data stays that of the lower file of this name, so a crash cannot lose it.
    Attributes,
    Name,
    Data,
    /// Data past this size need not be copied.
    Truncate(u64),
}

/// What was decided about a copy while it was made.
#[derive(Default)]
struct Marking {
    /// Set if the copy is published without waiting for its data.
    ticket: Option<Ticket>,
    number_stored: bool,
}

impl Overlay {
    /// Whether `copy_up` may take long enough to be worth a thread of its own.
    pub fn copy_up_may_stall(&self, node: &Node, need: Need) -> bool {
        let Ok(upper) = self.writable() else { return false };
        let state = node.state();
        let (unsettled, lower) = (state.is_unsettled(), state.lower.as_ref().and_then(Lower::file));
        let slow_to_copy = lower.map(LowerFile::is_slow_to_copy);
        drop(state);
        match slow_to_copy {
            _ if unsettled => true,
            Some(slow) if node.is_file() && need != Need::Truncate(0) => match upper.ordering() {
                Ordering::Moot => slow,
                Ordering::Journal => slow || need != Need::Attributes,
                Ordering::Fsync => true,
            },
            _ => false,
        }
    }

    pub fn copy_up(&self, node: &Arc<Node>, need: Need) -> Result<()> {
        self.copy_up_if_lower(node, need).map(drop)
    }

    /// Returns whether this call made the copy, and so did a truncation that `need` asks for.
    pub(super) fn copy_up_if_lower(&self, node: &Arc<Node>, need: Need) -> Result<bool> {
        self.writable()?;
        let mut copied = false;
        if !node.is_upper() {
            let ancestors: Vec<_> = node.ancestors().take_while(|dir| !dir.is_upper()).collect();
            for ancestor in ancestors.iter().rev() {
                self.copy_up_alone(ancestor, Need::Attributes)?;
            }
            copied = self.copy_up_alone(node, need)?;
            let linked = self.link_up_all(node);
            match need {
                // The index shows the new size under every name already.
                Need::Truncate(_) if copied => linked.or_log("link a copy").unwrap_or_default(),
                _ => linked?,
            }
        }
        if need != Need::Attributes && node.state().is_unsettled() {
            self.settle(node, need)?;
        }
        Ok(copied)
    }

    fn copy_up_alone(&self, node: &Arc<Node>, need: Need) -> Result<bool> {
        let _gate = node.gate.lock();
        let lower = match &*node.state() {
            state if state.upper.is_some() => return Ok(false),
            state => state.lower.clone().ok_or(Errno::STALE)?,
        };
        let file = match &lower {
            Lower::Dir(stack) => stack.top().handle()?,
            Lower::File(file) if node.is_file() => match file.open(Access::Read) {
                // That is enough if there is no data to copy.
                Err(Errno::ACCESS) => Arc::new(file.open(Access::Path)?),
                other => Arc::new(other?),
            },
            Lower::File(file) => Arc::new(file.open(Access::Path)?),
        };
        let layer = lower.layer();
        let mut stat = layer.stat(file.place())?;
        if stat.kind != node.kind {
            return Err(Errno::STALE);
        }
        if let Need::Truncate(size) = need {
            (stat.size, stat.mtime) = (size, super::attr::timespec(SystemTime::now()));
        }
        let data = match lower.file().filter(|_| node.is_file() && stat.size > 0) {
            Some(lower) if file.access() == Access::Path || layer.marks(file.place())?.metacopy => {
                Some(Arc::new(lower.open_data()?))
            }
            Some(_) => Some(file.clone()),
            None => None,
        };
        let original = Original { layer, file: &file, stat, data: data.as_deref() };
        let mut marking = Marking::default();
        let published = self.copy_and_publish(node, &original, need, &mut marking);
        match (marking.ticket, &published) {
            (Some(ticket), Ok(true)) => {
                self.track_data(node, 0..stat.size);
                self.unthrottled_bytes
                    .fetch_add(stat.size.min(stat.blocks.saturating_mul(512)), Relaxed);
                self.writeback().when_durable(node.upper_id()?, Box::new(|| ticket.close()));
            }
            (Some(ticket), _) => ticket.close(),
            (None, _) => {}
        }
        published
    }

    /// Returns false if another daemon's copy was there first, which the node then has.
    fn copy_and_publish(
        &self,
        node: &Arc<Node>,
        original: &Original<'_>,
        need: Need,
        marking: &mut Marking,
    ) -> Result<bool> {
        let (number, indexed) = {
            let state = node.state();
            (state.number, state.indexed)
        };
        let stat = original.stat;
        let origin =
            indexed.then(|| Index::origin(original.layer, original.file, number)).transpose()?;
        // A hard link that parts from the others becomes another file.
        let keeps_number = indexed || stat.is_dir() || stat.nlink == 1;
        let draft = self.copy(original, |draft| {
            let origin_number = Some(number).filter(|_| keeps_number && !stat.is_dir());
            let may_defer = need == Need::Attributes && original.data.is_some() && !indexed;
            self.mark_copy(node, draft, &stat, origin_number, may_defer, marking)?;
            origin.as_ref().map_or(Ok(()), |origin| {
                let upper = self.writable()?;
                let others = i32::try_from(stat.nlink).unwrap_or(i32::MAX) - 1;
                upper.set_marker(&draft.handle, Marker::Origin, origin)?;
                upper.set_marker(&draft.handle, Marker::Nlink, &index::encode_extra_links(others))
            })
        })?;
        let id = self.numbering.number(&draft.stat);
        if original.data.is_some() && marking.ticket.is_none() && !node.is_removed() {
            self.secure_data(id, &draft.handle, 0..stat.size)?;
        }
        let upper = UpperFile { id, pending: marking.ticket.is_some(), ..UpperFile::default() };
        let number = if keeps_number { number } else { id };
        let ours = match origin {
            Some(origin) => self.publish_in_index(node, draft, upper, &origin)?,
            None => self.publish(node, draft, upper, number)?,
        };
        if ours && keeps_number && !marking.number_stored && !stat.is_dir() {
            self.unstored_numbers.insert(id, number);
        }
        self.caches.fds.remove(node.lower_key());
        self.copy_ups.fetch_add(1, Relaxed);
        self.track_metadata(node);
        Ok(ours)
    }

    fn mark_copy(
        &self,
        node: &Node,
        draft: &Draft,
        stat: &Stat,
        number: Option<u64>,
        may_defer: bool,
        marking: &mut Marking,
    ) -> Result<()> {
        let upper = self.writable()?;
        let link = node.first_link();
        let mut note = Note {
            ordinary: node.state().links.iter().any(|link| names::looks_like_whiteout(&link.name)),
            origin: number.map(|number| self.numbering.origin(number, &draft.stat)),
            pending: None,
        };
        let records_work =
            upper.abilities.markers.is_some() && upper.ordering() == Ordering::Journal;
        if may_defer && records_work && link.is_some() {
            let ticket = upper.records.for_copy(self.numbering.number(&draft.stat))?;
            let mtimes = [time_key(stat.mtime); 2];
            note.pending =
                Some(Pending { record: ticket.id, size: stat.size, mtimes, risk: Risk::Copy });
            marking.ticket = Some(ticket);
        }
        if note == Note::default() {
            return Ok(());
        }
        let set = upper.set_marker(&draft.handle, Marker::Note, &note.encode());
        marking.number_stored = set.unless(&[Errno::OPNOTSUPP])?.is_some();
        if let Some(ticket) = marking.ticket.take_if(|_| !marking.number_stored) {
            ticket.close();
        }
        if note.ordinary && !marking.number_stored { Err(Errno::INVAL) } else { Ok(()) }
    }

    fn publish(
        &self,
        node: &Arc<Node>,
        draft: Draft,
        mut file: UpperFile,
        number: u64,
    ) -> Result<bool> {
        let upper = self.writable()?;
        let Draft { staged, handle, .. } = draft;
        // Only a removal can take a lower node's name away, and nothing can give it another.
        let link = node.first_link();
        let _entries = super::lock_entries(link.as_ref().map(|(parent, _)| parent));
        let Some((parent, name)) = link.as_ref().filter(|_| !node.is_removed()) else {
            file.unlinked = true;
            file.anchor = Some(match node.is_dir() {
                true => self.hold(Arc::new(handle)),
                false => Box::new(Anchor::Parked(staged)),
            });
            self.become_upper(node, file, number);
            return Ok(true);
        };
        let dir = self.upper_dir(parent)?;
        let slot = Slot { dir: &dir, name };
        let moved =
            self.keeping_times(parent, &dir, || upper.rename_to_free_name(staged.slot(), slot));
        if moved.unless(&[Errno::EXIST])?.is_none() {
            if !self.is_copy_of(node, number, slot)? {
                // On ESTALE the kernel looks the name up again, and finds what has it now.
                node.remove_link(&mut node.state(), parent, name);
                return Err(Errno::STALE);
            }
            self.adopt_winner(node, slot, None)?;
            return Ok(false);
        }
        staged.moved_away();
        if node.is_dir() || node.is_file() {
            self.caches.fds.keep(node.upper_key(), handle);
        }
        self.become_upper(node, file, number);
        self.track_metadata(parent);
        Ok(true)
    }

    pub(super) fn become_upper(&self, node: &Node, file: UpperFile, number: u64) {
        let mut state = node.state();
        let needless = state.lower.take_if(|_| !node.is_dir() && !file.metacopy);
        let renumbered = state.number != number;
        (state.upper, state.number) = (Some(file), number);
        drop(state);
        drop(needless);
        if let Some(listener) = self.on_renumbering.get().filter(|_| renumbered) {
            listener(node);
        }
    }

    /// Whether what another daemon has put at `slot` is, as far as can be told, a copy of `node`.
    fn is_copy_of(&self, node: &Node, new_number: u64, slot: Slot<'_>) -> Result<bool> {
        let upper = self.writable()?;
        let Probe::Found(stat) = upper.layer.probe(slot.dir, slot.name, false)? else {
            return Ok(false);
        };
        let has_note = node.is_file()
            && upper.abilities.markers.is_some()
            && node.state().number == new_number;
        if !has_note {
            return Ok(stat.kind == node.kind);
        }
        let marks = upper.layer.marks(slot.place())?;
        let origin = marks.note.origin.and_then(|origin| self.numbering.unseal(origin, &stat));
        Ok(origin == Some(new_number) || origin.is_none() && marks.origin.is_some())
    }

    /// After a lazy unmount and a restart two daemons may copy up the same file.
    pub(super) fn adopt_winner(
        &self,
        node: &Node,
        slot: Slot<'_>,
        anchor: Option<Anchor>,
    ) -> Result<()> {
        match self.upper_layer()?.probe(slot.dir, slot.name, false)? {
            Probe::Found(stat) if stat.kind == node.kind => {
                let (id, anchor) = (self.numbering.number(&stat), anchor.map(Box::new));
                let file =
                    UpperFile { id, anchor, pending: node.is_file(), ..UpperFile::default() };
                let number = node.state().number;
                self.become_upper(node, file, number);
                Ok(())
            }
            _ => Err(Errno::STALE),
        }
    }
}
