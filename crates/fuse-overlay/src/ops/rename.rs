//! rename, with RENAME_NOREPLACE and RENAME_EXCHANGE.

use std::ffi::OsStr;
use std::sync::Arc;

use layer::format::names::Marker;

use super::base::Recording;
use super::create::prepare_for_marker_name;
use super::remove::{freeze_link_count, prepare_unlinking, removal_step, remove_name};
use super::{Need, lock_entries, still_leads_to};
use crate::durability::{Durability, ReplaceGuard};
use crate::node::{Facts, Node, State, StateGuard};
use crate::options::RedirectDir;
use crate::overlay::Overlay;
use crate::saved::schema::Preserved;
use crate::sys::{Errno, RenameFlags, Result};
use crate::tree::{Step, Tree, check_name, times_of};
use crate::upper::{Arrival, Occupant, Slot};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RenameMode {
    Replace,
    NoReplace,
    Exchange,
}

/// A name in a merged directory.
#[derive(Clone, Copy)]
pub struct Location<'a> {
    pub parent: &'a Arc<Node>,
    pub name: &'a OsStr,
}

impl Location<'_> {
    /// The node that has this name, if it has been looked up.
    pub fn known(self) -> Option<Arc<Node>> {
        self.parent.directory().ok()?.child(self.name)
    }
}

fn contains(dir: &Arc<Node>, node: &Arc<Node>) -> bool {
    dir.is_dir() && (Arc::ptr_eq(dir, node) || node.ancestors().any(|up| Arc::ptr_eq(&up, dir)))
}

fn lock_states<'a>(
    first: &'a Node,
    second: Option<&'a Node>,
) -> (StateGuard<'a>, Option<StateGuard<'a>>) {
    match second {
        Some(second) if second.id < first.id => {
            let second = second.state();
            (first.state(), Some(second))
        }
        _ => (first.state(), second.map(Node::state)),
    }
}

fn move_step<'a>(node: &'a Node, from: Location<'a>, to: Location<'a>) -> Step<'a> {
    Step::Move { node, from: (from.parent, from.name), to: (to.parent, to.name) }
}

fn add_name(durability: &Durability, node: &Arc<Node>, state: &mut State, to: Location<'_>) {
    node.add_link(state, to.parent, &to.name.into());
    durability.name_changed(state);
}

#[derive(PartialEq, Eq)]
enum Attempt {
    Done,
    /// Another operation took one of the two names first. Nothing visible was done.
    Retry,
}

impl Overlay {
    /// Whether a rename may have to wait for the disk.
    pub fn rename_may_stall(&self, from: Location<'_>, to: Location<'_>) -> bool {
        let (source, target) = (from.known(), to.known());
        target.is_some()
            && source.as_ref().is_some_and(|node| self.durability.replace_may_wait(node))
            || source.iter().chain(&target).any(|node| self.copy_up_may_stall(node, Need::Name))
    }

    pub fn rename(&self, from: Location<'_>, to: Location<'_>, mode: RenameMode) -> Result<()> {
        self.tree.writable()?;
        check_name(to.name)?;
        while self.try_rename(from, to, mode)? == Attempt::Retry {}
        Ok(())
    }

    fn try_rename(&self, from: Location, to: Location, mode: RenameMode) -> Result<Attempt> {
        let source = self.tree.child(from.parent, from.name)?.ok_or(Errno::NOENT)?;
        let target = self.tree.child(to.parent, to.name)?;
        let exchange = mode == RenameMode::Exchange;
        match &target {
            None if exchange || to.parent.is_removed() => return Err(Errno::NOENT),
            Some(_) if mode == RenameMode::NoReplace => return Err(Errno::EXIST),
            _ if contains(&source, to.parent) => return Err(Errno::INVAL),
            Some(target) if contains(target, from.parent) => {
                return Err(if exchange { Errno::INVAL } else { Errno::NOTEMPTY });
            }
            Some(target) if Arc::ptr_eq(target, &source) => return Ok(Attempt::Done),
            Some(_) if exchange && !self.tree.writable()?.abilities.exchange => {
                return Err(Errno::INVAL);
            }
            Some(target) if !exchange && target.is_dir() != source.is_dir() => {
                return Err(if source.is_dir() { Errno::NOTDIR } else { Errno::ISDIR });
            }
            _ => {}
        }
        let swapped = target.as_ref().filter(|_| exchange);
        let in_place = Arc::ptr_eq(from.parent, to.parent);
        swapped.iter().try_for_each(|target| self.check_movable(target, in_place))?;
        self.check_movable(&source, in_place)?;

        self.copy_up(to.parent, Need::Attributes)?;
        self.prepare_move(&source, from, to)?;
        let _changes = [from.parent, to.parent].map(|dir| self.quota.begin_change(dir));
        let mut replacing = None;
        match &target {
            Some(target) if exchange => {
                self.prepare_move(target, to, from)?;
                self.durability.write_before_rename(&source)?;
                self.durability.write_before_rename(target)?;
            }
            Some(target) => {
                self.prepare_to_lose_name(target, to.parent, to.name)?;
                let old_name = (&**from.parent, from.name);
                replacing = Some(self.durability.begin_replace(&source, old_name, target)?);
            }
            None => {}
        }
        let attempt =
            self.rename_prepared(from, to, &source, target.as_ref(), mode, replacing.as_ref())?;
        if let Some(guard) = replacing.filter(|_| attempt == Attempt::Done) {
            guard.commit(to.parent);
        }
        Ok(attempt)
    }

