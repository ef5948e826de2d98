//! The requests that open and close files. Only under `io=passthrough` is an open more than a check.

use std::ffi::OsStr;
use std::sync::Arc;

use fuser::{FileHandle, FopenFlags, INodeNo, ReplyCreate, ReplyEmpty, ReplyOpen, Request};

use super::{Call, Handlers, Serving};
use crate::fuse::convert::generation;
use crate::fuse::passthrough::{self, Opened, need_of_open, opens_for_writing};
use crate::node::Node;
use crate::ops::{self, Need, NewEntry, SetAttr, Writer};
use crate::sys::{Errno, Result};
use crate::tree::Entry;

const CACHED: FopenFlags = FopenFlags::FOPEN_KEEP_CACHE;
const PLAIN: FopenFlags = FopenFlags::empty();

impl Serving<'_> {
    pub fn open(self, call: Call<ReplyOpen>, flags: i32, clear_setid: bool) {
        if !self.terms().passthrough {
            let confirmed = self.tree.confirm_name(&call.node);
            return call
                .answer(confirmed, |reply, ()| reply.opened(passthrough::UNCOUNTED, CACHED));
        }
        let may_stall = flags & libc::O_DSYNC != 0
            || need_of_open(flags)
                .is_some_and(|need| self.overlay.copy_up_may_stall(&call.node, need));
        self.run(call, may_stall, move |this, call| {
            match or_fail!(call, this.open_passed_through(&call, flags, clear_setid)) {
                Opened::Here(handle, Some(backing)) => {
                    backing
                        .send(call.reply, |reply, id| reply.opened_passthrough(handle, PLAIN, id));
                }
                // Pages from before a time of passthrough may be outdated.
                Opened::Here(handle, None) if ops::was_passed_through(&call.node) => {
                    call.reply.opened(handle, PLAIN)
                }
                Opened::Here(handle, None) => call.reply.opened(handle, CACHED),
                // On ESTALE the kernel looks the path up again, once, and repeats the open.
                Opened::Elsewhere => {
                    let names = or_fail!(call, this.overlay.hand_over(&call.node));
                    this.page_cache.expire_names(names, || call.fail(Errno::STALE));
                }
            }
        });
    }
}

impl Handlers {
    fn open_passed_through(
        &self,
        call: &Call<ReplyOpen>,
        flags: i32,
        clear_setid: bool,
    ) -> Result<Opened> {
        let (Call { node, caller, .. }, truncates) = (call, flags & libc::O_TRUNC != 0);
        self.tree.confirm_name(node)?;
        // For a writer the kernel has checked this. For a reader it does so too late.
        if truncates && !opens_for_writing(flags) && self.passthrough.is_being_executed(node.id) {
            return Err(Errno::TXTBSY);
        }
        // An open that is refused must not have truncated.
        if self.passthrough.needs_other_node(node, flags) {
            return Ok(Opened::Elsewhere);
        }
        if truncates {
            let truncate = SetAttr { size: Some(0), clear_setid, ..SetAttr::default() };
            self.overlay.setattr(node, &truncate, caller)?;
            self.passthrough.truncated(node.id);
            self.page_cache.expire_attributes(node.id);
        }
        self.before_synchronous_passthrough(node, flags)?;
        let writer = caller.as_writer(&self.tree, node);
        let opened = self.change(|_| self.passthrough.open(node, flags, writer))?;
        // The attributes have a shorter timeout from now on.
        if matches!(opened, Opened::Here(passthrough::COUNTED_WRITER, _)) {
            self.page_cache.expire_attributes(node.id);
        }
        Ok(opened)
    }

    /// Passthrough writes with O_DSYNC cannot make the file's copy-up durable, so the open does.
    fn before_synchronous_passthrough(&self, node: &Arc<Node>, flags: i32) -> Result<()> {
        if flags & libc::O_DSYNC == 0 || !opens_for_writing(flags) {
            return Ok(());
        }
        self.overlay.copy_up(node, Need::Data)?;
        self.overlay.fsync(node, false)
    }

    /// Without a name, this is O_TMPFILE.
    pub fn create(
        self: &Arc<Self>,
        mut call: Call<ReplyCreate>,
        name: Option<&OsStr>,
        new: &NewEntry<'_>,
        flags: i32,
    ) {
        call.attempt.take_tmpfile().inspect(|&id| self.forget(INodeNo(id), 1));
        let created = self.change(|it| match name {
            Some(name) => call.attempt.create(it, call.at(name), new),
            None => it.tmpfile(&call.node, new),
        });
        let entry = or_fail!(call, created);
        let Opened::Here(handle, backing) = or_fail!(call, self.open_created(&entry, flags)) else {
            return call.fail(Errno::STALE);
        };
        let ((attr, timeout), generation) = (self.introduce(&entry), generation(&entry.node));
        if name.is_none() {
            call.attempt.made_tmpfile(&entry.node);
        }
        let flags =
            if handle == passthrough::DIRECT { FopenFlags::FOPEN_DIRECT_IO } else { CACHED };
        match backing {
            Some(backing) => backing.send(call.reply, |reply, id| {
                reply.created_passthrough(&timeout, &attr, generation, handle, PLAIN, id);
            }),
            None => call.reply.created_with_ttls(
                &timeout,
                self.timeout(),
                &attr,
                generation,
                handle,
                flags,
            ),
        }
    }

    fn open_created(&self, Entry { node, stat }: &Entry, flags: i32) -> Result<Opened> {
        if self.terms().passthrough {
            self.before_synchronous_passthrough(node, flags)?;
            return self.passthrough.open(node, flags, Writer(stat.uid));
        }
        // A file opened only to write cannot be mapped or read, so its pages would serve nobody.
        if self.terms().direct_create && flags & libc::O_ACCMODE == libc::O_WRONLY {
            return Ok(Opened::Here(passthrough::DIRECT, None));
        }
        self.page_cache.created(node);
        Ok(Opened::Here(passthrough::UNCOUNTED, None))
    }

    /// An open may stay counted after a crash, but is never taken off twice.
    pub fn release(&self, request: &Request, id: INodeNo, handle: FileHandle, reply: ReplyEmpty) {
        let attempt = self.attempts.begin(request.request_id().0);
        if let Ok(attempt) = &attempt
            && passthrough::is_counted(handle)
        {
            attempt.at_most_once(|| self.passthrough.release(id.0, handle));
        }
        if handle == passthrough::COUNTED_WRITER {
            self.page_cache.expire_attributes(id.0);
        }
        reply.ok();
    }
}
