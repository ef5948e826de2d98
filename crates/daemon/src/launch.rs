//! Starting a daemon, and cutting it loose from its caller.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use fuse_overlay::restart::{Restart, TRY_AGAIN, Target};
use fuse_overlay::{Mount, Mountpoint};
use host::{Context, Error, ErrorKind, OrLog, Result, bail, child};
use nix::sys::signal::Signal;
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setsid};
use terminal::{exit, output};

use crate::logging::{self, Sink};
use crate::restart::{self, Supervised};
use crate::server::{Server, Service};
use crate::settings::{Patience, Settings, Setup, Stop};
use crate::{abort, sys};

/// What a new daemon tells its caller, unless it has an error to tell.
const MOUNTED: u8 = 0;

/// Mounts, calls `mounted`, and serves in the foreground until the overlay is unmounted.
pub fn serve(setup: Setup, mountpoint: &Path, mounted: impl FnOnce()) -> Result<()> {
    setup.options.check().map_err(|error| error.with_kind(ErrorKind::Usage))?;
    let ready = || {
        mounted();
        Ok(())
    };
    let settings = Settings { setup, patience: Patience::Brief, stop: Stop::OnSignal };
    live(settings, mountpoint, Sink::Stderr, ready)
}

/// Starts a daemon, and returns once the overlay is mounted.
///
/// The call forks, so no thread may exist yet. The daemon keeps none of this process's descriptors,
/// and exits once the overlay is unmounted and drained.
pub fn spawn(setup: Setup, mountpoint: &Path) -> Result<()> {
    start(setup, mountpoint, Stop::OnSignal).map(drop)
}

/// A daemon that logs to our stderr, takes no signals, and unmounts when we are done or dead.
pub struct TiedDaemon {
    pid: Pid,
    hangup: PipeWriter,
    mountpoint: PathBuf,
    device: u64,
    /// Dropping this ends the thread that watches the daemon.
    watching: Option<Sender<()>>,
}

impl TiedDaemon {
    /// As [`spawn`].
    pub fn spawn(setup: Setup, mountpoint: &Path) -> Result<Self> {
        let (watched, hangup) = io::pipe().context("cannot start the daemon")?;
        let pid = start(setup, mountpoint, Stop::OnHangup(watched.as_raw_fd()))?;
        let device = Mountpoint::find(mountpoint)?.device_number();
        Ok(Self { pid, hangup, mountpoint: mountpoint.into(), device, watching: None })
    }

    /// Starts a thread, which frees the mount's users if the daemon is killed.
    pub fn watch(&mut self) {
        let ((watching, stopped), pid, device) = (mpsc::channel(), self.pid, self.device);
        let watch = move || abort::watch(pid.as_raw().cast_unsigned(), device, &stopped);
        std::thread::Builder::new().spawn(watch).or_log("watch the daemon");
        self.watching = Some(watching);
    }

    /// Unmounts, and returns whether all changes then became durable. If not, the daemon has said why.
    pub fn finish(self) -> Result<bool> {
        drop(self.hangup);
        let is_durable = child::wait(self.pid).context("cannot wait for the daemon")? == 0;
        // A daemon that has died has left its mount.
        if !is_durable && let Ok(left) = Mountpoint::find(&self.mountpoint) {
            left.detach()?;
        }
        Ok(is_durable)
    }
}

fn start(setup: Setup, mountpoint: &Path, stop: Stop) -> Result<Pid> {
    setup.options.check().map_err(|error| error.with_kind(ErrorKind::Usage))?;
    let (waiting, outcome) = io::pipe().context("cannot start the daemon")?;
    let settings = Settings { setup, patience: Patience::UntilDurable, stop };
    let keep: Vec<_> = settings.descriptors().chain([outcome.as_raw_fd()]).collect();
    let daemon = child::fork(|| {
        let inherited = host::descriptors::take_descriptors(|number, _| keep.contains(&number));
        let mut caller = Some(Caller { outcome, inherited });
        let Err(error) = detached(settings, mountpoint, &mut caller) else { return 0 };
        match caller {
            // A caller that has gone needs no reason.
            Some(mut caller) => drop(caller.outcome.write_all(error.to_string().as_bytes())),
            None => report(&error),
        }
        exit::FAILURE
    });
    let daemon = daemon.context("cannot start the daemon")?;
    let mut said = Vec::new();
    BufReader::new(waiting)
        .read_until(MOUNTED, &mut said)
        .context("cannot hear from the daemon")?;
    if said == [MOUNTED] {
        return Ok(daemon);
    }
    match waitpid(daemon, None) {
        _ if !said.is_empty() => bail!(Other, "{}", String::from_utf8_lossy(&said)),
        Ok(WaitStatus::Signaled(_, signal, _)) => bail!(Other, "the daemon was killed by {signal}"),
        _ => bail!(Other, "the daemon exited before it had mounted"),
    }
}

/// For an error of [`Service::run`], which has written it to any log but stderr.
fn report(error: &Error) {
    if logging::is_to_stderr() {
        output::error(error);
    }
}

