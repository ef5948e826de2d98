//! Making sync(2) and syncfs(2) barriers for the command, where the kernel does not pass them on.

use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Once;

use daemon::client::{self, Request};
use fuse_overlay::State;
use host::fs::Handle;
use terminal::output;

use super::relay::Relay;
use crate::sys::Verdict;

pub struct Syncs {
    mountpoint: PathBuf,
    device: u64,
    relay: Relay,
    warned: Once,
}

impl Syncs {
    pub fn new(mountpoint: &Path, device: u64, relay: Relay) -> Self {
        Self { mountpoint: mountpoint.into(), device, relay, warned: Once::new() }
    }

    /// The real call would wait for every disk of the machine.
    pub fn sync(&self) -> Verdict {
        self.barrier();
        self.relay.flush();
        // Only a file can be synced, and sync tells of no error.
        [io::stdout().as_fd(), io::stderr().as_fd()]
            .into_iter()
            .for_each(|it| _ = rustix::fs::fsync(it));
        Verdict::Return
    }

    pub fn syncfs(&self, thread: u32, descriptor: i32) -> Verdict {
        let file = Handle::locate(format!("/proc/{thread}/fd/{descriptor}").as_ref());
        let found = file.and_then(|file| file.place().stat_cached());
        let may_be_ours = found.map_or(true, |stat| stat.dev == self.device);
        if may_be_ours && !self.barrier() { Verdict::Fail(libc::EIO) } else { Verdict::Continue }
    }

    /// Returns whether all changes so far are durable.
    fn barrier(&self) -> bool {
        let synced = loop {
            match client::reach(&self.mountpoint).and_then(|it| it.ask::<State>(&Request::Sync)) {
                // Like any other call on the mount, this waits for a server that is stopped or away.
                Err(error) if error.kind() == host::ErrorKind::TimedOut => {}
                outcome => break outcome,
            }
        };
        synced.inspect_err(|error| self.warned.call_once(|| output::warn(error))).is_ok()
    }
}
