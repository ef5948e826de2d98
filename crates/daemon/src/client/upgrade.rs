//! The request behind `upgrade`. `server/upgrade.rs` says why it needs a proof.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::Duration;

use host::{Context, Result, bail, descriptors, ensure};

use super::connection::{Daemon, exchange, explain, receive, shortened};
use crate::control::protocol::{Reply, Report, Request};

const PATIENCE: Duration = Duration::from_secs(120);

/// The supervisor has the same descriptors. Its /proc is open to more, because a server that has
/// created a file for another user counts as setuid.
fn open_state(server: i32, state: RawFd, owner: u32) -> io::Result<File> {
    let parent = host::process::parent_of(server.cast_unsigned()).ok_or(io::ErrorKind::NotFound)?;
    let path = format!("/proc/{parent}/fd/{state}");
    let file = File::options().read(true).custom_flags(libc::O_PATH).open(path)?;
    // The daemon chose the number and gets the file, so it must be nothing but its own state.
    let name = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let is_state = name.as_os_str().as_encoded_bytes().starts_with(b"/memfd:tricklefs-state");
    match is_state && file.metadata()?.uid() == owner {
        true => Ok(file),
        false => Err(io::ErrorKind::InvalidData.into()),
    }
}

impl Daemon {
    /// Hands the mount to the binary of this process, and returns the new daemon's report.
    pub fn upgrade(&self) -> Result<Report> {
        let state: RawFd = exchange(&self.socket, &Request::Upgrade, Some(PATIENCE), |_| Ok(()))?;
        let server =
            self.pid.context("its daemon is outside this PID namespace; upgrade it from there")?;
        let proof = open_state(server, state, self.uid())
            .context("this process has less privilege than the daemon")?;
        let binary = File::open("/proc/self/exe").context("cannot open this binary")?;
        let sent = descriptors::send(&self.socket, &[0], &[proof.as_fd(), binary.as_fd()]);
        sent.map_err(|errno| explain(errno.into()))?;
        if let Reply::Failed(reason) = receive::<()>(&self.socket, Some(PATIENCE))? {
            bail!(Other, "{}", shortened(reason); "the old daemon goes on serving");
        }
        // The next server closes the connection, so this read ends in an error, as intended.
        self.socket.set_read_timeout(Some(PATIENCE))?;
        (&self.socket).read_exact(&mut [0]).ok();
        let socket =
            self.reconnect().context("the new daemon did not start; see the mount's log")?;
        let report: Report = exchange(&socket, &Request::Status, Some(PATIENCE), |_| Ok(()))?;
        ensure!(report.history.upgrades > self.report.history.upgrades, Other,
            "the new binary could not be started, and the old one goes on serving";
            "see the mount's log");
        Ok(report)
    }
}
