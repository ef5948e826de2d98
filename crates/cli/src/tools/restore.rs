//! `tricklefs restore`

use fuse_overlay::{Outdated, Restored};
use host::{Result, failure};
use terminal::output::{self, printable};

use super::target_args::{Intent, TargetArgs};

/// Go back, or forward, to a checkpoint
///
/// It destroys nothing: a state that no checkpoint has gets one first. On a live mount every new open
/// sees the restored tree, and a file that is open stays the one that it was.
#[derive(clap::Args)]
#[command(
    override_usage = "tricklefs restore [OPTIONS] <TARGET> <NAME>",
    after_help = "\
Examples:
  tricklefs restore merged before-upgrade
  tricklefs log trial; tricklefs restore trial 3"
)]
pub struct Args {
    /// Restore a checkpoint from before an apply, and pass over files whose data another program has destroyed
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    target: TargetArgs,
    /// The checkpoint, as `tricklefs log` lists it
    name: Option<String>,
}

pub fn run(mut args: Args) -> Result<()> {
    let missing = || failure!(Usage, "name a checkpoint"; "`tricklefs log` lists them");
    let name = args.target.name_after(args.name)?.ok_or_else(missing)?;
    let outdated = if args.force { Outdated::Restore } else { Outdated::Refuse };
    report(&args.target.open(Intent::Change)?.restore(&name, outdated)?);
    Ok(())
}

pub(super) fn report(Restored { name, saved, .. }: &Restored) {
    let saved = saved
        .as_deref()
        .map(|it| format!("; the state before is now checkpoint {}", printable(it)));
    output::note(format!("restored checkpoint {}{}", printable(name), saved.unwrap_or_default()));
}
