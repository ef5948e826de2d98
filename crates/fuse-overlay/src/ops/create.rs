//! New names: create, mknod, mkdir, symlink, link and O_TMPFILE.

use std::ffi::OsStr;
use std::sync::Arc;

use layer::format::acl;
use layer::format::names::{self, ACCESS_ACL, DEFAULT_ACL};

use super::{Need, lock_entries};
use crate::durability::Placement;
use crate::node::{Facts, Locator, Node, State, UpperFile};
use crate::overlay::Overlay;
use crate::sys::process::{self, Owner};
use crate::sys::{
    Access, Errno, FileType, Handle, Name, OrLog, Result, ResultExt, SETGID, Stat, XattrFlags,
};
use crate::tree::{Entry, Step, Tree, check_name};
use crate::upper::{Arrival, FileSpec, Occupant, SETID, Slot, TempFile};

pub struct NewEntry<'a> {
    /// With the owner as the mount shows it, and the mode before the umask.
    pub spec: FileSpec<'a>,
    pub umask: u32,
}

/// A name that the merged directory does not have.
pub(super) struct Vacancy {
    pub occupant: Occupant,
    pub lower_has_name: bool,
}

/// A new entry's attributes, with the umask or the directory's default ACL applied.
struct Inherited<'a> {
    spec: FileSpec<'a>,
    default_acl: Option<Vec<u8>>,
}

impl Overlay {
    fn open_for_new_entry(&self, parent: &Arc<Node>) -> Result<Arc<Handle>> {
        parent.directory()?;
        if parent.is_removed() {
            return Err(Errno::NOENT);
        }
        self.copy_up(parent, Need::Attributes)?;
        self.tree.upper_dir(parent)
    }

    pub fn create(&self, parent: &Arc<Node>, name: &OsStr, new: &NewEntry<'_>) -> Result<Entry> {
        self.tree.adding_name(parent, || self.create_once(parent, name, new))
    }

    fn create_once(&self, parent: &Arc<Node>, name: &OsStr, new: &NewEntry<'_>) -> Result<Entry> {
        let upper = self.tree.writable()?;
        check_name(name)?;
        match new.spec.kind {
            // Such a device would be a whiteout.
            FileType::CharacterDevice if new.spec.rdev == 0 => return Err(Errno::PERM),
            FileType::Unknown => return Err(Errno::INVAL),
            _ => {}
        }
        let (dir, mut change) = (self.open_for_new_entry(parent)?, self.quota.begin_change(parent));
        change.reserve_inode(new.spec.kind)?;
        let _entries = lock_entries([parent]);
        let slot = Slot { dir: &dir, name };
        let vacancy = self.vacancy(parent, slot, self.tree.facts_without(parent, name))?;
        let inherited = inherit_from(&self.tree, parent, &dir, new)?;
        let (epoch, has_default_acl) = (self.tree.epoch(), inherited.default_acl.is_some());
        let needs_marks = names::looks_like_whiteout(name) || upper.layer.owner_override.is_some();
        let in_place = vacancy.occupant == Occupant::Nothing && !needs_marks;
        let (handle, stat) = match in_place {
            true => create_in_place(&self.tree, parent, slot, &inherited.spec)?,
            false => self.create_staged(slot, inherited, &vacancy)?,
        };
        let placement = if in_place { Placement::UnderItsName } else { Placement::InWorkdir };
        let file = self.durability.new_file(self.tree.numbering.number(&stat), placement);
        let usage = self.quota.register(file.id(), slot.place(), Some(&stat));
        let node = new_upper_node(&self.tree, &stat, file);
        self.quota.charge(&node, usage);
        if let Some(handle) = handle.filter(|_| node.is_file()) {
            self.tree.keep_open(&node, handle, stat.perm);
        }
        node.add_link(&mut node.state(), parent, &Name::from(name));
        self.tree.learn_new(&node, epoch, &stat, has_default_acl);
        if !in_place {
            // `stat` may be from before the move.
            node.knowledge.forget(Facts::TIMES);
        }
        self.tree.name_added(parent, name, node.kind);
        self.durability.track_metadata(parent);
        if node.is_dir() || node.is_file() {
            self.durability.track_metadata(&node);
        }
        self.tree.entry(node, stat)
    }

    fn create_staged(
        &self,
        slot: Slot<'_>,
        inherited: Inherited<'_>,
        vacancy: &Vacancy,
    ) -> Result<(Option<Handle>, Stat)> {
        let upper = self.tree.writable()?;
        let (kind, is_dir) = (inherited.spec.kind, inherited.spec.kind == FileType::Directory);
        let (temp, stat) = create_temporary(&self.tree, slot.dir, inherited, |temp| {
            if is_dir && (vacancy.lower_has_name || vacancy.occupant != Occupant::Nothing) {
                upper.make_opaque(&temp.handle)?;
            }
            match names::looks_like_whiteout(slot.name) {
                true => upper.mark_ordinary(&temp.handle),
                false => Ok(()),
            }
        })?;
        self.durability.write_before_publishing(&temp, kind)?;
        let arrival = Arrival { from: temp.staged.slot(), is_dir, hide_source: false };
        upper.arrive(arrival, slot, vacancy.occupant)?;
        temp.staged.moved_away();
        // Only the ctime can differ, and the entry is made, so this must not fail.
        let stat = upper.layer.stat(temp.handle.place()).unwrap_or(stat);
        Ok((Some(temp.handle), stat))
    }

