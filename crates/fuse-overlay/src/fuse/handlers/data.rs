//! The requests that move a file's data, or bring it to the disk.

use std::cell::RefCell;
use std::sync::Arc;

use fuser::{INodeNo, ReplyData, ReplyEmpty, ReplyLseek, ReplyWrite};

use super::{Call, Handlers, Serving};
use crate::fuse::convert;
use crate::fuse::page_cache::{Guard, Intent, Write, WritePath};
use crate::node::Node;
use crate::ops::{self, Caller, Need, Writer};
use crate::sys::{Errno, Result};

/// A copy of more than this is worth a thread of its own.
const QUICK_COPY: u64 = 1 << 20;
const SEQUENTIAL_READ: usize = 128 << 10;
const DECODED_AHEAD: u64 = 512 << 10;

impl Handlers {
    /// `is_sync` is O_DSYNC on a direct write, for which the kernel sends no FSYNC.
    fn write_now(
        self: &Arc<Self>,
        mut call: Call<ReplyWrite>,
        (write, data): (Write, &[u8]),
        clears_setid: bool,
        is_sync: bool,
    ) {
        let (node, caller, this) = (call.node.clone(), call.caller, self.clone());
        let (is_resent, writer) =
            (call.attempt.is_resent(), || caller.as_sender_of_write(clears_setid));
        let write_at = |offset| {
            if clears_setid {
                self.clear_setid(&node, &caller)?;
            }
            let count = match write.path {
                WritePath::DirtyPages => self.overlay.write_accepted(&node, offset, data)?,
                _ if is_resent => self.overlay.write_again(&node, offset, data, writer())?,
                _ => self.overlay.write(&node, offset, data, writer())?,
            };
            if is_sync {
                self.overlay.fsync(&node, false)?;
            }
            Ok(count as u64)
        };
        self.page_cache.write(&node, (write, data), write_at, move |outcome| {
            // Read-ahead need not wait for a writer that is throttled.
            if write.path == WritePath::Direct {
                call.pages = Guard::default();
            }
            match outcome {
                // The tracker has named the file already.
                Err(errno) if write.path == WritePath::DirtyPages => {
                    call.reply.error(convert::errno(errno));
                }
                outcome => this.reply_written(call, outcome),
            }
        });
    }

    fn reply_written(&self, call: Call<ReplyWrite>, outcome: Result<u64>) {
        let count = or_fail!(call, outcome);
        self.counters.written.add(count);
        self.reply_throttled(call.waiter, count, move || {
            call.answer(Ok(count as u32), ReplyWrite::written)
        });
    }

    /// Before an unprivileged caller changes the file's data.
    fn clear_setid(&self, node: &Arc<Node>, caller: &Caller) -> Result<()> {
        self.change(|it| it.copy_up(node, Need::Write))?;
        if self.change(|it| it.clear_setid(node, caller))? != 0 {
            self.page_cache.expire_attributes(node.id);
        }
        Ok(())
    }

    /// For a change of data of which the kernel does not say whether it clears the setid bits.
    fn prepare_writer<R>(&self, Call { node, caller, .. }: &Call<R>) -> Result<Writer> {
        if ops::loses_setid(&self.tree, node, caller) {
            self.clear_setid(node, caller)?;
        }
        Ok(caller.as_writer(&self.tree, node))
    }
}

