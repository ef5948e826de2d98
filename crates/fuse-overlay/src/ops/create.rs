//! New names: create, mknod, mkdir, symlink, link and O_TMPFILE.

use std::ffi::OsStr;
use std::sync::Arc;

use super::attr::SETGID;
use super::{Need, lock_entries};
use crate::format::acl;
use crate::format::names::{self, ACCESS_ACL, DEFAULT_ACL};
use crate::node::{Anchor, Name, Node, State, UpperFile};
use crate::overlay::{Entry, Overlay, check_name};
use crate::sys::process::{self, Owner};
use crate::sys::{Access, Errno, FileType, Handle, Result, ResultExt, Stat, XattrFlags};
use crate::upper::{Arrival, Blueprint, Draft, Occupant, SETID, Slot};

pub struct NewEntry<'a> {
    /// With the owner as the mount shows it, and the mode before the umask.
    pub plan: Blueprint<'a>,
    pub umask: u32,
}

/// A name that the merged directory does not have.
pub(super) struct Vacancy {
    pub occupant: Occupant,
    pub lower_has_name: bool,
}

/// A new entry's plan, after its directory has had its say.
struct Heir<'a> {
    plan: Blueprint<'a>,
    default_acl: Option<Vec<u8>>,
}

impl Overlay {
    /// With `parent` locked.
    pub(super) fn vacancy(&self, parent: &Node, slot: Slot<'_>) -> Result<Vacancy> {
        let upper = self.writable()?;
        if parent.is_removed() {
            return Err(Errno::NOENT);
        }
        let lower_has_name = self.lower_has(parent, slot.name)?;
        match upper.occupant(slot, lower_has_name)? {
            Occupant::Entry => Err(Errno::EXIST),
            Occupant::Nothing if lower_has_name => Err(Errno::EXIST),
            occupant => {
                if names::looks_like_whiteout(slot.name) {
                    self.keeping_times(parent, slot.dir, || upper.free_marker_name(slot))?;
                }
                Ok(Vacancy { occupant, lower_has_name })
            }
        }
    }

    fn open_for_new_entry(&self, parent: &Arc<Node>) -> Result<Arc<Handle>> {
        parent.directory()?;
        if parent.is_removed() {
            return Err(Errno::NOENT);
        }
        self.copy_up(parent, Need::Attributes)?;
        self.upper_dir(parent)
    }

