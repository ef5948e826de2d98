//! The FUSE adapter: the only code that knows fuser, and none that knows what an overlay is.

mod adapter;
#[path = "transport/busy_poll.rs"]
mod busy_poll;
#[path = "page_cache/flush.rs"]
mod cache;
mod convert;
mod counters;
#[path = "handlers/data.rs"]
mod data;
#[path = "page_cache/dirty.rs"]
mod dirty_pages;
#[path = "page_cache/expire.rs"]
mod expire;
#[path = "page_cache/guesses.rs"]
mod guesses;
#[path = "transport/held.rs"]
mod held;
#[path = "handlers/ioctl.rs"]
mod ioctl;
pub mod kernel;
mod negotiate;
#[path = "passthrough.rs"]
mod opens;
#[path = "transport/pool.rs"]
mod pool;
#[path = "page_cache/read_ahead.rs"]
mod read_ahead;
#[path = "handlers/listing.rs"]
mod readdir;
#[path = "transport/readers.rs"]
mod readers;
mod root;
#[path = "handlers/mod.rs"]
mod serve;
#[path = "workarounds/session.rs"]
mod session;
#[path = "transport/gate.rs"]
mod stop;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use fuser::{InitFlags, Notifier, Session, SessionACL};
pub use root::Root;

pub use self::negotiate::CAP_ENDS_PASSTHROUGH;
use crate::ops::{Attempts, RestartCause};
use crate::options::{Access, Feature};
use crate::overlay::Overlay;
use crate::saved::SINGLE;
use crate::saved::schema::{Connection, Handshake};
use crate::sys::{self, ResultExt};

/// More are started when these are stuck.
const FEWEST_THREADS: usize = 2;
const MOST_THREADS: usize = 8;
/// The address space that a thread for requests takes: fuser's buffer, and two stacks.
const SPACE_PER_THREAD: u64 = 21 << 20;
/// What is left for the heap and the other threads.
const SPARE_SPACE: u64 = 32 << 20;

/// What the request handlers and the server's handle both use.
struct Shared {
    overlay: Arc<Overlay>,
    root: Root,
    counters: counters::Counters,
    pool: pool::Pool,
    /// For notifications that wait for other requests, which may need a thread of `pool`.
    notifying: pool::Pool,
    readers: readers::Readers,
    busy_poll: busy_poll::BusyPoll,
    held: held::HeldReplies,
    dirty_pages: dirty_pages::DirtyPages,
    opens: opens::Opens,
    read_ahead: read_ahead::ReadAhead,
    attempts: Attempts,
    gate: stop::Gate,
    terms: OnceLock<negotiate::Terms>,
    notifier: OnceLock<Notifier>,
}

/// Serves one overlay on one FUSE connection.
pub struct Server {
    shared: Arc<Shared>,
    ended: Arc<OnceLock<()>>,
    /// Where the mount was made, and its device.
    mounted: Option<(PathBuf, u64)>,
    /// Held for a flush of the cache, which takes over the suspects that another would have to see.
    flushing: parking_lot::Mutex<()>,
}

impl Server {
    /// `device` must have its filesystem. `mounted` is where that is or will be, and its `st_dev`.
    pub fn start(
        overlay: Arc<Overlay>,
        device: OwnedFd,
        mounted: Option<(PathBuf, u64)>,
        root: Root,
    ) -> io::Result<Self> {
        if let Some((_, device)) = mounted {
            overlay.mounted_as(device);
        }
        let server = Self::launch(overlay, device, mounted, root, None)?;
        let connection = Connection {
            handshake: server.shared.terms().handshake,
            root_is_subdirectory: root == Root::Subdirectory,
        };
        server.shared.overlay.tree.table.saved.put(SINGLE, &connection);
        Ok(server)
    }

    /// Goes on where a dead server has stopped. `mounted` is its mountpoint and device number.
    pub fn restore(
        overlay: Arc<Overlay>,
        device: OwnedFd,
        mounted: Option<(PathBuf, u64)>,
        cause: RestartCause,
    ) -> io::Result<Self> {
        let Connection { handshake, root_is_subdirectory } =
            overlay.tree.table.saved.get(SINGLE).ok_or(io::ErrorKind::InvalidData)?;
        let root = if root_is_subdirectory { Root::Subdirectory } else { Root::Top };
        // Before any thread reads, or the requests that it had would come twice.
        if can_resend(&overlay, handshake) {
            session::resend(device.as_fd())?;
        }
        Self::launch(overlay, device, mounted, root, Some((handshake, cause)))
    }

