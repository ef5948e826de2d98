//! The implementations that are compared, and mounting them.

use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;
use std::{fs, io};

use host::namespace::Ids;
use host::{Context, Result, ensure, find_program};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::WaitOptions;

use crate::workload::timed;

/// Holds everything that one sample makes. Like all paths here, it is relative to the scratch directory.
pub const SAMPLE: &str = "sample";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Family {
    Tricklefs,
    Kernel,
    KernelVolatile,
    FuseOverlayfs,
    Plain,
}

impl Family {
    /// Whether it only shows what is possible, and is nobody's choice for data that matters.
    pub fn is_yardstick(self) -> bool {
        matches!(self, Self::KernelVolatile | Self::Plain)
    }
}

pub struct Contender {
    pub name: String,
    pub family: Family,
    /// `None` for the kernel and the plain directory.
    program: Option<PathBuf>,
    options: Vec<OsString>,
}

/// Everything that was asked for and is installed. `skip` is told why a fuse-overlayfs is left out.
pub fn candidates(
    only: &[Family],
    programs: &[PathBuf],
    options: &[OsString],
    ids: Ids,
    skip: &mut dyn FnMut(&str),
) -> Result<Vec<Contender>> {
    let wanted = |family| only.is_empty() || only.contains(&family);
    let builtin = |name: &str, family, options: &[&str]| Contender {
        name: name.to_owned(),
        family,
        program: None,
        options: options.iter().map(OsString::from).collect(),
    };
    let markers: &[&str] = if ids == Ids::All { &[] } else { &["userxattr"] };
    let mut all = vec![
        Contender {
            program: Some(std::env::current_exe()?),
            options: options.into(),
            ..builtin("tricklefs", Family::Tricklefs, &[])
        },
        builtin("kernel", Family::Kernel, markers),
        builtin("kernel volatile", Family::KernelVolatile, &[markers, &["volatile"]].concat()),
    ];
    if wanted(Family::FuseOverlayfs) {
        all.extend(fuse_overlayfs_programs(programs, skip)?);
    }
    all.push(builtin("plain", Family::Plain, &[]));
    all.retain(|contender| wanted(contender.family));
    Ok(all)
}

fn fuse_overlayfs_programs(
    given: &[PathBuf],
    skip: &mut dyn FnMut(&str),
) -> Result<Vec<Contender>> {
    let mut found: Vec<Contender> = Vec::new();
    let installed = find_program("fuse-overlayfs");
    if installed.is_none() && given.is_empty() {
        skip("it is not on PATH; name one with --fuse-overlayfs");
    }
    for program in installed.iter().chain(given) {
        let cannot_run = || format!("cannot run {}", program.display());
        let program = program.canonicalize().with_context(cannot_run)?;
        let banner = Command::new(&program).arg("--version").output().with_context(cannot_run)?;
        let (banner, program) = (String::from_utf8_lossy(&banner.stdout), Some(program));
        if found.iter().any(|known| known.program == program) {
            continue;
        }
        if banner.contains("tricklefs") {
            skip("the program of that name is tricklefs");
            continue;
        }
        let line = banner.lines().find(|line| line.starts_with("fuse-overlayfs"));
        let version = line.and_then(|line| line.split_whitespace().last()).unwrap_or("?");
        let mut name = format!("fuse-overlayfs {version}");
        if found.iter().any(|known| known.name == name) {
            name += &format!(" #{}", found.len() + 1);
        }
        found.push(Contender { name, family: Family::FuseOverlayfs, program, options: Vec::new() });
    }
    Ok(found)
}

