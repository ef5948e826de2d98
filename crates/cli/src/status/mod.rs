//! `tricklefs status`

mod histogram;
mod prometheus;
mod row;
mod text;

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use daemon::client::{self, Census};
use fuse_overlay::Mountpoint;
use host::{Result, ensure};
use row::Row;
use sandbox::keep;
use serde::Serialize;
use terminal::output;

use crate::sync;

/// Show mounts and their backlog, draining and dead ones too
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs status                    # every mount, one a line
  tricklefs status merged             # one mount, in detail
  tricklefs status --watch
  tricklefs status --json merged | jq .dirty_bytes")]
pub struct Args {
    /// Also show the filesystem's internals: its requests, their latency, and the formats and fallbacks in use
    #[arg(short, long)]
    verbose: bool,
    /// Print all that is known as JSON: an object for one mount, an array for all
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
    /// The mount or container to show in detail, or a keep directory that a run is using [default: all, in brief]
    mountpoint: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let mut text = render(&args)?;
    if !args.watch {
        output::stdout().write_all(text.as_bytes())?;
        return Ok(());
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
                return Ok(());
            }
        };
    }
}

/// The help and the type of each metric.
pub fn metrics_without_mounts() -> String {
    prometheus::render(&[])
}

fn render(args: &Args) -> Result<String> {
    let rows = rows(args.mountpoint.as_deref())?;
    let only = rows.first().filter(|_| args.mountpoint.is_some());
    Ok(match only {
        _ if args.prometheus => prometheus::render(&rows),
        Some(row) if args.json => json(row, args.watch)?,
        None if args.json => json(&rows, args.watch)?,
        Some(_) => {
            rows.iter().map(|row| text::details(row, args.verbose)).collect::<Result<_, _>>()?
        }
        None => text::table(&rows, args.verbose),
    })
}

fn json(value: &impl Serialize, on_one_line: bool) -> serde_json::Result<String> {
    let text = if on_one_line {
        serde_json::to_string(value)
    } else {
        serde_json::to_string_pretty(value)
    };
    // JSON leaves DEL and the C1 controls as they are, and terminals obey those too.
    let escape = |character: char| match character {
        '\x7f'..='\u{9f}' => format!("\\u{:04x}", u32::from(character)),
        _ => character.to_string(),
    };
    Ok(text?.chars().chain(['\n']).map(escape).collect())
}

/// The run that is using a keep directory.
fn run_in(dir: &Path) -> Result<Census> {
    let upper = dir.canonicalize()?.join(keep::UPPER);
    let mut daemons = client::census(client::SEARCH_PATIENCE)?.daemons;
    daemons.retain(|it| it.report.status.layout.upper.as_deref() == Some(&upper.to_string_lossy()));
    ensure!(!daemons.is_empty(), NotFound, "{} is a keep directory, and no run is using it",
        dir.display(); "`tricklefs diff {}` lists its changes", dir.display());
    Ok(Census { daemons, silent: Vec::new() })
}

fn rows(mountpoint: Option<&Path>) -> Result<Vec<Row>> {
    let Census { daemons, silent } = match mountpoint {
        Some(dir) if Mountpoint::find(dir).is_err() && keep::is_keep_directory(dir) => run_in(dir)?,
        Some(_) => client::select(mountpoint, client::SEARCH_PATIENCE)?,
        None => client::census(client::SEARCH_PATIENCE)?,
    };
    let answering = daemons.into_iter().map(Row::answering);
    let mut rows: Vec<_> = answering.chain(silent.into_iter().map(Row::silent)).collect();
    rows.sort_by(|a, b| a.mountpoint().cmp(b.mountpoint()));
    Ok(rows)
}
