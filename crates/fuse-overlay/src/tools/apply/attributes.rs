//! Giving a real entry its attributes, and telling the user of those that it could not be given.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use host::{Result, bail};
use layer::Layer;
use layer::format::{Override, acl, names};

use crate::sys::process::{self, Owner};
use crate::sys::{self, Errno, FileType, Handle, ResultExt, SETGID, SETUID, XattrFlags};
use crate::tools::Outside;
use crate::tools::merge::{Action, Item, Merge, Unnamed, Wanted};

const REFUSED: [Errno; 5] =
    [Errno::PERM, Errno::INVAL, Errno::OPNOTSUPP, Errno::ACCESS, Errno::OVERFLOW];

/// What one entry could not be given.
#[derive(Clone, Copy, Default)]
pub struct Lost {
    owner: bool,
    group: bool,
    acl: bool,
    xattrs: bool,
    mode: bool,
}

impl Lost {
    /// What nobody in this user namespace could give.
    pub fn of(wanted: &Wanted) -> Self {
        let group = wanted.unnamed_group == Unnamed::Unknown;
        let acl = wanted.unnamed_entries.contains(&Unnamed::Unknown);
        Self { owner: wanted.has_unnamed_owner, group, acl, ..Self::default() }
    }

    /// Fails if the run itself has chosen something that is lost.
    pub fn tolerate(self, wanted: &Wanted, path: &Path) -> Result<Self> {
        let is_named = !wanted.has_unnamed_owner && wanted.unnamed_group == Unnamed::Nothing;
        if self.mode
            || self.xattrs && wanted.needs_xattrs
            || (self.owner || self.group) && wanted.needs_owner && is_named
        {
            bail!(Unsupported,
                "the lower layer cannot take the owner, mode or xattrs of {path:?}";
                "run as root, or keep the lower on a filesystem like the upper's");
        }
        Ok(self)
    }
}

/// Runs a call that needs write access to the entry.
pub type WithAccess<'a> = &'a dyn Fn(&dyn Fn() -> sys::Result<()>) -> sys::Result<()>;

/// Gives `file`, an entry of `layer` of the type `kind`, all that it lacks of `wanted`.
pub fn set_attributes(
    layer: &Layer,
    (file, kind, rdev): (&Handle, FileType, u64),
    wanted: &Wanted,
    outside: Option<&Outside>,
    with_access: WithAccess,
) -> sys::Result<Lost> {
    let (mut lost, mut perm, stored) = (Lost::of(wanted), wanted.perm, file.stat()?);
    let is_refused = |outcome: sys::Result<()>| Ok(outcome.unless(&REFUSED)?.is_none());
    if layer.owner_override.is_none() {
        match (&wanted.unnamed_group, outside) {
            (&Unnamed::Known(gid), Some(outside)) => {
                lost.group = is_refused(outside.set_group(file.place(), gid))?
            }
            (Unnamed::Nothing, _) if stored.gid != wanted.gid => {
                lost.group = is_refused(file.chown(None, Some(wanted.gid)))?;
            }
            _ => {}
        }
        if stored.uid != wanted.uid && !lost.owner {
            lost.owner = is_refused(file.chown(Some(wanted.uid), None))?;
        }
        if kind != FileType::Directory {
            perm &= !((SETUID * u32::from(lost.owner)) | (SETGID * u32::from(lost.group)));
        }
    }
    let present = layer.xattrs(file.place())?;
    if [&present, &wanted.xattrs].iter().any(|it| it.contains_key(OsStr::new(names::UNLISTED))) {
        return Err(Errno::TOOBIG);
    }
    let unwanted = present.keys().filter(|name| !wanted.xattrs.contains_key(*name));
    for name in unwanted.chain(wanted.xattrs.keys()) {
        let now = present
            .get(name)
            .map(|it| if names::is_acl(name) { acl::nameable(it) } else { it.clone() });
        let value = wanted.xattrs.get(name);
        let Some(stored) =
            names::stored_xattr(name, layer.owner_override).filter(|_| now.as_ref() != value)
        else {
            continue;
        };
        let set = || match value {
            Some(value) => file.set_xattr(&stored, value, XattrFlags::empty()),
            None => file.remove_xattr(&stored),
        };
        if is_refused(with_access(&set))? {
            lost.xattrs = true;
            if let Some(acl) = value.filter(|_| name == names::ACCESS_ACL) {
                perm = acl::mode_without(acl, perm);
            }
        }
    }
    for (name, entries) in Wanted::ACLS.into_iter().zip(&wanted.unnamed_entries) {
        if let (Unnamed::Known(entries), Some(outside)) = (entries, outside) {
            let add = || {
                let acl = acl::with_entries(&outside.acl(file.place(), name)?, perm, entries);
                outside.set_acl(file.place(), name, &acl)
            };
            lost.acl |= is_refused(add())?;
        }
    }
    if let Some(mode) = layer.owner_override {
        let shown = Override { uid: wanted.uid, gid: wanted.gid, perm, kind, rdev }.encode();
        with_access(&|| file.set_xattr(mode.xattr(), &shown, XattrFlags::empty()))?;
        // The ACL's mask is the real mode's group bits, and the kernel checks against that.
        if wanted.xattrs.contains_key(OsStr::new(names::ACCESS_ACL)) {
            file.chmod(perm & 0o777 | if kind == FileType::Directory { 0o700 } else { 0o600 })?;
        }
    } else if kind != FileType::Symlink && file.stat()?.perm != perm {
        lost.mode = is_refused(file.chmod(perm))? || (file.stat()?.perm ^ perm) & !SETGID != 0;
    }
    Ok(lost)
}

