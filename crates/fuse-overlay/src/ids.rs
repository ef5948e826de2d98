//! Owners as the layers store them, and as the mount shows them.

use std::ffi::OsStr;

use layer::format::acl;
use layer::format::names::{ACCESS_ACL, CAPABILITY, DEFAULT_ACL};

use crate::options::{IdOptions, IdRange};
use crate::sys::process::Owner;

pub struct IdMap {
    options: IdOptions,
    overflow: u32,
}

impl IdMap {
    fn translate(&self, id: u32, ends: impl Fn(&IdRange) -> (u32, u32)) -> u32 {
        if self.options.map.is_empty() {
            return id;
        }
        let within = |range: &IdRange| {
            let (from, to) = ends(range);
            to.checked_add(id.checked_sub(from).filter(|&offset| offset < range.count)?)
        };
        self.options.map.iter().find_map(within).unwrap_or(self.overflow)
    }

    fn mapped(&self, stored: u32) -> u32 {
        self.translate(stored, |range| (range.on_disk, range.shown))
    }

    pub fn shown(&self, stored: u32) -> u32 {
        self.options.squash.unwrap_or_else(|| self.mapped(stored))
    }

    pub fn stored(&self, shown: u32) -> u32 {
        self.translate(shown, |range| (range.shown, range.on_disk))
    }
}

pub struct Ids {
    pub users: IdMap,
    pub groups: IdMap,
}

impl Ids {
    pub fn new(users: &IdOptions, groups: &IdOptions, overflow: Owner) -> Self {
        Self {
            users: IdMap { options: users.clone(), overflow: overflow.uid },
            groups: IdMap { options: groups.clone(), overflow: overflow.gid },
        }
    }

    pub fn squashes(&self) -> bool {
        self.users.options.squash.is_some() || self.groups.options.squash.is_some()
    }

    pub fn stored(&self, shown: Owner) -> Owner {
        Owner { uid: self.users.stored(shown.uid), gid: self.groups.stored(shown.gid) }
    }

    pub fn shown_xattr(&self, name: &OsStr, stored: Vec<u8>) -> Vec<u8> {
        self.map_xattr(name, stored, IdMap::mapped)
    }

    pub fn stored_xattr(&self, name: &OsStr, shown: Vec<u8>) -> Vec<u8> {
        self.map_xattr(name, shown, IdMap::stored)
    }

    fn map_xattr(&self, name: &OsStr, value: Vec<u8>, map: fn(&IdMap, u32) -> u32) -> Vec<u8> {
        let uid = |id| map(&self.users, id);
        match name.to_str() {
            Some(ACCESS_ACL | DEFAULT_ACL) => acl::map_acl(&value, uid, |id| map(&self.groups, id)),
            Some(CAPABILITY) => acl::map_capability(&value, uid),
            _ => value,
        }
    }
}