    fn check_movable(&self, node: &Node, in_place: bool) -> Result<()> {
        let redirects = self.options.redirect_dir == RedirectDir::On
            && self.tree.writable()?.abilities.markers.is_some();
        match node.stack() {
            Some(stack) if !redirects || stack.redirect().is_none() && !in_place => {
                Err(Errno::XDEV)
            }
            _ => Ok(()),
        }
    }

    /// Copies `node` up and marks it, so that it will show the same content at `to` as it does now.
    fn prepare_move(&self, node: &Arc<Node>, from: Location<'_>, to: Location<'_>) -> Result<()> {
        if !node.is_dir() {
            self.prepare_file_for_name(node, to.name)?;
            return self.link_up(node, from.parent, &from.name.into());
        }
        let upper = self.tree.writable()?;
        self.copy_up(node, Need::Name)?;
        let _markers = self.quota.begin_change(node);
        prepare_for_marker_name(&self.tree, node, to.name)?;
        let dir = self.tree.upper_dir(node)?;
        match node.stack() {
            // The path is too long for a redirect, so the directory keeps its parent, and the
            // redirect that it has still holds.
            Some(stack)
                if stack.redirect().is_none()
                    && upper.layer.marks(dir.place())?.redirect.is_some() => {}
            Some(stack) => {
                let path = stack.redirect().unwrap_or(from.name.as_encoded_bytes());
                upper.set_marker(&dir, Marker::Redirect, path).map_err(|errno| match errno {
                    Errno::TOOBIG | Errno::RANGE | Errno::OPNOTSUPP => Errno::XDEV,
                    // The directory's other xattrs leave no room, and `mv` can still copy it.
                    Errno::NOSPC
                        if dir
                            .statvfs()
                            .is_ok_and(|disk| disk.f_bavail > 0 && disk.f_ffree > 0) =>
                    {
                        Errno::XDEV
                    }
                    other => other,
                })?;
            }
            // A redirect that leads nowhere now might lead somewhere from the new place.
            None if self.tree.lower_has(to.parent, to.name)?
                || upper.layer.marks(dir.place())?.redirect.is_some() =>
            {
                // Without xattrs, that takes a file in the directory.
                let times = Preserved::Times(times_of(&dir.stat()?));
                let _times = node.directory()?.lock_times();
                self.tree.preserving(node, &times, || upper.make_opaque(&dir))?;
            }
            None => {}
        }
        self.durability.track_metadata(node);
        self.durability.write_markers_before_rename(node)
    }

    fn rename_prepared(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        source: &Arc<Node>,
        target: Option<&Arc<Node>>,
        mode: RenameMode,
        replacing: Option<&ReplaceGuard<'_>>,
    ) -> Result<Attempt> {
        let _count = target.and_then(|target| freeze_link_count(target));
        let _entries = lock_entries([from.parent, to.parent].into_iter().chain(target));
        if !still_leads_to(from.parent, from.name, Some(source))?
            || !still_leads_to(to.parent, to.name, target)?
        {
            return Ok(Attempt::Retry);
        }
        let renamed = self.rename_locked(from, to, source, target, mode, replacing);
        // Some steps give a file another name for a while, and a failure may leave any of them behind.
        target.into_iter().chain([source]).for_each(|it| _ = it.knowledge.forget(Facts::STAT));
        if renamed.is_err() {
            let dirs = [from.parent, to.parent].into_iter().chain(target);
            dirs.for_each(|dir| _ = dir.knowledge.forget(Facts::ENTRIES));
        }
        renamed.map(|()| Attempt::Done)
    }

