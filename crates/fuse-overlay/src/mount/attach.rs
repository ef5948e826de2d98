//! The FUSE device, and attaching it to a directory.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use host::{Context, Error, Result, failure};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fcntl_setfl, fstat, makedev};
use rustix::process::{getegid, geteuid};

use super::fusermount;
use crate::options::MountFlags;

const DEVICE: &str = "/dev/fuse";

pub struct Device {
    fd: OwnedFd,
    warning: Option<String>,
}

impl Device {
    pub fn open() -> Result<Self> {
        let file = File::options().read(true).write(true).open(DEVICE).map_err(|cause| {
            let remedy = device_remedy(&cause, in_container());
            Error::io(format!("cannot open {DEVICE}"), cause).remedy(remedy)
        })?;
        Self::checked(file.into()).ok_or_else(|| {
            failure!(InvalidInput, "{DEVICE} is not the FUSE device")
                .remedy(device_remedy(&Errno::ENOENT.into(), in_container()))
        })
    }

    /// Takes over a device that is already mounted.
    pub fn adopt(fd: OwnedFd) -> Result<Self> {
        let refusal = |problem: &str| {
            failure!(InvalidInput, "the descriptor to serve is {problem}";
                "pass one of {DEVICE} that has been given to mount(2)")
        };
        let device = Self::checked(fd).ok_or_else(|| refusal("not the FUSE device"))?;
        if !device.is_connected() {
            return Err(refusal("not mounted"));
        }
        // Go's runtime opens devices as non-blocking, and the server's threads would spin.
        fcntl_getfl(&device.fd)
            .and_then(|flags| fcntl_setfl(&device.fd, flags - OFlags::NONBLOCK))
            .context("cannot set up the FUSE descriptor")?;
        Ok(device)
    }

    /// For a device that is known to be mounted.
    pub fn new(fd: OwnedFd) -> Self {
        Self { fd, warning: None }
    }

    fn checked(fd: OwnedFd) -> Option<Self> {
        let stat = fstat(&fd).ok()?;
        let is_fuse = FileType::from_raw_mode(stat.st_mode) == FileType::CharacterDevice
            && stat.st_rdev == makedev(10, 229);
        is_fuse.then_some(Self { fd, warning: None })
    }

    /// Mounts, and returns the device to serve: fusermount3 opens one of its own.
    pub fn attach(mut self, path: &Path, flags: &MountFlags, read_only: bool) -> Result<Self> {
        let (uid, source) = (geteuid(), flags.source());
        let mut bits = flags.bits(uid.is_root());
        bits.set(MsFlags::MS_RDONLY, read_only);
        let settings = self.settings(flags);
        let data = [self.identity().as_slice(), &settings].concat().join(",");
        match mount(Some(source), path, Some("fuse.tricklefs"), bits, Some(data.as_str())) {
            Ok(()) => {}
            Err(Errno::EPERM | Errno::EACCES) if !uid.is_root() => {
                self.fd = fusermount::mount(path, source, bits, settings)?;
            }
            Err(errno) => return Err(refused(path, errno, flags)),
        }
        Ok(self)
    }

    /// The options that fusermount3 would fill in by itself.
    pub fn identity(&self) -> [String; 4] {
        [
            format!("fd={}", self.fd.as_raw_fd()),
            "rootmode=40000".into(),
            format!("user_id={}", geteuid().as_raw()),
            format!("group_id={}", getegid().as_raw()),
        ]
    }

    /// The options that mount(2) and fusermount3 spell alike.
    pub fn settings(&mut self, flags: &MountFlags) -> Vec<String> {
        let mut settings = vec!["default_permissions".to_owned()];
        settings.extend(flags.allows_others(geteuid().is_root()).then(|| "allow_other".into()));
        settings.extend(flags.max_read.map(|size| format!("max_read={size}")));
        match flags.contexts.first().and_then(|_| why_no_context()) {
            Some(why) => {
                self.warning = Some(format!("ignoring the SELinux context, because {why}"))
            }
            None => settings
                .extend(flags.contexts.iter().map(|(name, label)| format!("{name}=\"{label}\""))),
        }
        settings
    }

    pub fn warnings(&self) -> Vec<String> {
        self.warning.iter().cloned().collect()
    }

    pub fn duplicate(&self) -> io::Result<OwnedFd> {
        self.fd.try_clone()
    }

    /// False from the moment that an unmount returns, which is sooner than the server learns of it.
    pub fn is_connected(&self) -> bool {
        let mut watched = [PollFd::new(&self.fd, PollFlags::empty())];
        let polled = rustix::io::retry_on_intr(|| poll(&mut watched, Some(&Timespec::default())));
        polled.is_err() || !watched[0].revents().contains(PollFlags::ERR)
    }

    /// The mount's `st_dev`. Linux tells it from 6.16 on.
    pub fn number(&self) -> Option<u64> {
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", self.fd.as_raw_fd())).ok()?;
        let number = info.lines().find_map(|line| line.strip_prefix("fuse_connection:"))?;
        // In the kernel's own encoding. Only a `fuseblk` mount has a major number.
        let number: u32 = number.trim().parse().ok()?;
        Some(makedev(number >> 20, number & 0xf_ffff))
    }
}

impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

fn device_remedy(cause: &io::Error, in_container: bool) -> &'static str {
    match cause.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EMFILE | Errno::ENFILE) => "raise the limit on open files (`ulimit -n`)",
        Some(Errno::EACCES) => "as root, run `chmod 666 /dev/fuse`, which is its usual mode",
        _ if in_container => "start the container with `--device /dev/fuse`",
        _ => "run `modprobe fuse` as root, or in a container start it with `--device /dev/fuse`",
    }
}

fn refused(path: &Path, errno: Errno, flags: &MountFlags) -> Error {
    let error = Error::io(format!("cannot mount on {}", path.display()), errno);
    error.remedy(match errno {
        Errno::EINVAL | Errno::EACCES if !flags.contexts.is_empty() => "check the SELinux context",
        Errno::EPERM | Errno::EACCES if in_container() => {
            "start the container with `--cap-add SYS_ADMIN` (and `--security-opt \
             apparmor=unconfined`), or mount inside `unshare -Urm`"
        }
        Errno::EPERM => "this needs CAP_SYS_ADMIN over the mount namespace: use `unshare -Urm`",
        Errno::ENODEV => "run `modprobe fuse` as root",
        Errno::ENOSPC => "raise the sysctl fs.mount-max",
        _ => "see `tricklefs doctor` and the kernel's log",
    })
}

fn in_container() -> bool {
    ["/.dockerenv", "/run/.containerenv"].iter().any(|marker| Path::new(marker).exists())
        || ["container", "KUBERNETES_SERVICE_HOST"]
            .iter()
            .any(|name| std::env::var_os(name).is_some())
}

fn why_no_context() -> Option<&'static str> {
    if !has_selinux() {
        return Some("SELinux is off");
    }
    host::ids::in_user_namespace().then_some("the kernel takes none for FUSE in a user namespace")
}

/// In doubt the context goes to the kernel, since dropping it would weaken a container's walls.
fn has_selinux() -> bool {
    fs::read_to_string("/proc/filesystems").map_or(true, |kinds| kinds.contains("selinuxfs"))
        // Without a policy every process is labelled "kernel", and contexts are refused.
        && !fs::read("/proc/self/attr/current").is_ok_and(|label| label == b"kernel\0")
}
