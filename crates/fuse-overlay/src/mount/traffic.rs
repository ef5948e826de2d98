//! How much data a mount has moved, and how long its requests took.

use serde::{Deserialize, Serialize};

use crate::fuse::Server;

/// Only what reaches the daemon counts: no read from the kernel's cache, and no passthrough.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
}

impl Traffic {
    pub(super) fn of(server: &Server) -> Self {
        let counters = server.counters();
        let (latency_buckets, latency_count) = counters.latency.cumulative();
        Self {
            read_bytes: counters.read.get(),
            written_bytes: counters.written.get(),
            latency_buckets,
            latency_count,
            latency_sum_us: counters.latency.sum_us(),
        }
    }
}
