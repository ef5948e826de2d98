//! Images for `run`, `mount` and the layer tools: the user's cache, and the options that go with it.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{env, fs};

use fuse_overlay::Options;
use host::ids::{IdKind, in_user_namespace};
use host::{Context, Result, ensure};
use image_layers::{Cache, Image, Owners, Progress, Pull, Unpacked};
use terminal::output;

use crate::keep::{self, Keep};

/// A user's files cannot have an image's owners, so the upper records them as the cache does.
pub const RECORD_OWNERS: &str = "xattr_permissions=2";

/// Adds the lower layers of every command: `dirs`, topmost first, and the image below them.
pub fn stack(options: Options, dirs: &[PathBuf], image: Option<&Unpacked>) -> Options {
    dirs.iter().chain(image.iter().flat_map(|it| &it.lowers)).fold(options, Options::lower)
}

pub fn owners() -> Owners {
    match rustix::process::geteuid().is_root() && !in_user_namespace() {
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

/// Call it before `namespace::enter`, so that skopeo runs as the user.
pub fn load((reference, pull): (&OsStr, Pull)) -> Result<Unpacked> {
    showing_progress(|progress| cache()?.load(reference, pull, progress))
}

pub fn reload(image: &Image) -> Result<Unpacked> {
    showing_progress(|progress| cache()?.reload(image, progress))
}

fn showing_progress(unpack: impl FnOnce(Progress) -> Result<Unpacked>) -> Result<Unpacked> {
    let bar = OnceLock::new();
    let unpacked = unpack(&|done, total| {
        let bar =
            bar.get_or_init(|| output::progress("unpacking [{wide_bar}] {bytes} of {total_bytes}"));
        bar.set_length(total);
        bar.set_position(done);
    });
    drop(bar);
    await_single_thread()?;
    unpacked
}

/// A thread that has been joined still counts for a moment, and a new namespace needs it gone.
fn await_single_thread() -> Result<()> {
    let start = Instant::now();
    while fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() > 1) {
        ensure!(start.elapsed() < Duration::from_secs(30), Other,
            "a thread of the unpacker has not ended"; "try again");
        std::thread::sleep(Duration::from_micros(100));
    }
    Ok(())
}

/// Keeps an image's owners within this user namespace. The kernel lets nobody change a file whose
/// owner has no number there.
pub fn fit_owners(options: &mut Options) -> Result<()> {
    if !in_user_namespace() {
        return Ok(());
    }
    for kind in [IdKind::User, IdKind::Group] {
        let name = kind.name();
        options.parse(match &kind.map()[..] {
            [only] if only.inside.len() == 1 => format!("squash_to_{name}={}", only.inside.start),
            ranges => {
                let same = ranges
                    .iter()
                    .map(|it| format!("{0}:{0}:{1}", it.inside.start, it.inside.len()));
                format!("{name}mapping={}", same.collect::<Vec<_>>().join(":"))
            }
        })?;
    }
    Ok(())
}
