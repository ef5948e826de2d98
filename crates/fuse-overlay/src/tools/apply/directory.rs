//! The steps that fold one directory.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::rc::Rc;
use std::sync::Arc;

use super::partial::lower_directory;
use super::prune::prune;
use super::{Fold, Level, Target};
use crate::cache::Key;
use crate::error::{Error, Result};
use crate::format::names::Marker;
use crate::layer::Probe;
use crate::lower::Stack;
use crate::sys::{self, Access, Errno, Handle, RenameFlags, ResultExt, Stat};
use crate::tools::selection::Take;
use crate::tools::{Context, keeping_times, make_durable, strip};
use crate::tree::check_name;
use crate::upper::Slot;

/// Whether `name` would show if the topmost lower had nothing to say about it.
fn is_deeper(stack: &Stack, name: &OsStr) -> sys::Result<bool> {
    for dir in &stack.dirs()[1..] {
        match dir.layer().probe(&*dir.handle()?, name, true)? {
            Probe::Found(_) => return Ok(true),
            Probe::Whiteout | Probe::Covered => break,
            Probe::Missing => {}
        }
    }
    Ok(false)
}

#[derive(PartialEq, Eq)]
enum Transfer {
    Moved,
    /// The upper still has the file too.
    Copied,
}

impl Fold<'_> {
    /// Carries out the deletions in `dir`, and moves all but its subdirectories.
    pub(super) fn fold_files(&mut self, dir: &Handle, mut level: Level) -> Result<Level> {
        let (layer, path) = (&self.upper.layer, self.path.clone());
        let listing = layer.list(dir).doing("list", &path)?;
        let present: HashSet<_> = listing.entries.iter().map(|entry| &entry.name).collect();
        for name in &listing.whiteouts {
            if !present.contains(name) && check_name(name).is_ok() {
                match self.take(&level, name) {
                    Take::Nothing => {}
                    Take::Whole => self.delete(&level, name)?,
                    Take::Below | Take::Part => self.delete_inside(&level, name)?,
                }
            }
        }
        keeping_times(dir, &path, || {
            let mut copied = Vec::new();
            for name in listing.entries.iter().map(|entry| &entry.name) {
                let (from, take) = (Slot { dir, name }, self.take(&level, name));
                if take == Take::Nothing {
                    continue;
                }
                let glance = from.place().stat_cached();
                if glance.is_ok_and(|stat| self.tree.layers.reading.exclusions.is_own_mount(&stat))
                {
                    return Err(super::mounted_inside());
                }
                let stat = layer.stat(from.place()).doing("read", &path.join(name))?;
                if stat.is_dir() {
                    level.subdirectories.push(name.clone());
                } else if take != Take::Whole {
                    self.delete_inside(&level, name)?;
                } else if self.transfer(&level, from, &stat)? == Transfer::Moved {
                    self.applied.moved += 1;
                } else {
                    copied.push(from);
                }
            }
            if !copied.is_empty() {
                self.sync_lower(&level).doing("sync", &path)?;
            }
            self.applied.copied += copied.len() as u64;
            copied.into_iter().try_for_each(|it| self.upper.unlink(it).doing("empty", &path))
        })?;
        Ok(level)
    }

    /// Frees a name in the lower. The upper must be covering it.
    fn vacate(&self, slot: Slot<'_>) -> Result<()> {
        let expect_change = |dir: &Stat| self.baseline.expect_change(self.upper, dir);
        prune(slot, &self.protected, &expect_change).map_err(|errno| {
            let problem =
                format!("cannot remove {:?} from the lower layer", self.path.join(slot.name));
            match errno {
                Errno::BUSY => Error::new(problem)
                    .remedy("it holds a mount, the upper or the workdir; move that out first"),
                _ => Error::io(problem, errno),
            }
        })
    }

    pub(super) fn delete(&mut self, level: &Level, name: &OsStr) -> Result<()> {
        let path = self.path.join(name);
        let dir = level.stack.top().handle().doing("open", &self.path)?;
        let (lower, slot) = (&level.target.lower, Slot { dir: &dir, name });
        match lower.layer.probe(&dir, name, true).doing("read", &path)? {
            Probe::Whiteout | Probe::Covered => return Ok(()),
            Probe::Found(_) => self.vacate(slot)?,
            Probe::Missing if is_deeper(&level.stack, name).doing("read", &path)? => {}
            Probe::Missing => return Ok(()),
        }
        self.applied.deleted += 1;
        let hide = || match is_deeper(&level.stack, name)? {
            true => lower.free_marker_name(slot).and_then(|()| lower.hide(slot)),
            false => Ok(()),
        };
        hide().doing("write a whiteout for", &path)
    }

    /// Gives the lower the file at `from`.
    fn transfer(&self, level: &Level, from: Slot<'_>, stat: &Stat) -> Result<Transfer> {
        let (upper, lower, path) = (self.upper, &level.target.lower, self.path.join(from.name));
        let dir = level.stack.top().handle().doing("open", &self.path)?;
        let to = Slot { dir: &dir, name: from.name };
        lower.free_marker_name(to).and_then(|()| upper.uncover(from)).doing("apply", &path)?;
        let old = to.place().stat_cached().found().doing("read", &path)?;
        // A rename between two names of one file would do nothing.
        if old.is_some_and(|old| old.is_dir() || old.identity() == stat.identity()) {
            self.vacate(to)?;
        }
        let access = if stat.is_file() { Access::Read } else { Access::Path };
        let file = upper.layer.open(from.place(), access).doing("open", &path)?;
        let movable = upper.layer.owner_override == lower.layer.owner_override
            && stat.dev == level.target.device
            && !self.exposed.contains(&self.tree.numbering.number(stat));
        let moved = movable && self.move_file(&file, from, to).doing("move", &path)?.is_some();
        if !moved {
            level.target.copy_file(self.tree, &file, to, &path)?;
        }
        lower.uncover(to).doing("apply", &path)?;
        Ok(if moved { Transfer::Moved } else { Transfer::Copied })
    }

    /// `None` if a mount lies between the two.
    fn move_file(&self, file: &Handle, from: Slot<'_>, to: Slot<'_>) -> sys::Result<Option<()>> {
        let upper = self.upper;
        if file.stat()?.is_file() {
            make_durable(&upper.layer, file)?;
        }
        // Another of its names may start with `.wh.`.
        let ordinary = upper.layer.marks(file.place())?.note.ordinary;
        strip(upper, file, |marker| marker != Marker::Note || !ordinary)?;
        // Not `Upper::rename`, which may change the mode of the file that is replaced.
        let rename = || from.dir.rename(from.name, to.dir, to.name, RenameFlags::empty());
        upper.in_dir(from.dir, rename).unless(&[Errno::XDEV])
    }

    /// Makes what was done to the lower directory reach the disk before the upper's next change.
    fn sync_lower(&self, level: &Level) -> sys::Result<()> {
        match level.target.needs_fsync {
            true => make_durable(&level.target.lower.layer, &*level.stack.top().handle()?),
            false => Ok(()),
        }
    }

    /// Makes the upper's subdirectory `name` merge with one of the topmost lower, and enters it.
    pub(super) fn descend(
        &mut self,
        parent: &Handle,
        level: &Level,
        name: &OsStr,
    ) -> Result<(Arc<Handle>, Level)> {
        let (layer, path) = (&self.upper.layer, self.path.join(name));
        let dir = layer.open_dir(parent, name).doing("open", &path)?;
        let stat = dir.stat().doing("read", &path)?;
        let (take, slot) = (self.take(level, name), Slot { dir: parent, name });
        let merged = || {
            if !layer.dir_marks(parent, name, &dir)?.opaque {
                return lower_directory(&level.stack, name);
            }
            // The part that is not taken has to stay in the lower.
            let below =
                if take == Take::Whole { None } else { lower_directory(&level.stack, name)? };
            below.iter().try_for_each(|below| self.spell_out_opacity(slot, &dir, below))?;
            Ok(below)
        };
        let below = match take {
            Take::Whole => merged().doing("read", &path)?,
            _ => keeping_times(parent, &self.path, || {
                keeping_times(&dir, &path, || merged().doing("apply", &path))
            })?,
        };
        let stack = match below {
            Some(stack) if stack.top().depth() == 0 => stack,
            below => keeping_times(parent, &self.path, || {
                keeping_times(&dir, &path, || self.make_dir(level, slot, &dir, below.is_some()))
            })?,
        };
        let lower_dir = stack.top().handle().doing("open", &path)?;
        let lower_stat = lower_dir.stat().doing("read", &path)?;
        if lower_stat.perm & 0o700 != 0o700 && take != Take::Below {
            self.baseline.expect_change(self.upper, &lower_stat);
            // The upper's mode is the one that shows, and the lower gets that in the end.
            lower_dir.chmod(lower_stat.perm | 0o700).unless(&[Errno::PERM]).doing("open", &path)?;
        }
        let target = match lower_stat.dev == level.target.device {
            true => level.target.clone(),
            false => Rc::new(Target::open(self.tree, stack.top().layer(), &lower_dir)?),
        };
        self.path = path;
        let below =
            self.fold_files(&dir, Level { stack, target, stat, take, subdirectories: Vec::new() })?;
        Ok((dir, below))
    }

    /// Gives the lower an empty directory. Unless it `merges` with deeper ones, it takes over the
    /// upper directory's opacity.
    fn make_dir(
        &self,
        level: &Level,
        from: Slot<'_>,
        dir: &Handle,
        merges: bool,
    ) -> Result<Arc<Stack>> {
        let (upper, name, path) = (self.upper, from.name, self.path.join(from.name));
        let parent = level.stack.top().handle().doing("open", &self.path)?;
        let to = Slot { dir: &parent, name };
        let opaque = !merges && is_deeper(&level.stack, name).doing("read", &path)?;
        if opaque {
            // What hides the deeper one now may be the very entry that is about to go.
            let sealed = upper.make_opaque(dir).and_then(|()| make_durable(&upper.layer, dir));
            sealed.doing("apply", &path)?;
        }
        level.target.lower.free_marker_name(to).doing("apply", &path)?;
        self.vacate(to)?;
        let (staged, new) = level.target.stage_dir().doing("create", &path)?;
        // It is only in the way of what is taken, so nothing will come back to it.
        if self.take(level, name) == Take::Below {
            level.target.imitate(self.tree, dir, &new, &path, &|_| ())?;
        }
        let hand_over = || {
            level.target.publish_dir(staged, &new, to, opaque)?;
            self.sync_lower(level)?;
            self.clear_opacity(from, dir)?;
            if level.target.needs_fsync {
                [dir, from.dir].into_iter().try_for_each(|it| make_durable(&upper.layer, it))?;
            }
            self.tree.caches.listings.remove(Key::of(&*level.stack));
            lower_directory(&level.stack, name)?
                .filter(|stack| stack.top().depth() == 0)
                .ok_or(Errno::STALE)
        };
        hand_over().doing("create", &path)
    }

    /// Rids `dir` of the whiteouts that were taken, and gives the lower its attributes if they are.
    pub(super) fn finish(&self, dir: &Handle, level: Level) -> Result<()> {
        let Level { stack, target, stat, take, .. } = level;
        let takes_attributes = take != Take::Below && self.path.parent().is_some();
        let lower_dir = stack.top().handle().doing("open", &self.path)?;
        if takes_attributes {
            let expect_change = |old: &Stat| self.baseline.expect_change(self.upper, old);
            target.imitate(self.tree, dir, &lower_dir, &self.path, &expect_change)?;
        }
        let (layer, must_sync) = (target.lower.layer.clone(), target.needs_fsync);
        let last_of_target = Rc::into_inner(target);
        let conclude = || {
            last_of_target.as_ref().map_or(Ok(()), Target::close)?;
            if takes_attributes {
                lower_dir.set_times(stat.atime, stat.mtime).unless(&[Errno::PERM])?;
                // Only a whole apply starts the record afresh.
                if self.plan.is_some() {
                    self.baseline.supersede_attributes(self.upper, &layer.stat(lower_dir.place())?);
                }
            }
            if must_sync || last_of_target.is_some() {
                // Its new mode may keep us from opening it.
                make_durable(&layer, &lower_dir).unless(&[Errno::ACCESS])?;
            }
            match self.plan.filter(|_| take != Take::Whole) {
                Some(plan) => self.clear_taken_whiteouts(dir, plan),
                None => self.upper.clear_whiteouts(dir),
            }
        };
        conclude().doing("apply", &self.path)
    }
}
