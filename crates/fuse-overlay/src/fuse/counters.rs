//! How many requests of each kind have arrived, what they moved and how long they took.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

macro_rules! requests {
    ($($kind:ident $name:literal)*) => {
        #[derive(Clone, Copy)]
        pub enum Op { $($kind),* }

        const NAMES: &[&str] = &[$($name),*];
    };
}

requests! {
    Lookup "lookup" Forget "forget" Getattr "getattr" Setattr "setattr" Readlink "readlink"
    Mknod "mknod" Mkdir "mkdir" Unlink "unlink" Rmdir "rmdir" Symlink "symlink" Rename "rename"
    Link "link" Open "open" Read "read" Write "write" Flush "flush" Release "release"
    Fsync "fsync" Opendir "opendir" Readdirplus "readdirplus"
    Releasedir "releasedir" Fsyncdir "fsyncdir" Statfs "statfs" Setxattr "setxattr"
    Getxattr "getxattr" Listxattr "listxattr" Removexattr "removexattr" Create "create"
    Fallocate "fallocate" Lseek "lseek" CopyFileRange "copy_file_range" Tmpfile "tmpfile"
    Syncfs "syncfs" Other "other"
}

impl Op {
    pub fn name(self) -> &'static str {
        NAMES[self as usize]
    }
}

pub struct Counters {
    requests: [Counter; NAMES.len()],
    /// In bytes.
    pub read: Counter,
    /// In bytes.
    pub written: Counter,
}

impl Default for Counters {
    fn default() -> Self {
        let (read, written) = Default::default();
        Self { requests: std::array::from_fn(|_| Counter::default()), read, written }
    }
}

impl Counters {
    pub fn count(&self, op: Op) {
        self.requests[op as usize].add(1);
    }

    pub fn snapshot(&self) -> BTreeMap<String, u64> {
        let counts = self.requests.iter().map(Counter::get);
        NAMES.iter().map(|&name| name.into()).zip(counts).collect()
    }
}

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

const BOUNDS_US: [u64; 13] = [
    10, 30, 100, 300, 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000, 3_000_000,
    10_000_000,
];

#[derive(Default)]
pub struct Latency {
    /// One for each bound, and one for what is slower.
    buckets: [Counter; BOUNDS_US.len() + 1],
    sum_ns: Counter,
}

impl Latency {
    pub fn record(&self, time: Duration) {
        let nanoseconds = time.as_nanos() as u64;
        self.buckets[BOUNDS_US.partition_point(|bound| bound * 1000 < nanoseconds)].add(1);
        self.sum_ns.add(nanoseconds);
    }

    /// Each bound with the number of requests within it, and the number of all.
    pub fn cumulative(&self) -> (Vec<(u64, u64)>, u64) {
        let mut total = 0;
        let totals = self.buckets.each_ref().map(|bucket| {
            total += bucket.get();
            total
        });
        (BOUNDS_US.into_iter().zip(totals).collect(), total)
    }

    pub fn sum_us(&self) -> u64 {
        self.sum_ns.get() / 1000
    }
}

#[test]
fn a_bucket_includes_its_bound_and_all_that_is_quicker() {
    let latency = Latency::default();
    for nanoseconds in [0, 10_000, 10_001, 60_000_000_000] {
        latency.record(Duration::from_nanos(nanoseconds));
    }
    let (buckets, count) = latency.cumulative();
    assert_eq!((buckets[0], buckets[1], buckets[12]), ((10, 2), (30, 3), (10_000_000, 3)));
    assert_eq!((count, latency.sum_us()), (4, 60_000_020));
}
