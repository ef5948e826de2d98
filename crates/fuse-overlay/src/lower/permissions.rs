//! The kernel checks access against the attributes that it has cached, and the daemon opens a
//! lower entry later, by name. What it opens must not be more private than what was checked.

use layer::format::digest;
use layer::{Layer, LayerPlace};

use crate::sys::{Errno, FileType, Result, Stat};

/// Who could use a lower entry when it was looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Permissions {
    kind: FileType,
    perm: u16,
    uid: u32,
    gid: u32,
}

impl Permissions {
    pub fn of(stat: &Stat) -> Self {
        Self { kind: stat.kind, perm: stat.perm as u16, uid: stat.uid, gid: stat.gid }
    }

    pub fn key(self) -> u32 {
        digest(&[self.perm.into(), self.uid.into(), self.gid.into()]) as u32
    }

    pub fn put_on(self, stat: Stat) -> Stat {
        Stat { kind: self.kind, perm: self.perm.into(), uid: self.uid, gid: self.gid, ..stat }
    }

    /// Whether an ACL could have let somebody read whom the mode alone keeps out.
    pub fn may_rest_on_acl(self) -> bool {
        self.perm & 0o044 == 0o040
    }

    /// ESTALE unless a directory that has just been opened is as it was, or open to all.
    pub fn confirm_dir(self, layer: &Layer, place: LayerPlace<'_>) -> Result<()> {
        let now = layer.stat(place)?;
        if Self::of(&now) == self || is_public(layer, place, &now)? {
            return Ok(());
        }
        let path = place.describe();
        log::warn!(
            "the permissions of {path:?} have changed under the mount; run `tricklefs refresh`"
        );
        Err(Errno::STALE)
    }
}

/// Whether anybody may read the entry at `place`, whose attributes are `stat`.
pub fn is_public(layer: &Layer, place: LayerPlace<'_>, stat: &Stat) -> Result<bool> {
    let needed = if stat.is_dir() { 0o555 } else { 0o444 };
    Ok(stat.perm & needed == needed && layer.access_acl(place)?.is_none())
}
