//! What one binary tells the next in an upgrade.

use std::io::{self, Read};
use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use fuse_overlay::restart::{FORMAT, Recipe};
use host::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::settings::{History, Patience, Stop};

/// The first argument by which one version calls the next. The second is `TRIAL`, or the
/// manifest's descriptor.
pub const UPGRADE_ARGUMENT: &str = "--resume";

/// Every version can read this much of a manifest.
#[derive(Serialize, Deserialize)]
pub struct Head {
    pub format: u64,
    pub version: String,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    #[serde(flatten)]
    pub head: Head,
    pub options: Recipe,
    pub patience: Patience,
    pub stop: Stop,
    pub history: History,
    pub state: RawFd,
    pub can_resend: bool,
    pub device: u64,
    pub log: Log,
    pub locks: Vec<RawFd>,
    pub warnings: Vec<String>,
    pub holds_syncs: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Log {
    pub file: Option<RawFd>,
    /// In place of stderr, while there is no file.
    pub syslog: bool,
    pub debug: bool,
}

impl Manifest {
    pub fn read(from: impl Read) -> Result<Self> {
        let text = io::read_to_string(from)?;
        let Head { format, version } =
            serde_json::from_str(&text).context("cannot read the manifest")?;
        ensure!(format == FORMAT, Unsupported,
            "version {version} saves its state in format {format}, and this one reads {FORMAT}";
            "remount");
        serde_json::from_str(&text).context("cannot read the manifest")
    }
}

pub fn command(binary: RawFd, argument: &str) -> Command {
    let mut command = Command::new(format!("/proc/self/fd/{binary}"));
    // The first command line stays, for those who look for the daemon in a list of processes.
    let mut words = std::env::args_os().peekable();
    command.arg0(words.next().unwrap_or("tricklefs".into())).args([UPGRADE_ARGUMENT, argument]);
    let earlier = if words.peek().is_some_and(|word| word == UPGRADE_ARGUMENT) { 2 } else { 0 };
    command.args(words.skip(earlier));
    command
}
