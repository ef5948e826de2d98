//! File status.

use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{
    AtFlags, StatxAttributes, StatxFlags, StatxTimestamp, UTIME_NOW, UTIME_OMIT, makedev,
};

use super::{
    Access, Errno, FileType, Filesystem, Handle, Place, Result, ResultExt, Timespec, call,
};

pub const TIME_NOW: Timespec = Timespec { tv_sec: 0, tv_nsec: UTIME_NOW };
pub const TIME_UNCHANGED: Timespec = Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT };

const SECOND: i64 = 1_000_000_000;

pub fn timespec(time: SystemTime) -> Timespec {
    let nanos = match time.duration_since(UNIX_EPOCH) {
        Ok(after) => after.as_nanos() as i128,
        Err(before) => -(before.duration().as_nanos() as i128),
    };
    let second = i128::from(SECOND);
    Timespec { tv_sec: nanos.div_euclid(second) as _, tv_nsec: nanos.rem_euclid(second) as _ }
}

pub fn from_nanoseconds(nanos: i64) -> Timespec {
    Timespec { tv_sec: nanos.div_euclid(SECOND), tv_nsec: nanos.rem_euclid(SECOND) as _ }
}

pub const SETUID: u32 = 0o4000;
pub const SETGID: u32 = 0o2000;
pub const STICKY: u32 = 0o1000;

/// In nanoseconds since 1970.
pub fn now() -> i64 {
    nanoseconds(timespec(SystemTime::now()))
}

/// Whether a file's `time` may be `since` or later. Some filesystems round times down to a second.
pub fn has_changed_since(time: Timespec, since: i64) -> bool {
    let rounding = if time.tv_nsec == 0 { 999_999_999 } else { 0 };
    nanoseconds(time).saturating_add(rounding) >= since
}

/// Since 1970. A time after the year 2262 counts as that year.
pub fn nanoseconds(time: Timespec) -> i64 {
    time.tv_sec.saturating_mul(SECOND).saturating_add(time.tv_nsec as _)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stat {
    pub dev: u64,
    pub ino: u64,
    pub kind: FileType,
    /// The mode without its type bits.
    pub perm: u32,
    pub nlink: u32,
    pub uid: u32,
    pub gid: u32,
    pub rdev: u64,
    pub size: u64,
    /// In units of 512 bytes.
    pub blocks: u64,
    pub blksize: u32,
    pub atime: Timespec,
    pub mtime: Timespec,
    pub ctime: Timespec,
    /// `None` where the filesystem keeps no time of birth, or a server would have to be asked.
    pub btime: Option<Timespec>,
    /// The mount through which it was reached.
    pub mount: u64,
    pub is_mountpoint: bool,
    /// Immutable or append-only.
    pub is_locked: bool,
}

impl Stat {
    pub fn is_dir(&self) -> bool {
        self.kind == FileType::Directory
    }

    pub fn is_file(&self) -> bool {
        self.kind == FileType::RegularFile
    }

    pub fn identity(&self) -> (u64, u64) {
        (self.dev, self.ino)
    }

    /// The bytes of the disk that the file takes.
    pub fn allocated(&self) -> u64 {
        self.blocks.saturating_mul(512)
    }

    pub fn may_have_holes(&self) -> bool {
        self.allocated() < self.size
    }
}

impl Handle {
    pub fn stat(&self) -> Result<Stat> {
        self.place().stat()
    }

    /// Undoes what a hidden change did to the times.
    pub fn restore_times(&self, before: &Stat) -> Result<()> {
        self.set_times(before.atime, before.mtime)
    }
}

impl Place<'_> {
    /// The filesystem of this file, which has `stat`. That takes a call only on entering a mount.
    pub fn filesystem(self, stat: &Stat) -> Result<Filesystem> {
        let (handle, name) = self.parts();
        match handle.known_mount.get(stat.mount) {
            Some(known) => Ok(known),
            None if name.is_some() && stat.is_mountpoint => self.open(Access::Path)?.filesystem(),
            None => handle.filesystem().inspect(|&it| handle.known_mount.set(stat.mount, it)),
        }
    }

    /// No server is asked for the time of birth: some never answer, and their caller cannot be killed.
    pub fn stat(self) -> Result<Stat> {
        let cached = self.stat_cached()?;
        // Only a server can refuse to say what it is.
        let filesystem =
            self.filesystem(&cached).unless(&[Errno::NOSYS, Errno::OPNOTSUPP, Errno::ACCESS])?;
        let btime = match filesystem.unwrap_or(Filesystem::Remote) {
            Filesystem::Remote => None,
            Filesystem::Overlay | Filesystem::Other => cached.btime,
            _ => return Ok(cached),
        };
        Ok(Stat { btime, ..self.statx(AtFlags::empty(), StatxFlags::BASIC_STATS)? })
    }

    /// Does not ask a FUSE daemon or a file server, so it is safe on our own mount.
    pub fn stat_cached(self) -> Result<Stat> {
        let stat =
            self.statx(AtFlags::STATX_DONT_SYNC, StatxFlags::BASIC_STATS | StatxFlags::BTIME)?;
        // The kernel has a server's time of birth only while another program's request is cached.
        let known = self.parts().0.known_mount.get(stat.mount);
        Ok(Stat { btime: stat.btime.filter(|_| known != Some(Filesystem::Remote)), ..stat })
    }

    fn statx(self, flags: AtFlags, wanted: StatxFlags) -> Result<Stat> {
        let (handle, name) = self.parts();
        let flags = flags | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::EMPTY_PATH;
        let raw =
            call("statx", || rustix::fs::statx(handle, name.unwrap_or_default(), flags, wanted))?;
        let time = |at: StatxTimestamp| Timespec { tv_sec: at.tv_sec, tv_nsec: at.tv_nsec.into() };
        Ok(Stat {
            dev: makedev(raw.stx_dev_major, raw.stx_dev_minor),
            ino: raw.stx_ino,
            kind: FileType::from_raw_mode(raw.stx_mode.into()),
            perm: u32::from(raw.stx_mode) & 0o7777,
            nlink: raw.stx_nlink,
            uid: raw.stx_uid,
            gid: raw.stx_gid,
            rdev: makedev(raw.stx_rdev_major, raw.stx_rdev_minor),
            size: raw.stx_size,
            blocks: raw.stx_blocks,
            blksize: raw.stx_blksize,
            atime: time(raw.stx_atime),
            mtime: time(raw.stx_mtime),
            ctime: time(raw.stx_ctime),
            btime: (raw.stx_mask & StatxFlags::BTIME.bits() != 0).then(|| time(raw.stx_btime)),
            mount: raw.stx_mnt_id,
            is_mountpoint: raw.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
            is_locked: raw
                .stx_attributes
                .intersects(StatxAttributes::IMMUTABLE | StatxAttributes::APPEND),
        })
    }
}