    /// A file without a name. It waits in the workdir, so the upper needs no O_TMPFILE.
    pub fn tmpfile(&self, parent: &Arc<Node>, new: &NewEntry<'_>) -> Result<Entry> {
        let dir = self.open_for_new_entry(parent)?;
        let mut room = self.quota.begin_new();
        room.reserve_inode(new.spec.kind)?;
        let (temp, stat) = create_temporary(
            &self.tree,
            &dir,
            inherit_from(&self.tree, parent, &dir, new)?,
            |_| Ok(()),
        )?;
        let file =
            self.durability.new_file(self.tree.numbering.number(&stat), Placement::InWorkdir);
        let locator = Box::new(Locator::WorkdirLink(temp.staged));
        let usage = self.quota.register(file.id(), temp.handle.place(), Some(&stat));
        let node = new_upper_node(&self.tree, &stat, file.without_name(locator));
        self.quota.charge(&node, usage);
        node.state().count_as_deleted(self.tree.writable()?.deleted.add());
        self.tree.keep_open(&node, temp.handle, stat.perm);
        self.tree.entry(node, stat)
    }

    pub fn link(&self, node: &Arc<Node>, parent: &Arc<Node>, name: &OsStr) -> Result<Entry> {
        self.tree.adding_name(parent, || self.link_once(node, parent, name))
    }

    fn link_once(&self, node: &Arc<Node>, parent: &Arc<Node>, name: &OsStr) -> Result<Entry> {
        let upper = self.tree.writable()?;
        check_name(name)?;
        if node.is_dir() {
            return Err(Errno::PERM);
        }
        if node.is_removed() && !node.is_upper() {
            return Err(Errno::NOENT);
        }
        if self.tree.child(parent, name)?.is_some() {
            return Err(Errno::EXIST);
        }
        let dir = self.open_for_new_entry(parent)?;
        self.prepare_file_for_name(node, name)?;
        let file = self.tree.upper_handle(node)?;
        let mut before = self.tree.rough_attributes(node)?;
        let mut change = self.quota.begin_change(parent);
        change.reserve_metadata()?;

        let entries = lock_entries([parent]);
        let slot = Slot { dir: &dir, name };
        let occupant = self.vacancy(parent, slot, self.tree.facts_without(parent, name))?.occupant;
        let noted = self.tree.begin_name_change(Step::Link { node, to: (parent, name) }, None);
        match occupant {
            Occupant::Nothing => upper.link(&file, slot)?,
            occupant => {
                let staged = upper.session.reserve()?;
                upper.link(&file, staged.slot())?;
                let arrival = Arrival { from: staged.slot(), is_dir: false, hide_source: false };
                upper.arrive(arrival, slot, occupant)?;
            }
        }
        drop(file);
        let mut state = node.state();
        let had_no_name = state.is_unlinked();
        let needless_locator = node.add_hard_link(&mut state, parent, &Name::from(name));
        self.durability.name_changed(&mut state);
        let first_named = state.upper_id().filter(|_| had_no_name);
        drop((state, needless_locator));
        first_named.into_iter().for_each(|id| self.quota.gained_first_name(id));
        self.tree.name_added(parent, name, node.kind);
        self.durability.track_metadata(parent);
        drop((noted, entries));

        self.durability.track_metadata(node);
        if had_no_name {
            self.durability.track_unseen_data(node);
        }
        before.nlink += 1;
        // The link is made, so this must not fail.
        Ok(Entry { stat: self.tree.getattr(node).unwrap_or(before), node: node.clone() })
    }

    /// Makes a non-directory ready to be given the name `name`.
    pub(super) fn prepare_file_for_name(&self, node: &Arc<Node>, name: &OsStr) -> Result<()> {
        self.copy_up(node, Need::Name)?;
        self.tree.keep_number(node)?;
        prepare_for_marker_name(&self.tree, node, name)
    }

    /// Readies a name for a new entry. The caller holds the entries lock of `parent`. It gives `facts`
    /// about that only if its next step fails on a name that is taken.
    pub(super) fn vacancy(&self, parent: &Node, slot: Slot<'_>, facts: Facts) -> Result<Vacancy> {
        let (tree, upper) = (&self.tree, self.tree.writable()?);
        if parent.is_removed() {
            return Err(Errno::NOENT);
        }
        self.preserver.before_name_change(parent, Some(slot.name));
        let mut lower_has_name = tree.lower_has(parent, slot.name)?;
        let occupant = match facts.contains(Facts::NAMES) && !lower_has_name {
            true => Occupant::Nothing,
            false => upper.occupant(slot, lower_has_name)?,
        };
        if occupant == Occupant::Entry {
            return Err(Errno::EXIST);
        }
        if occupant == Occupant::Nothing {
            // A cached listing may have a name that has been deleted in the lower layer since.
            if let Some(stack) = parent.stack().filter(|_| lower_has_name) {
                stack.lookup(&slot.name.into())?.map_or(Ok(()), |_| Err(Errno::EXIST))?;
                lower_has_name = false;
            }
            self.record_vacancy(parent, slot.name);
        }
        if names::looks_like_whiteout(slot.name) {
            tree.keeping_times(parent, slot.dir, || upper.free_marker_name(slot))?;
        }
        Ok(Vacancy { occupant, lower_has_name })
    }
}

