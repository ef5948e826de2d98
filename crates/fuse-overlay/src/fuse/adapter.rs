//! fuser's side of each request: its arguments are translated, and a handler gets them.

use std::ffi::OsStr;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use fuser::*;

use super::convert::{self, new_entry};
use super::counters::Op;
use super::handlers::Handlers;
use super::page_cache::{Write, WritePath};
use super::{negotiate, passthrough};
use crate::ops::SetAttr;
use crate::options::Feature;
use crate::sys::{FileType, XattrFlags};

type Id = INodeNo;
type Fh = FileHandle;

pub struct Adapter(pub Arc<Handlers>);

impl Filesystem for Adapter {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let terms = negotiate::negotiate(&self.0.overlay, config);
        self.0.terms.get_or_init(|| terms);
        Ok(())
    }

    fn interrupt(&self, _: &Request, request: RequestId) -> Result<(), Errno> {
        self.0.transport.held.interrupt(request)
    }

    fn lookup(&self, req: &Request, dir: Id, name: &OsStr, reply: ReplyEntry) {
        self.0
            .serve_name(Op::Lookup, req, (dir, name), reply, |it, call| it.lookup(call, dir, name));
    }

    fn forget(&self, _: &Request, id: Id, count: u64) {
        self.0.serve_without_node(Op::Forget, || self.0.forget(id, count));
    }

    fn batch_forget(&self, _: &Request, nodes: &[Forget]) {
        let forget = |node: &Forget| self.0.forget(node.ino(), node.nlookup());
        self.0.serve_without_node(Op::Forget, || nodes.iter().for_each(forget));
    }

    fn getattr(&self, req: &Request, id: Id, _: Option<Fh>, reply: ReplyAttr) {
        self.0.serve(Op::Getattr, req, id, reply, |it, call| it.getattr(call));
    }

    fn statx(&self, req: &Request, id: Id, _: Option<Fh>, _: u32, _: StatxMask, reply: ReplyStatx) {
        match self.0.tree.options().allows(Feature::Statx) {
            true => self.0.serve(Op::Getattr, req, id, reply, |it, call| it.statx(call)),
            false => reply.error(self.0.decline(Op::Other)),
        }
    }

    fn setattr(
        &self,
        req: &Request,
        id: Id,
        perm: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        ctime: Option<SystemTime>,
        _: Option<Fh>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        clear_setid: bool,
        reply: ReplyAttr,
    ) {
        let [atime, mtime] = [atime, mtime].map(|time| time.map(convert::time_or_now));
        let change = SetAttr { perm, uid, gid, size, atime, mtime, clear_setid };
        self.0.serve(Op::Setattr, req, id, reply, |it, call| {
            it.setattr(call, change, ctime.is_some())
        });
    }

    fn readlink(&self, req: &Request, id: Id, reply: ReplyData) {
        self.0.serve(Op::Readlink, req, id, reply, |it, call| it.readlink(call));
    }

    fn mknod(
        &self,
        req: &Request,
        dir: Id,
        name: &OsStr,
        mode: u32,
        umask: u32,
        rdev: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let mut new = new_entry(FileType::from_raw_mode(mode), mode, umask, owner);
        new.spec.rdev = convert::device_from_wire(rdev);
        self.0.serve_name(Op::Mknod, req, (dir, name), reply, |it, call| it.make(call, name, &new));
    }

    fn mkdir(
        &self,
        req: &Request,
        dir: Id,
        name: &OsStr,
        mode: u32,
        umask: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let new = new_entry(FileType::Directory, mode, umask, owner);
        self.0.serve_name(Op::Mkdir, req, (dir, name), reply, |it, call| it.make(call, name, &new));
    }

    fn symlink(
        &self,
        req: &Request,
        dir: Id,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let mut new = new_entry(FileType::Symlink, 0o777, 0, owner);
        new.spec.target = target.as_os_str();
        self.0
            .serve_name(Op::Symlink, req, (dir, name), reply, |it, call| it.make(call, name, &new));
    }

    fn create(
        &self,
        req: &Request,
        dir: Id,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let new = new_entry(FileType::RegularFile, mode, umask, owner);
        self.0.serve_name(Op::Create, req, (dir, name), reply, |it, call| {
            it.create(call, Some(name), &new, flags)
        });
    }

    fn tmpfile(
        &self,
        req: &Request,
        dir: Id,
        mode: u32,
        umask: u32,
        flags: i32,
        _: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let new = new_entry(FileType::RegularFile, mode, umask, owner);
        self.0.serve(Op::Tmpfile, req, dir, reply, |it, call| it.create(call, None, &new, flags));
    }

    fn unlink(&self, req: &Request, dir: Id, name: &OsStr, reply: ReplyEmpty) {
        self.0.serve_name(Op::Unlink, req, (dir, name), reply, |it, call| it.unlink(call, name));
    }

    fn rmdir(&self, req: &Request, dir: Id, name: &OsStr, reply: ReplyEmpty) {
        self.0.serve_name(Op::Rmdir, req, (dir, name), reply, |it, call| it.rmdir(call, name));
    }

    fn rename(
        &self,
        req: &Request,
        dir: Id,
        name: &OsStr,
        new_dir: Id,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let (to, mode) = ((new_dir, new_name), convert::rename_mode(flags));
        self.0.serve_name(Op::Rename, req, (dir, name), reply, |it, call| {
            it.rename(call, name, to, mode)
        });
    }

    fn link(&self, req: &Request, id: Id, dir: Id, name: &OsStr, reply: ReplyEntry) {
        self.0.serve(Op::Link, req, id, reply, |it, call| it.link(call, dir, name));
    }

    fn open(&self, req: &Request, id: Id, flags: OpenFlags, clear_setid: bool, reply: ReplyOpen) {
        if self.0.terms().no_open {
            return reply.error(self.0.decline(Op::Open));
        }
        self.0.serve(Op::Open, req, id, reply, |it, call| it.open(call, flags.0, clear_setid));
    }

    fn release(
        &self,
        req: &Request,
        id: Id,
        handle: Fh,
        _: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        self.0.serve_without_node(Op::Release, || self.0.release(req, id, handle, reply));
    }

    fn flush(&self, _: &Request, _: Id, _: Fh, _: LockOwner, reply: ReplyEmpty) {
        reply.error(self.0.decline(Op::Flush));
    }

    fn read(
        &self,
        req: &Request,
        id: Id,
        _: Fh,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        self.0.serve(Op::Read, req, id, reply, |it, call| it.read(call, offset, size as usize));
    }

    fn write(
        &self,
        req: &Request,
        id: Id,
        handle: Fh,
        offset: u64,
        data: &[u8],
        how: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let path = match handle {
            _ if how.contains(WriteFlags::FUSE_WRITE_CACHE) => WritePath::DirtyPages,
            passthrough::DIRECT => WritePath::Direct,
            _ if flags.0 & libc::O_APPEND != 0 => WritePath::CachedAppend,
            _ => WritePath::Cached,
        };
        let write = (Write { path, offset, length: data.len() as u64 }, data);
        let clears = how.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID);
        let is_sync = path == WritePath::Direct && flags.0 & libc::O_DSYNC != 0;
        self.0.serve(Op::Write, req, id, reply, |it, call| it.write(call, write, clears, is_sync));
    }

    fn fsync(&self, req: &Request, id: Id, _: Fh, data_only: bool, reply: ReplyEmpty) {
        self.0.serve(Op::Fsync, req, id, reply, |it, call| it.fsync(call, data_only));
    }

    fn fsyncdir(&self, req: &Request, id: Id, _: Fh, data_only: bool, reply: ReplyEmpty) {
        self.0.serve(Op::Fsyncdir, req, id, reply, |it, call| it.fsync(call, data_only));
    }

    fn syncfs(&self, req: &Request, _: Id, reply: ReplyEmpty) {
        self.0.serve_without_node(Op::Syncfs, || self.0.syncfs(req.pid(), reply));
    }

    /// Without OPENDIR the kernel keeps a listing for ever.
    fn opendir(&self, _: &Request, _: Id, _: OpenFlags, reply: ReplyOpen) {
        if !self.0.tree.options().expects_lower_changes() {
            return reply.error(self.0.decline(Op::Opendir));
        }
        let open = || reply.opened(passthrough::UNCOUNTED, FopenFlags::empty());
        self.0.serve_without_node(Op::Opendir, open);
    }

    fn releasedir(&self, _: &Request, _: Id, _: Fh, _: OpenFlags, reply: ReplyEmpty) {
        self.0.serve_without_node(Op::Releasedir, || reply.ok());
    }

    fn readdirplus(&self, req: &Request, id: Id, _: Fh, cookie: u64, reply: ReplyDirectoryPlus) {
        self.0.serve(Op::Readdirplus, req, id, reply, |it, call| it.readdirplus(call, cookie));
    }

    fn statfs(&self, req: &Request, id: Id, reply: ReplyStatfs) {
        self.0.serve(Op::Statfs, req, id, reply, |it, call| it.statfs(call));
    }

    fn getxattr(&self, req: &Request, id: Id, name: &OsStr, size: u32, reply: ReplyXattr) {
        if !self.0.tree.options().xattrs {
            return reply.error(self.0.decline(Op::Getxattr));
        }
        self.0.serve(Op::Getxattr, req, id, reply, |it, call| it.getxattr(call, name, size));
    }

    fn listxattr(&self, req: &Request, id: Id, size: u32, reply: ReplyXattr) {
        self.0.serve(Op::Listxattr, req, id, reply, |it, call| it.listxattr(call, size));
    }

    fn setxattr(
        &self,
        req: &Request,
        id: Id,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        let how = XattrFlags::from_bits_retain(flags as u32);
        self.0.serve(Op::Setxattr, req, id, reply, |it, call| it.setxattr(call, name, value, how));
    }

    fn removexattr(&self, req: &Request, id: Id, name: &OsStr, reply: ReplyEmpty) {
        self.0.serve(Op::Removexattr, req, id, reply, |it, call| it.removexattr(call, name));
    }

    fn fallocate(
        &self,
        req: &Request,
        id: Id,
        _: Fh,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        self.0.serve(Op::Fallocate, req, id, reply, |it, call| {
            it.fallocate(call, mode as u32, offset, length)
        });
    }

    fn lseek(&self, req: &Request, id: Id, _: Fh, offset: i64, whence: i32, reply: ReplyLseek) {
        self.0.serve(Op::Lseek, req, id, reply, |it, call| it.lseek(call, offset, whence));
    }

    fn copy_file_range(
        &self,
        req: &Request,
        from: Id,
        _: Fh,
        from_offset: u64,
        to: Id,
        _: Fh,
        to_offset: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        self.0.serve(Op::CopyFileRange, req, to, reply, |it, call| {
            it.copy_file_range(call, (from, from_offset), to_offset, length)
        });
    }

    fn ioctl(
        &self,
        req: &Request,
        id: Id,
        _: Fh,
        _: IoctlFlags,
        command: u32,
        input: &[u8],
        room: u32,
        reply: ReplyIoctl,
    ) {
        self.0.serve(Op::Other, req, id, reply, |it, call| it.ioctl(call, command, input, room));
    }
}
