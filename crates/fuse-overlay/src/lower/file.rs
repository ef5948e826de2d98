//! A lower entry that is no directory, and where its data is.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use layer::format::{Malformed, Redirect, time_key};
use layer::{Data, Inode, Layer, LayerPlace};

use super::permissions::{Permissions, is_public};
use super::stack::Effort;
use super::{Lower, LowerDir, LowerEntry, Lowers, Stack};
use crate::base::PathKey;
use crate::sys::{
    Access, Errno, Filesystem, Name, Result, ResultExt, Stat, from_nanoseconds, nanoseconds,
};

/// A copy of this much takes about as long as a few requests.
const QUICK_COPY: u64 = 256 << 10;

/// One version of a lower file. Once the file has other data, every use of it gives ESTALE.
#[derive(Clone)]
pub struct LowerFile {
    stack: Arc<Stack>,
    name: Name,
    position: u16,
    names: Names,
    is_mountpoint: bool,
    /// A hash of the inode number, the size and the mtime.
    stamp: u32,
    ctime: u32,
    size: u64,
    /// In nanoseconds.
    mtime: i64,
    permissions: Permissions,
}

/// What a reader has found in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    Nothing,
    /// All of it, and no sector of zeros. So it has no hole, as a metadata-only copy would.
    Data,
    MaybeHoles,
}

