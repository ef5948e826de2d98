//! Locks that end with the last descriptor of an open file.

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{self, FlockOperation};

use super::{Errno, Handle, Result, ResultExt, call};

fn whole_file(kind: libc::c_int) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 }
}

impl Handle {
    /// Takes a lock that ends with this descriptor, if nobody holds it.
    pub fn try_lock(&self) -> Result<bool> {
        self.flock(FlockOperation::NonBlockingLockExclusive)
    }

    /// Like [`Self::try_lock`], but waits a moment for a holder that is about to let go.
    pub fn lock_soon(&self) -> Result<bool> {
        self.flock_soon(FlockOperation::NonBlockingLockExclusive)
    }

    /// Takes a shared lock, and tells whether nobody else holds one.
    pub fn share_lock(&self) -> Result<bool> {
        let alone = self.lock_soon()?;
        // Others hold it exclusively for a moment, as we just did. One that keeps it is left to it.
        self.flock_soon(FlockOperation::NonBlockingLockShared).map(|_| alone)
    }

    fn flock_soon(&self, operation: FlockOperation) -> Result<bool> {
        for milliseconds in [1, 2, 4, 8, 16, 32, 64] {
            if self.flock(operation)? {
                return Ok(true);
            }
            std::thread::sleep(std::time::Duration::from_millis(milliseconds));
        }
        self.flock(operation)
    }

    fn flock(&self, operation: FlockOperation) -> Result<bool> {
        let locked = call("flock", || fs::flock(self, operation)).unless(&[Errno::WOULDBLOCK]);
        locked.map(|locked| locked.is_some())
    }

    /// Takes a shared lock that others can look for without disturbing it, as they cannot with flock(2).
    pub fn announce(&self) -> Result<()> {
        let set = || fcntl(self, FcntlArg::F_OFD_SETLK(&whole_file(libc::F_RDLCK)));
        call("fcntl", || set().map(drop).map_err(|errno| Errno::from_raw_os_error(errno as _)))
    }

    /// Whether somebody else has [announced](Self::announce) that they use this file.
    pub fn has_other_users(&self) -> Result<bool> {
        let mut found = whole_file(libc::F_WRLCK);
        call("fcntl", || {
            let asked = fcntl(self, FcntlArg::F_OFD_GETLK(&mut found));
            asked.map_err(|errno| Errno::from_raw_os_error(errno as _))
        })?;
        Ok(libc::c_int::from(found.l_type) != libc::F_UNLCK)
    }
}
