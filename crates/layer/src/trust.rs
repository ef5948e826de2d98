//! How far an owner, mode or privilege that a layer records in an xattr is believed.
//!
//! Whoever may write to a file can set its `user.` xattrs, so an override is worth no more than the
//! real owner's word. docs/reference/security.md has the rule.

use host::fs::{FileType, Result, STICKY, Stat};
use host::process::Owner;

use crate::format::{Override, OwnerOverride, acl};

/// What a mount knows that bears on the overrides in its layers.
#[derive(Clone, Copy, Debug)]
pub struct OverrideTrust {
    /// The mount has `xattr_permissions`, which vouches for all of them.
    vouched_for: bool,
    ours: u32,
    /// In a user namespace, what `stat` shows for any owner outside it.
    unmapped: Option<u32>,
}

/// Each level believes all that the ones before it do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TrustLevel {
    /// Somebody could record the right to read what they may only write.
    Nothing,
    /// The permission bits, which the real owner could have set too.
    Mode,
    /// Also the owner and the group.
    Owner,
    /// Also setid bits, devices, and xattrs such as capabilities.
    Privileges,
}

impl OverrideTrust {
    pub fn new(vouched_for: bool, overflow: Owner) -> Self {
        let unmapped = host::ids::in_user_namespace().then_some(overflow.uid);
        Self { vouched_for, ours: Owner::current().uid, unmapped }
    }

    /// `real` is the file as it is on the disk, and `read_acl` gives its access ACL.
    pub fn trust_level(
        &self,
        kept_in: OwnerOverride,
        real: &Stat,
        read_acl: impl FnOnce() -> Result<Option<Vec<u8>>>,
    ) -> Result<TrustLevel> {
        if self.vouched_for || !kept_in.xattr().as_encoded_bytes().starts_with(b"user.") {
            return Ok(TrustLevel::Privileges);
        }
        // With an ACL the group's bits are its mask. A sticky directory's xattrs are its owner's.
        let owner_only = real.is_dir() && real.perm & STICKY != 0;
        let writers = if owner_only { 0 } else { real.perm & 0o022 };
        let is_ours = [0, self.ours].contains(&real.uid);
        let acl = if writers & 0o020 != 0 { read_acl()?.unwrap_or_default() } else { Vec::new() };
        let mut rights = acl::masked_rights(&acl).chain([real.perm >> 3, real.perm]);
        let to_see = if real.is_dir() { 0o5 } else { 0o4 };
        Ok(if writers != 0 && rights.any(|bits| bits & 0o2 != 0 && bits & to_see != to_see) {
            TrustLevel::Nothing
        } else if is_ours && writers == 0 {
            TrustLevel::Privileges
        } else if is_ours || self.unmapped == Some(real.uid) {
            TrustLevel::Owner
        } else {
            TrustLevel::Mode
        })
    }
}

impl TrustLevel {
    /// What is left of `claimed`. `actual` has the owner that is shown without one.
    pub fn limit(self, mut claimed: Override, actual: &Stat) -> Override {
        if self < Self::Privileges {
            // On a directory these bits give nobody anything.
            claimed.perm &= if actual.is_dir() && self == Self::Owner { 0o7777 } else { 0o1777 };
            if matches!(claimed.kind, FileType::BlockDevice | FileType::CharacterDevice) {
                (claimed.kind, claimed.rdev) = (actual.kind, actual.rdev);
            }
        }
        if self < Self::Owner {
            (claimed.uid, claimed.gid) = (actual.uid, actual.gid);
        }
        if self < Self::Mode { Override::of(actual) } else { claimed }
    }
}
