//! `tricklefs sync`, and the waiting that `unmount --wait` shares with it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use daemon::client::{self, Backlog, Daemon, Request};
use fuse_overlay::State;
use host::Result;
use terminal::output;

/// Wait until a mount's changes are durable
///
/// Only this mount's data is written, within its budget. This also works on a mount that is
/// unmounted and still draining. `status` says whether syncfs(2) is a barrier too.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs sync merged
  tricklefs sync --timeout 30s merged
  tricklefs sync --all")]
pub struct Args {
    /// Stop waiting after this long, with exit status 3; the flushing goes on
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    timeout: Option<Duration>,
    #[command(flatten)]
    which: Mounts,
}

#[derive(clap::Args)]
pub struct Mounts {
    /// Every mount that `status` lists
    #[arg(short, long, conflicts_with = "mountpoint")]
    pub all: bool,
    /// The mount, or its container
    #[arg(required_unless_present = "all")]
    pub mountpoint: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let deadline = Deadline::after(args.timeout);
    let mounts = client::select(args.which.mountpoint.as_deref(), deadline.patience())?;
    let bar = if mounts.daemons.len() == 1 { Progress::Shown } else { Progress::Hidden };
    mounts.ask_each(|daemon| until_durable(daemon, deadline, bar), |_, _| Ok(()))
}

pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    writeback::parse_duration(text).ok_or("expected a time such as 500ms, 30s or 2m")
}

#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub fn remaining(self) -> Option<Duration> {
        self.0.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// How long the daemon may be silent. Even with no time left it gets the chance to say "done".
    fn silence(self) -> Option<Duration> {
        self.remaining().map(|remaining| remaining.max(Duration::from_millis(500)))
    }

    pub fn patience(self) -> Duration {
        self.silence().map_or(client::PATIENCE, |silence| silence.min(client::PATIENCE))
    }
}

/// Whether a terminal gets a progress bar.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Progress {
    Shown,
    Hidden,
}

/// Returns the state that the mount is in by then.
pub fn until_durable(daemon: &Daemon, deadline: Deadline, progress: Progress) -> Result<State> {
    /// An fsync of a file takes about as long as writing this many bytes.
    const WORK_PER_INODE: u64 = 64 << 10;
    let bar = (progress == Progress::Shown).then(|| output::progress("[{bar:30}] {msg}"));
    daemon.follow(&Request::Sync, deadline.silence(), |left| {
        if deadline.remaining() == Some(Duration::ZERO) {
            let left = describe(left);
            host::bail!(TimedOut, "timed out with {left}"; "the flushing goes on");
        }
        if let Some(bar) = &bar {
            let work = left.bytes.saturating_add(left.inodes.saturating_mul(WORK_PER_INODE));
            let most = bar.length().unwrap_or(1).max(work);
            bar.set_length(most);
            bar.set_position(most - work);
            bar.set_message(describe(left));
        }
        Ok(())
    })
}

fn describe(left: Backlog) -> String {
    format!("{} in {} left", output::size(left.bytes), output::count(left.inodes, "file", "files"))
}
