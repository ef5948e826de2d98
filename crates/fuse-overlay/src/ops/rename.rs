//! rename, with RENAME_NOREPLACE and RENAME_EXCHANGE.

use std::ffi::OsStr;
use std::sync::Arc;

use super::remove::{freeze_link_count, part};
use super::replace::Protection;
use super::{Need, lock_entries, still_leads_to};
use crate::format::names::Marker;
use crate::node::{Node, State};
use crate::options::RedirectDir;
use crate::overlay::{Overlay, check_name};
use crate::sync::MutexGuard;
use crate::sys::{Errno, RenameFlags, Result};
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
) -> (MutexGuard<'a, State>, Option<MutexGuard<'a, State>>) {
    match second {
        Some(second) if second.id < first.id => {
            let second = second.state();
            (first.state(), Some(second))
        }
        _ => (first.state(), second.map(Node::state)),
    }
}

fn relink(node: &Arc<Node>, state: &mut State, to: Location<'_>) {
    node.add_link(state, to.parent, &to.name.into());
    if let Some(file) = &mut state.upper {
        file.rooted = false;
    }
}

impl Overlay {
    /// Whether a rename may have to wait for the disk.
    pub fn rename_may_stall(&self, from: Location<'_>, to: Location<'_>) -> bool {
        let (source, target) = (from.known(), to.known());
        let replaces = target.is_some() && source.as_ref().is_some_and(|node| node.is_file());
        replaces && !self.options.volatile
            || source.iter().chain(&target).any(|node| self.copy_up_may_stall(node, Need::Name))
    }

    pub fn rename(&self, from: Location<'_>, to: Location<'_>, mode: RenameMode) -> Result<()> {
        self.writable()?;
        check_name(to.name)?;
        while !self.try_rename(from, to, mode)? {}
        Ok(())
    }

