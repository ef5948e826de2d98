//! Finding daemons, and mounts that have none.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use fuse_overlay::{Mountpoint, State};
use rustix::io::Errno;
use serde::Serialize;

use super::{Daemon, Report, address, protocol};
use crate::exit::TimedOut;
use crate::mount_table::{self, Entry};

/// How long a daemon may take to greet a command that is no use without it.
pub const PATIENCE: Duration = Duration::from_secs(30);
const PROBE_PATIENCE: Duration = Duration::from_secs(1);

/// What is at a path.
pub enum Found {
    Live(Mountpoint, Box<Daemon>),
    Silent(Mountpoint),
    /// No mount, but at least one daemon of an earlier mount.
    Draining(Vec<Daemon>),
}

impl Found {
    /// The daemons to ask, for a command that also works during a drain.
    pub fn daemons(self) -> Result<Vec<Daemon>> {
        match self {
            Self::Live(_, daemon) => Ok(vec![*daemon]),
            Self::Draining(daemons) => Ok(daemons),
            Self::Silent(mountpoint) => Err(Silence::of(&mountpoint).explain(mountpoint.path())),
        }
    }
}

/// Why a mount's daemon says nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Silence {
    Dead,
    /// Stopped, or stuck.
    Unresponsive,
    /// Another user's, or without a socket that can be seen from here.
    Unreachable,
}

impl Silence {
    /// If the daemon is stopped, this keeps the mount busy for as long as the process lives.
    pub fn of(mountpoint: &Mountpoint) -> Self {
        probe(mountpoint.path().into(), mountpoint.device_number())
    }

    pub fn explain(self, mountpoint: &Path) -> anyhow::Error {
        let path = mountpoint.display();
        match self {
            Self::Dead => anyhow!("the daemon of {path} is dead; unmount it and mount again"),
            Self::Unresponsive => {
                TimedOut(format!("the daemon of {path} does not answer; is it stopped?")).into()
            }
            Self::Unreachable => anyhow!(
                "cannot reach the daemon of {path}; only its owner and root can, \
                 and only where they share its /run or /tmp"
            ),
        }
    }
}

/// Looks at `path`. For a live mount this takes the same time however many there are.
pub fn find(path: &Path, patience: Duration) -> Result<Found> {
    let mountpoint = match Mountpoint::find(path) {
        Ok(mountpoint) => mountpoint,
        Err(error) => {
            let nothing = || {
                anyhow!(
                    "{error}, and no daemon is draining for it; `tricklefs status` lists both kinds"
                )
            };
            return draining(path, patience).ok_or_else(nothing);
        }
    };
    let device = mountpoint.device_number();
    let mut daemons = address::of_device(device).flat_map(|at| Daemon::connect(&at, patience));
    if let Some(daemon) = daemons.find(|daemon| daemon.report.status.state == State::Mounted) {
        return Ok(Found::Live(mountpoint, Box::new(daemon)));
    }
    if overlays().iter().any(|entry| entry.device == device) {
        return Ok(Found::Silent(mountpoint));
    }
    match draining(path, patience) {
        Some(found) => Ok(found),
        None => bail!("{} is not a tricklefs mount; `tricklefs status` lists them", path.display()),
    }
}

/// The daemon of the live mount at `path`, for a command that needs just that.
pub fn reach(path: &Path) -> Result<(Mountpoint, Daemon)> {
    match find(path, PATIENCE)? {
        Found::Live(mountpoint, daemon) => Ok((mountpoint, *daemon)),
        Found::Silent(mountpoint) => Err(Silence::of(&mountpoint).explain(mountpoint.path())),
        Found::Draining(_) => bail!("{} is no longer mounted", path.display()),
    }
}

fn draining(path: &Path, patience: Duration) -> Option<Found> {
    // Engines remove the directory as soon as they have unmounted.
    let path = path.canonicalize().or_else(|_| std::path::absolute(path)).ok()?;
    let path: PathBuf = path.components().collect();
    let (path, namespace) = (path.to_string_lossy(), protocol::mount_namespace());
    let was_here = |daemon: &Daemon| {
        let Report { status, mount_namespace, .. } = &daemon.report;
        status.layout.mountpoint.as_deref() == Some(&path) && *mount_namespace == namespace
    };
    // Any stopped daemon, even of another mount, costs the whole wait.
    let daemons: Vec<_> = daemons(patience.min(PROBE_PATIENCE * 3)).filter(was_here).collect();
    (!daemons.is_empty()).then_some(Found::Draining(daemons))
}

/// Every mount that can be seen from here.
pub struct Census {
    /// With the daemon's pid, if it is in our PID namespace.
    pub reports: Vec<(Option<i32>, Report)>,
    /// The mounts in this namespace for which no daemon answers.
    pub silent: Vec<(PathBuf, Silence)>,
}

pub fn census(patience: Duration) -> Census {
    // A mount that is made during the search then has its socket by the time we look.
    let before = overlays();
    let reports: Vec<_> = daemons(patience).map(|daemon| (daemon.pid, daemon.report)).collect();
    let live = reports.iter().filter(|(_, report)| report.status.state == State::Mounted);
    let served: HashSet<_> = live.filter_map(|(_, report)| report.device).collect();
    let remaining: HashSet<_> = overlays().into_iter().collect();
    let silent =
        before.iter().filter(|entry| !served.contains(&entry.device) && remaining.contains(entry));
    let silent = silent.map(|entry| (entry.path.clone(), probe(entry.path.clone(), entry.device)));
    Census { silent: silent.collect(), reports }
}

/// Removes the sockets of daemons that were killed, as any attempt to connect does.
pub fn remove_dead_sockets() {
    address::all().for_each(|socket| drop(address::connect(&socket, Duration::from_millis(1))));
}

/// One that does not answer is found through the mount table instead.
fn daemons(patience: Duration) -> impl Iterator<Item = Daemon> {
    address::all().flat_map(move |socket| Daemon::connect(&socket, patience))
}

/// Without /proc there is no table, and only daemons that answer can be found.
fn overlays() -> Vec<Entry> {
    let mut table = mount_table::read().unwrap_or_default();
    table.retain(|entry| entry.kind == "fuse.tricklefs");
    table
}

/// statfs always goes to the daemon, so it runs on a thread that can be left behind.
fn probe(path: PathBuf, device: u64) -> Silence {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let on_top = Mountpoint::find(&path).is_ok_and(|top| top.device_number() == device);
        sender.send(on_top.then(|| rustix::fs::statfs(&path).map(drop)))
    });
    match receiver.recv_timeout(PROBE_PATIENCE) {
        Ok(Some(Err(Errno::NOTCONN | Errno::CONNABORTED))) => Silence::Dead,
        Ok(_) => Silence::Unreachable,
        Err(_) => Silence::Unresponsive,
    }
}
