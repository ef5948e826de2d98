//! Giving a file its owner, mode, xattrs and time, in either of the two forms that a layer can have.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use host::{Context, Result, bail};
use layer::format::{Override, names};
use rustix::fs::{self, AtFlags, Gid, Mode, OFlags, Stat, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use tar::EntryType;

use archive::tar::Entry;

const RECORD: &str = "user.containers.override_stat";
const RECORD_PREFIX: &[u8] = b"user.containers.override_";
const ACCESS_ACL: &[u8] = names::ACCESS_ACL.as_bytes();
const DEFAULT_ACL: &[u8] = names::DEFAULT_ACL.as_bytes();
const LONGEST_XATTR: usize = 64 << 10;

/// How a layer keeps what only root could give a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owners {
    /// As it is, which takes real root.
    Real,
    /// In the xattr `user.containers.override_stat`, as rootless podman does. The files are the
    /// user's own, and each is a directory or a regular file.
    Recorded,
}

pub fn mtime_of(stat: &Stat) -> Timespec {
    Timespec { tv_sec: stat.st_mtime as _, tv_nsec: stat.st_mtime_nsec as _ }
}

fn times(mtime: Timespec) -> Timestamps {
    Timestamps { last_access: mtime, last_modification: mtime }
}

pub fn set_mtime(file: &File, mtime: Timespec) -> io::Result<()> {
    Ok(fs::futimens(file, &times(mtime))?)
}

/// For a directory of which the archive says nothing.
pub fn describe_default(dir: &File, owners: Owners) -> Result<()> {
    if owners == Owners::Real {
        fs::fchown(dir, Some(Uid::ROOT), Some(Gid::ROOT))?;
        return Ok(fs::fchmod(dir, Mode::from_raw_mode(0o755))?);
    }
    // A new upper layer takes its mode from here.
    fs::fchmod(dir, Mode::from_raw_mode(0o755))?;
    record(dir, Override { uid: 0, gid: 0, perm: 0o755, kind: fs::FileType::Directory, rdev: 0 })
}

fn record(file: &File, value: Override) -> Result<()> {
    match fs::fsetxattr(file, RECORD, &value.encode(), XattrFlags::empty()) {
        Err(Errno::NOTSUP) => bail!(Unsupported,
            "the cache's filesystem has no user xattrs, in which owners are recorded";
            "move the cache to one that has, such as ext4, XFS or btrfs"),
        outcome => Ok(outcome?),
    }
}

/// `file` is a directory or a regular file, whatever it stands for.
pub fn describe(file: &File, entry: &Entry, owners: Owners) -> Result<()> {
    let Entry { uid, gid, perm, device: (major, minor), .. } = *entry;
    if owners == Owners::Real {
        // A change of owner drops setuid and capabilities, so it comes first.
        fs::fchown(file, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)))?;
        fs::fchmod(file, Mode::from_raw_mode(perm))?;
    } else {
        let (perm, kind) = match entry.kind {
            EntryType::Directory => (perm, fs::FileType::Directory),
            EntryType::Symlink => (0o777, fs::FileType::Symlink),
            EntryType::Fifo => (perm, fs::FileType::Fifo),
            EntryType::Char => (perm, fs::FileType::CharacterDevice),
            EntryType::Block => (perm, fs::FileType::BlockDevice),
            _ => (perm, fs::FileType::RegularFile),
        };
        record(file, Override { uid, gid, perm, kind, rdev: fs::makedev(major, minor) })?;
    }
    set_xattrs(entry, owners, |name, value| fs::fsetxattr(file, name, value, XattrFlags::empty()))?;
    Ok(set_mtime(file, entry.mtime)?)
}

/// `perm` is `None` for a symlink, which chmod would follow.
fn set_owner_and_mode(
    dir: &File,
    name: &[u8],
    uid: u32,
    gid: u32,
    perm: Option<u32>,
) -> Result<()> {
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    fs::chownat(dir, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW)?;
    if let Some(perm) = perm {
        fs::chmodat(dir, name, Mode::from_raw_mode(perm), AtFlags::empty())?;
    }
    Ok(())
}

/// For a real symlink, device or pipe, which has just been made as `name`.
pub fn describe_special(dir: &File, name: &[u8], entry: &Entry) -> Result<()> {
    let perm = (entry.kind != EntryType::Symlink).then_some(entry.perm);
    set_owner_and_mode(dir, name, entry.uid, entry.gid, perm)?;
    let path =
        Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string()).join(OsStr::from_bytes(name));
    set_xattrs(entry, Owners::Real, |name, value| {
        fs::lsetxattr(&path, name, value, XattrFlags::empty())
    })?;
    Ok(fs::utimensat(dir, name, &times(entry.mtime), AtFlags::SYMLINK_NOFOLLOW)?)
}

fn set_xattrs(
    entry: &Entry,
    owners: Owners,
    set: impl Fn(&[u8], &[u8]) -> rustix::io::Result<()>,
) -> Result<()> {
    for (name, value) in &entry.xattrs {
        let Some(stored) = stored_name(name, entry.kind, owners) else { continue };
        let mut value = value.clone();
        // The first entry of an ACL is the owner's, who must not be locked out of the cache.
        if let (Owners::Recorded, ACCESS_ACL, Some(bits)) = (owners, &name[..], value.get_mut(6)) {
            *bits |= if entry.kind == EntryType::Directory { 7 } else { 6 };
        }
        let cannot_set = || format!("cannot set its xattr {:?}", String::from_utf8_lossy(name));
        set(&stored, &value).map_err(io::Error::from).with_context(cannot_set)?;
    }
    Ok(())
}

