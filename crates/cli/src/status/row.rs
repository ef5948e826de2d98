//! What is known of one mount.

use daemon::client::{self, Daemon, Report, Silence, SilentMount};
use daemon::container::Container;
use fuse_overlay::State;
use serde::Serialize;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Row {
    Answering {
        pid: Option<i32>,
        uid: u32,
        #[serde(skip)]
        id: String,
        #[serde(flatten)]
        report: Box<Report>,
    },
    Silent {
        state: Silence,
        mountpoint: String,
        uid: Option<u32>,
        device: u64,
        container: Option<Container>,
    },
}

impl Row {
    pub fn answering(daemon: Daemon) -> Self {
        let (pid, uid, id) = (daemon.pid, daemon.uid(), daemon.id());
        Self::Answering { pid, uid, id, report: Box::new(daemon.report) }
    }

    pub fn silent(SilentMount { state, mountpoint, device, uid, .. }: SilentMount) -> Self {
        let is_ours = uid.is_some_and(client::is_us);
        let container = is_ours.then(|| Container::of(&mountpoint)).flatten();
        let mountpoint = mountpoint.to_string_lossy().into_owned();
        Self::Silent { state, mountpoint, uid, device, container }
    }

    pub fn uid(&self) -> Option<u32> {
        match self {
            Self::Answering { uid, .. } => Some(*uid),
            Self::Silent { uid, .. } => *uid,
        }
    }

    pub fn container(&self) -> Option<&Container> {
        match self {
            Self::Answering { report, .. } => report.container.as_ref(),
            Self::Silent { container, .. } => container.as_ref(),
        }
    }

    pub fn mountpoint(&self) -> &str {
        match self {
            Self::Answering { report, .. } => {
                report.status.layout.mountpoint.as_deref().unwrap_or("-")
            }
            Self::Silent { mountpoint, .. } => mountpoint,
        }
    }

    pub fn state(&self) -> &'static str {
        match self {
            Self::Answering { report, .. } if report.status.state == State::Mounted => "mounted",
            Self::Answering { .. } => "draining",
            Self::Silent { state: Silence::Dead, .. } => "dead",
            Self::Silent { state: Silence::Unresponsive, .. } => "unresponsive",
            Self::Silent { state: Silence::Unreachable, .. } => "unreachable",
        }
    }
}
