//! The requests that open files and move their data.

use std::cell::RefCell;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use fuser::{FileHandle, FopenFlags, ReplyCreate, ReplyData, ReplyOpen, ReplyWrite};

use super::convert::generation;
use super::held::Waiter;
use super::serve::Call;
use super::{Shared, opens};
use crate::lower::LowerFile;
use crate::node::Node;
use crate::ops::{self, Caller, Need, SetAttr, Writer};
use crate::sys::{Errno, Result, ResultExt};
use crate::tree::Entry;

const CACHED: FopenFlags = FopenFlags::FOPEN_KEEP_CACHE;

pub struct Write {
    pub offset: u64,
    pub caller: Caller,
    pub waiter: Waiter,
    pub clear_setid: bool,
    /// O_DSYNC on a direct write, for which the kernel sends no FSYNC.
    pub sync: bool,
    /// The kernel copied the data to its cached pages just now, and the writer waits for the reply.
    pub through_cache: bool,
    /// A direct write on a kernel that would leave other descriptors with the old pages.
    pub outdates_pages: bool,
    /// The kernel is writing dirty pages back, and takes any count for all of them.
    pub dirty_pages: bool,
    /// O_APPEND, for which the kernel has taken the offset from the size that it knows.
    pub appends: bool,
}

pub fn opens_for_writing(flags: i32) -> bool {
    flags & libc::O_ACCMODE != libc::O_RDONLY
}

pub fn need_of_open(flags: i32) -> Option<Need> {
    if flags & libc::O_TRUNC != 0 {
        Some(Need::Truncate(0))
    } else {
        opens_for_writing(flags).then_some(Need::Data)
    }
}

