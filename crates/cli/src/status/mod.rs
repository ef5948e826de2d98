//! `tricklefs status`

mod prometheus;
mod text;

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use fuse_overlay::State;
use serde::Serialize;

use crate::control::{self, Census, Daemon, Found, Report, Silence};
use crate::{output, sync};

const PATIENCE: Duration = Duration::from_secs(3);

/// Show mounts and their backlog, draining and dead ones too
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs status                    # every mount, one a line
  tricklefs status merged             # one mount, in full
  tricklefs status --watch
  tricklefs status --json merged | jq .dirty_bytes")]
pub struct Args {
    /// Print JSON: an object for one mount, an array for all
    #[arg(long, conflicts_with = "prometheus")]
    json: bool,
    /// Print metrics in Prometheus's text format
    #[arg(long)]
    prometheus: bool,
    /// Print again and again, until interrupted
    #[arg(short, long)]
    watch: bool,
    /// The pause between two updates
    #[arg(long, value_name = "TIME", default_value = "1s", requires = "watch")]
    #[arg(value_parser = sync::parse_duration)]
    interval: Duration,
    /// The mount to show in full [default: all, in brief]
    mountpoint: Option<PathBuf>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Row {
    Answering {
        pid: Option<i32>,
        #[serde(flatten)]
        report: Box<Report>,
    },
    Silent {
        state: Silence,
        mountpoint: String,
    },
}

impl Row {
    fn answering(daemon: Daemon) -> Self {
        Self::Answering { pid: daemon.pid, report: Box::new(daemon.report) }
    }

    fn silent(mountpoint: &Path, state: Silence) -> Self {
        Self::Silent { state, mountpoint: mountpoint.to_string_lossy().into_owned() }
    }

    fn mountpoint(&self) -> &str {
        match self {
            Self::Answering { report, .. } => {
                report.status.layout.mountpoint.as_deref().unwrap_or("-")
            }
            Self::Silent { mountpoint, .. } => mountpoint,
        }
    }

    fn state(&self) -> &'static str {
        match self {
            Self::Answering { report, .. } if report.status.state == State::Mounted => "mounted",
            Self::Answering { .. } => "draining",
            Self::Silent { state: Silence::Dead, .. } => "dead",
            Self::Silent { state: Silence::Unresponsive, .. } => "unresponsive",
            Self::Silent { state: Silence::Unreachable, .. } => "unreachable",
        }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut text = render(&args)?;
    if !args.watch {
        output::stdout().write_all(text.as_bytes())?;
        return Ok(ExitCode::SUCCESS);
    }
    let redraws = io::stdout().is_terminal() && !args.json;
    loop {
        if redraws {
            // Not through `output`: NO_COLOR switches off colour, not cursor movement.
            io::stdout().write_all(b"\x1b[H\x1b[2J")?;
        }
        output::stdout().write_all(text.as_bytes())?;
        std::thread::sleep(args.interval);
        text = match render(&args) {
            Ok(text) => text,
            // The one mount that was being watched has drained and gone.
            Err(error) => {
                output::note(output::printable(&error.to_string()));
                return Ok(ExitCode::SUCCESS);
            }
        };
    }
}

fn render(args: &Args) -> Result<String> {
    let rows = args.mountpoint.as_deref().map_or_else(|| Ok(every_mount()), one_mount)?;
    let only = rows.first().filter(|_| args.mountpoint.is_some());
    Ok(match only {
        _ if args.prometheus => prometheus::render(&rows),
        Some(row) if args.json => json(row, args.watch)?,
        None if args.json => json(&rows, args.watch)?,
        Some(row) => text::details(row)?,
        None => text::table(&rows),
    })
}

fn json(value: &impl Serialize, on_one_line: bool) -> serde_json::Result<String> {
    let text = if on_one_line {
        serde_json::to_string(value)
    } else {
        serde_json::to_string_pretty(value)
    };
    text.map(|text| text + "\n")
}

fn one_mount(path: &Path) -> Result<Vec<Row>> {
    Ok(match control::find(path, PATIENCE)? {
        Found::Live(_, daemon) => vec![Row::answering(*daemon)],
        Found::Silent(mountpoint) => vec![Row::silent(mountpoint.path(), Silence::of(&mountpoint))],
        Found::Draining(daemons) => daemons.into_iter().map(Row::answering).collect(),
    })
}

fn every_mount() -> Vec<Row> {
    let Census { reports, silent } = control::census(PATIENCE);
    let answering =
        reports.into_iter().map(|(pid, report)| Row::Answering { pid, report: report.into() });
    let silent = silent.iter().map(|(mountpoint, silence)| Row::silent(mountpoint, *silence));
    let mut rows: Vec<_> = answering.chain(silent).collect();
    rows.sort_by(|a, b| a.mountpoint().cmp(b.mountpoint()));
    rows
}