impl Contender {
    /// Mounts a new, empty upper over `lower`. The plain directory is the upper alone.
    pub fn mount(&self, lower: &str) -> Result<Mounted> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let base = format!("{SAMPLE}/{}", NEXT.fetch_add(1, Ordering::Relaxed));
        let [upper, work, merged] =
            ["upper", "work", "merged"].map(|name| format!("{base}/{name}"));
        [&base, &upper, &work, &merged].into_iter().try_for_each(fs::create_dir)?;
        if self.family == Family::Plain {
            let (path, inputs, upper) = ((&upper).into(), lower.into(), upper.into());
            return Ok(Mounted { path, inputs, upper, took: Duration::ZERO, live: false.into() });
        }
        let mut options =
            OsString::from(format!("lowerdir={lower},upperdir={upper},workdir={work}"));
        for option in &self.options {
            options.extend([",".as_ref(), option.as_os_str()]);
        }
        let took = timed(|| self.attach(&options, merged.as_ref())).context("cannot mount")?;
        let (path, inputs) = ((&merged).into(), merged.into());
        Ok(Mounted { path, inputs, upper: upper.into(), took, live: true.into() })
    }

    /// As a container engine does it.
    fn attach(&self, options: &OsString, target: &Path) -> Result<()> {
        let Some(program) = &self.program else {
            let options = std::ffi::CString::new(options.as_encoded_bytes())?;
            let mounted = mount("overlay", target, "overlay", MountFlags::empty(), &*options);
            return Ok(mounted.map_err(io::Error::from)?);
        };
        // Some daemons keep their stderr, so reading a pipe to its end would hang.
        let complaints = Path::new(SAMPLE).join("stderr");
        let mut command = Command::new(program);
        command.arg("-o").arg(options).arg(target).stdin(Stdio::null()).stdout(Stdio::null());
        let status = command.stderr(fs::File::create(&complaints)?).status()?;
        ensure!(
            status.success(),
            Other,
            "{}",
            fs::read_to_string(complaints)?.lines().last().unwrap_or(&status.to_string())
        );
        Ok(())
    }
}

pub struct Mounted {
    /// Where to write.
    pub path: PathBuf,
    /// Where the lower's files show.
    pub inputs: PathBuf,
    pub upper: PathBuf,
    /// How long mounting took.
    pub took: Duration,
    live: AtomicBool,
}

impl Mounted {
    pub fn unmount(&self) -> io::Result<Duration> {
        if !self.live.load(Ordering::Relaxed) {
            return Ok(Duration::ZERO);
        }
        let took = timed(|| unmount(&self.path, UnmountFlags::empty()))?;
        self.live.store(false, Ordering::Relaxed);
        Ok(took)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        // If this fails too, the mount ends with the namespace.
        if self.unmount().is_err() {
            unmount(&self.path, UnmountFlags::DETACH).ok();
        }
    }
}

/// For a new PID namespace. Where a container forbids this, the outer /proc serves as well.
pub fn mount_own_proc() {
    mount("proc", "/proc", "proc", MountFlags::empty(), None).ok();
}

/// Returns once the daemons of all mounts have exited.
pub fn await_daemons() -> io::Result<()> {
    loop {
        match rustix::process::wait(WaitOptions::empty()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(Errno::CHILD) => return Ok(()),
            Err(errno) => return Err(errno.into()),
        }
    }
}

/// The memory of all running daemons in KiB, with shared pages divided among their users.
pub fn daemon_memory() -> Result<u64> {
    let field = |process: &Path, file: &str, name: &str| {
        let text = fs::read_to_string(process.join(file)).ok()?;
        let value = text.lines().find_map(|line| line.strip_prefix(name))?;
        value.split_whitespace().next()?.parse::<u64>().ok()
    };
    let mut children: HashMap<u64, Vec<PathBuf>> = HashMap::new();
    for entry in fs::read_dir("/proc")? {
        let process = entry?.path();
        if let Some(parent) = field(&process, "status", "PPid:") {
            children.entry(parent).or_default().push(process);
        }
    }
    let mut children_of = |process: &Path| {
        field(process, "status", "Pid:").and_then(|id| children.remove(&id)).unwrap_or_default()
    };
    // A daemon may be the child of a supervisor, so all our descendants count.
    let (mut total, mut uncounted) = (0, children_of("/proc/self".as_ref()));
    while let Some(process) = uncounted.pop() {
        // A process that has exited has a parent and no memory.
        total += field(&process, "smaps_rollup", "Pss:").unwrap_or(0);
        uncounted.extend(children_of(&process));
    }
    ensure!(total > 0, Other, "/proc does not show the daemons' memory");
    Ok(total)
}
