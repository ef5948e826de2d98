//! Starting one more fuser session on a connection that is initialised already.
//!
//! fuser wants INIT first, and the kernel sends that once. So INIT is replayed through a socket,
//! and the FUSE device then takes the socket's place.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use fuser::{Config, Filesystem, InitFlags, KernelConfig, Session, SessionACL};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use crate::saved::schema::Handshake;
use crate::sys;
use crate::sys::{Errno, ResultExt};

impl Handshake {
    pub fn of(config: &KernelConfig) -> Self {
        let version = config.kernel_abi();
        Self { major: version.0, minor: version.1, offered: config.capabilities().bits() }
    }

    /// A `fuse_in_header` and a `fuse_init_in`.
    fn request(self) -> Vec<u8> {
        const WORDS: usize = 26;
        const INIT: u32 = 26;
        const MAX_READAHEAD: u32 = 128 << 10;
        let (low, high) = (self.offered as u32, (self.offered >> 32) as u32);
        let low = if high == 0 { low } else { low | InitFlags::FUSE_INIT_EXT.bits() as u32 };
        let mut words = [0; WORDS];
        words[..2].copy_from_slice(&[4 * WORDS as u32, INIT]);
        words[10..15].copy_from_slice(&[self.major, self.minor, MAX_READAHEAD, low, high]);
        words.into_iter().flat_map(u32::to_ne_bytes).collect()
    }

    /// `filesystem` must ask for the same features as the connection's first one did.
    pub fn join<F: Filesystem>(
        self,
        filesystem: F,
        device: BorrowedFd<'_>,
        acl: SessionACL,
        threads: usize,
    ) -> io::Result<Session<F>> {
        let (kernel, daemon) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        rustix::io::write(&kernel, &self.request())?;
        let session = Session::from_fd(filesystem, daemon, acl, with_threads(threads))?;
        sys::replace_descriptor(session.as_fd(), device)?;
        Ok(session)
    }
}

pub fn with_threads(threads: usize) -> Config {
    let mut config = Config::default();
    config.n_threads = Some(threads);
    config
}

/// Has the kernel queue again every request that was read and not answered.
pub fn resend(device: BorrowedFd<'_>) -> io::Result<()> {
    const NOTIFY_RESEND: u32 = 7;
    let header = [16, NOTIFY_RESEND, 0, 0].map(u32::to_ne_bytes);
    // After an unmount there are none.
    let unmounted = [Errno::NODEV, Errno::PERM, Errno::NOENT, Errno::INVAL];
    rustix::io::write(device, header.as_flattened()).unless(&unmounted)?;
    Ok(())
}
