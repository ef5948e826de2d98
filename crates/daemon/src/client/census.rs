//! Every mount that can be seen from here, with or without a daemon that answers.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use fuse_overlay::Mountpoint;
use host::mount_table::{self, Entry};
use host::{Context, Error, ErrorKind, OrLog, Result, failure};
use rustix::io::Errno;
use terminal::output;

use super::connection::Daemon;
use super::greeting::{Greetings, Silence, SilentSocket, greet_all, time_until};
use crate::abort::abort_connection;
use crate::container::Container;
use crate::control::address::{self, Socket};
use crate::control::{protocol, trust};

const PROBE_PATIENCE: Duration = Duration::from_secs(1);

pub struct Census {
    pub daemons: Vec<Daemon>,
    pub silent: Vec<SilentMount>,
}

/// A mount for which no daemon answers.
pub struct SilentMount {
    pub state: Silence,
    pub mountpoint: PathBuf,
    pub device: u64,
    pub uid: Option<u32>,
    /// A server that is stopped or stuck, or one that was killed and cannot exit.
    pub pid: Option<i32>,
    /// As [`Daemon::id`], if there is a socket.
    pub id: Option<String>,
    pub(super) mount_namespace: Option<u64>,
}

impl SilentMount {
    pub fn explain(&self) -> Error {
        self.state.explain(&self.mountpoint, self.pid)
    }

    /// The engine's files are read only for a mount of this user.
    pub fn container(&self) -> Option<Container> {
        self.uid.filter(|&uid| trust::is_us(uid)).and_then(|_| Container::of(&self.mountpoint))
    }

    /// If a killed server still holds the connection, this frees its callers, and returns true.
    pub fn free_callers(&self) -> Result<bool> {
        let is_held = self.state == Silence::Dead && self.pid.is_some();
        is_held.then(|| abort_connection(self.device)).transpose().map(|freed| freed.is_some())
    }
}

pub fn census(patience: Duration) -> Result<Census> {
    let deadline = Instant::now() + patience;
    // A mount that is made during the search then has its socket by the time we look.
    let before: HashSet<_> = mount_table::overlays().into_iter().collect();
    let mut greetings = greet_all(address::all().collect(), deadline, |_| false)?;
    let table = mount_table::visible();
    drop_impostors(&mut greetings, &table);
    let served = served(&greetings.daemons);
    let is_silent = |entry: &&Entry| before.contains(entry) && !served.contains(&entry.device);
    let unserved: Vec<_> = table.iter().filter(is_silent).collect();
    let mut silent = diagnose(&unserved, &greetings.silent, deadline);
    silent.extend(silent_elsewhere(&greetings, &table));
    Ok(Census { daemons: greetings.daemons, silent })
}

/// Like [`census`], for some sockets only, and without the mounts of this namespace.
pub(super) fn census_of(sockets: Vec<Socket>, deadline: Instant) -> Result<Census> {
    let mut greetings = greet_all(sockets, deadline, |_| false)?;
    let table = mount_table::visible();
    drop_impostors(&mut greetings, &table);
    let silent = silent_elsewhere(&greetings, &table);
    Ok(Census { daemons: greetings.daemons, silent })
}

fn drop_impostors(greetings: &mut Greetings, table: &[Entry]) {
    greetings.daemons.retain(|daemon| {
        let belies = |entry: &Entry| {
            entry.device == daemon.address.device && !trust::may_serve(daemon.uid(), entry)
        };
        // A daemon that drains has given its device number back.
        trust::is_us(daemon.uid()) || !daemon.is_mounted() || !table.iter().any(belies)
    });
}

fn served(daemons: &[Daemon]) -> HashSet<u64> {
    daemons.iter().filter(|it| it.is_mounted()).map(|it| it.address.device).collect()
}

/// Finds out why nobody answers for these mounts of our namespace.
///
/// A probe of a stopped daemon keeps its mount busy for as long as this process lives.
pub(super) fn diagnose(
    mounts: &[&Entry],
    sockets: &[SilentSocket],
    deadline: Instant,
) -> Vec<SilentMount> {
    let start = |&mount: &&Entry| {
        let is_its =
            |socket: &Socket| socket.device == mount.device && mount.owner() == Some(socket.owner);
        let own = sockets.iter().find(|it| is_its(&it.socket));
        let would_wait =
            own.is_some_and(|it| it.state == Silence::Unresponsive || it.pid.is_some());
        (own, (!would_wait).then(|| probe(mount)))
    };
    let probes: Vec<_> = mounts.iter().map(start).collect();
    let deadline = Instant::now() + time_until(deadline).min(PROBE_PATIENCE);
    let mount_namespace = protocol::mount_namespace();
    let conclude = |(mount, (own, probe)): (&&Entry, (Option<&SilentSocket>, Option<Probe>))| {
        let left = deadline.saturating_duration_since(Instant::now());
        let state = match probe.map(|probe| probe.recv_timeout(left)) {
            Some(Err(mpsc::RecvTimeoutError::Timeout)) => Silence::Unresponsive,
            Some(Ok(Err(Errno::NOTCONN | Errno::CONNABORTED))) => Silence::Dead,
            Some(Ok(Ok(()))) => Silence::Unreachable,
            // The mount was not probed, is covered, or is closed to us.
            _ => own.map_or(Silence::Unreachable, |it| it.state),
        };
        let (uid, Entry { path, device, .. }) = (mount.owner(), mount);
        let (pid, id) = (own.and_then(|it| it.pid), own.map(|it| it.socket.id()));
        SilentMount {
            state,
            mountpoint: path.clone(),
            device: *device,
            uid,
            pid,
            id,
            mount_namespace,
        }
    };
    mounts.iter().zip(probes).map(conclude).collect()
}

