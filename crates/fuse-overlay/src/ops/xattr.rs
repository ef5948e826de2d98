//! Extended attributes and ACLs. Markers can be neither seen nor set from inside the mount.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::sync::Arc;

use layer::format::acl;
use layer::format::names::{self, ACCESS_ACL, CAPABILITY};

use super::attr::{Perm, SetAttr, set_perm};
use super::metacopy::delay_filling;
use super::{Caller, Need};
use crate::node::{Facts, Node};
use crate::options::Options;
use crate::overlay::Overlay;
use crate::sys::{Errno, Result, SETGID, XattrFlags};
use crate::tree::Tree;

/// Where a mount squashes owners, root sets this to `UID:GID` in place of a chown that its user
/// namespace would refuse. An id that is left out stays. The xattr cannot be read.
pub const OWNER_XATTR: &str = "system.tricklefs.owner";

fn owner_change(value: &[u8]) -> Option<SetAttr> {
    let (uid, gid) = str::from_utf8(value).ok()?.split_once(':')?;
    let id = |text: &str| match text {
        "" => Some(None),
        _ => text.parse().ok().filter(|&id| id != u32::MAX).map(Some),
    };
    Some(SetAttr { uid: id(uid)?, gid: id(gid)?, ..SetAttr::default() })
}

impl Overlay {
    pub fn get_xattr(&self, node: &Arc<Node>, name: &OsStr) -> Result<Vec<u8>> {
        check_supported(&self.options, name)?;
        if name == CAPABILITY && self.tree.knows(node, Facts::NO_CAPABILITY) {
            return Err(Errno::NODATA);
        }
        let stored = self.tree.with_place(node, |layer, place| {
            let mut value = layer.xattr(place, name)?;
            // Under an override, the stored ACL keeps the daemon's own access.
            if let Some(acl) =
                value.as_mut().filter(|_| name == ACCESS_ACL && layer.owner_override.is_some())
            {
                acl::set_owner_bits(acl, layer.stat(place)?.perm);
            }
            Ok(value)
        })?;
        // Only who may read a file may read these, and a lower file may have been replaced.
        if stored.is_some() && name.as_encoded_bytes().starts_with(b"user.") && !node.is_upper() {
            self.tree.getattr(node)?;
        }
        Ok(self.tree.ids.shown_xattr(name, stored.ok_or(Errno::NODATA)?))
    }

    pub fn list_xattrs(&self, node: &Arc<Node>, caller: &Caller) -> Result<Vec<OsString>> {
        if !self.options.xattrs {
            return Err(Errno::OPNOTSUPP);
        }
        let mut names = self.tree.with_place(node, |layer, place| layer.xattr_names(place))?;
        names.retain(|name| {
            let privileged = name.as_encoded_bytes().starts_with(b"trusted.");
            check_supported(&self.options, name).is_ok() && (!privileged || caller.is_root())
        });
        Ok(names)
    }

    /// The name to store `name` under, if it may be changed at all.
    fn changeable<'a>(&self, name: &'a OsStr) -> Result<Cow<'a, OsStr>> {
        let upper = self.tree.writable()?;
        check_supported(&self.options, name)?;
        upper.abilities.markers.ok_or(Errno::OPNOTSUPP)?;
        names::stored_xattr(name, upper.layer.owner_override).ok_or(Errno::PERM)
    }

    pub fn set_xattr(
        &self,
        node: &Arc<Node>,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
        caller: &Caller,
    ) -> Result<()> {
        if name == OWNER_XATTR && self.tree.ids.squashes() && caller.is_root() {
            return self.setattr(node, &owner_change(value).ok_or(Errno::INVAL)?, caller).map(drop);
        }
        let (upper, stored) = (self.tree.writable()?, self.changeable(name)?);
        if !flags.is_empty() && !node.is_upper() {
            match has_xattr(&self.tree, node, name)? {
                true if flags.contains(XattrFlags::CREATE) => return Err(Errno::EXIST),
                false if flags.contains(XattrFlags::REPLACE) => return Err(Errno::NODATA),
                _ => {}
            }
        }
        self.copy_up(node, Need::Attributes)?;
        let mut change = self.quota.begin_change(node);
        change.reserve_metadata()?;
        let _filling = delay_filling(node);
        let file = self.tree.upper_handle(node)?;
        let sets_mode = name == ACCESS_ACL && !value.is_empty();
        let before = sets_mode.then(|| self.tree.getattr(node)).transpose()?;
        let on_disk = self.tree.ids.stored_xattr(name, value.to_vec());
        upper.set_xattr(&file, &stored, &on_disk, flags)?;
        self.durability.track_metadata(node);
        let Some(before) = before else { return Ok(()) };
        self.tree.close_if_program(node, acl::mode_bits(value));
        // The upper filesystem has judged the setgid bit by our groups, not by the caller's.
        let loses_setgid = before.perm & SETGID != 0 && !caller.keeps_setgid(&before);
        if loses_setgid || upper.layer.owner_override.is_some() {
            let special = before.perm & 0o7000 & if loses_setgid { !SETGID } else { !0 };
            set_perm(&self.tree, node, &file, Perm::To(special | acl::mode_bits(value)))?;
        }
        Ok(())
    }

    /// Calls `found` once it is known that there is an xattr to remove.
    pub fn remove_xattr(&self, node: &Arc<Node>, name: &OsStr, found: impl FnOnce()) -> Result<()> {
        self.tree.writable()?;
        check_supported(&self.options, name)?;
        if !has_xattr(&self.tree, node, name)? {
            // Removing an ACL that is not there succeeds.
            return if names::is_acl(name) { Ok(()) } else { Err(Errno::NODATA) };
        }
        found();
        let stored = self.changeable(name)?;
        self.copy_up(node, Need::Attributes)?;
        let (_change, _filling) = (self.quota.begin_change(node), delay_filling(node));
        self.tree.writable()?.remove_xattr(&*self.tree.upper_handle(node)?, &stored)?;
        self.durability.track_metadata(node);
        Ok(())
    }
}

/// Spares a lower file the copy-up for a change that is bound to fail.
fn has_xattr(tree: &Tree, node: &Arc<Node>, name: &OsStr) -> Result<bool> {
    Ok(tree.with_place(node, |layer, place| layer.xattr(place, name))?.is_some())
}

fn check_supported(options: &Options, name: &OsStr) -> Result<()> {
    let supported = options.xattrs && (options.acl || !names::is_acl(name));
    if supported { Ok(()) } else { Err(Errno::OPNOTSUPP) }
}
