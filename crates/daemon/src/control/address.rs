//! Where control sockets are: `BASE/DEVICE/NAME`.
//!
//! BASE is a directory that only its user can enter, chosen without the environment, which engines
//! clear. DEVICE is the mount's `st_dev`: a client learns it without waking the daemon, and it does
//! not depend on a path or a namespace. The kernel reuses it as soon as a mount is gone, so NAME
//! tells a new daemon from those still draining.
//!
//! `NAME.json` beside a socket says where the mount is, for when the daemon cannot. A dead daemon's
//! socket stays for as long as its mount does.
//!
//! An abstract socket would be open to any container that shares the host's network.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use host::OrLog;
use host::privacy::{is_private, private_to};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use super::{protocol, trust};

const SHARED_PLACES: [&str; 2] = ["/tmp", "/dev/shm"];
const LOCATION: &str = "json";
const LARGEST_LOCATION: u64 = 32 << 10;
/// How many bases of another user are looked at, and how many entries in each. This bounds the time
/// and the descriptors that a user can cost root.
const MOST_BASES: usize = 6;
const MOST_ENTRIES: usize = 8192;

/// A socket that some daemon has made.
#[derive(Clone)]
pub struct Socket {
    path: PathBuf,
    /// The owner of its base, and so of whoever answers on it.
    pub owner: u32,
    pub device: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Location {
    pub mountpoint: Option<String>,
    pub mount_namespace: Option<u64>,
}

pub struct Connection {
    /// Does not block.
    pub stream: UnixStream,
    /// In our PID namespace, if the daemon is visible there.
    pub pid: Option<i32>,
}

impl Socket {
    /// Starts with the time at which the socket was made.
    pub fn name(&self) -> &OsStr {
        self.path.file_name().unwrap_or_default()
    }

    pub fn id(&self) -> String {
        format!("{}/{}", self.owner, self.name().display())
    }

    pub fn connect(&self) -> io::Result<Connection> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        let address = SocketAddrUnix::new(&self.path)?;
        trust::as_user(self.owner, || rustix::net::connect(&socket, &address))??;
        // rustix cannot represent a peer outside our PID namespace.
        let peer = getsockopt(&socket, PeerCredentials)?;
        if peer.uid() != self.owner {
            return Err(ErrorKind::PermissionDenied.into());
        }
        Ok(Connection { stream: socket.into(), pid: Some(peer.pid()).filter(|&pid| pid > 0) })
    }

    pub fn is_dead(&self) -> bool {
        self.connect().is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    }

    /// `None` for a daemon that is just starting.
    pub fn location(&self) -> Option<Location> {
        let mut how = File::options();
        how.read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK | libc::O_NOCTTY);
        let file = trust::as_user(self.owner, || how.open(self.path.with_extension(LOCATION)));
        serde_json::from_reader(BufReader::new(file.ok()?.ok()?.take(LARGEST_LOCATION))).ok()
    }

    /// Leaves another user's alone, who could swap its directory for a symlink.
    pub fn remove(&self) {
        if trust::is_us(self.owner) {
            remove(&self.path);
        }
    }
}

/// A socket's name, which is removed on drop.
pub struct Address(PathBuf);

impl Address {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

/// Takes over the socket of the last server, with the clients that wait there.
pub fn inherit(socket: std::os::fd::OwnedFd, path: PathBuf) -> io::Result<(UnixListener, Address)> {
    // A client is told the pid of whoever called this last. The kernel caps the length of the queue.
    rustix::net::listen(&socket, -1)?;
    Ok((socket.into(), Address(path)))
}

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
        outcome = claim_base(base).and_then(|()| listen_in(&base.join(device.to_string()), device));
        if let Ok((_, address)) = &outcome {
            // The socket is of use without it.
            write_location(address, mountpoint).or_debug("record where the mount is");
            break;
        }
    }
    outcome
}

fn claim_base(base: &Path) -> io::Result<()> {
    make_directory(base)?;
    if !is_private(base) {
        return Err(io::Error::other(format!("{} is not private to this user", base.display())));
    }
    Ok(())
}

