//! Readying all that is new, so that the commit is nothing but renames. No real name changes yet.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::path::Path;

use host::Result;
use layer::Data;
use layer::format::inode_key;
use layer::format::names::{self, Marker};

use super::attributes::{Losses, Lost, set_attributes};
use super::{Attempt, Failure, Movable, Times, Usage, cannot_write_workdir};
use crate::ops::LARGEST_HASHED;
use crate::sys::process::Owner;
use crate::sys::{
    self, Access, Errno, FileType, Handle, ResultExt, Stat, Timespec, from_nanoseconds, nanoseconds,
};
use crate::tools::merge::{Action, Item, Wanted};
use crate::tools::{Context, make_durable};
use crate::upper::{FileSpec, JournalEntry, TempFile};

/// Where the entry waits that an item's step puts in place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Upper,
    Staged(OsString),
}

/// What the step of one item needs.
pub struct Prepared {
    pub staging: usize,
    /// With its attributes. `None` for a removal and a rename.
    pub new: Option<(Source, Stat)>,
    pub is_copy: bool,
    /// Of the new file's data, for a mount that goes on.
    pub content: Option<u64>,
    /// Takes what the step displaces. It lies beside the journal if the source is the upper.
    pub slot: OsString,
}

impl Attempt<'_> {
    pub(super) fn stage(&mut self, movable: Movable) -> std::result::Result<Losses, Failure> {
        let (merge, mut losses) = (self.merge, Losses::default());
        let new_times = self.new_times();
        // The copy that was made of each upper file with several names.
        let mut copies = HashMap::new();
        for (at, item) in merge.items.iter().enumerate().filter(|(_, item)| merge.is_due(item)) {
            let staging = self.staging_for(at)?;
            let slot = self.stagings[staging].unused_name();
            let mut prepared = Prepared { staging, new: None, is_copy: false, content: None, slot };
            match (item.action, item.upper_stat().zip(item.wanted.as_ref())) {
                (Action::MakeDir, Some((_, wanted))) => {
                    let lost =
                        self.stage_dir(item, wanted, &mut prepared).doing("create", &item.path)?;
                    losses.add(&item.path, lost.tolerate(wanted, &item.path)?);
                }
                (Action::Write | Action::Link(_), Some((stat, wanted))) => {
                    let mtime = new_times.get(&at).copied().unwrap_or(stat.mtime);
                    let earlier =
                        copies.get(&(staging, stat.identity())).map(|at| &self.prepared[at]);
                    if !self.stage_link(item, earlier, &mut prepared)? {
                        let lost = self.stage_file(item, wanted, mtime, movable, &mut prepared)?;
                        losses.add(&item.path, lost.tolerate(wanted, &item.path)?);
                        copies.insert((staging, stat.identity()), at);
                        let is_linked =
                            item.real_in_top().is_some_and(|real| real.stat.nlink > stat.nlink);
                        // An executor's inputs are meant to part from its cache.
                        if is_linked && self.request.times == Times::OfTheApply {
                            losses.add_parted_link(&item.path);
                        }
                    }
                }
                _ => {}
            }
            self.prepared.insert(at, prepared);
        }
        self.write_journal().map_err(cannot_write_workdir)?;
        Ok(losses)
    }

    /// Whether the run's own work gave an entry its mtime, which the run did not set to the past.
    pub(super) fn was_written(&self, item: &Item) -> bool {
        let Some(upper) = &item.upper else { return false };
        let (mtime, bases) = (nanoseconds(upper.stat.mtime), &self.merge.bases);
        let born = upper.stat.btime.map(nanoseconds).filter(|_| !bases.upper_is_copy);
        // File times come from a coarser clock.
        let begun = bases.contents.header.map(|header| header.since - 20_000_000);
        self.merge.initial(item, upper).is_none_or(|initial| initial.mtime != mtime)
            && born
                .or(begun)
                .is_none_or(|start| mtime >= start.min(born.map_or(start, |it| it - 20_000_000)))
            && mtime <= sys::now()
    }

    /// The present time for each file that the run wrote, in the order of their old times.
    fn new_times(&self) -> HashMap<usize, Timespec> {
        let is_due =
            |item: &Item| item.action == Action::Write && self.request.times == Times::OfTheApply;
        let files =
            self.merge.items.iter().enumerate().filter(|(_, item)| is_due(item) && item.is_taken());
        let files: Vec<_> = files
            .filter_map(|(at, item)| Some((at, item, nanoseconds(item.upper_stat()?.mtime))))
            .collect();
        let written = files.iter().filter(|(_, item, _)| self.was_written(item));
        let times = Vec::from_iter(written.map(|&(.., mtime)| mtime).collect::<BTreeSet<_>>());
        // A copy that has the time of a written file moves with it.
        let ranks =
            files.iter().filter_map(|(at, _, mtime)| Some((*at, times.binary_search(mtime).ok()?)));
        let now = sys::now();
        ranks.map(|(at, rank)| (at, from_nanoseconds(now + rank as i64))).collect()
    }

    fn temp_file(
        &self,
        staging: usize,
        stat: &Stat,
        wanted: &Wanted,
        target: OsString,
    ) -> sys::Result<TempFile> {
        let (kind, rdev, owner) = (stat.kind, stat.rdev, Owner::current());
        let spec = FileSpec { kind, perm: wanted.perm, owner, rdev, target: &target };
        self.stagings[staging].lower.temp_file(&spec)
    }

    fn furnish(&self, temp: &TempFile, stat: &Stat, wanted: &Wanted) -> sys::Result<Lost> {
        let file = (&temp.handle, stat.kind, stat.rdev);
        set_attributes(self.top, file, wanted, self.merge.outside, &|call| call())
    }

    fn keep_staged(&self, temp: TempFile, prepared: &mut Prepared) -> sys::Result<()> {
        let stat = self.top.stat(temp.handle.place())?;
        prepared.new = Some((Source::Staged(temp.staged.keep()), stat));
        Ok(())
    }

    /// The directory gets its final mode once it has been filled.
    fn stage_dir(
        &self,
        item: &Item,
        wanted: &Wanted,
        prepared: &mut Prepared,
    ) -> sys::Result<Lost> {
        let (staging, stat) =
            (&self.stagings[prepared.staging], item.upper_stat().ok_or(Errno::INVAL)?);
        let temp = self.temp_file(prepared.staging, stat, wanted, OsString::new())?;
        if item.real.is_none() && self.merge.is_deeper(item)? {
            staging.lower.make_opaque(&temp.handle)?;
            // What hides the deeper one now may be the very entry that is about to go.
            self.seal(item)?;
        }
        if item.path.file_name().is_some_and(names::looks_like_whiteout) {
            staging.lower.mark_ordinary(&temp.handle)?;
        }
        let lost =
            self.furnish(&temp, stat, &Wanted { perm: wanted.perm | 0o700, ..wanted.clone() })?;
        if staging.needs_fsync && self.merge.is_deeper(item)? {
            make_durable(self.top, &temp.handle)?;
        }
        self.keep_staged(temp, prepared).map(|()| lost)
    }

    /// Stages another name of the real file that the item is, or of the `earlier` copy of it.
    /// False if there is neither, or no link to it is allowed.
    fn stage_link(
        &self,
        item: &Item,
        earlier: Option<&Prepared>,
        prepared: &mut Prepared,
    ) -> std::result::Result<bool, Failure> {
        let staging = &self.stagings[prepared.staging];
        let file = match (earlier.and_then(|it| it.new.as_ref()), item.action) {
            (Some((Source::Staged(name), _)), _) => {
                staging.session.slot(name).place().open(Access::Path).doing("link", &item.path)?
            }
            (_, Action::Link(anchor)) => {
                let anchor = &self.merge.items[anchor];
                let open = || {
                    self.real
                        .parent(&anchor.real_path)
                        .and_then(|(dir, name)| dir.entry(name).open(Access::Path))
                };
                let file = open().found().doing("open", &anchor.real_path)?;
                let is_intact = |file: &Handle| {
                    self.top
                        .stat(file.place())
                        .map(|it| self.top.fingerprint(&it) == anchor.fingerprint)
                };
                let is_intact = file.as_ref().map(is_intact).transpose();
                match is_intact.doing("read", &anchor.real_path)?.zip(file) {
                    Some((true, file)) => file,
                    _ => return Err(Failure::Conflict(anchor.real_path.clone())),
                }
            }
            _ => return Ok(false),
        };
        if let (None, Action::Link(anchor)) = (earlier, item.action) {
            self.expect_new_ctime(&self.merge.items[anchor]).map_err(cannot_write_workdir)?;
        }
        let name = staging.unused_name();
        let mut link = || {
            let unable = [Errno::PERM, Errno::XDEV, Errno::MLINK, Errno::OPNOTSUPP];
            if file.link_self(&staging.session.dir, &name).unless(&unable)?.is_none() {
                return Ok(false);
            }
            prepared.new = Some((Source::Staged(name.clone()), self.top.stat(file.place())?));
            (prepared.is_copy, prepared.content) =
                earlier.map_or((false, None), |it| (true, it.content));
            Ok(true)
        };
        Ok(link().doing("link", &item.path)?)
    }

    fn stage_file(
        &self,
        item: &Item,
        wanted: &Wanted,
        mtime: Timespec,
        movable: Movable,
        prepared: &mut Prepared,
    ) -> Result<Lost> {
        let (staging, mut stage) = (&self.stagings[prepared.staging], None);
        if let (Some(upper), Movable::AllBut(exposed)) = (&item.upper, movable) {
            // The file that it displaces passes through the upper.
            let can_displace = |real: &Stat| real.nlink == 1 && staging.lower.abilities.exchange;
            let can_move = staging.is_beside_upper
                && upper.stat.nlink == 1
                && !upper.marks.metacopy
                && self.upper.layer.owner_override == self.top.owner_override
                && wanted.is_met_by(upper)
                && item.real_in_top().is_none_or(|real| can_displace(&real.stat))
                && !exposed.contains(&self.merge.tree.numbering.number(&upper.stat));
            stage = can_move
                .then(|| self.stage_in_upper(item, mtime, prepared).map(|()| Lost::of(wanted)));
        }
        match stage {
            Some(outcome) => outcome.doing("move", &item.path),
            None => self.stage_copy(item, wanted, mtime, prepared).doing("copy", &item.path),
        }
    }

    fn hash(&self, data: &Handle, size: u64) -> sys::Result<Option<u64>> {
        let is_wanted = self.request.usage == Usage::Mounted && size <= LARGEST_HASHED;
        is_wanted.then(|| data.hash(size)).transpose()
    }

    fn stage_in_upper(
        &self,
        item: &Item,
        mtime: Timespec,
        prepared: &mut Prepared,
    ) -> sys::Result<()> {
        let upper = item.upper.as_ref().ok_or(Errno::INVAL)?;
        let ((dir, name), mut stat) = (self.ours.parent(&item.path)?, upper.stat);
        let access = if stat.is_file() { Access::Read } else { Access::Path };
        let file = self.upper.layer.open(dir.entry(name), access)?;
        self.upper.uncover(crate::upper::Slot { dir: &dir, name })?;
        // Under an owner override a symlink is a regular file too.
        if stat.is_file() || self.upper.layer.owner_override.is_some() && file.stat()?.is_file() {
            make_durable(&self.upper.layer, &file)?;
        }
        self.upper.strip(&file, |marker| marker != Marker::Note || !upper.marks.note.ordinary)?;
        prepared.content = if stat.is_file() { self.hash(&file, stat.size)? } else { None };
        if mtime != stat.mtime {
            file.set_times(stat.atime, mtime)?;
            stat = self.upper.layer.stat(file.place())?;
        }
        prepared.new = Some((Source::Upper, stat));
        Ok(())
    }

    fn stage_copy(
        &self,
        item: &Item,
        wanted: &Wanted,
        mtime: Timespec,
        prepared: &mut Prepared,
    ) -> sys::Result<Lost> {
        let (staging, upper) =
            (&self.stagings[prepared.staging], item.upper.as_ref().ok_or(Errno::INVAL)?);
        let target = match upper.stat.kind {
            FileType::Symlink => {
                self.upper.layer.read_link(self.merge.open_upper(item, Access::Path)?.place())?
            }
            _ => OsString::new(),
        };
        let temp = self.temp_file(prepared.staging, &upper.stat, wanted, target)?;
        if upper.stat.is_file() {
            let data = self.merge.open_data(item)?;
            let size = data.stat()?.size;
            staging.lower.copier.copy_data(&*data, &temp.handle, size)?;
            prepared.content = self.hash(&temp.handle, size)?;
        }
        if upper.marks.note.ordinary {
            staging.lower.mark_ordinary(&temp.handle)?;
        }
        let lost = self.furnish(&temp, &upper.stat, wanted)?;
        temp.handle.set_times(upper.stat.atime, mtime)?;
        if temp.stat.is_file() {
            temp.handle.fsync()?;
        }
        prepared.is_copy = true;
        self.keep_staged(temp, prepared).map(|()| lost)
    }

    /// Makes the journal durable before the first real name changes.
    fn write_journal(&self) -> sys::Result<()> {
        self.write_expectations()?;
        let (mut entries, forced) = (Vec::new(), self.merge.forced());
        for (&at, prepared) in &self.prepared {
            let item = &self.merge.items[at];
            let (path, real_path) = (item.path.clone(), item.real_path.clone());
            let perm = item.wanted.as_ref().map_or(0, |wanted| wanted.perm);
            // A new read-only directory is writable while it is being filled.
            if let (Action::MakeDir, Some((_, new)), 0o500) =
                (item.action, &prepared.new, perm & 0o700)
            {
                entries.push(JournalEntry::Mode { path, real_path, inode: inode_key(new), perm });
                continue;
            }
            let Some(real) = item.real_in_top() else { continue };
            if item.action == Action::RenameDir {
                let inode = inode_key(&real.stat);
                entries.push(JournalEntry::Rename { path, real_path, inode });
                continue;
            }
            let new = prepared.new.as_ref().map_or(0, |(_, stat)| self.top.fingerprint(stat));
            let disposable = [new, if forced.contains(&at) { new } else { item.fingerprint }];
            let (slot, session) =
                (prepared.slot.clone(), Path::new(self.stagings[prepared.staging].session.name()));
            let staging = Some(prepared.staging as u64);
            let mut add = |staging, slot| {
                let path = real_path.clone();
                entries.push(JournalEntry::Slot { staging, slot, path, disposable })
            };
            match &prepared.new {
                Some((Source::Upper, stat)) => {
                    add(None, slot.clone().into());
                    let (old, new) = (item.fingerprint, inode_key(stat));
                    entries.push(JournalEntry::Exchange { path, real_path, slot, old, new });
                }
                Some((Source::Staged(name), _))
                    if self.stagings[prepared.staging].lower.abilities.exchange =>
                {
                    add(staging, session.join(name));
                }
                _ => add(staging, session.join(slot)),
            }
        }
        let file = self.journal.append(&entries)?;
        if entries.is_empty() {
            return Ok(());
        }
        file.fsync()?;
        match self.stagings.iter().any(|staging| staging.needs_fsync) {
            true => make_durable(&self.upper.layer, &self.journal.dir),
            false => Ok(()),
        }
    }
}
