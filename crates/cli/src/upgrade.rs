//! `tricklefs upgrade`

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use host::Result;

use crate::control::{self, Daemon, Report};
use crate::output;

/// Hand live mounts over to this binary, without their users noticing
///
/// If this binary cannot take a mount over, its old daemon goes on serving. Mounts of version 0.1.0,
/// and those with restart=off, need a remount.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs upgrade merged
  /opt/new/tricklefs upgrade --all")]
pub struct Args {
    /// Every mount that `status` lists
    #[arg(short, long, conflicts_with = "mountpoint")]
    all: bool,
    /// The mount
    #[arg(required_unless_present = "all")]
    mountpoint: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut mounts = control::select(args.mountpoint.as_deref(), control::PATIENCE)?;
    // A daemon that is draining is about to exit.
    mounts.daemons.retain(|daemon| daemon.is_mounted() || !args.all);
    mounts.ask_each(Daemon::upgrade, |mountpoint, report: Report| {
        let line = format!("{}: version {}", mountpoint.display(), report.version);
        Ok(writeln!(output::stdout(), "{}", output::printable(&line))?)
    })?;
    Ok(ExitCode::SUCCESS)
}