    /// The caller holds the entries locks of both parents, and of the target.
    fn rename_locked(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        source: &Arc<Node>,
        target: Option<&Arc<Node>>,
        mode: RenameMode,
        replacing: Option<&ReplaceGuard<'_>>,
    ) -> Result<()> {
        for Location { parent, name } in [from, to] {
            self.preserver.before_name_change(parent, Some(name));
        }
        let dirs = (self.tree.upper_dir(from.parent)?, self.tree.upper_dir(to.parent)?);
        let slots = (Slot { dir: &dirs.0, name: from.name }, Slot { dir: &dirs.1, name: to.name });
        match target {
            Some(target) if mode == RenameMode::Exchange => {
                let (there, back) = (move_step(source, from, to), move_step(target, to, from));
                let _noted = self.tree.begin_name_change(there, Some(back));
                let (mut first, second) = lock_states(source, Some(target));
                let mut second = second.ok_or(Errno::INVAL)?;
                self.tree.writable()?.rename(slots.0, slots.1, RenameFlags::EXCHANGE)?;
                source.remove_link(&mut first, from.parent, from.name);
                target.remove_link(&mut second, to.parent, to.name);
                add_name(&self.durability, source, &mut first, to);
                add_name(&self.durability, target, &mut second, from);
                drop((first, second));
                self.durability.track_moved(target);
            }
            _ => self.move_over(from, to, slots, source, target, replacing)?,
        }
        self.durability.track_moved(source);
        self.durability.track_metadata(from.parent);
        self.durability.track_metadata(to.parent);
        Ok(())
    }

    /// The caller holds the entries locks of both parents, and of the target.
    fn move_over(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        (from_slot, to_slot): (Slot<'_>, Slot<'_>),
        source: &Arc<Node>,
        target: Option<&Arc<Node>>,
        replacing: Option<&ReplaceGuard<'_>>,
    ) -> Result<()> {
        let upper = self.tree.writable()?;
        let occupant = match target {
            None => self.vacancy(to.parent, to_slot, Facts::empty())?.occupant,
            Some(target) if target.is_dir() && !self.tree.is_empty(target)? => {
                return Err(Errno::NOTEMPTY);
            }
            Some(target) if target.is_upper() => Occupant::Entry,
            Some(_) => Occupant::Nothing,
        };
        let recording = target.and_then(|target| self.record_removal(target));
        let hide_source = self.tree.lower_has(from.parent, from.name)?;
        let arrival = Arrival { from: from_slot, is_dir: source.is_dir(), hide_source };
        if let Some(target) = target.filter(|target| target.is_dir() && target.is_upper()) {
            self.preserver.before_name_change(target, None);
            clear_for_replacement(&self.tree, target, to, to_slot)?;
        }
        let unlinking = target.map(|target| prepare_unlinking(self, target)).transpose()?.flatten();

        let removal = target.map(|it| removal_step(it, to.parent, to.name, unlinking.as_ref()));
        let _noted = self.tree.begin_name_change(move_step(source, from, to), removal);
        let (mut moved, replaced) = lock_states(source, target.map(|target| &**target));
        match replacing {
            Some(guard) => guard.rename(arrival, to_slot, occupant)?,
            None => upper.arrive(arrival, to_slot, occupant)?,
        }
        let gone = target.zip(replaced).map(|(target, mut state)| {
            (target, remove_name(target, &mut state, to.parent, to.name, unlinking))
        });
        source.remove_link(&mut moved, from.parent, from.name);
        add_name(&self.durability, source, &mut moved, to);
        drop(moved);
        recording.into_iter().for_each(Recording::commit);
        self.tree.name_removed(from.parent, from.name);
        if target.is_none() {
            self.tree.name_added(to.parent, to.name, source.kind);
        }
        if let Some((target, gone)) = gone {
            self.name_removed(target, gone);
        }
        Ok(())
    }
}

/// Rids an empty merged directory of its whiteouts, so that it can be renamed over. The caller
/// holds its entries lock.
fn clear_for_replacement(tree: &Tree, node: &Node, at: Location<'_>, slot: Slot<'_>) -> Result<()> {
    let (upper, dir) = (tree.writable()?, tree.upper_dir(node)?);
    if upper.in_dir(&dir, || dir.entries())?.is_empty() {
        return Ok(());
    }
    if node.stack().is_some() || tree.lower_has(at.parent, at.name)? {
        tree.keep_dir_number(node)?;
        upper.seal_from_outside(slot, &dir)?;
        node.state().detach_from_lower();
    }
    tree.keeping_times(node, &dir, || upper.clear_whiteouts(&dir))
}
