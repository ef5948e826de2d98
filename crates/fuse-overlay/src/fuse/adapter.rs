//! One handler for each request: find the nodes, call the core, reply.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::*;

use super::convert::{self, GENERATION, caller, errno, reply_empty};
use super::counters::Op;
use super::data::{Write, need_of_open};
use super::{Shared, negotiate, opens};
use crate::format::names::CAPABILITY;
use crate::node::Node;
use crate::ops::{Location, Need, NewEntry, RenameMode, SetAttr};
use crate::sys::{self, FileType, NAME_MAX, Result, XattrFlags};
use crate::upper::Blueprint;

pub struct Adapter(pub Arc<Shared>);

/// Binds the value of a `Result`, or replies with its error and returns.
macro_rules! or_reply {
    ($reply:ident, $outcome:expr) => {
        match $outcome {
            Ok(value) => value,
            Err(error) => return $reply.error(errno(error)),
        }
    };
}

fn new_entry(kind: FileType, mode: u32, umask: u32, owner: Owner) -> NewEntry<'static> {
    let owner = sys::process::Owner { uid: owner.uid, gid: owner.gid };
    let plan = Blueprint { kind, perm: mode & 0o7777, owner, rdev: 0, target: OsStr::new("") };
    NewEntry { plan, umask }
}

fn reply_xattr(reply: ReplyXattr, size: u32, outcome: Result<Vec<u8>>) {
    match or_reply!(reply, outcome) {
        value if size == 0 => reply.size(value.len() as u32),
        value if value.len() > size as usize => reply.error(Errno::ERANGE),
        value => reply.data(&value),
    }
}

impl Adapter {
    /// Counts the request, and finds the node that it is about.
    fn begin(&self, op: Op, id: INodeNo) -> Result<Arc<Node>> {
        self.0.counters.count(op);
        // These dirty one more inode without a write, so nothing else would bound the tracker.
        if matches!(op, Op::Create | Op::Mknod | Op::Mkdir | Op::Setattr | Op::Setxattr) {
            self.0.wait_for_tracker();
        }
        self.node(id)
    }

    fn node(&self, id: INodeNo) -> Result<Arc<Node>> {
        self.0.overlay.table.get(id.0)
    }

    /// Runs `job` on the request's node, here and now.
    fn with<T>(&self, op: Op, id: INodeNo, job: impl FnOnce(&Arc<Node>) -> Result<T>) -> Result<T> {
        let _entered = self.0.overlay.enter();
        job(&self.begin(op, id)?)
    }

    /// Runs `job` here, or on the pool if it may wait for the disk.
    fn run(&self, may_stall: bool, job: impl FnOnce(&Arc<Shared>) + Send + 'static) {
        let enter_and_run = |shared: &Arc<Shared>| {
            let _entered = shared.overlay.enter();
            job(shared);
        };
        if !may_stall {
            return enter_and_run(&self.0);
        }
        let shared = self.0.clone();
        self.0.pool.run(move || enter_and_run(&shared));
    }

    /// Like [`Self::run`], once the pages that may be dirty in the kernel's cache of `file` are here.
    fn run_flushed(
        &self,
        file: Option<Arc<Node>>,
        may_stall: bool,
        job: impl FnOnce(&Arc<Shared>) + Send + 'static,
    ) {
        let Some(file) = file else { return self.run(may_stall, job) };
        // Before entering: the writes that this waits for have to enter too.
        self.0.expire_pages(file.id, move |shared| {
            let _entered = shared.overlay.enter();
            job(shared);
        });
    }

    fn may_stall(&self, node: &Node, need: Need) -> bool {
        self.0.overlay.copy_up_may_stall(node, need)
    }

    fn add(&self, op: Op, parent: INodeNo, name: &OsStr, new: &NewEntry<'_>, reply: ReplyEntry) {
        let created = self.with(op, parent, |parent| self.0.overlay.create(parent, name, new));
        self.0.reply_entry(reply, created);
    }

    fn sync(&self, op: Op, id: INodeNo, data_only: bool, reply: ReplyEmpty) {
        let node = or_reply!(reply, self.begin(op, id));
        if node.state().passed_through {
            self.0.expire_attributes(node.id);
        }
        self.run(!self.0.overlay.options.volatile, move |shared| {
            reply_empty(reply, shared.overlay.fsync(&node, data_only));
        });
    }

    /// ENOSYS tells the kernel to manage without this kind of request from now on.
    fn decline(&self, op: Op) -> Errno {
        self.0.counters.count(op);
        Errno::ENOSYS
    }
}

