//! Starting one more fuser session on a connection that is initialised already.
//!
//! fuser wants INIT first, and the kernel sends that once. So INIT is replayed through a socket,
//! and the FUSE device then takes the socket's place.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use fuser::{Config, Filesystem, InitFlags, KernelConfig, Session, SessionACL};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use crate::saved::schema::Handshake;
use crate::sys;

pub fn handshake(config: &KernelConfig) -> Handshake {
    let version = config.kernel_abi();
    Handshake { major: version.0, minor: version.1, offered: config.capabilities().bits() }
}

/// A `fuse_in_header` and a `fuse_init_in`.
pub fn init_request(Handshake { major, minor, offered }: Handshake) -> Vec<u8> {
    const WORDS: usize = 26;
    const INIT: u32 = 26;
    const MAX_READAHEAD: u32 = 128 << 10;
    let (low, high) = (offered as u32, (offered >> 32) as u32);
    let low = if high == 0 { low } else { low | InitFlags::FUSE_INIT_EXT.bits() as u32 };
    let mut words = [0; WORDS];
    words[..2].copy_from_slice(&[4 * WORDS as u32, INIT]);
    words[10..15].copy_from_slice(&[major, minor, MAX_READAHEAD, low, high]);
    words.into_iter().flat_map(u32::to_ne_bytes).collect()
}

/// The first session of a connection, which reads INIT from the kernel.
pub fn start<F: Filesystem>(
    filesystem: F,
    device: OwnedFd,
    acl: SessionACL,
    threads: usize,
) -> io::Result<Session<F>> {
    let mut config = Config::default();
    config.n_threads = Some(threads);
    Session::from_fd(filesystem, device, acl, config)
}

/// `filesystem` must ask for the same features as the connection's first one did.
pub fn join<F: Filesystem>(
    handshake: Handshake,
    filesystem: F,
    device: BorrowedFd<'_>,
    acl: SessionACL,
    threads: usize,
) -> io::Result<Session<F>> {
    let (kernel, daemon) =
        socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    rustix::io::write(&kernel, &init_request(handshake))?;
    let session = start(filesystem, daemon, acl, threads)?;
    sys::replace_descriptor(session.as_fd(), device)?;
    Ok(session)
}
