//! `tricklefs fork`

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use host::{Context, Result, failure};
use sandbox::images;
use sandbox::keep::{Fork, Origin};
use terminal::output;

use super::target::Target;
use super::target_args::{Intent, TargetArgs};

/// Copy the changes into a new keep directory that goes its own way
///
/// The fork needs only the lower layers, so it outlives TARGET. It can be run on, compared and applied.
/// Where the filesystem has reflinks, the two share their data.
#[derive(clap::Args)]
#[command(
    override_usage = "tricklefs fork [OPTIONS] <TARGET> <DIR>",
    after_help = "\
Examples:
  tricklefs fork trial second-try --at 2
  tricklefs run --keep second-try -- make; tricklefs diff trial second-try"
)]
pub struct Args {
    /// Take the state of this checkpoint [default: the present one]
    #[arg(long, value_name = "NAME")]
    at: Option<String>,
    #[command(flatten)]
    target: TargetArgs,
    /// A new or empty directory
    dir: Option<OsString>,
}

pub fn run(mut args: Args) -> Result<()> {
    let missing = || failure!(Usage, "name a directory for the fork");
    let dir = args.target.word_after(args.dir)?.ok_or_else(missing)?;
    let mut fork = Fork::create(Path::new(&dir))?;
    let target = args.target.open(Intent::Copy)?;
    let origin = match target.found().and_then(|found| found.keep.as_ref()) {
        Some(keep) => Origin::Keep(keep),
        None => Origin::Layers { lowers: lowers_above_image(&target)?, image: target.image() },
    };
    fork.fill(origin, |dir| target.fork(dir, args.at.as_deref()))?;
    let cache = target.found().and_then(|found| found.cache.as_ref());
    cache.map_or(Ok(()), |cache| images::hold_for(cache, &fork.keep))
}

fn lowers_above_image(target: &Target) -> Result<Vec<PathBuf>> {
    let mut lowers = target.lowers();
    let of_image = target.found().and_then(|found| found.image.as_ref());
    lowers.truncate(lowers.len() - of_image.map_or(0, |image| image.lowers.len()));
    if lowers.iter().any(|lower| image_layers::is_cached_layer(lower)) {
        output::warn(
            "the fork relies on layers in the image cache, and does not keep them from being pruned; \
            unmount, and fork with --image and --upper to have it do so",
        );
    }
    let resolve = |lower: &PathBuf| {
        lower
            .canonicalize()
            .with_context(|| format!("cannot find the lower {} from here", lower.display()))
    };
    lowers.iter().map(resolve).collect()
}
