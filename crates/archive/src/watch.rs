//! Noticing that an archive has been written to, so that no new byte passes for an old one.
//!
//! A write moves the file's times before its data can be read. So what was read before a look
//! that finds the old times is the old data.

use std::os::unix::ffi::OsStrExt;
use std::thread::sleep;
use std::time::Duration;

use host::fs::{Handle, nanoseconds, now};
use layer::format::digest;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::fault::{Fault, Result};

/// The kernel's coarse clock moves at least this often.
const TICK: Duration = Duration::from_millis(10);

/// One state of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub size: u64,
    pub mtime: i64,
    pub ctime: i64,
    /// A hash of what else moves the ctime: the name, the count of links, the mode and the owner.
    pub standing: u64,
}

impl Stamp {
    pub fn take(file: &Handle) -> Result<Self> {
        let stat = file.stat()?;
        let name = layer::hash(file.place().describe().as_os_str().as_bytes());
        let [nlink, perm, uid, gid] = [stat.nlink, stat.perm, stat.uid, stat.gid].map(u64::from);
        let (mtime, ctime) = (nanoseconds(stat.mtime), nanoseconds(stat.ctime));
        Ok(Self { size: stat.size, mtime, ctime, standing: digest(&[name, nlink, perm, uid, gid]) })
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

/// What a restart needs besides the descriptors. It is saved, so the order of the fields is a format.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Known {
    pub id: u64,
    pub stamp: Stamp,
    /// Whether a ctime that nothing explains counts as an edit that has put the mtime back.
    pub heeds_ctime: bool,
    pub has_changed: bool,
    /// The file is a cache's tar, which has its index after it.
    pub is_cached: bool,
}

type Save = Box<dyn Fn(Known) + Send>;

pub struct Watch(Mutex<(Known, Option<Save>)>);

impl Watch {
    pub fn new(known: Known) -> Self {
        Self(Mutex::new((known, None)))
    }

    /// Calls `save` now, and whenever more is known. `id` is the archive's.
    pub fn save_with(&self, id: u64, save: Save) {
        let mut state = self.0.lock();
        state.0.id = id;
        save(state.0);
        state.1 = Some(save);
    }

    pub fn confirm(&self, file: &Handle) -> Result<()> {
        let stat = file.stat()?;
        let (known, save) = &mut *self.0.lock();
        let before = known.stamp;
        let has_data = |size, mtime| (size, mtime) == (before.size, before.mtime);
        match () {
            () if known.has_changed => return Err(Fault::Changed),
            () if !has_data(stat.size, nanoseconds(stat.mtime)) => known.has_changed = true,
            () if !known.heeds_ctime || nanoseconds(stat.ctime) == before.ctime => return Ok(()),
            () => {
                // A rename moves the ctime a moment before the name.
                sleep(TICK);
                let now = Stamp::take(file)?;
                let is_explained = now.ctime == before.ctime || now.standing != before.standing;
                match is_explained && has_data(now.size, now.mtime) {
                    true => known.stamp = now,
                    false => known.has_changed = true,
                }
            }
        }
        save.iter().for_each(|save| save(*known));
        if known.has_changed { Err(Fault::Changed) } else { Ok(()) }
    }
}