impl Shared {
    /// `is_first` says that the kernel has had no page of the file until now.
    pub fn read(self: &Arc<Self>, call: Call<ReplyData>, offset: u64, size: u32, is_first: bool) {
        thread_local!(static BUFFER: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });
        let (tree, node) = (&self.overlay.tree, call.node.clone());
        BUFFER.with_borrow_mut(|buffer| {
            let size = size as usize;
            buffer.resize(buffer.len().max(size), 0);
            let mut read = || ops::read(tree, &node, offset, &mut buffer[..size]);
            let count = match read() {
                Err(Errno::STALE) if is_first => self.take_new_version(&node).and_then(|()| read()),
                count => count,
            };
            if count == Err(Errno::STALE) {
                self.give_up_version(&node);
            }
            self.counters.read.add(count.unwrap_or(0) as u64);
            call.answer(count, |reply, count| reply.data(&buffer[..count]));
        });
        // Once the kernel has dropped the listing, the next one renews all attributes at once.
        if offset == 0
            && let Some(dir) = ops::count_first_read(tree, &node)
        {
            self.expire_pages(dir, |_| ());
        }
    }

    pub fn write(self: &Arc<Self>, call: Call<ReplyWrite>, write: &Write, data: &[u8]) {
        let (node, Write { offset, caller, .. }) = (&call.node, write);
        let id = node.id;
        let written = |offset| {
            if write.clear_setid {
                self.clear_setid(node, caller)?;
            }
            let count = match write.dirty_pages {
                true => self.overlay.write_accepted(node, offset, data)?,
                false => self.overlay.write(
                    node,
                    offset,
                    data,
                    caller.as_sender_of_write(write.clear_setid),
                )?,
            };
            if write.sync {
                self.overlay.durability.fsync(node, false)?;
            }
            Ok(count as u64)
        };
        let outcome = written(*offset);
        if outcome == Err(Errno::STALE) {
            // Only a larger size can be made known in time for the next append.
            if let Some(&last_byte) = data.last().filter(|_| write.appends && write.through_cache)
                && let Ok(new) = self.overlay.tree.switch_version(node, *offset)
            {
                let outcome = written(new.size);
                let end = outcome.ok().filter(|&count| count > 0).map(|count| new.size + count);
                // A needless store would wait for the writer's page, and then zero its next append.
                let end = end.filter(|_| new.size != *offset);
                let whole_pages = *offset - *offset % rustix::param::page_size() as u64;
                return self.reply_after(write.waiter, call, outcome, move |server| {
                    // The writer may have locked the next page, which holds up the other two calls.
                    if whole_pages > 0 {
                        server.expire(id, 0, whole_pages as i64);
                    }
                    let extend = |end| server.read_ahead.extend(id, end, last_byte);
                    end.map_or(Ok(()), extend).or_log("tell the kernel of a new size");
                    server.expire(id, 0, 0);
                });
            }
            self.give_up_version(node);
        }
        if write.through_cache && outcome != Ok(data.len() as u64) {
            // Recent kernels would go on serving the data of a failed write.
            let (offset, length) = (*offset as i64, data.len() as i64);
            let drop_pages = move |server: &Self| server.expire(id, offset, length);
            return self.reply_after(write.waiter, call, outcome, drop_pages);
        }
        // A READ marks the node before it reads, so one that is not seen here gets the new data.
        if write.outdates_pages && ops::may_have_dirty_pages(&self.overlay.tree, node) {
            let waiter = write.waiter;
            let reply = move |server: &Arc<Self>| server.reply_written(call, waiter, outcome);
            return self.expire_range(id, *offset, data.len(), reply);
        }
        self.reply_written(call, write.waiter, outcome);
    }

    /// A short read tells the kernel of a smaller size, unless the attributes have just expired. It
    /// asks for a larger one when a reader gets to the old end.
    fn take_new_version(&self, node: &Node) -> Result<()> {
        let known = node.state().lower_file().map(LowerFile::size);
        if Some(self.overlay.tree.take_new_version(node)?.size) > known {
            self.expire_attributes(node.id);
        }
        Ok(())
    }

    fn give_up_version(&self, node: &Arc<Node>) {
        self.overlay.tree.give_up_version(node).or_log("drop a lower file that has changed");
        self.expire_attributes(node.id);
    }

    /// Replies to a write once `drop_pages` is done, or seems to wait for the reply.
    fn reply_after(
        self: &Arc<Self>,
        waiter: Waiter,
        call: Call<ReplyWrite>,
        outcome: Result<u64>,
        drop_pages: impl FnOnce(&Self) + Send + 'static,
    ) {
        let (dropping, dropped) = std::sync::mpsc::channel::<()>();
        let (expiring, replying) = (self.clone(), self.clone());
        self.notifying.run(move || {
            drop_pages(&expiring);
            drop(dropping);
        });
        self.pool.run(move || {
            // A last page that was not cached stays locked until the reply, and serves nobody.
            dropped.recv_timeout(Duration::from_millis(100)).unwrap_or_default();
            replying.reply_written(call, waiter, outcome);
        });
    }

    pub fn reply_written(
        self: &Arc<Self>,
        call: Call<ReplyWrite>,
        waiter: Waiter,
        outcome: Result<u64>,
    ) {
        self.counters.written.add(outcome.unwrap_or(0));
        match outcome {
            Ok(count) => self.hold_back(waiter, count, move || {
                call.answer(Ok(count as u32), ReplyWrite::written)
            }),
            Err(error) => call.fail(error),
        }
    }

    /// For a change of attributes, whose copy-up may have added to the backlog.
    pub fn reply_copied(self: &Arc<Self>, waiter: Waiter, reply: impl FnOnce() + Send + 'static) {
        match self.overlay.durability.take_unthrottled_bytes() {
            0 => reply(),
            bytes => self.hold_back(waiter, bytes, reply),
        }
    }

    /// Before an unprivileged caller changes the file's data.
    pub fn clear_setid(&self, node: &Arc<Node>, caller: &Caller) -> Result<()> {
        self.change(|it| it.copy_up(node, Need::Data))?;
        if self.overlay.clear_setid(node, caller)? != 0 {
            self.expire_attributes(node.id);
        }
        Ok(())
    }

    /// Only for `io=passthrough`: otherwise an open needs nothing from the core.
    pub fn open(
        self: &Arc<Self>,
        call: Call<ReplyOpen>,
        flags: i32,
        clear_setid: bool,
        caller: &Caller,
    ) {
        let node = &call.node;
        let opened = || {
            self.overlay.tree.confirm_name(node)?;
            let truncates = flags & libc::O_TRUNC != 0;
            // For a writer the kernel has checked this. For a reader it does so too late.
            if truncates && !opens_for_writing(flags) && self.opens.is_being_executed(node.id) {
                return Err(Errno::TXTBSY);
            }
            // An open that is refused must not have truncated.
            if self.opens.needs_other_node(node, flags) {
                return Err(Errno::STALE);
            }
            if truncates {
                let truncate = SetAttr { size: Some(0), clear_setid, ..SetAttr::default() };
                self.overlay.setattr(node, &truncate, caller)?;
                self.opens.truncated(node.id);
                self.expire_attributes(node.id);
            }
            self.before_synchronous_passthrough(node, flags)?;
            let writer = caller.as_writer(&self.overlay.tree, node);
            let register = |file: &_| self.register(writer, || self.opens.register(file));
            let opened = self.change(|it| self.opens.open(it, node, flags, register))?;
            // Their timeout is shorter from now on.
            if opened.0 == opens::COUNTED_WRITER {
                self.expire_attributes(node.id);
            }
            Ok(opened)
        };
        let opened = opened();
        if matches!(opened, Err(Errno::STALE)) && self.opens.needs_other_node(node, flags) {
            return self.send_to_other_node(call);
        }
        // Pages from before a time of passthrough may be outdated.
        let caching = if ops::was_passed_through(node) { FopenFlags::empty() } else { CACHED };
        call.answer(opened, |reply, (handle, backing)| match backing {
            Some(backing) => backing
                .send(reply, |reply, id| reply.opened_passthrough(handle, FopenFlags::empty(), id)),
            None => reply.opened(handle, caching),
        });
    }

    /// The kernel writes to a backing file as whoever registered it.
    fn register(
        &self,
        writer: Writer,
        open: impl FnOnce() -> io::Result<opens::Backing>,
    ) -> io::Result<opens::Backing> {
        match self.overlay.tree.is_read_only() {
            true => open(),
            false => writer.acts(&self.overlay.tree, || Ok(open()))?,
        }
    }

    /// On ESTALE the kernel looks the path up again, once, and repeats the open.
    fn send_to_other_node(self: &Arc<Self>, call: Call<ReplyOpen>) {
        match self.overlay.hand_over(&call.node) {
            Ok(names) => self.expire_names(names, || call.reply.error(fuser::Errno::ESTALE)),
            Err(error) => call.fail(error),
        }
    }

    /// Passthrough writes with O_DSYNC cannot make the file's copy-up durable, so the open does.
    fn before_synchronous_passthrough(&self, node: &Arc<Node>, flags: i32) -> Result<()> {
        if flags & libc::O_DSYNC == 0 || !opens_for_writing(flags) {
            return Ok(());
        }
        self.overlay.copy_up(node, Need::Data)?;
        self.overlay.durability.fsync(node, false)
    }

    pub fn reply_created(&self, call: Call<ReplyCreate>, flags: i32, outcome: Result<Entry>) {
        let opened = outcome.and_then(|entry| {
            if !self.terms().passthrough {
                return Ok((self.handle_for_new_file(&entry.node, flags), None, entry));
            }
            self.before_synchronous_passthrough(&entry.node, flags)?;
            let creator = Writer(entry.stat.uid);
            let register = |file: &_| self.register(creator, || self.opens.register(file));
            let (handle, backing) = self.opens.open(&self.overlay, &entry.node, flags, register)?;
            Ok((handle, backing, entry))
        });
        let (handle, backing, entry) = match opened {
            Ok(opened) => opened,
            Err(error) => return call.fail(error),
        };
        let reply = call.reply;
        let (attr, timeout) = self.introduce(&entry);
        let generation = generation(&entry.node);
        let flags = if handle == opens::DIRECT { FopenFlags::FOPEN_DIRECT_IO } else { CACHED };
        match backing {
            Some(backing) => {
                backing.send(reply, |reply, id| {
                    reply.created_passthrough(
                        &timeout,
                        &attr,
                        generation,
                        handle,
                        FopenFlags::empty(),
                        id,
                    )
                });
            }
            None => {
                reply.created_with_ttls(&timeout, self.timeout(), &attr, generation, handle, flags)
            }
        }
    }

    /// A file opened only to write cannot be mapped or read, so its pages would serve nobody.
    fn handle_for_new_file(&self, node: &Node, flags: i32) -> FileHandle {
        if self.terms().direct_create && flags & libc::O_ACCMODE == libc::O_WRONLY {
            return opens::DIRECT;
        }
        ops::wrote_through_cache(node);
        opens::UNCOUNTED
    }
}
