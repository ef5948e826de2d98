//! One handler for each request. Each translates it, calls the core and replies.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::*;
use layer::format::names::CAPABILITY;

use super::convert::{self, NO_GENERATION, caller};
use super::counters::Op;
use super::data::{Write, need_of_open};
use super::serve::{Call, Route};
use super::{Root, Shared, negotiate, opens};
use crate::ops::{self, Location, Need, NewEntry, RenameMode, SetAttr};
use crate::options::Feature;
use crate::sys::{self, FileType, NAME_MAX, Result, XattrFlags};
use crate::upper::FileSpec;

pub struct Adapter(pub Arc<Shared>);

/// Binds the value of a `Result`, or fails the call with its error and returns.
macro_rules! or_fail {
    ($call:ident, $outcome:expr) => {
        match $outcome {
            Ok(value) => value,
            Err(error) => return $call.fail(error),
        }
    };
}

fn new_entry(kind: FileType, mode: u32, umask: u32, owner: Owner) -> NewEntry<'static> {
    let owner = sys::process::Owner { uid: owner.uid, gid: owner.gid };
    let spec = FileSpec { kind, perm: mode & 0o7777, owner, rdev: 0, target: OsStr::new("") };
    NewEntry { spec, umask }
}

fn reply_xattr(call: Call<ReplyXattr>, size: u32, outcome: Result<Vec<u8>>) {
    call.answer(outcome, |reply, value| match value.len() {
        length if size == 0 => reply.size(length as u32),
        length if length > size as usize => reply.error(Errno::ERANGE),
        _ => reply.data(&value),
    });
}

impl Adapter {
    fn add(
        &self,
        op: Op,
        request: &Request,
        parent: INodeNo,
        name: &OsStr,
        new: &NewEntry<'_>,
        reply: ReplyEntry,
    ) {
        self.0.serve(op, request, parent, reply, |server, call| {
            let created = server
                .change(|it| call.attempt.create(it, Location { parent: &call.node, name }, new));
            server.reply_entry(call, created);
        });
    }

    fn sync(&self, op: Op, request: &Request, id: INodeNo, data_only: bool, reply: ReplyEmpty) {
        self.0.serve(op, request, id, reply, |server, call| {
            if ops::was_passed_through(&call.node) {
                server.expire_attributes(call.node.id);
            }
            let route = Route::by(server.overlay.durability.fsync_may_wait());
            server.run(route, move |server| {
                let synced = server.overlay.durability.fsync(&call.node, data_only);
                call.finish(synced);
            });
        });
    }
}

