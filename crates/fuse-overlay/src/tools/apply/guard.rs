//! The lower layers that are not to be written to.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use host::{Result, bail, failure};
use layer::{DirLayer, Layer};
use serde::{Deserialize, Serialize};

use crate::overlay::Overlay;
use crate::sys::Handle;
use crate::tools::Selection;

/// What to do if others rely on what an apply would change: if the topmost lower layer is `/`, lies
/// in a container engine's store, or has [changed meanwhile](crate::Selected::conflicts).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SharedLower {
    /// Fail, and change nothing.
    #[default]
    Refuse,
    /// Change it, for all who use it. What a conflict displaces is saved in the workdir.
    Change,
}

/// By the layouts of podman, Docker and containerd, whose stores may be anywhere.
fn is_in_engine_store(path: &Path) -> bool {
    let names: Vec<_> = path.iter().map(OsStrExt::as_bytes).collect();
    names.windows(3).any(|names| {
        matches!(
            names,
            [b"overlay" | b"overlay2" | b"fuse-overlayfs", _, b"diff" | b"merged"]
                | [b"snapshots", _, b"fs"]
                | [b"vfs", b"dir", _]
                | [b"btrfs", b"subvolumes", _]
        )
    })
}

pub fn is_machine_root(layer: &Layer) -> bool {
    let root = Handle::locate(Path::new("/")).and_then(|root| root.place().stat_cached());
    root.is_ok_and(|root| root.identity() == layer.root_stat.identity())
}

pub fn top_lower(overlay: &Overlay) -> Result<&DirLayer> {
    overlay.top_lower.as_ref().ok_or_else(|| {
        failure!(InvalidInput, "the topmost lower is an archive, which cannot be changed";
            "`tricklefs export` makes a new layer of the changes")
    })
}

pub fn check(overlay: &Overlay, shared: SharedLower, selection: &Selection) -> Result<()> {
    top_lower(overlay)?;
    let [top, others @ ..] = overlay.tree.layers.lowers.roots() else { return Ok(()) };
    let (path, top) = (top.describe(), top.layer());
    let overlaps = |other: PathBuf| {
        other.is_absolute() && (other.starts_with(&path) || path.starts_with(&other))
    };
    // An archive stays open, and an apply replaces a file rather than write to it.
    let mut others = others.iter().filter(|other| other.layer().archive.is_none());
    if let Some(other) = others.find(|other| overlaps(other.describe())) {
        bail!(InvalidInput, "changing the lower {:?} would also change {:?}", top.path,
            other.layer().path; "use separate directories, side by side");
    }
    let problem = match shared {
        SharedLower::Change => return Ok(()),
        _ if is_machine_root(top) && !selection.is_narrow() => {
            bail!(Conflict, "the topmost lower is /, this machine's own root";
                "name the paths to keep, such as `.`, or take all with --force");
        }
        _ if is_in_engine_store(&path) => format!(
            "the topmost lower {path:?} is in a container engine's store, where others share it"
        ),
        _ => return Ok(()),
    };
    Err(failure!(Conflict, "{problem}"; "export the changes instead, or insist with --force"))
}