impl Seen {
    pub fn whole(data: &[u8]) -> Self {
        let is_zero = |sector: &[u8]| sector.iter().all(|&byte| byte == 0);
        if data.chunks(512).any(is_zero) { Self::MaybeHoles } else { Self::Data }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Names {
    One,
    Several,
    /// The name leads to another version by now.
    Lost,
}

impl LowerFile {
    pub(super) fn new(stack: Arc<Stack>, position: usize, name: Name, stat: &Stat) -> Self {
        let stamp = stack.dirs[position].stamp(stat);
        let (position, size, mtime) = (position as u16, stat.size, nanoseconds(stat.mtime));
        let names = if stat.nlink > 1 { Names::Several } else { Names::One };
        let (ctime, permissions) = (time_key(stat.ctime), Permissions::of(stat));
        let is_mountpoint = stat.is_mountpoint;
        Self { stack, name, position, names, is_mountpoint, stamp, ctime, size, mtime, permissions }
    }

    /// Whether a file with the attributes `now` has the data of this version.
    ///
    /// A ctime that nothing else explains may come from an edit that put the mtime back.
    pub fn has_data_of(&self, now: &Stat) -> bool {
        self.dir().stamp(now) == self.stamp
            && (time_key(now.ctime) == self.ctime
                || self.names != Names::One
                || now.nlink != 1
                || Permissions::of(now) != self.permissions
                || self.dir().layer().filesystem == Filesystem::Remote)
    }

    /// ESTALE unless the file at `place`, with attributes `now`, is this version, and is for the
    /// same users.
    pub fn confirm(&self, place: LayerPlace<'_>, now: &Stat) -> Result<()> {
        let is_stale = !self.has_data_of(now)
            || Permissions::of(now) != self.permissions
            || time_key(now.ctime) != self.ctime && self.dir().layer().access_acl(place)?.is_some();
        if is_stale { Err(Errno::STALE) } else { Ok(()) }
    }

    /// ESTALE if the file has been written to. `data` is from [`Self::open_data`].
    pub fn confirm_data(&self, data: &dyn Data) -> Result<()> {
        let is_metacopy = || self.with_place(|layer, place| Ok(layer.marks(place)?.metacopy));
        let is_there = || self.stat().unless(&[Errno::STALE, Errno::NOENT]).map(|it| it.is_some());
        if self.has_data_of(&data.stat_cached()?) || is_there()? && is_metacopy()? {
            return Ok(());
        }
        Err(Errno::STALE)
    }

    /// The version that the name leads to now. ESTALE if that may be for other users.
    pub fn successor(&self) -> Result<(Self, Stat)> {
        self.with_place(|layer, place| {
            let now = layer.stat(place)?;
            let is_for_same_users = Permissions::of(&now) == self.permissions
                && !self.permissions.may_rest_on_acl()
                && layer.access_acl(place)?.is_none();
            if !(now.is_file() && (is_for_same_users || is_public(layer, place, &now)?)) {
                return Err(Errno::STALE);
            }
            let next = Self::new(self.stack.clone(), self.position.into(), self.name.clone(), &now);
            // The kernel still checks access against these.
            Ok((Self { permissions: self.permissions, ..next }, now))
        })
    }

    /// The attributes of this version as far as they are known, and else those of `other`.
    pub fn last_attributes(&self, other: Stat) -> Stat {
        let (size, time) = (self.size, from_nanoseconds(self.mtime));
        let stat = Stat { size, blocks: size.div_ceil(512), mtime: time, ctime: time, ..other };
        self.permissions.put_on(Stat { nlink: 1, btime: None, ..stat })
    }

    /// From now on, only a descriptor that is open already reaches this version.
    pub fn lose_name(&mut self) {
        self.names = Names::Lost;
    }

    pub fn has_lost_name(&self) -> bool {
        self.names == Names::Lost
    }

    /// The file's attributes now, [confirmed](Self::confirm).
    pub fn stat(&self) -> Result<Stat> {
        self.with_place(|layer, place| {
            let now = layer.stat(place)?;
            self.confirm(place, &now).map(|()| now)
        })
    }

    pub fn dir(&self) -> &LowerDir {
        &self.stack.dirs[usize::from(self.position)]
    }

    /// `None` for a file that is mounted from elsewhere.
    pub fn device(&self) -> Option<u64> {
        (!self.is_mountpoint).then(|| self.dir().dev)
    }

    pub(super) fn name(&self) -> &OsStr {
        &self.name
    }

    pub(super) fn was_linked(&self) -> bool {
        self.names == Names::Several
    }

    pub(super) fn permissions_key(&self) -> u32 {
        self.permissions.key()
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn is_slow_to_copy(&self) -> bool {
        let is_compressed = self.dir().layer().archive.is_some_and(|it| it.is_compressed);
        self.size > if is_compressed { 0 } else { QUICK_COPY }
    }

    /// Whether the file, with attributes `now`, is the version that the mount has shown.
    pub fn is_as_looked_up(&self, now: &Stat) -> bool {
        self.has_data_of(now) && time_key(now.ctime) == self.ctime
    }

    pub fn is_same_version(&self, other: &Self) -> bool {
        (self.stamp, self.ctime) == (other.stamp, other.ctime) && !self.has_lost_name()
    }

    pub fn stamp(&self) -> u32 {
        self.stamp
    }

    /// The kernel has cached the file as it was when it had `stamp`.
    pub fn last_seen_with(&mut self, stamp: u32) {
        self.stamp = stamp;
    }

    pub fn with_place<T>(&self, look: impl FnOnce(&Layer, LayerPlace) -> Result<T>) -> Result<T> {
        look(self.dir().layer(), self.parent()?.entry(&self.name))
    }

    fn parent(&self) -> Result<Arc<dyn Inode>> {
        if self.has_lost_name() { Err(Errno::STALE) } else { self.dir().inode() }
    }

    pub(super) fn open(&self, access: Access) -> Result<Arc<dyn Inode>> {
        let (fds, parent) = (&self.stack.lowers.caches.fds, self.parent()?);
        fds.opening(|| parent.open_at(Some(&self.name), access.min(Access::Read)))
    }

    /// Opens a regular file's data, which for a metadata-only copy is further down.
    pub fn open_data(&self) -> Result<Arc<dyn Inode>> {
        let (mut file, mut effort) = (self.clone(), Effort::default());
        loop {
            let inode = file.open(Access::Read)?;
            file.confirm_opened(&*inode)?;
            let marks = file.dir().layer().marks(inode.place())?;
            if !marks.metacopy {
                return Ok(inode);
            }
            let below = file.data_below(marks.redirect, &mut effort)?;
            let lost = Malformed("it holds only metadata, and no layer below has its data");
            file = below.ok_or_else(|| file.dir().layer().refuse(inode.place(), lost))?;
        }
    }

    /// Has `read` read the file, whose size it gets. False if that gave up, or the data is in another
    /// layer. One look at the file, afterwards, shows that it was this version all along.
    pub fn read_own_data(
        &self,
        read: impl FnOnce(&dyn Inode, u64) -> Result<Seen>,
    ) -> Result<bool> {
        let inode = self.open(Access::Read)?;
        let seen = read(&*inode, self.size)?;
        if seen == Seen::Nothing {
            return Ok(false);
        }
        self.confirm_opened(&*inode)?;
        Ok(seen == Seen::Data || !self.dir().layer().marks(inode.place())?.metacopy)
    }

    fn confirm_opened(&self, inode: &dyn Inode) -> Result<()> {
        let (place, layer) = (inode.place(), self.dir().layer());
        let now = layer.stat(place)?;
        match self.confirm(place, &now) {
            Err(_) if now.is_file() && self.has_data_of(&now) && is_public(layer, place, &now)? => {
                Ok(())
            }
            confirmed => confirmed,
        }
    }

    fn data_below(&self, redirect: Option<Redirect>, effort: &mut Effort) -> Result<Option<Self>> {
        let name = match redirect {
            Some(Redirect::Absolute(path)) => {
                let lowers = &self.stack.lowers;
                if self.dir().depth() >= lowers.roots.len() {
                    return Err(Errno::IO);
                }
                let below = lowers.root_below(self.dir().depth());
                return lowers.find_data_within(&below, &path, effort);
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
    pub fn key(&self) -> PathKey {
        match self {
            Self::Dir(stack) => stack.key(),
            Self::File(file) => file.stack.key().child(&file.name),
        }
    }

    /// Where the merged lower layers have it. A path too long for a redirect is taken from the
    /// topmost directory's own layer.
    pub fn path(&self) -> PathBuf {
        let of_dir = |stack: &Stack, room: usize| match stack.redirect() {
            Some(path) => {
                let mut whole = PathBuf::with_capacity(path.len() + room);
                whole
                    .as_mut_os_string()
                    .push(OsStr::from_bytes(path.strip_prefix(b"/").unwrap_or(path)));
                whole
            }
            None => stack.top().path(),
        };
        match self {
            Self::Dir(stack) => of_dir(stack, 0),
            Self::File(file) => {
                let mut path = of_dir(&file.stack, 1 + file.name.len());
                path.push(&*file.name);
                path
            }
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