fn inherit_from<'a>(
    tree: &Tree,
    parent: &Node,
    dir: &Handle,
    new: &NewEntry<'a>,
) -> Result<Inherited<'a>> {
    let mut spec = new.spec;
    spec.owner = tree.ids.stored(spec.owner);
    let default_acl = match spec.kind {
        FileType::Symlink => None,
        _ => tree.default_acl(parent, dir)?,
    };
    spec.perm &= match &default_acl {
        _ if spec.kind == FileType::Symlink => 0o777,
        Some(acl) => acl::mode_bits(acl) | 0o7000,
        None => !new.umask & 0o7777,
    };
    if spec.kind == FileType::Directory {
        spec.perm &= !SETID;
    }
    Ok(Inherited { spec, default_acl })
}

fn new_upper_node(tree: &Tree, stat: &Stat, file: UpperFile) -> Arc<Node> {
    tree.new_node(stat, State::created(file, stat.perm & SETID != 0).with_generation_of(stat))
}

/// The upper filesystem passes on the directory's group and ACL by itself.
fn create_in_place(
    tree: &Tree,
    parent: &Node,
    slot: Slot,
    spec: &FileSpec,
) -> Result<(Option<Handle>, Stat)> {
    let upper = tree.writable()?;
    let is_local = tree.knows(parent, Facts::NAMES);
    let make = || process::act_as(spec.owner, upper.ours, || spec.make(slot, is_local));
    let handle = tree.caches.fds.opening(|| upper.in_dir(slot.dir, make))?;
    let place = handle.as_ref().map_or(slot.place(), Handle::place);
    let finish = || {
        let stat = upper.layer.stat(place)?;
        // A library's host may have a umask, and an unprivileged daemon cannot adopt a group.
        let mode_differs = spec.kind != FileType::Symlink && (stat.perm ^ spec.perm) & 0o777 != 0;
        let group_differs = stat.gid != spec.owner.gid && slot.dir.stat()?.perm & SETGID == 0;
        if !mode_differs && !group_differs {
            return Ok(stat);
        }
        let file = upper.layer.open(place, Access::Path)?;
        if group_differs {
            file.chown(None, Some(spec.owner.gid)).unless(&[Errno::PERM, Errno::INVAL])?;
        }
        if spec.kind != FileType::Symlink {
            file.chmod(stat.perm & 0o7000 | spec.perm & 0o777)?;
        }
        upper.layer.stat(place)
    };
    let stat = finish().inspect_err(|_| {
        upper.in_dir(slot.dir, || slot.dir.remove_tree(slot.name)).or_log("undo a creation");
    })?;
    Ok((handle, stat))
}

/// Makes a file in the workdir as it would have been made in `dir`.
fn create_temporary(
    tree: &Tree,
    dir: &Handle,
    Inherited { mut spec, default_acl }: Inherited<'_>,
    mark: impl FnOnce(&TempFile) -> Result<()>,
) -> Result<(TempFile, Stat)> {
    let upper = tree.writable()?;
    let (parent, is_dir) = (upper.layer.stat(dir.place())?, spec.kind == FileType::Directory);
    if parent.perm & SETGID != 0 {
        spec.owner = Owner { gid: parent.gid, ..spec.owner };
        spec.perm |= if is_dir { SETGID } else { 0 };
    }
    let temp = tree.caches.fds.opening(|| upper.temp_file(&spec))?;
    mark(&temp)?;
    upper.give_owner(&temp, &mut spec)?;
    if let Some(acl) = &default_acl {
        for name in [ACCESS_ACL].into_iter().chain(is_dir.then_some(DEFAULT_ACL)) {
            upper.set_xattr(&temp.handle, OsStr::new(name), acl, XattrFlags::empty())?;
        }
    }
    upper.give_mode(&temp, &spec, default_acl.is_some())?;
    let stat = upper.layer.stat(temp.handle.place())?;
    Ok((temp, stat))
}

/// Lets the node have `name`, if that starts with `.wh.`. The caller holds no lock of the node.
pub(super) fn prepare_for_marker_name(tree: &Tree, node: &Node, name: &OsStr) -> Result<()> {
    if !names::looks_like_whiteout(name) {
        return Ok(());
    }
    let _copy_up = node.lock_copy_up();
    tree.writable()?.mark_ordinary(&*tree.upper_handle(node)?)
}