impl Serving<'_> {
    pub fn read(self, call: Call<ReplyData>, offset: u64, size: usize) {
        let may_decode = self.tree.layers.lowers.has_compressed_layer()
            && call.node.state().lower_file().is_some();
        // The read itself reports an error.
        let data = may_decode.then(|| self.tree.data(&call.node).ok()).flatten();
        let (Some(data), end) = (data, offset.saturating_add(size as u64)) else {
            return self.read_now(call, offset, size);
        };
        // The kernel asks for less while a program skips about in a file.
        let ahead =
            end..end.saturating_add(if size >= SEQUENTIAL_READ { DECODED_AHEAD } else { 0 });
        let decode_ahead = || self.transport.decoders.run_ahead(|| data.decoding_jobs(ahead));
        if !data.must_decode(offset..end) {
            decode_ahead();
            return self.read_now(call, offset, size);
        }
        // Read-ahead takes only what is decoded, and the next files are often in this one's block.
        let jobs = data.decoding_jobs(offset..end);
        let decode_and_read = move |serving: Serving<'_>| {
            jobs.into_iter().for_each(|job| job());
            serving.read_now(call, offset, size);
        };
        if self.transport.hand_over_reading() {
            decode_ahead();
            return decode_and_read(self);
        }
        let handlers = self.handlers.clone();
        self.transport.decoders.pool.run(move || {
            decode_and_read(Serving { handlers: &handlers, entered: handlers.tree.enter() });
        });
        decode_ahead();
    }

    fn read_now(mut self, call: Call<ReplyData>, offset: u64, size: usize) {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        let (this, node) = (self.handlers, call.node.clone());
        BUFFER.with_borrow_mut(|buffer| {
            buffer.resize(buffer.len().max(size), 0);
            let read = || ops::read(&this.tree, &node, offset, &mut buffer[..size]);
            let read_ahead = this.terms().read_ahead;
            let count = this.page_cache.read(&mut self.entered, (&node, offset), read_ahead, read);
            this.counters.read.add(count.unwrap_or(0) as u64);
            call.answer(count, |reply, count| reply.data(&buffer[..count]));
        });
        if offset == 0 {
            this.page_cache.read_from_start(&node);
        }
    }

    pub fn write(
        mut self,
        mut call: Call<ReplyWrite>,
        (write, data): (Write, &[u8]),
        clears_setid: bool,
        is_sync: bool,
    ) {
        call.pages = self.begin(&call.node, Intent::Write(write));
        let may_stall = is_sync
            || !self.transport.may_wait_here()
                && self.overlay.copy_up_may_stall(&call.node, Need::Write);
        // Only a write that leaves this thread needs its data copied.
        if !may_stall && call.pages.flush_first.is_none() {
            return self.write_now(call, (write, data), clears_setid, is_sync);
        }
        let data = data.to_vec();
        self.run(call, may_stall, move |this, call| {
            this.write_now(call, (write, &data), clears_setid, is_sync)
        });
    }

    pub fn fsync(self, call: Call<ReplyEmpty>, data_only: bool) {
        if ops::was_passed_through(&call.node) {
            self.page_cache.expire_attributes(call.node.id);
        }
        let may_stall = self.overlay.durability.fsync_may_wait();
        self.run(call, may_stall, move |this, call| {
            let synced = this.overlay.fsync(&call.node, data_only);
            call.finish(synced);
        });
    }

    pub fn fallocate(mut self, mut call: Call<ReplyEmpty>, mode: u32, offset: u64, length: u64) {
        call.pages = self.begin(&call.node, Intent::ChangeData);
        self.run(call, true, move |this, call| {
            let writer = or_fail!(call, this.prepare_writer(&call));
            let outcome = this.change(|it| it.fallocate(&call.node, mode, offset, length, writer));
            call.finish(outcome);
        });
    }

    pub fn lseek(mut self, mut call: Call<ReplyLseek>, offset: i64, whence: i32) {
        let offset = or_fail!(call, offset.try_into().map_err(|_| Errno::NXIO));
        call.pages = self.begin(&call.node, Intent::Seek);
        self.run(call, false, move |this, call| {
            let found = ops::seek(&this.tree, &call.node, offset, whence);
            call.answer(found, |reply, found| reply.offset(found as i64));
        });
    }

    pub fn copy_file_range(
        mut self,
        mut call: Call<ReplyWrite>,
        (from, from_offset): (INodeNo, u64),
        to_offset: u64,
        length: u64,
    ) {
        call.pages = self.begin(&call.node, Intent::ChangeData);
        let from = or_fail!(call, self.node(from));
        let may_stall =
            length > QUICK_COPY || self.overlay.copy_up_may_stall(&call.node, Need::Data);
        self.run(call, may_stall, move |this, call| {
            let (writer, to) =
                (or_fail!(call, this.prepare_writer(&call)), (&call.node, to_offset));
            let copied =
                this.change(|it| it.copy_file_range((&from, from_offset), to, length, writer));
            this.reply_written(call, copied);
        });
    }
}
