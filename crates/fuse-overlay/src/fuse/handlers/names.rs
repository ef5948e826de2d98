//! The requests that look up, make, move and remove names.

use std::ffi::OsStr;
use std::time::Duration;

use fuser::{FileAttr, INodeNo, ReplyEmpty, ReplyEntry};

use super::{Call, Handlers, Serving};
use crate::fuse::convert::{NO_GENERATION, bare_attr, generation};
use crate::fuse::page_cache::Intent;
use crate::fuse::root::Root;
use crate::fuse::workarounds::entry_attr;
use crate::ops::{Location, Need, NewEntry, RenameMode};
use crate::sys::{Errno, FileType, Result};
use crate::tree::Entry;

impl<R> Call<R> {
    pub(super) fn at<'a>(&'a self, name: &'a OsStr) -> Location<'a> {
        Location { parent: &self.node, name }
    }
}

impl Handlers {
    /// Counts one lookup of the entry, and returns the attributes to reply with and their timeout.
    pub(super) fn introduce(&self, Entry { node, stat }: &Entry) -> (FileAttr, Duration) {
        self.tree.table.remember(node);
        entry_attr(INodeNo(node.id), stat, self.attribute_timeout(node))
    }

    fn reply_entry(&self, call: Call<ReplyEntry>, outcome: Result<Entry>) {
        call.answer(outcome, |reply, entry| {
            let (attr, timeout) = self.introduce(&entry);
            reply.entry_with_ttls(&timeout, self.timeout(), &attr, generation(&entry.node));
        });
    }

    pub fn lookup(&self, call: Call<ReplyEntry>, parent: INodeNo, name: &OsStr) {
        if self.root.is_above(parent) {
            return self.look_up_root(call, name);
        }
        match self.tree.lookup(&call.node, name).transpose() {
            Some(outcome) => self.reply_entry(call, outcome),
            // Unlike ENOENT, node 0 is cached.
            None => {
                call.reply.entry(self.timeout(), &bare_attr(0, FileType::Unknown), NO_GENERATION)
            }
        }
    }

    fn look_up_root(&self, call: Call<ReplyEntry>, name: &OsStr) {
        let stat =
            if name == Root::NAME { self.tree.getattr(&call.node) } else { Err(Errno::NOENT) };
        let id = self.root.kernel_id(call.node.id);
        call.answer(stat, |reply, stat| {
            let (attr, timeout) = entry_attr(id, &stat, *self.timeout());
            reply.entry_with_ttls(&timeout, self.timeout(), &attr, NO_GENERATION);
        });
    }

    pub fn make(&self, call: Call<ReplyEntry>, name: &OsStr, new: &NewEntry<'_>) {
        let created = self.change(|it| call.attempt.create(it, call.at(name), new));
        self.reply_entry(call, created);
    }

    pub fn unlink(&self, call: Call<ReplyEmpty>, name: &OsStr) {
        let removed = self.change(|it| call.attempt.unlink(it, call.at(name)));
        call.finish(removed);
    }

    pub fn rmdir(&self, call: Call<ReplyEmpty>, name: &OsStr) {
        let removed = self.change(|it| call.attempt.rmdir(it, call.at(name)));
        call.finish(removed);
    }
}

impl Serving<'_> {
    pub fn link(self, call: Call<ReplyEntry>, parent: INodeNo, name: &OsStr) {
        let (parent, name) = (or_fail!(call, self.node(parent)), name.to_owned());
        let may_stall = self.overlay.copy_up_may_stall(&call.node, Need::Name);
        self.run(call, may_stall, move |this, call| {
            let at = Location { parent: &parent, name: &name };
            let linked = this.change(|it| call.attempt.link(it, &call.node, at));
            this.reply_entry(call, linked);
        });
    }

    pub fn rename(
        mut self,
        mut call: Call<ReplyEmpty>,
        name: &OsStr,
        (new_parent, new_name): (INodeNo, &OsStr),
        mode: Result<RenameMode>,
    ) {
        let (new_parent, mode) = (or_fail!(call, self.node(new_parent)), or_fail!(call, mode));
        let (from, to) = (call.at(name), Location { parent: &new_parent, name: new_name });
        [from, to].into_iter().for_each(|at| self.tree.wake(at.parent, at.name));
        let (known, may_stall) =
            ([from.known(), to.known()], self.overlay.rename_may_stall(from, to));
        if let [Some(source), Some(_)] = &known
            && self.overlay.durability.replace_may_wait(source)
        {
            call.pages = self.begin(source, Intent::Replace);
        }
        // The cached listing of a moved directory names the old parent as `..`.
        let moved =
            known.iter().flatten().filter(|it| it.is_dir() && call.node.id != new_parent.id);
        let moved_dirs = moved.map(|dir| dir.id).collect();
        let (name, new_name) = (name.to_owned(), new_name.to_owned());
        self.run(call, may_stall, move |this, call| {
            let to = Location { parent: &new_parent, name: &new_name };
            let outcome = this.change(|it| call.attempt.rename(it, call.at(&name), to, mode));
            this.page_cache.expire_listings(moved_dirs, move || call.finish(outcome));
        });
    }
}
