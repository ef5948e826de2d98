//! The handle on a mounted overlay.

mod attach;
mod bind;
mod cap;
mod checkpoints;
mod fusermount;
mod mountpoint;
mod prompt;
mod selected;
mod source;
mod status;
mod tools;

use std::os::fd::OwnedFd;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use attach::Device;
pub use checkpoints::Checkpoints;
use host::{Context, Error, ErrorKind, Result, ensure, failure};
pub use mountpoint::Mountpoint;
use parking_lot::{RwLock, RwLockReadGuard};
pub use selected::Selected;
pub use status::{Layout, State, Status, Traffic};
use writeback::{Barrier, Budget};

use crate::durability::Guarantee;
use crate::fuse::{Root, Server};
use crate::options::Options;
use crate::overlay::Overlay;
use crate::saved::schema::Tuning;
use crate::saved::{SINGLE, Saved};
use crate::sys::{Filesystem, Handle, OrLog};
use crate::tools::Layers;

/// A mounted overlay, served by threads of this process.
///
/// Dropping the handle unmounts lazily. Its threads end once the last user is gone and the changes
/// are durable. They do not outlive the process, so call [`drain`](Self::drain) before it exits.
///
/// ```no_run
/// use fuse_overlay::{Mount, Options};
///
/// let options = Options::new().lower("image").upper("upper").work("work");
/// let mount = Mount::new(&options, "merged")?;
/// std::fs::write("merged/greeting", "hello")?;
/// mount.unmount()?;
/// mount.drain(None)?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Mount {
    overlay: Arc<Overlay>,
    pub(crate) server: Server,
    pub(crate) device: Device,
    /// `None` if someone else attached the device.
    mountpoint: Option<Mountpoint>,
    layout: Layout,
    drained: AtomicBool,
    /// Shared by the calls that read the lower layers without a request.
    lowers_are_closed: RwLock<bool>,
    /// Held from a restore until the kernel has dropped what it changed.
    restoring: parking_lot::Mutex<()>,
}

impl Mount {
    /// Opens the layers, mounts them and starts serving. After an error nothing is mounted.
    ///
    /// Root, also of a user namespace, mounts directly. Other users need `fusermount3`.
    pub fn new(options: &Options, mountpoint: impl AsRef<Path>) -> Result<Self> {
        Self::attach(options, mountpoint.as_ref(), &Saved::default())
    }

    pub(crate) fn attach(options: &Options, mountpoint: &Path, saved: &Saved) -> Result<Self> {
        options.check()?;
        let path = mountpoint::prepare(mountpoint)?;
        let mut device = Device::open()?;
        Self::with_overlay(options, Some(&path), saved, |overlay| {
            let mut bound = None;
            if bind::is_wanted(options) {
                match bind::attach(overlay, &mut device, &path) {
                    Ok(server) => bound = Some(server),
                    Err(error) => {
                        log::info!("using mount(2), so paths cost other users a request: {error}");
                        device = Device::open()?;
                    }
                }
            }
            if bound.is_none() {
                device = device.attach(&path, &options.mount, overlay.tree.is_read_only())?;
            }
            // Until the server runs, any other look at the mountpoint may wait for ever.
            let served = Mountpoint::at(path.clone()).and_then(|at| {
                let server = bound.map_or_else(|| serve(overlay, &device, Some(&at)), Ok)?;
                Ok((server, device, Some(at)))
            });
            if served.is_err()
                && let Err(error) = mountpoint::detach(&path)
            {
                log::error!("{error}");
            }
            served
        })
    }

    /// Checks that this process may open `/dev/fuse`, as every mount must.
    pub fn check_device() -> Result<()> {
        Device::open().map(drop)
    }

    /// Checks that the kernel has no known fault for which mounts take a slower, safe mode.
    pub fn check_kernel() -> Result<()> {
        ensure!(!crate::fuse::kernel::no_open_can_deadlock(), Unsupported,
            "it has CVE-2025-68821, so each open of a file costs a request";
            "upgrade it, or mount with no_open=on if its maker has fixed that");
        Ok(())
    }

