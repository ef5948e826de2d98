//! The cache of unpacked layers, as docs/images.md describes it.
//!
//! A layer is built under `staging.1`, made durable, and only then renamed into `layers.1`. It
//! leaves by a durable rename too, so whatever has a name there is whole. Its users hold a shared
//! lock on its directory.

mod load;
mod upkeep;

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use host::{Context, OrLog, Result, ensure};
use oci_spec::image::Digest;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

pub use self::load::{Progress, Pull, Unpacked};
pub use self::upkeep::{CachedLayer, Prune, Use};
use crate::digest::{Chain, name_for};
use crate::image::Image;
use crate::layer::Owners;

const LAYERS: &str = "layers.1";
const SOURCES: &str = "sources.1";
const KEEPERS: &str = "keepers.1";
const STAGING: &str = "staging.1";
/// In a layer's directory: its files, and what is known of it.
const FILES: &str = "fs";
const FACTS: &str = "layer.json";

/// One user's unpacked layers. Any number of processes may use it at once.
pub struct Cache {
    root: PathBuf,
    owners: Owners,
}

#[derive(Serialize, Deserialize)]
struct Facts {
    digest: Digest,
    bytes: u64,
}

/// What a source held when it was last read.
#[derive(PartialEq, Eq, Serialize, Deserialize)]
struct Memo {
    stamp: Option<String>,
    image: Image,
}

/// A layer that is not pruned while this lasts.
struct Held {
    files: PathBuf,
    lock: File,
}

/// A directory under `staging.1`, which is not swept away while this lasts.
struct Staging {
    dir: TempDir,
    _lock: File,
}

/// Whether `dir` is, or lies in, a layer of some cache, which nothing may change.
pub fn is_cached_layer(dir: &Path) -> bool {
    let dir = dir.canonicalize().unwrap_or_else(|_| dir.into());
    let names: Vec<_> = dir.iter().collect();
    names.windows(3).any(|names| names[0] == LAYERS && names[2] == FILES)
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
            for part in [LAYERS, SOURCES, KEEPERS, STAGING] {
                make_private(&root.join(part))?;
                // The layers hold setuid programs, devices, and directories that anyone may write to.
                ensure!(host::privacy::is_private(&root.join(part)), PermissionDenied,
                    "its {part} is not this user's alone"; "remove that directory");
            }
            Ok(Self { root, owners })
        };
        open().with_context(|| format!("cannot use the cache {}", root.display()))
    }

    /// The names that `layer` may have: on its own, and completed from the layers `below`.
    fn names(owners: Owners, layer: &Digest, below: &Chain) -> [String; 2] {
        let form = match owners {
            Owners::Real => "real",
            Owners::Recorded => "recorded",
        };
        let alone = format!("{form}-{}", layer.digest());
        let completed = format!("{alone}-on-{}", below.name());
        [alone, completed]
    }

    fn hold(&self, name: &str) -> Result<Option<Held>> {
        let path = self.root.join(LAYERS).join(name);
        let hold = || {
            let lock = File::open(&path)?;
            lock.lock_shared()?;
            // The layer may have been pruned while we waited.
            let is_there = lock.metadata()?.ino() == path.metadata()?.ino();
            io::Result::Ok(is_there.then(|| Held { files: path.join(FILES), lock }))
        };
        let held = match hold() {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            held => held.with_context(|| format!("cannot lock {}", path.display()))?,
        };
        ensure!(held.is_none() || path.join(FILES).is_dir() && path.join(FACTS).is_file(),
            InvalidInput, "{} has been partly removed", path.display(); "remove the rest of it");
        Ok(held)
    }

    /// Also removes what killed processes have left, unless another is at work.
    fn stage(&self) -> Result<Staging> {
        let path = self.root.join(STAGING);
        let stage = || {
            let lock = File::open(&path)?;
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
            lock.lock_shared()?;
            io::Result::Ok(Staging { dir: tempfile::tempdir_in(&path)?, _lock: lock })
        };
        stage().with_context(|| format!("cannot write to {}", path.display()))
    }

    fn memo_path(&self, reference: &str) -> PathBuf {
        self.root.join(SOURCES).join(name_for(reference.as_bytes()))
    }

    fn sync_layers(&self) -> io::Result<()> {
        File::open(self.root.join(LAYERS))?.sync_all()
    }
}

fn make_private(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
        Err(error) => return Err(error),
        // Every unpacked file would inherit it.
        Ok(()) => match rustix::fs::removexattr(path, "system.posix_acl_default") {
            Ok(()) | Err(Errno::NODATA | Errno::NOTSUP) => {}
            Err(errno) => return Err(errno.into()),
        },
    }
    Ok(())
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
