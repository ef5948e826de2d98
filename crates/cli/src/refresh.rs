//! `tricklefs refresh`

use std::path::{Path, PathBuf};

use daemon::client::{self, Request};
use fuse_overlay::Mountpoint;
use host::Result;

/// Show changes that were made directly in a lower layer
///
/// A mount caches names, attributes and data, missing names included, and does not notice when a
/// lower layer changes.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs refresh merged
  tricklefs refresh merged inputs/main.c inputs/include")]
pub struct Args {
    /// The mount, or its container
    mountpoint: PathBuf,
    /// Only this, and all below it: a path from the mount's root, or any path into the mount or a
    /// lower layer
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(args: Args) -> Result<()> {
    let daemon = client::reach(&args.mountpoint)?;
    let layout = &daemon.report.status.layout;
    let known = layout.mountpoint.iter().chain(&layout.lowers).map(PathBuf::from);
    let known = known.chain(Mountpoint::find(&args.mountpoint).map(|it| it.path().into()));
    let roots: Vec<_> = known.flat_map(|root| [without_symlinks(&root), root]).collect();
    let mut paths = Vec::new();
    for path in &args.paths {
        // The path may start at the mount's root, or lead into a layer from here. Do both.
        let here = std::path::absolute(path)?;
        let into_layers = [without_symlinks(&here), here].map(|path| from_root(&path, &roots));
        let mut meanings: Vec<_> = into_layers.into_iter().flatten().collect();
        if meanings.is_empty() || path.is_relative() && !climbs(path) {
            meanings.push(path.clone());
        }
        meanings.dedup();
        paths.extend(meanings.into_iter().map(PathBuf::into_os_string));
    }
    daemon.ask::<()>(&Request::Refresh(paths))
}

fn climbs(path: &Path) -> bool {
    path.iter().any(|name| name == "..")
}

/// Resolves as much of `path` as exists.
fn without_symlinks(path: &Path) -> PathBuf {
    let resolve =
        |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.into())
}

/// The deepest root wins, as the mountpoint may lie inside a lower layer.
fn from_root(path: &Path, roots: &[PathBuf]) -> Option<PathBuf> {
    // The daemon reports its layers as text.
    let as_text = PathBuf::from(&*path.to_string_lossy());
    let holders = roots.iter().filter(|root| as_text.starts_with(root) || path.starts_with(root));
    let depth = holders.map(|root| root.components().count()).max()?;
    Some(path.components().skip(depth).collect::<PathBuf>()).filter(|rest| !climbs(rest))
}
