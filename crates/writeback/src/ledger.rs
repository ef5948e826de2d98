//! The few bytes that the processes with one budget have in common, and the file that holds them.
//!
//! The user's other programs can truncate, overwrite, lock or remove that file. So it is read and
//! written by system calls alone, what fails the checksum counts as empty, and no wait is unbounded.

use std::fs::{File, TryLockError};
use std::num::NonZeroU32;
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use host::OrLog;
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::sys::FileFutex;

/// The lock is held for two system calls, so a holder who takes this long has been stopped.
const LOCK_PATIENCE: Duration = Duration::from_millis(100);
const LOCK_RETRY: Duration = Duration::from_micros(200);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ledger {
    /// The ticket whose turn it is. It comes first in the file, where it is the futex.
    pub serving: u32,
    pub next_ticket: u32,
    /// The holder of a long turn counts this up to show that it is alive.
    pub renewals: u64,
    /// The time, in nanoseconds since 1970, up to which the caps are spoken for.
    pub reserved_until: u64,
}

impl Ledger {
    const SIZE: usize = 32;

    fn encode(self) -> Vec<u8> {
        let tickets = [self.serving, self.next_ticket].map(u32::to_ne_bytes);
        let others = [self.renewals, self.reserved_until, self.checksum()].map(u64::to_ne_bytes);
        [tickets.as_flattened(), others.as_flattened()].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (tickets, others) = bytes.split_at_checked(8)?;
        let (&[serving, next_ticket], &[renewals, reserved_until, checksum]) =
            (tickets.as_chunks().0, others.as_chunks().0)
        else {
            return None;
        };
        let ledger = Self {
            serving: u32::from_ne_bytes(serving),
            next_ticket: u32::from_ne_bytes(next_ticket),
            renewals: u64::from_ne_bytes(renewals),
            reserved_until: u64::from_ne_bytes(reserved_until),
        };
        (ledger.checksum() == u64::from_ne_bytes(checksum)).then_some(ledger)
    }

    /// The sum must be the same in every build, which the standard library's hashers do not promise.
    fn checksum(self) -> u64 {
        let fields =
            [self.serving.into(), self.next_ticket.into(), self.renewals, self.reserved_until];
        let mix = |sum: u64, field: u64| {
            (sum ^ field).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29)
        };
        fields.into_iter().fold(1, mix)
    }
}

pub(crate) struct LedgerFile {
    path: PathBuf,
    state: Mutex<State>,
}

struct State {
    file: File,
    futex: Arc<FileFutex>,
    /// Keeps this process to its caps while the file holds nothing.
    reserved_until: u64,
    /// Whether the last wait for the lock was in vain.
    is_lock_stuck: bool,
}

/// Why a wait has ended.
#[derive(PartialEq, Eq)]
pub(crate) enum Wait {
    /// The ledger may have changed.
    Woken,
    TimedOut,
}

impl LedgerFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let (file, futex) = open_private(path)?;
        let state = State { file, futex, reserved_until: 0, is_lock_stuck: false };
        Ok(Self { path: path.into(), state: Mutex::new(state) })
    }

    /// Reads the ledger, changes it and writes it back, as one step for all processes.
    pub fn update<T>(&self, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut state = self.state.lock();
        // systemd empties /dev/shm at a user's logout. Later mounts would have a file of their own.
        if state.file.metadata().is_ok_and(|status| status.nlink() == 0)
            && let Ok(reopened) = open_private(&self.path)
        {
            (state.file, state.futex) = reopened;
        }
        state.lock_file();
        let mut bytes = [0; Ledger::SIZE];
        let stored =
            state.file.read_exact_at(&mut bytes, 0).ok().and_then(|()| Ledger::decode(&bytes));
        let mut ledger =
            stored.unwrap_or(Ledger { reserved_until: state.reserved_until, ..Ledger::default() });
        let outcome = change(&mut ledger);
        state.reserved_until = ledger.reserved_until;
        let is_changed = stored != Some(ledger);
        let written =
            if is_changed { state.file.write_all_at(&ledger.encode(), 0) } else { Ok(()) };
        state.file.unlock().and(written).or_debug(format_args!("update {}", self.path.display()));
        outcome
    }

    /// Sleeps for at most `limit` while `serving` has the turn, unless `ticket` is woken.
    pub fn wait(&self, ticket: u32, serving: u32, limit: Duration) -> Wait {
        let futex = self.state.lock().futex.clone();
        match futex.wait(serving, group_of(ticket), limit) {
            // The last of these means that the file has just been truncated.
            Ok(()) | Err(Errno::AGAIN | Errno::INTR | Errno::FAULT) => Wait::Woken,
            Err(Errno::TIMEDOUT) => Wait::TimedOut,
            Err(_) => {
                thread::sleep(limit);
                Wait::TimedOut
            }
        }
    }

    /// Wakes the process that waits with `ticket`, or else all.
    pub fn wake(&self, ticket: Option<u32>) {
        let waiters = ticket.map_or(NonZeroU32::MAX, group_of);
        self.state.lock().futex.wake(waiters).or_debug("pass on the turn");
    }
}

/// A futex tells 32 groups of waiters apart, which spares most of them a needless wake-up.
fn group_of(ticket: u32) -> NonZeroU32 {
    NonZeroU32::new(1 << (ticket % 32)).unwrap_or(NonZeroU32::MAX)
}

impl State {
    /// Without the lock two updates can cross, which costs no more than one turn out of order.
    fn lock_file(&mut self) {
        let start = Instant::now();
        loop {
            if !matches!(self.file.try_lock(), Err(TryLockError::WouldBlock)) {
                self.is_lock_stuck = false;
                return;
            }
            self.is_lock_stuck |= start.elapsed() > LOCK_PATIENCE;
            if self.is_lock_stuck {
                return;
            }
            thread::sleep(LOCK_RETRY);
        }
    }
}

fn open_private(path: &Path) -> io::Result<(File, Arc<FileFutex>)> {
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY;
    let mut how = File::options();
    let file =
        how.read(true).write(true).create(true).mode(0o600).custom_flags(flags).open(path)?;
    let status = file.metadata()?;
    let is_private =
        status.uid() == rustix::process::geteuid().as_raw() && status.mode() & 0o077 == 0;
    if !(status.is_file() && status.nlink() == 1 && is_private) {
        return Err(io::Error::other("it is not a private file of this user"));
    }
    // A full filesystem is better found out now, while another place can be tried.
    rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), 0, Ledger::SIZE as u64)?;
    let futex = FileFutex::new(file.as_fd())?;
    Ok((file, Arc::new(futex)))
}
