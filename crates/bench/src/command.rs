//! The user's own command, on an overlay of their own directory.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use host::{Context, OrLog, Result, bail, child, ensure, mount_table};
use nix::mount::{MsFlags, mount};
use nix::sched::CloneFlags;
use terminal::output;

use crate::contender::{Contender, Family, SAMPLE, await_daemons, mount_own_proc};
use crate::sample::{Sample, Unit, Value};
use crate::workload::{timed, unwritten_below};

/// A symlink to the user's directory, whose own path might need escapes in mount options.
const LOWER: &str = "given";

pub struct OwnCommand {
    dir: PathBuf,
    words: Vec<OsString>,
}

impl OwnCommand {
    /// There is at least one word. The uppers will be in `home`.
    pub fn new(lower: &Path, words: &[OsString], home: &Path) -> Result<Self> {
        let resolve =
            |it: &Path| it.canonicalize().with_context(|| format!("cannot use {}", it.display()));
        let (dir, shown) = (resolve(lower)?, lower.display());
        ensure!(dir.is_dir(), InvalidInput, "{shown} is not a directory";
            "unpack it, since only tricklefs takes an archive as a layer");
        ensure!(!resolve(home)?.starts_with(&dir), InvalidInput,
            "the changes would go to {}, which is inside {shown}", home.display();
            "name a directory outside it with --dir");
        Ok(Self { dir, words: words.into() })
    }

    pub fn prepare(&self) -> io::Result<()> {
        std::os::unix::fs::symlink(&self.dir, LOWER)
    }

    pub fn measure(&self, contender: &Contender) -> Result<Vec<Sample>> {
        if matches!(contender.family, Family::Kernel | Family::KernelVolatile) {
            self.refuse_inner_mounts()?;
        }
        let mounted = contender.mount(LOWER)?;
        // The overlay's root has the upper's attributes.
        let root = self.dir.metadata()?;
        chown(&mounted.path, Some(root.uid()), Some(root.gid()))
            .or_debug("give the root its owner");
        std::fs::set_permissions(&mounted.path, root.permissions())?;
        if contender.family == Family::Plain {
            let copied =
                Command::new("cp").arg("-aT").arg(&self.dir).arg(&mounted.path).status()?;
            ensure!(copied.success(), Other, "cannot copy {}", self.dir.display());
        }
        let ran = self.run_in(&mounted.path)?;
        let command = Sample::millis("command", "your command", ran);
        if contender.family == Family::Plain {
            return Ok(vec![command]);
        }
        let ended = Instant::now();
        let unmounted = mounted.unmount()?;
        await_daemons()?;
        let drained = ended.elapsed();
        // The command may have changed only names, of which no unwritten page would tell.
        let durable = match contender.family {
            Family::KernelVolatile | Family::FuseOverlayfs => Value::Never,
            _ => Value::until_durable(&unwritten_below(&mounted.upper), drained),
        };
        Ok(vec![
            command,
            Sample::millis("unmount", "the unmount after it", unmounted),
            Sample::millis("total", "both together", ran + unmounted),
            Sample::new("durable", "until its changes are on disk", Unit::Millis, durable),
        ])
    }

    fn refuse_inner_mounts(&self) -> Result<()> {
        let is_inside = |path: &PathBuf| path.starts_with(&self.dir) && *path != self.dir;
        match mount_table::read()?.into_iter().map(|it| it.path).find(is_inside) {
            Some(inner) => {
                bail!(Unsupported, "it would not show what is mounted on {}", inner.display())
            }
            None => Ok(()),
        }
    }

    /// The command has namespaces of its own. Whatever it leaves running ends with them.
    fn run_in(&self, tree: &Path) -> Result<Duration> {
        let mut report = tempfile::tempfile_in(SAMPLE)?;
        let runner = child::spawn(CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS, || {
            let outcome = self.time(tree).map_err(|error| error.to_string());
            u8::from(serde_json::to_writer(&report, &outcome).is_err())
        })?;
        let status = child::wait(runner)?;
        ensure!(status == 0, Other, "the command's runner has ended with status {status}");
        report.rewind()?;
        match serde_json::from_reader::<_, Result<Duration, String>>(report)? {
            Ok(time) => Ok(time),
            Err(complaint) => bail!(Other, "{complaint}"),
        }
    }

    fn time(&self, tree: &Path) -> Result<Duration> {
        let mut stderr = tempfile::tempfile_in(SAMPLE)?;
        // Builds use absolute paths too, which must not lead to the originals.
        mount(Some(tree), &self.dir, None::<&str>, MsFlags::MS_BIND, None::<&str>)
            .with_context(|| format!("cannot cover {}", self.dir.display()))?;
        mount_own_proc();
        std::env::set_current_dir(&self.dir)?;
        let (name, mut command) = (output::quote(&self.words[0]), Command::new(&self.words[0]));
        command.args(&self.words[1..]).env("PWD", &self.dir);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr.try_clone()?);
        timed(|| {
            let cannot_run = || format!("cannot run {name} in {}", self.dir.display());
            let status = command.status().with_context(cannot_run)?;
            ensure!(
                status.success(),
                Other,
                "{name} has failed ({status}){}",
                last_line(&mut stderr)?
            );
            Ok(())
        })
    }
}

/// With a colon before it, or nothing.
fn last_line(file: &mut File) -> io::Result<String> {
    const LONGEST: u64 = 400;
    let mut tail = Vec::new();
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LONGEST)))?;
    file.take(LONGEST).read_to_end(&mut tail)?;
    let tail = String::from_utf8_lossy(&tail);
    Ok(tail.trim_end().lines().last().map(|line| format!(": {line}")).unwrap_or_default())
}
