//! One name across the upper and the lower layers, and the attributes that a node shows.

use std::ffi::OsStr;
use std::sync::Arc;

use layer::format::{Malformed, Redirect, names};
use layer::{Marks, Probe};

use super::Tree;
use super::versions::lower_only;
use crate::lower::{Lower, LowerEntry, LowerFile, Stack};
use crate::node::{DurabilityTag, Facts, Locator, Node, State, UpperFile};
use crate::sys::{Access, Errno, Handle, NAME_MAX, Name, Result, ResultExt, Stat};
use crate::upper::Index;

/// A node with its attributes as the mount shows them. `stat.ino` is the overlay's number.
pub struct Entry {
    pub node: Arc<Node>,
    pub stat: Stat,
}

/// What the layers have under a name, before it has a node.
pub struct Found {
    pub state: State,
    pub stat: Stat,
}

pub fn check_name(name: &OsStr) -> Result<()> {
    match name.as_encoded_bytes() {
        bytes if bytes.len() > NAME_MAX => Err(Errno::NAMETOOLONG),
        b"" | b"." | b".." => Err(Errno::INVAL),
        bytes if bytes.contains(&b'/') || bytes.contains(&0) => Err(Errno::INVAL),
        _ => Ok(()),
    }
}

/// The entry that a whiteout file called `name` hides. `.wh...` hides none, as `..` is no entry.
pub fn entry_hidden_by(name: &OsStr) -> Option<&OsStr> {
    names::hidden_by(name).filter(|hidden| check_name(hidden).is_ok())
}

fn look_below(stack: Option<&Arc<Stack>>, name: &Name) -> Result<Option<LowerEntry>> {
    stack.map_or(Ok(None), |stack| stack.lookup(name))
}

impl Tree {
    pub fn lookup(&self, parent: &Arc<Node>, name: &OsStr) -> Result<Option<Entry>> {
        if self.layers.reading.lowers_change {
            self.revalidate(parent, name)?;
        }
        let Some((node, stat)) = self.find(parent, name)? else { return Ok(None) };
        match stat {
            Some(stat) => self.entry(node, stat).map(Some),
            None => match self.getattr(&node) {
                Err(Errno::STALE | Errno::NOENT)
                    if self.drop_stale_entry(parent, name, &node)? =>
                {
                    let found = self.child(parent, name)?;
                    found.map(|node| Ok(Entry { stat: self.getattr(&node)?, node })).transpose()
                }
                stat => Ok(stat.found()?.map(|stat| Entry { node, stat })),
            },
        }
    }

    /// Like [`Self::lookup`], without a system call for a name that is known.
    pub fn child(&self, parent: &Arc<Node>, name: &OsStr) -> Result<Option<Arc<Node>>> {
        Ok(self.find(parent, name)?.map(|(node, _)| node))
    }

    /// The node, and its stored attributes if they were read on the way.
    pub(super) fn find(
        &self,
        parent: &Arc<Node>,
        name: &OsStr,
    ) -> Result<Option<(Arc<Node>, Option<Stat>)>> {
        self.find_after(parent, name, &[])
    }

