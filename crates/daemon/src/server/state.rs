//! All that a server knows.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use fuse_overlay::Mount;
use parking_lot::Mutex;

use crate::container::Container;
use crate::control::protocol::{self, PROTOCOL, Report};
use crate::restart::Supervised;
use crate::settings::{History, Settings};

pub struct Server {
    pub mount: Mount,
    pub settings: Arc<Settings>,
    pub supervised: Option<Supervised>,
    /// The fallbacks that this server has taken.
    warnings: Vec<String>,
    /// Looked up on demand, because the cost grows with the number of containers.
    container: OnceLock<Option<Container>>,
    /// Held while a `tune` reads and changes the settings.
    pub tuning: Mutex<()>,
    pub switching_log: Mutex<()>,
    pub upgrading: Mutex<()>,
    /// Counts up while a layer tool works for a client.
    pub progress: Arc<AtomicU64>,
}

impl Server {
    pub fn new(
        mount: Mount,
        settings: Arc<Settings>,
        supervised: Option<Supervised>,
        warnings: Vec<String>,
    ) -> Self {
        let (container, tuning, switching_log, upgrading, progress) = Default::default();
        Self {
            mount,
            settings,
            supervised,
            warnings,
            container,
            tuning,
            switching_log,
            upgrading,
            progress,
        }
    }

    pub fn report(&self) -> Report {
        let (mount, supervised) = (&self.mount, self.supervised.as_ref());
        let container = self.container.get_or_init(|| Container::of(mount.mountpoint()?.path()));
        let mut status = mount.status();
        status.syncfs_is_barrier |= self.settings.setup.holds_syncs;
        Report {
            protocol: PROTOCOL,
            status,
            log: crate::logging::settings(),
            device: mount.device_number(),
            mount_namespace: protocol::mount_namespace(),
            warnings: [&self.settings.setup.warnings[..], &self.warnings].concat(),
            container: container.clone(),
            version: env!("CARGO_PKG_VERSION").into(),
            history: supervised.map_or(History::default(), |it| it.history),
            restartable: supervised.is_some_and(Supervised::has_supervisor)
                && mount.can_resend()
                && mount.state_descriptor().is_some(),
            saved_bytes: mount.saved_bytes(),
        }
    }
}
