//! The cache of layers, as docs/dev/format.md describes it.
//!
//! A layer is written under `staging.1`, made durable, and only then renamed into `layers.2`. It
//! leaves by a durable rename too, so whatever has a name there is whole. Its users hold a shared
//! lock on it.

mod entry;
mod load;
mod upkeep;

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use host::ids::is_real_root;
use host::{Context, OrLog, Result, ensure};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use self::entry::{Entry, LAYERS, UNPACKED_LAYERS, lock_shared, open_to_lock};
pub use self::entry::{Owners, hold_if_cached, is_cached_layer};
pub use self::load::{Progress, Pull};
pub use self::upkeep::{CachedLayer, Prune, Use};
use crate::digest::{Digest, name_for};
use crate::image::Image;

const SOURCES: &str = "sources.1";
const KEEPERS: &str = "keepers.1";
const STAGING: &str = "staging.1";
/// Whoever has a directory under `staging.1` shares a lock on this file.
const STAGING_LOCK: &str = "staging.lock";

/// One user's layers. Any number of processes may use it at once.
pub struct Cache {
    root: PathBuf,
    owners: Owners,
}

#[derive(Serialize, Deserialize)]
pub struct Facts {
    pub digest: Digest,
    pub bytes: u64,
}

/// Those of the cached layer that an overlay has at `lower`.
pub fn facts_of(lower: &Path) -> Option<Facts> {
    read_json(&Entry::around(lower)?.facts())
}

/// What a source held when it was last read.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Memo {
    stamp: Option<String>,
    image: Image,
}

/// A directory under `staging.1`, which is not swept away while this lasts.
struct Staging {
    dir: TempDir,
    _lock: File,
}

impl Cache {
    /// Makes the directory `root` if it is missing, and refuses one that is not this user's alone.
    pub fn open(root: &Path, owners: Owners) -> Result<Self> {
        let open = || {
            let us = rustix::process::geteuid().as_raw();
            // sudo may leave HOME as it was, and that user could swap the layers.
            for parent in root.ancestors().filter(|_| owners == Owners::Real) {
                if let Ok(found) = parent.metadata() {
                    ensure!(found.uid() == us, PermissionDenied, "{} belongs to user {}",
                        parent.display(), found.uid(); "keep the cache elsewhere");
                }
            }
            DirBuilder::new().recursive(true).mode(0o700).create(root)?;
            let root = root.canonicalize()?;
            let found = root.metadata()?;
            ensure!(found.uid() == us, PermissionDenied, "it belongs to user {}", found.uid());
            ensure!(found.mode() & 0o002 == 0, PermissionDenied, "other users can write to it");
            let old =
                root.join(UNPACKED_LAYERS).symlink_metadata().is_ok().then_some(UNPACKED_LAYERS);
            for part in [LAYERS, SOURCES, KEEPERS, STAGING].into_iter().chain(old) {
                make_private(&root.join(part))?;
                // Whoever can change a layer decides what its users run.
                ensure!(host::privacy::is_private(&root.join(part)), PermissionDenied,
                    "its {part} is not this user's alone"; "remove that directory");
            }
            Ok(Self { root, owners })
        };
        open().with_context(|| format!("cannot use the cache {}", root.display()))
    }

    /// The one in `$XDG_CACHE_HOME`, or else in `~/.cache`.
    pub fn of_user() -> Result<Self> {
        let absolute =
            |name| std::env::var_os(name).map(PathBuf::from).filter(|it| it.is_absolute());
        let home = absolute("XDG_CACHE_HOME").or_else(|| Some(absolute("HOME")?.join(".cache")));
        let home =
            home.context("it needs a cache; set HOME or XDG_CACHE_HOME to an absolute path")?;
        let owners = if is_real_root() { Owners::Real } else { Owners::Recorded };
        let cache = Self::open(&home.join("tricklefs"), owners);
        cache.map_err(|error| error.remedy("set XDG_CACHE_HOME to a directory of this user's own"))
    }

    /// Also removes what killed processes have left, unless another is at work.
    fn stage(&self) -> Result<Staging> {
        let path = self.root.join(STAGING);
        let stage = || {
            let lock = open_to_lock(&self.root.join(STAGING_LOCK), true)?;
            if lock.try_lock().is_ok() {
                for entry in fs::read_dir(&path)? {
                    let entry = entry?;
                    let remove = if entry.file_type()?.is_dir() {
                        fs::remove_dir_all
                    } else {
                        fs::remove_file
                    };
                    remove(entry.path()).or_log(format_args!("remove {}", entry.path().display()));
                }
            }
            lock_shared(&lock)?;
            io::Result::Ok(Staging { dir: tempfile::tempdir_in(&path)?, _lock: lock })
        };
        stage().with_context(|| format!("cannot write to {}", path.display()))
    }

    fn memo_path(&self, reference: &str) -> PathBuf {
        self.root.join(SOURCES).join(name_for(reference.as_bytes()))
    }

    /// The directories that hold layers.
    fn shelves(&self) -> impl Iterator<Item = PathBuf> {
        [LAYERS, UNPACKED_LAYERS].map(|it| self.root.join(it)).into_iter().filter(|it| it.exists())
    }
}

fn make_private(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}

/// `None` for a file that is missing, or that a power cut has emptied.
fn read_json<T: serde::de::DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

fn write_json(path: &Path, value: &impl Serialize) -> io::Result<File> {
    let mut file = File::create(path)?;
    file.write_all(&serde_json::to_vec(value)?)?;
    Ok(file)
}
