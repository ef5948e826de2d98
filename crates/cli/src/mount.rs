//! `tricklefs mount`

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use daemon::Setup;
use host::fs::Stat;
use host::scratch::NewDirs;
use host::{Context, OrLog, Result, failure};
use sandbox::images;

use crate::image_args::ImageArgs;
use crate::mount_options::{self, MountOptions};

const EXAMPLES: &str = "\
Examples:
  tricklefs mount --image debian.tar --upper changes merged
  tricklefs mount --lower app --lower base --upper changes merged
  tricklefs mount --lower base.sqsh merged             # read-only
  tricklefs mount --lower base --upper changes --flush-rate 32M -o index=on merged";

/// Mount an image, or other layers, as an overlay on a directory
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, after_long_help = format!("{EXAMPLES}\n{}", mount_options::help()))]
pub struct Args {
    #[command(flatten)]
    image: ImageArgs,
    /// A read-only layer above any image: a directory, a squashfs, a SIF or a tar; repeat it, topmost first
    #[arg(long, value_name = "LAYER", required_unless_present_any = ["options", "image"])]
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
    let upper = args.upper.or_else(|| options.upper_dir().map(Into::into));
    let is_new = upper.as_ref().is_some_and(|upper| !upper.exists());
    // The daemon could not show the progress of a decompression.
    let wants_look = is_new || args.lower.iter().any(|lower| lower.is_file());
    let [root] = if wants_look { images::look_at(options.lower_dirs(), [""])? } else { [None] };
    let mut created = NewDirs::default();
    if let Some(upper) = upper {
        let work = args.work.or_else(|| options.work_dir().map(Into::into));
        let work = work.map_or_else(|| beside(&upper), Ok)?;
        created.make(&upper, 0o777)?;
        created.make(&work, 0o777)?;
        if image.is_some() {
            let is_layer = |dir: &&PathBuf| [&upper, &work].contains(dir);
            created.paths().iter().filter(is_layer).for_each(|dir| host::fs::disinherit(dir));
        }
        if let Some(root) = root.filter(|_| is_new) {
            take_after(&root, &upper)
                .with_context(|| format!("cannot set up {}", upper.display()))?;
        }
        options = options.upper(upper).work(work);
    }
    if images::has_foreign_owners(options.lower_dirs(), image.as_ref()) {
        if options.upper_dir().is_none_or(images::can_record_owners) {
            options.parse(images::RECORD_OWNERS)?;
        }
        images::fit_owners(&mut options)?;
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
fn take_after(root: &Stat, upper: &Path) -> io::Result<()> {
    chown(upper, Some(root.uid), Some(root.gid))
        .or_debug(format_args!("give away {}", upper.display()));
    fs::set_permissions(upper, Permissions::from_mode(root.perm | 0o700))
}
