//! Giving a node an upper file, and making that ready for the change that is to come.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::SystemTime;

use layer::Probe;
use layer::format::names::{self, Marker};
use layer::format::{Note, Pending, index};

use super::index::publish_in_index;
use super::metacopy::leaves_data;
use super::need::{CopyUp, FinishedCopy, Need};
use crate::durability::{CopyGuard, Purpose};
use crate::lower::{Lower, LowerFile, OpenLower};
use crate::node::{Content, Locator, Node};
use crate::overlay::Overlay;
use crate::sys::{Access, Errno, Name, OrLog, Result, ResultExt, Stat, timespec};
use crate::tree::Tree;
use crate::upper::{Original, Slot, TempFile};

/// What a copy is made from, with its attributes before any truncation.
#[derive(Clone, Copy)]
struct Source<'a> {
    lower: &'a Lower,
    file: &'a OpenLower<'a>,
    stat: Stat,
}

impl Overlay {
    /// Whether the change that `need` names may take long enough to be worth a thread of its own.
    pub fn copy_up_may_stall(&self, node: &Node, need: Need) -> bool {
        if self.preserver.may_stall(node, need.changes_data()) {
            return true;
        }
        if self.tree.is_read_only() || !node.is_file() {
            return false;
        }
        if need != Need::Attributes && self.durability.is_synchronous() {
            return true;
        }
        if self.quota.may_wait() {
            return true;
        }
        let state = node.state();
        let (is_metacopy, slow) =
            (state.is_metacopy(), state.lower_file().map(LowerFile::is_slow_to_copy));
        drop(state);
        match slow {
            _ if is_metacopy => !need.keeps_data(),
            _ if self.durability.has_record(node) => self.must_release(node, need),
            Some(_) if leaves_data(&self.tree, need) => {
                self.durability.copy_may_wait(Purpose::Metadata)
            }
            Some(slow) if need != Need::Truncate(0) => {
                slow || self.durability.copy_may_wait(need.purpose())
            }
            _ => false,
        }
    }

    /// Makes the node's upper file ready for the change that `need` names. The caller holds no lock
    /// of a node.
    pub fn copy_up(&self, node: &Arc<Node>, need: Need) -> Result<()> {
        self.copy_up_if_lower(node, need).map(drop)
    }

    pub(super) fn copy_up_if_lower(&self, node: &Arc<Node>, need: Need) -> Result<CopyUp> {
        self.tree.writable()?;
        self.quota.ensure_counted()?;
        self.before_change(node, need.changes_data())?;
        let mut copied = CopyUp::Existed;
        if !node.is_upper() {
            let ancestors: Vec<_> = node.ancestors().take_while(|dir| !dir.is_upper()).collect();
            for ancestor in ancestors.iter().rev() {
                self.copy_up_alone(ancestor, need.of_ancestors())?;
            }
            copied = self.copy_up_alone(node, need)?;
            let linked = self.link_up_all(node, need);
            match need {
                // The index shows the new size under every name already.
                Need::Truncate(_) if copied == CopyUp::Copied => {
                    linked.or_log("link a copy").unwrap_or_default()
                }
                _ => linked?,
            }
        }
        let kept = match need {
            Need::Attributes | Need::Removal => return Ok(copied),
            Need::Truncate(size) => size,
            Need::Name | Need::Data | Need::Write => u64::MAX,
        };
        if self.preserver.is_on() && node.state().is_metacopy() {
            self.before_change(node, true)?;
        }
        if self.must_release(node, need) {
            self.durability.release(node, kept)?;
        }
        if self.copy_data_up(node, kept)? == CopyUp::Copied {
            return Ok(CopyUp::Copied);
        }
        Ok(copied)
    }

    /// Tells the checkpoints. The caller holds no lock of the node.
    pub(super) fn before_change(&self, node: &Node, changes_data: bool) -> Result<()> {
        self.preserver.before_change(&self.quota, node, changes_data)
    }

    fn must_release(&self, node: &Node, need: Need) -> bool {
        need != Need::Write || !self.durability.is_uncommitted(node)
    }