fn listen_in(directory: &Path, device: u64) -> io::Result<(UnixListener, Address)> {
    // What killed daemons left is cleared away, so leftovers never outnumber device numbers.
    for mut path in entries(directory).map(|entry| entry.path()) {
        if path.extension() == Some(LOCATION.as_ref()) {
            path.set_extension("");
        }
        let socket = Socket { path, owner: geteuid().as_raw(), device };
        if !socket.path.exists() || socket.is_dead() {
            socket.remove();
        }
    }
    let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos());
    let name = directory.join(format!("{now:020}-{}", std::process::id()));
    // Others remove an empty directory, and a socket that is not listening yet: hence the temporary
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

fn write_location(address: &Address, mountpoint: Option<&Path>) -> io::Result<()> {
    let location = Location {
        mountpoint: mountpoint.map(|path| path.to_string_lossy().into_owned()),
        mount_namespace: protocol::mount_namespace(),
    };
    let path = address.0.with_extension(LOCATION);
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    io::Write::write_all(&mut file, &serde_json::to_vec(&location)?)
}

fn remove(socket: &Path) {
    // Someone else may have been quicker, and the directory may hold another daemon's socket.
    fs::remove_file(socket.with_extension(LOCATION)).ok();
    fs::remove_file(socket).ok();
    socket.parent().map(fs::remove_dir);
}

/// Every socket that this user may talk to, its own first.
pub fn all() -> impl Iterator<Item = Socket> {
    own().chain(others_bases().flat_map(|base| base.sockets(None)))
}

pub fn own() -> impl Iterator<Item = Socket> {
    usable_own_bases().flat_map(|base| base.sockets(None))
}

pub fn own_of_device(device: u64) -> impl Iterator<Item = Socket> {
    usable_own_bases().flat_map(move |base| base.sockets(Some(device)))
}

pub fn others_of_device(device: u64) -> impl Iterator<Item = Socket> {
    others_bases().flat_map(move |base| base.sockets(Some(device)))
}

struct Base {
    path: PathBuf,
    owner: u32,
}

impl Base {
    fn at(path: PathBuf) -> Option<Self> {
        Some(Self { owner: private_to(&path)?, path })
    }

    /// The sockets of one device number, or all.
    fn sockets(self, device: Option<u64>) -> Vec<Socket> {
        let most = if trust::is_us(self.owner) { usize::MAX } else { MOST_ENTRIES };
        let number = |entry: fs::DirEntry| entry.file_name().to_str()?.parse().ok();
        let devices: Vec<u64> = match device {
            Some(device) => vec![device],
            None => entries(&self.path).take(most).filter_map(number).collect(),
        };
        let listed = devices.into_iter().flat_map(|device| {
            entries(self.path.join(device.to_string())).map(move |entry| (device, entry))
        });
        let sockets = listed.take(most).filter_map(|(device, entry)| {
            let path = entry.path();
            let is_ready = entry.file_type().ok()?.is_socket() && path.extension().is_none();
            is_ready.then_some(Socket { path, owner: self.owner, device })
        });
        sockets.collect()
    }
}

fn usable_own_bases() -> impl Iterator<Item = Base> {
    own_bases().into_iter().filter_map(Base::at).filter(|base| trust::is_us(base.owner))
}

/// For root, those of all users. For others, their own under the names of other user namespaces.
fn others_bases() -> impl Iterator<Item = Base> {
    let (own, is_root) = (own_bases(), geteuid().is_root());
    let mut bases_per_user = HashMap::new();
    every_base().filter_map(Base::at).filter(move |base| {
        if trust::is_us(base.owner) {
            return !own.contains(&base.path);
        }
        let count = bases_per_user.entry(base.owner).or_insert(0);
        *count += 1;
        is_root && *count <= MOST_BASES
    })
}

fn own_bases() -> Vec<PathBuf> {
    // The same id inside a user namespace and outside, so that both sides choose the same base.
    let uid = host::ids::outer_uid();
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
