//! Filling READDIR and READDIRPLUS replies.

use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use fuser::{FileAttr, INodeNo, ReplyDirectory, ReplyDirectoryPlus};

use super::Shared;
use super::convert::{self, NO_GENERATION, bare_attr};
use crate::node::Node;
use crate::ops;
use crate::sys::{FileType, Result};
use crate::tree::DirEntry;

/// Listed for an entry that cannot be looked up. Programs skip an entry with number 0.
const UNKNOWN_NUMBER: u64 = 0xffff_ffff;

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
        let shown = |node: &Node| self.overlay.tree.shown_number(node);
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
        self.overlay.tree.read_dir(dir, cookie, |listed| {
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
        let mut add = |cookie, name: &OsStr, attr: &FileAttr, timeout: &Duration, generation| {
            reply.add_with_ttls(attr.ino, cookie, name, timeout, timeout, attr, generation)
        };
        for (cookie, name, number) in self.dots(dir, cookie) {
            if add(
                cookie,
                name,
                &bare_attr(number, FileType::Directory),
                &Duration::ZERO,
                NO_GENERATION,
            ) {
                return Ok(());
            }
        }
        let table = &self.overlay.tree.table;
        let mut counted = 0;
        let listed = self.overlay.tree.read_dir(dir, cookie, |listed| {
            let known = listed.entry.as_ref().filter(|entry| entry.node.id == entry.stat.ino);
            // fuser takes `d_ino` from the node id. Where those must differ, an impossible size
            // makes the kernel list the entry, cache nothing, and send a FORGET for that number.
            let attr = known.map_or_else(
                || FileAttr { size: u64::MAX, ..bare_attr(number(&listed), listed.kind) },
                |entry| convert::attr(&entry.stat),
            );
            let timeout = known.map(|entry| self.attribute_timeout(&entry.node));
            let timeout = timeout.unwrap_or(*self.timeout());
            let generation = known.map_or(NO_GENERATION, |entry| convert::generation(&entry.node));
            let full = add(listed.cookie, listed.name, &attr, &timeout, generation);
            match known {
                _ if full => {}
                Some(entry) => table.remember(&entry.node),
                None => table.expect_forget(attr.ino.0),
            }
            counted += u32::from(!full);
            stop_if(full)
        });
        ops::count_listed(dir, cookie == 0, counted)?;
        // What was counted must reach the kernel. The error comes again with the next request.
        if counted > 0 { Ok(()) } else { listed }
    }
}
