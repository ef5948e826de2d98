//! An upgrade: the server stops, and the supervisor runs the new binary with every descriptor.
//!
//! The new binary is first tried on the manifest alone, while the old one still serves.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode, Stdio};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use fuse_overlay::Mount;
use fuse_overlay::restart::{FORMAT, Recipe, RestartCause};
use host::{Context, Result, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use super::supervisor::Supervisor;
use super::{Board, History, LINK, Link, Patience, Settings, Stage, Stop, TakeOver};
use crate::logging::{self, Sink};
use crate::sys;

/// The first argument by which one version calls the next. The second is `TRIAL`, or the
/// manifest's descriptor.
pub const COMMAND: &str = "--resume";
const TRIAL: &str = "trial";
const TRIAL_PASSED: &str = "can resume";
const TRIAL_LIMIT: Duration = Duration::from_secs(10);

/// Every version can read this much of a manifest.
#[derive(Serialize, Deserialize)]
struct Head {
    format: u64,
    version: String,
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    #[serde(flatten)]
    head: Head,
    options: Recipe,
    patience: Patience,
    stop: Stop,
    history: History,
    state: RawFd,
    can_resend: bool,
    device: u64,
    log: Log,
    held_for_life: Vec<RawFd>,
    warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
enum Log {
    Stderr,
    Syslog,
    File(RawFd),
}

/// A new binary that has passed its trial.
pub struct Upgrade {
    link: &'static Link,
    binary: OwnedFd,
    manifest: File,
}

fn command(binary: RawFd, argument: &str) -> Command {
    let mut command = Command::new(format!("/proc/self/fd/{binary}"));
    // The first command line stays, for those who look for the daemon in a list of processes.
    let mut words = std::env::args_os().peekable();
    command.arg0(words.next().unwrap_or_default()).args([COMMAND, argument]);
    let earlier = if words.peek().is_some_and(|word| word == COMMAND) { 2 } else { 0 };
    command.args(words.skip(earlier));
    command
}

impl Upgrade {
    /// The descriptor of the saved state, or why this mount cannot be upgraded.
    pub fn check(mount: &Mount) -> Result<RawFd> {
        let link = LINK.get().context("it has no supervisor, as with restart=off; remount it")?;
        ensure!(link.is_supervised(), Unsupported, "its supervisor has died; remount it");
        mount.state_descriptor().context("its state could not be saved; remount it")
    }

    pub fn prepare(mount: &Mount, binary: OwnedFd) -> Result<Self> {
        let (state, link) = (Self::check(mount)?, LINK.get().context("it has no supervisor")?);
        let manifest = Manifest {
            head: Head { format: FORMAT, version: env!("CARGO_PKG_VERSION").into() },
            options: Recipe::of(&link.settings.options)?,
            patience: link.settings.patience,
            stop: link.settings.stop,
            history: History { upgrades: link.history.upgrades + 1, ..link.history },
            state,
            can_resend: mount.can_resend(),
            device: mount.device_number().unwrap_or(0),
            log: match logging::descriptor() {
                Some(file) => Log::File(file),
                None if logging::is_to_stderr() => Log::Stderr,
                None => Log::Syslog,
            },
            held_for_life: sys::held_for_life(),
            warnings: logging::mount_warnings(),
        };
        let mut file = File::from(memfd_create("tricklefs-manifest", MemfdFlags::CLOEXEC)?);
        file.write_all(&serde_json::to_vec(&manifest)?)?;
        file.rewind()?;
        trial(&binary, &file)?;
        file.rewind()?;
        Ok(Self { link, binary, manifest: file })
    }

    /// Ends this process, so the mount must have stopped serving.
    pub fn hand_over(self) -> ! {
        let board = &self.link.watch.shared;
        board.binary.store(self.binary.as_raw_fd(), SeqCst);
        board.manifest.store(self.manifest.as_raw_fd(), SeqCst);
        board.enter(Stage::HandingOver);
        std::process::exit(0)
    }
}

fn trial(binary: &OwnedFd, manifest: &File) -> Result<()> {
    let mut said = File::from(memfd_create("tricklefs-trial", MemfdFlags::CLOEXEC)?);
    let mut child = command(binary.as_raw_fd(), TRIAL)
        .stdin(manifest.try_clone()?)
        .stdout(Stdio::from(said.try_clone()?))
        .stderr(Stdio::from(said.try_clone()?))
        .spawn()
        .context("the new binary cannot be started where the daemon runs")?;
    let deadline = Instant::now() + TRIAL_LIMIT;
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if Instant::now() > deadline => {
                child.kill().and_then(|()| child.wait())?;
                bail!(Other, "the new binary did not answer within {TRIAL_LIMIT:?}");
            }
            None => std::thread::sleep(Duration::from_millis(1)),
        }
    };
    let mut text = Vec::new();
    said.rewind()?;
    said.take(1024).read_to_end(&mut text)?;
    let text = String::from_utf8_lossy(&text);
    let reason = text.lines().next().map_or_else(|| status.to_string(), Into::into);
    ensure!(
        status.success() && text.contains(TRIAL_PASSED),
        Unsupported,
        "the new binary cannot take over: {reason}"
    );
    Ok(())
}

