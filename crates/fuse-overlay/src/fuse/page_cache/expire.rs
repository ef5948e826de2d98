//! Making the kernel drop what it has cached.
//!
//! Dropping pages or names may wait for other requests, so a handler leaves that to another thread.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;

use super::{PageCache, PageRange};
use crate::fuse::workarounds;
use crate::node::{Link, Node};
use crate::sys::{self, OrLog};
use crate::tree::Stale;

/// A negative offset spares all pages.
const NO_PAGES: i64 = -1;

fn log_failure(sent: io::Result<()>) {
    sent.or_debug("expire the kernel's cache");
}

impl PageCache {
    fn notify(&self, send: impl FnOnce(&fuser::Notifier) -> io::Result<()>) -> io::Result<()> {
        let sent = send(self.notifier.get().ok_or(io::ErrorKind::NotConnected)?);
        // The kernel has nothing to drop for what it has forgotten, or after an unmount.
        sent.or_else(|error| match error.raw_os_error() {
            Some(libc::ENOENT | libc::ENODEV | libc::ENOTDIR) => Ok(()),
            _ => Err(error),
        })
    }

    pub(super) fn drop_stale(&self, stale: Stale) -> io::Result<()> {
        let id = |id| self.root.kernel_id(id);
        self.notify(|kernel| match stale {
            Stale::Entry { parent, name } => kernel.inval_entry(id(parent), &name),
            Stale::Attributes(node) => kernel.inval_inode(id(node), NO_PAGES, 0),
            Stale::Content(node) => kernel.inval_inode(id(node), 0, 0),
        })
    }

    /// For `refresh` and `apply`, outside any request.
    pub fn expire_stale(&self, stale: Vec<Stale>) -> io::Result<()> {
        // A store may have read its data before the change.
        self.read_ahead.wait_for_store();
        stale.into_iter().try_for_each(|stale| self.drop_stale(stale))
    }

    /// Safe inside a handler, because no page is touched.
    pub fn expire_attributes(&self, id: u64) {
        log_failure(self.drop_stale(Stale::Attributes(id)));
    }

    pub(super) fn expire(&self, PageRange(id, offset, length): PageRange) {
        let id = self.root.kernel_id(id);
        log_failure(self.notify(|kernel| kernel.inval_inode(id, offset as i64, length as i64)));
    }

    /// Runs `then` once the kernel has sent the dirty ones among `pages`, and dropped them all.
    pub fn expire_then(self: &Arc<Self>, pages: PageRange, then: impl FnOnce() + Send + 'static) {
        self.flush_then(pages, false, then);
    }

    /// The same, unless it `spares_pages` and finds none of them dirty.
    pub fn flush_then(
        self: &Arc<Self>,
        pages: PageRange,
        spares_pages: bool,
        then: impl FnOnce() + Send + 'static,
    ) {
        let cache = self.clone();
        self.notifying.run(move || {
            if !(spares_pages && cache.is_clean(pages.0)) {
                cache.expire(pages);
            }
            then();
        });
    }

    fn drop_stale_then(self: &Arc<Self>, stale: Vec<Stale>, then: impl FnOnce() + Send + 'static) {
        if stale.is_empty() {
            return then();
        }
        let cache = self.clone();
        self.notifying.run(move || {
            stale.into_iter().for_each(|stale| log_failure(cache.drop_stale(stale)));
            then();
        });
    }

    /// Runs `then` once the kernel has dropped its listings of `dirs`.
    pub fn expire_listings(self: &Arc<Self>, dirs: Vec<u64>, then: impl FnOnce() + Send + 'static) {
        self.drop_stale_then(dirs.into_iter().map(Stale::Content).collect(), then);
    }

    /// Runs `then` once the kernel has forgotten which node these names lead to.
    pub fn expire_names(self: &Arc<Self>, names: Vec<Link>, then: impl FnOnce() + Send + 'static) {
        let entry = |Link { parent, name }| Stale::Entry { parent: parent.id, name };
        self.drop_stale_then(names.into_iter().map(entry).collect(), then);
    }

    /// Runs `job` where it may wait for requests.
    pub fn outside_requests(&self, job: impl FnOnce() + Send + 'static) {
        self.notifying.run(job);
    }

    /// Waits for an inode that the kernel is just dropping, and so [for requests](Self::outside_requests).
    pub fn has_inode(&self, id: u64) -> sys::Result<bool> {
        workarounds::has_inode(self.device.as_fd(), id)
    }

    /// A lower hard link has parted, and so become another inode.
    pub fn expire_number(self: &Arc<Self>, node: &Node) {
        self.expire_attributes(node.id);
        self.expire_listings(node.parent().iter().map(|dir| dir.id).collect(), || ());
    }
}