type Probe = mpsc::Receiver<rustix::io::Result<()>>;

/// statfs always goes to the daemon, so it runs on a thread that can be left behind.
fn probe(mount: &Entry) -> Probe {
    let (sender, receiver) = mpsc::channel();
    let (path, device) = (mount.path.clone(), mount.device);
    let started = thread::Builder::new().spawn(move || {
        let on_top = Mountpoint::find(&path).is_ok_and(|top| top.device_number() == device);
        on_top.then(|| sender.send(rustix::fs::statfs(&path).map(drop)))
    });
    started.or_debug(format_args!("probe {}", mount.path.display()));
    receiver
}

/// The stopped daemons and dead mounts that our own table does not show. This also removes the
/// sockets of dead daemons whose mounts are gone.
fn silent_elsewhere(greetings: &Greetings, table: &[Entry]) -> Vec<SilentMount> {
    let served = served(&greetings.daemons);
    let visible = LazyCell::new(mount_table::overlays_of_all_namespaces);
    let mut found = Vec::new();
    for SilentSocket { socket, state, pid } in &greetings.silent {
        let Socket { device, owner, .. } = *socket;
        let is_here = table.iter().any(|entry| entry.device == device);
        let location = socket.location();
        let mount_namespace = location.as_ref().and_then(|location| location.mount_namespace);
        let name = location.and_then(|location| location.mountpoint).map(PathBuf::from);
        let mountpoint = match state {
            Silence::Unreachable => continue,
            _ if is_here && !served.contains(&device) => continue,
            Silence::Unresponsive => name.unwrap_or("-".into()),
            Silence::Dead => {
                // Another user's claim to the device number must not hide the dead mount.
                let is_reused_by = |daemon: &Daemon| {
                    daemon.is_mounted() && daemon.address.device == device && daemon.uid() == owner
                };
                let is_it = |(namespace, entry): &&(u64, Entry)| {
                    let is_as_recorded =
                        Some(*namespace) == mount_namespace && Some(&entry.path) == name.as_ref();
                    entry.device == device && (is_as_recorded || !served.contains(&device))
                };
                let is_reused = is_here || greetings.daemons.iter().any(is_reused_by);
                let Some((_, entry)) = (!is_reused).then(|| visible.iter().find(is_it)).flatten()
                else {
                    socket.remove();
                    continue;
                };
                name.unwrap_or_else(|| entry.path.clone())
            }
        };
        let (state, uid, pid, id) = (*state, Some(owner), *pid, Some(socket.id()));
        found.push(SilentMount { state, mountpoint, device, uid, pid, id, mount_namespace });
    }
    found
}

/// Removes the sockets of this user's daemons that were killed, once their mounts are gone.
pub fn remove_dead_sockets() {
    let visible = LazyCell::new(mount_table::overlays_of_all_namespaces);
    for socket in address::own().filter(Socket::is_dead) {
        if !visible.iter().any(|(_, entry)| entry.device == socket.device) {
            socket.remove();
        }
    }
}

impl Census {
    /// Asks all daemons at once, so that none has to wait for another, and passes on each answer.
    ///
    /// A mount without a daemon is a failure too. One failure is returned, which is a timeout only
    /// if all are, and the others are printed.
    pub fn ask_each<T: Send>(
        &self,
        ask: impl Fn(&Daemon) -> Result<T> + Sync,
        mut answered: impl FnMut(&Path, T) -> Result<()>,
    ) -> Result<()> {
        if let ([daemon], []) = (&self.daemons[..], &self.silent[..]) {
            return answered(daemon.mountpoint(), ask(daemon)?);
        }
        let mut failures: Vec<_> = self.silent.iter().map(SilentMount::explain).collect();
        thread::scope(|scope| {
            let ask = &ask;
            let start = |daemon| thread::Builder::new().spawn_scoped(scope, move || ask(daemon));
            let threads: Vec<_> = self.daemons.iter().map(start).collect();
            for (daemon, thread) in self.daemons.iter().zip(threads) {
                let answer = match thread {
                    Ok(thread) => {
                        thread.join().unwrap_or_else(|_| Err(failure!(Other, "a thread panicked")))
                    }
                    Err(_) => ask(daemon),
                };
                match answer.context(daemon.mountpoint().display().to_string()) {
                    Ok(answer) => answered(daemon.mountpoint(), answer)?,
                    Err(error) => failures.push(error),
                }
            }
            Ok::<_, Error>(())
        })?;
        failures.sort_by_key(|error| error.kind() != ErrorKind::TimedOut);
        let last = failures.pop();
        failures.iter().for_each(output::error);
        last.map_or(Ok(()), Err)
    }
}
