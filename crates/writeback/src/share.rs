//! One budget for all of a user's processes on a device.
//!
//! One job is in flight at a time, in the order of tickets. A turn is a lease, which its holder
//! renews while it waits for the disk. When the holder is killed or stopped, a waiter takes over.

use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;

use crate::ledger::{Ledger, LedgerFile, Wait};

/// A turn that is not renewed for this long is taken over.
pub(crate) const LEASE: Duration = Duration::from_millis(500);
const RENEWAL: Duration = Duration::from_millis(100);
/// How long a holder may be busy with anything but a write or an fsync. Opening a file can wait for
/// the disk too, but also for something that has hung in this process alone.
const LONGEST_DETOUR: Duration = Duration::from_secs(2);
/// How much unused allowance is kept, so that a slow job does not lower the average rate.
pub(crate) const CREDIT: Duration = Duration::from_millis(100);
/// Reservations further ahead than this mean that the clock was set back.
const HORIZON: Duration = Duration::from_secs(300);

pub(crate) enum Share {
    Shared(LedgerFile),
    Alone(Mutex<Ledger>),
}

/// The right to have a job in flight.
pub(crate) struct Turn<'a> {
    file: &'a LedgerFile,
    ticket: u32,
}

impl Share {
    pub fn join(device: Option<u64>) -> Share {
        let shared = device.and_then(|device| {
            let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
            // The last number is the layout's. Version 0.1.0 has another one, and a name without it.
            let name = format!("writeback-budget-{}-{major}.{minor}-2", host::ids::outer_uid());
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
                    LedgerFile::open(&path)
                        .inspect_err(|error| {
                            log::debug!("cannot share {}: {error}", path.display())
                        })
                        .ok()
                })
        });
        shared.map_or_else(|| Share::Alone(Mutex::default()), Share::Shared)
    }

    /// Books `time` of the caps' allowance, and returns how long it is until the booking begins.
    pub fn reserve(&self, time: Duration) -> Duration {
        // Unlike the monotonic clock, this one is the same in every time namespace and after a reboot.
        self.reserve_at(time, SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO))
    }

    pub fn reserve_at(&self, time: Duration, now: Duration) -> Duration {
        let book = |ledger: &mut Ledger| {
            let begin = match Duration::from_nanos(ledger.reserved_until) {
                until if until > now + HORIZON => now,
                until => until.max(now.saturating_sub(CREDIT)),
            };
            let end = begin + time.min(HORIZON / 2);
            ledger.reserved_until = end.as_nanos().try_into().unwrap_or(u64::MAX);
            begin.saturating_sub(now)
        };
        match self {
            Share::Shared(file) => file.update(book),
            Share::Alone(ledger) => book(&mut ledger.lock()),
        }
    }

    /// Waits for this process's turn, and keeps it for as long as `job` waits for the disk.
    pub fn in_turn<T>(&self, is_at_disk: impl Fn() -> bool + Send, job: impl FnOnce() -> T) -> T {
        let Share::Shared(file) = self else { return job() };
        let turn = &Turn::take(file);
        thread::scope(|scope| {
            let (_running, ended) = mpsc::channel::<()>();
            let renew = move || {
                let mut last_at_disk = Instant::now();
                while ended.recv_timeout(RENEWAL) == Err(RecvTimeoutError::Timeout) {
                    if is_at_disk() {
                        last_at_disk = Instant::now();
                    }
                    if last_at_disk.elapsed() < LONGEST_DETOUR {
                        turn.renew();
                    }
                }
            };
            if let Err(error) =
                thread::Builder::new().name("lease".into()).spawn_scoped(scope, renew)
            {
                log::debug!("this turn cannot be renewed: {error}");
            }
            job()
        })
    }
}

impl<'a> Turn<'a> {
    pub fn take(file: &'a LedgerFile) -> Self {
        let (mut drawn, mut expired) = (None, None);
        loop {
            let (ticket, seen) = file.update(|ledger| {
                let place = |ticket: u32| ticket.wrapping_sub(ledger.serving);
                // A ticket is void once it has been passed over, or the file has been emptied.
                let valid = drawn.filter(|&ticket| place(ticket) < place(ledger.next_ticket));
                let ticket = valid.unwrap_or(ledger.next_ticket);
                ledger.next_ticket = ledger.next_ticket.wrapping_add(valid.is_none().into());
                let seen = (ledger.serving, ledger.renewals);
                if expired == Some(seen) {
                    // The tickets' holders in between may be dead too, and must not cost a lease each.
                    ledger.serving = ticket;
                }
                (ticket, seen)
            });
            let (serving, _) = seen;
            if serving == ticket {
                return Self { file, ticket };
            }
            if expired == Some(seen) {
                file.wake(None);
                return Self { file, ticket };
            }
            drawn = Some(ticket);
            expired = (file.wait(ticket, serving, LEASE) == Wait::TimedOut).then_some(seen);
        }
    }

    fn renew(&self) {
        self.file.update(|ledger| {
            ledger.renewals = ledger.renewals.wrapping_add((ledger.serving == self.ticket).into());
        });
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let next = self.ticket.wrapping_add(1);
        let is_passed = self.file.update(|ledger| {
            let is_ours = ledger.serving == self.ticket && ledger.next_ticket != self.ticket;
            if is_ours {
                ledger.serving = next;
            }
            is_ours
        });
        self.file.wake(is_passed.then_some(next));
    }
}
