//! Restarting a mount's server in another process, after a crash or for an upgrade.
//!
//! Each module saves its own state in `saved/`, and reads it back when it is made. This one has
//! what only a restart does. It serves the `daemon` crate and is no part of the API: the next
//! process has to share the descriptor table of this one, and this crate forks nothing.

pub(crate) mod layers;
mod nameless;
mod names;
mod recipe;

use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::{Context, Error, Result};
pub use recipe::Recipe;

use crate::fuse::Server;
pub use crate::fuse::{TRY_AGAIN, is_log_noise};
use crate::mount::{Device, Layout, Mount, Mountpoint};
pub use crate::ops::RestartCause;
use crate::options::Options;
use crate::overlay::Overlay;
pub use crate::saved::schema::FORMAT;
use crate::saved::schema::{Attachment, ControlSocket, Fd, Tuning};
use crate::saved::{SINGLE, Saved, SavedDescriptors};
pub use crate::sys::Allocator;
use crate::sys::{self, Errno, OrLog};

/// What the last server has left.
pub struct Restart {
    /// All that the server had open.
    pub descriptors: Vec<OwnedFd>,
    /// What [`Mount::state_descriptor`] said.
    pub state: RawFd,
    /// Why the server is gone.
    pub cause: RestartCause,
}

/// What to serve.
pub enum Target<'a> {
    /// As for [`Mount::new`].
    Directory(&'a Path),
    /// As for [`Mount::from_device`].
    Device(OwnedFd),
}

/// Grows the descriptor table to the size that the mount needs. That is slow once it is shared.
pub fn reserve_descriptors(options: &Options) {
    let layers = (options.lowers.len() + options.data_lowers.len()) as u64;
    // A tar has an index too.
    let size = 2 * layers + crate::fds::RESERVE + crate::fds::MOST;
    sys::process::grow_descriptor_table(std::io::stderr(), size);
}

/// No data was lost with the last server, but nobody knows any more which is unwritten. Finding that
/// out may take long, so it runs beside requests.
fn catch_up(Overlay { tree, durability, .. }: &Overlay) {
    if tree.catch_up(|| durability.adopt_inherited().or_log("take over a backlog")).is_some() {
        durability.retire_inherited_records();
    }
}

#[doc(hidden)]
impl Mount {
    /// Mounts, and saves all that a restart needs. Without memory for that it only mounts.
    pub fn restartable(options: &Options, target: Target<'_>) -> Result<Self> {
        let saved = Saved::create().unwrap_or_else(|errno| {
            log::warn!("this mount cannot outlive its daemon: {errno}");
            Saved::default()
        });
        let mount = match target {
            Target::Directory(path) => Self::attach(options, path, &saved),
            Target::Device(device) => Self::adopt(options, device, &saved),
        }?;
        let mountpoint = mount.mountpoint().map(|at| (at.path().into(), at.device_number()));
        let (device, current_dir) = (Fd::of(&mount.device), Layout::current_dir().into());
        saved.put(SINGLE, &Attachment { device, mountpoint, current_dir });
        Ok(mount)
    }

    /// Goes on for a server that had the same options. Also returns the control socket.
    ///
    /// An error closes and undoes nothing. The process has to exit, and another may try again.
    pub fn restore(
        options: &Options,
        restart: Restart,
    ) -> Result<(Self, Option<(OwnedFd, PathBuf)>)> {
        let unreadable = |errno| Error::io("cannot read the last server's state", errno);
        let numbered = restart.descriptors.into_iter().map(|fd| (fd.as_raw_fd(), fd));
        let mut descriptors = ManuallyDrop::new(SavedDescriptors::from_iter(numbered));
        let saved = Saved::restore(&mut descriptors, Fd(restart.state)).map_err(unreadable)?;
        let attachment: Attachment = saved.get(SINGLE).ok_or(Errno::PROTO).map_err(unreadable)?;
        let device = descriptors.take(attachment.device).map_err(unreadable)?;
        let device = ManuallyDrop::new(Device::new(device));
        let mountpoint = attachment
            .mountpoint
            .map(|(path, device_number)| Mountpoint { path: path.into(), device_number });
        let socket =
            ManuallyDrop::new(saved.get(SINGLE).and_then(|ControlSocket { listener, path }| {
                Some((descriptors.take(listener).ok()?, path.into()))
            }));

        let number = mountpoint.as_ref().map(Mountpoint::device_number).or_else(|| device.number());
        let overlay =
            ManuallyDrop::new(layers::restore(options, &saved, &mut descriptors, number)?);
        drop(ManuallyDrop::into_inner(descriptors));
        if let Some(Tuning(list)) = saved.get(SINGLE) {
            let mut tuned = Options::new();
            tuned.parse(list)?;
            overlay.durability.writeback().tune(tuned.budget);
            overlay.quota.set_cap(tuned.cap);
        }
        // Populating costs a MiB for each thread. Where one server has died, another may.
        if restart.cause != RestartCause::Upgrade {
            sys::populate_request_buffers();
        }
        let (catching_up, thread) = (Arc::clone(&overlay), std::thread::Builder::new());
        let thread = thread.name("catch-up".into()).spawn(move || catch_up(&catching_up));
        let mounted = mountpoint.as_ref().map(|at| (at.path().to_owned(), at.device_number()));
        let server = thread
            .and_then(|_| device.duplicate())
            .and_then(|fd| Server::restore(Arc::clone(&overlay), fd, mounted, restart.cause));
        let server = server.context("cannot go on serving the mount")?;

        let (overlay, device) =
            (ManuallyDrop::into_inner(overlay), ManuallyDrop::into_inner(device));
        let path = mountpoint.as_ref().map(Mountpoint::path);
        let layout = Layout::new(options, path, attachment.current_dir.as_ref());
        let mount = Self::of(overlay, server, device, mountpoint, layout);
        mount.expire_after_interrupted_restore();
        Ok((mount, ManuallyDrop::into_inner(socket)))
    }

    /// Leads to the saved state. `None` if there is none, or it is incomplete.
    pub fn state_descriptor(&self) -> Option<RawFd> {
        self.saved().descriptor().map(|Fd(number)| number)
    }

    /// The memory that the saved state takes.
    pub fn saved_bytes(&self) -> u64 {
        self.saved().store().map_or(0, |store| store.bytes())
    }

    /// Whether a restart can also follow a crash, and not only a stop.
    pub fn can_resend(&self) -> bool {
        self.server.can_resend()
    }

    /// The socket has to stay open.
    pub fn save_control_socket(&self, socket: BorrowedFd<'_>, path: &Path) {
        self.saved().put(SINGLE, &ControlSocket { listener: Fd::of(socket), path: path.into() });
    }

    /// Stops for good, so that a restart can follow once this process has exited.
    pub fn stop_serving(&self) -> Result<()> {
        self.server.stop().context("cannot stop serving")
    }
}
