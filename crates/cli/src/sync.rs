//! `tricklefs sync`, and the waiting that `unmount --wait` shares with it.

use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use fuse_overlay::State;
use host::Result;

use crate::control::{self, Backlog, Daemon, Request};
use crate::output;

/// Wait until a mount's changes are durable
///
/// Only this mount's data is written, within its budget. This also works on a mount that is
/// unmounted and still draining. sync(1) and syncfs(2) are no barrier on a FUSE mount.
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
    /// Every mount that `status` lists
    #[arg(short, long, conflicts_with = "mountpoint")]
    all: bool,
    /// The mount
    #[arg(required_unless_present = "all")]
    mountpoint: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let deadline = Deadline::after(args.timeout);
    let mounts = control::select(args.mountpoint.as_deref(), deadline.patience())?;
    let bar = if mounts.daemons.len() == 1 { Progress::Shown } else { Progress::Hidden };
    mounts.ask_each(|daemon| until_durable(daemon, deadline, bar), |_, _| Ok(()))?;
    Ok(ExitCode::SUCCESS)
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
        self.silence().map_or(control::PATIENCE, |silence| silence.min(control::PATIENCE))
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
    let is_shown = progress == Progress::Shown && io::stderr().is_terminal();
    let mut bar = is_shown.then(ProgressBar::default);
    daemon.follow(&Request::Sync, deadline.silence(), |left| {
        if deadline.remaining() == Some(Duration::ZERO) {
            let left = describe(left);
            host::bail!(TimedOut, "timed out with {left}; the flushing goes on");
        }
        if let Some(bar) = &mut bar {
            bar.show(left);
        }
        Ok(())
    })
}

fn describe(left: Backlog) -> String {
    let plural = if left.inodes == 1 { "" } else { "s" };
    format!("{} in {} file{plural} left", output::size(left.bytes), left.inodes)
}

/// One line on the terminal, erased on drop.
#[derive(Default)]
struct ProgressBar {
    most_work: u64,
    columns: usize,
}

impl ProgressBar {
    const WIDTH: u64 = 30;
    /// An fsync of a file takes about as long as writing this many bytes.
    const WORK_PER_INODE: u64 = 64 << 10;

    fn show(&mut self, left: Backlog) {
        let work = left.bytes.saturating_add(left.inodes.saturating_mul(Self::WORK_PER_INODE));
        self.most_work = self.most_work.max(work).max(1);
        let filled = (self.most_work - work).saturating_mul(Self::WIDTH) / self.most_work;
        let bar: String = (0..Self::WIDTH).map(|at| if at < filled { '#' } else { '-' }).collect();
        self.draw(&format!("[{bar}] {}", describe(left)));
    }

    /// Padding erases the previous line without an escape sequence, so any terminal will do.
    fn draw(&mut self, line: &str) {
        self.columns = self.columns.max(line.len());
        output::to_stderr(&format!("{line:0$}\r", self.columns));
    }
}

impl Drop for ProgressBar {
    fn drop(&mut self) {
        if self.columns > 0 {
            self.draw("");
        }
    }
}
