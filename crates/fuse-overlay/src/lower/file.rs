//! A lower entry that is no directory, and where its data is.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use super::permissions::{Permissions, is_public};
use super::stack::Effort;
use super::{Lower, LowerDir, LowerEntry, Lowers, Stack};
use crate::format::{Malformed, Redirect, time_key};
use crate::sys::Name;
use crate::sys::{Access, Errno, Handle, Place, Result, Stat};

/// A copy of this much takes about as long as a few requests.
const QUICK_COPY: u64 = 256 << 10;

#[derive(Clone)]
pub struct LowerFile {
    stack: Arc<Stack>,
    name: Name,
    position: u16,
    large: bool,
    /// Tells whether the file has been changed behind our back.
    stamp: u32,
    /// The low half of its inode number.
    inode: u32,
    permissions: Permissions,
}

fn stamp(stat: &Stat) -> u32 {
    time_key(stat.ctime) ^ time_key(stat.mtime).rotate_left(16) ^ stat.size as u32
}

impl LowerFile {
    pub(super) fn new(stack: Arc<Stack>, position: usize, name: Name, stat: &Stat) -> Self {
        let (position, large) = (position as u16, stat.size > QUICK_COPY);
        let (inode, permissions) = (stat.ino as u32, Permissions::of(stat));
        Self { stack, name, position, large, stamp: stamp(stat), inode, permissions }
    }

    /// ESTALE if the file at `place`, with attributes `now`, may be for other users than the one
    /// that was looked up.
    pub fn confirm(&self, place: Place<'_>, now: &Stat) -> Result<()> {
        let is_replaced = now.ino as u32 != self.inode;
        let is_stale = Permissions::of(now) != self.permissions
            || !self.is_as_looked_up(now)
                && (is_replaced && self.permissions.may_rest_on_acl()
                    || self.dir().layer().access_acl(place)?.is_some());
        if is_stale { Err(Errno::STALE) } else { Ok(()) }
    }

    /// Its attributes now, [confirmed](Self::confirm).
    pub fn stat(&self) -> Result<Stat> {
        self.with_place(|place| {
            let now = self.dir().layer().stat(place)?;
            self.confirm(place, &now).map(|()| now)
        })
    }

    pub fn dir(&self) -> &LowerDir {
        &self.stack.dirs[usize::from(self.position)]
    }

    pub fn is_slow_to_copy(&self) -> bool {
        self.large
    }

    pub fn is_unchanged_since(&self, earlier: &Self) -> bool {
        self.stamp == earlier.stamp
    }

    /// Whether the file, with attributes `now`, is the version that the mount has shown.
    pub fn is_as_looked_up(&self, now: &Stat) -> bool {
        stamp(now) == self.stamp
    }

    pub fn stamp(&self) -> u32 {
        self.stamp
    }

    /// The kernel has cached the file as it was when it had `stamp`.
    pub fn last_seen_with(&mut self, stamp: u32) {
        self.stamp = stamp;
    }

    pub fn with_place<T>(&self, look: impl FnOnce(Place<'_>) -> Result<T>) -> Result<T> {
        look(self.dir().handle()?.entry(&self.name))
    }

    pub fn open(&self, access: Access) -> Result<Handle> {
        let fds = &self.stack.lowers.caches.fds;
        self.with_place(|place| fds.opening(|| place.open(access.min(Access::Read))))
    }

    /// Opens a regular file's data, which for a metadata-only copy is further down.
    pub fn open_data(&self) -> Result<Handle> {
        Ok(self.open_data_with_size()?.0)
    }

    pub fn open_data_with_size(&self) -> Result<(Handle, u64)> {
        let mut effort = Effort::default();
        let mut file = self.clone();
        loop {
            let handle = file.open(Access::Read)?;
            let layer = file.dir().layer();
            let (place, now) = (handle.place(), layer.stat(handle.place())?);
            if let Err(stale) = file.confirm(place, &now)
                && !(now.is_file() && is_public(layer, place, &now)?)
            {
                return Err(stale);
            }
            let marks = layer.marks(handle.place())?;
            if !marks.metacopy {
                return Ok((handle, now.size));
            }
            let below = file.data_below(marks.redirect, &mut effort)?;
            let lost = Malformed("it holds only metadata, and no layer below has its data");
            file = below.ok_or_else(|| layer.refuse(handle.place(), lost))?;
        }
    }

    fn data_below(&self, redirect: Option<Redirect>, effort: &mut Effort) -> Result<Option<Self>> {
        let name = match redirect {
            Some(Redirect::Absolute(path)) => {
                let lowers = &self.stack.lowers;
                if self.dir().depth() >= lowers.roots.len() {
                    return Err(Errno::IO);
                }
                return lowers.find_data_within(
                    &lowers.root_below(self.dir().depth()),
                    &path,
                    effort,
                );
            }
            Some(Redirect::Sibling(name)) => name.into(),
            None => self.name.clone(),
        };
        let found = self.stack.search(&name, usize::from(self.position) + 1, effort)?;
        let found = found.filter(|(_, stat)| stat.is_file());
        Ok(found.map(|(position, stat)| Self::new(self.stack.clone(), position, name, &stat)))
    }
}

impl Lower {
    /// Where the merged lower layers have it. A path too long for a redirect is taken from the
    /// topmost directory's own layer.
    pub fn path(&self) -> PathBuf {
        let of_dir = |stack: &Stack| match stack.redirect() {
            Some(path) => OsStr::from_bytes(path.strip_prefix(b"/").unwrap_or(path)).into(),
            None => stack.top().path(),
        };
        match self {
            Self::Dir(stack) => of_dir(stack),
            Self::File(file) => of_dir(&file.stack).join(&*file.name),
        }
    }
}

impl LowerEntry {
    pub fn into_regular_file(self) -> Option<LowerFile> {
        match self.lower {
            Lower::File(file) if self.stat.is_file() => Some(file),
            _ => None,
        }
    }
}

impl Lowers {
    /// The regular file at `path`, in the merged layers or else in a data-only one.
    pub fn find_data(self: &Arc<Self>, path: &[OsString]) -> Result<Option<LowerFile>> {
        self.find_data_within(&self.root(), path, &mut Effort::default())
    }

    fn find_data_within(
        self: &Arc<Self>,
        merged: &Arc<Stack>,
        path: &[OsString],
        effort: &mut Effort,
    ) -> Result<Option<LowerFile>> {
        let alone =
            self.data_roots.iter().map(|root| Stack::root(self.clone(), vec![root.clone()]));
        for root in std::iter::once(merged.clone()).chain(alone) {
            let found = root.walk_within(path, effort)?.and_then(LowerEntry::into_regular_file);
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }
}
