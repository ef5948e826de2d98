//! A mount that gets SYNCFS before Linux 7.4, as only `fuseblk` does.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, Output};

use nix::mount::{MsFlags, mount};
use rustix::fs::OFlags;

use super::{kernel_is_at_least, open, require_tool, succeed, tricklefs};

pub fn fuseblk_gets_syncfs() -> bool {
    kernel_is_at_least(6, 18)
}

/// Mounts on a loop device of its own, and hands the descriptor to a daemon with these options.
pub fn mount_fuseblk(options: &str, mountpoint: &Path) -> Output {
    let (image, losetup) =
        (mountpoint.with_extension("img"), || Command::new(require_tool("losetup")));
    File::create(&image).unwrap().set_len(1 << 20).unwrap();
    let name = succeed(losetup().args(["--find", "--show"]).arg(&image)).trim().to_owned();
    // The loop device is freed with its last user.
    let _disk = open(&name, OFlags::RDONLY);
    succeed(losetup().args(["--detach", &name]));
    let device = open("/dev/fuse", OFlags::RDWR | OFlags::CLOEXEC);
    let data = format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions",
        device.as_raw_fd()
    );
    mount(Some(&*name), mountpoint, Some("fuseblk"), MsFlags::empty(), Some(&*data)).unwrap();
    tricklefs().args(["-o", options, "/dev/fd/0"]).stdin(device).output().unwrap()
}