    fn copy_up_alone(&self, node: &Arc<Node>, need: Need) -> Result<CopyUp> {
        let _copy_up = node.lock_copy_up();
        let lower = match &*node.state() {
            state if state.upper_id().is_some() => return Ok(CopyUp::Existed),
            state => state.lower().cloned().ok_or(Errno::STALE)?,
        };
        // Without the right to read, a file that has no data can still be copied.
        let file = match lower.open(if node.is_file() { Access::Read } else { Access::Path }) {
            Err(Errno::ACCESS) if node.is_file() => lower.open(Access::Path),
            other => other,
        };
        let file = file.found()?.ok_or(Errno::STALE)?;
        let layer = lower.layer();
        let mut stat = layer.stat(file.place())?;
        if let Some(lower) = lower.file() {
            lower.confirm(file.place(), &stat)?;
        }
        let source = Source { lower: &lower, file: &file, stat };
        if let Need::Truncate(size) = need {
            (stat.size, stat.mtime) = (size, timespec(SystemTime::now()));
        }
        let data = (node.is_file() && stat.size > 0).then(|| file.data()).transpose()?;
        // The data has been opened in either case, so no copy is made that could not be read.
        let (content, data) = match data {
            Some(_) if leaves_data(&self.tree, need) => (Content::MetadataOnly, None),
            data => (Content::Whole, data),
        };
        let original = Original { layer, place: file.place(), stat, data: data.as_deref() };
        self.copy_and_publish(node, source, &original, content, need)
    }

    /// The caller holds the node's copy-up lock.
    fn copy_and_publish(
        &self,
        node: &Arc<Node>,
        source: Source<'_>,
        original: &Original<'_>,
        content: Content,
        need: Need,
    ) -> Result<CopyUp> {
        let (tree, upper, stat) = (&self.tree, self.tree.writable()?, original.stat);
        let (number, indexed) = {
            let state = node.state();
            (state.number(), state.is_indexed())
        };
        let origin = indexed.then(|| source.file.origin(number)).transpose()?;
        let purpose = match original.data {
            None if content == Content::MetadataOnly => Purpose::Metadata,
            None => Purpose::NoData,
            Some(_) => need.purpose(),
        };
        let mut room = self.quota.begin_new();
        if need != Need::Removal {
            room.reserve_copy(&stat, original.data)?;
        }
        let mut guard = self.durability.begin_copy(node, stat, purpose);
        // A hard link that parts from the others becomes another file.
        let keeps_number = indexed || stat.is_dir() || stat.nlink == 1;
        let mut unstored_number = Some(number).filter(|_| keeps_number && !stat.is_dir());
        let copied = upper.copy(&tree.caches.fds, original, |temp, is_dense| {
            if content == Content::MetadataOnly {
                temp.handle.truncate(stat.size)?;
                upper.set_marker(&temp.handle, Marker::Metacopy, b"")?;
            }
            if let Some((file, data)) = source.lower.file().zip(original.data) {
                file.confirm_data(data)?;
            }
            let pending = guard.record(temp, is_dense)?;
            write_note(tree, node, temp, &mut unstored_number, pending, &mut guard)?;
            origin.as_ref().map_or(Ok(()), |origin| {
                let others = i32::try_from(stat.nlink).unwrap_or(i32::MAX) - 1;
                upper.set_marker(&temp.handle, Marker::Origin, origin)?;
                upper.set_marker(&temp.handle, Marker::Nlink, &index::encode_extra_links(others))
            })
        })?;
        let recording = self.record_copy(source.lower, &source.stat, original, &copied);
        let temp = copied.temp;
        let file = guard.prepare(&temp)?;
        let id = file.id();
        let usage = self.quota.register(id, temp.handle.place(), None);
        let copy = FinishedCopy { temp, file, content };
        let outcome = match origin {
            Some(origin) => publish_in_index(self, node, copy, &origin)?,
            None => self.publish(node, copy, if keeps_number { number } else { id })?,
        };
        recording.commit();
        if let (CopyUp::Copied, Some(number)) = (outcome, unstored_number) {
            tree.numbering.keep_unstored(id, number);
        }
        tree.caches.fds.remove(node.lower_key());
        self.copy_ups.fetch_add(1, Relaxed);
        self.durability.track_metadata(node);
        // Another daemon's copy is about as large as ours.
        self.quota.charge(node, usage);
        if outcome == CopyUp::Copied {
            guard.commit()?;
        }
        Ok(outcome)
    }

