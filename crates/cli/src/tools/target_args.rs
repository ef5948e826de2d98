//! How a command is told which upper layer to work on.

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use daemon::client;
use fuse_overlay::{Mountpoint, Options, Outside};
use host::{ErrorKind, OrLog, Result, bail, ensure, failure, namespace};
use image_layers::Pull;
use sandbox::images;
use sandbox::keep::{self, Keep};

use super::target::{Found, Target, Unmounted};
use crate::{mount, mount_options};

const LAYERS: &str = "Layers, in place of TARGET";
pub const UNMOUNTED_TARGET: &str = "The directory of `tricklefs run --keep`";

#[derive(clap::Args)]
pub struct TargetArgs {
    /// A live mount or its container, or the directory of `tricklefs run --keep`
    #[arg(required_unless_present_any = ["lower", "upper", "options"])]
    target: Option<PathBuf>,
    /// A lower layer: a directory, a squashfs, a SIF or a tar; repeat it, topmost first
    #[arg(long, value_name = "LAYER", help_heading = LAYERS)]
    lower: Vec<PathBuf>,
    /// The image that it was mounted with, below any --lower
    #[arg(long, value_name = "IMAGE", help_heading = LAYERS)]
    image: Option<OsString>,
    /// The upper layer
    #[arg(long, value_name = "DIR", help_heading = LAYERS)]
    upper: Option<PathBuf>,
    /// The workdir that it was mounted with [default: UPPER.work]
    #[arg(long, value_name = "DIR", help_heading = LAYERS)]
    work: Option<PathBuf>,
    /// The options that it was mounted with, such as userxattr or uidmapping
    #[arg(short = 'o', long = "options", value_name = "OPTIONS", help_heading = LAYERS)]
    pub options: Vec<OsString>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Read,
    /// Read, while no run changes the layers.
    Copy,
    Change,
}

const TARGET_OR_LAYERS: &str = "give either TARGET, or the layers in place of it";
const OPTIONS_ON_LIVE_MOUNT: &str = "-o does not apply to a live mount";

impl TargetArgs {
    fn names_layers(&self) -> bool {
        !self.lower.is_empty()
            || self.image.is_some()
            || self.upper.is_some()
            || self.work.is_some()
    }

    /// Where flags name the layers, the word in TARGET's place is the first of the `paths`.
    pub fn yield_target_to(&mut self, paths: &mut Vec<PathBuf>) {
        let has_upper = |list: &OsString| {
            let mut options = Options::new();
            options.parse(list).is_ok() && options.upper_dir().is_some()
        };
        if self.upper.is_some() || self.options.iter().any(has_upper) {
            paths.splice(..0, self.target.take());
        }
    }

    /// The same for a command that takes one word after TARGET, which is `word` otherwise.
    pub fn word_after(&mut self, word: Option<OsString>) -> Result<Option<OsString>> {
        let mut words = Vec::from_iter(word.map(PathBuf::from));
        self.yield_target_to(&mut words);
        ensure!(words.len() < 2, Usage, "{TARGET_OR_LAYERS}");
        Ok(words.pop().map(Into::into))
    }

    /// The same for the name of a checkpoint.
    pub fn name_after(&mut self, name: Option<String>) -> Result<Option<String>> {
        let name = self.word_after(name.map(Into::into))?.map(OsString::into_string).transpose();
        name.map_err(|_| failure!(Usage, "the name of a checkpoint must be UTF-8"))
    }

    /// Whether TARGET is a keep directory, and no mount.
    pub fn is_keep_directory(&self) -> bool {
        let is_one =
            |path: &PathBuf| keep::is_whole_keep_directory(path) && Mountpoint::find(path).is_err();
        !self.names_layers() && self.target.as_ref().is_some_and(is_one)
    }

    /// Opens the keep directory `later`, whose changes are then those since TARGET, which is another.
    pub fn open_before(&self, later: &Path) -> Result<Target> {
        host::process::raise_descriptor_limit();
        let earlier = self.target.as_deref().map(|path| self.read_kept(path)).transpose()?;
        let mut later = open_kept(self.read_kept(later)?, Intent::Read)?;
        later.earlier = earlier.map(|it| Unmounted::new(it, None)).transpose()?;
        Ok(Target::Unmounted(later))
    }

