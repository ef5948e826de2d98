//! Images for `run`, `mount` and the layer tools: the user's cache, and the options that go with it.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, fs};

use fuse_overlay::Options;
use host::{Context, Result, ensure};
use image_layers::{Cache, Image, Owners, Progress, Pull, Unpacked};
use indicatif::{ProgressBar, ProgressStyle};

use crate::keep::{self, Keep};
use crate::namespace::{self, Kind};

/// A user's files cannot have an image's owners, so the upper records them as the cache does.
pub const RECORD_OWNERS: &str = "xattr_permissions=2";

/// `--image` and `--pull`, to be flattened into a command's arguments.
#[derive(clap::Args)]
pub struct ImageArgs {
    /// An OCI layout or archive, the output of `docker save` or `podman save`, a tar of a root
    /// filesystem, or docker://NAME; PATH:NAME picks one of several images
    #[arg(long, value_name = "IMAGE")]
    pub image: Option<PathBuf>,
    /// Read or fetch IMAGE again, even if the cache knows its name
    #[arg(long, requires = "image")]
    pull: bool,
}

impl ImageArgs {
    /// Call it before `namespace::enter`, so that skopeo runs as the user.
    pub fn load(&self) -> Result<Option<Unpacked>> {
        let pull = if self.pull { Pull::Always } else { Pull::IfMissing };
        self.image.as_ref().map(|image| load(image.as_os_str(), pull)).transpose()
    }
}

pub fn owners() -> Owners {
    match rustix::process::geteuid().is_root() && namespace::in_initial_user_namespace() {
        true => Owners::Real,
        false => Owners::Recorded,
    }
}

pub fn cache() -> Result<Cache> {
    let absolute = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let home = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
    let home =
        home.context("images need a cache; set HOME or XDG_CACHE_HOME to an absolute path")?;
    let cache = Cache::open(&home.join("tricklefs"), owners());
    cache.map_err(|error| error.remedy("set XDG_CACHE_HOME to a directory of this user's own"))
}

/// Keeps the layers of a keep directory's image from being pruned, wherever the directory is now.
pub fn hold_for(cache: &Cache, keep: &Keep) -> Result<()> {
    cache.keep_for(&keep.path().canonicalize()?.join(keep::IMAGE))
}

pub fn load(reference: &OsStr, pull: Pull) -> Result<Unpacked> {
    showing_progress(|progress| cache()?.load(reference, pull, progress))
}

pub fn reload(image: &Image) -> Result<Unpacked> {
    showing_progress(|progress| cache()?.reload(image, progress))
}

fn showing_progress(unpack: impl FnOnce(Progress) -> Result<Unpacked>) -> Result<Unpacked> {
    let style = ProgressStyle::with_template("unpacking [{wide_bar}] {bytes} of {total_bytes}")
        .context("cannot show the progress")?;
    let (style, bar) = (style.progress_chars("=> "), OnceLock::new());
    let unpacked = unpack(&|done, total| {
        bar.get_or_init(|| ProgressBar::new(total).with_style(style.clone())).set_position(done);
    });
    bar.get().inspect(|bar| bar.finish_and_clear());
    await_single_thread()?;
    unpacked
}

/// A thread that has been joined still counts for a moment, and a new namespace needs it gone.
fn await_single_thread() -> Result<()> {
    let start = Instant::now();
    while fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() > 1) {
        ensure!(
            start.elapsed() < Duration::from_secs(30),
            Other,
            "a thread of the unpacker has not ended"
        );
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}

/// Keeps an image's owners within this user namespace. The kernel lets nobody change a file whose
/// owner has no number there.
pub fn fit_owners(options: &mut Options) -> Result<()> {
    if namespace::in_initial_user_namespace() {
        return Ok(());
    }
    for kind in [Kind::User, Kind::Group] {
        let name = kind.name();
        options.parse(match &kind.mapped()?[..] {
            [only] if only.count == 1 => format!("squash_to_{name}={}", only.first),
            ranges => {
                let same = ranges.iter().map(|it| format!("{0}:{0}:{1}", it.first, it.count));
                format!("{name}mapping={}", same.collect::<Vec<_>>().join(":"))
            }
        })?;
    }
    Ok(())
}
