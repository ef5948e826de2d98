//! setattr, and the setuid and setgid bits that changes take away.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::SystemTime;

use layer::format::Override;
use layer::format::names::ACCESS_ACL;

use super::metacopy::delay_filling;
use super::need::CopyUp;
use super::{Caller, Need};
use crate::node::Node;
use crate::overlay::Overlay;
use crate::sys::{
    Access, Errno, FileType, Handle, Result, ResultExt, SETGID, SETUID, Stat, StatVfs, TIME_NOW,
    TIME_UNCHANGED, Timespec, timespec,
};
use crate::tree::{Changing, Tree};
use crate::upper::SETID;

const GROUP_EXECUTE: u32 = 0o010;

/// With no field set, this is `chown(-1, -1)`, which is also how the kernel asks for the setid
/// bits to be cleared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SetAttr {
    pub perm: Option<u32>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub size: Option<u64>,
    /// May be `TIME_NOW`.
    pub atime: Option<Timespec>,
    pub mtime: Option<Timespec>,
    /// The caller lacks CAP_FSETID.
    pub clear_setid: bool,
}

impl SetAttr {
    pub fn need(&self) -> Need {
        self.size.map_or(Need::Attributes, Need::Truncate)
    }

    fn is_chown(&self) -> bool {
        self.uid.or(self.gid).is_some() || self.is_empty()
    }

    fn is_empty(&self) -> bool {
        Self { clear_setid: false, ..*self } == Self::default()
    }

    /// What a file with attributes `old` has after this change, as far as that can be told.
    fn applied_to(&self, old: Stat, cleared: u32) -> Stat {
        let now = timespec(SystemTime::now());
        let time = |new: Option<Timespec>| new.map(|new| if new == TIME_NOW { now } else { new });
        Stat {
            perm: self.perm.map_or(old.perm & !cleared, |perm| perm & 0o7777),
            uid: self.uid.unwrap_or(old.uid),
            gid: self.gid.unwrap_or(old.gid),
            size: self.size.unwrap_or(old.size),
            atime: time(self.atime).unwrap_or(old.atime),
            mtime: time(self.mtime).or(self.size.map(|_| now)).unwrap_or(old.mtime),
            ctime: now,
            ..old
        }
    }
}

/// Where an upper file has its owner and mode.
#[derive(PartialEq, Eq)]
enum OwnerKept {
    InInode,
    InXattr,
}

fn setid_to_clear(stat @ &Stat { perm, .. }: &Stat, caller: &Caller) -> u32 {
    // Without group execute the bit gives no privilege, and members of the group leave it alone.
    let keeps_setgid = perm & (SETGID | GROUP_EXECUTE) == SETGID && caller.keeps_setgid(stat);
    perm & if keeps_setgid { SETUID } else { SETID }
}

impl Overlay {
    pub fn setattr(&self, node: &Arc<Node>, change: &SetAttr, caller: &Caller) -> Result<Stat> {
        self.tree.writable()?;
        match (change.size, node.kind) {
            (Some(_), FileType::Directory) => return Err(Errno::ISDIR),
            (Some(size), _) if !node.is_file() || i64::try_from(size).is_err() => {
                return Err(Errno::INVAL);
            }
            (_, FileType::Symlink) if change.perm.is_some() => return Err(Errno::OPNOTSUPP),
            _ => {}
        }
        let before = self.tree.rough_attributes(node)?;
        if change.is_empty()
            && before.perm & SETID != 0
            && !may_change(&self.tree, node, &before, caller)?
        {
            // The kernel lets anyone ask for this. If the caller then writes through a descriptor
            // that it was handed, the write clears the bits. A passthrough write would not.
            let unseen_writes = node.state().was_passed_through();
            return if unseen_writes { Err(Errno::PERM) } else { Ok(before) };
        }
        let copied = self.copy_up_if_lower(node, change.need())? == CopyUp::Copied;
        if change.mtime.is_some() {
            self.before_change(node, true)?;
        }
        // A copy has its new size from the start.
        let rest = SetAttr { size: change.size.filter(|_| !copied), ..*change };
        let cleared = match !node.is_dir() && (change.is_chown() || change.clear_setid) {
            true => setid_to_clear(&before, caller),
            false => 0,
        };
        let changed = self.change_attributes(node, &rest, change.is_chown(), cleared);
        self.durability.track_metadata(node);
        if changed.is_ok() && change.size.is_some() {
            self.durability.fsync_if_synchronous(node)?;
        }
        // The change is made, so this must not fail.
        changed.map(|()| {
            self.tree.getattr(node).unwrap_or_else(|_| change.applied_to(before, cleared))
        })
    }

