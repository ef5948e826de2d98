//! Filling READDIR and READDIRPLUS replies.

use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use fuser::{FileAttr, INodeNo, ReplyDirectory, ReplyDirectoryPlus};

use super::Shared;
use super::convert::{self, GENERATION, bare_attr};
use crate::node::Node;
use crate::ops::DirEntry;
use crate::sys::{FileType, Result};

/// Listed for an entry that cannot be looked up. Programs skip an entry with number 0.
const UNKNOWN_NUMBER: u64 = 0xffff_ffff;

/// What listing a directory costs, in the time of one GETATTR: this, and more for its entries.
const REQUESTS_PER_LISTING: u32 = 4;
const ENTRIES_PER_REQUEST: u32 = 8;

fn stop_if(full: bool) -> ControlFlow<()> {
    if full { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

fn number(listed: &DirEntry<'_>) -> u64 {
    listed.entry.as_ref().map_or(UNKNOWN_NUMBER, |entry| entry.stat.ino)
}

impl Shared {
    /// The cookie, name and number of those of `.` and `..` that come after `cookie`.
    fn dots(
        &self,
        dir: &Arc<Node>,
        cookie: u64,
    ) -> impl Iterator<Item = (u64, &'static OsStr, u64)> {
        let shown = |node: &Node| self.overlay.numbering.shown(node.state().number);
        let parent = shown(dir.parent().as_ref().unwrap_or(dir));
        let dots = [(1, OsStr::new("."), shown(dir)), (2, OsStr::new(".."), parent)];
        dots.into_iter().filter(move |(position, ..)| *position > cookie)
    }

    pub fn readdir(&self, dir: &Arc<Node>, cookie: u64, reply: &mut ReplyDirectory) -> Result<()> {
        for (cookie, name, number) in self.dots(dir, cookie) {
            if reply.add(INodeNo(number), cookie, fuser::FileType::Directory, name) {
                return Ok(());
            }
        }
        self.overlay.read_dir(dir, cookie, |listed| {
            let kind = convert::file_type(listed.kind);
            stop_if(reply.add(INodeNo(number(&listed)), listed.cookie, kind, listed.name))
        })
    }

    pub fn readdirplus(
        &self,
        dir: &Arc<Node>,
        cookie: u64,
        reply: &mut ReplyDirectoryPlus,
    ) -> Result<()> {
        let mut add = |cookie, name: &OsStr, attr: &FileAttr, timeout: &Duration| {
            reply.add_with_ttls(attr.ino, cookie, name, timeout, timeout, attr, GENERATION)
        };
        for (cookie, name, number) in self.dots(dir, cookie) {
            if add(cookie, name, &bare_attr(number, FileType::Directory), &Duration::ZERO) {
                return Ok(());
            }
        }
        let table = &self.overlay.table;
        let mut counted = 0;
        let listed = self.overlay.read_dir(dir, cookie, |listed| {
            let known = listed.entry.as_ref().filter(|entry| entry.node.id == entry.stat.ino);
            // fuser takes `d_ino` from the node id. Where those must differ, an impossible size
            // makes the kernel list the entry, cache nothing, and send a FORGET for that number.
            let attr = known.map_or_else(
                || FileAttr { size: u64::MAX, ..bare_attr(number(&listed), listed.kind) },
                |entry| convert::attr(&entry.stat),
            );
            let timeout = known.map(|entry| self.attribute_timeout(&entry.node));
            let full = add(listed.cookie, listed.name, &attr, &timeout.unwrap_or(*self.timeout()));
            match known {
                _ if full => {}
                Some(entry) => table.remember(&entry.node),
                None => table.expect_forget(attr.ino.0),
            }
            counted += u32::from(!full);
            stop_if(full)
        });
        let relist_after = &dir.directory()?.relist_after;
        if cookie == 0 {
            relist_after.store(REQUESTS_PER_LISTING, Relaxed);
        }
        relist_after.fetch_add(counted / ENTRIES_PER_REQUEST, Relaxed);
        // What was counted must reach the kernel. The error comes again with the next request.
        if counted > 0 { Ok(()) } else { listed }
    }

    /// Each READ expires the file's atime, so its next `stat` is a request. Once a listing is
    /// cheaper than those, the kernel's cached one is dropped, and the next renews them all.
    pub fn note_first_read(self: &Arc<Self>, file: &Node) {
        let Some(dir) = file.parent().filter(|_| !self.overlay.is_read_only()) else { return };
        let count_down =
            |left: &AtomicU32| left.fetch_update(Relaxed, Relaxed, |n| n.checked_sub(1));
        if dir.directory().is_ok_and(|directory| count_down(&directory.relist_after) == Ok(1)) {
            self.expire_pages(dir.id, |_| ());
        }
    }
}
