//! `tricklefs refresh`

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;

use crate::control::{self, Request};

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
    /// The mount
    mountpoint: PathBuf,
    /// Only this, and all below it: a path from the mount's root, or any path into the mount or a
    /// lower layer
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (mountpoint, daemon) = control::reach(&args.mountpoint)?;
    let layout = &daemon.report.status.layout;
    let known = layout.mountpoint.iter().chain(&layout.lowers).map(Path::new);
    let roots: Vec<&Path> = known.chain([mountpoint.path()]).collect();
    let mut paths = Vec::new();
    for path in &args.paths {
        // A relative path may start at the mount's root or at the current directory. Do both.
        let here = std::path::absolute(path).ok().filter(|_| path.is_relative());
        let here = here.as_deref().map(|here| from_root(here, &roots));
        paths.extend(
            here.filter(|rest| rest.is_relative() && !rest.iter().any(|name| name == ".."))
                .map(Into::into),
        );
        paths.push(from_root(path, &roots).into());
    }
    daemon.ask::<()>(&Request::Refresh(paths))?;
    Ok(ExitCode::SUCCESS)
}

/// The deepest root wins, as the mountpoint may lie inside a lower layer.
fn from_root<'a>(path: &'a Path, roots: &[&Path]) -> &'a Path {
    let inside = roots.iter().filter_map(|root| path.strip_prefix(root).ok());
    inside.min_by_key(|rest| rest.as_os_str().len()).unwrap_or(path)
}
