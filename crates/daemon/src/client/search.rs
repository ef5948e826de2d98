//! Finding the daemon that a path or a container's name stands for.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use fuse_overlay::Mountpoint;
use host::mount_table::{self, Entry};
use host::{Error, Result, bail, ensure, failure};
use terminal::output;

use super::census::{Census, SilentMount, census, census_of, diagnose};
use super::connection::{Daemon, PATIENCE};
use super::greeting::{Silence, SilentSocket, greet_all};
use crate::control::address::{self, Socket};
use crate::control::{protocol, trust};

/// Like [`PATIENCE`], in a search of many daemons, where one that is stopped may be nothing to us.
pub const SEARCH_PATIENCE: Duration = Duration::from_secs(3);

/// What is at a path.
pub enum Found {
    Live(Mountpoint, Box<Daemon>),
    Silent(Mountpoint, Box<Unanswered>),
    /// No mount any more, but at least one daemon that had its mount here.
    Draining(Census),
    /// At least one mount has this name in another mount namespace.
    Elsewhere(Census),
}

/// A mount of this namespace for which no daemon has answered.
pub struct Unanswered {
    entry: Entry,
    sockets: Vec<SilentSocket>,
}

impl Unanswered {
    /// Unlike [`Self::diagnose`], this asks the mount nothing.
    pub fn free_callers(&self) -> Result<bool> {
        let is_held = self.sockets.iter().any(|it| it.state == Silence::Dead && it.pid.is_some());
        if is_held { self.diagnose().free_callers() } else { Ok(false) }
    }

    /// If the daemon is stopped, this may keep the mount busy for as long as the process lives.
    pub fn diagnose(&self) -> SilentMount {
        diagnose(&[&self.entry], &self.sockets, Instant::now() + SEARCH_PATIENCE).remove(0)
    }
}

/// Looks at `path`. For a live mount of this user that takes the same time however many there are.
pub fn find(path: &Path, patience: Duration) -> Result<Found> {
    let start = Instant::now();
    let by_name = || by_any_name(path, start + patience.min(SEARCH_PATIENCE));
    let mountpoint = match Mountpoint::find(path) {
        Ok(mountpoint) => mountpoint,
        Err(error) => {
            return by_name()?.ok_or_else(|| {
                failure!(NotFound, "{error}, and no daemon is draining for it";
                    "`tricklefs status` lists both kinds")
            });
        }
    };
    let (device, mut sockets) = (mountpoint.device_number(), Vec::new());
    let mut serving = |candidates| {
        let greetings = greet_all(candidates, start + patience, Daemon::is_mounted)?;
        sockets.extend(greetings.silent);
        Ok::<_, Error>(greetings.daemons.into_iter().find(Daemon::is_mounted))
    };
    if let Some(daemon) = serving(address::own_of_device(device).collect())? {
        return Ok(Found::Live(mountpoint, Box::new(daemon)));
    }
    let table = mount_table::visible();
    if let Some(mut entry) = table.into_iter().find(|entry| entry.device == device) {
        let others = address::others_of_device(device);
        if let Some(daemon) =
            serving(others.filter(|it| trust::may_serve(it.owner, &entry)).collect())?
        {
            return Ok(Found::Live(mountpoint, Box::new(daemon)));
        }
        if entry.is_overlay() {
            entry.path = mountpoint.path().into();
            return Ok(Found::Silent(mountpoint, Box::new(Unanswered { entry, sockets })));
        }
    }
    by_name()?.ok_or_else(|| {
        failure!(NotFound, "{} is not a tricklefs mount", path.display();
            "`tricklefs status` lists them")
    })
}

/// The mounts that a path names, or else all of ours, for a command that may ask several daemons.
pub fn select(path: Option<&Path>, patience: Duration) -> Result<Census> {
    let Some(path) = path else {
        let mut all = census(patience.min(SEARCH_PATIENCE))?;
        all.silent.retain(|mount| trust::is_us(0) || mount.uid.is_none_or(trust::is_us));
        return Ok(all);
    };
    Ok(match find(path, patience)? {
        Found::Live(_, daemon) => Census { daemons: vec![*daemon], silent: Vec::new() },
        Found::Silent(_, mount) => Census { daemons: Vec::new(), silent: vec![mount.diagnose()] },
        Found::Draining(census) => census,
        Found::Elsewhere(census) => {
            for daemon in &census.daemons {
                let (name, uid) = (daemon.mountpoint(), daemon.uid());
                if !trust::owns_path(uid, name) {
                    let name = name.display();
                    output::warn(format!("{name} is a mount of user {uid}, in another namespace"));
                }
            }
            census
        }
    })
}

/// The daemon of the live mount at `path`, for a command that needs just that.
pub fn reach(path: &Path) -> Result<Daemon> {
    reached(find(path, PATIENCE)?, path)
}

/// The same for a path that need not name a mount at all.
pub fn reach_elsewhere(path: &Path) -> Result<Option<Daemon>> {
    by_any_name(path, Instant::now() + SEARCH_PATIENCE)?
        .map(|found| reached(found, path))
        .transpose()
}

fn reached(found: Found, path: &Path) -> Result<Daemon> {
    match found {
        Found::Live(_, daemon) => Ok(*daemon),
        Found::Silent(_, mount) => Err(mount.diagnose().explain()),
        Found::Draining(_) => bail!(NotFound, "{} is no longer mounted", path.display()),
        Found::Elsewhere(census) => the_one_elsewhere(census, path),
    }
}

