//! From a key to its place on the disk.

use std::cell::{OnceCell, RefCell};
use std::ffi::OsStr;
use std::sync::Arc;

use host::Error;
use layer::{Cursor, DirLayer};

use super::entry::{Entry, WHITEOUT};
use super::key::{Area, Key};
use crate::sys::{Access, Errno, FileType, GONE, Handle, Place, RawEntry, Result, ResultExt, Stat};
use crate::upper::Index;

pub struct Places<'a> {
    pub layer: &'a DirLayer,
    pub work: &'a Handle,
    cursor: Cursor<'a>,
    index: OnceCell<Arc<Handle>>,
    /// The last key that was asked for, and its directory once that is open.
    last: RefCell<Option<(Key, Option<Arc<Handle>>)>>,
}

impl<'a> Places<'a> {
    pub fn new(layer: &'a DirLayer, work: &'a Handle) -> Self {
        let (index, last) = Default::default();
        Self { layer, work, cursor: Cursor::new(layer), index, last }
    }

    pub fn dir(&self, key: &Key) -> Result<Arc<Handle>> {
        match (key.area(), self.index.get()) {
            (Area::Upper, _) => self.cursor.dir(&key.path()),
            (Area::Index, Some(index)) => Ok(index.clone()),
            (Area::Index, None) => {
                let index = self.work.open_dir(OsStr::new(Index::DIR))?;
                Ok(self.index.get_or_init(|| index.into()).clone())
            }
            (Area::Baseline, _) => Err(Errno::INVAL),
        }
    }

    fn parent(&self, key: &Key) -> Result<Arc<Handle>> {
        let last = self.last.replace(Some((key.clone(), None)));
        let known = last.filter(|(last, _)| last.is_beside(key)).and_then(|(_, dir)| dir);
        let open = || self.dir(&key.parent().unwrap_or_else(|| key.clone()));
        let dir = known.map_or_else(open, Ok)?;
        self.last.replace(Some((key.clone(), Some(dir.clone()))));
        Ok(dir)
    }

    /// Runs `call` on the directory that has `key` and the name there, with access to that directory.
    pub fn within<T>(&self, key: &Key, call: impl Fn(&Handle, &OsStr) -> Result<T>) -> Result<T> {
        let (dir, name) = (self.parent(key)?, key.name().unwrap_or(OsStr::new(".")));
        self.layer.with_access(&[dir.place()], || call(&dir, name))
    }

    /// Runs `look`, which sees to its own access.
    pub fn at<T>(&self, key: &Key, look: impl FnOnce(Place<'_>) -> Result<T>) -> Result<T> {
        look(self.parent(key)?.at(key.name()))
    }

    /// The attributes as they are stored. `None` if nothing has that key.
    pub fn stat(&self, key: &Key) -> Result<Option<Stat>> {
        let is_local = self.layer.filesystem.is_local();
        let stat = |place: Place<'_>| if is_local { place.stat_cached() } else { place.stat() };
        match key.name() {
            None => self.layer.root.stat().map(Some),
            Some(_) => self.within(key, |dir, name| stat(dir.entry(name))).unless(GONE),
        }
    }

    pub fn open(&self, key: &Key, access: Access) -> Result<Handle> {
        self.at(key, |place| self.layer.open(place, access))
    }

    pub fn list(&self, key: &Key) -> Result<Vec<RawEntry>> {
        self.last.replace(Some((key.clone(), None)));
        let dir = self.dir(key)?;
        self.layer.with_access(&[dir.place()], || dir.entries())
    }

    /// Makes an entry that is closed to others, and has no data yet. Returns a regular file open.
    pub fn create(&self, key: &Key, entry: &Entry) -> Result<Option<Handle>> {
        self.within(key, |dir, name| match entry.kind() {
            FileType::RegularFile => dir.create_file(name, 0o600).map(Some),
            FileType::Directory => dir.mkdir(name, 0o700).map(|()| None),
            FileType::Symlink => dir.symlink(name, entry.bytes.as_os_str()).map(|()| None),
            kind if entry.content == WHITEOUT => dir.mknod(name, kind, 0, 0).map(|()| None),
            kind => dir.mknod(name, kind, 0o600, entry.rdev).map(|()| None),
        })
    }

    /// Gives the file at `from` the key `to` as well. False for a whiteout that can have no more names.
    pub fn link(&self, from: &Key, to: &Key, entry: &Entry) -> Result<bool> {
        let file = self.open(from, Access::Path)?;
        let refusals = [Errno::MLINK, Errno::PERM, Errno::OPNOTSUPP];
        let linked = self.within(to, |dir, name| file.link_self(dir, name));
        Ok(linked.unless(if entry.content == WHITEOUT { &refusals } else { &[] })?.is_some())
    }

    pub fn remove(&self, key: &Key, entry: &Entry) -> Result<()> {
        match entry.is_dir() {
            true => self.within(key, Handle::rmdir).map(|()| self.cursor.forget()),
            false => self.within(key, Handle::unlink),
        }
    }

    /// Says what could not be done to the last key that was asked for.
    pub fn failure(&self, verb: &str, errno: Errno) -> Error {
        let last = self.last.borrow();
        let path = last.as_ref().map_or_else(|| "/".into(), |(key, _)| key.path());
        let error = Error::io(format!("cannot {verb} {path:?}"), errno);
        match errno {
            Errno::NOSPC | Errno::DQUOT => error.remedy("free some space on its disk"),
            Errno::XDEV => error.remedy("it is a mount inside the upper directory; unmount it"),
            Errno::TOOBIG => error.remedy("its xattrs are too many to list; remove some"),
            Errno::ACCESS | Errno::PERM => {
                error.remedy("run as root, or in the user namespace that wrote the layers")
            }
            _ => error,
        }
    }
}
