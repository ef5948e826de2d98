//! What a mount tells about itself.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use writeback::{Budget, Stats};

use crate::fuse::{OpenRequest, Server};
use crate::node::Table;
use crate::options::{Cap, Options};
use crate::overlay::Facts;

/// A mount's settings and counters at one moment.
#[derive(Clone, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// Whether the kernel still uses the overlay.
    pub state: State,
    /// The directories involved.
    #[serde(flatten)]
    pub layout: Layout,
    /// Whether changes are refused.
    pub read_only: bool,
    /// The data path in use, such as `cached`.
    pub io: String,
    /// Whether syncfs(2) waits until the changes are durable.
    #[serde(default)]
    pub syncfs_is_barrier: bool,
    /// The writeback budget in force.
    pub budget: Budget,
    /// The cap in force.
    #[serde(flatten)]
    pub cap: Cap,
    /// The disk space that counts against the cap. `None` without a cap, and during a long count.
    pub upper_bytes: Option<u64>,
    /// The inodes that count against the cap.
    pub upper_inodes: Option<u64>,
    /// The backlog, and how flushing goes.
    #[serde(flatten)]
    pub writeback: Stats,
    /// Copy-ups, and the formats and fallbacks chosen.
    #[serde(flatten)]
    pub facts: Facts,
    /// The bytes moved, and the time that requests took.
    #[serde(flatten)]
    pub traffic: Traffic,
    /// How many FUSE requests of each kind have arrived.
    pub requests: BTreeMap<String, u64>,
}

/// Only what reaches the daemon counts: no read from the kernel's cache, and no passthrough.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Traffic {
    /// The bytes that READ requests were answered with.
    pub read_bytes: u64,
    /// The bytes that programs wrote or copied into files. Copy-ups are not among them.
    pub written_bytes: u64,
    /// Bounds in microseconds, each with the number of requests that were answered within it.
    pub latency_buckets: Vec<(u64, u64)>,
    /// The number of requests that were timed, which includes those past the last bound.
    pub latency_count: u64,
    /// The time that they took together.
    pub latency_sum_us: u64,
    /// The requests that have been read and not yet answered.
    pub in_flight: u64,
    /// The first of them.
    pub oldest_request: Option<OpenRequest>,
}

impl Traffic {
    /// The oldest request, if it has taken so long that it may be stuck.
    pub fn slow_request(&self) -> Option<&OpenRequest> {
        self.oldest_request.as_ref().filter(|request| request.age_ms >= 1000)
    }

    pub(super) fn of(server: &Server, table: &Table) -> Self {
        let (counters, in_flight) = (server.counters(), server.in_flight());
        let (latency_buckets, latency_count) = in_flight.latency.cumulative();
        Self {
            read_bytes: counters.read.get(),
            written_bytes: counters.written.get(),
            latency_buckets,
            latency_count,
            latency_sum_us: in_flight.latency.sum_us(),
            in_flight: in_flight.count() as u64,
            oldest_request: in_flight.oldest(table),
        }
    }
}

/// The two stages in the life of a mount.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Serving requests, perhaps after a lazy unmount.
    Mounted,
    /// Unmounted; changes may still be on their way to the disk.
    Draining,
}

/// A mount's directories, for display: absolute, with bytes that are not UTF-8 replaced.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Layout {
    /// `None` if another program attached the mount.
    pub mountpoint: Option<String>,
    /// Topmost first.
    pub lowers: Vec<String>,
    /// The layer that takes the changes.
    pub upper: Option<String>,
    /// The staging directory.
    pub work: Option<String>,
    /// Whether flushing is switched off.
    pub volatile: bool,
    /// Where the options' relative paths start. A daemon has left that directory.
    #[serde(skip)]
    pub(super) here: PathBuf,
}

impl Layout {
    /// Empty if the directory is gone, so that relative paths are shown as they were given.
    pub(crate) fn current_dir() -> PathBuf {
        std::env::current_dir().unwrap_or_else(|_| PathBuf::new())
    }

    pub(crate) fn new(options: &Options, mountpoint: Option<&Path>, here: &Path) -> Self {
        let show = |path: &Path| {
            let absolute: PathBuf = here.join(path).components().collect();
            absolute.to_string_lossy().into_owned()
        };
        Self {
            mountpoint: mountpoint.map(show),
            lowers: options.lowers.iter().map(|lower| show(lower)).collect(),
            upper: options.upper.as_deref().map(show),
            work: options.work.as_deref().map(show),
            volatile: options.volatile,
            here: here.into(),
        }
    }
}
