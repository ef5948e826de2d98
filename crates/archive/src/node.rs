//! An open entry of an archive, in any format.

use std::ffi::{OsStr, OsString};
use std::ops::ControlFlow::{Break, Continue};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use host::fs::{
    Access, Errno, FileType, Filesystem, RawEntry, Result, SeekFrom, Stat, StatVfs, Timespec,
};
use layer::{ArchiveFacts, Data, DecodingJob, Inode};

use crate::fault::{self, Fault, check};
use crate::format::{Attributes, Entry, Format, Source, Visit};
use crate::limits;

/// What an archive's entries have in common, whatever its format.
pub struct Common {
    pub facts: ArchiveFacts,
    /// What `st_dev` says.
    pub device: u64,
    /// No entry has changed since, whatever its mtime claims.
    pub latest_change: Timespec,
    /// That of the archive's file if it is local, and else `Other`.
    pub filesystem: Filesystem,
}

struct Shared<F> {
    format: F,
    common: Common,
    faults: AtomicU64,
}

/// The way down to an entry.
struct Trail {
    name: OsString,
    ino: u64,
    parent: Option<Arc<Trail>>,
}

impl Trail {
    fn upwards(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |trail| trail.parent.as_deref())
    }
}

impl Drop for Trail {
    /// No recursion, because a tree may be of any depth.
    fn drop(&mut self) {
        let mut next = self.parent.take();
        while let Some(mut parent) = next.and_then(Arc::into_inner) {
            next = parent.parent.take();
        }
    }
}

struct Node<F: Format> {
    shared: Arc<Shared<F>>,
    entry: Entry<F::Body>,
    trail: Arc<Trail>,
}

pub fn root(format: impl Format, common: Common) -> fault::Result<Arc<dyn Inode>> {
    let entry = format.root()?;
    check(entry.attributes.kind == FileType::Directory, "its root is no directory")?;
    let trail = Arc::new(Trail { name: OsString::new(), ino: entry.attributes.ino, parent: None });
    Ok(Arc::new(Node {
        shared: Arc::new(Shared { format, common, faults: 0.into() }),
        entry,
        trail,
    }))
}

impl<F: Format> Node<F> {
    fn format(&self) -> &F {
        &self.shared.format
    }

    /// Logs the cause, less and less often, since a program sees only EIO.
    fn report(&self, fault: Fault) -> Errno {
        if let Fault::Io(errno) = fault {
            return errno;
        }
        let count = self.shared.faults.fetch_add(1, Relaxed) + 1;
        if count <= 8 || count.is_power_of_two() {
            let (path, cause) = (self.describe(), host::Error::from(fault));
            log::warn!("cannot read {path:?} from its archive, as {cause}");
        }
        Errno::IO
    }

    fn at(&self, name: Option<&OsStr>) -> Result<Entry<F::Body>> {
        let Some(name) = name else { return Ok(self.entry) };
        self.expect(FileType::Directory, Errno::NOTDIR)?;
        let found = self.format().find(&self.entry, name.as_bytes());
        let child = found.map_err(|it| self.report(it))?.ok_or(Errno::NOENT)?;
        let Attributes { kind, ino, .. } = child.attributes;
        if kind == FileType::Directory && self.trail.upwards().any(|above| above.ino == ino) {
            return Err(self.report(Fault::Damaged("a directory holds itself")));
        }
        Ok(child)
    }

    fn expect(&self, kind: FileType, otherwise: Errno) -> Result<()> {
        if self.entry.attributes.kind == kind { Ok(()) } else { Err(otherwise) }
    }

    fn open(&self, name: Option<&OsStr>) -> Result<Self> {
        let (entry, mut trail) = (self.at(name)?, self.trail.clone());
        if let Some(name) = name {
            let (name, ino) = (name.into(), entry.attributes.ino);
            trail = Arc::new(Trail { name, ino, parent: Some(trail) });
        }
        Ok(Self { shared: self.shared.clone(), entry, trail })
    }

    /// Visits as much of `range` as the file has.
    fn map(&self, range: Range<u64>, visit: Visit) -> fault::Result<()> {
        self.expect(FileType::RegularFile, Errno::INVAL)?;
        let range = range.start..range.end.min(self.entry.attributes.size);
        if range.is_empty() { Ok(()) } else { self.format().map(&self.entry, range, visit) }
    }

    /// Returns how much it has read, which is all that there is if it `may_wait`.
    fn read(&self, buffer: &mut [u8], offset: u64, may_wait: bool) -> Result<usize> {
        let (volume, mut done) = (self.format().volume(), 0);
        let wanted = offset..offset.saturating_add(buffer.len() as u64);
        let outcome = self.map(wanted, &mut |range, source| {
            let part = &mut buffer[done..][..(range.end - range.start) as usize];
            match source {
                Source::Hole => part.fill(0),
                Source::Stored(position) if may_wait => volume.region.read(part, position)?,
                Source::Stored(position) if volume.region.read_cached(part, position)? => {}
                Source::Stored(_) => return Ok(Break(())),
                Source::Coded(block, start) => {
                    let block =
                        if may_wait { Some(volume.decoded(block)?) } else { volume.ready(block) };
                    let Some(block) = block else { return Ok(Break(())) };
                    let bytes = block.bytes.get(start..start + part.len());
                    part.copy_from_slice(bytes.ok_or(Fault::Damaged("a block is too short"))?);
                }
            }
            done += part.len();
            Ok(Continue(()))
        });
        outcome.map(|()| done).map_err(|it| self.report(it))
    }

