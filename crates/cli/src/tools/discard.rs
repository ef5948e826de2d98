//! `tricklefs discard`

use host::Result;

use super::diff;
use super::part_args::PartArgs;
use super::target_args::{Intent, TargetArgs};

/// Drop the changes, or some of them, so that the lower layers show again
///
/// It is the mirror of `apply`. What it drops is gone, unless a checkpoint has it.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs discard trial build Makefile
  tricklefs discard --dry-run trial --exclude src
  tricklefs apply merged out; tricklefs discard merged")]
pub struct Args {
    /// List what would be dropped, as `tricklefs diff` does, and change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    part: PartArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    args.target.yield_target_to(&mut args.part.paths);
    let target = args.target.open(if args.dry_run { Intent::Read } else { Intent::Change })?;
    let choice = args.part.choice(&target)?;
    args.part.warn_of_idle_globs(&target, &choice)?;
    match args.dry_run {
        true => Ok(diff::print(&target.changes(&choice)?.changes)?),
        false => target.discard(&choice),
    }
}
