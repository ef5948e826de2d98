//! Mounting and unmounting through the setuid helper, for a user without privilege.

use std::ffi::{OsStr, OsString};
use std::io::{self};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use host::{Error, Result, failure};
use nix::mount::MsFlags;
use nix::unistd::Pid;

use crate::options::MountFlags;

/// The helper forces nosuid and nodev, so those need no words.
const FLAG_NAMES: &[(MsFlags, &str)] = &[
    (MsFlags::MS_RDONLY, "ro"),
    (MsFlags::MS_NOEXEC, "noexec"),
    (MsFlags::MS_NOATIME, "noatime"),
    (MsFlags::MS_SYNCHRONOUS, "sync"),
    (MountFlags::NOSYMFOLLOW, "nosymfollow"),
];

pub(super) const BUSY_REMEDY: &str =
    "close its files and leave its directories, or use `tricklefs unmount --lazy`";
const INSTALL: &str = "install the package fuse3, or work inside `unshare -Urm`";

/// What the helper may say, and what to do about it.
const REMEDIES: &[(&str, &str)] = &[
    ("user_allow_other", "drop allow_other and allow_root, or have root add that line"),
    ("busy", BUSY_REMEDY),
    ("no write access", "choose a mountpoint of your own"),
    ("too many", "have root raise mount_max in /etc/fuse.conf, or mount inside `unshare -Urm`"),
    ("not found in", "only the user who mounted it, or root, can unmount it"),
];

pub(super) fn mount(
    path: &Path,
    source: &OsStr,
    bits: MsFlags,
    mut settings: Vec<String>,
) -> Result<OwnedFd> {
    let given = FLAG_NAMES.iter().filter(|(flag, _)| bits.contains(*flag));
    settings.extend(given.map(|&(_, name)| name.to_owned()));
    let mut options = format!("{},subtype=tricklefs,fsname=", settings.join(",")).into_bytes();
    for &byte in source.as_bytes() {
        options.extend(b",\\".contains(&byte).then_some(b'\\'));
        options.push(byte);
    }
    let options = OsString::from_vec(options);

    let problem = format!("cannot mount on {}", path.display());
    let (ours, theirs) = UnixStream::pair().map_err(|error| Error::io(&problem, error))?;
    let output = run(&problem, |command| {
        // As standard input, the socket needs no descriptor to be left open across exec.
        command.env("_FUSE_COMMFD", "0").stdin(OwnedFd::from(theirs.try_clone()?));
        command.arg("-o").arg(&options).arg("--").arg(path).output()
    })?;
    receive_descriptor(&ours).ok_or_else(|| failure(&problem, &output))
}

pub(super) fn unmount(path: &Path, lazy: bool) -> Result<()> {
    let problem = format!("cannot unmount {}", path.display());
    let output = run(&problem, |command| {
        command.args([unmount_flags(lazy), "--"]).arg(path).stdin(Stdio::null()).output()
    })?;
    if output.status.success() { Ok(()) } else { Err(failure(&problem, &output)) }
}

/// Like [`unmount`], without waiting, and with nothing of ours that the process could hold up.
pub(super) fn start_unmounting(path: &Path, lazy: bool) -> Option<Pid> {
    let mut command = Command::new(find()?);
    command.args([unmount_flags(lazy), "--"]).arg(path).current_dir("/");
    let helper = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    Some(Pid::from_raw(helper.ok()?.id().cast_signed()))
}

fn unmount_flags(lazy: bool) -> &'static str {
    if lazy { "-uz" } else { "-u" }
}

fn find() -> Option<PathBuf> {
    ["fusermount3", "fusermount"].into_iter().find_map(host::find_program)
}

fn run(problem: &str, start: impl Fn(&mut Command) -> io::Result<Output>) -> Result<Output> {
    let program = find()
        .ok_or_else(|| failure!(NotFound, "{problem}: fusermount3 is missing"; "{INSTALL}"))?;
    let outcome = start(Command::new(program).env("LC_ALL", "C"));
    outcome.map_err(|error| {
        Error::io(format!("{problem}: cannot run fusermount3"), error).remedy(INSTALL)
    })
}

fn failure(problem: &str, output: &Output) -> Error {
    let stderr = String::from_utf8_lossy(&output.stderr);
    let said = stderr.lines().last().map_or_else(|| output.status.to_string(), str::to_owned);
    let known = REMEDIES.iter().find(|(symptom, _)| said.contains(symptom));
    let remedy = known.map_or("see `tricklefs doctor`, or work inside `unshare -Urm`", |it| it.1);
    failure!(Other, "{problem}: {said}"; "{remedy}")
}

/// The helper has exited, so the descriptor is there now or never.
fn receive_descriptor(socket: &UnixStream) -> Option<OwnedFd> {
    socket.set_nonblocking(true).ok()?;
    host::descriptors::receive(socket, &mut [0]).ok()?.1.pop()
}