    /// The first offset in `range` whose source is `wanted`.
    fn find(
        &self,
        range: Range<u64>,
        wanted: impl Fn(Source) -> bool,
    ) -> fault::Result<Option<u64>> {
        let mut found = None;
        self.map(range, &mut |range, source| {
            found = wanted(source).then_some(range.start);
            Ok(if found.is_some() { Break(()) } else { Continue(()) })
        })?;
        Ok(found)
    }
}

impl<F: Format> Data for Node<F> {
    fn stat(&self) -> Result<Stat> {
        self.stat_at(None)
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<usize> {
        self.read(buffer, offset, true)
    }

    fn read_cached_at(&self, buffer: &mut [u8], offset: u64) -> Result<bool> {
        Ok(self.read(buffer, offset, false)? == buffer.len())
    }

    fn seek(&self, whence: SeekFrom) -> Result<u64> {
        let Attributes { size, filled, .. } = self.entry.attributes;
        let find = |start, wants_hole| {
            let is_wanted = |source| matches!(source, Source::Hole) == wants_hole;
            self.find(start..size, is_wanted).map_err(|it| self.report(it))
        };
        match whence {
            SeekFrom::Data(start) | SeekFrom::Hole(start) if start >= size => Err(Errno::NXIO),
            SeekFrom::Data(start) => find(start, false)?.ok_or(Errno::NXIO),
            SeekFrom::Hole(_) if filled >= size => Ok(size),
            SeekFrom::Hole(start) => Ok(find(start, true)?.unwrap_or(size)),
            _ => Err(Errno::INVAL),
        }
    }

    fn must_decode(&self, range: Range<u64>) -> bool {
        let volume = self.format().volume();
        let is_missing =
            |it| matches!(it, Source::Coded(block, _) if volume.ready(block).is_none());
        // The read meets an error again.
        self.find(range, is_missing).is_ok_and(|found| found.is_some())
    }

    fn decoding_jobs(&self, range: Range<u64>) -> Vec<DecodingJob> {
        let mut jobs: Vec<DecodingJob> = Vec::new();
        let mut add = |_, source| {
            if let Source::Coded(block, _) = source
                && self.format().volume().claim(block)
            {
                let shared = self.shared.clone();
                jobs.push(Box::new(move || shared.format.volume().decode_claimed(block)));
            }
            Ok(Continue(()))
        };
        // The read meets an error again.
        self.map(range, &mut add).ok();
        jobs
    }
}

impl<F: Format> Inode for Node<F> {
    fn stat_at(&self, entry: Option<&OsStr>) -> Result<Stat> {
        let Attributes { ino, kind, perm, nlink, uid, gid, rdev, size, filled, mtime, .. } =
            self.at(entry)?.attributes;
        let Common { device, latest_change, .. } = self.shared.common;
        Ok(Stat {
            dev: device,
            ino,
            kind,
            perm,
            nlink,
            uid,
            gid,
            rdev,
            size,
            blocks: filled.div_ceil(512),
            blksize: 4096,
            atime: mtime,
            mtime,
            ctime: mtime.min(latest_change),
            btime: None,
            mount: device,
            is_mountpoint: false,
            is_locked: false,
        })
    }

    fn xattr_at(&self, entry: Option<&OsStr>, name: &OsStr) -> Result<Option<Vec<u8>>> {
        self.format().xattr(&self.at(entry)?, name.as_bytes()).map_err(|it| self.report(it))
    }

    fn xattr_names_at(&self, entry: Option<&OsStr>) -> Result<Vec<OsString>> {
        let names = self.format().xattr_names(&self.at(entry)?).map_err(|it| self.report(it))?;
        if names.iter().map(|name| name.len() + 1).sum::<usize>() > limits::XATTR_BYTES {
            return Err(Errno::TOOBIG);
        }
        Ok(names.into_iter().map(OsString::from_vec).collect())
    }

    fn read_link_at(&self, entry: Option<&OsStr>) -> Result<OsString> {
        let symlink = self.at(entry)?;
        if symlink.attributes.kind != FileType::Symlink {
            return Err(Errno::INVAL);
        }
        let read = || {
            let is_short = (1..=limits::PATH_BYTES as u64).contains(&symlink.attributes.size);
            check(is_short, "a symlink's target is empty or too long")?;
            let target = self.format().target(&symlink)?;
            check(!target.contains(&0), "a symlink's target has a NUL").map(|()| target)
        };
        read().map(OsString::from_vec).map_err(|it| self.report(it))
    }

    fn open_at(&self, entry: Option<&OsStr>, access: Access) -> Result<Arc<dyn Inode>> {
        if access == Access::Write { Err(Errno::ROFS) } else { Ok(Arc::new(self.open(entry)?)) }
    }

    fn open_dir_at(&self, entry: &OsStr) -> Result<Arc<dyn Inode>> {
        let dir = self.open(Some(entry))?;
        dir.expect(FileType::Directory, Errno::NOTDIR)?;
        Ok(Arc::new(dir))
    }

    fn entries(&self) -> Result<Vec<RawEntry>> {
        self.expect(FileType::Directory, Errno::NOTDIR)?;
        self.format().list(&self.entry).map_err(|it| self.report(it))
    }

    fn describe(&self) -> PathBuf {
        let mut names: Vec<_> = self.trail.upwards().map(|trail| &*trail.name).collect();
        names.pop();
        let file = self.format().volume().region.file.place().describe();
        file.iter().chain(names.into_iter().rev()).collect()
    }

    fn filesystem(&self) -> Result<Filesystem> {
        Ok(self.shared.common.filesystem)
    }

    fn statvfs(&self) -> Result<StatVfs> {
        self.format().volume().region.file.statvfs()
    }

    fn archive(&self) -> Option<ArchiveFacts> {
        Some(self.shared.common.facts)
    }

    fn is_implied(&self) -> bool {
        self.entry.attributes.is_implied
    }
}
