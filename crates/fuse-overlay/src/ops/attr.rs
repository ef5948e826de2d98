//! setattr, and the setuid and setgid bits that changes take away.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use super::{Caller, Need};
use crate::format::names::ACCESS_ACL;
use crate::format::{Override, time_key};
use crate::node::Node;
use crate::overlay::Overlay;
use crate::sys::{Access, Errno, FileType, Handle, Result, ResultExt, Stat, StatVfs};
use crate::sys::{TIME_NOW, TIME_UNCHANGED, Timespec};
use crate::upper::SETID;

const SETUID: u32 = 0o4000;
pub(super) const SETGID: u32 = 0o2000;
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

fn setid_to_clear(&Stat { perm, gid, .. }: &Stat, caller: &Caller) -> u32 {
    // Without group execute the bit grants nothing, and members of the group leave it alone.
    let keeps_setgid = perm & (SETGID | GROUP_EXECUTE) == SETGID && caller.keeps_setgid(gid);
    perm & if keeps_setgid { SETUID } else { SETID }
}

pub fn timespec(time: SystemTime) -> Timespec {
    let nanos = match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_nanos() as i128,
        Err(before) => -(before.duration().as_nanos() as i128),
    };
    Timespec {
        tv_sec: nanos.div_euclid(1_000_000_000) as _,
        tv_nsec: nanos.rem_euclid(1_000_000_000) as _,
    }
}

impl Overlay {
    pub fn setattr(&self, node: &Arc<Node>, change: &SetAttr, caller: &Caller) -> Result<Stat> {
        self.writable()?;
        match (change.size, node.kind) {
            (Some(_), FileType::Directory) => return Err(Errno::ISDIR),
            (Some(size), _) if !node.is_file() || i64::try_from(size).is_err() => {
                return Err(Errno::INVAL);
            }
            (_, FileType::Symlink) if change.perm.is_some() => return Err(Errno::OPNOTSUPP),
            _ => {}
        }
        let before = self.getattr(node)?;
        if change.is_empty()
            && before.perm & SETID != 0
            && !self.may_change(node, &before, caller)?
        {
            // The kernel lets anyone ask for this. Who writes through a descriptor that it could not
            // have opened loses the bits at that write, unless we are not going to see it.
            let unseen_writes = node.state().passed_through;
            return if unseen_writes { Err(Errno::PERM) } else { Ok(before) };
        }
        let copied = self.copy_up_if_lower(node, change.need())?;
        // A copy has its new size from the start.
        let rest = SetAttr { size: change.size.filter(|_| !copied), ..*change };
        let cleared = match !node.is_dir() && (change.is_chown() || change.clear_setid) {
            true => setid_to_clear(&before, caller),
            false => 0,
        };
        let changed = self.change_attributes(node, &rest, change.is_chown(), cleared);
        self.track_metadata(node);
        // The change is made, so this must not fail.
        changed.map(|()| self.getattr(node).unwrap_or_else(|_| change.applied_to(before, cleared)))
    }

    /// Whether the caller owns the file, or may be allowed to write to it.
    fn may_change(&self, node: &Arc<Node>, stat: &Stat, caller: &Caller) -> Result<bool> {
        if [0, stat.uid].contains(&caller.owner.uid) || stat.perm & 0o002 != 0 {
            return Ok(true);
        }
        let acl =
            || self.with_place(node, |layer, place| layer.xattr(place, OsStr::new(ACCESS_ACL)));
        Ok(stat.perm & 0o020 != 0 && (caller.keeps_setgid(stat.gid) || acl()?.is_some()))
    }

    fn change_attributes(
        &self,
        node: &Arc<Node>,
        change: &SetAttr,
        is_chown: bool,
        cleared: u32,
    ) -> Result<()> {
        // A time that the upper filesystem may clamp cannot be noted in advance.
        if change.mtime.is_some_and(|time| i32::try_from(time.tv_sec).is_err()) {
            self.copy_up(node, Need::Name)?;
        }
        let file = || self.upper_handle(node);
        if cleared != 0 && (!is_chown || change.size.is_some()) {
            self.set_perm(node, &*file()?, |perm| perm & !cleared)?;
        }
        if let Some(size) = change.size {
            self.upper_file(node, Access::Write)?.truncate(size)?;
            self.writeback().truncated(node.upper_id()?, size);
        }
        if is_chown {
            let uid = change.uid.map(|uid| self.ids.users.stored(uid));
            let gid = change.gid.map(|gid| self.ids.groups.stored(gid));
            self.set_owner(&*file()?, uid, gid, cleared)?;
        }
        if let Some(perm) = change.perm {
            self.set_perm(node, &*file()?, |_| perm & 0o7777)?;
        }
        if change.atime.or(change.mtime).is_some() {
            self.set_times(node, &*file()?, change.atime.unwrap_or(TIME_UNCHANGED), change.mtime)?;
        }
        Ok(())
    }