    pub fn open(&self, intent: Intent) -> Result<Target> {
        // Each layer of an image takes two.
        host::process::raise_descriptor_limit();
        let Some(path) = &self.target else {
            return Unmounted::new(self.named_layers(intent)?, None).map(Target::Unmounted);
        };
        ensure!(!self.names_layers(), Usage, "{TARGET_OR_LAYERS}");
        // A mount's files may look like a keep directory, and a keep directory may be a mount.
        let not_live = match Mountpoint::find(path).is_ok().then(|| client::reach(path)) {
            Some(Ok(_)) if !self.options.is_empty() => {
                bail!(Usage, "{OPTIONS_ON_LIVE_MOUNT}");
            }
            Some(Ok(daemon)) => return Ok(Target::Live(Box::new(daemon))),
            Some(Err(error)) if error.kind() == ErrorKind::TimedOut => return Err(error),
            other => other.and_then(Result::err),
        };
        let kept = keep::is_keep_directory(path).then(|| self.read_kept(path));
        match (kept, not_live) {
            (Some(Ok(found)), _) => open_kept(found, intent).map(Target::Unmounted),
            (Some(Err(error)), _) | (None, Some(error)) => Err(error),
            (None, None) => {
                // Another user's directory may be closed to us.
                if path.join(keep::OPTIONS).try_exists().is_err() {
                    Keep::open(path)?;
                }
                if let Some(daemon) = client::reach_elsewhere(path)? {
                    ensure!(self.options.is_empty(), Usage, "{OPTIONS_ON_LIVE_MOUNT}");
                    return Ok(Target::Live(Box::new(daemon)));
                }
                bail!(NotFound,
                    "{} is neither a tricklefs mount nor a directory of `tricklefs run --keep`",
                    path.display(); "a container has to be running; name other layers with --lower and --upper")
            }
        }
    }

    fn read_kept(&self, dir: &Path) -> Result<Found> {
        let keep = Keep::open(dir)?;
        let kept = keep.options()?.unwrap_or_default();
        let image = keep.image()?.as_ref().map(images::reload).transpose()?;
        let cache = images::cache_of(image.as_ref())?;
        cache.iter().try_for_each(|it| images::hold_for(it, &keep))?;
        ensure!(image.is_some() || !kept.lowers.is_empty(), InvalidInput,
            "{} names no layers: its file `image` is missing, and `options` has no lowerdir=",
            dir.display(); "name them with --lower and --upper");
        let mut options = images::stack(Options::new(), &kept.lowers, image.as_ref());
        kept.configure(&mut options)?;
        options = options.upper(keep.path().join(keep::UPPER)).work(keep.path().join(keep::WORK));
        options = options.hide(keep.path());
        mount_options::add(&mut options, &self.options)?;
        Ok(Found { options, keep: Some(keep), image, cache })
    }

    fn named_layers(&self, intent: Intent) -> Result<Found> {
        let options = mount_options::parse(&self.options)?;
        let image =
            self.image.as_deref().map(|it| images::load((it, Pull::IfMissing))).transpose()?;
        let mut options = images::stack(options, &self.lower, image.as_ref());
        options = self.upper.iter().fold(options, Options::upper);
        options = self.work.iter().fold(options, Options::work);
        let Some(upper) = options.upper_dir().filter(|_| !options.lower_dirs().is_empty()) else {
            bail!(Usage, "name the layers with both --lower and --upper, or --image and --upper");
        };
        if options.work_dir().is_none() {
            let named =
                upper.file_name().map_or_else(|| upper.canonicalize(), |_| Ok(upper.into()));
            let work = mount::beside(&named?)?;
            let was_an_upper = |dir: &Path| mount::beside(dir).is_ok_and(|work| work.is_dir());
            if let [lower] = options.lower_dirs()
                && intent == Intent::Change
                && was_an_upper(lower)
                && !work.exists()
            {
                bail!(InvalidInput,
                    "only {} has a workdir, so --lower and --upper seem to be swapped",
                    lower.display(); "if they are not, name a workdir with --work");
            }
            options = options.work(work);
        }
        let cache = images::cache_of(image.as_ref().filter(|_| intent == Intent::Copy))?;
        Ok(Found { options, keep: None, image, cache })
    }

    pub fn open_unmounted(&self) -> Result<Box<Unmounted>> {
        match self.open(Intent::Change)? {
            Target::Unmounted(unmounted) => Ok(unmounted),
            Target::Live(_) => bail!(Unsupported, "this works only on unmounted layers";
                "unmount, and name them with --lower and --upper"),
        }
    }
}

fn open_kept(found: Found, intent: Intent) -> Result<Box<Unmounted>> {
    match intent {
        Intent::Read => {}
        Intent::Copy => found.keep.iter().try_for_each(Keep::lock_shared)?,
        Intent::Change => found.keep.iter().try_for_each(Keep::lock)?,
    }
    // The owners in the upper are those of the run's user namespace.
    let mut outside = None;
    if !rustix::process::geteuid().is_root() {
        outside = (intent == Intent::Change).then(start_helper).transpose()?;
        namespace::enter()?;
    }
    if let Some(keep) = &found.keep {
        keep.remove_mountpoints(&found.options).or_debug("tidy up after a run that was killed");
    }
    Unmounted::new(found, outside)
}

/// Leaves a child outside the user namespace that this process is about to enter. It ends with us.
fn start_helper() -> Result<Outside> {
    let (ours, theirs) = Outside::pair()?;
    let socket = theirs.as_fd().as_raw_fd();
    host::child::fork(|| {
        drop(host::descriptors::take_descriptors(|number, _| number == socket));
        u8::from(theirs.serve().is_err())
    })?;
    Ok(ours)
}
