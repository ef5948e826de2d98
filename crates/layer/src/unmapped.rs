//! Showing an archive's owners as the kernel shows those of a directory tree in a user namespace.

use host::fs::Stat;
use host::ids::{IdKind, IdRange, in_user_namespace};
use host::process::Owner;

use crate::format::acl;

/// The ids that have a number in this user namespace.
#[derive(Clone)]
pub struct MappedIds {
    users: Vec<IdRange>,
    groups: Vec<IdRange>,
    overflow: Owner,
}

fn mapped_or(id: u32, map: &[IdRange], otherwise: u32) -> u32 {
    if map.iter().any(|range| range.inside.contains(&id)) { id } else { otherwise }
}

impl MappedIds {
    /// `None` where every id has one.
    pub fn current(overflow: Owner) -> Option<Self> {
        let read = || Self { users: IdKind::User.map(), groups: IdKind::Group.map(), overflow };
        in_user_namespace().then(read)
    }

    pub(crate) fn limit_owner(&self, stat: &mut Stat) {
        stat.uid = mapped_or(stat.uid, &self.users, self.overflow.uid);
        stat.gid = mapped_or(stat.gid, &self.groups, self.overflow.gid);
    }

    pub(crate) fn limit_acl(&self, value: &[u8]) -> Vec<u8> {
        let user = |id| mapped_or(id, &self.users, u32::MAX);
        acl::map_acl(value, user, |id| mapped_or(id, &self.groups, u32::MAX))
    }
}
