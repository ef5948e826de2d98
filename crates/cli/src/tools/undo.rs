//! `tricklefs undo`

use host::Result;

use super::restore;
use super::target_args::{Intent, TargetArgs};

/// Go back to the state before the last step; repeat it to go further back
///
/// Each `run --keep` that changes something is a step, and the last 20 are kept. So is what lies between
/// two checkpoints, or after the last. `tricklefs restore` goes forward again. A run that has changed
/// nothing is no step, so a script takes a checkpoint before a command, and restores that.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs run --keep trial -- ./migrate; tricklefs log trial
  tricklefs undo trial")]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
}

pub fn run(args: Args) -> Result<()> {
    restore::report(&args.target.open(Intent::Change)?.undo()?);
    Ok(())
}
