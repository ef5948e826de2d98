//! An upgrade: the server stops, and the supervisor runs the new binary with every descriptor.
//!
//! The new binary is first tried on the manifest alone, while the old one still serves.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::process::Stdio;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use fuse_overlay::Mount;
use fuse_overlay::restart::{FORMAT, Recipe, RestartCause};
use host::{Context, Result, bail, ensure};
use rustix::fs::{MemfdFlags, memfd_create};

use super::manifest::{Head, Log, Manifest, UPGRADE_ARGUMENT, command};
use super::shared::{Stage, Supervised};
use super::supervisor::{Restore, Supervisor};
use crate::logging::{self, Sink};
use crate::settings::{History, Settings, Setup};
use crate::{stderr_queue, sys};

const TRIAL: &str = "trial";
const TRIAL_PASSED: &str = "can resume";
const TRIAL_LIMIT: Duration = Duration::from_secs(10);

/// A new binary that has passed its trial.
pub struct Upgrade<'a> {
    supervised: &'a Supervised,
    binary: OwnedFd,
    manifest: File,
}

impl<'a> Upgrade<'a> {
    /// `state` is the descriptor of the saved state.
    pub fn prepare(
        supervised: &'a Supervised,
        settings: &Settings,
        mount: &Mount,
        state: RawFd,
        binary: OwnedFd,
    ) -> Result<Self> {
        let manifest = Manifest {
            head: Head { format: FORMAT, version: env!("CARGO_PKG_VERSION").into() },
            options: Recipe::of(&settings.setup.options)?,
            patience: settings.patience,
            stop: settings.stop,
            history: History { upgrades: supervised.history.upgrades + 1, ..supervised.history },
            state,
            can_resend: mount.can_resend(),
            device: mount.device_number().unwrap_or(0),
            log: Log {
                file: logging::descriptor(),
                syslog: logging::falls_back_on_syslog(),
                debug: logging::is_debug(),
            },
            holds_syncs: settings.setup.holds_syncs,
            locks: settings.setup.locks.iter().map(File::as_raw_fd).collect(),
            warnings: settings.setup.warnings.clone(),
        };
        let mut file = File::from(memfd_create("tricklefs-manifest", MemfdFlags::CLOEXEC)?);
        file.write_all(&serde_json::to_vec(&manifest)?)?;
        file.rewind()?;
        trial(&binary, &file)?;
        file.rewind()?;
        Ok(Self { supervised, binary, manifest: file })
    }

    /// Ends this process, so the mount must have stopped serving.
    pub fn hand_over(self) -> ! {
        stderr_queue::flush();
        let shared = &self.supervised.watch.shared;
        shared.binary.store(self.binary.as_raw_fd(), SeqCst);
        shared.manifest.store(self.manifest.as_raw_fd(), SeqCst);
        shared.enter(Stage::Upgrading);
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

/// The new binary's side, given the arguments after [`UPGRADE_ARGUMENT`].
pub fn finish(arguments: &[OsString], restore: Restore) -> Result<()> {
    let argument = arguments.first().and_then(|it| it.to_str()).unwrap_or("");
    if argument == TRIAL {
        Manifest::read(io::stdin())?.options.options()?;
        writeln!(io::stdout(), "{TRIAL_PASSED}")?;
        return Ok(());
    }
    let number = argument
        .parse()
        .with_context(|| format!("{UPGRADE_ARGUMENT} is for `tricklefs upgrade`"))?;
    let manifest = Manifest::read(File::from(sys::duplicate(number)?))?;
    host::descriptors::keep_descriptors_on_exec(false);
    // The kernel has named the process after the descriptor.
    nix::sys::prctl::set_name(c"tricklefs")?;
    // A copy holds the same locks. The originals are closed with all else that nobody needs.
    let locks = manifest.locks.iter().map(|&file| sys::duplicate(file).map(File::from));
    let (options, locks) = (manifest.options.options()?, locks.collect::<io::Result<_>>()?);
    let Log { file, syslog, debug } = manifest.log;
    logging::log_to(if syslog { Sink::Syslog } else { Sink::Stderr });
    logging::switch(file.map(sys::duplicate).transpose()?.map(File::from), debug);
    fuse_overlay::restart::reserve_descriptors(&options);
    let setup =
        Setup { options, warnings: manifest.warnings, locks, holds_syncs: manifest.holds_syncs };
    let settings = Settings { setup, patience: manifest.patience, stop: manifest.stop };

    let mut supervisor = Supervisor::new(settings.into(), manifest.history, restore)?;
    let shared = &supervisor.watch.shared;
    shared.state.store(manifest.state, SeqCst);
    shared.can_resend.store(manifest.can_resend.into(), SeqCst);
    shared.device.store(manifest.device, SeqCst);
    let server = supervisor.replace(RestartCause::Upgrade);
    supervisor.supervise(server)
}