    /// `woken` are dormant nodes that have just been tried under their own names.
    fn find_after(
        &self,
        parent: &Arc<Node>,
        name: &OsStr,
        woken: &[u64],
    ) -> Result<Option<(Arc<Node>, Option<Stat>)>> {
        check_name(name)?;
        let directory = parent.directory()?;
        let entries = directory.share_entries();
        if let Some(node) = directory.child(name) {
            return Ok(Some((node, None)));
        }
        let (name, epoch) = (Name::from(name), self.epoch());
        let Some(Found { mut state, stat }) = self.resolve(parent, &name)? else { return Ok(None) };

        let new_child = directory.lock_new_child();
        if let Some(node) = directory.child(&name) {
            return Ok(Some((node, None)));
        }
        let inode = state.upper_id().unwrap_or(state.number());
        let has_other_names = state.is_indexed() || state.upper_id().is_some() && stat.nlink > 1;
        let shared = (has_other_names && !stat.is_dir()).then_some(inode);
        if let Some(node) = self.table.wake_named((parent, &name), stat.kind, &mut state, shared) {
            return Ok(Some((node, Some(stat))));
        }
        let dormant =
            shared.filter(|_| woken.is_empty()).map(|it| self.table.records.dormant_with_inode(it));
        if let Some(ids) = dormant.filter(|ids| !ids.is_empty()) {
            drop((new_child, entries));
            self.wake_other_names(&ids);
            return self.find_after(parent, &name, &ids);
        }
        let is_upper_file = state.upper_id().is_some() && stat.is_file();
        let new = self.new_node(&stat, state);
        let node = match shared {
            Some(inode) => self.table.share(inode, &new),
            None => self.table.shared(inode).unwrap_or_else(|| new.clone()),
        };
        let moment = epoch.map(|epoch| node.knowledge.moment(epoch));
        let needless_locator = node.add_link(&mut node.state(), parent, &name);
        drop(needless_locator);
        let stat = Arc::ptr_eq(&node, &new).then_some(stat);
        if let Some(stat) = stat.as_ref().filter(|_| is_upper_file) {
            self.learn(&node, moment, stat, Facts::empty());
        }
        Ok(Some((node, stat)))
    }

    pub fn new_node(&self, stat: &Stat, state: State) -> Arc<Node> {
        self.table.insert(self.numbering.shown(state.number()), stat.kind, state)
    }

    /// The caller holds the entries lock of `parent`, or the pause lock exclusively.
    pub fn resolve(&self, parent: &Node, name: &Name) -> Result<Option<Found>> {
        if parent.is_removed() {
            return Ok(None);
        }
        let stack = parent.stack();
        let is_upper = parent.is_upper();
        let facts = if is_upper { self.facts_without(parent, name) } else { Facts::ENTRIES };
        let below = facts.contains(Facts::NAMES).then(|| look_below(stack.as_ref(), name));
        // A whiteout matters only if it hides something.
        let is_settled = facts.contains(Facts::ENTRIES) || matches!(below, Some(Ok(None)));
        let dir = (!is_settled).then(|| self.upper_dir(parent)).transpose()?;
        if let Some(dir) = &dir {
            match self.upper_layer()?.probe(&**dir, name, false)? {
                Probe::Whiteout | Probe::Covered => return Ok(None),
                Probe::Missing => self.count_wasted_probe(parent, dir),
                Probe::Found(stat) => {
                    let state = match stat.is_dir() {
                        true => self.upper_dir_state(dir, stack.as_ref(), name, &stat)?,
                        false => self.upper_file_state(dir, stack.as_ref(), name, &stat, None)?,
                    };
                    return Ok(Some(Found { state: state.with_generation_of(&stat), stat }));
                }
            }
        }
        let below = below.unwrap_or_else(|| look_below(stack.as_ref(), name));
        if let Some(dir) = dir.filter(|_| !matches!(below, Ok(None)))
            && self.upper_layer()?.has_whiteout_file(&*dir, name)?
        {
            return Ok(None);
        }
        below?.map(|entry| self.found_below(entry)).transpose()
    }

    fn found_below(&self, LowerEntry { lower, stat }: LowerEntry) -> Result<Found> {
        let number = self.numbering.number(&stat);
        let mut indexed = false;
        if let (Some(index), Some(file)) = (self.index(), lower.file())
            && stat.nlink > 1
            && self.can_index(&stat)
        {
            let origin = lower.open(Access::Path)?.origin(number)?;
            let name = Index::entry_name(&origin);
            if let Some(stat) = index.find(self.upper_layer()?, &name)? {
                let state = self.upper_file_state(&index.dir, None, &name, &stat, Some(file))?;
                return Ok(Found { state, stat });
            }
            indexed = true;
        }
        Ok(Found { state: State::lower_only(number, lower, indexed), stat })
    }