    /// Changes the override xattr. False if the upper has none, or this file cannot have one.
    fn edit_override(&self, file: &Handle, edit: impl FnOnce(&mut Override)) -> Result<bool> {
        let upper = self.writable()?;
        if upper.layer.owner_override.is_none() {
            return Ok(false);
        }
        let mut shown = Override::of(&upper.layer.stat(file.place())?);
        edit(&mut shown);
        let has_acl = upper.layer.stored_xattr(file.place(), OsStr::new(ACCESS_ACL))?.is_some();
        Ok(upper.set_override(file, shown, has_acl).unless(&[Errno::PERM])?.is_some())
    }

    /// Takes the setid bits `cleared` away, in the same step wherever they grant something.
    fn set_owner(
        &self,
        file: &Handle,
        uid: Option<u32>,
        gid: Option<u32>,
        cleared: u32,
    ) -> Result<()> {
        let _modes = self.upper_layer()?.lock_modes();
        let edit = |shown: &mut Override| {
            (shown.uid, shown.gid) = (uid.unwrap_or(shown.uid), gid.unwrap_or(shown.gid));
            shown.perm &= !cleared;
        };
        if self.edit_override(file, edit)? {
            return Ok(());
        }
        if cleared != 0 {
            // The upper filesystem's chown clears the bits, if it happens and they are effective.
            let perm = file.stat()?.perm;
            if self.ids.squashes() || cleared & SETGID != 0 && perm & GROUP_EXECUTE == 0 {
                file.chmod(perm & !cleared)?;
            }
        }
        match file.chown(uid, gid) {
            // The owner that is shown would not change in any case.
            Err(Errno::PERM | Errno::INVAL) if self.ids.squashes() => Ok(()),
            other => other,
        }
    }

    /// `perm` makes the new mode from the old one.
    pub(super) fn set_perm(
        &self,
        node: &Node,
        file: &Handle,
        perm: impl Fn(u32) -> u32,
    ) -> Result<()> {
        let modes = self.upper_layer()?.lock_modes();
        if !self.edit_override(file, |shown| shown.perm = perm(shown.perm))? {
            file.chmod(perm(file.stat()?.perm))?;
        }
        drop(modes);
        node.state().known_not_setid = false;
        Ok(())
    }

    fn set_times(
        &self,
        node: &Node,
        file: &Handle,
        atime: Timespec,
        mut mtime: Option<Timespec>,
    ) -> Result<()> {
        let unsettled = node.state().is_unsettled();
        let _gate = unsettled.then(|| node.gate.lock());
        if let Some(new) = mtime.as_mut().filter(|_| unsettled) {
            // Recovery leaves a file alone whose mtime it does not expect.
            if *new == TIME_NOW {
                *new = timespec(SystemTime::now());
            }
            let mtimes = [file.stat()?.mtime, *new].map(time_key);
            let expect = |note: &mut crate::format::Note| {
                if let Some(pending) =
                    note.pending.as_mut().filter(|p| p.mtimes.contains(&mtimes[0]))
                {
                    pending.mtimes = mtimes;
                }
            };
            self.writable()?.edit_note(file, expect)?;
        }
        let _times = node.directory().ok().map(|directory| directory.times.lock());
        file.set_times(atime, mtime.unwrap_or(TIME_UNCHANGED))
    }

    /// Clears what a change by an unprivileged caller clears. Returns whether there was any.
    pub fn clear_setid(&self, node: &Arc<Node>, caller: &Caller) -> Result<bool> {
        if node.state().known_not_setid {
            return Ok(false);
        }
        let stat = self.getattr(node)?;
        if stat.perm & SETID == 0 {
            node.state().known_not_setid = true;
            return Ok(false);
        }
        let cleared = setid_to_clear(&stat, caller);
        if cleared != 0 {
            self.set_perm(node, &*self.upper_handle(node)?, |perm| perm & !cleared)?;
            self.track_metadata(node);
        }
        Ok(cleared != 0)
    }

    pub fn read_link(&self, node: &Arc<Node>) -> Result<std::ffi::OsString> {
        match node.kind {
            FileType::Symlink => self.with_place(node, |layer, place| layer.read_link(place)),
            _ => Err(Errno::INVAL),
        }
    }

    pub fn statfs(&self) -> Result<StatVfs> {
        let top = self.upper_layer().ok().or_else(|| self.lowers.layers().next());
        top.ok_or(Errno::STALE)?.root.statvfs()
    }
}
