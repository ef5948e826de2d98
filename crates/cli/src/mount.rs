//! `tricklefs mount`

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use host::{Context, Result, failure};
use image_layers::Owners;

use crate::images::{self, ImageArgs};
use crate::mount_options::{self, MountOptions};
use crate::{daemon, sys};

const EXAMPLES: &str = "\
Examples:
  tricklefs mount --image debian.tar --upper changes merged
  tricklefs mount --lower app --lower base --upper changes merged
  tricklefs mount --lower base merged                  # read-only
  tricklefs mount --lower base --upper changes --flush-rate 32M -o index=on merged";

/// Mount an image, or other layers, as an overlay on a directory
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, after_long_help = format!("{EXAMPLES}\n{}", mount_options::help()))]
pub struct Args {
    #[command(flatten)]
    image: ImageArgs,
    /// A read-only layer, above any image; repeat it, topmost first
    #[arg(long, value_name = "DIR", required_unless_present_any = ["options", "image"])]
    lower: Vec<PathBuf>,
    /// The layer that takes the changes, created if missing; without it the mount is read-only
    #[arg(long, value_name = "DIR")]
    upper: Option<PathBuf>,
    /// A staging directory on the same filesystem, created if missing [default: UPPER.work]
    #[arg(long, value_name = "DIR", requires = "upper")]
    work: Option<PathBuf>,
    /// Stay in the foreground, and log to stderr
    #[arg(short, long)]
    foreground: bool,
    /// The directory on which the overlay appears
    mountpoint: PathBuf,
    #[command(flatten)]
    settings: MountOptions,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut options = args.settings.to_options()?;
    options = args.lower.into_iter().fold(options, fuse_overlay::Options::lower);
    if let Some(image) = args.image.load()? {
        options = image.lowers.into_iter().fold(options, fuse_overlay::Options::lower);
        if images::owners() == Owners::Recorded {
            options.parse(images::RECORD_OWNERS)?;
            images::fit_owners(&mut options)?;
        }
        sys::hold_for_life(image.locks);
    }
    let mut created = Created::default();
    if let Some(upper) = args.upper.or_else(|| options.upper_dir().map(Into::into)) {
        let work = args.work.or_else(|| options.work_dir().map(Into::into));
        let work = work.map_or_else(|| beside(&upper), Ok)?;
        let is_new = !upper.exists();
        created.ensure(&upper)?;
        created.ensure(&work)?;
        if let Some(lower) = options.lower_dirs().first().filter(|_| is_new) {
            take_after(lower, &upper)
                .with_context(|| format!("cannot set up {}", upper.display()))?;
        }
        options = options.upper(upper).work(work);
    }
    if args.foreground {
        return daemon::serve(&options, &args.mountpoint, || created.keep());
    }
    daemon::spawn(&options, &args.mountpoint)?;
    created.keep();
    Ok(ExitCode::SUCCESS)
}

/// `UPPER.work`
pub fn beside(upper: &Path) -> Result<PathBuf> {
    let name = upper.file_name().ok_or_else(|| {
        failure!(Usage, "cannot name a work directory after {}; give --work", upper.display())
    })?;
    let mut name = name.to_owned();
    name.push(".work");
    Ok(upper.with_file_name(name))
}

/// The mount's root has the upper's owner and mode, so a new upper must not open up a private lower.
fn take_after(lower: &Path, upper: &Path) -> io::Result<()> {
    // Mounting reports a missing lower.
    let Ok(model) = lower.metadata() else { return Ok(()) };
    if let Err(error) = chown(upper, Some(model.uid()), Some(model.gid())) {
        log::debug!("{} stays this user's: {error}", upper.display());
    }
    fs::set_permissions(upper, Permissions::from_mode(model.mode() & 0o7777 | 0o700))
}

/// Directories that are removed again unless the mount succeeds.
#[derive(Default)]
struct Created(Vec<PathBuf>);

impl Created {
    fn ensure(&mut self, directory: &Path) -> Result<()> {
        let is_missing = |path: &&Path| *path != Path::new("") && path.symlink_metadata().is_err();
        let missing: Vec<_> = directory.ancestors().take_while(is_missing).collect();
        for path in missing.into_iter().rev() {
            // A path that ends in `..` exists once its parent does.
            if path.file_name().is_some() && !path.is_dir() {
                fs::create_dir(path)
                    .with_context(|| format!("cannot create {}", path.display()))?;
                self.0.push(path.to_owned());
            }
        }
        Ok(())
    }

    fn keep(&mut self) {
        self.0.clear();
    }
}

impl Drop for Created {
    fn drop(&mut self) {
        for directory in self.0.iter().rev() {
            if let Err(error) = fs::remove_dir(directory) {
                log::warn!("cannot remove {}: {error}", directory.display());
            }
        }
    }
}