    /// Only regular files can have the `user.` xattrs that an index entry needs.
    fn can_index(&self, stat: &Stat) -> bool {
        stat.is_file() || self.layers.reading.namespace == layer::format::names::Namespace::Trusted
    }

    fn upper_dir_state(
        &self,
        parent: &Handle,
        stack: Option<&Arc<Stack>>,
        name: &Name,
        stat: &Stat,
    ) -> Result<State> {
        let layer = self.upper_layer()?;
        let dir = self.caches.fds.opening(|| layer.open_dir(parent, name))?;
        let marks = layer.dir_marks(parent, name, &*dir)?;
        let below = match marks.redirect {
            None if marks.opaque => None,
            None => look_below(stack, name)?,
            Some(Redirect::Sibling(other)) => look_below(stack, &other.into())?,
            Some(Redirect::Absolute(path)) => self.root.stack().ok_or(Errno::STALE)?.walk(&path)?,
        };
        let below = below.filter(|entry| entry.stat.is_dir());
        let stored = marks.note.origin.and_then(|origin| self.numbering.unseal(origin, stat));
        let lowest = below.as_ref().map_or(stat, |entry| &entry.stat);
        let number = stored.unwrap_or_else(|| self.numbering.number(lowest));
        let upper = UpperFile::new(self.numbering.number(stat), DurabilityTag::default());
        Ok(State::in_upper(number, upper, below.map(|entry| entry.lower)))
    }

    /// `original` is the lower file by which an index entry was found.
    fn upper_file_state(
        &self,
        parent: &Handle,
        stack: Option<&Arc<Stack>>,
        name: &Name,
        stat: &Stat,
        original: Option<&LowerFile>,
    ) -> Result<State> {
        let (layer, place) = (self.upper_layer()?, parent.entry(name));
        let marks = layer.marks(place)?;
        let id = self.numbering.number(stat);
        let index_entry = self.index_entry(&marks, stat)?;
        // Without its index it has parted from the lower names, which keep the number.
        let has_parted = index_entry.is_none() && marks.was_indexed && marks.extra_links >= 0;
        let stored = marks.note.origin.filter(|_| !has_parted);
        let stored = stored.and_then(|origin| self.numbering.unseal(origin, stat));
        let stored = stored.or_else(|| self.numbering.unstored(id));
        let inferred = match stored {
            None if index_entry.is_none() => self.infer_number(stack, name, stat, &marks)?,
            _ => None,
        };
        let metacopy = marks.metacopy && stat.is_file();
        let lost = Malformed("it holds only metadata, and no lower layer has its data");
        let data = metacopy.then(|| {
            let data = self.metacopy_data(stack, name, &marks)?.or_else(|| original.cloned());
            data.ok_or_else(|| layer.refuse(place, lost))
        });
        let tag = marks.note.pending.map(|_| DurabilityTag::PENDING_NOTE).unwrap_or_default();
        let upper =
            UpperFile::new(id, tag).in_index(index_entry).with_inferred_number(inferred.is_some());
        let number = stored.or(inferred).unwrap_or(id);
        Ok(State::in_upper(number, upper, data.transpose()?.map(Lower::File)))
    }

    fn index_entry(&self, marks: &Marks, stat: &Stat) -> Result<Option<Name>> {
        let (Some(index), Some(origin)) = (self.index(), &marks.origin) else { return Ok(None) };
        let name = Index::entry_name(origin);
        let entry = index.find(self.upper_layer()?, &name)?;
        Ok(entry.filter(|entry| entry.identity() == stat.identity()).map(|_| name))
    }

