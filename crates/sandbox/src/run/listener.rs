//! Answering the calls that [the filter](super::filter) holds. Init installs that, and hands its
//! listener to the process outside.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Once};
use std::thread::Builder;

use host::{OrLog, Result};
use libc::seccomp_notif;
use rustix::event::PollFlags;
use terminal::output;

use super::filter::{Call, Calls};
use super::owners::Owners;
use super::relay::await_events;
use super::syncs::Syncs;
use crate::sys::{self, Verdict};

pub struct Listener {
    socket: OwnedFd,
    calls: Calls,
    syncs: Syncs,
    owners: Owners,
    warned: Once,
}

impl Listener {
    /// Answers on threads of its own, until the last process inside is gone.
    pub fn start(socket: OwnedFd, syncs: Syncs, owners: Owners) -> Result<()> {
        let listener =
            Arc::new(Self { socket, calls: Calls::new(), syncs, owners, warned: Once::new() });
        Builder::new().spawn(move || listener.listen().or_log("answer held system calls"))?;
        Ok(())
    }

    fn listen(self: Arc<Self>) -> io::Result<()> {
        while await_events(&self.socket, PollFlags::IN)?.contains(PollFlags::IN) {
            // Any signal can end a call that has not been received, so none waits for another.
            let Some(held) = sys::receive_call(self.socket.as_fd())? else { continue };
            let own = self.clone();
            if Builder::new().spawn(move || own.answer(&held)).is_err() {
                self.answer(&held);
            }
        }
        Ok(())
    }

    fn answer(&self, held: &seccomp_notif) {
        let arguments = held.data.args;
        let verdict = match self.calls.find(&held.data) {
            Some(Call::Sync) => self.syncs.sync(),
            Some(Call::Syncfs) => self.syncs.syncfs(held.pid, arguments[0] as i32),
            // Without a program, the call only tries whether the kernel knows the flag.
            Some(Call::Seccomp) if arguments[2] != 0 => {
                let remedy = "start the run with --no-seccomp";
                self.warned.call_once(|| {
                    output::warn(format!(
                        "a program cannot have the seccomp listener that it asks for; {remedy}"
                    ))
                });
                Verdict::Continue
            }
            Some(Call::Seccomp) | None => Verdict::Continue,
            Some(chown) => self.owners.chown(chown, held.pid, arguments),
        };
        // The caller may have been killed meanwhile.
        sys::answer_call(self.socket.as_fd(), held.id, verdict).or_debug("answer a held call");
    }
}
