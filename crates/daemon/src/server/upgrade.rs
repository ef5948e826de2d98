//! The answer to `upgrade`.
//!
//! Being the mount's user is not enough to have its daemon run a binary: root without capabilities
//! is, and so is a process in a container of that user. So the client proves that the kernel lets it
//! inspect the daemon, by opening the saved state through /proc. Whoever can do that has the daemon
//! in hand already.

use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use fuse_overlay::State;
use host::{Context, Result, descriptors, ensure};

use super::state::Server;
use crate::control::protocol::reply;
use crate::restart::{Supervised, Upgrade};

/// Answers with the number of the descriptor to open, takes that and the binary, and answers again.
pub fn answer(server: &Server, client: &UnixStream) -> io::Result<()> {
    let (mount, turn) = (&server.mount, server.upgrading.try_lock());
    let (supervised, state) = match check(server, turn.is_some()) {
        Ok(found) => found,
        Err(error) => return reply::<()>(client, Err(error)),
    };
    reply(client, Ok(state))?;
    let received = descriptors::receive(client, &mut [0])?.1;
    let [proof, binary] = received.try_into().or(Err(io::ErrorKind::InvalidData))?;
    let stopped = verify(&proof, state).and_then(|()| {
        let upgrade = Upgrade::prepare(supervised, &server.settings, mount, state, binary)?;
        mount.stop_serving()?;
        Ok(upgrade)
    });
    let upgrade = match stopped {
        Ok(upgrade) => upgrade,
        Err(error) => return reply::<()>(client, Err(error)),
    };
    log::info!("handing the mount over to another binary");
    // There is no way back now, whether or not the client still listens.
    reply(client, Ok(())).ok();
    upgrade.hand_over()
}

/// The supervisor and the descriptor of the saved state, or why this mount cannot be upgraded.
fn check(server: &Server, has_turn: bool) -> Result<(&Supervised, RawFd)> {
    ensure!(has_turn, InUse, "it is being upgraded");
    ensure!(server.mount.state() == State::Mounted, NotFound, "it is no longer mounted");
    let supervised = server.supervised.as_ref();
    let supervised = supervised.context("it has no supervisor, as with restart=off; remount it")?;
    ensure!(supervised.has_supervisor(), NotFound, "its supervisor has died"; "remount it");
    let state = server.mount.state_descriptor();
    Ok((supervised, state.context("its state could not be saved; remount it")?))
}

fn verify(proof: &OwnedFd, state: RawFd) -> Result<()> {
    let (theirs, ours) =
        (rustix::fs::fstat(proof)?, rustix::fs::fstat(crate::sys::duplicate(state)?)?);
    ensure!((theirs.st_dev, theirs.st_ino) == (ours.st_dev, ours.st_ino), PermissionDenied,
        "the request comes from a process with less privilege than the daemon";
        "run it as the mount's user, or as root");
    Ok(())
}
