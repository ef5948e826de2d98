//! Keeping the kernel's pages true to the file around a READ and a WRITE.
//!
//! ESTALE from the core says that a lower file has changed. `tree/versions.rs` has the rules.

use std::sync::Arc;
use std::time::Duration;

use super::{Guard, PageCache, PageRange};
use crate::lower::LowerFile;
use crate::node::{Node, Pages};
use crate::sys::{Errno, OrLog, Result};
use crate::tree::Entered;

/// What listing a directory costs, in the time of one GETATTR: this, and more for its entries.
const REQUESTS_PER_LISTING: u32 = 4;
const ENTRIES_PER_REQUEST: u32 = 8;
const SCANS_PER_LISTING: u8 = 3;
/// A last page that was not cached stays locked until the reply, and serves nobody meanwhile.
const PATIENCE_WITH_LOCKED_PAGE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub struct Write {
    pub path: WritePath,
    pub offset: u64,
    pub length: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WritePath {
    /// The kernel has copied the data to its pages just now, and the writer waits for the reply.
    Cached,
    /// Like `Cached`, and the kernel has taken the offset from the size that it knows.
    CachedAppend,
    /// The kernel is writing dirty pages back, and takes any count for all of them.
    DirtyPages,
    /// Past the page cache.
    Direct,
}

impl PageCache {
    /// Has `read` read from the file. With `reads_ahead`, the next files may be stored first.
    pub fn read(
        &self,
        entered: &mut Entered<'_>,
        (node, offset): (&Arc<Node>, u64),
        reads_ahead: bool,
        mut read: impl FnMut() -> Result<usize>,
    ) -> Result<usize> {
        let mut state = node.state();
        let is_first = state.pages() < Pages::Written;
        state.pages_cached(Pages::Read);
        drop(state);
        self.read_ahead.cancel_store(node)?;
        if is_first && offset == 0 && reads_ahead {
            entered.unlocked(|| self.read_ahead.store_files_after(&self.tree, node));
        }
        let count = match read() {
            Err(Errno::STALE) if is_first => self.take_new_version(node).and_then(|()| read()),
            count => count,
        };
        if count == Err(Errno::STALE) {
            self.give_up_version(node);
        }
        count
    }

    /// Each READ expires the file's atime, so its next `stat` is a request. Once a new listing is
    /// cheaper than those requests, the kernel is made to drop the old one.
    pub fn read_from_start(self: &Arc<Self>, file: &Node) {
        let dir = file.parent().filter(|_| !self.tree.is_read_only());
        if let Some(dir) = dir.filter(|dir| dir.directory().is_ok_and(|it| it.count_first_read())) {
            self.expire_listings(vec![dir.id], || ());
        }
    }

    /// The kernel has been given the attributes of `entries` more of the directory's entries.
    pub fn listed(&self, dir: &Node, from_start: bool, entries: u32) -> Result<()> {
        dir.directory()?.allow_scans(SCANS_PER_LISTING);
        dir.directory()?.relist_after(|reads| {
            let reads = if from_start { REQUESTS_PER_LISTING } else { reads };
            reads.saturating_add(entries / ENTRIES_PER_REQUEST)
        });
        Ok(())
    }

    pub(super) fn begin_write(&self, entered: &mut Entered, node: &Node, write: Write) -> Guard {
        if write.path != WritePath::Direct {
            let is_dirty = write.path == WritePath::DirtyPages;
            let _under_way = is_dirty.then(|| self.dirty.write_begins(node.id));
            node.state().pages_cached(Pages::Written);
            return Guard { _under_way, ..Guard::default() };
        }
        let _under_way = Some(self.read_ahead.direct_write_begins());
        self.read_ahead.wait_for_store_to(entered, node);
        Guard { flush_first: self.outdated_by(node, write), _under_way, spares_pages: false }
    }

    /// The pages that a direct write would leave with old data.
    fn outdated_by(&self, node: &Node, Write { path, offset, length }: Write) -> Option<PageRange> {
        (path == WritePath::Direct && !self.has_coherent_direct_writes && self.may_be_dirty(node))
            .then_some(PageRange(node.id, offset, length))
    }

    /// Has `write_at` write `data` at an offset, and calls `reply` once the pages are right.
    pub fn write(
        self: &Arc<Self>,
        node: &Arc<Node>,
        (write, data): (Write, &[u8]),
        write_at: impl Fn(u64) -> Result<u64>,
        reply: impl FnOnce(Result<u64>) + Send + 'static,
    ) {
        let (id, Write { path, offset, length }) = (node.id, write);
        let outcome = write_at(offset);
        if outcome == Err(Errno::STALE) {
            // Only a larger size can be made known in time for the next append.
            if let Some(&last_byte) = data.last().filter(|_| path == WritePath::CachedAppend)
                && let Ok(new) = self.tree.switch_version(node, offset)
            {
                let outcome = write_at(new.size);
                let end = outcome.ok().filter(|&count| count > 0).map(|count| new.size + count);
                // A needless store would wait for the writer's page, and then zero its next append.
                let end = end.filter(|_| new.size != offset);
                let whole_pages = offset - offset % rustix::param::page_size() as u64;
                return self.reply_after(
                    move || reply(outcome),
                    move |cache| {
                        // The writer may have locked the next page, which holds up the other two calls.
                        if whole_pages > 0 {
                            cache.expire(PageRange(id, 0, whole_pages));
                        }
                        let extend = |end| cache.read_ahead.extend(id, end, last_byte);
                        end.map_or(Ok(()), extend).or_log("tell the kernel of a new size");
                        cache.expire(PageRange(id, 0, 0));
                    },
                );
            }
            self.give_up_version(node);
        }
        if matches!(path, WritePath::Cached | WritePath::CachedAppend) && outcome != Ok(length) {
            // Recent kernels would go on serving the data of a failed write.
            let drop_pages = move |cache: &Self| cache.expire(PageRange(id, offset, length));
            return self.reply_after(move || reply(outcome), drop_pages);
        }
        // A READ marks the node before it reads, so one that is not seen here gets the new data.
        match self.outdated_by(node, write) {
            Some(pages) => self.expire_then(pages, move || reply(outcome)),
            None => reply(outcome),
        }
    }

    /// Calls `reply` once `drop_pages` is done, or seems to wait for the reply.
    fn reply_after(
        self: &Arc<Self>,
        reply: impl FnOnce() + Send + 'static,
        drop_pages: impl FnOnce(&Self) + Send + 'static,
    ) {
        let ((dropping, dropped), cache) = (std::sync::mpsc::channel::<()>(), self.clone());
        self.notifying.run(move || {
            drop_pages(&cache);
            drop(dropping);
        });
        self.transport.pool.run(move || {
            // Nothing is ever sent: the wait ends when the sender is dropped, or the time is up.
            dropped.recv_timeout(PATIENCE_WITH_LOCKED_PAGE).ok();
            reply();
        });
    }

    /// A short read tells the kernel of a smaller size, unless the attributes have just expired. The
    /// kernel asks for a larger size when a reader gets to the old end.
    fn take_new_version(&self, node: &Node) -> Result<()> {
        let known = node.state().lower_file().map(LowerFile::size);
        if Some(self.tree.take_new_version(node)?.size) > known {
            self.expire_attributes(node.id);
        }
        Ok(())
    }

    fn give_up_version(&self, node: &Arc<Node>) {
        self.tree.give_up_version(node).or_log("drop a lower file that has changed");
        self.expire_attributes(node.id);
    }
}
