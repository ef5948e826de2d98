//! `tricklefs fork`

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use host::{Context, Result, failure};
use image_layers::Unpacked;
use sandbox::images;
use sandbox::keep::{Fork, Origin};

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
    let found = target.found();
    let recognised = match found.is_some_and(|it| it.keep.is_some() || it.image.is_some()) {
        true => None,
        false => cached_image(&target)?,
    };
    let image = found.and_then(|found| found.image.as_ref()).or(recognised.as_ref());
    let origin = match found.and_then(|found| found.keep.as_ref()) {
        Some(keep) => Origin::Keep(keep),
        None => {
            let lowers = lowers_above(image, &target)?;
            Origin::Layers { lowers, image: image.map(|it| &it.image) }
        }
    };
    fork.fill(origin, |dir| target.fork(dir, args.at.as_deref()))?;
    let own_cache = images::cache_of(recognised.as_ref())?;
    let cache = found.and_then(|found| found.cache.as_ref()).or(own_cache.as_ref());
    cache.map_or(Ok(()), |cache| images::hold_for(cache, &fork.keep))
}

/// Without its image, the fork could not keep the layers from being pruned.
fn cached_image(target: &Target) -> Result<Option<Unpacked>> {
    target.image_in_cache()?.as_ref().map(images::reload).transpose()
}

fn lowers_above(image: Option<&Unpacked>, target: &Target) -> Result<Vec<PathBuf>> {
    let mut lowers = target.lowers();
    lowers.truncate(lowers.len().saturating_sub(image.map_or(0, |image| image.lowers.len())));
    let resolve = |lower: &PathBuf| {
        lower
            .canonicalize()
            .with_context(|| format!("cannot find the lower {} from here", lower.display()))
    };
    lowers.iter().map(resolve).collect()
}