    fn change_attributes(
        &self,
        node: &Arc<Node>,
        change: &SetAttr,
        is_chown: bool,
        cleared: u32,
    ) -> Result<()> {
        let file = || self.tree.upper_handle(node).map(Changing::attributes_only);
        let filling = delay_filling(node);
        let resizing = change.size.map(|size| (size, self.quota.begin_change(node)));
        if cleared != 0 && (!is_chown || change.size.is_some()) {
            set_perm(&self.tree, node, &*file()?, Perm::Without(cleared))?;
        }
        if let Some((size, mut room)) = resizing {
            let file = self.tree.upper_file(node, Access::Write)?;
            room.reserve_size(&file, size)?;
            file.truncate(size)?;
            self.durability.track_truncation(node.upper_id()?, size);
        }
        if is_chown {
            let uid = change.uid.map(|uid| self.tree.ids.users.stored(uid));
            let gid = change.gid.map(|gid| self.tree.ids.groups.stored(gid));
            set_owner(&self.tree, &*file()?, uid, gid, cleared)?;
        }
        if let Some(perm) = change.perm {
            set_perm(&self.tree, node, &*file()?, Perm::To(perm & 0o7777))?;
            self.tree.close_if_program(node, perm);
        }
        drop(filling);
        if change.atime.or(change.mtime).is_some() {
            self.set_times(node, change.atime.unwrap_or(TIME_UNCHANGED), change.mtime)?;
        }
        Ok(())
    }

    fn set_times(&self, node: &Arc<Node>, atime: Timespec, mtime: Option<Timespec>) -> Result<()> {
        let file = self.tree.upper_handle(node)?.attributes_only();
        let (mtime, _copy_up) = match mtime {
            Some(mtime) => self.durability.begin_set_mtime(node, &file, mtime)?,
            None => (TIME_UNCHANGED, delay_filling(node)),
        };
        let _times = node.directory().ok().map(|directory| directory.lock_times());
        file.set_times(atime, mtime)
    }

    /// Clears the bits that a write by an unprivileged caller clears, and returns them.
    pub fn clear_setid(&self, node: &Arc<Node>, caller: &Caller) -> Result<u32> {
        if node.state().is_known_not_setid() {
            return Ok(0);
        }
        let stat = self.tree.getattr(node)?;
        if stat.perm & SETID == 0 {
            node.state().seen_without_setid();
            return Ok(0);
        }
        let cleared = setid_to_clear(&stat, caller);
        if cleared != 0 {
            self.before_change(node, false)?;
            set_perm(&self.tree, node, &*self.tree.upper_handle(node)?, Perm::Without(cleared))?;
            self.durability.track_metadata(node);
        }
        Ok(cleared)
    }
}

/// Whether a change of data for which the kernel does not tell us may have setid bits to clear.
pub fn loses_setid(tree: &Tree, node: &Arc<Node>, caller: &Caller) -> bool {
    let is_known_plain = node.state().is_known_not_setid();
    let is_plain = is_known_plain || tree.getattr(node).is_ok_and(|stat| stat.perm & SETID == 0);
    !is_plain && !caller.is_root()
}

/// Whether the caller owns the file, or may be allowed to write to it.
fn may_change(tree: &Tree, node: &Arc<Node>, stat: &Stat, caller: &Caller) -> Result<bool> {
    if caller.ids().is_some_and(|ids| [0, stat.uid].contains(&ids.uid)) || stat.perm & 0o002 != 0 {
        return Ok(true);
    }
    let acl = || tree.with_place(node, |layer, place| layer.xattr(place, OsStr::new(ACCESS_ACL)));
    Ok(stat.perm & 0o020 != 0 && (caller.keeps_setgid(stat) || acl()?.is_some()))
}

