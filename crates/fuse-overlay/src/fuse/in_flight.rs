//! The requests that have been read and not answered, so that a stuck mount can say why.
//!
//! Nothing here waits for a lock that a stuck request could hold.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use slab::Slab;
use smallvec::SmallVec;

use super::counters::{Latency, Op};
use crate::node::Table;

/// A request that takes this long gets a line in the log.
const VERY_LONG: Duration = Duration::from_secs(10);
/// Of a longer path only the end is told.
const LONGEST_PATH: usize = 4096;

#[derive(Clone)]
struct Request {
    op: Op,
    node: u64,
    /// Empty unless the request is about a name in the directory `node`.
    name: SmallVec<[u8; 64]>,
    pid: u32,
    start: Instant,
}

#[derive(Default)]
pub struct InFlight {
    requests: Mutex<Slab<Request>>,
    /// The requests that began up to here have had their turn in the log.
    logged_until: Mutex<Option<Instant>>,
    pub latency: Latency,
}

/// Keeps a request in flight. It is dropped on whichever thread has answered.
pub struct Ticket(Arc<InFlight>, usize);

impl Drop for Ticket {
    fn drop(&mut self) {
        let request = self.0.requests.lock().remove(self.1);
        self.0.latency.record(request.start.elapsed());
    }
}

/// A request that has yet to be answered.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct OpenRequest {
    /// The time since the daemon read it.
    pub age_ms: u64,
    /// Such as `read`.
    pub kind: String,
    /// From the mount's root, with bytes that are not UTF-8 replaced. `None` for a deleted file.
    pub path: Option<String>,
    /// The calling thread, unless that is outside the daemon's PID namespace.
    pub pid: Option<u32>,
    /// That thread's name.
    pub command: Option<String>,
}

impl std::fmt::Display for OpenRequest {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{} of {}", self.kind, self.path.as_deref().unwrap_or("a deleted file"))?;
        if let Some(pid) = self.pid {
            write!(out, " by {} (pid {pid})", self.command.as_deref().unwrap_or("a process"))?;
        }
        write!(out, ", for {:.1} s", self.age_ms as f64 / 1e3)
    }
}

impl InFlight {
    pub fn begin(
        self: &Arc<Self>,
        op: Op,
        node: u64,
        name: &OsStr,
        pid: u32,
        start: Instant,
    ) -> Ticket {
        let name = SmallVec::from_slice(name.as_bytes());
        Ticket(self.clone(), self.requests.lock().insert(Request { op, node, name, pid, start }))
    }

    pub fn count(&self) -> usize {
        self.requests.lock().len()
    }

    fn oldest_of(&self, counts: impl Fn(&Request) -> bool) -> Option<(Request, usize)> {
        let requests = self.requests.lock();
        let matching = || requests.iter().map(|(_, request)| request).filter(|it| counts(it));
        Some((matching().min_by_key(|request| request.start)?.clone(), matching().count()))
    }

    pub fn oldest(&self, table: &Table) -> Option<OpenRequest> {
        self.oldest_of(|_| true).map(|(request, _)| request.describe(table, Instant::now()))
    }

    /// One line for the requests that have come to take very long since the last call.
    pub fn newly_overdue(&self, table: &Table, now: Instant) -> Option<String> {
        let limit = now.checked_sub(VERY_LONG)?;
        let before = self.logged_until.lock().replace(limit);
        let (oldest, count) = self.oldest_of(|it| it.start <= limit && Some(it.start) > before)?;
        let others = if count > 1 { format!(", and {} more", count - 1) } else { String::new() };
        Some(format!("still waiting: {}{others}", oldest.describe(table, now)))
    }
}

impl Request {
    fn describe(&self, table: &Table, now: Instant) -> OpenRequest {
        let pid = Some(self.pid).filter(|&pid| pid != 0);
        OpenRequest {
            age_ms: now.saturating_duration_since(self.start).as_millis() as u64,
            kind: self.op.name().into(),
            path: self.path(table),
            pid,
            command: pid.and_then(host::process::name_of),
        }
    }

    fn path(&self, table: &Table) -> Option<String> {
        let step = |name: &[u8]| format!("/{}", String::from_utf8_lossy(name));
        let mut path = if self.name.is_empty() { String::new() } else { step(&self.name) };
        let mut at = self.node;
        while at != crate::ino::ROOT {
            let Some(link) = table.peek_at_name(at).filter(|_| path.len() < LONGEST_PATH) else {
                return Some(format!("...{path}"));
            };
            let (parent, name) = link?;
            (at, path) = (parent, step(name.as_bytes()) + &path);
        }
        Some(if path.is_empty() { "/".into() } else { path })
    }
}

#[test]
fn a_request_that_takes_very_long_is_logged_once_even_if_its_node_is_locked() {
    let home = tempfile::tempdir().unwrap();
    std::fs::create_dir(home.path().join("dir")).unwrap();
    let (options, saved) =
        (crate::Options::new().lower(home.path()), crate::saved::Saved::create());
    let tree =
        crate::overlay::Overlay::start(&options, None, &saved.unwrap()).unwrap().tree.clone();
    let dir = tree.child(&tree.root, "dir".as_ref()).unwrap().unwrap();
    let (in_flight, _stuck) = (Arc::new(InFlight::default()), dir.state());
    let tickets = ["name", ""]
        .map(|name| in_flight.begin(Op::Lookup, dir.id, name.as_ref(), 0, Instant::now()));
    let start = Instant::now();
    let after =
        |seconds| in_flight.newly_overdue(&tree.table, start + Duration::from_secs(seconds));
    assert_eq!(after(1), None);
    let line = after(11).unwrap();
    assert!(line.contains("lookup of /dir/name, for 1") && line.ends_with("and 1 more"), "{line}");
    assert_eq!(after(12), None);
    drop(tickets);
    assert_eq!((in_flight.count(), in_flight.latency.cumulative().1), (0, 2));
}