fn detached(settings: Settings, mountpoint: &Path, caller: &mut Option<Caller>) -> Result<()> {
    setsid().context("cannot start a session")?;
    let null = File::options().read(true).write(true).open("/dev/null");
    // A bare chroot has no /dev/null. Any descriptor that takes no writes will do.
    let null = null.or_else(|_| File::open("/")).context("cannot open /dev/null")?;
    let stop = settings.stop;
    let ready = || caller.take().map_or(Ok(()), |caller| caller.release(null, stop));
    let sink = if stop == Stop::OnSignal { Sink::Syslog } else { Sink::Stderr };
    live(settings, mountpoint, sink, ready)
}

fn live(
    mut settings: Settings,
    mountpoint: &Path,
    sink: Sink,
    ready: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let mounted_device = descriptor_number(mountpoint)
        .map(|number| {
            sys::duplicate(number).with_context(|| format!("cannot use /dev/fd/{number}"))
        })
        .transpose()?;
    logging::log_mount(&mut settings.setup, sink);
    prepare_process().context("cannot set up the daemon")?;
    // Where huge pages are the default, each thread's request buffer would occupy a whole one.
    nix::sys::prctl::set_thp_disable(true).or_debug("do without huge pages");
    let (settings, mut warnings) = (Arc::new(settings), Vec::new());
    let options = &settings.setup.options;
    warnings.extend(host::process::file_size_limit().map(|bytes| {
        format!("no file can grow past {bytes} bytes; mount without a hard `ulimit -f`")
    }));
    let supervised =
        options.restarts().then(|| restart::start(settings.clone(), restore)).transpose();
    let supervised = supervised.unwrap_or_else(|error| {
        warnings.push(format!("this mount cannot outlive its daemon: {error}"));
        None
    });
    let _writer = logging::queue_stderr(settings.stop);
    let service = Service::new().context("cannot set up the daemon")?;
    let mount = match (mounted_device, supervised.is_some()) {
        (Some(device), true) => Mount::restartable(options, Target::Device(device)),
        (None, true) => Mount::restartable(options, Target::Directory(mountpoint)),
        (Some(device), false) => Mount::from_device(options, device),
        (None, false) => Mount::new(options, mountpoint),
    }?;
    warnings.extend(mount.warnings());
    warnings.iter().for_each(|warning| logging::warn_of_mount(warning));
    // Only now: the layers may be named relative to the caller's directory, or by its descriptors.
    std::env::set_current_dir("/").or_log("leave the current directory");
    service.run(Server::new(mount, settings, supervised, warnings), None, ready)
}

/// Serves a mount in place of the last server, logs any error, and returns the exit status.
fn restore(settings: Arc<Settings>, supervised: Supervised, restart: Restart) -> u8 {
    if !logging::is_to_stderr() {
        log_panics();
    }
    host::process::use_one_heap();
    // The descriptors are the next server's too.
    let restart = ManuallyDrop::new(restart);
    let restored = Service::new().map_err(Error::from).and_then(|service| {
        Ok((service, Mount::restore(&settings.setup.options, ManuallyDrop::into_inner(restart))?))
    });
    let Some((service, (mount, socket))) = restored.or_log("take the mount over") else {
        return TRY_AGAIN;
    };
    let warnings = mount.warnings();
    let server = Server::new(mount, settings, Some(supervised), warnings);
    service.run(server, socket, || Ok(())).inspect_err(report).map_or(exit::FAILURE, |()| 0)
}

/// What a new binary does when a supervisor has run it, given the arguments after the first.
pub fn finish_upgrade(arguments: &[OsString]) -> Result<()> {
    restart::finish(arguments, restore)
}

fn log_panics() {
    std::panic::set_hook(Box::new(|panic| log::error!("{panic}")));
}

/// The N of `/dev/fd/N`, unless that is a directory to mount on.
fn descriptor_number(mountpoint: &Path) -> Option<RawFd> {
    let number = mountpoint.to_str()?.strip_prefix("/dev/fd/")?.parse().ok()?;
    (!mountpoint.is_dir()).then_some(number)
}

fn prepare_process() -> io::Result<()> {
    // The kernel has applied the umask of whoever creates a file.
    umask(Mode::empty());
    // Past RLIMIT_FSIZE a write should fail, not take the whole mount with it.
    sys::ignore_signal(Signal::SIGXFSZ)?;
    host::process::lift_limits();
    host::ids::settle();
    host::process::use_one_heap();
    Ok(())
}

/// All that ties a new daemon to the program that started it.
struct Caller {
    outcome: PipeWriter,
    inherited: Vec<OwnedFd>,
}

impl Caller {
    /// Engines read our output to its end, so every descriptor of theirs must go.
    fn release(mut self, null: File, stop: Stop) -> Result<()> {
        drop(self.inherited);
        dup2_stdin(&null)?;
        dup2_stdout(&null)?;
        if stop == Stop::OnSignal {
            dup2_stderr(&null)?;
            log_panics();
        }
        self.outcome.write_all(&[MOUNTED]).context("the caller has gone before the mount was ready")
    }
}
