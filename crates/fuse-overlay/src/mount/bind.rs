//! Mounting the overlay as a directory of its FUSE filesystem, for the reason that [`Root`] gives.
//!
//! The filesystem is made without a mountpoint, so nobody ever sees the directory above.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use nix::mount::MsFlags;
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags, fsconfig_create,
    fsconfig_set_flag, fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
};
use rustix::process::geteuid;

use super::attach::Device;
use crate::fuse::{Root, Server};
use crate::options::{Feature, MountFlags, Options};
use crate::overlay::Overlay;
use crate::sys::{self, Handle};

const ATTRIBUTES: [(MsFlags, MountAttrFlags); 8] = [
    (MsFlags::MS_RDONLY, MountAttrFlags::MOUNT_ATTR_RDONLY),
    (MsFlags::MS_NOSUID, MountAttrFlags::MOUNT_ATTR_NOSUID),
    (MsFlags::MS_NODEV, MountAttrFlags::MOUNT_ATTR_NODEV),
    (MsFlags::MS_NOEXEC, MountAttrFlags::MOUNT_ATTR_NOEXEC),
    (MsFlags::MS_NOATIME, MountAttrFlags::MOUNT_ATTR_NOATIME),
    (MsFlags::MS_STRICTATIME, MountAttrFlags::MOUNT_ATTR_STRICTATIME),
    (MsFlags::MS_NODIRATIME, MountAttrFlags::MOUNT_ATTR_NODIRATIME),
    (MountFlags::NOSYMFOLLOW, MountAttrFlags::MOUNT_ATTR_NOSYMFOLLOW),
];

pub(super) fn is_wanted(options: &Options) -> bool {
    let flags = &options.mount;
    let has_acl_checks = options.acl && options.xattrs && flags.allows_others(true);
    // A source is what fstab gives. `mount -a` would not recognise this mount, and make another.
    let needs_top = flags.source.is_some() || flags.contexts.iter().any(|it| it.0 == "rootcontext");
    let can_clone_detached = host::kernel_version() >= [6, 15, 0];
    has_acl_checks
        && !needs_top
        && can_clone_detached
        && geteuid().is_root()
        && options.allows(Feature::BindRoot)
}

/// After an error nothing is mounted, and `device` is of no more use.
pub fn attach(overlay: &Arc<Overlay>, device: &mut Device, path: &Path) -> io::Result<Server> {
    let detached = create(overlay, device)?;
    let top = format!("/proc/self/fd/{}", detached.as_raw_fd());
    let number = Handle::locate(top.as_ref())?.place().stat_cached()?.dev;
    let mounted = Some((path.to_owned(), number));
    let server = Server::start(overlay.clone(), device.duplicate()?, mounted, Root::Subdirectory)?;
    let bound = sys::on_own_mount(top.as_ref(), number, |top| {
        let clone = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let tree = open_tree(top, Root::NAME, clone)?;
        // The call fetches the true inode number, for those who only ask what is cached.
        statx(&tree, "", AtFlags::EMPTY_PATH, StatxFlags::INO)?;
        move_mount(tree, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
    });
    // Without a mount the filesystem ends with `detached`, and its server with it.
    Ok(bound.map(|()| server)?)
}

fn create(overlay: &Overlay, device: &mut Device) -> sys::Result<OwnedFd> {
    let flags = &overlay.options.mount;
    let mut bits = flags.bits(true);
    bits.set(MsFlags::MS_RDONLY, overlay.tree.is_read_only());

    let context = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_set_string(&context, "subtype", "tricklefs")?;
    fsconfig_set_string(&context, "source", flags.source())?;
    for setting in device.identity().into_iter().chain(device.settings(flags)) {
        match setting.split_once('=') {
            Some((name, value)) => fsconfig_set_string(&context, name, value.trim_matches('"')),
            None => fsconfig_set_flag(&context, setting),
        }?;
    }
    for (bit, name) in [(MsFlags::MS_RDONLY, "ro"), (MsFlags::MS_SYNCHRONOUS, "sync")] {
        if bits.contains(bit) {
            fsconfig_set_flag(&context, name)?;
        }
    }
    fsconfig_create(&context)?;
    let attributes = ATTRIBUTES.iter().filter(|it| bits.contains(it.0)).map(|it| it.1).collect();
    fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
}
