//! `tricklefs check`

use std::io::{self, Write};
use std::process::ExitCode;

use fuse_overlay::Problem;
use host::Result;
use serde_json::{Value, json};
use terminal::output::{self, BAD, GOOD};

use super::target_args::TargetArgs;
use crate::json::json_with_path;

const PROBLEMS_REMAIN: u8 = 4;

/// Find what is wrong with an unmounted upper layer and its workdir
///
/// The check looks for leftover staging files, unfinished replacements, dangling redirects, malformed
/// markers, and checkpoints that could not be restored.
#[derive(clap::Args)]
#[command(
    mut_arg("target", |arg| arg.help(super::target_args::UNMOUNTED_TARGET)),
    after_help = "\
Exit status: 0 no problem remains, 4 at least one does, 1 the check itself failed.

Examples:
  tricklefs check --lower base --upper changes
  tricklefs check --repair -o lowerdir=base,upperdir=upper,workdir=work"
)]
pub struct Args {
    /// Mend what can be mended; without it nothing is changed
    #[arg(long)]
    repair: bool,
    /// Also give up the content of renamed directories whose origin is in no lower layer, and damaged checkpoints
    #[arg(long, requires = "repair")]
    force: bool,
    /// Print an array of objects with `kind`, `path`, `detail` and `repaired`
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    target: TargetArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let target = args.target.open_unmounted()?;
    let problems = match args {
        Args { force: true, .. } => target.layers.force_repair(),
        Args { repair: true, .. } => target.layers.repair(),
        _ => target.layers.check(),
    }?;
    if args.json { print_json(&problems) } else { print(&problems) }?;
    let sound = problems.iter().all(|problem| problem.repaired);
    Ok(if sound { ExitCode::SUCCESS } else { PROBLEMS_REMAIN.into() })
}

fn print(problems: &[Problem]) -> io::Result<()> {
    let mut out = output::stdout();
    for Problem { path, detail, repaired, .. } in problems {
        let (word, style) = if *repaired { ("repaired", GOOD) } else { ("problem", BAD) };
        writeln!(out, "{style}{word}:{style:#} {}: {detail}", output::escape_path(path))?;
    }
    if problems.is_empty() { writeln!(out, "no problem found") } else { Ok(()) }
}

fn print_json(problems: &[Problem]) -> io::Result<()> {
    let object = |Problem { kind, path, detail, repaired, .. }: &Problem| {
        json_with_path(json!({ "kind": kind, "detail": detail, "repaired": repaired }), path)
    };
    writeln!(io::stdout(), "{}", problems.iter().map(object).collect::<Value>())
}
