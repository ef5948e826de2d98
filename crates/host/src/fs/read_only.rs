//! Opening a file again through a mount on which nothing can change it, not even its atime.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::StatVfsMountFlags;

use super::{Access, Handle, Result, call};
use crate::{OrLog, sys};

/// For each device, a file on a private read-only mount of it, or `None` if there can be none.
#[derive(Default)]
pub struct ReadOnlyMounts(Mutex<HashMap<u64, Option<Arc<Handle>>>>);

fn mount_read_only(file: &Handle) -> Result<Arc<Handle>> {
    let fd = call("open_tree", || sys::clone_mount_read_only(file.as_fd(), false))?;
    Handle::new(fd, Access::Path).place().open(Access::Read).map(Arc::new)
}

impl ReadOnlyMounts {
    /// `None` without privilege, and for a filesystem that has no file handles.
    pub fn reopen(&self, file: &Handle) -> Option<Arc<Handle>> {
        if file.statvfs().ok()?.f_flag.contains(StatVfsMountFlags::RDONLY) {
            return Some(Arc::new(Handle::new(file.fd.try_clone().ok()?, file.access)));
        }
        let identity = file.stat().ok()?.identity();
        let make = || mount_read_only(file).or_log("share the pages of a layer");
        let mount = self.0.lock().entry(identity.0).or_insert_with(make).clone()?;
        let (kind, handle) = file.export_handle().ok()?;
        let fd = call("open_by_handle_at", || sys::open_by_handle(mount.as_fd(), kind, &handle));
        let reopened = Handle::new(fd.ok()?, Access::Read);
        (reopened.stat().ok()?.identity() == identity).then(|| Arc::new(reopened))
    }

    /// Lets go of the filesystems.
    pub fn close(&self) {
        self.0.lock().clear();
    }
}