/// In the supervisor, once the server is gone. It returns only with an error.
pub(super) fn exec(board: &Board) -> io::Error {
    sys::keep_descriptors_on_exec(true);
    let error = command(board.binary.load(SeqCst), &board.manifest.load(SeqCst).to_string()).exec();
    sys::keep_descriptors_on_exec(false);
    // The attempt has put back the default action.
    sys::ignore_signal(nix::sys::signal::Signal::SIGPIPE).err().unwrap_or(error)
}

fn read_manifest(mut from: impl Read) -> Result<(Manifest, Settings)> {
    let mut text = Vec::new();
    from.read_to_end(&mut text)?;
    let Head { format, version } =
        serde_json::from_slice(&text).context("cannot read the manifest")?;
    ensure!(
        format == FORMAT,
        Unsupported,
        "version {version} saves its state in format {format}, and this one reads {FORMAT}; remount"
    );
    let manifest: Manifest = serde_json::from_slice(&text).context("cannot read the manifest")?;
    let (options, patience, stop) = (manifest.options.options()?, manifest.patience, manifest.stop);
    Ok((manifest, Settings { options, patience, stop }))
}

/// The new binary's side, given the arguments after [`COMMAND`].
pub fn resume(arguments: &[OsString], take_over: TakeOver) -> Result<ExitCode> {
    let argument = arguments.first().and_then(|it| it.to_str()).unwrap_or_default();
    if argument == TRIAL {
        read_manifest(io::stdin())?;
        writeln!(io::stdout(), "{TRIAL_PASSED}")?;
        return Ok(ExitCode::SUCCESS);
    }
    let number =
        argument.parse().with_context(|| format!("{COMMAND} is for `tricklefs upgrade`"))?;
    let (manifest, settings) = read_manifest(File::from(sys::duplicate(number)?))?;
    sys::keep_descriptors_on_exec(false);
    // The kernel has named the process after the descriptor.
    nix::sys::prctl::set_name(c"tricklefs")?;
    // A copy holds the same locks. The originals are closed with all else that nobody needs.
    let held = manifest.held_for_life.iter().map(|&file| sys::duplicate(file).map(File::from));
    sys::hold_for_life(held.collect::<io::Result<_>>()?);
    let sink = match manifest.log {
        Log::Stderr => Sink::Stderr,
        Log::Syslog => Sink::Syslog,
        Log::File(file) => Sink::File(sys::duplicate(file)?.into()),
    };
    logging::resume(sink, settings.options.is_debug(), manifest.warnings);
    fuse_overlay::restart::reserve_descriptors(&settings.options);

    let mut supervisor = Supervisor::new(settings, manifest.history, take_over)?;
    let board = &supervisor.watch.shared;
    board.state.store(manifest.state, SeqCst);
    board.can_resend.store(manifest.can_resend.into(), SeqCst);
    board.device.store(manifest.device, SeqCst);
    let server = supervisor.replace(RestartCause::Upgrade);
    supervisor.supervise(server)
}