/// Changes the override xattr, if the file keeps its owner and mode in one. The caller holds the
/// upper layer's modes.
fn edit_override(
    tree: &Tree,
    file: &Handle,
    edit: impl FnOnce(&mut Override),
) -> Result<OwnerKept> {
    let upper = tree.writable()?;
    if upper.layer.owner_override.is_none() {
        return Ok(OwnerKept::InInode);
    }
    let mut shown = Override::of(&upper.layer.stat(file.place())?);
    edit(&mut shown);
    if !upper.layer.would_believe(file.place(), shown)? {
        let file = file.place().describe();
        log::warn!("{file:?} is not ours alone, so this change needs xattr_permissions=2");
        return Err(Errno::PERM);
    }
    let has_acl = upper.layer.stored_xattr(file.place(), OsStr::new(ACCESS_ACL))?.is_some();
    let set = upper.set_override(file, shown, has_acl).unless(&[Errno::PERM])?;
    Ok(set.map_or(OwnerKept::InInode, |()| OwnerKept::InXattr))
}

/// Also clears the setid bits `cleared`, in the same step if they give any privilege.
fn set_owner(
    tree: &Tree,
    file: &Handle,
    uid: Option<u32>,
    gid: Option<u32>,
    cleared: u32,
) -> Result<()> {
    let _modes = tree.upper_layer()?.lock_modes();
    let edit = |shown: &mut Override| {
        (shown.uid, shown.gid) = (uid.unwrap_or(shown.uid), gid.unwrap_or(shown.gid));
        shown.perm &= !cleared;
    };
    if edit_override(tree, file, edit)? == OwnerKept::InXattr {
        return Ok(());
    }
    if cleared != 0 {
        // The upper filesystem's chown clears the bits, if it happens and they are effective.
        let perm = file.stat()?.perm;
        if tree.ids.squashes() || cleared & SETGID != 0 && perm & GROUP_EXECUTE == 0 {
            file.chmod(perm & !cleared)?;
        }
    }
    match file.chown(uid, gid) {
        // The owner that is shown would not change in any case.
        Err(Errno::PERM | Errno::INVAL) if tree.ids.squashes() => Ok(()),
        other => other,
    }
}

#[derive(Clone, Copy)]
pub enum Perm {
    To(u32),
    /// The present mode, less these bits.
    Without(u32),
}

pub fn set_perm(tree: &Tree, node: &Node, file: &Handle, perm: Perm) -> Result<()> {
    let modes = tree.upper_layer()?.lock_modes();
    let edit = |shown: &mut Override| match perm {
        Perm::To(perm) => shown.perm = perm,
        Perm::Without(cleared) => shown.perm &= !cleared,
    };
    match (edit_override(tree, file, edit)?, perm) {
        (OwnerKept::InXattr, _) => {}
        (OwnerKept::InInode, Perm::To(perm)) => file.chmod(perm)?,
        (OwnerKept::InInode, Perm::Without(cleared)) => file.chmod(file.stat()?.perm & !cleared)?,
    }
    drop(modes);
    node.state().mode_changed();
    Ok(())
}

pub fn read_link(tree: &Tree, node: &Arc<Node>) -> Result<std::ffi::OsString> {
    match node.kind {
        FileType::Symlink => {
            let target = tree.with_place(node, |layer, place| layer.read_link(place));
            // The kernel may cut a new target to the length of the old one.
            tree.confirm_name(node).and(target)
        }
        _ => Err(Errno::INVAL),
    }
}

pub fn statfs(Overlay { tree, quota, .. }: &Overlay) -> Result<StatVfs> {
    let mut disk = match tree.upper_layer() {
        Ok(upper) => upper.root.statvfs()?,
        Err(_) => tree.layers.lowers.roots()[0].statvfs()?,
    };
    quota.limit(&mut disk).map(|()| disk)
}