    /// Moves the copy to the node's name. The caller holds the node's copy-up lock.
    fn publish(
        &self,
        node: &Arc<Node>,
        FinishedCopy { temp, file, content }: FinishedCopy,
        number: u64,
    ) -> Result<CopyUp> {
        let upper = self.tree.writable()?;
        let TempFile { staged, handle, stat } = temp;
        // Only a removal can take a lower node's name away, and nothing can give it another.
        let link = node.first_link();
        let _entries = super::lock_entries(link.as_ref().map(|(parent, _)| parent));
        let Some((parent, name)) = link.as_ref().filter(|_| !node.is_removed()) else {
            let locator = match node.is_dir() {
                true => self.tree.hold(Arc::new(handle)),
                false => Box::new(Locator::WorkdirLink(staged)),
            };
            self.tree.become_upper(node, file.without_name(locator), content, number);
            return Ok(CopyUp::Copied);
        };
        let (dir, _growth) = (self.tree.upper_dir(parent)?, self.quota.begin_change(parent));
        let slot = Slot { dir: &dir, name };
        self.preserver.before_name_change(parent, Some(name));
        let moved = self
            .tree
            .keeping_times(parent, &dir, || upper.rename_to_free_name(staged.slot(), slot));
        if moved.unless(&[Errno::EXIST])?.is_none() {
            if !is_copy_of(&self.tree, node, number, slot)? {
                // On ESTALE the kernel looks the name up again, and finds what has it now.
                node.leave_link(&mut node.state(), parent, name);
                return Err(Errno::STALE);
            }
            return self.use_foreign_copy(node, slot, None);
        }
        staged.moved_away();
        if node.is_dir() {
            self.tree.learn_copied_dir(node, &stat);
        }
        if node.is_dir() || node.is_file() {
            self.tree.keep_open(node, handle, stat.perm);
        }
        self.tree.become_upper(node, file, content, number);
        self.durability.track_metadata(parent);
        Ok(CopyUp::Copied)
    }

    /// After a lazy unmount and a restart, two daemons may copy up the same file. The one that comes
    /// second uses the other's copy. The caller holds the node's copy-up lock.
    pub(super) fn use_foreign_copy(
        &self,
        node: &Node,
        slot: Slot<'_>,
        index_entry: Option<Name>,
    ) -> Result<CopyUp> {
        let layer = self.tree.upper_layer()?;
        match layer.probe(slot.dir, slot.name, false)? {
            Probe::Found(stat) if stat.kind == node.kind => {
                let content = match node.is_file() && layer.marks(slot.place())?.metacopy {
                    true => Content::MetadataOnly,
                    false => Content::Whole,
                };
                let file = self.durability.foreign_copy(node, self.tree.numbering.number(&stat));
                let number = node.state().number();
                self.tree.become_upper(node, file.in_index(index_entry), content, number);
                Ok(CopyUp::Existed)
            }
            _ => Err(Errno::STALE),
        }
    }
}

/// Gives a copy its note, if it needs one. `number` is taken if the note stores it.
fn write_note(
    tree: &Tree,
    node: &Node,
    temp: &TempFile,
    number: &mut Option<u64>,
    pending: Option<Pending>,
    guard: &mut CopyGuard<'_>,
) -> Result<()> {
    let ordinary = node.state().links().iter().any(|link| names::looks_like_whiteout(&link.name));
    let origin = number.map(|number| tree.numbering.origin(number, &temp.stat));
    let note = Note { ordinary, origin, pending };
    if note == Note::default() {
        return Ok(());
    }
    let set = tree.writable()?.set_marker(&temp.handle, Marker::Note, &note.encode());
    match set.unless(&[Errno::OPNOTSUPP])? {
        Some(()) => *number = None,
        None if ordinary => return Err(Errno::INVAL),
        None => guard.withdraw_record(),
    }
    Ok(())
}

/// Whether what another daemon has put at `slot` is, as far as can be told, a copy of `node`.
fn is_copy_of(tree: &Tree, node: &Node, new_number: u64, slot: Slot<'_>) -> Result<bool> {
    let upper = tree.writable()?;
    let Probe::Found(stat) = upper.layer.probe(slot.dir, slot.name, false)? else {
        return Ok(false);
    };
    let has_note =
        node.is_file() && upper.abilities.markers.is_some() && node.state().number() == new_number;
    if !has_note {
        return Ok(stat.kind == node.kind);
    }
    let marks = upper.layer.marks(slot.place())?;
    let origin = marks.note.origin.and_then(|origin| tree.numbering.unseal(origin, &stat));
    Ok(origin == Some(new_number) || origin.is_none() && marks.origin.is_some())
}
