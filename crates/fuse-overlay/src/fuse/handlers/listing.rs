//! READDIRPLUS: a listing with the attributes of its entries.

use std::ffi::OsStr;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use fuser::{FileAttr, ReplyDirectoryPlus};

use super::{Call, Handlers};
use crate::fuse::convert::{self, NO_GENERATION, bare_attr};
use crate::fuse::workarounds::uncached_attr;
use crate::node::Node;
use crate::sys::{FileType, Result};

/// Listed for an entry that cannot be looked up. Programs skip an entry with number 0.
const UNKNOWN_NUMBER: u64 = 0xffff_ffff;

impl Handlers {
    pub fn readdirplus(&self, mut call: Call<ReplyDirectoryPlus>, cookie: u64) {
        let listed = self.list(&call.node, cookie, &mut call.reply);
        call.answer(listed, |reply, ()| reply.ok());
    }

    fn list(&self, dir: &Arc<Node>, cookie: u64, reply: &mut ReplyDirectoryPlus) -> Result<()> {
        let mut add = |cookie, name: &OsStr, attr: &FileAttr, timeout: &Duration, generation| {
            reply.add_with_ttls(attr.ino, cookie, name, timeout, timeout, attr, generation)
        };
        let dots = [(1, ".", dir), (2, "..", &dir.parent().unwrap_or_else(|| dir.clone()))];
        for (cookie, name, node) in dots.into_iter().filter(|(position, ..)| *position > cookie) {
            let attr = bare_attr(self.tree.shown_number(node), FileType::Directory);
            if add(cookie, name.as_ref(), &attr, &Duration::ZERO, NO_GENERATION) {
                return Ok(());
            }
        }
        let mut counted = 0;
        let listed = self.tree.read_dir(dir, cookie, |listed| {
            let known = listed.entry.as_ref().filter(|entry| entry.node.id == entry.stat.ino);
            let number = listed.entry.as_ref().map_or(UNKNOWN_NUMBER, |entry| entry.stat.ino);
            let (attr, timeout, generation) = match known {
                Some(it) => (
                    convert::attr(&it.stat),
                    self.attribute_timeout(&it.node),
                    convert::generation(&it.node),
                ),
                None => (uncached_attr(number, listed.kind), *self.timeout(), NO_GENERATION),
            };
            if add(listed.cookie, listed.name, &attr, &timeout, generation) {
                return ControlFlow::Break(());
            }
            match known {
                Some(entry) => self.tree.table.remember(&entry.node),
                None => self.tree.table.expect_forget(number),
            }
            counted += 1;
            ControlFlow::Continue(())
        });
        self.page_cache.listed(dir, cookie == 0, counted)?;
        // What was counted must reach the kernel. The error comes again with the next request.
        if counted > 0 { Ok(()) } else { listed }
    }
}
