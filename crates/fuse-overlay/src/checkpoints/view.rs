//! A recorded state as a layer, which can be stacked on the lower layers and read like one of them.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;
use layer::{Data, DirLayer, Inode};

use super::entry::{Content, Entry};
use super::key::{Area, Key};
use super::manifest::State;
use super::objects::name_of;
use super::places::Places;
use super::store::Store;
use crate::sys::{Access, Errno, Handle, RawEntry, Result, ResultExt, SeekFrom, Stat};

/// No filesystem has this number.
const DEVICE: u64 = u64::MAX;
/// Contents are inode numbers, and those of directories lie above them.
const FIRST_DIR: u64 = 1 << 42;

/// Finds the data of a content, wherever it is now.
pub struct Contents {
    upper: DirLayer,
    work: Arc<Handle>,
    objects: Option<Arc<Handle>>,
    present: State,
    /// The keys of those that the head lacks, or has elsewhere.
    moved: OnceLock<HashMap<Content, Key>>,
}

impl Contents {
    /// `present` is what the upper has now.
    pub fn new(store: &Store, present: State) -> Result<Arc<Self>> {
        let DirLayer { layer, root } = store.tree.upper_layer()?;
        let (upper, work) =
            (DirLayer { layer: layer.clone(), root: root.clone() }, store.work.clone());
        let (objects, moved) = (store.objects.dir().ok().cloned(), OnceLock::new());
        Ok(Arc::new(Self { upper, work, objects, present, moved }))
    }

    /// ESTALE if the content is lost.
    pub fn open(&self, entry: &Entry) -> Result<Handle> {
        let moved = self.moved.get_or_init(|| {
            let entries = self.present.changes.iter();
            entries.filter_map(|(key, it)| Some((it.as_ref()?.content, key.clone()))).collect()
        });
        let is_kept = |key: &&Key| !self.present.changes.contains_key(key);
        let kept = || self.present.head.holders(entry.content).map(|it| it.0).find(is_kept);
        let in_upper = || match moved.get(&entry.content).or_else(kept) {
            Some(key) => Places::new(&self.upper, &self.work).open(key, Access::Read),
            None => Err(Errno::NOENT),
        };
        let name = name_of(entry.content);
        let object = self.objects.iter().map(|dir| self.upper.open(dir.entry(&name), Access::Read));
        for file in object.chain(std::iter::once_with(in_upper)) {
            if let Some(file) = file.unless(crate::sys::GONE)?
                && entry.fits(&file.stat()?)
            {
                return Ok(file);
            }
        }
        Err(Errno::STALE)
    }

    /// The root of the layer that has `state`.
    pub fn layer(self: &Arc<Self>, state: State) -> Arc<dyn Inode> {
        let layer = Arc::new((self.clone(), state));
        Arc::new(Recorded { layer, key: Key::root(Area::Upper), data: OnceLock::new() })
    }
}

struct Recorded {
    layer: Arc<(Arc<Contents>, State)>,
    key: Key,
    data: OnceLock<Result<Handle>>,
}

fn number(key: &Key, entry: &Entry) -> u64 {
    let of_dir = || FIRST_DIR + layer::hash(key.path().as_os_str().as_encoded_bytes()) % FIRST_DIR;
    if entry.is_dir() { of_dir() } else { entry.content }
}

impl Recorded {
    fn find(&self, name: Option<&OsStr>) -> Result<(Key, &Entry)> {
        let key = name.map_or_else(|| self.key.clone(), |name| self.key.child(name));
        self.layer.1.get(&key).map(|entry| (key, entry)).ok_or(Errno::NOENT)
    }

    /// `None` for an empty file.
    fn data(&self) -> Result<Option<&Handle>> {
        let (_, entry) = self.find(None)?;
        let open = || self.data.get_or_init(|| self.layer.0.open(entry)).as_ref();
        entry.has_data().then(open).transpose().map_err(|errno| *errno)
    }
}

impl Data for Recorded {
    fn stat(&self) -> Result<Stat> {
        self.stat_at(None)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.data()?.map_or(Ok(0), |file| file.read_at(buffer, offset))
    }

    fn seek(&self, whence: SeekFrom) -> Result<u64> {
        self.data()?.ok_or(Errno::NXIO)?.seek(whence)
    }
}

impl Inode for Recorded {
    fn stat_at(&self, name: Option<&OsStr>) -> Result<Stat> {
        let (key, entry @ &Entry { uid, gid, rdev, size, .. }) = self.find(name)?;
        let (mtime, root) = (entry.mtime(), self.layer.0.upper.root_stat);
        Ok(Stat {
            dev: DEVICE,
            ino: number(&key, entry),
            kind: entry.kind(),
            perm: entry.perm(),
            nlink: if entry.is_dir() { 1 } else { entry.stamp.links.max(1) },
            size: size + entry.bytes.len() as u64,
            blocks: 0,
            atime: mtime,
            ctime: mtime,
            btime: None,
            is_mountpoint: false,
            is_locked: false,
            uid,
            gid,
            rdev,
            mtime,
            ..root
        })
    }

    fn xattr_at(&self, entry: Option<&OsStr>, name: &OsStr) -> Result<Option<Vec<u8>>> {
        let mut xattrs = self.find(entry)?.1.xattrs.iter();
        Ok(xattrs.find(|it| it.0.as_os_str() == name).map(|it| it.1.to_vec()))
    }

    fn xattr_names_at(&self, entry: Option<&OsStr>) -> Result<Vec<OsString>> {
        Ok(self.find(entry)?.1.xattrs.iter().map(|it| it.0.as_os_str().into()).collect())
    }

    fn read_link_at(&self, entry: Option<&OsStr>) -> Result<OsString> {
        Ok(self.find(entry)?.1.bytes.as_os_str().into())
    }

    fn open_at(&self, entry: Option<&OsStr>, _: Access) -> Result<Arc<dyn Inode>> {
        let (layer, key) = (self.layer.clone(), self.find(entry)?.0);
        Ok(Arc::new(Self { layer, key, data: OnceLock::new() }))
    }

    fn open_dir_at(&self, entry: &OsStr) -> Result<Arc<dyn Inode>> {
        match self.find(Some(entry))?.1.is_dir() {
            true => self.open_at(Some(entry), Access::Read),
            false => Err(Errno::NOTDIR),
        }
    }

    fn entries(&self) -> Result<Vec<RawEntry>> {
        let raw = |(key, entry): (&Key, &Entry)| {
            Some(RawEntry { name: key.name()?.into(), ino: number(key, entry), kind: entry.kind() })
        };
        Ok(self.layer.1.children(&self.key).into_iter().filter_map(raw).collect())
    }

    fn describe(&self) -> PathBuf {
        self.key.path()
    }
}
