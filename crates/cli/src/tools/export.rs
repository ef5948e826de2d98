//! `tricklefs export`

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use fuse_overlay::Options;
use host::{Context, Result, bail, ensure, failure};
use image_layers::Name;
use rustix::fs::Access;

use super::compress::Compression;
use super::partial::Partial;
use super::save;
use super::target_args::{Intent, TargetArgs};

/// Save the result as a whole image, or the changes alone as an OCI layer
///
/// The same changes give the same bytes. Mtimes later than SOURCE_DATE_EPOCH are written as that.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  tricklefs export box --tag lab:2 --output lab.tar; podman load --input lab.tar
  tricklefs export --output layer.tar.gz merged
  tricklefs export --output - --lower base --upper changes | tar tv")]
pub struct Args {
    /// The archive, which appears only once it is complete; - for stdout. `-o FILE` does as well
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Write a whole image of this name, with its base and its settings, for `podman load`, `docker load` and --image
    #[arg(short, long, value_name = "NAME[:TAG]")]
    tag: Option<Name>,
    /// How to compress it [default: gzip for .gz and .tgz, zstd for .zst, else none]
    #[arg(long, value_name = "FORMAT")]
    compression: Option<Compression>,
    #[command(flatten)]
    target: TargetArgs,
}

/// Suffixes that promise something other than a tar archive that we can write.
const OTHER_FORMATS: [&str; 21] = [
    "7z", "br", "bz2", "cpio", "deb", "diff", "erofs", "iso", "jar", "lz", "lz4", "lzma", "patch",
    "rar", "sqsh", "squashfs", "tbz", "tbz2", "txz", "xz", "zip",
];

impl Args {
    /// Without `--output`, an `-o` that is no list of mount options names the file.
    fn take_output(&mut self) -> Result<PathBuf> {
        let is_file = |word: &OsString| {
            let is_known = Options::new().parse(word).is_ok_and(|warnings| warnings.is_empty());
            !word.is_empty() && !is_known && !word.as_encoded_bytes().contains(&b'=')
        };
        let lists = &mut self.target.options;
        let short = || lists.iter().rposition(is_file).map(|at| lists.remove(at).into());
        let output = self.output.take().or_else(short);
        output.ok_or_else(|| {
            failure!(Usage, "name the archive with --output FILE, or --output - for stdout")
        })
    }
}

pub fn run(mut args: Args) -> Result<()> {
    let (output, latest_mtime) = (args.take_output()?, source_date_epoch()?);
    let to_stdout = ["-", "/dev/stdout"].map(Path::new).contains(&&*output);
    if to_stdout && io::stdout().is_terminal() {
        bail!(Usage, "an archive is no use on a terminal"; "redirect it, or name a file");
    }
    let suffix = output.extension().unwrap_or_default();
    let other_format = OTHER_FORMATS.into_iter().find(|it| suffix.eq_ignore_ascii_case(it));
    if let (None, Some(format)) = (args.compression, other_format) {
        bail!(Usage, "cannot write {format}";
            "a layer is a tar archive, so use .tar, .gz or .zst, or pipe `--output -` onward");
    }
    let target = args.target.open(Intent::Read)?;
    let real = output.canonicalize().ok().filter(|_| !to_stdout);
    let is_output = |lower: &PathBuf| real.is_some() && lower.canonicalize().ok() == real;
    ensure!(!target.lowers().iter().any(is_output), InvalidInput,
        "the changes lie on {}, and would be useless without it", output.display();
        "give the archive another name");
    let compression = args.compression.unwrap_or_else(|| Compression::for_name(&output));
    // There is room where the archive goes, if that is a file.
    let is_file =
        !to_stdout && !output.is_symlink() && output.metadata().map_or(true, |it| it.is_file());
    let spool = if is_file { output.with_file_name(".") } else { host::scratch::default_parent() };
    let export = |out: &mut dyn Write| match &args.tag {
        Some(name) => {
            let image = save::assemble(&target, &spool, latest_mtime)?;
            compression.run(out, |out| image.write(name, out))
        }
        None => compression.run(out, |out| target.export(out, latest_mtime)),
    };
    if to_stdout { export(&mut io::stdout().lock()) } else { write_file(&output, export) }?;
    Ok(())
}

fn source_date_epoch() -> Result<Option<i64>> {
    let Some(text) = std::env::var_os("SOURCE_DATE_EPOCH").filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    let seconds = text.to_str().and_then(|text| text.parse().ok());
    let malformed =
        || failure!(Usage, "SOURCE_DATE_EPOCH is {text:?}, not a number of seconds since 1970");
    seconds.map(Some).ok_or_else(malformed)
}

/// A failure leaves what was at `path` as it was.
fn write_file(path: &Path, produce: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    let cannot_write = || format!("cannot write {}", path.display());
    let names_descriptor =
        path.starts_with("/dev") && path.is_symlink() || path.starts_with("/proc");
    let target = path.canonicalize().ok().filter(|_| !names_descriptor);
    let path = target.as_deref().unwrap_or(path);
    // Such as a pipe.
    if fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
        return produce(&mut File::create(path).with_context(cannot_write)?)
            .with_context(cannot_write);
    }
    let dir = path.with_file_name(".");
    rustix::fs::access(&dir, Access::WRITE_OK)
        .map_err(io::Error::from)
        .with_context(cannot_write)?;
    let mut out = Partial::beside(path);
    produce(&mut out).and_then(|()| Ok(out.replace(path)?)).with_context(cannot_write)
}
