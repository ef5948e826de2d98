//! One budget for all of a user's processes on a device, kept in a few bytes of shared memory.
//!
//! One job is in flight at a time. The turn passes to the longest waiter, and it is a lease: when its holder is killed
//! or stopped, a waiter takes it over. Nothing in the file has to be cleaned up or can be left inconsistent.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, SystemTime};

use rustix::io::Errno;
use rustix::thread::futex::{self, Flags, Timespec};

use crate::sys::{Ledger, MappedLedger};

/// A turn that lasts this long is taken over.
const LEASE: Timespec = Timespec { tv_sec: 0, tv_nsec: 500_000_000 };
/// How much unused allowance is kept, so that a slow job does not lower the average rate.
pub(crate) const CREDIT: Duration = Duration::from_millis(100);
/// Reservations further ahead than this mean that the clock was set back.
const HORIZON: Duration = Duration::from_secs(300);

// The turn's two low bits. The others count turns, so that a holder can tell when it was taken over.
const STATE: u32 = 0b11;
const FREE: u32 = 0;
const HELD: u32 = 1;
/// Free, but only for one who has waited.
const OFFERED: u32 = 2;

pub(crate) enum Share {
    Shared(MappedLedger),
    Alone(Ledger),
}

/// The right to have a job in flight.
pub(crate) struct Turn<'a> {
    ledger: &'a Ledger,
    held: u32,
}

impl Share {
    pub fn join(device: Option<u64>) -> Share {
        let shared = device.and_then(|device| {
            let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
            let name = format!("writeback-budget-{}-{major}.{minor}", outer_uid());
            // /dev/shm comes first because every process agrees on it, whatever its environment.
            let directories =
                [Some("/dev/shm".into()), std::env::var_os("XDG_RUNTIME_DIR"), Some("/run".into())];
            directories
                .into_iter()
                .flatten()
                .map(PathBuf::from)
                .filter(|path| path.is_absolute())
                .find_map(|path| {
                    let path = path.join(&name);
                    Share::open(&path)
                        .inspect_err(|error| {
                            log::debug!("cannot share {}: {error}", path.display())
                        })
                        .ok()
                })
        });
        shared.unwrap_or_else(|| Share::Alone(Ledger::default()))
    }

    pub fn open(path: &Path) -> io::Result<Share> {
        let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .mode(0o600)
            .custom_flags(flags)
            .open(path)?;
        let status = file.metadata()?;
        let is_private =
            status.uid() == rustix::process::geteuid().as_raw() && status.mode() & 0o077 == 0;
        if !(status.is_file() && status.nlink() == 1 && is_private) {
            return Err(io::Error::other("it is not a private file of this user"));
        }
        MappedLedger::new(file.as_fd()).map(Share::Shared)
    }

    fn ledger(&self) -> &Ledger {
        match self {
            Share::Shared(ledger) => ledger,
            Share::Alone(ledger) => ledger,
        }
    }

    /// Books `time` of the caps' allowance, and returns how long it is until the booking begins.
    pub fn reserve(&self, time: Duration) -> Duration {
        // Unlike the monotonic clock, this one is the same in every time namespace and after a reboot.
        self.reserve_at(time, SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
    }

    pub fn reserve_at(&self, time: Duration, now: Duration) -> Duration {
        let begin = |reserved_until| match Duration::from_nanos(reserved_until) {
            until if until > now + HORIZON => now,
            until => until.max(now.saturating_sub(CREDIT)),
        };
        let book = |until| {
            (begin(until) + time.min(HORIZON / 2)).as_nanos().try_into().unwrap_or(u64::MAX)
        };
        begin(self.ledger().reserved_until.update(SeqCst, SeqCst, book)).saturating_sub(now)
    }

    pub fn take_turn(&self) -> Turn<'_> {
        let ledger = self.ledger();
        let (mut was_woken, mut expired) = (false, None);
        loop {
            let seen = ledger.turn.load(SeqCst);
            if seen & STATE == FREE
                || (seen & STATE == OFFERED && was_woken)
                || expired == Some(seen)
            {
                let held = (seen | STATE).wrapping_add(1) | HELD;
                if ledger.turn.compare_exchange(seen, held, SeqCst, SeqCst).is_ok() {
                    return Turn { ledger, held };
                }
                continue;
            }
            match futex::wait(&ledger.turn, Flags::empty(), seen, Some(&LEASE)) {
                Ok(()) => was_woken = true,
                Err(Errno::AGAIN | Errno::INTR) => {}
                Err(_) => expired = Some(seen),
            }
        }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let turn = &self.ledger.turn;
        let pass =
            |from, to| turn.compare_exchange(from, self.held & !STATE | to, SeqCst, SeqCst).is_ok();
        let wake_one = || futex::wake(turn, Flags::empty(), 1).is_ok_and(|woken| woken > 0);
        if pass(self.held, OFFERED) && !wake_one() && pass(self.held & !STATE | OFFERED, FREE) {
            // Someone may have begun to wait since the offer.
            wake_one();
        }
    }
}

/// The user's id outside this user namespace, inside which every rootless user is 0.
fn outer_uid() -> u32 {
    let uid = rustix::process::geteuid().as_raw();
    fs::read_to_string("/proc/self/uid_map")
        .ok()
        .and_then(|map| map_outward(uid, &map))
        .unwrap_or(uid)
}

pub(crate) fn map_outward(uid: u32, uid_map: &str) -> Option<u32> {
    uid_map.lines().find_map(|line| {
        let mut numbers = line.split_whitespace().map(|number| number.parse::<u32>().ok());
        let (inside, outside, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        outside.checked_add(uid.checked_sub(inside).filter(|&offset| offset < count)?)
    })
}
