//! `tricklefs log`

use std::io::{self, BufWriter, Write};

use fuse_overlay::{Cause, Checkpoint};
use host::Result;
use serde_json::{Value, json};
use terminal::output::{self, HEADING, printable};

use super::target_args::{Intent, TargetArgs};

/// List the checkpoints and the steps, oldest first
///
/// A star marks the one that was last taken or restored. CHANGES counts what was added, changed and
/// deleted since the one before. SPACE is that of its files which neither the upper nor a later
/// checkpoint has.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs log trial
  tricklefs log --json merged")]
pub struct Args {
    /// Print an array of objects with `name`, `time`, `cause`, `command`, `parent`, `added`, `changed`, `deleted`, `bytes`, `current` and `outdated`
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: TargetArgs,
}

pub fn run(args: Args) -> Result<()> {
    let checkpoints = args.target.open(Intent::Read)?.checkpoints()?;
    match checkpoints.is_empty() {
        _ if args.json => {
            writeln!(io::stdout(), "{}", checkpoints.iter().map(object).collect::<Value>())?
        }
        true => output::note("there is no checkpoint"),
        false => print(&checkpoints)?,
    }
    Ok(())
}

fn time_of(checkpoint: &Checkpoint) -> String {
    // The formatter fails past the year 9999.
    let latest = std::time::UNIX_EPOCH + std::time::Duration::from_secs(253_402_300_799);
    humantime::format_rfc3339_seconds(checkpoint.time.min(latest)).to_string()
}

fn object(it: &Checkpoint) -> Value {
    json!({
        "name": it.name, "time": time_of(it), "cause": it.cause, "command": it.command,
        "parent": it.parent, "added": it.added, "changed": it.changed, "deleted": it.deleted,
        "bytes": it.bytes, "current": it.is_current, "outdated": it.is_outdated,
    })
}

fn row(it: &Checkpoint) -> [String; 5] {
    let what = match (&it.command, it.cause) {
        _ if it.is_outdated => "(from before an apply)".into(),
        (Some(command), _) => printable(command),
        (None, Cause::Found) if it.added + it.changed + it.deleted == 0 => "(the start)".into(),
        (None, Cause::Found) => "(changes outside any step)".into(),
        (None, _) => "(checkpoint)".into(),
    };
    [
        format!("{} {}", if it.is_current { '*' } else { ' ' }, printable(&it.name)),
        time_of(it),
        format!("+{} ~{} -{}", it.added, it.changed, it.deleted),
        output::size(it.bytes),
        what,
    ]
}

fn print(checkpoints: &[Checkpoint]) -> io::Result<()> {
    let heading = ["  NAME", "TIME", "CHANGES", "SPACE", "COMMAND"].map(String::from);
    let rows = Vec::from_iter([heading].into_iter().chain(checkpoints.iter().map(row)));
    let [a, b, c, d] =
        [0, 1, 2, 3].map(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    let mut out = BufWriter::new(output::stdout());
    for (at, [name, time, changes, space, what]) in rows.iter().enumerate() {
        let style = if at == 0 { HEADING } else { Default::default() };
        writeln!(out, "{style}{name:a$}  {time:b$}  {changes:c$}  {space:>d$}  {what}{style:#}")?;
    }
    out.flush()
}
