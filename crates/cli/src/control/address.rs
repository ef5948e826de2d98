//! Where control sockets are: `BASE/DEVICE/NAME`.
//!
//! BASE is a directory that only its user can enter, chosen without the environment, which engines
//! clear. DEVICE is the mount's `st_dev`: a client learns it without waking the daemon, and it does
//! not depend on a path or a namespace. The kernel reuses it as soon as a mount is gone, so NAME
//! tells a new daemon from those still draining.
//!
//! An abstract socket would be open to any container that shares the host's network.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

const SHARED_PLACES: [&str; 2] = ["/tmp", "/dev/shm"];

/// A socket's name, which is removed on drop.
pub struct Address(PathBuf);

impl Drop for Address {
    fn drop(&mut self) {
        remove(&self.0);
    }
}

/// Listens in the first base that is usable and not hidden under `mountpoint`.
pub fn listen(device: u64, mountpoint: Option<&Path>) -> io::Result<(UnixListener, Address)> {
    let mut outcome = Err(ErrorKind::NotFound.into());
    for base in
        own_bases().iter().filter(|base| mountpoint.is_none_or(|top| !base.starts_with(top)))
    {
        outcome = claim_base(base).and_then(|()| listen_in(&base.join(device.to_string())));
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

fn claim_base(base: &Path) -> io::Result<()> {
    make_directory(base)?;
    if private_to(base) != Some(geteuid().as_raw()) {
        return Err(io::Error::other(format!("{} is not private to this user", base.display())));
    }
    Ok(())
}

fn listen_in(directory: &Path) -> io::Result<(UnixListener, Address)> {
    // This clears away what killed daemons left, so leftovers never outnumber device numbers.
    sockets_in(directory).iter().for_each(|socket| drop(connect(socket, Duration::from_millis(1))));
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let name = directory.join(format!("{now:020}-{}", std::process::id()));
    // Others remove an empty directory, and a socket that is not listening yet: hence the draft
    // name, and the retries.
    let attempt = || {
        make_directory(directory)?;
        let mut address = Address(name.with_extension("new"));
        let listener = UnixListener::bind(&address.0)?;
        fs::set_permissions(&address.0, Permissions::from_mode(0o600))?;
        fs::rename(&address.0, &name)?;
        address.0.clone_from(&name);
        Ok((listener, address))
    };
    (0..8).fold(attempt(), |outcome: io::Result<_>, _| match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => attempt(),
        outcome => outcome,
    })
}

/// Connects, with a limit on every later wait too. A socket that nobody listens on is removed.
pub fn connect(path: &Path, patience: Duration) -> io::Result<UnixStream> {
    let socket = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    for direction in [Timeout::Send, Timeout::Recv] {
        set_socket_timeout(&socket, direction, Some(patience))?;
    }
    let outcome = rustix::net::connect(&socket, &SocketAddrUnix::new(path)?);
    if outcome == Err(rustix::io::Errno::CONNREFUSED) && is_in_own_base(path) {
        remove(path);
    }
    outcome?;
    Ok(socket.into())
}

/// Root must not remove names in a directory whose owner could swap it for a symlink.
fn is_in_own_base(socket: &Path) -> bool {
    socket.ancestors().nth(2).and_then(private_to) == Some(geteuid().as_raw())
}

fn remove(socket: &Path) {
    // Someone else may have been quicker, and the directory may hold another daemon's socket.
    fs::remove_file(socket).ok();
    socket.parent().map(fs::remove_dir);
}

/// The sockets of one device number. Other users' are looked for only if the iterator gets there.
pub fn of_device(device: u64) -> impl Iterator<Item = PathBuf> {
    bases().flat_map(move |base| sockets_in(&base.join(device.to_string())))
}

/// Every socket that this user may talk to.
pub fn all() -> impl Iterator<Item = PathBuf> {
    bases().flat_map(entries).flat_map(|device| sockets_in(&device.path()))
}

/// Newest first.
fn sockets_in(directory: &Path) -> Vec<PathBuf> {
    let sockets =
        entries(directory).filter(|entry| entry.file_type().is_ok_and(|it| it.is_socket()));
    let mut sockets: Vec<_> = sockets.map(|entry| entry.path()).collect();
    sockets.sort_by(|a, b| b.cmp(a));
    sockets
}

fn bases() -> impl Iterator<Item = PathBuf> {
    let (own, user) = (own_bases(), geteuid());
    let others = std::iter::once_with(every_base).flatten();
    let bases = own.clone().into_iter().chain(others.filter(move |base| !own.contains(base)));
    bases.filter(move |base| {
        private_to(base).is_some_and(|uid| user.is_root() || uid == user.as_raw())
    })
}

fn own_bases() -> Vec<PathBuf> {
    let uid = outer_uid();
    let runtime = if uid == 0 { "/run".into() } else { format!("/run/user/{uid}") };
    let shared = SHARED_PLACES.map(|place| Path::new(place).join(format!("tricklefs-{uid}")));
    [Path::new(&runtime).join("tricklefs")].into_iter().chain(shared).collect()
}

fn every_base() -> impl Iterator<Item = PathBuf> {
    let users = entries("/run/user").map(|user| user.path().join("tricklefs"));
    let is_base = |entry: &fs::DirEntry| {
        let name = entry.file_name();
        name.to_str()
            .and_then(|name| name.strip_prefix("tricklefs-")?.parse::<u32>().ok())
            .is_some()
    };
    let shared = SHARED_PLACES.into_iter().flat_map(entries).filter(is_base);
    users.chain(["/run/tricklefs".into()]).chain(shared.map(|entry| entry.path()))
}

/// This user's id outside its user namespace, so that both sides choose the same base.
fn outer_uid() -> u32 {
    let uid = geteuid().as_raw();
    let map = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let translate = |line: &str| {
        let mut numbers = line.split_whitespace().map(|number| number.parse::<u32>().ok());
        let (inside, outside, count) = (numbers.next()??, numbers.next()??, numbers.next()??);
        uid.checked_sub(inside).filter(|&offset| offset < count)?.checked_add(outside)
    };
    map.lines().find_map(translate).unwrap_or(uid)
}

/// The owner of a real directory that is closed to everyone else.
fn private_to(directory: &Path) -> Option<u32> {
    let found = fs::symlink_metadata(directory).ok()?;
    (found.is_dir() && found.mode() & 0o077 == 0).then(|| found.uid())
}

fn make_directory(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    }
}

/// A directory that is missing or closed holds nothing for us.
fn entries<P: AsRef<Path>>(directory: P) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(directory).into_iter().flatten().flatten()
}
