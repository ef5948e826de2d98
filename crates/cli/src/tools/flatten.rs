//! `tricklefs flatten`

use std::io::Write;

use host::Result;
use terminal::output::{self, count};

use super::target_args::TargetArgs;

/// Rewrite an unmounted upper layer so that any overlay reads it
///
/// Renamed directories and metadata-only files get copies of their content, and whiteouts the
/// kernel's form. The merged tree stays as it is. After an interruption, run it again.
#[derive(clap::Args)]
#[command(
    mut_arg("target", |arg| arg.help(super::target_args::UNMOUNTED_TARGET)),
    after_help = "\
Examples:
  tricklefs flatten --lower base --upper changes
  podman unshare tricklefs flatten -o lowerdir=base,upperdir=upper,workdir=work"
)]
pub struct Args {
    #[command(flatten)]
    target: TargetArgs,
}

pub fn run(args: Args) -> Result<()> {
    let flattened = args.target.open_unmounted()?.layers.flatten()?;
    let directories = count(flattened.directories, "renamed directory", "renamed directories");
    let files = count(flattened.files, "file", "files");
    writeln!(output::stdout(), "{directories} flattened, {files} copied up")?;
    Ok(())
}
