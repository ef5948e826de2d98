//! Noticing that an archive has been written to, so that no new byte passes for an old one.
//!
//! A write moves the file's times before its data can be read. So what was read before a look
//! that finds the old times is the old data.

use std::os::unix::ffi::OsStrExt;
use std::thread::sleep;
use std::time::Duration;

use host::fs::{Handle, Stat, nanoseconds, now};
use layer::format::digest;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::fault::{Fault, Result};

/// The kernel's coarse clock moves at least this often.
const TICK: Duration = Duration::from_millis(10);

/// One state of a file. A server saves it for a restart, so the order of the fields is a format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub mtime: i64,
    pub ctime: i64,
    /// A hash of what else moves the ctime: the name, the count of links, the mode and the owner.
    pub standing: u64,
}

impl Stamp {
    fn of(file: &Handle, stat: &Stat) -> Self {
        let name = layer::hash(file.place().describe().as_os_str().as_bytes());
        let [nlink, perm, uid, gid] = [stat.nlink, stat.perm, stat.uid, stat.gid].map(u64::from);
        let (mtime, ctime) = (nanoseconds(stat.mtime), nanoseconds(stat.ctime));
        Self { size: stat.size, mtime, ctime, standing: digest(&[name, nlink, perm, uid, gid]) }
    }

    pub fn take(file: &Handle) -> Result<Self> {
        Ok(Self::of(file, &file.stat()?))
    }

    /// Waits until a write could no longer leave the file with the time that it has.
    pub fn wait_until_past(&self) {
        let rounding = Duration::from_secs((self.mtime % 1_000_000_000 == 0).into());
        let age = u64::try_from(now().saturating_sub(self.mtime)).map(Duration::from_nanos);
        if let Some(left) = age.ok().and_then(|age| (TICK + rounding).checked_sub(age)) {
            sleep(left);
        }
    }
}

pub struct Watch {
    /// `None` once the file has changed.
    stamp: Mutex<Option<Stamp>>,
    /// Whether a ctime that nothing explains counts as an edit that has put the mtime back.
    heeds_ctime: bool,
}

impl Watch {
    pub fn new(stamp: Stamp, heeds_ctime: bool) -> Self {
        Self { stamp: Mutex::new(Some(stamp)), heeds_ctime }
    }

    pub fn confirm(&self, file: &Handle) -> Result<()> {
        let stat = file.stat()?;
        let mut known = self.stamp.lock();
        let before = known.ok_or(Fault::Changed)?;
        let has_data = |size, mtime| (size, mtime) == (before.size, before.mtime);
        if !has_data(stat.size, nanoseconds(stat.mtime)) {
            *known = None;
        } else if self.heeds_ctime && nanoseconds(stat.ctime) != before.ctime {
            // A rename moves the ctime a moment before the name.
            sleep(TICK);
            let now = Stamp::take(file)?;
            let is_explained = now.ctime == before.ctime || now.standing != before.standing;
            *known = (is_explained && has_data(now.size, now.mtime)).then_some(now);
        }
        known.map(drop).ok_or(Fault::Changed)
    }
}