    /// Checks that an upper layer in `dir` could be changed without waiting for its disk.
    pub fn check_ordering(dir: impl AsRef<Path>) -> Result<()> {
        let dir = Handle::locate(dir.as_ref())?;
        let filesystem = dir.filesystem()?;
        let cost = match Guarantee::of(filesystem, dir.stat()?.dev) {
            Guarantee::Volatile | Guarantee::Journal | Guarantee::Transactions => return Ok(()),
            Guarantee::OrderedMetadata => "its journal does not cover data",
            Guarantee::Unordered if filesystem == Filesystem::Ext4 => {
                "it has no journal of its own"
            }
            Guarantee::Unordered => "it is not known to keep changes in order",
        };
        Err(failure!(Unsupported,
            "{cost}, so each copy-up and each rename over a file waits until all of that file is on the disk";
            "put upper layers on ext4 with a journal and default options, on XFS or on btrfs"))
    }

    /// Serves a `/dev/fuse` descriptor that someone else has mounted, and will unmount.
    pub fn from_device(options: &Options, device: OwnedFd) -> Result<Self> {
        Self::adopt(options, device, &Saved::default())
    }

    pub(crate) fn adopt(options: &Options, device: OwnedFd, saved: &Saved) -> Result<Self> {
        options.check()?;
        let device = Device::adopt(device)?;
        Self::with_overlay(options, None, saved, |overlay| {
            device.number().inspect(|&number| overlay.mounted_as(number));
            Ok((serve(overlay, &device, None)?, device, None))
        })
    }

    fn with_overlay(
        options: &Options,
        path: Option<&Path>,
        saved: &Saved,
        start: impl FnOnce(&Arc<Overlay>) -> Result<(Server, Device, Option<Mountpoint>)>,
    ) -> Result<Self> {
        let layout = Layout::new(options, path, &Layout::current_dir());
        let overlay = Overlay::start(options, path, saved)?;
        if options.read_only {
            Layers::refuse_if_unrecovered(&overlay)?;
        }
        let (server, device, mountpoint) = start(&overlay).inspect_err(|_| overlay.abandon())?;
        overlay.begin_baseline();
        if overlay.durability.awaits_predecessors() {
            let (overlay, thread) = (Arc::downgrade(&overlay), std::thread::Builder::new());
            let thread =
                thread.name("catch-up".into()).spawn(move || outlast_predecessors(&overlay));
            thread.or_log("wait for the upper's last daemon");
        }
        Ok(Self::of(overlay, server, device, mountpoint, layout))
    }

    pub(crate) fn of(
        overlay: Arc<Overlay>,
        server: Server,
        device: Device,
        mountpoint: Option<Mountpoint>,
        layout: Layout,
    ) -> Self {
        let (drained, lowers_are_closed, restoring) = Default::default();
        Self { overlay, server, device, mountpoint, layout, drained, lowers_are_closed, restoring }
    }

    /// What the user should know about this mount, such as a feature that is not permitted.
    pub fn warnings(&self) -> Vec<String> {
        [self.overlay.warnings(), self.server.warnings(), self.device.warnings()].concat()
    }

    /// Where the overlay was mounted, unless it came [from a device](Self::from_device).
    pub fn mountpoint(&self) -> Option<&Mountpoint> {
        self.mountpoint.as_ref()
    }

    /// The `st_dev` of the mount's files, if it is known.
    pub fn device_number(&self) -> Option<u64> {
        self.mountpoint().map(Mountpoint::device_number).or_else(|| self.device.number())
    }

    /// Whether the kernel still uses the overlay.
    pub fn state(&self) -> State {
        if self.device.is_connected() { State::Mounted } else { State::Draining }
    }