/// The name under which an xattr means nothing to an overlay. `None` for one that is left out.
fn stored_name(name: &[u8], kind: EntryType, owners: Owners) -> Option<Vec<u8>> {
    const OF_OVERLAYS: [&[u8]; 3] =
        [RECORD_PREFIX, b"user.fuseoverlayfs.", b"security.fuseoverlayfs."];
    // The label is the machine's to give.
    if name == b"security.selinux" || OF_OVERLAYS.iter().any(|prefix| name.starts_with(prefix)) {
        return None;
    }
    let (space, rest) = name.split_at(name.iter().position(|&byte| byte == b'.')? + 1);
    let is_marker = rest.starts_with(b"overlay.") && space != b"security.";
    match (space, owners) {
        (b"system.", _) => {
            (name == ACCESS_ACL && kind != EntryType::Symlink).then(|| name.to_vec())
        }
        (b"user.", _) if !matches!(kind, EntryType::Regular | EntryType::Directory) => None,
        (b"trusted.", Owners::Recorded) if is_marker => None,
        (b"security." | b"trusted.", Owners::Recorded) => Some([RECORD_PREFIX, name].concat()),
        // An exported layer has its markers escaped already.
        (b"user." | b"trusted.", _) if is_marker && !rest.starts_with(b"overlay.overlay.") => {
            Some([space, b"overlay.", rest].concat())
        }
        (b"user." | b"trusted." | b"security.", _) => Some(name.to_vec()),
        _ => None,
    }
}

pub fn default_acl(entry: &Entry) -> Option<&[u8]> {
    entry.xattrs.iter().find(|(name, _)| name == DEFAULT_ACL).map(|(_, value)| &value[..])
}

pub fn set_default_acl(dir: &File, acl: &[u8]) -> Result<()> {
    let set = fs::fsetxattr(dir, DEFAULT_ACL, acl, XattrFlags::empty());
    set.map_err(io::Error::from).context("cannot set a directory's default ACL")
}

/// `None` if `name` is no symlink, and stands for none.
pub fn read_symlink(dir: &File, name: &[u8], owners: Owners) -> Result<Option<Vec<u8>>> {
    if owners == Owners::Real {
        return match fs::readlinkat(dir, name, Vec::new()) {
            Err(Errno::INVAL) => Ok(None),
            target => Ok(Some(target?.into_bytes())),
        };
    }
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut file = File::from(fs::openat(dir, name, flags, Mode::empty())?);
    let mut record = [0; 64];
    match fs::fgetxattr(&file, RECORD, &mut record) {
        Ok(length) if record[..length].ends_with(b":symlink") => {
            let mut target = Vec::new();
            file.read_to_end(&mut target)?;
            Ok(Some(target))
        }
        Ok(_) | Err(Errno::NODATA) => Ok(None),
        Err(errno) => Err(errno.into()),
    }
}

/// Makes `to` like `from`, which is in another layer of the same form.
pub fn copy(from: &File, to: &File, owners: Owners) -> Result<()> {
    let stat = fs::fstat(from)?;
    if owners == Owners::Real {
        fs::fchown(to, Some(Uid::from_raw(stat.st_uid)), Some(Gid::from_raw(stat.st_gid)))?;
    }
    fs::fchmod(to, Mode::from_raw_mode(stat.st_mode))?;
    let (mut names, mut value) = (vec![0; LONGEST_XATTR], vec![0; LONGEST_XATTR]);
    let length = match fs::flistxattr(from, &mut names[..]) {
        Err(Errno::NOTSUP) => 0,
        length => length?,
    };
    for name in names[..length].split(|&byte| byte == 0) {
        if !matches!(name, b"" | b"security.selinux") {
            let length = fs::fgetxattr(from, name, &mut value[..])?;
            fs::fsetxattr(to, name, &value[..length], XattrFlags::empty())?;
        }
    }
    Ok(set_mtime(to, mtime_of(&stat))?)
}

/// Gives the real symlink, device or pipe `name` the owner, mode and mtime in `stat`.
pub fn copy_special(stat: &fs::Stat, dir: &File, name: &[u8]) -> Result<()> {
    let perm = (!fs::FileType::from_raw_mode(stat.st_mode).is_symlink()).then_some(stat.st_mode);
    set_owner_and_mode(dir, name, stat.st_uid, stat.st_gid, perm)?;
    Ok(fs::utimensat(dir, name, &times(mtime_of(stat)), AtFlags::SYMLINK_NOFOLLOW)?)
}

/// The user, group and mode that are recorded for a directory of a [`Owners::Recorded`] layer.
pub fn recorded_owner(dir: &Path) -> Option<(u32, u32, u32)> {
    let mut record = [0; 64];
    let length = fs::lgetxattr(dir, RECORD, &mut record).ok()?;
    Override::parse(&record[..length]).ok().map(|it| (it.uid, it.gid, it.perm))
}
