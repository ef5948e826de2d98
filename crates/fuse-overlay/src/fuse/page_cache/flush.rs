//! Acting on the kernel's caches of the mount: writing them out, and expiring them.
//!
//! None of this may run inside a request, which the kernel could be waiting for.

use std::collections::HashSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use fuser::{INodeNo, Notifier};

use super::Server;
use crate::node::Node;
use crate::ops;
use crate::sys::{self, Handle};
use crate::tree::Stale;

/// Up to this many files are opened and closed as quickly as the dirty ones could be found.
const FEW_NODES: usize = 256;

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

    /// `None` if the mount is no longer where it was made, or `work` fails.
    fn on_mount<T: Send>(&self, work: impl FnOnce(&Handle) -> sys::Result<T> + Send) -> Option<T> {
        let (root, device) = self.mounted.as_ref()?;
        sys::on_own_mount(root, *device, work).ok()
    }

    /// The only nodes that may still have dirty pages, if that can be found out.
    fn suspects(&self) -> Option<HashSet<u64>> {
        self.on_mount(|root| self.shared.fetch_dirty_pages(root))??;
        self.shared.dirty_pages.take_suspects()
    }

    /// Brings pages that are dirty in the mount's own cache, as of shared mappings, to the upper.
    pub fn flush_cache(&self) -> io::Result<()> {
        let overlay = &self.shared.overlay;
        if overlay.tree.is_read_only() || self.has_ended() {
            return Ok(());
        }
        let _one_at_a_time = self.flushing.lock();
        let table = &overlay.tree.table;
        if table.records.has_dormant() {
            let _entered = overlay.tree.enter();
            overlay.tree.wake_all();
        }
        let suspects = (table.len() > FEW_NODES).then(|| self.suspects()).flatten();
        let nodes = match suspects {
            Some(ids) => ids.into_iter().flat_map(|id| table.get(id)).collect(),
            None => table.nodes(),
        };
        let may_be_dirty = |node: &Arc<Node>| ops::may_have_dirty_pages(&overlay.tree, node);
        let files = nodes.into_iter().filter(may_be_dirty);
        let (ids, paths): (Vec<_>, Vec<_>) =
            files.filter_map(|node| Some((node.id, node.path()?))).unzip();
        if ids.is_empty() {
            return Ok(());
        }
        // A close waits for the file's inode lock, which a throttled writer holds.
        self.shared.held.release_all();
        // A close writes a file's pages and keeps them. Expiring them works for any file, wherever
        // the mount is now, but makes the next read a cold one.
        let closed = self.on_mount(|root| {
            Ok(paths.iter().map(|path| root.reopen_beneath(path)).collect::<Vec<_>>())
        });
        let closed = closed.unwrap_or_default().into_iter().chain(std::iter::repeat(false));
        for (id, _) in ids.into_iter().zip(closed).filter(|(_, closed)| !closed) {
            unless_unknown(self.notifier()?.inval_inode(INodeNo(id), 0, 0))?;
        }
        Ok(())
    }

    /// Makes changes made directly in the lower layers visible, at and below `paths` or everywhere.
    pub fn refresh(&self, paths: &[PathBuf]) -> io::Result<()> {
        self.expire(self.shared.overlay.refresh(paths)?)
    }

    pub fn expire(&self, stale: Vec<Stale>) -> io::Result<()> {
        let (notifier, root) = (self.notifier()?, self.shared.root);
        // It may have read its data before the change.
        self.shared.read_ahead.wait_for_store();
        stale.into_iter().try_for_each(|stale| {
            unless_unknown(match stale {
                Stale::Entry { parent, name } => {
                    notifier.inval_entry(root.kernel_id(parent), &name)
                }
                Stale::Attributes(id) => notifier.inval_inode(root.kernel_id(id), -1, 0),
                Stale::Content(id) => notifier.inval_inode(root.kernel_id(id), 0, 0),
            })
        })
    }
}
