//! The requests for attributes, xattrs, a symlink's target and the disk's figures.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use fuser::{ReplyAttr, ReplyData, ReplyEmpty, ReplyStatfs, ReplyStatx, ReplyXattr, StatxAttr};
use layer::format::names::CAPABILITY;

use super::{Call, Handlers, Serving};
use crate::fuse::convert::{attr, system_time};
use crate::fuse::page_cache::Intent;
use crate::node::Node;
use crate::ops::{self, Need, SetAttr};
use crate::sys::{NAME_MAX, Result, XattrFlags};

const PASSED_THROUGH_TIMEOUT: Duration = Duration::from_secs(1);

/// A `size` of 0 asks for the length alone.
fn reply_xattr(call: Call<ReplyXattr>, size: u32, outcome: Result<Vec<u8>>) {
    call.answer(outcome, |reply, value| match value.len() {
        length if size == 0 => reply.size(length as u32),
        length if length > size as usize => reply.error(fuser::Errno::ERANGE),
        _ => reply.data(&value),
    });
}

impl Handlers {
    pub(super) fn timeout(&self) -> &Duration {
        &self.tree.options().timeout
    }

    pub(super) fn attribute_timeout(&self, node: &Node) -> Duration {
        // A store to a mapping of the upper file itself changes its times, and causes no request.
        let changes_unseen = self.terms().passthrough && ops::was_passed_through(node);
        if changes_unseen { PASSED_THROUGH_TIMEOUT.min(*self.timeout()) } else { *self.timeout() }
    }

    pub fn getattr(&self, call: Call<ReplyAttr>) {
        let (stat, timeout) =
            (self.tree.getattr_of_version(&call.node), self.attribute_timeout(&call.node));
        call.answer(stat, |reply, stat| reply.attr(&timeout, &attr(&stat)));
    }

    pub fn statx(&self, call: Call<ReplyStatx>) {
        let (stat, timeout) =
            (self.tree.getattr_of_version(&call.node), self.attribute_timeout(&call.node));
        call.answer(stat, |reply, stat| {
            let btime = stat.btime.map(system_time);
            reply.statx(&timeout, &StatxAttr { btime, ..attr(&stat).into() });
        });
    }

    pub fn readlink(&self, call: Call<ReplyData>) {
        let target = ops::read_link(&self.tree, &call.node);
        call.answer(target, |reply, target| reply.data(target.as_bytes()));
    }

    pub fn statfs(&self, call: Call<ReplyStatfs>) {
        self.page_cache.statfs_arrived();
        call.answer(ops::statfs(&self.overlay), |reply, it| {
            let (size, fragment) = (it.f_bsize as u32, it.f_frsize as u32);
            let name = it.f_namemax.min(NAME_MAX as u64) as u32;
            let (blocks, files) = (it.f_blocks, it.f_files);
            reply.statfs(blocks, it.f_bfree, it.f_bavail, files, it.f_ffree, size, name, fragment);
        });
    }

    pub fn listxattr(&self, call: Call<ReplyXattr>, size: u32) {
        let names = self.overlay.list_xattrs(&call.node, &call.caller);
        let packed = names
            .map(|names| names.iter().flat_map(|it| [it.as_bytes(), b"\0"].concat()).collect());
        reply_xattr(call, size, packed);
    }
}

impl Serving<'_> {
    /// Only the writeback cache `sets_ctime`.
    pub fn setattr(mut self, mut call: Call<ReplyAttr>, change: SetAttr, sets_ctime: bool) {
        let SetAttr { size, mtime, .. } = change;
        if let Some(intent) = size.map(|_| Intent::Truncate).or(mtime.map(|_| Intent::SetMtime)) {
            call.pages = self.begin(&call.node, intent);
        }
        // The writeback cache sends the times after an unlink, which is no reason to copy up.
        let only_times =
            sets_ctime && mtime.is_some() && change == SetAttr { mtime, ..SetAttr::default() };
        let may_stall = self.overlay.copy_up_may_stall(&call.node, change.need());
        self.run(call, may_stall, move |this, call| {
            let outcome = match only_times.then(|| this.tree.getattr(&call.node)) {
                Some(Ok(stat)) if Some(stat.mtime) == mtime && !call.node.is_upper() => Ok(stat),
                _ => this.change(|it| it.setattr(&call.node, &change, &call.caller)),
            };
            if size.is_some() && this.terms().passthrough {
                this.passthrough.truncated(call.node.id);
            }
            let replying = this.clone();
            this.reply_copied(call.waiter, move || {
                let timeout = replying.attribute_timeout(&call.node);
                call.answer(outcome, |reply, stat| reply.attr(&timeout, &attr(&stat)));
            });
        });
    }

    pub fn getxattr(mut self, mut call: Call<ReplyXattr>, name: &OsStr, size: u32) {
        if name == CAPABILITY {
            call.pages = self.begin(&call.node, Intent::ChangeData);
        }
        let value = self.overlay.get_xattr(&call.node, name);
        reply_xattr(call, size, value);
    }

    pub fn setxattr(
        mut self,
        mut call: Call<ReplyEmpty>,
        name: &OsStr,
        value: &[u8],
        flags: XattrFlags,
    ) {
        if name == CAPABILITY {
            call.pages = self.begin(&call.node, Intent::Protect);
        }
        let (name, value) = (name.to_owned(), value.to_vec());
        let may_stall = self.overlay.copy_up_may_stall(&call.node, Need::Attributes);
        self.run(call, may_stall, move |this, call| {
            let Call { attempt, node, caller, .. } = &call;
            let outcome =
                this.change(|it| attempt.set_xattr(it, node, (&name, &value), flags, caller));
            this.reply_copied(call.waiter, move || call.finish(outcome));
        });
    }

    pub fn removexattr(self, call: Call<ReplyEmpty>, name: &OsStr) {
        let name = name.to_owned();
        let may_stall = self.overlay.copy_up_may_stall(&call.node, Need::Attributes);
        self.run(call, may_stall, move |this, call| {
            let outcome = this.change(|it| call.attempt.remove_xattr(it, &call.node, &name));
            this.reply_copied(call.waiter, move || call.finish(outcome));
        });
    }
}