    /// The mount's settings and counters at this moment.
    pub fn status(&self) -> Status {
        let writeback = self.overlay.durability.writeback();
        let usage = self.usage();
        Status {
            state: self.state(),
            layout: self.layout.clone(),
            read_only: self.overlay.tree.is_read_only(),
            io: self.server.io_mode().into(),
            syncfs_is_barrier: self.syncfs_is_barrier(),
            budget: writeback.budget(),
            cap: self.cap(),
            upper_bytes: usage.map(|used| used.bytes as u64),
            upper_inodes: usage.map(|used| used.inodes as u64),
            writeback: writeback.stats(),
            facts: self.overlay.facts(),
            traffic: Traffic::of(&self.server, &self.overlay.tree.table),
            requests: self.server.counters().snapshot(),
        }
    }

    fn syncfs_is_barrier(&self) -> bool {
        let is_fuseblk = self.overlay.tree.layers.reading.exclusions.is_fuseblk();
        (self.server.takes_syncfs() || is_fuseblk && host::kernel_version() >= [6, 18, 0])
            && self.overlay.durability.owes_syncfs()
    }

    /// Returns once every change made so far is durable, or with the first write error.
    pub fn sync(&self) -> Result<()> {
        self.barrier()?.finish().map_err(lost)
    }

    /// Starts a [`sync`](Self::sync), for a caller that wants to see its progress or limit the wait.
    pub fn barrier(&self) -> Result<Barrier> {
        self.flush_cache()?;
        self.overlay.durability.barrier().context("cannot sync the upper layer")
    }

    /// Moves pages that are dirty in the mount's own cache, such as those of shared mappings, into
    /// the upper layer. This does not make them durable.
    pub fn flush_cache(&self) -> Result<()> {
        // An unmount, before or during the call, has flushed the cache itself.
        let is_mounted = || self.state() == State::Mounted;
        match is_mounted().then(|| self.server.flush_cache()) {
            Some(Err(error)) if is_mounted() => {
                Err(Error::io("cannot flush the mount's cache", error))
            }
            _ => Ok(()),
        }
    }

    /// The writeback budget in force.
    pub fn budget(&self) -> Budget {
        self.overlay.durability.writeback().budget()
    }

    /// Replaces the writeback budget.
    pub fn tune(&self, budget: Budget) {
        self.overlay.durability.writeback().tune(budget);
        self.save_tuning();
    }

    fn save_tuning(&self) {
        self.saved().put(SINGLE, &Tuning(format!("{},{}", self.budget(), self.cap())));
    }

    pub(crate) fn saved(&self) -> &Saved {
        &self.overlay.tree.table.saved
    }

    /// Shows changes that were made directly in a lower layer, at and below these paths.
    ///
    /// The paths start at the mount's root. With none, everything is refreshed.
    pub fn refresh(&self, paths: &[PathBuf]) -> Result<()> {
        let _lowers = self.open_lowers()?;
        let paths: Vec<_> = paths.iter().map(|path| below_root(path)).collect::<Result<_>>()?;
        let stale = self.overlay.refresh(&paths).map_err(Into::into);
        stale.and_then(|stale| self.server.expire(stale)).context("cannot refresh the mount")
    }

    /// Unmounts without waiting for the disk. Fails if the mount is in use.
    pub fn unmount(&self) -> Result<()> {
        self.leave(Mountpoint::unmount)
    }

    /// Unmounts lazily: the mount leaves its directory at once, and is served until its last user
    /// is gone.
    pub fn detach(&self) -> Result<()> {
        self.leave(Mountpoint::detach)
    }

    /// See [`Mountpoint::unmount_promptly`].
    pub fn unmount_promptly(&self, lazy: bool) -> Result<()> {
        self.leave(|at| at.unmount_until(lazy, || self.state() == State::Draining))
    }

