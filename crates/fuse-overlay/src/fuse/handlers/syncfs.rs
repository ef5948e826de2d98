//! SYNCFS, which is a barrier. The kernel has sent the mount's dirty pages, and waited for them.

use std::sync::Arc;
use std::time::Duration;
use std::time::Instant;

use fuser::ReplyEmpty;

use super::Handlers;
use crate::fuse::convert::errno;
use crate::fuse::counters::Op;
use crate::ino::ROOT;
use crate::sys::{Errno, Result, errno_of, process};

/// How often to look whether the caller is being killed.
const POLL: Duration = Duration::from_millis(100);

impl Handlers {
    pub fn syncfs(self: &Arc<Self>, caller: u32, reply: ReplyEmpty) {
        if !self.overlay.durability.owes_syncfs() || self.page_cache.is_own_syncfs(caller) {
            return reply.ok();
        }
        let (this, ticket) = (
            self.clone(),
            self.in_flight.begin(Op::Syncfs, ROOT, "".as_ref(), caller, Instant::now()),
        );
        self.transport.pool.run(move || {
            match this.await_barrier(caller) {
                Ok(()) => reply.ok(),
                Err(error) => reply.error(errno(error)),
            }
            drop(ticket);
        });
    }

    /// The budget may make this take long, and the caller cannot die before the reply. No other
    /// signal ends the wait, since no program expects EINTR here.
    fn await_barrier(&self, caller: u32) -> Result<()> {
        let barrier = self.overlay.durability.barrier().map_err(|error| errno_of(&error))?;
        while !barrier.wait(POLL).map_err(|lost| Errno::from_raw_os_error(lost.errno))?.done {
            if process::is_being_killed(caller) && process::has_own_proc() {
                return Err(Errno::INTR);
            }
        }
        Ok(())
    }
}
