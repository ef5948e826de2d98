//! One entry of the upper as it is stored, markers and whiteouts too.

use std::ffi::OsStr;

use layer::DirLayer;
use layer::format::names::{self, Marker};
use layer::format::{Note, inode_key};
use serde::{Deserialize, Serialize};
use writeback::FileId;

use super::key::Bytes;
use crate::sys::process::Owner;
use crate::sys::{
    Access, Errno, FileType, Handle, InodeFlags, Place, Result, ResultExt, Stat, TIME_UNCHANGED,
    Timespec, XattrFlags, nanoseconds,
};

/// Stands for one state of one file's data, and so for all names of that file. Directories have 0.
pub type Content = u64;
/// That of all whiteout devices.
pub const WHITEOUT: Content = 1;

const LOCKS: InodeFlags = InodeFlags::IMMUTABLE.union(InodeFlags::APPEND);

/// Which inode had an entry when it was recorded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub id: FileId,
    #[serde(with = "postcard::fixint::le")]
    pub inode: u64,
    #[serde(with = "postcard::fixint::le")]
    pub ctime: i64,
    pub links: u32,
    /// The ctime was so recent that another change might have left it as it is.
    pub is_racy: bool,
}

impl Stamp {
    pub fn is_of(&self, stat: &Stat) -> bool {
        self.ctime == nanoseconds(stat.ctime) && self.inode == inode_key(stat)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub content: Content,
    /// As `st_mode`.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u64,
    /// 0 unless it is a regular file.
    pub size: u64,
    pub mtime: (i64, u32),
    /// The immutable and append-only flags.
    pub locks: u32,
    /// A symlink's target, or a piece of the baseline.
    pub bytes: Bytes,
    /// Sorted by name.
    pub xattrs: Box<[(Bytes, Bytes)]>,
    pub stamp: Stamp,
}

pub fn is_whiteout(stat: &Stat) -> bool {
    stat.kind == FileType::CharacterDevice && stat.rdev == 0
}

/// A note's record is retired once the file is durable, so that part of a note is left out.
fn read_xattrs(layer: &DirLayer, place: Place<'_>) -> Result<Box<[(Bytes, Bytes)]>> {
    let mut xattrs = Vec::new();
    for name in layer.with_access(&[place], || place.xattr_names())? {
        let Some(mut value) = layer.stored_xattr(place, &name)? else { continue };
        if Marker::of(&name).is_some_and(|(_, marker)| marker == Marker::Note)
            && let Ok(note) = Note::parse(&value)
        {
            match (Note { pending: None, ..note }) {
                lasting if lasting == Note::default() => continue,
                lasting => value = lasting.encode(),
            }
        }
        xattrs.push((name.as_encoded_bytes().into(), value[..].into()));
    }
    xattrs.sort();
    Ok(xattrs.into())
}

fn set_locks(layer: &DirLayer, file: &Handle, locks: u32) -> Result<()> {
    let file = layer.open(file.place(), Access::Read)?;
    file.set_inode_flags(
        (file.inode_flags()? - LOCKS) | (InodeFlags::from_bits_retain(locks) & LOCKS),
    )
}

/// Takes away the immutable and append-only flags.
pub fn unlock(layer: &DirLayer, file: &Handle) -> Result<()> {
    set_locks(layer, file, 0)
}

impl Entry {
    pub fn whiteout() -> Self {
        Self { content: WHITEOUT, mode: FileType::CharacterDevice.as_raw_mode(), ..Self::default() }
    }

    /// A `.wh.` file, for an upper that can have no whiteout devices.
    pub fn marker_file() -> Self {
        let Owner { uid, gid } = Owner::current();
        Self { mode: FileType::RegularFile.as_raw_mode() | 0o600, uid, gid, ..Self::default() }
    }

    /// Whether a name that starts with `.wh.` would be no marker.
    pub fn is_ordinary(&self) -> bool {
        let is_note =
            |name: &Bytes| Marker::of(name.as_os_str()).is_some_and(|it| it.1 == Marker::Note);
        self.xattrs
            .iter()
            .any(|(name, value)| is_note(name) && Note::parse(value).is_ok_and(|it| it.ordinary))
    }

