//! Both sides of the request behind `upgrade`.
//!
//! Being the mount's user is not enough to have its daemon run a binary: root without capabilities
//! is, and so is a process in a container of that user. So the client proves that the kernel lets it
//! inspect the daemon, by opening the saved state through /proc. Whoever can do that has the daemon
//! in hand already.

use std::fs::{self, File};
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixStream;
use std::sync::{Mutex, TryLockError};
use std::time::Duration;

use fuse_overlay::{Mount, State};
use host::{Context, Result, bail, ensure, failure};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};

use super::Daemon;
use super::client::{exchange, explain, receive};
use super::protocol::{self, Reply, Report, Request};
use super::server::reply;
use crate::restart::Upgrade;

const PATIENCE: Duration = Duration::from_secs(120);

/// Answers with the number of the descriptor to open, takes that and the binary, and answers again.
pub(super) fn answer(mount: &Mount, client: &UnixStream) -> io::Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let turn = ONE_AT_A_TIME.try_lock();
    let state = match Upgrade::check(mount) {
        _ if matches!(turn, Err(TryLockError::WouldBlock)) => {
            Err(failure!(InUse, "it is being upgraded"))
        }
        _ if mount.state() == State::Draining => Err(failure!(NotFound, "it is no longer mounted")),
        checked => checked,
    };
    let Ok(&state) = state.as_ref() else { return reply(client, state) };
    reply(client, Ok(state))?;
    let [proof, binary] = receive_descriptors(client)?;
    let stopped = verify(&proof, state).and_then(|()| {
        let upgrade = Upgrade::prepare(mount, binary)?;
        mount.stop_serving()?;
        Ok(upgrade)
    });
    let upgrade = match stopped {
        Ok(upgrade) => upgrade,
        Err(error) => return reply::<()>(client, Err(error)),
    };
    log::info!("handing the mount over to another binary");
    // There is no way back now, whether or not the client still listens.
    reply(client, Ok(())).unwrap_or_default();
    upgrade.hand_over()
}

fn verify(proof: &OwnedFd, state: RawFd) -> Result<()> {
    let (theirs, ours) =
        (rustix::fs::fstat(proof)?, rustix::fs::fstat(crate::sys::duplicate(state)?)?);
    ensure!(
        (theirs.st_dev, theirs.st_ino) == (ours.st_dev, ours.st_ino),
        PermissionDenied,
        "the request comes from a process with less privilege than the daemon"
    );
    Ok(())
}

fn receive_descriptors(socket: &UnixStream) -> io::Result<[OwnedFd; 2]> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let received = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => Vec::from_iter(descriptors).try_into().ok(),
        _ => None,
    });
    received.ok_or_else(|| io::ErrorKind::InvalidData.into())
}

fn send_descriptors(socket: &UnixStream, files: [&File; 2]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let (mut control, descriptors) = (SendAncillaryBuffer::new(&mut space), files.map(AsFd::as_fd));
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// The supervisor has the same descriptors. Its /proc is open to more, because a server that has
/// created a file for another user counts as setuid.
fn open_state(server: i32, state: RawFd, owner: u32) -> io::Result<File> {
    let status = fs::read_to_string(format!("/proc/{server}/status"))?;
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")).unwrap_or_default();
    let path = format!("/proc/{}/fd/{state}", parent.trim());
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
        let remount =
            || failure!(Unsupported, "its daemon is too old to hand over; it needs a remount");
        let state: RawFd = match self.follow(&Request::Upgrade, Some(PATIENCE), |_| Ok(())) {
            Err(error) if error.to_string().starts_with(protocol::UNKNOWN_REQUEST) => {
                Err(remount())
            }
            other => other,
        }?;
        let server =
            self.pid.context("its daemon is outside this PID namespace; upgrade it from there")?;
        let proof = open_state(server, state, self.uid())
            .context("this process has less privilege than the daemon")?;
        let binary = File::open("/proc/self/exe").context("cannot open this binary")?;
        send_descriptors(&self.socket, [&proof, &binary]).map_err(explain)?;
        if let Reply::Failed(reason) = receive::<()>(&self.socket, Some(PATIENCE))? {
            bail!(Other, "{}; the old daemon goes on serving", super::client::shortened(reason));
        }
        // The successor closes the connection, with all else that it does not need.
        self.socket.set_read_timeout(Some(PATIENCE))?;
        (&self.socket).read_exact(&mut [0]).unwrap_or_default();
        let socket =
            self.reconnect().context("the new daemon did not start; see the mount's log")?;
        let report: Report = exchange(&socket, &Request::Status, Some(PATIENCE), |_| Ok(()))?;
        ensure!(
            report.history.upgrades > self.report.history.upgrades,
            Other,
            "the new binary could not be started, and the old one goes on serving; see the mount's log"
        );
        Ok(report)
    }
}