    /// A copy without a note has the number of the lower file that it covers, where another
    /// overlay's origin or an unchanged mtime says that it is a copy.
    fn infer_number(
        &self,
        stack: Option<&Arc<Stack>>,
        name: &Name,
        stat: &Stat,
        marks: &Marks,
    ) -> Result<Option<u64>> {
        if stat.nlink != 1 || marks.origin.is_none() && self.can_index(stat) {
            return Ok(None);
        }
        // A lower directory that is closed or gone must not hide the copy. Any other error may pass,
        // and must not change the number meanwhile.
        let below = stack.map_or(Ok(None), |stack| stack.stat_top(name));
        let below = below.unless(&[Errno::ACCESS, Errno::STALE, Errno::NOENT])?.flatten();
        let is_original = |below: &Stat| {
            (marks.origin.is_some() || below.mtime == stat.mtime)
                && below.kind == stat.kind
                && below.nlink == 1
        };
        Ok(below.filter(is_original).map(|below| self.numbering.number(&below)))
    }

    pub fn metacopy_data(
        &self,
        stack: Option<&Arc<Stack>>,
        name: &Name,
        marks: &Marks,
    ) -> Result<Option<LowerFile>> {
        let below = match &marks.redirect {
            Some(Redirect::Absolute(path)) => return self.layers.lowers.find_data(path),
            Some(Redirect::Sibling(other)) => look_below(stack, &other.as_os_str().into())?,
            None => look_below(stack, name)?,
        };
        Ok(below.and_then(LowerEntry::into_regular_file))
    }

    /// ESTALE for a lower file whose data or permissions have changed. The kernel then looks it up again.
    pub fn getattr(&self, node: &Arc<Node>) -> Result<Stat> {
        if let Some(file) = lower_only(node) {
            return self.shown(node, file.stat()?);
        }
        if let Some(known) = self.recall(node, Facts::STAT) {
            return self.shown(node, known);
        }
        let moment = self.moment(node).filter(|_| node.is_file());
        let stored = self.with_place(node, |layer, place| {
            let _times = node.directory().ok().map(|directory| directory.lock_times());
            layer.stat(place)
        })?;
        self.learn(node, moment, &stored, Facts::empty());
        self.shown(node, stored)
    }

    pub fn entry(&self, node: Arc<Node>, stored: Stat) -> Result<Entry> {
        Ok(Entry { stat: self.shown(&node, stored)?, node })
    }

    pub(super) fn shown(&self, node: &Arc<Node>, mut stat: Stat) -> Result<Stat> {
        let state = node.state();
        let is_upper = state.upper_id().is_some();
        let merged = state.stack().is_some_and(|stack| is_upper || stack.dirs().len() > 1);
        let removed = match is_upper {
            true => state.is_unlinked(),
            false => state.links().is_empty() && !node.is_root(),
        };
        let (in_workdir, indexed) = match state.locator() {
            Some(Locator::WorkdirLink(_)) => (true, false),
            Some(Locator::IndexEntry(_)) => (false, true),
            _ => (false, false),
        };
        let is_metacopy = state.is_metacopy();
        let may_be_metacopy = state.lower().is_some() && stat.is_file() && stat.may_have_holes();
        // Under the writeback cache the kernel keeps the size to itself.
        let may_have_data = (stat.size > 0 || self.options.writeback_cache)
            && self.may_be_dirty_in_kernel(node, &state);
        stat.ino = self.numbering.shown(state.number());
        drop(state);

        let marks = || self.with_place(node, |layer, place| layer.marks(place));
        if removed {
            stat.nlink = 0;
        } else if in_workdir {
            stat.nlink = stat.nlink.saturating_sub(1);
        } else if indexed {
            stat.nlink = stat.nlink.saturating_add_signed(marks()?.extra_links).max(1);
        } else if merged || stat.is_dir() && self.options.static_nlink {
            // By convention 1 means that the count of subdirectories is not known.
            stat.nlink = 1;
        }
        // Programs take a file without blocks for one big hole.
        if is_metacopy || may_be_metacopy && marks()?.metacopy {
            stat.blocks = stat.size.div_ceil(512);
        } else if may_have_data {
            stat.blocks = stat.blocks.max(1);
        }
        stat.uid = self.ids.users.shown(stat.uid);
        stat.gid = self.ids.groups.shown(stat.gid);
        Ok(stat)
    }
}