    /// Leaves the content and the stamp to the caller.
    pub fn read(layer: &DirLayer, place: Place<'_>, stat: &Stat) -> Result<Self> {
        let target = (stat.kind == FileType::Symlink)
            .then(|| layer.with_access(&[place], || place.read_link()));
        let locks = stat.is_locked.then(|| layer.open(place, Access::Read)?.inode_flags());
        Ok(Self {
            mode: stat.kind.as_raw_mode() | stat.perm,
            uid: stat.uid,
            gid: stat.gid,
            rdev: stat.rdev,
            size: if stat.is_file() { stat.size } else { 0 },
            mtime: (stat.mtime.tv_sec, stat.mtime.tv_nsec as u32),
            locks: locks.transpose()?.map_or(0, |flags| (flags & LOCKS).bits()),
            bytes: target.transpose()?.unwrap_or_default().as_encoded_bytes().into(),
            xattrs: read_xattrs(layer, place)?,
            ..Self::default()
        })
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode)
    }

    pub fn perm(&self) -> u32 {
        self.mode & 0o7777
    }

    pub fn mtime(&self) -> Timespec {
        Timespec { tv_sec: self.mtime.0, tv_nsec: self.mtime.1.into() }
    }

    pub fn is_dir(&self) -> bool {
        self.kind() == FileType::Directory
    }

    /// Whether it takes more than the entry to make the file again.
    pub fn has_data(&self) -> bool {
        self.size > 0
    }

    /// Whether `stat` has the type, size and mtime that go with the content. A copy may have lost the
    /// fractions of a second.
    pub fn fits(&self, stat: &Stat) -> bool {
        stat.kind == self.kind()
            && (!stat.is_file() || stat.size == self.size)
            && stat.mtime.tv_sec == self.mtime.0
            && [0, self.mtime.1].contains(&(stat.mtime.tv_nsec as u32))
    }

    /// Whether a change of attributes at most turns one into the other.
    pub fn is_same_file(&self, other: &Self) -> bool {
        let [ours, theirs] = [self, other].map(|it| (it.content, it.kind(), it.size, &it.bytes));
        ours == theirs && (self.is_dir() || self.has_mtime_of(other))
    }

    /// A copy may have lost the fractions of a second.
    fn has_mtime_of(&self, Self { mtime, .. }: &Self) -> bool {
        self.mtime == *mtime || self.mtime.0 == mtime.0 && self.mtime.1.min(mtime.1) == 0
    }

    /// Whether they differ in their stamps at most.
    pub fn is_same(&self, other: &Self) -> bool {
        let [ours, theirs] =
            [self, other].map(|it| (it.mode, it.uid, it.gid, it.locks, &it.xattrs));
        ours == theirs && self.has_mtime_of(other) && self.is_same_file(other)
    }

    /// The markers that make a directory opaque, or merge it with one at another path.
    pub fn merge_markers(&self) -> impl Iterator<Item = (Marker, &(Bytes, Bytes))> {
        let markers =
            self.xattrs.iter().filter_map(|it| Some((Marker::of(it.0.as_os_str())?.1, it)));
        markers.filter(|(marker, _)| matches!(marker, Marker::Opaque | Marker::Redirect))
    }

    /// Gives `file` these attributes, with no call for those that it has.
    pub fn give_to(&self, layer: &DirLayer, file: &Handle) -> Result<()> {
        let stat = file.stat()?;
        if (stat.uid, stat.gid) != (self.uid, self.gid) {
            // An id that this user namespace cannot name was recorded as the overflow id.
            file.chown(Some(self.uid), Some(self.gid)).unless(&[Errno::INVAL])?;
        }
        let had = read_xattrs(layer, file.place())?;
        let change = |name: &OsStr, value: Option<&Bytes>| {
            let changed = layer.with_access(&[file.place()], || match value {
                Some(value) => file.set_xattr(name, value, XattrFlags::empty()),
                None => file.remove_xattr(name),
            });
            // The machine's policy has the last word on a label.
            let refusals = [Errno::ACCESS, Errno::PERM, Errno::OPNOTSUPP, Errno::INVAL];
            changed.unless(if name == names::SECURITY_LABEL { &refusals } else { &[] })
        };
        for (name, _) in &had {
            if self.xattrs.binary_search_by_key(&name, |it| &it.0).is_err() {
                change(name.as_os_str(), None)?;
            }
        }
        for (name, value) in self.xattrs.iter().filter(|it| had.binary_search(it).is_err()) {
            change(name.as_os_str(), Some(value))?;
        }
        // A chown or an ACL may have changed the mode.
        if stat.kind != FileType::Symlink && file.stat()?.perm != self.perm() {
            file.chmod(self.perm())?;
        }
        if stat.mtime != self.mtime() {
            file.set_times(TIME_UNCHANGED, self.mtime())?;
        }
        Ok(())
    }

    /// Comes last, since a locked file takes no other change and no new name.
    pub fn lock(&self, layer: &DirLayer, file: &Handle) -> Result<()> {
        set_locks(layer, file, self.locks)
    }
}
