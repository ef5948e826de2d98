//! `tricklefs export`

use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use rustix::fs::Access;

use super::compress::Compression;
use super::partial::Partial;
use super::{Intent, Target, TargetArgs};
use crate::exit;

/// Write the changes as an OCI layer
///
/// The same changes give the same bytes. Mtimes later than SOURCE_DATE_EPOCH are written as that.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs export --output layer.tar.gz merged
  tricklefs export --output - --lower base --upper changes | tar tv")]
pub struct Args {
    /// The archive, which appears only once it is complete; - for stdout
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// [default: gzip for .gz and .tgz, zstd for .zst, else none]
    #[arg(long, value_name = "FORMAT")]
    compression: Option<Compression>,
    #[command(flatten)]
    target: TargetArgs,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let latest_mtime = source_date_epoch()?;
    let to_stdout = ["-", "/dev/stdout"].map(Path::new).contains(&&*args.output);
    if to_stdout && io::stdout().is_terminal() {
        return Err(exit::usage("an archive is no use on a terminal; redirect it, or name a file"));
    }
    let suffix = args.output.extension().and_then(|suffix| suffix.to_str());
    if let (None, Some(format @ ("xz" | "txz" | "bz2" | "lz4"))) = (args.compression, suffix) {
        return Err(exit::usage(format!(
            "cannot write {format}; use .gz or .zst, or pipe `--output -` onward"
        )));
    }
    let target = args.target.open(Intent::Read)?;
    let compression = args.compression.unwrap_or_else(|| Compression::for_name(&args.output));
    let export = |out: &mut dyn Write| {
        compression.run(out, |out| match &target {
            Target::Live(daemon) => daemon.export(out, latest_mtime),
            Target::Unmounted(unmounted) => {
                unmounted.layers.export(out, latest_mtime).map_err(|error| match error.io_error() {
                    Some(cause) if cause.kind() == io::ErrorKind::BrokenPipe => {
                        io::Error::from(cause.kind()).into()
                    }
                    _ => error.into(),
                })
            }
        })
    };
    if to_stdout { export(&mut io::stdout().lock()) } else { write_file(&args.output, export) }?;
    Ok(ExitCode::SUCCESS)
}

fn source_date_epoch() -> Result<Option<i64>> {
    let Some(text) = std::env::var_os("SOURCE_DATE_EPOCH").filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let seconds = text.to_str().and_then(|text| text.parse().ok());
    let malformed = || format!("SOURCE_DATE_EPOCH is {text:?}, not a number of seconds since 1970");
    seconds.map(Some).ok_or_else(|| exit::usage(malformed()))
}

/// A failure leaves what was at `path` as it was.
fn write_file(path: &Path, produce: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let cannot_write = || format!("cannot write {}", path.display());
    let explain = |error: anyhow::Error| {
        if error.is::<io::Error>() { error.context(cannot_write()) } else { error }
    };
    let names_descriptor =
        path.starts_with("/dev") && path.is_symlink() || path.starts_with("/proc");
    let target = path.canonicalize().ok().filter(|_| !names_descriptor);
    let path = target.as_deref().unwrap_or(path);
    // Such as a pipe.
    if fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
        return produce(&mut File::create(path).with_context(cannot_write)?).map_err(explain);
    }
    let dir = path.with_file_name(".");
    rustix::fs::access(&dir, Access::WRITE_OK)
        .map_err(io::Error::from)
        .with_context(cannot_write)?;
    let mut out = Partial::beside(path);
    produce(&mut out).and_then(|()| Ok(out.replace(path)?)).map_err(explain)
}
