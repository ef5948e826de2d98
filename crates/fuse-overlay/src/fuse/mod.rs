//! Serving an overlay to the kernel. This is the only code that knows fuser.
//!
//! `adapter` translates a request and `handlers` serves it, on a thread from `transport`.
//! `page_cache` owns what the kernel has cached, and `passthrough` the files that bypass the daemon.

mod adapter;
mod convert;
mod counters;
mod handlers;
mod in_flight;
pub mod kernel;
mod negotiate;
mod page_cache;
mod passthrough;
mod root;
mod transport;
mod workarounds;

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, OnceLock};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, Instant};

use adapter::Adapter;
use fuser::{InitFlags, Session, SessionACL};
use handlers::Handlers;
pub use in_flight::OpenRequest;
pub use negotiate::CAP_ENDS_PASSTHROUGH;
use page_cache::{Mounted, PageCache};
pub use root::Root;
use transport::Transport;
pub use workarounds::is_log_noise;

use crate::ops::{Attempts, RestartCause};
use crate::options::{Access, Feature};
use crate::overlay::Overlay;
use crate::saved::SINGLE;
use crate::saved::schema::{Connection, Handshake};
use crate::sync::Counter;
use crate::sys::{self, OrLog};
use crate::tree::Stale;

/// The exit status of a server that could not start, as for lack of threads, and has left all as a
/// kill would. It is EX_TEMPFAIL.
pub const TRY_AGAIN: u8 = 75;
/// How long an upgrade waits for a quiet moment.
const PATIENCE: Duration = Duration::from_secs(20);

/// Serves one overlay on one FUSE connection.
pub struct Server {
    handlers: Arc<Handlers>,
    ended: Arc<OnceLock<()>>,
}

impl Server {
    /// `device` must have its filesystem. `mounted` is where that is or will be.
    pub fn start(
        overlay: Arc<Overlay>,
        device: OwnedFd,
        mounted: Option<Mounted>,
        root: Root,
    ) -> io::Result<Self> {
        mounted.iter().for_each(|(_, device)| overlay.mounted_as(*device));
        let server = Self::launch(overlay, device, mounted, root, None)?;
        let (handshake, root_is_subdirectory) =
            (server.handlers.terms().handshake, root == Root::Subdirectory);
        let saved = &server.handlers.tree.table.saved;
        saved.put(SINGLE, &Connection { handshake, root_is_subdirectory });
        Ok(server)
    }

    /// Goes on where the last server has stopped.
    pub fn restore(
        overlay: Arc<Overlay>,
        device: OwnedFd,
        mounted: Option<Mounted>,
        cause: RestartCause,
    ) -> io::Result<Self> {
        let saved = overlay.tree.table.saved.get(SINGLE);
        let Connection { handshake, root_is_subdirectory } =
            saved.ok_or(io::ErrorKind::InvalidData)?;
        let root = if root_is_subdirectory { Root::Subdirectory } else { Root::Top };
        // Before any thread reads, or the requests that it had would come twice.
        if can_resend(&overlay, handshake) {
            workarounds::resend(device.as_fd())?;
        }
        let nameless = overlay.tree.table.nodes().into_iter().filter(|node| node.is_removed());
        let nameless: Vec<_> = nameless.map(|node| node.id).collect();
        let server = Self::launch(overlay, device, mounted, root, Some((handshake, cause)))?;
        if !nameless.is_empty() {
            server.handlers.recount(nameless);
        }
        Ok(server)
    }

    fn launch(
        overlay: Arc<Overlay>,
        device: OwnedFd,
        mounted: Option<Mounted>,
        root: Root,
        restart: Option<(Handshake, RestartCause)>,
    ) -> io::Result<Self> {
        let (tree, transport) =
            (overlay.tree.clone(), Arc::new(Transport::new(&device, &overlay)?));
        let page_cache = PageCache::new(
            tree.clone(),
            transport.clone(),
            &device,
            (root, mounted),
            restart.is_some(),
        );
        let page_cache = Arc::new(page_cache?);
        let listener = Arc::downgrade(&page_cache);
        tree.on_renumbering(move |node| {
            listener.upgrade().iter().for_each(|it| it.expire_number(node))
        });
        let acl = match overlay.options.mount.access {
            Some(Access::OwnerAndRoot) => SessionACL::RootAndOwner,
            _ => SessionACL::All,
        };
        let handlers = Arc::new(Handlers {
            passthrough: passthrough::Passthrough::new(&overlay, device.as_fd())?,
            attempts: Attempts::new(&tree.table.saved, restart.map(|(_, cause)| cause)),
            overlay,
            tree,
            transport,
            page_cache,
            counters: Default::default(),
            in_flight: Default::default(),
            root,
            is_successor: restart.is_some(),
            terms: OnceLock::new(),
        });
        // After an error, the next server needs the backing files that a drop would close.
        let for_next_server = ManuallyDrop::new(restart.map(|_| handlers.clone()));
        let (watched, adapter) = (device.try_clone()?, Adapter(handlers.clone()));
        let threads = handlers.transport.threads;
        let session = match restart {
            Some((handshake, _)) => {
                workarounds::join(handshake, adapter, device.as_fd(), acl, threads)
            }
            None => workarounds::start(adapter, device, acl, threads),
        }?;
        handlers.page_cache.connect(session.notifier());

        let ended = Arc::new(OnceLock::new());
        let (signal, watching, finishing) = (ended.clone(), handlers.clone(), handlers.clone());
        let watchdog = Builder::new().name("watchdog".into());
        let watchdog = watchdog.spawn(move || watch_readers(&watching, &watched, acl))?;
        Builder::new().name("session".into()).spawn(move || {
            if !run(session) && finishing.tree.table.saved.is_on() {
                std::process::exit(TRY_AGAIN.into());
            }
            join(watchdog);
            finishing.transport.held.end();
            finishing.page_cache.finish();
            finishing.transport.decoders.pool.finish();
            finishing.transport.pool.finish();
            finishing.passthrough.release_all();
            signal.get_or_init(|| ());
        })?;
        drop(ManuallyDrop::into_inner(for_next_server));
        Ok(Self { handlers, ended })
    }