// The signatures are fuser's, one argument a line when formatted.
#[rustfmt::skip]
impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let terms = negotiate::negotiate(&self.0.overlay, config);
        self.0.terms.get_or_init(|| terms);
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> std::result::Result<(), Errno> {
        self.0.held.interrupt(request)
    }

    fn lookup(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.0.serve(Op::Lookup, request, parent, reply, |server, call| {
            if server.root.is_above(parent) {
                return server.look_up_above_root(call, name);
            }
            match server.overlay.tree.lookup(&call.node, name).transpose() {
                Some(outcome) => server.reply_entry(call, outcome),
                // Unlike ENOENT, node 0 is cached.
                None => call.reply.entry(server.timeout(), &convert::bare_attr(0, FileType::Unknown), NO_GENERATION),
            }
        });
    }

    fn forget(&self, _: &Request, id: INodeNo, count: u64) {
        self.0.serve_without_node(Op::Forget, || self.0.forget(id.0, count));
    }

    fn batch_forget(&self, _: &Request, nodes: &[Forget]) {
        self.0.serve_without_node(Op::Forget, || {
            for node in nodes {
                self.0.forget(node.ino().0, node.nlookup());
            }
        });
    }

    fn getattr(&self, request: &Request, id: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        self.0.serve(Op::Getattr, request, id, reply, |server, call| {
            let stat = server.overlay.tree.getattr_of_version(&call.node);
            server.reply_attr(call, stat);
        });
    }

    fn statx(
        &self, request: &Request, id: INodeNo, _: Option<FileHandle>, _: u32, _: StatxMask,
        reply: ReplyStatx,
    ) {
        if !self.0.overlay.options.allows(Feature::Statx) {
            return reply.error(self.0.decline(Op::Other));
        }
        self.0.serve(Op::Getattr, request, id, reply, |server, call| {
            let stat = server.overlay.tree.getattr_of_version(&call.node);
            server.reply_statx(call, stat);
        });
    }

    fn setattr(
        &self, request: &Request, id: INodeNo, perm: Option<u32>, uid: Option<u32>,
        gid: Option<u32>, size: Option<u64>, atime: Option<TimeOrNow>, mtime: Option<TimeOrNow>,
        ctime: Option<SystemTime>, _: Option<FileHandle>, _: Option<SystemTime>,
        _: Option<SystemTime>, _: Option<SystemTime>, _: Option<BsdFileFlags>, clear_setid: bool,
        reply: ReplyAttr,
    ) {
        let [atime, mtime] = [atime, mtime].map(|time| time.map(convert::time_or_now));
        let (change, caller) = (SetAttr { perm, uid, gid, size, atime, mtime, clear_setid }, caller(request));
        // The writeback cache sends the times after an unlink, which is no reason to copy up.
        let only_times = ctime.is_some() && mtime.is_some() && change == SetAttr { mtime, ..SetAttr::default() };
        let waiter = self.0.waiter(request);
        self.0.serve(Op::Setattr, request, id, reply, |server, call| {
            let server = if size.is_some() { server.after_last_store_to(&call.node) } else { server };
            let (overlay, node) = (&server.overlay, &call.node);
            if size.is_some() && ops::may_have_dirty_pages(&overlay.tree, node) {
                server.dirty_pages.suspect(node.id);
            }
            // A page that arrived later would move the mtime again. The writeback cache sees to that itself.
            let sets_mtime = mtime.is_some() && size.is_none() && !overlay.options.writeback_cache;
            let dirty = Some(node).filter(|node| sets_mtime && ops::may_have_dirty_pages(&overlay.tree, node));
            let route = Route::by(overlay.copy_up_may_stall(node, change.need())).after_flush_of(dirty);
            server.run(route, move |server| {
                let current = only_times.then(|| server.overlay.tree.getattr(&call.node).ok()).flatten();
                let outcome = match current {
                    Some(stat) if Some(stat.mtime) == mtime && !call.node.is_upper() => Ok(stat),
                    _ => server.change(|it| it.setattr(&call.node, &change, &caller)),
                };
                if size.is_some() && server.terms().passthrough {
                    server.opens.truncated(call.node.id);
                }
                let replying = server.clone();
                server.reply_copied(waiter, move || replying.reply_attr(call, outcome));
            });
        });
    }

    fn readlink(&self, request: &Request, id: INodeNo, reply: ReplyData) {
        self.0.serve(Op::Readlink, request, id, reply, |server, call| {
            let target = ops::read_link(&server.overlay.tree, &call.node);
            call.answer(target, |reply, target| reply.data(target.as_bytes()));
        });
    }

    fn mknod(
        &self, request: &Request, parent: INodeNo, name: &OsStr, mode: u32, umask: u32, rdev: u32,
        owner: Owner, reply: ReplyEntry,
    ) {
        let mut new = new_entry(FileType::from_raw_mode(mode), mode, umask, owner);
        new.spec.rdev = convert::device_from_wire(rdev);
        self.add(Op::Mknod, request, parent, name, &new, reply);
    }

    fn mkdir(
        &self, request: &Request, parent: INodeNo, name: &OsStr, mode: u32, umask: u32, owner: Owner,
        reply: ReplyEntry,
    ) {
        self.add(Op::Mkdir, request, parent, name, &new_entry(FileType::Directory, mode, umask, owner), reply);
    }

    fn symlink(
        &self, request: &Request, parent: INodeNo, name: &OsStr, target: &Path, owner: Owner,
        reply: ReplyEntry,
    ) {
        let mut new = new_entry(FileType::Symlink, 0o777, 0, owner);
        new.spec.target = target.as_os_str();
        self.add(Op::Symlink, request, parent, name, &new, reply);
    }

    fn create(
        &self, request: &Request, parent: INodeNo, name: &OsStr, mode: u32, umask: u32, flags: i32,
        _: bool, owner: Owner, reply: ReplyCreate,
    ) {
        self.0.serve(Op::Create, request, parent, reply, |server, call| {
            let new = new_entry(FileType::RegularFile, mode, umask, owner);
            let created = server.change(|it| call.attempt.create(it, Location { parent: &call.node, name }, &new));
            server.reply_created(call, flags, created);
        });
    }

    fn tmpfile(
        &self, request: &Request, parent: INodeNo, mode: u32, umask: u32, flags: i32, _: bool,
        owner: Owner, reply: ReplyCreate,
    ) {
        self.0.serve(Op::Tmpfile, request, parent, reply, |server, call| {
            let new = new_entry(FileType::RegularFile, mode, umask, owner);
            let created = server.change(|it| it.tmpfile(&call.node, &new));
            server.reply_created(call, flags, created);
        });
    }

    fn unlink(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.0.serve(Op::Unlink, request, parent, reply, |server, call| {
            let removed = server.change(|it| call.attempt.unlink(it, Location { parent: &call.node, name }));
            call.finish(removed);
        });
    }

    fn rmdir(&self, request: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.0.serve(Op::Rmdir, request, parent, reply, |server, call| {
            let removed = server.change(|it| call.attempt.rmdir(it, Location { parent: &call.node, name }));
            call.finish(removed);
        });
    }

    fn rename(
        &self, request: &Request, parent: INodeNo, name: &OsStr, new_parent: INodeNo, new_name: &OsStr,
        flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty,
    ) {
        self.0.serve(Op::Rename, request, parent, reply, |server, call| {
            let overlay = &server.overlay;
            let new_parent = or_fail!(call, overlay.tree.node(Root::node_id(new_parent)));
            let mode = match flags.bits() {
                0 => RenameMode::Replace,
                libc::RENAME_NOREPLACE => RenameMode::NoReplace,
                libc::RENAME_EXCHANGE => RenameMode::Exchange,
                _ => return call.fail(sys::Errno::INVAL),
            };
            let (from, to) = (Location { parent: &call.node, name }, Location { parent: &new_parent, name: new_name });
            [from, to].into_iter().for_each(|at| overlay.tree.wake(at.parent, at.name));
            let known = [from.known(), to.known()];
            let replacement = known[0].as_ref().filter(|file| {
                known[1].is_some() && overlay.durability.replace_may_wait(file) && ops::is_worth_flushing(overlay, file)
            });
            let route = Route::by(overlay.rename_may_stall(from, to)).after_flush_of(replacement);
            // Their cached listings name the old parent as `..`.
            let moved_dirs = known.iter().flatten().filter(|node| node.is_dir() && call.node.id != new_parent.id);
            let moved_dirs = moved_dirs.map(|dir| dir.id).collect();
            let (name, new_name) = (name.to_owned(), new_name.to_owned());
            server.run(route, move |server| {
                let from = Location { parent: &call.node, name: &name };
                let to = Location { parent: &new_parent, name: &new_name };
                let outcome = server.change(|it| call.attempt.rename(it, from, to, mode));
                server.expire_listings(moved_dirs, move || call.finish(outcome));
            });
        });
    }

    fn link(&self, request: &Request, id: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        self.0.serve(Op::Link, request, id, reply, |server, call| {
            let (parent, name) = (or_fail!(call, server.overlay.tree.node(Root::node_id(parent))), name.to_owned());
            let route = Route::by(server.overlay.copy_up_may_stall(&call.node, Need::Name));
            server.run(route, move |server| {
                let linked = server.change(|it| call.attempt.link(it, &call.node, Location { parent: &parent, name: &name }));
                server.reply_entry(call, linked);
            });
        });
    }

    fn open(&self, request: &Request, id: INodeNo, flags: OpenFlags, clear_setid: bool, reply: ReplyOpen) {
        if self.0.terms().no_open {
            return reply.error(self.0.decline(Op::Open));
        }
        if !self.0.terms().passthrough {
            return self.0.serve(Op::Open, request, id, reply, |server, call| {
                let confirmed = server.overlay.tree.confirm_name(&call.node);
                call.answer(confirmed, |reply, ()| reply.opened(opens::UNCOUNTED, FopenFlags::FOPEN_KEEP_CACHE));
            });
        }
        let caller = caller(request);
        self.0.serve(Op::Open, request, id, reply, |server, call| {
            let may_stall = flags.0 & libc::O_DSYNC != 0
                || need_of_open(flags.0).is_some_and(|need| server.overlay.copy_up_may_stall(&call.node, need));
            server.run(Route::by(may_stall), move |server| server.open(call, flags.0, clear_setid, &caller));
        });
    }

    fn release(
        &self, request: &Request, id: INodeNo, handle: FileHandle, _: OpenFlags, _: Option<LockOwner>,
        _: bool, reply: ReplyEmpty,
    ) {
        self.0.serve_without_node(Op::Release, || {
            let attempt = self.0.attempts.begin(request.request_id().0);
            if let Ok(attempt) = &attempt && opens::is_counted(handle) {
                attempt.at_most_once(|| self.0.opens.release(&self.0.overlay, id.0, handle));
            }
            if handle == opens::COUNTED_WRITER {
                self.0.expire_attributes(id.0);
            }
            reply.ok();
        });
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(self.0.decline(Op::Flush));
    }

    fn read(
        &self, request: &Request, id: INodeNo, _: FileHandle, offset: u64, size: u32, _: OpenFlags,
        _: Option<LockOwner>, reply: ReplyData,
    ) {
        self.0.serve(Op::Read, request, id, reply, |mut server, call| {
            let is_first = ops::begin_read(&call.node);
            or_fail!(call, server.read_ahead.cancel_store(&call.node));
            if is_first && offset == 0 && server.terms().read_ahead {
                server = server.without_lock(|shared| shared.read_ahead_of(&call.node));
            }
            server.read(call, offset, size, is_first);
        });
    }

    fn write(
        &self, request: &Request, id: INodeNo, handle: FileHandle, offset: u64, data: &[u8],
        how: WriteFlags, flags: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        let dirty_pages = how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let write = Write {
            offset,
            caller: caller(request),
            waiter: self.0.waiter(request),
            clear_setid: how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID),
            sync: handle == opens::DIRECT && flags.0 & libc::O_DSYNC != 0 && !dirty_pages,
            through_cache: handle != opens::DIRECT && !dirty_pages,
            outdates_pages: handle == opens::DIRECT && !dirty_pages && !self.0.terms().coherent_direct_writes,
            dirty_pages,
            appends: flags.0 & libc::O_APPEND != 0,
        };
        self.0.serve(Op::Write, request, id, reply, |server, mut call| {
            if dirty_pages {
                call.keep_until_answered(server.dirty_pages.write_begins(call.node.id));
            }
            if handle != opens::DIRECT {
                ops::wrote_through_cache(&call.node);
            }
            let is_direct = handle == opens::DIRECT && !dirty_pages;
            let _direct_write = is_direct.then(|| server.read_ahead.direct_write_begins());
            let server = if is_direct { server.after_store_to(&call.node) } else { server };
            let route = match write.outdates_pages && ops::may_have_dirty_pages(&server.overlay.tree, &call.node) {
                true => Route::AfterFlushOfRange(call.node.id, offset, data.len()),
                false => Route::by(write.sync || server.overlay.copy_up_may_stall(&call.node, Need::Data)),
            };
            // Only a write that leaves this thread needs its data copied.
            if matches!(route, Route::Here) {
                return server.write(call, &write, data);
            }
            let data = data.to_vec();
            let server = if is_direct { server.after_last_store_to(&call.node) } else { server };
            server.run(route, move |server| server.write(call, &write, &data));
        });
    }

    fn fsync(&self, request: &Request, id: INodeNo, _: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.sync(Op::Fsync, request, id, data_only, reply);
    }

    fn fsyncdir(&self, request: &Request, id: INodeNo, _: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.sync(Op::Fsyncdir, request, id, data_only, reply);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        if self.0.terms().no_opendir {
            return reply.error(self.0.decline(Op::Opendir));
        }
        let caching = match self.0.overlay.options.expects_lower_changes() {
            true => FopenFlags::empty(),
            false => FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_CACHE_DIR,
        };
        self.0.serve_without_node(Op::Opendir, || reply.opened(opens::UNCOUNTED, caching));
    }

    fn releasedir(&self, _: &Request, _: INodeNo, _: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.0.serve_without_node(Op::Releasedir, || reply.ok());
    }

    fn readdir(&self, request: &Request, id: INodeNo, _: FileHandle, cookie: u64, reply: ReplyDirectory) {
        self.0.serve(Op::Readdir, request, id, reply, |server, mut call| {
            let listed = server.readdir(&call.node, cookie, &mut call.reply);
            call.answer(listed, |reply, ()| reply.ok());
        });
    }

    fn readdirplus(&self, request: &Request, id: INodeNo, _: FileHandle, cookie: u64, reply: ReplyDirectoryPlus) {
        self.0.serve(Op::Readdirplus, request, id, reply, |server, mut call| {
            let listed = server.readdirplus(&call.node, cookie, &mut call.reply);
            call.answer(listed, |reply, ()| reply.ok());
        });
    }

    fn statfs(&self, request: &Request, id: INodeNo, reply: ReplyStatfs) {
        self.0.serve(Op::Statfs, request, id, reply, |server, call| {
            server.dirty_pages.statfs_arrived(&server.readers);
            call.answer(ops::statfs(&server.overlay), |reply, top| reply.statfs(
                top.f_blocks, top.f_bfree, top.f_bavail, top.f_files, top.f_ffree, top.f_bsize as u32,
                top.f_namemax.min(NAME_MAX as u64) as u32, top.f_frsize as u32,
            ));
        });
    }

    fn getxattr(&self, request: &Request, id: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        if !self.0.overlay.options.xattrs {
            return reply.error(self.0.decline(Op::Getxattr));
        }
        self.0.serve(Op::Getxattr, request, id, reply, |server, call| {
            // This is the only sign of a write before the kernel fills a page with it.
            let server = if name == CAPABILITY { server.after_last_store_to(&call.node) } else { server };
            let value = server.overlay.get_xattr(&call.node, name);
            reply_xattr(call, size, value);
        });
    }

    fn listxattr(&self, request: &Request, id: INodeNo, size: u32, reply: ReplyXattr) {
        self.0.serve(Op::Listxattr, request, id, reply, |server, call| {
            let names = server.overlay.list_xattrs(&call.node, &caller(request));
            let packed = names.map(|names| names.iter().flat_map(|name| [name.as_bytes(), b"\0"].concat()).collect());
            reply_xattr(call, size, packed);
        });
    }

    fn setxattr(
        &self, request: &Request, id: INodeNo, name: &OsStr, value: &[u8], flags: i32, _: u32,
        reply: ReplyEmpty,
    ) {
        let (name, value, caller) = (name.to_owned(), value.to_vec(), caller(request));
        let flags = XattrFlags::from_bits_retain(flags as u32);
        let waiter = self.0.waiter(request);
        self.0.serve(Op::Setxattr, request, id, reply, |server, call| {
            let (overlay, node) = (&server.overlay, &call.node);
            // A page that arrived later would take the capability away again.
            let dirty = Some(node).filter(|node| name == CAPABILITY && ops::may_have_dirty_pages(&overlay.tree, node));
            let route = Route::by(overlay.copy_up_may_stall(node, Need::Attributes)).after_flush_of(dirty);
            server.run(route, move |server| {
                let outcome = server.change(|it| call.attempt.set_xattr(it, &call.node, (&name, &value), flags, &caller));
                server.reply_copied(waiter, move || call.finish(outcome));
            });
        });
    }

    fn removexattr(&self, request: &Request, id: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let name = name.to_owned();
        let waiter = self.0.waiter(request);
        self.0.serve(Op::Removexattr, request, id, reply, |server, call| {
            let route = Route::by(server.overlay.copy_up_may_stall(&call.node, Need::Attributes));
            server.run(route, move |server| {
                let outcome = server.change(|it| call.attempt.remove_xattr(it, &call.node, &name));
                server.reply_copied(waiter, move || call.finish(outcome));
            });
        });
    }

    fn fallocate(
        &self, request: &Request, id: INodeNo, _: FileHandle, offset: u64, length: u64, mode: i32,
        reply: ReplyEmpty,
    ) {
        let caller = caller(request);
        self.0.serve(Op::Fallocate, request, id, reply, |server, call| server.after_last_store_to(&call.node).run(Route::Pool, move |server| {
            if ops::loses_setid(&server.overlay.tree, &call.node, &caller) {
                or_fail!(call, server.clear_setid(&call.node, &caller));
            }
            let writer = caller.as_writer(&server.overlay.tree, &call.node);
            let outcome = server.change(|it| it.fallocate(&call.node, mode as u32, offset, length, writer));
            call.finish(outcome);
        }));
    }

    fn lseek(&self, request: &Request, id: INodeNo, _: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        self.0.serve(Op::Lseek, request, id, reply, |server, call| {
            let offset = or_fail!(call, offset.try_into().map_err(|_| sys::Errno::NXIO));
            let overlay = &server.overlay;
            // What looks like a hole, or like the end, may be data in a dirty page.
            let dirty = Some(&call.node).filter(|node| {
                ops::may_have_unseen_pages(overlay, node)
                    && (overlay.options.writeback_cache || ops::has_holes(&overlay.tree, node) != Ok(false))
            });
            let route = Route::Here.after_flush_of(dirty);
            server.run(route, move |server| {
                let found = ops::seek(&server.overlay.tree, &call.node, offset, whence);
                call.answer(found, |reply, found| reply.offset(found as i64));
            });
        });
    }

    fn copy_file_range(
        &self, request: &Request, from: INodeNo, _: FileHandle, from_offset: u64, to: INodeNo,
        _: FileHandle, to_offset: u64, length: u64, _: CopyFileRangeFlags, reply: ReplyWrite,
    ) {
        let caller = caller(request);
        let waiter = self.0.waiter(request);
        self.0.serve(Op::CopyFileRange, request, to, reply, |server, call| {
            let server = server.after_last_store_to(&call.node);
            let from = or_fail!(call, server.overlay.tree.node(from.0));
            let route = Route::by(length > 1 << 20 || server.overlay.copy_up_may_stall(&call.node, Need::Data));
            server.run(route, move |server| {
                if ops::loses_setid(&server.overlay.tree, &call.node, &caller) {
                    or_fail!(call, server.clear_setid(&call.node, &caller));
                }
                let writer = caller.as_writer(&server.overlay.tree, &call.node);
                let copied = server.change(|it| it.copy_file_range((&from, from_offset), (&call.node, to_offset), length, writer));
                server.reply_written(call, waiter, copied);
            });
        });
    }

    fn ioctl(
        &self, request: &Request, id: INodeNo, _: FileHandle, _: IoctlFlags, command: u32, input: &[u8],
        room: u32, reply: ReplyIoctl,
    ) {
        self.0.serve(Op::Other, request, id, reply, |server, call| super::ioctl::serve(server, call, command, input, room));
    }

    fn poll(
        &self, _: &Request, _: INodeNo, _: FileHandle, _: PollNotifier, _: PollEvents, _: PollFlags,
        reply: ReplyPoll,
    ) {
        reply.error(self.0.decline(Op::Other));
    }
}
