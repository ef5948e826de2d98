//! The directory of `tricklefs run --keep`.
//!
//! It holds `upper`, `work` and `options`, a line of mount options that names the lowers.

use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fuse_overlay::Options;

const UPPER: &str = "upper";
const WORK: &str = "work";
const OPTIONS: &str = "options";
const STAGED_OPTIONS: &str = "options.new";

/// The layers of a keep directory, or `None` if it has no `options` file.
///
/// To see the upper's owners as the run did, call `namespace::enter` first.
pub fn read(dir: &Path) -> Result<Option<Options>> {
    let file = dir.join(OPTIONS);
    let parse = || {
        let line = match fs::read(&file) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            line => line?,
        };
        ensure!(line.starts_with(b"lowerdir="), "it does not start with lowerdir=");
        let mut options = Options::new();
        options.parse(OsStr::from_bytes(line.strip_suffix(b"\n").unwrap_or(&line)))?;
        Ok(Some(options.upper(upper(dir)).work(work(dir))))
    };
    parse().with_context(|| format!("cannot read {}", file.display()))
}

pub fn upper(dir: &Path) -> PathBuf {
    dir.join(UPPER)
}

pub fn work(dir: &Path) -> PathBuf {
    dir.join(WORK)
}

/// Shuts out other users of the directory until the file is dropped.
pub fn lock(dir: &Path) -> Result<File> {
    let file = File::open(dir).with_context(|| format!("cannot open {}", dir.display()))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            bail!("{} is in use by another tricklefs; wait for that one to end", dir.display())
        }
        // NFS cannot lock a directory. The mount itself warns of a second daemon.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(file),
    }
}

/// Whoever made the directory was root in its runs, and owns what root would.
pub fn refuse_anothers(dir: &Path) -> Result<()> {
    let ours = rustix::process::geteuid().as_raw();
    let owner = work(dir).metadata().map_or(ours, |work| work.uid());
    ensure!(
        owner == ours,
        "{} is from a run by user {owner}, whose files stand for root's there; \
         run this as that user, and unpack an export if another is to have the changes",
        dir.display()
    );
    Ok(())
}

/// Refuses a directory that has other uses, where `work` may well be someone's work.
pub fn check_unused(dir: &Path) -> Result<()> {
    for entry in fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))? {
        let name = entry?.file_name();
        let ours = [UPPER, STAGED_OPTIONS, "lost+found"].iter().any(|known| name == *known)
            || (name == WORK && upper(dir).is_dir());
        ensure!(ours, "{} holds other files; give --keep a new or empty directory", dir.display());
    }
    Ok(())
}

/// Records the lowers, which are absolute, and makes the directory itself durable.
pub fn record(dir: &Path, lowers: &[PathBuf], unmapped_to_root: bool) -> io::Result<()> {
    let mut line = b"lowerdir=".to_vec();
    line.extend(lowers.iter().map(|lower| escape(lower)).collect::<Vec<_>>().join(&b':'));
    line.extend(if unmapped_to_root { &b",unmapped_to_root\n"[..] } else { b"\n" });
    if fs::read(dir.join(OPTIONS)).is_ok_and(|recorded| recorded == line) {
        return Ok(());
    }
    let mut staged = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o644)
        .open(dir.join(STAGED_OPTIONS))?;
    staged.write_all(&line)?;
    staged.sync_all()?;
    fs::rename(dir.join(STAGED_OPTIONS), dir.join(OPTIONS))?;
    [upper(dir), work(dir), dir.to_owned()].iter().try_for_each(|dir| File::open(dir)?.sync_all())
}

fn escape(path: &Path) -> Vec<u8> {
    let escaped = |&byte: &u8| b",:\\\"".contains(&byte).then_some(b'\\').into_iter().chain([byte]);
    path.as_os_str().as_bytes().iter().flat_map(escaped).collect()
}
