//! What is known of one mount.

use daemon::client::{Daemon, Report, Silence, SilentMount};
use daemon::container::Container;
use fuse_overlay::{OpenRequest, State, Status};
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
        pid: Option<i32>,
        #[serde(skip)]
        id: Option<String>,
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

    pub fn silent(mount: SilentMount) -> Self {
        let container = mount.container();
        let SilentMount { state, mountpoint, device, uid, pid, id, .. } = mount;
        let mountpoint = mountpoint.to_string_lossy().into_owned();
        Self::Silent { state, mountpoint, pid, id, uid, device, container }
    }

    pub fn pid(&self) -> Option<i32> {
        let (Self::Answering { pid, .. } | Self::Silent { pid, .. }) = self;
        *pid
    }

    /// Tells a mount from others of its name, such as a predecessor that is still draining.
    pub fn id(&self) -> String {
        match self {
            Self::Answering { id, .. } | Self::Silent { id: Some(id), .. } => id.clone(),
            Self::Silent { device, .. } => device.to_string(),
        }
    }

    pub fn status(&self) -> Option<&Status> {
        let Self::Answering { report, .. } = self else { return None };
        Some(&report.status)
    }

    pub fn slow_request(&self) -> Option<&OpenRequest> {
        self.status()?.traffic.slow_request()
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
