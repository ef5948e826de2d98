//! Expiring what the kernel has cached, for a request that is being served.

use std::sync::Arc;

use super::Shared;
use crate::node::{Link, Node};

impl Shared {
    /// Safe inside a handler, because it touches no page.
    pub fn expire_attributes(&self, id: u64) {
        self.expire(id, -1, 0);
    }

    /// Drops a file's pages, once the dirty ones are here, or a directory's listing.
    pub fn expire_pages(self: &Arc<Self>, id: u64, then: impl FnOnce(&Arc<Self>) + Send + 'static) {
        self.expire_range(id, 0, 0, then);
    }

    /// A `length` of 0 means to the end.
    pub fn expire_range(
        self: &Arc<Self>,
        id: u64,
        offset: u64,
        length: usize,
        then: impl FnOnce(&Arc<Self>) + Send + 'static,
    ) {
        let shared = self.clone();
        self.notifying.run(move || {
            shared.expire(id, offset as i64, length as i64);
            then(&shared);
        });
    }

    /// Runs `then` once the kernel has dropped its listings of `dirs`.
    pub fn expire_listings(
        self: &Arc<Self>,
        mut dirs: Vec<u64>,
        then: impl FnOnce() + Send + 'static,
    ) {
        match dirs.pop() {
            Some(dir) => self.expire_pages(dir, |shared| shared.expire_listings(dirs, then)),
            None => then(),
        }
    }

    /// Runs `then` once the kernel has forgotten which node these names lead to.
    pub fn expire_names(self: &Arc<Self>, names: Vec<Link>, then: impl FnOnce() + Send + 'static) {
        let shared = self.clone();
        self.notifying.run(move || {
            for Link { parent, name } in &names {
                let sent = shared
                    .notifier
                    .get()
                    .map(|to| to.inval_entry(shared.root.kernel_id(parent.id), name));
                if let Some(Err(error)) = sent {
                    log::debug!("cannot expire {name:?}: {error}");
                }
            }
            then();
        });
    }

    /// A lower hard link has parted, and so become another inode.
    pub fn expire_number(self: &Arc<Self>, node: &Node) {
        self.expire_attributes(node.id);
        self.expire_listings(node.parent().iter().map(|dir| dir.id).collect(), || ());
    }

    /// A negative `offset` spares all pages, and a `length` of 0 means to the end.
    pub fn expire(&self, id: u64, offset: i64, length: i64) {
        let sent =
            self.notifier.get().map(|to| to.inval_inode(self.root.kernel_id(id), offset, length));
        if let Some(Err(error)) = sent {
            log::debug!("cannot expire node {id}: {error}");
        }
    }
}
