//! The attributes that an entry is to have: the real ones, but for those that the run has changed.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use layer::format::acl;
use layer::format::names::{self, ACCESS_ACL, CAPABILITY, DEFAULT_ACL};

use super::{Item, Merge, UpperEntry};
use crate::base::{Initial, XattrDigests};
use crate::lower::LowerEntry;
use crate::sys::process::{self, Owner};
use crate::sys::{FileType, Result, SETGID, Stat};

/// What an entry has that this user namespace cannot name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Unnamed<T> {
    #[default]
    Nothing,
    /// As the helper outside the namespace sees it.
    Known(T),
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    pub perm: u32,
    pub uid: u32,
    pub gid: u32,
    /// With the nameable entries of the ACLs.
    pub xattrs: BTreeMap<OsString, Vec<u8>>,
    /// `uid` only stands in for the owner.
    pub has_unnamed_owner: bool,
    pub unnamed_group: Unnamed<u32>,
    /// Of the access ACL, and of the default ACL.
    pub unnamed_entries: [Unnamed<Vec<[u8; 8]>>; 2],
    /// The run has chosen the owner or the group, so no other will do.
    pub needs_owner: bool,
    pub needs_xattrs: bool,
}

impl Wanted {
    pub const ACLS: [&str; 2] = [ACCESS_ACL, DEFAULT_ACL];

    fn of_upper(upper: &UpperEntry) -> Self {
        let (stat, xattrs) = (upper.stat, upper.xattrs.clone());
        let (needs_owner, needs_xattrs) = (true, !xattrs.is_empty());
        let Stat { perm, uid, gid, .. } = stat;
        Self { perm, uid, gid, xattrs, needs_owner, needs_xattrs, ..Self::default() }
    }

    pub fn digests(&self) -> XattrDigests {
        XattrDigests::of(&self.xattrs)
    }

    /// Whether the upper's entry has them all, as far as anybody could give them to it.
    pub fn is_met_by(&self, upper: &UpperEntry) -> bool {
        (self.perm, self.uid, self.gid) == (upper.stat.perm, upper.stat.uid, upper.stat.gid)
            && self.digests() == upper.digests
            && !matches!(self.unnamed_group, Unnamed::Known(_))
            && !self.unnamed_entries.iter().any(|it| matches!(it, Unnamed::Known(_)))
            && !(self.has_unnamed_owner && self.perm & crate::upper::SETID != 0)
    }

    fn set_acl(&mut self, name: &str, acl: Option<&Vec<u8>>) {
        match acl {
            Some(acl) => self.xattrs.insert(name.into(), acl.clone()),
            None => self.xattrs.remove(OsStr::new(name)),
        };
    }

    /// Takes from `upper` each attribute that differs from what the run started with.
    pub(super) fn changed_by(mut self, upper: &UpperEntry, initial: &Initial) -> Self {
        let (stat, before) = (&upper.stat, initial.xattrs.unwrap_or_else(|| self.digests()));
        if stat.perm != initial.perm {
            self.perm = stat.perm;
        }
        if stat.uid != initial.uid {
            (self.uid, self.has_unnamed_owner, self.needs_owner) = (stat.uid, false, true);
        }
        if stat.gid != initial.gid {
            (self.gid, self.unnamed_group, self.needs_owner) = (stat.gid, Unnamed::Nothing, true);
        }
        let acls = |it: XattrDigests| [it.access_acl, it.default_acl];
        for (at, name) in Self::ACLS.into_iter().enumerate() {
            if acls(upper.digests)[at] != acls(before)[at] {
                let acl = upper.xattrs.get(OsStr::new(name));
                self.set_acl(name, acl);
                if acl.is_none() {
                    self.unnamed_entries[at] = Unnamed::Nothing;
                }
            }
        }
        if upper.digests.others != before.others {
            self.xattrs.retain(|name, _| names::is_acl(name));
            let others = upper.xattrs.iter().filter(|(name, _)| !names::is_acl(name));
            self.xattrs.extend(others.map(|(name, value)| (name.clone(), value.clone())));
        }
        // A write takes capabilities away, also those that the copy never had.
        if !upper.xattrs.contains_key(OsStr::new(CAPABILITY)) {
            self.xattrs.remove(OsStr::new(CAPABILITY));
        }
        self.needs_xattrs = upper.digests != before;
        self
    }

