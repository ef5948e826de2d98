//! Acting on the kernel's caches of the mount: writing them out, and expiring them.
//!
//! None of this may run inside a request, which the kernel could be waiting for.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use fuser::{INodeNo, Notifier};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::Server;
use crate::node::Node;
use crate::overlay::Stale;
use crate::sys::Handle;

fn path_of(node: &Arc<Node>) -> Option<PathBuf> {
    let mut names = Vec::new();
    let mut at = node.clone();
    while !at.is_root() {
        let (parent, name) = at.first_link()?;
        names.push(name);
        at = parent;
    }
    Some(names.iter().rev().map(|name| &**name).collect())
}

/// The kernel has nothing to drop for what it has forgotten, or after an unmount.
fn unless_unknown(sent: io::Result<()>) -> io::Result<()> {
    sent.or_else(|error| match error.raw_os_error() {
        Some(libc::ENOENT | libc::ENODEV | libc::ENOTDIR) => Ok(()),
        _ => Err(error),
    })
}

impl Server {
    fn notifier(&self) -> io::Result<&Notifier> {
        self.shared.notifier.get().ok_or_else(|| io::ErrorKind::NotConnected.into())
    }

    /// Our own mount, if it is still where it was made.
    fn own_root(&self) -> Option<Handle> {
        let (path, device) = self.mounted.as_ref()?;
        let root = Handle::locate(path).ok()?;
        (root.place().stat_cached().ok()?.dev == *device).then_some(root)
    }

    /// Brings pages that are dirty in the mount's own cache, as of shared mappings, to the upper.
    pub fn flush_cache(&self) -> io::Result<()> {
        let overlay = &self.shared.overlay;
        if overlay.is_read_only() || self.has_ended() {
            return Ok(());
        }
        let root = self.own_root();
        let every_file = overlay.options.writeback_cache;
        for node in overlay.table.nodes() {
            if !node.is_file() || node.is_removed() || !(every_file || node.state().paged) {
                continue;
            }
            // A close writes a file's pages and keeps them. Expiring them works for any file,
            // but makes the next read a cold one.
            let reopened = root.as_ref().zip(path_of(&node)).and_then(|(root, path)| {
                let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
                let within = ResolveFlags::NO_SYMLINKS | ResolveFlags::NO_XDEV;
                openat2(root, path, flags, Mode::empty(), within).ok()
            });
            match reopened {
                Some(file) => nix::unistd::close(file)?,
                None => unless_unknown(self.notifier()?.inval_inode(INodeNo(node.id), 0, 0))?,
            }
        }
        Ok(())
    }

    /// Makes changes made directly in the lower layers visible, at and below `paths` or everywhere.
    pub fn refresh(&self, paths: &[PathBuf]) -> io::Result<()> {
        self.expire(self.shared.overlay.refresh(paths)?)
    }

    pub fn expire(&self, stale: Vec<Stale>) -> io::Result<()> {
        let notifier = self.notifier()?;
        stale.into_iter().try_for_each(|stale| {
            unless_unknown(match stale {
                Stale::Entry { parent, name } => notifier.inval_entry(INodeNo(parent), &name),
                Stale::Attributes(id) => notifier.inval_inode(INodeNo(id), -1, 0),
                Stale::Content(id) => notifier.inval_inode(INodeNo(id), 0, 0),
            })
        })
    }
}
