//! Furnishes the overlay with /dev, /proc and /sys, and makes it this process's root.

use std::fs::{self, File};
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::Path;

use host::namespace::Ids;
use host::{Context, OrLog, Result, bail, mount_table};
use nix::sched::{CloneFlags, unshare};
use nix::unistd::ttyname;
use rustix::fs::{
    Mode, OFlags, Stat, StatVfsMountFlags, fcntl_getfl, fstat, lstat, open, stat, statvfs,
};
use rustix::io::Errno;
use rustix::mount::{
    MountFlags, UnmountFlags, mount, mount_bind, mount_bind_recursive, mount_move, mount_remount,
    unmount,
};
use rustix::process::{chdir, chroot, fchdir, pivot_root};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};
use serde::{Deserialize, Serialize};
use terminal::output;

use crate::sys;

/// The directories that get a mount of their own.
pub const MOUNT_POINTS: [&str; 3] = ["dev", "proc", "sys"];

const DEVICES: [&str; 6] = ["null", "zero", "full", "random", "urandom", "tty"];
const LINKS: [(&str, &str); 5] = [
    ("ptmx", "pts/ptmx"),
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
];
const INERT: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV).union(MountFlags::NOEXEC);

/// Keeps the terminal's name in /dev/pts taken.
pub struct TerminalName(OwnedFd);