    fn leave(&self, unmount: impl FnOnce(&Mountpoint) -> Result<()>) -> Result<()> {
        let Some(mountpoint) = self.own_mountpoint()? else { return Ok(()) };
        // On older kernels an unmount drops the pages of a closed mapping that are still queued.
        if let Err(error) = self.flush_cache() {
            log::warn!("{error}");
        }
        unmount(mountpoint)
    }

    /// `None` once the overlay is unmounted, for its device number may be another mount's by then.
    fn own_mountpoint(&self) -> Result<Option<&Mountpoint>> {
        if self.state() == State::Draining {
            return Ok(None);
        }
        let unknown =
            || failure!(Unsupported, "only the program that mounted the device can unmount it");
        self.mountpoint().ok_or_else(unknown).map(Some)
    }

    /// Blocks until the overlay is unmounted, by whomever, and its last user is gone.
    pub fn wait(&self) {
        self.server.wait();
    }

    /// [Waits](Self::wait), then lets go of the lower layers, so that their filesystems can be
    /// unmounted during the [drain](Self::drain). Calls that read them fail from then on.
    ///
    /// The layers stay open if such a call is under way, or if the drain needs them.
    pub fn close_lowers(&self) {
        self.wait();
        let unused = self.lowers_are_closed.try_write();
        if let Some(mut closed) = unused.filter(|_| !self.overlay.durability.needs_lowers()) {
            self.overlay.close_lowers();
            *closed = true;
        }
    }

    /// Keeps the lower layers open.
    fn open_lowers(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let closed = self.lowers_are_closed.read_recursive();
        ensure!(!*closed, NotFound, "the overlay is no longer mounted";
            "name its layers with --lower and --upper");
        Ok(closed)
    }

    /// [Waits](Self::wait), then flushes what is left, on the budget and for at most `limit`.
    ///
    /// Returns whether everything is durable. The rest is left to the kernel's own writeback.
    pub fn drain(&self, limit: Option<Duration>) -> Result<bool> {
        self.wait();
        self.drained.store(true, Relaxed);
        Ok(self.overlay.drain(limit).map_err(lost)?.complete)
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        if self.mountpoint.is_some()
            && let Err(error) = self.leave(|at| at.follow(self.server.root()).detach())
        {
            log::warn!("{error}");
        }
        if *self.drained.get_mut() {
            return;
        }
        // The mount may still be in use, and its backlog holds the flusher and descriptors.
        let (wait, overlay) = (self.server.waiter(), self.overlay.clone());
        let drain = std::thread::Builder::new().name("drain".into()).spawn(move || {
            wait();
            if let Err(error) = overlay.drain(None) {
                log::error!("{}", lost(error));
            }
        });
        drain.or_log("drain a dropped mount");
    }
}

fn serve(overlay: &Arc<Overlay>, device: &Device, at: Option<&Mountpoint>) -> Result<Server> {
    let mounted = at.map(|at| (at.path().to_owned(), at.device_number()));
    device
        .duplicate()
        .and_then(|fd| Server::start(overlay.clone(), fd, mounted, Root::Top))
        .context("cannot start serving the mount")
}

/// Until they are gone, a restart would take all that has changed since their time for dirty.
fn outlast_predecessors(overlay: &Weak<Overlay>) {
    loop {
        std::thread::sleep(Duration::from_secs(1));
        let waiting = overlay.upgrade().filter(|it| it.durability.awaits_predecessors());
        let settle = |it: Arc<Overlay>| it.durability.settle_with_predecessors();
        if waiting.and_then(|it| settle(it).or_log("take over a backlog")).is_none() {
            return;
        }
    }
}

fn lost(error: writeback::WriteError) -> Error {
    Error::io("some changes are not durable", error).with_kind(ErrorKind::NotDurable)
}

fn below_root(path: &Path) -> Result<PathBuf> {
    ensure!(!path.components().any(|part| part == Component::ParentDir), InvalidInput,
        "the path {} contains ..", path.display(); "give it from the mount's root");
    Ok(path.components().filter(|part| matches!(part, Component::Normal(_))).collect())
}