/// The entries that lose something, for each kind of loss.
#[derive(Default)]
pub struct Losses([Vec<PathBuf>; 5]);

impl Losses {
    const WORDS: [&str; 5] = [
        "the owner of {} cannot be kept, so it is yours now; chown afterwards",
        "the group of {} cannot be kept, so it has your own; chgrp afterwards",
        "some ACL entries of {} cannot be kept; setfacl afterwards",
        "some xattrs of {} cannot be kept",
        "the other hard links of {} keep the old version, as they did in the run",
    ];

    pub fn add(&mut self, path: &Path, lost: Lost) {
        let kinds = self.0.iter_mut().zip([lost.owner, lost.group, lost.acl, lost.xattrs]);
        kinds.filter(|(_, is_lost)| *is_lost).for_each(|(paths, _)| paths.push(path.into()));
    }

    pub fn add_parted_link(&mut self, path: &Path) {
        self.0[4].push(path.into());
    }

    /// The losses that can be told without trying.
    pub fn foreseen(merge: &Merge) -> Self {
        let (mut losses, is_privileged) = (Self::default(), process::may_give_away_files());
        let is_new = |item: &&Item| {
            matches!(item.action, Action::Write | Action::MakeDir) && merge.is_due(item)
        };
        for item in merge.items.iter().filter(is_new) {
            let Some((wanted, upper)) = item.wanted.as_ref().zip(item.upper_stat()) else {
                continue;
            };
            let mut lost = Lost::of(wanted);
            lost.owner |=
                !is_privileged && ![upper.uid, Owner::current().uid].contains(&wanted.uid);
            lost.group |=
                !is_privileged && wanted.gid != upper.gid && !process::is_in_group(wanted.gid);
            losses.add(&item.path, lost);
        }
        losses
    }

    pub fn warn(&self) {
        for (paths, words) in self.0.iter().zip(Self::WORDS) {
            let subject = match &paths[..] {
                [] => continue,
                [path] => format!("{path:?}"),
                [first, others @ ..] => format!("{first:?} and {} more", others.len()),
            };
            log::warn!("{}", words.replacen("{}", &subject, 1));
        }
    }
}