impl TerminalName {
    pub fn keep_on_exec(&self) -> rustix::io::Result<()> {
        rustix::io::fcntl_setfd(&self.0, rustix::io::FdFlags::empty())
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Network {
    Shared,
    /// Nothing but a loopback interface.
    Own,
}

/// Moves into new mount, UTS and IPC namespaces, and mounts what the overlay at `root` needs there.
pub fn furnish(root: &Path, ids: Ids, network: Network) -> Result<Option<TerminalName>> {
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWIPC)
        .context("cannot make namespaces")?;
    if network == Network::Own {
        unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
        sys::raise_loopback().context("cannot set up the loopback interface")?;
    }
    for name in MOUNT_POINTS {
        make_mount_point(root, name)?;
    }
    mount_dev(&root.join("dev")).context("cannot set up /dev")?;
    // Without a name the terminal still works; only ttyname(3) fails.
    let terminal = name_terminal(root).ok();
    mount_proc(&root.join("proc"), ids).context("cannot set up /proc")?;
    mount_sys(&root.join("sys"), network).context("cannot set up /sys")?;
    Ok(terminal)
}

/// Makes `root` this process's root. `changes_user` is whether the command gets another's ids.
pub fn enter(root: &Path, changes_user: bool) -> Result<()> {
    switch_to(root).context("cannot make the overlay the root")?;
    reopen_standard_devices(changes_user).context("cannot reopen the standard streams")
}

/// A chmod of /dev/stdin would otherwise reach the machine's own /dev/null. Another user can open
/// the terminal again only as /dev/tty.
fn reopen_standard_devices(changes_user: bool) -> io::Result<()> {
    type Replace = fn(OwnedFd) -> rustix::io::Result<()>;
    let streams: [(&dyn AsFd, Replace); 3] =
        [(&io::stdin(), dup2_stdin), (&io::stdout(), dup2_stdout), (&io::stderr(), dup2_stderr)];
    for (stream, replace) in streams {
        let outer = fstat(stream)?;
        let is_same = |inner: Stat| (inner.st_dev, inner.st_ino) == (outer.st_dev, outer.st_ino);
        let mut paths = DEVICES.iter().map(|name| Path::new("/dev").join(name));
        let is_ours = || stream.as_fd().is_terminal() && nix::unistd::tcgetpgrp(stream).is_ok();
        let terminal = (changes_user && is_ours()).then(|| "/dev/tty".into());
        if let Some(path) = terminal.or_else(|| paths.find(|path| stat(path).is_ok_and(is_same))) {
            replace(open(path, fcntl_getfl(stream)? & OFlags::ACCMODE, Mode::empty())?)?;
        }
    }
    Ok(())
}

fn make_mount_point(root: &Path, name: &str) -> Result<()> {
    let path = root.join(name);
    match fs::symlink_metadata(&path) {
        Ok(found) if found.is_dir() => Ok(()),
        Ok(_) => bail!(InvalidInput, "/{name} is not a directory in the layers";
            "put a lower with an empty `{name}` directory first"),
        // Only a whiteout gets here: the bottom layer supplies what the others lack.
        Err(_) => fs::create_dir(&path).with_context(|| format!("cannot make /{name}")),
    }
}

fn mount_dev(dev: &Path) -> io::Result<()> {
    // nodev keeps root from reaching a disk through mknod. The bound devices are mounts of their own.
    mount("tmpfs", dev, "tmpfs", INERT, Some(c"mode=755"))?;
    for name in DEVICES {
        let original = Path::new("/dev").join(name);
        if original.exists() {
            File::create(dev.join(name))?;
            // Read-only forbids a chmod of the machine's own node, and still allows writing to the device.
            bind_read_only(&original, &dev.join(name))?;
        }
    }
    for (name, target) in LINKS {
        symlink(target, dev.join(name))?;
    }
    let (shm, pts) = (dev.join("shm"), dev.join("pts"));
    fs::create_dir_all(shm.join("proc"))?;
    // A sandbox inside may mount /proc only if one is mounted whole. This one is covered at once.
    mount("proc", shm.join("proc"), "proc", INERT, None).or_debug("mount a whole /proc");
    mount("shm", &shm, "tmpfs", INERT - MountFlags::NOEXEC, Some(c"mode=1777"))?;
    fs::create_dir(&pts)?;
    let mount_pts =
        |options| mount("devpts", &pts, "devpts", INERT - MountFlags::NODEV, Some(options));
    // The group `tty` is not mapped in a namespace of one id.
    Ok(mount_pts(c"newinstance,ptmxmode=666,mode=620,gid=5")
        .or_else(|_| mount_pts(c"newinstance,ptmxmode=666,mode=600"))?)
}

/// Gives the caller's pseudo-terminal the same name inside as it has outside.
fn name_terminal(root: &Path) -> io::Result<TerminalName> {
    let name = ttyname(io::stdin())
        .or_else(|_| ttyname(io::stdout()))
        .or_else(|_| ttyname(io::stderr()))?;
    let number = name.strip_prefix("/dev/pts").map_err(io::Error::other)?;
    let inside = root.join("dev/pts").join(number);
    // devpts hands out the lowest free number, and has no other way to make an entry.
    let mut lower_numbers = Vec::new();
    loop {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
        let master = open(root.join("dev/pts/ptmx"), flags, Mode::empty())?;
        if inside.exists() {
            bind_read_only(&name, &inside)?;
            return Ok(TerminalName(master));
        }
        lower_numbers.push(master);
    }
}

fn mount_proc(proc: &Path, ids: Ids) -> io::Result<()> {
    match mount("proc", proc, "proc", INERT, None) {
        // The outer /proc is no substitute: /proc/PID/root leads to the originals.
        Err(Errno::PERM) => {
            output::warn(
                "/proc is empty inside, because parts of it are masked here; \
                 start the container with `--security-opt systempaths=unconfined`",
            );
            return Ok(());
        }
        outcome => outcome?,
    }
    for entry in fs::read_dir(proc)? {
        let entry = entry?;
        let of_a_process = entry.file_type()?.is_symlink()
            || entry.file_name().as_encoded_bytes()[0].is_ascii_digit();
        // Real root could also write to sysrq-trigger or irq, and a chmod of any entry holds for the whole machine.
        let within_reach =
            matches!(ids, Ids::All | Ids::Inherited) || lstat(entry.path())?.st_uid == 0;
        if entry.file_name() == "sys" || (within_reach && !of_a_process) {
            bind_read_only(&entry.path(), &entry.path())?;
        }
    }
    Ok(())
}

fn mount_sys(sys: &Path, network: Network) -> io::Result<()> {
    // The machine's sysfs lists the machine's interfaces. It will do where no other is allowed.
    if network == Network::Own
        && mount("sysfs", sys, "sysfs", INERT | MountFlags::RDONLY, None).is_ok()
    {
        return Ok(());
    }
    if !Path::new("/sys").is_dir() {
        return Ok(());
    }
    mount_bind_recursive("/sys", sys)?;
    make_tree_read_only(sys)
}

/// With all that is mounted below it.
pub fn make_tree_read_only(top: &Path) -> io::Result<()> {
    make_read_only(top)?;
    let points = mount_table::read()?.into_iter().map(|entry| entry.path);
    for point in points.filter(|point| point.starts_with(top)) {
        match make_read_only(&point) {
            // Covered by another mount, or behind a closed directory: the command cannot reach it either.
            Err(Errno::NOENT | Errno::ACCESS | Errno::INVAL) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

pub fn bind_read_only(source: &Path, target: &Path) -> rustix::io::Result<()> {
    mount_bind(source, target)?;
    make_read_only(target)
}

pub fn make_read_only(point: &Path) -> rustix::io::Result<()> {
    // A user namespace may not drop the flags that a mount came with.
    let had = statvfs(point)?.f_flag;
    let mut flags = MountFlags::BIND | MountFlags::RDONLY;
    flags.set(MountFlags::NOSUID, had.contains(StatVfsMountFlags::NOSUID));
    flags.set(MountFlags::NODEV, had.contains(StatVfsMountFlags::NODEV));
    flags.set(MountFlags::NOEXEC, had.contains(StatVfsMountFlags::NOEXEC));
    mount_remount(point, flags, "")
}

pub fn change_root(dir: &OwnedFd) -> rustix::io::Result<()> {
    fchdir(dir).and_then(|()| chroot("."))
}

fn switch_to(root: &Path) -> rustix::io::Result<()> {
    chdir(root)?;
    match pivot_root(".", ".") {
        Ok(()) => unmount(".", UnmountFlags::DETACH)?,
        // A system that runs from its initramfs cannot pivot.
        Err(Errno::INVAL) => {
            mount_move(".", "/")?;
            chroot(".")?;
        }
        Err(errno) => return Err(errno),
    }
    chdir("/")
}