// The signatures are fuser's, one argument a line when formatted.
#[rustfmt::skip]
impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        self.0.terms.get_or_init(|| negotiate::negotiate(&self.0.overlay, config));
        Ok(())
    }

    fn interrupt(&self, _: &Request, _: RequestId) -> std::result::Result<(), Errno> {
        Err(self.decline(Op::Other))
    }

    fn lookup(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let _linger = self.0.lingering.afterwards();
        match self.with(Op::Lookup, parent, |dir| self.0.overlay.lookup(dir, name)).transpose() {
            Some(outcome) => self.0.reply_entry(reply, outcome),
            // Unlike ENOENT, node 0 is cached.
            None => reply.entry(self.0.timeout(), &convert::bare_attr(0, FileType::Unknown), GENERATION),
        }
    }

    fn forget(&self, _: &Request, id: INodeNo, count: u64) {
        let _linger = self.0.lingering.afterwards();
        self.0.counters.count(Op::Forget);
        self.0.overlay.table.forget(id.0, count);
    }

    fn batch_forget(&self, _: &Request, nodes: &[Forget]) {
        let _linger = self.0.lingering.afterwards();
        self.0.counters.count(Op::Forget);
        for node in nodes {
            self.0.overlay.table.forget(node.ino().0, node.nlookup());
        }
    }

    fn getattr(&self, _: &Request, id: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        let _linger = self.0.lingering.afterwards();
        let _entered = self.0.overlay.enter();
        let node = or_reply!(reply, self.begin(Op::Getattr, id));
        self.0.reply_attr(reply, &node, self.0.overlay.getattr(&node));
    }

    fn statx(
        &self, _: &Request, _: INodeNo, _: Option<FileHandle>, _: u32, _: StatxMask,
        reply: ReplyStatx,
    ) {
        reply.error(self.decline(Op::Other));
    }

    fn setattr(
        &self, request: &Request, id: INodeNo, perm: Option<u32>, uid: Option<u32>,
        gid: Option<u32>, size: Option<u64>, atime: Option<TimeOrNow>, mtime: Option<TimeOrNow>,
        ctime: Option<SystemTime>, _: Option<FileHandle>, _: Option<SystemTime>,
        _: Option<SystemTime>, _: Option<SystemTime>, _: Option<BsdFileFlags>, clear_setid: bool,
        reply: ReplyAttr,
    ) {
        let _linger = self.0.lingering.afterwards();
        let (node, caller) = (or_reply!(reply, self.begin(Op::Setattr, id)), caller(request));
        let [atime, mtime] = [atime, mtime].map(|time| time.map(convert::time_or_now));
        let change = SetAttr { perm, uid, gid, size, atime, mtime, clear_setid };
        // The writeback cache sends the times after an unlink, which is no reason to copy up.
        let only_times = ctime.is_some() && mtime.is_some() && change == SetAttr { mtime, ..SetAttr::default() };
        // A page that arrived later would move the mtime again. The writeback cache sees to that itself.
        let dated = mtime.is_some() && size.is_none() && !self.0.overlay.options.writeback_cache
            && self.0.may_have_dirty_pages(&node);
        self.run_flushed(dated.then(|| node.clone()), self.may_stall(&node, change.need()), move |shared| {
            let current = only_times.then(|| shared.overlay.getattr(&node).ok()).flatten();
            let outcome = match current {
                Some(stat) if Some(stat.mtime) == mtime && !node.is_upper() => Ok(stat),
                _ => shared.overlay.setattr(&node, &change, &caller),
            };
            let replying = shared.clone();
            shared.reply_copied(move || replying.reply_attr(reply, &node, outcome));
        });
    }

    fn readlink(&self, _: &Request, id: INodeNo, reply: ReplyData) {
        let _linger = self.0.lingering.afterwards();
        let target = or_reply!(reply, self.with(Op::Readlink, id, |node| self.0.overlay.read_link(node)));
        reply.data(target.as_bytes());
    }

    fn mknod(
        &self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, umask: u32, rdev: u32,
        owner: Owner, reply: ReplyEntry,
    ) {
        let _linger = self.0.lingering.afterwards();
        let mut new = new_entry(FileType::from_raw_mode(mode), mode, umask, owner);
        new.plan.rdev = convert::device_from_wire(rdev);
        self.add(Op::Mknod, parent, name, &new, reply);
    }

    fn mkdir(
        &self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, umask: u32, owner: Owner,
        reply: ReplyEntry,
    ) {
        let _linger = self.0.lingering.afterwards();
        self.add(Op::Mkdir, parent, name, &new_entry(FileType::Directory, mode, umask, owner), reply);
    }

    fn symlink(
        &self, _: &Request, parent: INodeNo, name: &OsStr, target: &Path, owner: Owner,
        reply: ReplyEntry,
    ) {
        let _linger = self.0.lingering.afterwards();
        let mut new = new_entry(FileType::Symlink, 0o777, 0, owner);
        new.plan.target = target.as_os_str();
        self.add(Op::Symlink, parent, name, &new, reply);
    }

    fn create(
        &self, _: &Request, parent: INodeNo, name: &OsStr, mode: u32, umask: u32, flags: i32,
        _: bool, owner: Owner, reply: ReplyCreate,
    ) {
        let _linger = self.0.lingering.afterwards();
        let new = new_entry(FileType::RegularFile, mode, umask, owner);
        let _entered = self.0.overlay.enter();
        let created = self.begin(Op::Create, parent).and_then(|dir| self.0.overlay.create(&dir, name, &new));
        self.0.reply_created(reply, flags, created);
    }

    fn tmpfile(
        &self, _: &Request, parent: INodeNo, mode: u32, umask: u32, flags: i32, _: bool,
        owner: Owner, reply: ReplyCreate,
    ) {
        let new = new_entry(FileType::RegularFile, mode, umask, owner);
        let _entered = self.0.overlay.enter();
        let created = self.begin(Op::Tmpfile, parent).and_then(|dir| self.0.overlay.tmpfile(&dir, &new));
        self.0.reply_created(reply, flags, created);
    }

    fn unlink(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _linger = self.0.lingering.afterwards();
        reply_empty(reply, self.with(Op::Unlink, parent, |dir| self.0.overlay.unlink(dir, name)));
    }

    fn rmdir(&self, _: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let _linger = self.0.lingering.afterwards();
        reply_empty(reply, self.with(Op::Rmdir, parent, |dir| self.0.overlay.rmdir(dir, name)));
    }

    fn rename(
        &self, _: &Request, parent: INodeNo, name: &OsStr, new_parent: INodeNo, new_name: &OsStr,
        flags: RenameFlags, _: Option<Owner>, reply: ReplyEmpty,
    ) {
        let _linger = self.0.lingering.afterwards();
        let parent = or_reply!(reply, self.begin(Op::Rename, parent));
        let new_parent = or_reply!(reply, self.node(new_parent));
        let mode = match flags.bits() {
            0 => RenameMode::Replace,
            libc::RENAME_NOREPLACE => RenameMode::NoReplace,
            libc::RENAME_EXCHANGE => RenameMode::Exchange,
            _ => return reply.error(Errno::EINVAL),
        };
        let (from, to) = (Location { parent: &parent, name }, Location { parent: &new_parent, name: new_name });
        let (may_stall, known) = (self.0.overlay.rename_may_stall(from, to), [from.known(), to.known()]);
        let replaces = known[1].is_some() && !self.0.overlay.options.volatile;
        let replacement = known[0].clone().filter(|file| replaces && self.0.is_worth_flushing(file));
        // Their cached listings name the old parent as `..`.
        let moved_dirs = known.iter().flatten().filter(|node| node.is_dir() && parent.id != new_parent.id);
        let moved_dirs = moved_dirs.map(|dir| dir.id).collect();
        let (name, new_name) = (name.to_owned(), new_name.to_owned());
        self.run_flushed(replacement, may_stall, move |shared| {
            let from = Location { parent: &parent, name: &name };
            let to = Location { parent: &new_parent, name: &new_name };
            let outcome = shared.overlay.rename(from, to, mode);
            shared.expire_listings(moved_dirs, move || reply_empty(reply, outcome));
        });
    }

    fn link(&self, _: &Request, id: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let _linger = self.0.lingering.afterwards();
        let node = or_reply!(reply, self.begin(Op::Link, id));
        let (parent, name) = (or_reply!(reply, self.node(parent)), name.to_owned());
        self.run(self.may_stall(&node, Need::Name), move |shared| {
            shared.reply_entry(reply, shared.overlay.link(&node, &parent, &name));
        });
    }

    fn open(&self, request: &Request, id: INodeNo, flags: OpenFlags, clear_setid: bool, reply: ReplyOpen) {
        let _linger = self.0.lingering.afterwards();
        if self.0.terms().no_open {
            return reply.error(self.decline(Op::Open));
        }
        let (node, caller) = (or_reply!(reply, self.begin(Op::Open, id)), caller(request));
        if !self.0.terms().passthrough {
            return reply.opened(opens::UNCOUNTED, FopenFlags::FOPEN_KEEP_CACHE);
        }
        let may_stall = flags.0 & libc::O_DSYNC != 0
            || need_of_open(flags.0).is_some_and(|need| self.may_stall(&node, need));
        self.run(may_stall, move |shared| shared.open(&node, flags.0, clear_setid, &caller, reply));
    }

    fn release(
        &self, _: &Request, id: INodeNo, handle: FileHandle, _: OpenFlags, _: Option<LockOwner>,
        _: bool, reply: ReplyEmpty,
    ) {
        let _linger = self.0.lingering.afterwards();
        self.0.counters.count(Op::Release);
        self.0.opens.release(&self.0.overlay, id.0, handle);
        if handle == opens::COUNTED_WRITER {
            self.0.expire_attributes(id.0);
        }
        reply.ok();
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.error(self.decline(Op::Flush));
    }

    fn read(
        &self, _: &Request, id: INodeNo, _: FileHandle, offset: u64, size: u32, _: OpenFlags,
        _: Option<LockOwner>, reply: ReplyData,
    ) {
        let _linger = self.0.lingering.afterwards();
        let _entered = self.0.overlay.enter();
        let node = or_reply!(reply, self.begin(Op::Read, id));
        self.0.read(&node, offset, size, reply);
    }

    fn write(
        &self, request: &Request, id: INodeNo, handle: FileHandle, offset: u64, data: &[u8],
        how: WriteFlags, flags: OpenFlags, _: Option<LockOwner>, reply: ReplyWrite,
    ) {
        let _linger = self.0.lingering.afterwards();
        let dirty_pages = how.contains(WriteFlags::FUSE_WRITE_CACHE);
        let write = Write {
            node: or_reply!(reply, self.begin(Op::Write, id)),
            offset,
            caller: caller(request),
            clear_setid: how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID),
            sync: handle == opens::DIRECT && flags.0 & libc::O_DSYNC != 0 && !dirty_pages,
            through_cache: handle != opens::DIRECT && !dirty_pages,
            dirty_pages,
        };
        write.node.state().paged |= handle != opens::DIRECT;
        if write.sync || self.may_stall(&write.node, Need::Data) {
            let data = data.to_vec();
            return self.run(true, move |shared| shared.write(&write, &data, reply));
        }
        let _entered = self.0.overlay.enter();
        self.0.write(&write, data, reply);
    }

    fn fsync(&self, _: &Request, id: INodeNo, _: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.sync(Op::Fsync, id, data_only, reply);
    }

    fn fsyncdir(&self, _: &Request, id: INodeNo, _: FileHandle, data_only: bool, reply: ReplyEmpty) {
        self.sync(Op::Fsyncdir, id, data_only, reply);
    }

    fn opendir(&self, _: &Request, _: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        if self.0.terms().no_opendir {
            return reply.error(self.decline(Op::Opendir));
        }
        self.0.counters.count(Op::Opendir);
        reply.opened(opens::UNCOUNTED, FopenFlags::FOPEN_KEEP_CACHE | FopenFlags::FOPEN_CACHE_DIR);
    }

    fn releasedir(&self, _: &Request, _: INodeNo, _: FileHandle, _: OpenFlags, reply: ReplyEmpty) {
        self.0.counters.count(Op::Releasedir);
        reply.ok();
    }

    fn readdir(&self, _: &Request, id: INodeNo, _: FileHandle, cookie: u64, mut reply: ReplyDirectory) {
        let _linger = self.0.lingering.afterwards();
        or_reply!(reply, self.with(Op::Readdir, id, |dir| self.0.readdir(dir, cookie, &mut reply)));
        reply.ok();
    }

    fn readdirplus(
        &self, _: &Request, id: INodeNo, _: FileHandle, cookie: u64, mut reply: ReplyDirectoryPlus,
    ) {
        let _linger = self.0.lingering.afterwards();
        or_reply!(reply, self.with(Op::Readdirplus, id, |dir| self.0.readdirplus(dir, cookie, &mut reply)));
        reply.ok();
    }

    fn statfs(&self, _: &Request, id: INodeNo, reply: ReplyStatfs) {
        let top = or_reply!(reply, self.with(Op::Statfs, id, |_| self.0.overlay.statfs()));
        reply.statfs(
            top.f_blocks, top.f_bfree, top.f_bavail, top.f_files, top.f_ffree, top.f_bsize as u32,
            top.f_namemax.min(NAME_MAX as u64) as u32, top.f_frsize as u32,
        );
    }

    fn getxattr(&self, _: &Request, id: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        let _linger = self.0.lingering.afterwards();
        if !self.0.overlay.options.xattrs {
            return reply.error(self.decline(Op::Getxattr));
        }
        reply_xattr(reply, size, self.with(Op::Getxattr, id, |node| self.0.overlay.get_xattr(node, name)));
    }

    fn listxattr(&self, request: &Request, id: INodeNo, size: u32, reply: ReplyXattr) {
        let _linger = self.0.lingering.afterwards();
        let names = self.with(Op::Listxattr, id, |node| self.0.overlay.list_xattrs(node, &caller(request)));
        let packed = names.map(|names| names.iter().flat_map(|name| [name.as_bytes(), b"\0"].concat()).collect());
        reply_xattr(reply, size, packed);
    }

    fn setxattr(
        &self, request: &Request, id: INodeNo, name: &OsStr, value: &[u8], flags: i32, _: u32,
        reply: ReplyEmpty,
    ) {
        let _linger = self.0.lingering.afterwards();
        let (node, caller) = (or_reply!(reply, self.begin(Op::Setxattr, id)), caller(request));
        let (name, value) = (name.to_owned(), value.to_vec());
        let flags = XattrFlags::from_bits_retain(flags as u32);
        // A page that arrived later would take the capability away again.
        let privileged = (name == CAPABILITY && self.0.may_have_dirty_pages(&node)).then(|| node.clone());
        self.run_flushed(privileged, self.may_stall(&node, Need::Attributes), move |shared| {
            let outcome = shared.overlay.set_xattr(&node, &name, &value, flags, &caller);
            shared.reply_copied(move || reply_empty(reply, outcome));
        });
    }

    fn removexattr(&self, _: &Request, id: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        let (node, name) = (or_reply!(reply, self.begin(Op::Removexattr, id)), name.to_owned());
        self.run(self.may_stall(&node, Need::Attributes), move |shared| {
            let outcome = shared.overlay.remove_xattr(&node, &name);
            shared.reply_copied(move || reply_empty(reply, outcome));
        });
    }

    fn fallocate(
        &self, request: &Request, id: INodeNo, _: FileHandle, offset: u64, length: u64, mode: i32,
        reply: ReplyEmpty,
    ) {
        let (node, caller) = (or_reply!(reply, self.begin(Op::Fallocate, id)), caller(request));
        self.run(true, move |shared| {
            if caller.owner.uid != 0 {
                or_reply!(reply, shared.clear_setid(&node, &caller));
            }
            reply_empty(reply, shared.overlay.fallocate(&node, mode as u32, offset, length));
        });
    }

    fn lseek(&self, _: &Request, id: INodeNo, _: FileHandle, offset: i64, whence: i32, reply: ReplyLseek) {
        let node = or_reply!(reply, self.begin(Op::Lseek, id));
        let offset = or_reply!(reply, offset.try_into().map_err(|_| sys::Errno::NXIO));
        // What looks like a hole, or like the end, may be data in a dirty page.
        let doubtful = self.0.may_have_unseen_pages(&node) && {
            let _entered = self.0.overlay.enter();
            self.0.overlay.options.writeback_cache || self.0.overlay.has_holes(&node) != Ok(false)
        };
        self.run_flushed(doubtful.then(|| node.clone()), false, move |shared| {
            let found = or_reply!(reply, shared.overlay.seek(&node, offset, whence));
            reply.offset(found as i64);
        });
    }

    fn copy_file_range(
        &self, request: &Request, from: INodeNo, _: FileHandle, from_offset: u64, to: INodeNo,
        _: FileHandle, to_offset: u64, length: u64, _: CopyFileRangeFlags, reply: ReplyWrite,
    ) {
        let from = or_reply!(reply, self.begin(Op::CopyFileRange, from));
        let (to, caller) = (or_reply!(reply, self.node(to)), caller(request));
        self.run(length > 1 << 20 || self.may_stall(&to, Need::Data), move |shared| {
            if caller.owner.uid != 0 {
                or_reply!(reply, shared.clear_setid(&to, &caller));
            }
            let copied = shared.overlay.copy_file_range((&from, from_offset), (&to, to_offset), length);
            shared.reply_written(reply, copied);
        });
    }

    fn ioctl(
        &self, _: &Request, _: INodeNo, _: FileHandle, _: IoctlFlags, _: u32, _: &[u8], _: u32,
        reply: ReplyIoctl,
    ) {
        let _linger = self.0.lingering.afterwards();
        self.0.counters.count(Op::Other);
        reply.error(Errno::ENOTTY);
    }

    fn poll(
        &self, _: &Request, _: INodeNo, _: FileHandle, _: PollNotifier, _: PollEvents, _: PollFlags,
        reply: ReplyPoll,
    ) {
        reply.error(self.decline(Op::Other));
    }
}
