//! Images and archives for `run`, `mount` and the layer tools, and the options that go with them.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use fuse_overlay::Options;
use host::fs::{Handle, Stat};
use host::ids::{IdKind, in_user_namespace, is_real_root};
use host::{Result, ensure};
use image_layers::{Cache, Image, Progress, Pull, Unpacked};
use terminal::output;

use crate::keep::{self, Keep};

/// A user's files cannot have an image's owners, so the upper records them.
pub const RECORD_OWNERS: &str = "xattr_permissions=2";

/// Adds the lower layers of every command: `dirs`, topmost first, and the image below them.
pub fn stack(options: Options, dirs: &[PathBuf], image: Option<&Unpacked>) -> Options {
    dirs.iter().chain(image.iter().flat_map(|it| &it.lowers)).fold(options, Options::lower)
}

/// Whether some layer has owners that this user may be unable to give to a file.
pub fn has_foreign_owners(lowers: &[PathBuf], image: Option<&Unpacked>) -> bool {
    !is_real_root() && (image.is_some() || lowers.iter().any(|lower| lower.is_file()))
}

/// Without user xattrs, as on many clusters, a file that is changed becomes the user's.
pub fn can_record_owners(upper: &Path) -> bool {
    // Mounting reports an upper that cannot be opened.
    Handle::open_root(upper).map_or(true, |upper| upper.supports_xattr(OsStr::new("user.any")))
}

/// Keeps the layers of a keep directory's image from being pruned, wherever the directory is now.
pub fn hold_for(cache: &Cache, keep: &Keep) -> Result<()> {
    cache.keep_for(&keep.path().canonicalize()?.join(keep::IMAGE))
}

/// Call it before `namespace::enter`, so that skopeo runs as the user.
pub fn load((reference, pull): (&OsStr, Pull)) -> Result<Unpacked> {
    showing_progress(|progress| match Cache::of_user() {
        Ok(cache) => cache.load(reference, pull, progress),
        Err(no_cache) => image_layers::load_in_place(reference)?.ok_or(no_cache),
    })
}

pub fn reload(image: &Image) -> Result<Unpacked> {
    if image.is_in_place() {
        return image.confirm(load((&image.reference(), Pull::IfMissing))?);
    }
    showing_progress(|progress| Cache::of_user()?.reload(image, progress))
}

/// The cache that has the image's layers, if one does.
pub fn cache_of(image: Option<&Unpacked>) -> Result<Option<Cache>> {
    image.filter(|it| !it.image.is_in_place()).map(|_| Cache::of_user()).transpose()
}

/// What the merged `lowers` have at each of the `paths`, as far as it can be read. This also
/// decompresses the lowers that need it. Call it before `namespace::enter`.
pub fn look_at<const N: usize>(lowers: &[PathBuf], paths: [&str; N]) -> Result<[Option<Stat>; N]> {
    showing_progress(|progress| {
        let view = image_layers::view(lowers.iter().map(PathBuf::as_path), progress)?;
        Ok(paths.map(|path| Some(view.find(Path::new(path)).ok()??.stat)))
    })
}

/// A small file of the merged `lowers`, or nothing if it cannot be read there.
pub fn read(lowers: &[PathBuf], path: &str) -> Vec<u8> {
    const LONGEST: u64 = 16 << 20;
    let read = || {
        let view = image_layers::view(lowers.iter().map(PathBuf::as_path), &|_, _| ()).ok()?;
        let file = view
            .find(path.trim_start_matches('/').as_ref())
            .ok()?
            .filter(|it| it.stat.is_file())?;
        let mut data = vec![0; file.stat.size.min(LONGEST) as usize];
        file.open().and_then(|file| file.read_at(&mut data, 0)).ok().map(|_| data)
    };
    host::process::with_many_descriptors(read).unwrap_or_default()
}

fn showing_progress<T>(read: impl FnOnce(Progress) -> Result<T>) -> Result<T> {
    let bar = OnceLock::new();
    let show = |done, total| {
        let bar =
            bar.get_or_init(|| output::progress("caching [{wide_bar}] {bytes} of {total_bytes}"));
        bar.set_length(total);
        bar.set_position(done);
    };
    let outcome = host::process::with_many_descriptors(|| read(&show));
    drop(bar);
    await_single_thread()?;
    outcome
}

/// A thread that has been joined still counts for a moment, and a new namespace needs it gone.
fn await_single_thread() -> Result<()> {
    let start = Instant::now();
    while fs::read_dir("/proc/self/task").is_ok_and(|threads| threads.count() > 1) {
        ensure!(start.elapsed() < Duration::from_secs(30), Other,
            "a thread that filled the cache has not ended"; "try again");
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
