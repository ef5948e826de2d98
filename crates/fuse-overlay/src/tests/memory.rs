//! A kind of layer that has no descriptor: a directory tree, read into memory.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::sync::Arc;

use layer::{Data, Inode};

use crate::sys::{Access, Errno, Handle, Place, RawEntry, Result, SeekFrom, Stat};

/// What could not be read gives the same error again.
#[derive(Clone)]
pub struct InMemory {
    stat: Stat,
    xattrs: BTreeMap<OsString, Result<Option<Vec<u8>>>>,
    target: Result<OsString>,
    data: Result<Arc<[u8]>>,
    children: Result<BTreeMap<OsString, Arc<Self>>>,
}

impl InMemory {
    pub fn load(root: &Handle) -> Arc<dyn Inode> {
        Self::read(root.place()).unwrap()
    }

    fn read(place: Place<'_>) -> Result<Arc<Self>> {
        let stat = place.stat()?;
        let open =
            |is_possible, errno| if is_possible { place.open(Access::Read) } else { Err(errno) };
        let children = open(stat.is_dir(), Errno::NOTDIR).and_then(|dir| {
            let child = |it: RawEntry| Ok((it.name.clone(), Self::read(dir.entry(&it.name))?));
            dir.entries()?.into_iter().map(child).collect()
        });
        Ok(Arc::new(Self {
            stat,
            xattrs: place.xattr_names()?.iter().map(|it| (it.clone(), place.xattr(it))).collect(),
            target: place.read_link(),
            data: open(stat.is_file(), Errno::INVAL).and_then(|file| Ok(file.read_all()?.into())),
            children,
        }))
    }

    fn at(&self, entry: Option<&OsStr>) -> Result<&Self> {
        let Some(name) = entry else { return Ok(self) };
        self.children.as_ref().map_err(|it| *it)?.get(name).map(|it| &**it).ok_or(Errno::NOENT)
    }
}

impl Data for InMemory {
    fn stat(&self) -> Result<Stat> {
        Ok(self.stat)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        let data = self.data.clone()?;
        Ok(std::io::Read::read(&mut data.get(offset as usize..).unwrap_or(&[]), buffer).unwrap())
    }

    fn seek(&self, whence: SeekFrom) -> Result<u64> {
        match whence {
            SeekFrom::Data(offset) if offset < self.stat.size => Ok(offset),
            SeekFrom::Hole(offset) if offset < self.stat.size => Ok(self.stat.size),
            _ => Err(Errno::NXIO),
        }
    }
}

impl Inode for InMemory {
    fn stat_at(&self, entry: Option<&OsStr>) -> Result<Stat> {
        Ok(self.at(entry)?.stat)
    }

    fn xattr_at(&self, entry: Option<&OsStr>, name: &OsStr) -> Result<Option<Vec<u8>>> {
        self.at(entry)?.xattrs.get(name).cloned().unwrap_or(Ok(None))
    }

    fn xattr_names_at(&self, entry: Option<&OsStr>) -> Result<Vec<OsString>> {
        Ok(self.at(entry)?.xattrs.keys().cloned().collect())
    }

    fn read_link_at(&self, entry: Option<&OsStr>) -> Result<OsString> {
        self.at(entry)?.target.clone()
    }

    fn open_at(&self, entry: Option<&OsStr>, access: Access) -> Result<Arc<dyn Inode>> {
        match self.at(entry)? {
            Self { data: Err(Errno::ACCESS), .. } if access > Access::Path => Err(Errno::ACCESS),
            found => Ok(Arc::new(found.clone())),
        }
    }

    fn open_dir_at(&self, entry: &OsStr) -> Result<Arc<dyn Inode>> {
        match self.at(Some(entry))?.stat.is_dir() {
            true => self.open_at(Some(entry), Access::Path),
            false => Err(Errno::NOTDIR),
        }
    }

    fn entries(&self) -> Result<Vec<RawEntry>> {
        let children = self.children.clone()?.into_iter();
        Ok(children
            .map(|(name, it)| RawEntry { name, ino: it.stat.ino, kind: it.stat.kind })
            .collect())
    }

    fn describe(&self) -> PathBuf {
        format!("inode {} in memory", self.stat.ino).into()
    }
}
