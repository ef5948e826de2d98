//! `tricklefs upgrade`

use std::io::Write;

use daemon::client::{self, Daemon, Report};
use host::Result;
use terminal::output;

use crate::sync::Mounts;

/// Hand live mounts over to this binary, without their users noticing
///
/// If this binary cannot take a mount over, the old one goes on serving it, and the exit status is 1.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs upgrade merged
  /opt/new/tricklefs upgrade --all")]
pub struct Args {
    #[command(flatten)]
    which: Mounts,
}

pub fn run(args: Args) -> Result<()> {
    let mut mounts = client::select(args.which.mountpoint.as_deref(), client::PATIENCE)?;
    // A daemon that is draining is about to exit.
    mounts.daemons.retain(|daemon| daemon.is_mounted() || !args.which.all);
    mounts.ask_each(Daemon::upgrade, |mountpoint, report: Report| {
        let line = format!("{}: version {}", mountpoint.display(), report.version);
        Ok(writeln!(output::stdout(), "{}", output::printable(&line))?)
    })
}
