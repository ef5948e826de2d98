//! `tricklefs unmount`

use std::path::PathBuf;
use std::time::{Duration, Instant};

use daemon::client::{self, Census, Daemon, Found, Request, Silence};
use fuse_overlay::{Mountpoint, State};
use host::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use terminal::output;

use crate::sync::{self, Deadline, Progress};

/// How long a silent daemon holds up an unmount that does not wait for the disk.
const SILENCE: Duration = Duration::from_secs(2);
/// The data is durable by then; other clients may be keeping the daemon alive.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);
const DEAD: &str = "the daemon was dead and its changes may not be durable yet";
const DEAD_REMEDY: &str = "mount again and run `tricklefs sync`";

/// Unmount an overlay, without waiting for the disk
///
/// The daemon makes the remaining changes durable in the background, and then exits. Unlike umount(8),
/// this first fetches the pages of shared mappings, which Linux 6.1 and 6.12 may drop. It also removes
/// a dead mount, and frees its callers.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs unmount merged
  tricklefs unmount --wait --timeout 2m merged")]
pub struct Args {
    /// Return only once the changes are durable and the layers are free; it also waits for a mount that is already draining
    #[arg(short, long)]
    wait: bool,
    /// Stop waiting after this long, with exit status 3; the flushing goes on
    #[arg(long, value_name = "TIME", requires = "wait", value_parser = sync::parse_duration)]
    timeout: Option<Duration>,
    /// Detach a mount that is in use; its users carry on until they are done
    #[arg(short, long)]
    lazy: bool,
    /// The mount, or its container
    mountpoint: PathBuf,
}

pub fn run(args: Args) -> Result<()> {
    let deadline = Deadline::after(args.timeout);
    let patience = if args.wait { deadline.patience() } else { SILENCE };
    // Only after an unmount that has run its course can the daemon say whether the mount is over.
    let unmount_here = |mountpoint: &Mountpoint| match (args.wait, args.lazy) {
        (false, lazy) => mountpoint.unmount_promptly(lazy),
        (true, true) => mountpoint.detach(),
        (true, false) => mountpoint.unmount(),
    };
    let unmount_served = |daemon: Daemon, unmount: &dyn Fn(&Daemon) -> Result<()>| {
        let flushed = flush_cache(&daemon, patience.max(SILENCE), deadline);
        if args.wait {
            flushed.context("not unmounted")?;
            return unmount(&daemon).and_then(|()| wait_for(daemon, deadline));
        }
        unmount(&daemon)?;
        flushed.unwrap_or_else(output::warn);
        Ok(())
    };
    match client::find(&args.mountpoint, patience)? {
        Found::Live(mountpoint, daemon) => unmount_served(*daemon, &|_| unmount_here(&mountpoint))?,
        Found::Elsewhere(Census { daemons, silent })
            if daemons.is_empty() && matches!(&silent[..], [mount] if mount.free_callers()?) =>
        {
            ensure!(!args.wait, NotDurable, "{DEAD}"; "{DEAD_REMEDY}");
        }
        Found::Elsewhere(census) if !args.wait || census.daemons.iter().any(Daemon::is_mounted) => {
            let daemon = client::the_one_elsewhere(census, &args.mountpoint)?;
            unmount_served(daemon, &|daemon| daemon.ask(&Request::Unmount { lazy: args.lazy }))?;
        }
        Found::Draining(census) | Found::Elsewhere(census) => {
            let shown = args.mountpoint.display();
            ensure!(args.wait, NotFound, "{shown} is unmounted already";
                "--wait waits for its changes");
            if let Some(silent) = census.silent.first() {
                return Err(silent.explain());
            }
            census.daemons.into_iter().try_for_each(|daemon| wait_for(daemon, deadline))?;
        }
        Found::Silent(mountpoint, mount) => {
            let silent = args.wait.then(|| mount.diagnose());
            if let Some(alive) = silent.filter(|silent| silent.state != Silence::Dead) {
                return Err(alive.explain()).context("not unmounted");
            }
            let is_gone = || {
                Mountpoint::find(mountpoint.path())
                    .map_or(true, |top| top.device_number() != mountpoint.device_number())
            };
            if !(mount.free_callers()? && is_gone()) {
                unmount_here(&mountpoint)?;
            }
            client::remove_dead_sockets();
            ensure!(!args.wait, NotDurable, "unmounted, but {DEAD}"; "{DEAD_REMEDY}");
        }
    }
    Ok(())
}

/// Linux 6.1 and 6.12 drop the pages of a closed mapping that are still queued at an unmount.
fn flush_cache(daemon: &Daemon, silence: Duration, deadline: Deadline) -> Result<()> {
    let start = Instant::now();
    let flushed = daemon.follow(&Request::FlushCache, Some(silence), |_| {
        // A short timeout limits the wait for the disk, and still lets the unmount happen.
        let is_late = deadline.remaining() == Some(Duration::ZERO) && start.elapsed() > SILENCE;
        ensure!(!is_late, TimedOut, "timed out");
        Ok(())
    });
    flushed.context("cannot fetch the pages of shared mappings")
}

/// Also waits for the daemon to let go of the layers, so that their disk can be unmounted next.
fn wait_for(daemon: Daemon, deadline: Deadline) -> Result<()> {
    let pid = daemon.pid.and_then(Pid::from_raw);
    let process = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let state = sync::until_durable(&daemon, deadline, Progress::Shown)?;
    drop(daemon);
    if let (State::Draining, Some(process)) = (state, process) {
        let limit =
            Timespec::try_from(deadline.remaining().unwrap_or(EXIT_PATIENCE).min(EXIT_PATIENCE))
                .context("the timeout is too long")?;
        rustix::io::retry_on_intr(|| {
            poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&limit))
        })?;
    }
    Ok(())
}
