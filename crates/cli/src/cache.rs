//! `tricklefs cache`

use std::io::{self, Write};

use host::{Result, bail};
use image_layers::{Cache, CachedLayer, Prune, Use};
use terminal::output::{self, HEADING, count, printable, size};

/// List or prune the cache of image layers
///
/// The cache is in $XDG_CACHE_HOME/tricklefs, or ~/.cache/tricklefs. A layer that is mounted is never removed.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs cache
  tricklefs cache prune
  tricklefs cache prune --all")]
pub struct Args {
    /// What to do
    #[arg(default_value = "list")]
    action: Action,
    /// Also prune the layers of keep directories, which read their image again when they need it
    #[arg(long)]
    all: bool,
    /// Print the layers, or those removed, as an array of objects with `digest`, `bytes`, `use`, `images` and `path`
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Action {
    /// Show each layer, and who needs it
    #[value(alias = "ls")]
    List,
    /// Remove the layers that no mount, run or keep directory needs
    Prune,
}

pub fn run(args: Args) -> Result<()> {
    let layers = match (args.action, args.all) {
        (Action::List, true) => bail!(Usage, "--all goes with `cache prune`"),
        (Action::List, false) => Cache::of_user()?.list()?,
        (Action::Prune, false) => Cache::of_user()?.prune(Prune::Unused)?,
        (Action::Prune, true) => Cache::of_user()?.prune(Prune::Unmounted)?,
    };
    let bytes = size(layers.iter().map(|layer| layer.bytes).sum());
    let total = format!("{} ({bytes})", count(layers.len() as u64, "layer", "layers"));
    match args.action {
        _ if args.json => print_json(&layers)?,
        Action::List => print(&layers, &total)?,
        Action::Prune => writeln!(output::stdout(), "{total} removed")?,
    }
    Ok(())
}

fn print(layers: &[CachedLayer], total: &str) -> io::Result<()> {
    let mut out = output::stdout();
    if !layers.is_empty() {
        writeln!(out, "{HEADING}{:19}  {:>10}  {:7}  IMAGES{HEADING:#}", "LAYER", "SIZE", "USE")?;
    }
    for CachedLayer { digest, bytes, usage, images, .. } in layers {
        let usage = match usage {
            Use::Mounted => "mounted",
            Use::Kept => "kept",
            Use::Unused => "unused",
        };
        let (digest, images) = (printable(digest), printable(&images.join(", ")));
        writeln!(out, "{digest:19.19}  {:>10}  {usage:7}  {images}", size(*bytes))?;
    }
    writeln!(out, "{total}")
}

fn print_json(layers: &[CachedLayer]) -> io::Result<()> {
    let object = |layer: &CachedLayer| {
        Ok(crate::json::json_with_path(serde_json::to_value(layer)?, &layer.path))
    };
    let objects: io::Result<serde_json::Value> = layers.iter().map(object).collect();
    writeln!(io::stdout(), "{}", objects?)
}