    /// For an entry that the run has made in the upper directory `dir`, whose real directory has
    /// `real`. It gets from that one whatever it got from `dir`.
    fn inherited(upper: &UpperEntry, dir: &UpperEntry, real: &Self) -> Self {
        let (mut wanted, stat) = (Self::of_upper(upper), &upper.stat);
        let passes_group = dir.stat.perm & SETGID != 0;
        let given_group = if passes_group { dir.stat.gid } else { Owner::current().gid };
        if real.perm & SETGID != 0 && stat.gid == given_group {
            (wanted.gid, wanted.unnamed_group) = (real.gid, real.unnamed_group.clone());
            wanted.needs_owner = stat.uid != Owner::current().uid;
            wanted.perm |= if stat.is_dir() && !passes_group { SETGID } else { 0 };
        }
        let [given, due] = [&dir.xattrs, &real.xattrs].map(|it| it.get(OsStr::new(DEFAULT_ACL)));
        let unnamed = &real.unnamed_entries[1];
        if stat.kind == FileType::Symlink || given == due && *unnamed == Unnamed::Nothing {
            return wanted;
        }
        let own = Self::ACLS.map(|name| upper.xattrs.get(OsStr::new(name)));
        let beyond_mode =
            |it: Option<&Vec<u8>>| it.map(|it| acl::beyond_mode(it)).unwrap_or_default();
        if beyond_mode(own[0]) == beyond_mode(given) {
            wanted.set_acl(ACCESS_ACL, due);
            wanted.unnamed_entries[0] = unnamed.clone();
            if let Some(due) = due.filter(|_| given != due) {
                wanted.perm &= acl::mode_bits(due) | 0o7000;
            }
        }
        if stat.is_dir() && own[1] == given {
            wanted.set_acl(DEFAULT_ACL, due);
            wanted.unnamed_entries[1] = unnamed.clone();
        }
        wanted
    }
}

impl Merge<'_> {
    /// The attributes that a real entry has now.
    pub fn attributes_of(&self, real: &LowerEntry) -> Result<Wanted> {
        let stat = &real.stat;
        real.lower.with_place(|layer, place| {
            let (perm, uid, gid, xattrs) = (stat.perm, stat.uid, stat.gid, layer.xattrs(place)?);
            let mut found = Wanted { perm, uid, gid, xattrs, ..Wanted::default() };
            if let Some(ids) = layer.stand_in {
                let stored = place.stat()?;
                let stands_in =
                    |stored, shown, unmapped, stand_in| stored == unmapped && shown == stand_in;
                found.has_unnamed_owner =
                    stands_in(stored.uid, uid, ids.unmapped.uid, ids.shown.uid);
                if stands_in(stored.gid, gid, ids.unmapped.gid, ids.shown.gid) {
                    let group = self.outside.map(|it| it.group(place)).transpose()?;
                    found.unnamed_group = group.map_or(Unnamed::Unknown, Unnamed::Known);
                }
            }
            for (name, unnamed) in Wanted::ACLS.into_iter().zip(&mut found.unnamed_entries) {
                let Some(value) = found.xattrs.get_mut(OsStr::new(name)) else { continue };
                let shown = std::mem::replace(value, acl::nameable(value));
                if shown != *value {
                    let whole = self.outside.map(|it| it.acl(place, name)).transpose()?;
                    let entries = whole.map(|whole| acl::unnameable(&shown, &whole));
                    *unnamed = entries.map_or(Unnamed::Unknown, Unnamed::Known);
                }
            }
            Ok(found)
        })
    }

    /// The attributes with which the run got the real entry of `item`, as it now has `upper`.
    pub fn initial(&self, item: &Item, upper: &UpperEntry) -> Option<Initial> {
        let record = item.base.record.filter(|record| record.lower.is_some());
        let mut initial = match (record, &item.real) {
            (Some(record), _) => record.initial,
            (None, real) => {
                let mut initial = Initial::of(&real.as_ref()?.stat, None);
                // A copy that an ordinary user makes is theirs.
                let ours = Owner::current();
                if ours.uid != 0 && upper.stat.uid == ours.uid {
                    initial.uid = ours.uid;
                }
                if ours.uid != 0 && upper.stat.gid == ours.gid && !process::is_in_group(initial.gid)
                {
                    initial.gid = ours.gid;
                }
                initial
            }
        };
        if initial.xattrs.is_none() && !self.upper_has_xattrs {
            initial.xattrs = Some(upper.digests);
        }
        Some(initial)
    }

    /// For the upper entry of `item`, which is derived from the real entry of `source`, if any.
    pub(super) fn wanted(&self, item: &Item, source: &Item) -> Result<Option<Wanted>> {
        let Some(upper) = &item.upper else { return Ok(None) };
        let real = source.real.as_ref().filter(|real| real.stat.kind == upper.stat.kind);
        if let Some((real, initial)) = real.zip(self.initial(source, upper)) {
            return Ok(Some(self.attributes_of(real)?.changed_by(upper, &initial)));
        }
        let parent = item.parent.map(|at| &self.items[at]);
        Ok(Some(match parent.and_then(|it| it.upper.as_ref().zip(it.wanted.as_ref())) {
            Some((dir, real)) => Wanted::inherited(upper, dir, real),
            None => Wanted::of_upper(upper),
        }))
    }
}
