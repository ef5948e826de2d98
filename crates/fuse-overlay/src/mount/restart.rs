//! Mounts that another process can take over. This is for the `tricklefs` command, and no part of
//! the API: that process has to share this one's descriptor table, and this crate forks nothing.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use host::{Error, Result};

use super::attach::Device;
use super::{Layout, Mount, Mountpoint};
pub use crate::fuse::Death;
use crate::fuse::Server;
use crate::options::Options;
pub use crate::options::Recipe;
use crate::overlay::Overlay;
pub use crate::saved::FORMAT;
use crate::saved::{Fact, Inherited, Saved, Words};
use crate::sys::{self, Errno};

/// What a dead server has left.
pub struct Estate {
    /// All that it had open.
    pub descriptors: Vec<OwnedFd>,
    /// What [`Mount::state_descriptor`] said.
    pub state: RawFd,
    /// How it died.
    pub death: Death,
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
    let size = layers + crate::fds::RESERVE + crate::fds::MOST;
    sys::process::grow_descriptor_table(std::io::stderr(), size);
}

#[doc(hidden)]
impl Mount {
    /// Mounts, and keeps all that a successor needs. Without memory for that it only mounts.
    pub fn restartable(options: &Options, target: Target<'_>) -> Result<Self> {
        let warn = |errno: &Errno| log::warn!("this mount cannot outlive its daemon: {errno}");
        let saved = Saved::create().inspect_err(warn).ok();
        let here = std::env::current_dir().unwrap_or_default();
        let mount = match target {
            Target::Directory(path) => Self::attach(options, path, saved.as_ref()),
            Target::Device(device) => Self::adopt(options, device, saved.as_ref()),
        }?;
        if let Some(saved) = saved {
            saved.set_fact(Fact::CurrentDir, Words::new().text(here));
            saved.set_fact(Fact::Device, Words::new().descriptor(&mount.device));
            if let Some(at) = mount.mountpoint() {
                saved.set_fact(
                    Fact::Mountpoint,
                    Words::new().word(at.device_number()).text(at.path()),
                );
            }
        }
        Ok(mount)
    }

    /// Takes over from a server that had the same options. Also returns its control socket.
    pub fn resume(options: &Options, estate: Estate) -> Result<(Self, Option<(OwnedFd, PathBuf)>)> {
        let unreadable = |errno| Error::io("cannot read the last server's state", errno);
        let mut inherited = Inherited::new(estate.descriptors);
        let saved = Saved::inherit(&mut inherited, estate.state).map_err(unreadable)?;
        let fact = |fact| saved.fact(fact).ok_or(Errno::PROTO).map_err(unreadable);
        let device =
            Device::inherit(inherited.take(fact(Fact::Device)?.word()).map_err(unreadable)?);
        let mountpoint = saved.fact(Fact::Mountpoint).map(|mut it| {
            let device_number = it.word();
            Mountpoint { device_number, path: it.text().into() }
        });
        let socket = saved.fact(Fact::ControlSocket);
        let socket =
            socket.and_then(|mut it| Some((inherited.take(it.word()).ok()?, it.text().into())));

        let number = mountpoint.as_ref().map(Mountpoint::device_number).or_else(|| device.number());
        let (overlay, records) = Overlay::resume(options, &saved, &mut inherited, number)?;
        drop(inherited);
        if let Some(mut list) = saved.fact(Fact::Tuning) {
            let mut tuned = Options::new();
            tuned.parse(list.text())?;
            overlay.durability.writeback().tune(tuned.budget);
            overlay.quota.set_cap(tuned.cap);
        }
        let mounted = mountpoint.as_ref().map(|at| (at.path().to_owned(), at.device_number()));
        let server = device
            .duplicate()
            .and_then(|fd| Server::resume(overlay.clone(), fd, mounted, estate.death));
        let server = server.map_err(|error| Error::io("cannot go on serving the mount", error))?;

        let catching_up = overlay.clone();
        let thread = std::thread::Builder::new().name("catch-up".into());
        // Without it, nodes are still woken when they are needed, and a barrier finds the backlog.
        if let Err(error) = thread.spawn(move || catching_up.durability.catch_up(records)) {
            log::warn!("cannot look for the last server's backlog: {error}");
        }
        let here = PathBuf::from(fact(Fact::CurrentDir)?.text());
        let layout = Layout::new(options, mountpoint.as_ref().map(Mountpoint::path), &here);
        Ok((Self::of(overlay, server, device, mountpoint, layout), socket))
    }

    fn saved(&self) -> Option<&Arc<Saved>> {
        self.overlay.tree.table.saved()
    }

    /// By which a successor finds the saved state. `None` if there is none, or it is incomplete.
    pub fn state_descriptor(&self) -> Option<RawFd> {
        self.saved().filter(|saved| saved.lock().is_complete()).map(|saved| saved.descriptor())
    }

    /// The memory that the saved state takes.
    pub fn saved_bytes(&self) -> u64 {
        self.saved().map_or(0, |saved| saved.lock().bytes())
    }

    /// Whether a successor can also take over after a crash, and not only after a stop.
    pub fn can_resend(&self) -> bool {
        self.server.can_resend()
    }

    /// Leaves the socket, which has to stay open, to a successor.
    pub fn save_control_socket(&self, socket: BorrowedFd<'_>, path: &Path) {
        if let Some(saved) = self.saved() {
            saved.set_fact(Fact::ControlSocket, Words::new().descriptor(socket).text(path));
        }
    }

    pub(super) fn save_tuning(&self) {
        if let Some(saved) = self.saved() {
            saved.set_fact(
                Fact::Tuning,
                Words::new().text(format!("{},{}", self.budget(), self.cap())),
            );
        }
    }

    /// Stops for good, so that a successor can take over once this process has exited.
    pub fn stop_serving(&self) -> Result<()> {
        self.server.stop().map_err(|error| Error::io("cannot stop serving", error))
    }
}