/// Picks a mount of another namespace for a command that reads its files or changes it, where the
/// wrong one would do harm.
pub fn the_one_elsewhere(mut census: Census, path: &Path) -> Result<Daemon> {
    const REMEDY: &str = "run this in the mount's namespace, with `nsenter --target PID --mount` \
                          and the pid that `tricklefs status` shows";
    let shown = path.display();
    census.daemons.retain(Daemon::is_mounted);
    let count = census.daemons.len() + census.silent.len();
    ensure!(count < 2, InvalidInput, "{count} mounts in other namespaces are named {shown}";
        "{REMEDY}");
    if let Some(silent) = census.silent.first() {
        return Err(silent.explain());
    }
    let Some(daemon) = census.daemons.pop() else {
        bail!(NotFound, "{shown} is no longer mounted")
    };
    // Jobs in namespaces of their own often use one path, and must not hit their neighbour's.
    ensure!(mount_table::is_that_of_init(), NotFound,
        "{shown} is not mounted here, only in another namespace"; "{REMEDY}");
    ensure!(trust::owns_path(daemon.uid(), daemon.mountpoint()), PermissionDenied,
        "{shown} is not mounted here, only in a namespace of user {}", daemon.uid(); "{REMEDY}");
    Ok(daemon)
}

fn by_any_name(path: &Path, deadline: Instant) -> Result<Option<Found>> {
    // A directory that was just unmounted must not come to mean a container of its name.
    let word = path.to_str().filter(|word| !word.contains('/') && path.symlink_metadata().is_err());
    match (by_name(path, deadline)?, word) {
        (None, Some(word)) => by_container(word),
        (found, _) => Ok(found),
    }
}

/// Looks for a container's name or id. This user's own come first, as any daemon can claim a name.
fn by_container(word: &str) -> Result<Option<Found>> {
    let Census { mut daemons, mut silent } = census(SEARCH_PATIENCE)?;
    daemons.retain(|it| it.report.container.as_ref().is_some_and(|it| it.is_called(word)));
    daemons.retain(|it| trust::owns_path(it.uid(), it.mountpoint()));
    silent.retain(|it| it.container().is_some_and(|it| it.is_called(word)));
    if !silent.is_empty() || daemons.iter().any(|it| trust::is_us(it.uid())) {
        daemons.retain(|it| trust::is_us(it.uid()));
    }
    let paths =
        daemons.iter().map(Daemon::mountpoint).chain(silent.iter().map(|it| &*it.mountpoint));
    let mut paths = BTreeSet::from_iter(paths.map(Path::to_owned));
    ensure!(paths.len() < 2, InvalidInput, "{} containers are called {word}", paths.len();
        "give the mountpoint that `tricklefs status` shows");
    let Some(path) = paths.pop_first().filter(|path| path.is_absolute()) else { return Ok(None) };
    // A daemon's own word for its mountpoint must not lead to another's mount.
    let is_meant = |found: &Daemon| daemons.iter().any(|it| it.id() == found.id());
    Ok(match find(&path, SEARCH_PATIENCE)? {
        Found::Live(_, daemon) if !is_meant(&daemon) => {
            Some(Found::Elsewhere(Census { daemons, silent }))
        }
        found => Some(found),
    })
}

/// Looks for the name that `status` prints. Those that it had in this namespace come first.
fn by_name(path: &Path, deadline: Instant) -> Result<Option<Found>> {
    // Engines remove the directory as soon as they have unmounted.
    let spellings = [path.canonicalize(), std::path::absolute(path)].into_iter().flatten();
    let names: Vec<_> = spellings.map(|name| PathBuf::from(&*name.to_string_lossy())).collect();
    let is_named = |name: &Path| names.iter().any(|it| it == name);
    let may_be_named = |socket: &Socket| {
        socket.location().is_none_or(|it| it.mountpoint.is_some_and(|name| is_named(name.as_ref())))
    };
    let Census { mut daemons, mut silent } =
        census_of(address::all().filter(may_be_named).collect(), deadline)?;
    silent.retain(|it| {
        is_named(&it.mountpoint) && it.uid.is_some_and(|uid| trust::owns_path(uid, &it.mountpoint))
    });
    daemons.retain(|daemon| is_named(daemon.mountpoint()));
    let (mut daemons, mut strangers): (Vec<_>, Vec<_>) =
        daemons.into_iter().partition(|it| trust::owns_path(it.uid(), it.mountpoint()));

    let here = protocol::mount_namespace();
    let is_here = |daemon: &Daemon| daemon.report.mount_namespace == here;
    let is_silent_here = |mount: &SilentMount| mount.mount_namespace == here;
    if daemons.iter().any(is_here) || silent.iter().any(is_silent_here) {
        daemons.retain(is_here);
        silent.retain(is_silent_here);
        return Ok(Some(Found::Draining(Census { daemons, silent })));
    }
    if daemons.is_empty() && silent.is_empty() {
        strangers.retain(|it| {
            it.pid.is_some_and(|pid| trust::has_mounted(pid, it.address.device, it.mountpoint()))
        });
        daemons = strangers;
    }
    let is_found = !(daemons.is_empty() && silent.is_empty());
    Ok(is_found.then_some(Found::Elsewhere(Census { daemons, silent })))
}
