//! `tricklefs mount`

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use daemon::Setup;
use host::scratch::NewDirs;
use host::{Context, OrLog, Result, failure};
use image_layers::Owners;
use sandbox::images;

use crate::image_args::ImageArgs;
use crate::mount_options::{self, MountOptions};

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

pub fn run(args: Args) -> Result<()> {
    let Setup { options, warnings, .. } = args.settings.to_setup()?;
    let image = args.image.reference().map(images::load).transpose()?;
    let mut options = images::stack(options, &args.lower, image.as_ref());
    if image.is_some() && images::owners() == Owners::Recorded {
        options.parse(images::RECORD_OWNERS)?;
        images::fit_owners(&mut options)?;
    }
    let mut created = NewDirs::default();
    if let Some(upper) = args.upper.or_else(|| options.upper_dir().map(Into::into)) {
        let work = args.work.or_else(|| options.work_dir().map(Into::into));
        let work = work.map_or_else(|| beside(&upper), Ok)?;
        let is_new = !upper.exists();
        created.make(&upper, 0o777)?;
        created.make(&work, 0o777)?;
        if let Some(lower) = options.lower_dirs().first().filter(|_| is_new) {
            take_after(lower, &upper)
                .with_context(|| format!("cannot set up {}", upper.display()))?;
        }
        options = options.upper(upper).work(work);
    }
    let locks = image.map_or(Vec::new(), |it| it.locks);
    let setup = Setup { options, warnings, locks, ..Setup::default() };
    if args.foreground {
        return daemon::serve(setup, &args.mountpoint, || created.keep());
    }
    daemon::spawn(setup, &args.mountpoint)?;
    created.keep();
    Ok(())
}

/// `UPPER.work`
pub fn beside(upper: &Path) -> Result<PathBuf> {
    let name = upper.file_name().ok_or_else(
        || failure!(Usage, "cannot name a work directory after {}", upper.display(); "give --work"),
    )?;
    let mut name = name.to_owned();
    name.push(".work");
    Ok(upper.with_file_name(name))
}

/// The mount's root has the upper's owner and mode, so a new upper must not open up a private lower.
fn take_after(lower: &Path, upper: &Path) -> io::Result<()> {
    // Mounting reports a missing lower.
    let Ok(model) = lower.metadata() else { return Ok(()) };
    chown(upper, Some(model.uid()), Some(model.gid()))
        .or_debug(format_args!("give away {}", upper.display()));
    fs::set_permissions(upper, Permissions::from_mode(model.mode() & 0o7777 | 0o700))
}
