//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use crate::contender::Family;
use crate::scenarios::Scenario;

/// Compare tricklefs, kernel overlay and fuse-overlayfs on your own disk
///
/// It times its own scenarios, or with --lower your command, and ends with a verdict. It needs no
/// image and no privilege. Unmounting a kernel overlay syncs the whole filesystem under --dir, which other
/// programs on that filesystem will notice.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  tricklefs bench
  tricklefs bench --lower ~/project -- make -j4
  tricklefs bench --dir /srv --svg chart.svg
  tricklefs bench --rounds 9 --only tricklefs,kernel storm replace")]
pub struct Args {
    /// What to measure [default: all]
    #[arg(value_name = "SCENARIO")]
    pub scenarios: Vec<Scenario>,
    /// Time COMMAND on new overlays of this directory, in place of the scenarios
    #[arg(long, value_name = "DIR", requires = "command", conflicts_with_all = ["scenarios", "scale"])]
    pub lower: Option<PathBuf>,
    /// It starts in the directory of --lower, and runs many times. Only what it writes there is discarded
    #[arg(value_name = "COMMAND", last = true, requires = "lower")]
    pub command: Vec<OsString>,
    /// A directory on the filesystem to measure [default: $TMPDIR, or /var/tmp]
    #[arg(long, value_name = "DIR")]
    pub dir: Option<PathBuf>,
    /// Rounds of every scenario [default: up to 5, as many as fit in two minutes]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub rounds: Option<u32>,
    /// Multiply every size and count, by 0.001 to 100
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = parse_scale)]
    pub scale: f64,
    /// Measure only these, separated by commas
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub only: Vec<Family>,
    /// Another fuse-overlayfs to measure, beside the one on PATH; may be repeated
    #[arg(long, value_name = "PROGRAM")]
    pub fuse_overlayfs: Vec<PathBuf>,
    /// Mount options for tricklefs, separated by commas
    #[arg(short = 'o', long = "options", value_name = "OPTIONS")]
    pub options: Vec<OsString>,
    /// Print the results, with every sample, as JSON
    #[arg(long)]
    pub json: bool,
    /// Also draw the results as a chart
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

fn parse_scale(text: &str) -> Result<f64, &'static str> {
    let scale = text.parse().ok().filter(|scale| (0.001..=100.0).contains(scale));
    scale.ok_or("expected a number from 0.001 to 100")
}