    /// Returns false, with nothing visible done, if another operation took either name first.
    fn try_rename(&self, from: Location<'_>, to: Location<'_>, mode: RenameMode) -> Result<bool> {
        let source = self.child(from.parent, from.name)?.ok_or(Errno::NOENT)?;
        let target = self.child(to.parent, to.name)?;
        let exchange = mode == RenameMode::Exchange;
        match &target {
            None if exchange || to.parent.is_removed() => return Err(Errno::NOENT),
            Some(_) if mode == RenameMode::NoReplace => return Err(Errno::EXIST),
            _ if contains(&source, to.parent) => return Err(Errno::INVAL),
            Some(target) if contains(target, from.parent) => {
                return Err(if exchange { Errno::INVAL } else { Errno::NOTEMPTY });
            }
            Some(target) if Arc::ptr_eq(target, &source) => return Ok(true),
            Some(_) if exchange && !self.writable()?.abilities.exchange => {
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
        let (mut protection, mut debt) = (None, None);
        match &target {
            Some(target) if exchange => {
                self.prepare_move(target, to, from)?;
                self.secure_whole(&source).and_then(|()| self.secure_whole(target))?;
            }
            Some(target) => {
                self.prepare_to_lose_name(target, to.parent, to.name)?;
                debt = self.debt_of(target);
                protection = self.protect_replacement(&source, target, debt.as_ref())?;
            }
            None => {}
        }
        let moved =
            self.rename_prepared(from, to, &source, target.as_ref(), mode, protection.as_ref());
        if let Some(protection) = protection {
            self.end_protection(&source, protection, moved == Ok(true));
            self.pass_debt(debt.as_ref(), &source);
        }
        self.pass_debt(debt.as_ref(), to.parent);
        moved
    }

    fn check_movable(&self, node: &Node, in_place: bool) -> Result<()> {
        let redirects = self.options.redirect_dir == RedirectDir::On
            && self.writable()?.abilities.markers.is_some();
        match node.stack() {
            Some(stack) if !redirects || stack.redirect().is_none() && !in_place => {
                Err(Errno::XDEV)
            }
            _ => Ok(()),
        }
    }

    /// Makes `node` mean the same at `to` as it does now, which changes nothing while it stays.
    fn prepare_move(&self, node: &Arc<Node>, from: Location<'_>, to: Location<'_>) -> Result<()> {
        if !node.is_dir() {
            self.prepare_file_for_name(node, to.name)?;
            return self.link_up(node, from.parent, &from.name.into());
        }
        let upper = self.writable()?;
        self.copy_up(node, Need::Name)?;
        self.prepare_for_marker_name(node, to.name)?;
        let dir = self.upper_dir(node)?;
        match node.stack() {
            // Too deep for an absolute redirect, so it stays in its directory, where this one holds.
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
            // A redirect that leads nowhere here might lead somewhere there.
            None if self.lower_has(to.parent, to.name)?
                || upper.layer.marks(dir.place())?.redirect.is_some() =>
            {
                upper.make_opaque(&dir)?;
            }
            None => {}
        }
        self.track_metadata(node);
        Ok(())
    }

    fn rename_prepared(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        source: &Arc<Node>,
        target: Option<&Arc<Node>>,
        mode: RenameMode,
        protection: Option<&Protection>,
    ) -> Result<bool> {
        let _count = target.and_then(|target| freeze_link_count(target));
        let _entries = lock_entries([from.parent, to.parent].into_iter().chain(target));
        if !still_leads_to(from.parent, from.name, Some(source))?
            || !still_leads_to(to.parent, to.name, target)?
        {
            return Ok(false);
        }
        let dirs = (self.upper_dir(from.parent)?, self.upper_dir(to.parent)?);
        let slots = (Slot { dir: &dirs.0, name: from.name }, Slot { dir: &dirs.1, name: to.name });
        match target {
            Some(target) if mode == RenameMode::Exchange => {
                let (mut first, second) = lock_states(source, Some(target));
                let mut second = second.ok_or(Errno::INVAL)?;
                self.writable()?.rename(slots.0, slots.1, RenameFlags::EXCHANGE)?;
                source.remove_link(&mut first, from.parent, from.name);
                target.remove_link(&mut second, to.parent, to.name);
                relink(source, &mut first, to);
                relink(target, &mut second, from);
                drop((first, second));
                self.track_moved(target);
            }
            _ => self.move_over(from, to, slots, source, target, protection)?,
        }
        self.track_moved(source);
        self.entries_changed(from.parent);
        self.entries_changed(to.parent);
        Ok(true)
    }

    fn move_over(
        &self,
        from: Location<'_>,
        to: Location<'_>,
        (from_slot, to_slot): (Slot<'_>, Slot<'_>),
        source: &Arc<Node>,
        target: Option<&Arc<Node>>,
        protection: Option<&Protection>,
    ) -> Result<()> {
        let upper = self.writable()?;
        let occupant = match target {
            None => self.vacancy(to.parent, to_slot)?.occupant,
            Some(target) if target.is_dir() && !self.is_empty(target)? => {
                return Err(Errno::NOTEMPTY);
            }
            Some(target) if target.is_upper() => Occupant::Entry,
            Some(_) => Occupant::Nothing,
        };
        let hide_source = self.lower_has(from.parent, from.name)?;
        let arrival = Arrival { from: from_slot, is_dir: source.is_dir(), hide_source };
        if let Some(target) = target.filter(|target| target.is_dir() && target.is_upper()) {
            self.clear_for_replacement(target, to, to_slot)?;
        }
        let parting = target.map(|target| self.prepare_parting(target)).transpose()?.flatten();

        let (mut moved, replaced) = lock_states(source, target.map(|target| &**target));
        match protection {
            Some(protection) => self.replace_unflushed(protection, arrival, to_slot, occupant)?,
            None => upper.arrive(arrival, to_slot, occupant)?,
        }
        let gone = target.zip(replaced).map(|(target, mut state)| {
            (target, part(target, &mut state, to.parent, to.name, parting))
        });
        source.remove_link(&mut moved, from.parent, from.name);
        relink(source, &mut moved, to);
        drop(moved);
        if let Some((target, gone)) = gone {
            self.parted(target, gone);
        }
        Ok(())
    }

    /// Rids an empty merged directory of its whiteouts, so that it can be renamed over.
    fn clear_for_replacement(&self, node: &Node, at: Location<'_>, slot: Slot<'_>) -> Result<()> {
        let (upper, dir) = (self.writable()?, self.upper_dir(node)?);
        if upper.in_dir(&dir, || dir.entries())?.is_empty() {
            return Ok(());
        }
        if node.stack().is_some() || self.lower_has(at.parent, at.name)? {
            self.keep_dir_number(node)?;
            upper.seal_from_outside(slot, &dir)?;
            node.state().lower = None;
        }
        self.keeping_times(node, &dir, || upper.clear_whiteouts(&dir))
    }
}