    /// Stops at a moment when no request is half done. After success the process has to exit, and
    /// after an error it serves as before.
    pub fn stop(&self) -> io::Result<()> {
        let (Handlers { transport, attempts, tree, .. }, start) = (&*self.handlers, Instant::now());
        // Where the kernel can send requests again, it is enough that none is at work on the layers.
        while !self.can_resend()
            && !transport.try_to_rest(|| attempts.is_idle(), || self.wake_a_reader())
        {
            if start.elapsed() > PATIENCE || self.has_ended() {
                let why = "before Linux 6.9 that needs a quiet moment, and a mount that is still attached";
                return Err(io::Error::other(why));
            }
        }
        tree.stop();
        Ok(())
    }

    /// Only a request gets a thread out of its read. If nobody reads this one, the next server does.
    fn wake_a_reader(&self) {
        let Some((root, device)) = self.handlers.page_cache.mounted.clone() else { return };
        let ask = move || sys::on_own_mount(&root, device, |root| root.statvfs().map(drop));
        Builder::new().spawn(ask).or_debug("wake a reader");
    }

    /// Brings pages that are dirty in the mount's own cache, as of shared mappings, to the upper.
    pub fn flush_cache(&self) -> io::Result<()> {
        if self.handlers.tree.is_read_only() || self.has_ended() {
            return Ok(());
        }
        self.handlers.page_cache.flush()
    }

    pub fn expire(&self, stale: Vec<Stale>) -> io::Result<()> {
        self.handlers.page_cache.expire_stale(stale)
    }

    /// Gives a function that does what [`Self::expire`] does, for another thread.
    pub fn expirer(&self) -> impl FnOnce(Vec<Stale>) -> io::Result<()> + Send + use<> {
        let cache = self.handlers.page_cache.clone();
        move |stale| cache.expire_stale(stale)
    }

    pub fn root(&self) -> Root {
        self.handlers.root
    }

    pub fn warnings(&self) -> Vec<String> {
        self.handlers.terms().warnings.clone()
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
        can_resend(&self.handlers.overlay, self.handlers.terms().handshake)
    }

    fn has_ended(&self) -> bool {
        self.ended.get().is_some()
    }

    pub fn counters(&self) -> &counters::Counters {
        &self.handlers.counters
    }

    pub fn in_flight(&self) -> &in_flight::InFlight {
        &self.handlers.in_flight
    }

    pub fn takes_syncfs(&self) -> bool {
        self.handlers.terms().syncfs
    }

    /// The ids of the nodes that are passed through at this moment.
    pub fn backed_nodes(&self) -> Vec<u64> {
        self.handlers.passthrough.backed()
    }

    pub fn io_mode(&self) -> &'static str {
        let is_capped = self.handlers.overlay.quota.is_enforced();
        if self.handlers.terms().passthrough && !is_capped { "passthrough" } else { "cached" }
    }
}

fn can_resend(overlay: &Overlay, handshake: Handshake) -> bool {
    handshake.offered & InitFlags::FUSE_HAS_RESEND.bits() != 0
        && overlay.options.allows(Feature::Resend)
}

/// False if the session has failed, and the connection may not have ended.
fn run(session: Session<Adapter>) -> bool {
    sys::credentials::obey_quotas().or_log("give up CAP_SYS_RESOURCE");
    session.run().or_log("serve requests").is_some()
}

fn join(thread: JoinHandle<()>) {
    if thread.join().is_err() {
        log::error!("a thread of the FUSE server panicked");
    }
}

/// Returns once the connection has ended, and the extra threads with it.
fn watch_readers(handlers: &Arc<Handlers>, device: &OwnedFd, acl: SessionACL) {
    let (handshake, mut extra) = (handlers.terms().handshake, Vec::new());
    let add_thread = || {
        let (adapter, threads) = (Adapter(handlers.clone()), workarounds::threads_that_fit(1)?);
        let session = workarounds::join(handshake, adapter, device.as_fd(), acl, threads)?;
        let transport = handlers.transport.clone();
        let serve = move || {
            if !run(session) {
                transport.readers.take_back_extra_thread();
            }
        };
        extra.push(Builder::new().name("session".into()).spawn(serve)?);
        Ok(())
    };
    let may_grow = handlers.tree.options().threads.is_none();
    // The log may be on the disk that hangs, and must not stop the watchdog or fill the pool.
    let logging = Counter::default();
    let look_at_requests = || {
        if let Some(turn) = logging.add_below(1)
            && let Some(line) =
                handlers.in_flight.newly_overdue(&handlers.tree.table, Instant::now())
        {
            handlers.transport.pool.run(move || {
                log::warn!("{line}");
                drop(turn);
            });
        }
    };
    let is_idle = || handlers.in_flight.count() == 0;
    handlers.transport.readers.watch(
        device.as_fd(),
        may_grow.then_some(add_thread),
        is_idle,
        look_at_requests,
    );
    extra.into_iter().for_each(join);
}
