//! The disk and the clock, behind a trait so that tests can replace both.

use std::ffi::c_uint;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use libc::{SYNC_FILE_RANGE_WAIT_AFTER, SYNC_FILE_RANGE_WAIT_BEFORE, SYNC_FILE_RANGE_WRITE};
use rustix::fs::seek;
use rustix::io::{Errno, retry_on_intr};

use crate::ranges::{PAGE, whole_pages};
use crate::share::Share;
use crate::sys;

/// Bounds the work and the memory of one survey. What it leaves out goes with the fsync.
const MAX_PROBES: usize = 1 << 16;

/// What fstat says of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Status {
    pub is_linked: bool,
    /// Zero for all but regular files.
    pub size: u64,
    pub changed_at: i128,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transfer {
    Start,
    /// Waits for what was started.
    Finish,
    /// Writes all of the range and waits.
    Whole,
}

pub(crate) trait Device: Send + Sync {
    fn now(&self) -> Duration;
    fn status(&self, file: BorrowedFd) -> io::Result<Status>;
    /// The ranges below `size` that are dirty, or `None` if the kernel will not tell.
    fn dirty_ranges(&self, file: BorrowedFd, size: u64) -> Option<Vec<Range<u64>>>;
    /// The ranges below `size` that are not holes.
    fn data_ranges(&self, file: BorrowedFd, size: u64) -> Vec<Range<u64>>;
    fn transfer(&self, file: BorrowedFd, range: &Range<u64>, transfer: Transfer) -> io::Result<()>;
    fn fsync(&self, file: BorrowedFd, data_only: bool) -> io::Result<()>;
    /// How many threads may call at once.
    fn most_threads(&self) -> usize {
        usize::MAX
    }
    /// See [`Share::reserve`].
    fn reserve(&self, share: &Share, time: Duration) -> Duration;
}

pub(crate) struct Kernel {
    started: Instant,
    has_cachestat: bool,
    is_overlay: OnceLock<bool>,
}

impl Kernel {
    pub fn new(has_cachestat: bool) -> Self {
        Kernel { started: Instant::now(), has_cachestat, is_overlay: OnceLock::new() }
    }

    /// A file of a kernel overlay has no pages of its own, so `sync_file_range` and `cachestat` find none.
    fn is_overlay(&self, file: BorrowedFd) -> bool {
        const OVERLAYFS: u32 = 0x794c_7630;
        *self
            .is_overlay
            .get_or_init(|| rustix::fs::fstatfs(file).is_ok_and(|it| it.f_type as u32 == OVERLAYFS))
    }

    /// A mapping leads to the real file, and msync writes just its range. It does so only if the file is open for writing.
    fn transfer_through_overlay(
        &self,
        file: BorrowedFd,
        range: &Range<u64>,
        transfer: Transfer,
    ) -> io::Result<()> {
        if transfer == Transfer::Start {
            return Ok(());
        }
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let writable = File::options().read(true).write(true).open(path);
        match writable.and_then(|file| sys::Window::map(file.as_fd(), range)) {
            Ok(window) => window.msync(),
            Err(_) => self.fsync(file, true),
        }
    }
}

impl Device for Kernel {
    fn now(&self) -> Duration {
        self.started.elapsed()
    }

    fn status(&self, file: BorrowedFd) -> io::Result<Status> {
        let stat = rustix::fs::fstat(file)?;
        let is_regular = rustix::fs::FileType::from_raw_mode(stat.st_mode).is_file();
        Ok(Status {
            is_linked: stat.st_nlink > 0,
            size: if is_regular { stat.st_size.cast_unsigned() } else { 0 },
            changed_at: i128::from(stat.st_ctime) * 1_000_000_000 + i128::from(stat.st_ctime_nsec),
        })
    }

    /// Halves the file until each part is clean or mostly dirty.
    fn dirty_ranges(&self, file: BorrowedFd, size: u64) -> Option<Vec<Range<u64>>> {
        if !self.has_cachestat || self.is_overlay(file) {
            return None;
        }
        let (mut found, mut parts) = (Vec::new(), vec![whole_pages(0..size)]);
        for _ in 0..MAX_PROBES {
            let Some(part) = parts.pop().filter(|part| !part.is_empty()) else { break };
            let length = part.end - part.start;
            match host::unwritten(file, &part).ok()?.dirty {
                0 => {}
                dirty if dirty >= length - length / 8 => found.push(part),
                _ => {
                    let middle = part.start + length / PAGE / 2 * PAGE;
                    parts.extend([middle..part.end, part.start..middle]);
                }
            }
        }
        Some(found)
    }

    fn data_ranges(&self, file: BorrowedFd, size: u64) -> Vec<Range<u64>> {
        let ranges = host::fs::data_ranges(size, |whence| seek(file, whence)).take(MAX_PROBES);
        ranges.collect::<Result<_, _>>().unwrap_or_else(|_| std::iter::once(0..size).collect())
    }

    fn transfer(&self, file: BorrowedFd, range: &Range<u64>, transfer: Transfer) -> io::Result<()> {
        if self.is_overlay(file) {
            return self.transfer_through_overlay(file, range, transfer);
        }
        let flags: c_uint = match transfer {
            Transfer::Start => SYNC_FILE_RANGE_WRITE,
            Transfer::Finish => SYNC_FILE_RANGE_WAIT_AFTER,
            Transfer::Whole => {
                SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER
            }
        };
        let Err(error) = sys::sync_file_range(file, range, flags) else { return Ok(()) };
        match error.raw_os_error() {
            // The call is not available, which loses pacing but no data.
            Some(libc::ENOSYS | libc::EPERM | libc::EINVAL | libc::ESPIPE)
            | Some(libc::EOPNOTSUPP | libc::EINTR) => {
                if transfer == Transfer::Whole {
                    self.fsync(file, true)
                } else {
                    Ok(())
                }
            }
            _ => Err(error),
        }
    }

    fn fsync(&self, file: BorrowedFd, data_only: bool) -> io::Result<()> {
        match retry_on_intr(|| {
            if data_only { rustix::fs::fdatasync(file) } else { rustix::fs::fsync(file) }
        }) {
            // This kind of file has nothing to make durable.
            Err(Errno::INVAL) => Ok(()),
            result => Ok(result?),
        }
    }

    fn reserve(&self, share: &Share, time: Duration) -> Duration {
        share.reserve(time)
    }
}
