//! `tricklefs fork`

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use host::{Context, Result, ensure, failure};
use image_layers::{Cache, Unpacked};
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

/// A mount knows only its layers, and without an image the fork could not keep those from being pruned.
fn cached_image(target: &Target) -> Result<Option<Unpacked>> {
    let lowers = target.lowers();
    if !lowers.iter().any(|lower| image_layers::is_cached_layer(lower)) {
        return Ok(None);
    }
    let image = images::reload(&Cache::of_user()?.image_of(&lowers)?).ok();
    let image = image.filter(|it| !it.lowers.is_empty() && lowers.ends_with(&it.lowers));
    ensure!(image.is_some(), Unsupported, "the layers are in an image cache that the fork could not hold them in";
        "fork with the HOME and XDG_CACHE_HOME that the mount had");
    Ok(image)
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