    fn heir<'a>(&self, dir: &Handle, new: &NewEntry<'a>) -> Result<Heir<'a>> {
        let mut plan = new.plan;
        plan.owner = self.ids.stored(plan.owner);
        let default_acl = match plan.kind {
            FileType::Symlink => None,
            _ => self.upper_layer()?.stored_xattr(dir.place(), OsStr::new(DEFAULT_ACL))?,
        };
        plan.perm &= match &default_acl {
            _ if plan.kind == FileType::Symlink => 0o777,
            Some(acl) => acl::mode_bits(acl) | 0o7000,
            None => !new.umask & 0o7777,
        };
        if plan.kind == FileType::Directory {
            plan.perm &= !SETID;
        }
        Ok(Heir { plan, default_acl })
    }

    pub fn create(&self, parent: &Arc<Node>, name: &OsStr, new: &NewEntry<'_>) -> Result<Entry> {
        let upper = self.writable()?;
        check_name(name)?;
        match new.plan.kind {
            // It would be a whiteout.
            FileType::CharacterDevice if new.plan.rdev == 0 => return Err(Errno::PERM),
            FileType::Unknown => return Err(Errno::INVAL),
            _ => {}
        }
        let dir = self.open_for_new_entry(parent)?;
        let _entries = lock_entries([parent]);
        let slot = Slot { dir: &dir, name };
        let vacancy = self.vacancy(parent, slot)?;
        let heir = self.heir(&dir, new)?;
        let needs_marks = names::looks_like_whiteout(name) || upper.layer.owner_override.is_some();
        let in_place = vacancy.occupant == Occupant::Nothing && !needs_marks;
        let (handle, stat) = match in_place {
            true => self.create_in_place(slot, &heir.plan)?,
            false => self.create_staged(slot, heir, &vacancy)?,
        };
        let node = self.new_upper_node(&stat, UpperFile { rooted: in_place, ..Default::default() });
        if let Some(handle) = handle.filter(|_| node.is_file()) {
            self.caches.fds.keep(node.upper_key(), handle);
        }
        node.add_link(&mut node.state(), parent, &Name::from(name));
        self.entries_changed(parent);
        if node.is_dir() || node.is_file() {
            self.track_metadata(&node);
        }
        self.entry(node, stat)
    }

    fn new_upper_node(&self, stat: &Stat, file: UpperFile) -> Arc<Node> {
        let id = self.numbering.number(stat);
        let upper = Some(UpperFile { id, expendable: true, ..file });
        let known_not_setid = stat.perm & SETID == 0;
        self.new_node(stat, State { number: id, upper, known_not_setid, ..State::default() })
    }

    /// The upper filesystem passes on the directory's group and ACL by itself.
    fn create_in_place(
        &self,
        slot: Slot<'_>,
        plan: &Blueprint<'_>,
    ) -> Result<(Option<Handle>, Stat)> {
        let upper = self.writable()?;
        let make = || process::create_as(plan.owner, upper.ours, || plan.make(slot));
        let handle = self.caches.fds.opening(|| upper.in_dir(slot.dir, make))?;
        let place = handle.as_ref().map_or(slot.place(), Handle::place);
        let finish = || {
            let stat = upper.layer.stat(place)?;
            // A library's host may have a umask, and an unprivileged daemon cannot adopt a group.
            let mode_differs =
                plan.kind != FileType::Symlink && (stat.perm ^ plan.perm) & 0o777 != 0;
            let group_differs = stat.gid != plan.owner.gid && slot.dir.stat()?.perm & SETGID == 0;
            if !mode_differs && !group_differs {
                return Ok(stat);
            }
            let file = upper.layer.open(place, Access::Path)?;
            if group_differs {
                file.chown(None, Some(plan.owner.gid)).unless(&[Errno::PERM, Errno::INVAL])?;
            }
            if plan.kind != FileType::Symlink {
                file.chmod(stat.perm & 0o7000 | plan.perm & 0o777)?;
            }
            upper.layer.stat(place)
        };
        let stat = finish().inspect_err(|_| {
            upper.in_dir(slot.dir, || slot.dir.remove_tree(slot.name)).or_log("undo a creation");
        })?;
        Ok((handle, stat))
    }

    fn create_staged(
        &self,
        slot: Slot<'_>,
        heir: Heir<'_>,
        vacancy: &Vacancy,
    ) -> Result<(Option<Handle>, Stat)> {
        let upper = self.writable()?;
        let is_dir = heir.plan.kind == FileType::Directory;
        let (draft, stat) = self.draft_heir(slot.dir, heir, |draft| {
            if is_dir && (vacancy.lower_has_name || vacancy.occupant != Occupant::Nothing) {
                upper.make_opaque(&draft.handle)?;
            }
            match names::looks_like_whiteout(slot.name) {
                true => upper.mark_ordinary(&draft.handle),
                false => Ok(()),
            }
        })?;
        let arrival = Arrival { from: draft.staged.slot(), is_dir, hide_source: false };
        upper.arrive(arrival, slot, vacancy.occupant)?;
        draft.staged.moved_away();
        // Only the ctime can differ, and the entry is made, so this must not fail.
        let stat = upper.layer.stat(draft.handle.place()).unwrap_or(stat);
        Ok((Some(draft.handle), stat))
    }

    /// Makes a file in the workdir as it would have been made in `dir`.
    fn draft_heir(
        &self,
        dir: &Handle,
        Heir { mut plan, default_acl }: Heir<'_>,
        mark: impl FnOnce(&Draft) -> Result<()>,
    ) -> Result<(Draft, Stat)> {
        let upper = self.writable()?;
        let (parent, is_dir) = (upper.layer.stat(dir.place())?, plan.kind == FileType::Directory);
        if parent.perm & SETGID != 0 {
            plan.owner = Owner { gid: parent.gid, ..plan.owner };
            plan.perm |= if is_dir { SETGID } else { 0 };
        }
        let draft = self.caches.fds.opening(|| upper.draft(&plan))?;
        mark(&draft)?;
        upper.give_owner(&draft, &mut plan)?;
        if let Some(acl) = &default_acl {
            for name in [ACCESS_ACL].into_iter().chain(is_dir.then_some(DEFAULT_ACL)) {
                upper.set_xattr(&draft.handle, OsStr::new(name), acl, XattrFlags::empty())?;
            }
        }
        upper.give_mode(&draft, &plan, default_acl.is_some())?;
        let stat = upper.layer.stat(draft.handle.place())?;
        Ok((draft, stat))
    }

    /// A file without a name. It waits in the workdir, so the upper needs no O_TMPFILE.
    pub fn tmpfile(&self, parent: &Arc<Node>, new: &NewEntry<'_>) -> Result<Entry> {
        let dir = self.open_for_new_entry(parent)?;
        let (draft, stat) = self.draft_heir(&dir, self.heir(&dir, new)?, |_| Ok(()))?;
        let anchor = Some(Box::new(Anchor::Parked(draft.staged)));
        let node =
            self.new_upper_node(&stat, UpperFile { anchor, unlinked: true, ..Default::default() });
        self.caches.fds.keep(node.upper_key(), draft.handle);
        self.entry(node, stat)
    }

    pub fn link(&self, node: &Arc<Node>, parent: &Arc<Node>, name: &OsStr) -> Result<Entry> {
        let upper = self.writable()?;
        check_name(name)?;
        if node.is_dir() {
            return Err(Errno::PERM);
        }
        if node.is_removed() && !node.is_upper() {
            return Err(Errno::NOENT);
        }
        if self.child(parent, name)?.is_some() {
            return Err(Errno::EXIST);
        }
        let dir = self.open_for_new_entry(parent)?;
        self.prepare_file_for_name(node, name)?;
        let file = self.upper_handle(node)?;
        let mut before = self.getattr(node)?;

        let entries = lock_entries([parent]);
        let slot = Slot { dir: &dir, name };
        match self.vacancy(parent, slot)?.occupant {
            Occupant::Nothing => upper.link(&file, slot)?,
            occupant => {
                let staged = upper.session.reserve();
                upper.link(&file, staged.slot())?;
                let arrival = Arrival { from: staged.slot(), is_dir: false, hide_source: false };
                upper.arrive(arrival, slot, occupant)?;
            }
        }
        let mut state = node.state();
        let needless_anchor = node.add_link(&mut state, parent, &Name::from(name));
        let had_no_name =
            state.upper.as_mut().is_some_and(|file| std::mem::take(&mut file.unlinked));
        drop((state, needless_anchor));
        node.edit_upper(|file| file.rooted = false);
        self.entries_changed(parent);
        drop(entries);

        self.track_metadata(node);
        if had_no_name {
            self.track_unseen_data(node);
        }
        before.nlink += 1;
        // The link is made, so this must not fail.
        Ok(Entry { stat: self.getattr(node).unwrap_or(before), node: node.clone() })
    }

    /// Makes a non-directory ready to be given the name `name`.
    pub(super) fn prepare_file_for_name(&self, node: &Arc<Node>, name: &OsStr) -> Result<()> {
        self.copy_up(node, Need::Name)?;
        self.keep_number(node)?;
        self.prepare_for_marker_name(node, name)
    }

    pub(super) fn prepare_for_marker_name(&self, node: &Node, name: &OsStr) -> Result<()> {
        if !names::looks_like_whiteout(name) {
            return Ok(());
        }
        let _gate = node.gate.lock();
        self.writable()?.mark_ordinary(&*self.upper_handle(node)?)
    }
}
