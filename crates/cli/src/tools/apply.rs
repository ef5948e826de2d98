//! `tricklefs apply`

use std::io::Write;
use std::path::Path;

use fuse_overlay::{Applied, SharedLower};
use host::{Result, ensure};
use review::Choice;
use terminal::output::{self, count};

use super::diff;
use super::part_args::PartArgs;
use super::target::Target;
use super::target_args::{Intent, TargetArgs};

/// Keep the changes, or some of them: fold them into the topmost lower layer
///
/// Only what was changed in the overlay is applied, and it leaves the upper. If the lower has changed
/// meanwhile where it would write or delete, it lists those conflicts and changes nothing. Lower
/// files are replaced by rename and never written to, so they may be linked to a cache. An error
/// leaves the lower as it was. After a kill, run it again.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs apply trial src docs
  tricklefs apply trial . --exclude '*.log' --exclude target
  tricklefs apply --dry-run --lower workspace --upper changes")]
pub struct Args {
    /// List what would change in the lower layers, as `tricklefs diff` does, and change nothing
    #[arg(short = 'n', long)]
    dry_run: bool,
    /// Overwrite conflicts, saving what they held, and go ahead even with all of /, or in a container engine's store
    #[arg(long)]
    force: bool,
    /// Say how many files were moved, copied and deleted
    #[arg(short, long)]
    verbose: bool,
    /// Print what is applied as `tricklefs diff --json` does, or the conflicts among it
    #[arg(long, conflicts_with = "verbose")]
    json: bool,
    #[command(flatten)]
    target: TargetArgs,
    #[command(flatten)]
    part: PartArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    args.target.yield_target_to(&mut args.part.paths);
    let target = args.target.open(Intent::Change)?;
    ensure!(!target.lowers().first().is_some_and(|lower| image_layers::is_cached_layer(lower)),
        InvalidInput, "the topmost lower is an image's layer, which must keep its digest";
        "`tricklefs export` makes a new layer of the changes");
    let mut choice = args.part.choice(&target)?;
    if choice.paths.is_empty() && !choice.overlaid.is_empty() {
        warn_of_changes_elsewhere(&target, &choice)?;
        choice.paths = choice.overlaid.clone();
    }
    args.part.warn_of_idle_globs(&target, &choice)?;
    let outcome = apply(&args, &target, &choice);
    // The failure that is about to be reported matters more than one to find the conflicts.
    if outcome.is_err()
        && !args.force
        && let Ok(listing) = target.changes(&choice)
    {
        if args.json && !listing.conflicts.is_empty() {
            diff::print_json(&listing.changes, &listing.conflicts)?;
        }
        diff::print_conflicts(&listing.conflicts);
    }
    outcome
}

/// An earlier run may have had another `--overlay`, or none.
fn warn_of_changes_elsewhere(target: &Target, choice: &Choice) -> Result<()> {
    let is_apart = |path: &Path| {
        let mut dirs = choice.overlaid.iter().map(Path::new);
        dirs.all(|dir| !path.starts_with(dir) && !dir.starts_with(path))
    };
    if let Some(change) =
        target.changes(choice)?.changes.iter().find(|change| is_apart(&change.path))
    {
        let path = output::escape_path(&change.path);
        output::warn(format!(
            "changes outside the last run's --overlay stay pending, such as {path}; name them as PATHs"
        ));
    }
    Ok(())
}

fn apply(args: &Args, target: &Target, choice: &Choice) -> Result<()> {
    let shared = if args.force { SharedLower::Change } else { SharedLower::Refuse };
    if args.json {
        let conflicts = if args.force { target.changes(choice)?.conflicts } else { Vec::new() };
        let changes = target.plan_apply(choice, shared)?;
        (!args.dry_run).then(|| target.apply(choice, shared)).transpose()?;
        return Ok(diff::print_json(&changes, &conflicts)?);
    }
    if args.dry_run {
        return Ok(diff::print(&target.plan_apply(choice, shared)?)?);
    }
    let Applied { moved, copied, deleted, renamed, .. } = target.apply(choice, shared)?;
    if args.verbose {
        let moved = count(moved, "file", "files");
        let renamed = (renamed > 0)
            .then(|| format!(", {} renamed", count(renamed, "directory", "directories")));
        let renamed = renamed.unwrap_or_default();
        writeln!(output::stdout(), "{moved} moved, {copied} copied, {deleted} deleted{renamed}")?;
    }
    Ok(())
}