    fn launch(
        overlay: Arc<Overlay>,
        device: OwnedFd,
        mounted: Option<(PathBuf, u64)>,
        root: Root,
        resumed: Option<(Handshake, RestartCause)>,
    ) -> io::Result<Self> {
        sys::fix_allocator_thresholds();
        let processors = rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count());
        let threads = (processors as usize).clamp(FEWEST_THREADS, MOST_THREADS);
        let threads = threads_that_fit(overlay.options.threads.unwrap_or(threads))?;
        let busy_poll = busy_poll::BusyPoll::new(&device, overlay.options.busy_poll, processors);
        let cause = resumed.map(|(_, cause)| cause);
        let shared = Arc::new(Shared {
            opens: opens::Opens::new(&overlay, device.as_fd())?,
            attempts: Attempts::new(&overlay.tree.table.saved, cause),
            gate: Default::default(),
            overlay,
            root,
            counters: Default::default(),
            pool: Default::default(),
            notifying: Default::default(),
            readers: readers::Readers::new(threads)?,
            busy_poll,
            held: Default::default(),
            dirty_pages: dirty_pages::DirtyPages::new(cause),
            read_ahead: read_ahead::ReadAhead::new(&device)?,
            terms: OnceLock::new(),
            notifier: OnceLock::new(),
        });
        let acl = match shared.overlay.options.mount.access {
            Some(Access::OwnerAndRoot) => SessionACL::RootAndOwner,
            _ => SessionACL::All,
        };
        let (watched, adapter) = (device.try_clone()?, adapter::Adapter(shared.clone()));
        let session = match resumed {
            Some((handshake, _)) => handshake.join(adapter, device.as_fd(), acl, threads),
            None => Session::from_fd(adapter, device, acl, session::with_threads(threads)),
        }?;
        shared.notifier.get_or_init(|| session.notifier());
        let listener = Arc::downgrade(&shared);
        shared.overlay.tree.on_renumbering(move |node| {
            listener.upgrade().into_iter().for_each(|to| to.expire_number(node));
        });

        let ended = Arc::new(OnceLock::new());
        let (signal, finishing) = (ended.clone(), shared.clone());
        let watching = shared.clone();
        let watchdog = std::thread::Builder::new().name("watchdog".into());
        let watchdog = watchdog.spawn(move || watching.watch_readers(&watched, acl))?;
        std::thread::Builder::new().name("session".into()).spawn(move || {
            run(session);
            join(watchdog);
            finishing.held.end();
            finishing.notifying.finish();
            finishing.pool.finish();
            finishing.opens.release_all(&finishing.overlay);
            signal.get_or_init(|| ());
        })?;
        Ok(Self { shared, ended, mounted, flushing: Default::default() })
    }

    pub fn root(&self) -> Root {
        self.shared.root
    }

    pub fn warnings(&self) -> Vec<String> {
        self.shared.terms().warnings.clone()
    }

    /// Returns once the kernel has ended the session and every request is done.
    pub fn wait(&self) {
        self.ended.wait();
    }

    /// Gives a function that does what [`Self::wait`] does, for another thread.
    pub fn waiter(&self) -> impl FnOnce() + Send + use<> {
        let ended = self.ended.clone();
        move || *ended.wait()
    }

    pub fn can_resend(&self) -> bool {
        can_resend(&self.shared.overlay, self.shared.terms().handshake)
    }

    pub fn has_ended(&self) -> bool {
        self.ended.get().is_some()
    }

    pub fn counters(&self) -> &counters::Counters {
        &self.shared.counters
    }

    pub fn requests(&self) -> BTreeMap<&'static str, u64> {
        self.shared.counters.snapshot()
    }

    /// The ids of the nodes that are passed through at this moment.
    pub fn backed_nodes(&self) -> Vec<u64> {
        self.shared.opens.backed()
    }

    pub fn io_mode(&self) -> &'static str {
        let is_capped = self.shared.overlay.quota.is_enforced();
        if self.shared.terms().passthrough && !is_capped { "passthrough" } else { "cached" }
    }
}

fn can_resend(overlay: &Overlay, handshake: Handshake) -> bool {
    handshake.offered & InitFlags::FUSE_HAS_RESEND.bits() != 0
        && overlay.options.allows(Feature::Resend)
}

/// An allocation that fails would end the process, with the mount in place.
fn threads_that_fit(wanted: usize) -> io::Result<usize> {
    let Some(left) = sys::process::address_space_left() else { return Ok(wanted) };
    sys::use_one_heap();
    match left.saturating_sub(SPARE_SPACE) / SPACE_PER_THREAD {
        0 => Err(io::Error::other("the limit on address space is too low; raise `ulimit -v`")),
        fit => Ok(wanted.min(fit as usize)),
    }
}

fn run(session: Session<adapter::Adapter>) {
    sys::credentials::obey_quotas().or_log("give up CAP_SYS_RESOURCE");
    if let Err(error) = session.run() {
        log::error!("the FUSE session failed: {error}");
    }
}

fn join(thread: JoinHandle<()>) {
    if thread.join().is_err() {
        log::error!("a thread of the FUSE server panicked");
    }
}

impl Shared {
    /// Returns once the connection has ended, and the extra threads with it.
    fn watch_readers(self: &Arc<Self>, device: &OwnedFd, acl: SessionACL) {
        let mut extra = Vec::new();
        let add_thread = || {
            let (adapter, threads) = (adapter::Adapter(self.clone()), threads_that_fit(1)?);
            let session = self.terms().handshake.join(adapter, device.as_fd(), acl, threads)?;
            extra.push(std::thread::Builder::new().name("session".into()).spawn(|| run(session))?);
            Ok(())
        };
        let may_grow = self.overlay.options.threads.is_none();
        self.readers.watch(device.as_fd(), may_grow.then_some(add_thread));
        extra.into_iter().for_each(join);
    }

    fn terms(&self) -> &negotiate::Terms {
        self.terms.get_or_init(Default::default)
    }
}
