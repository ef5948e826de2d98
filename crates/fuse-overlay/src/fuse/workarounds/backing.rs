//! Backing files for `io=passthrough`, whose ids outlive a server.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use fuser::BackingId;

use crate::sys::{self, Handle, OrLog};

/// A file that is registered with the kernel. That lasts until this is dropped.
pub struct Backing {
    pub id: u32,
    pub device: Arc<OwnedFd>,
}

impl Backing {
    pub fn register(device: Arc<OwnedFd>, file: &Handle) -> io::Result<Self> {
        Ok(Self { id: BackingId::create_raw(&device, file)?, device })
    }

    /// Has `send` reply with the id.
    pub fn send<R: sys::BackingReply>(&self, reply: R, send: impl FnOnce(R, &BackingId)) {
        let id = reply.adopt_backing(self.id);
        send(reply, &id);
        id.into_raw();
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        sys::close_backing(self.device.as_fd(), self.id).or_debug("close a backing file");
    }
}
