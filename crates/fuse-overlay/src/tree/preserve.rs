//! Steps that must not show, such as moving a copy into its directory.
//!
//! What such a step disturbs is saved first, so that the next server can put it back if this one dies.

use std::ffi::OsStr;

use layer::format::index;
use layer::format::names::{CAPABILITY, Marker};

use super::Tree;
use crate::node::Node;
use crate::saved::schema::Preserved;
use crate::sys::{Handle, OrLog, Result, ResultExt, Stat, Timespec, XattrFlags};

pub fn times_of(stat: &Stat) -> [(i64, i64); 2] {
    [stat.atime, stat.mtime].map(|time| (time.tv_sec, time.tv_nsec as _))
}

fn set_times(file: &Handle, times: [(i64, i64); 2]) -> Result<()> {
    let [atime, mtime] =
        times.map(|(tv_sec, nanoseconds)| Timespec { tv_sec, tv_nsec: nanoseconds as _ });
    file.set_times(atime, mtime)
}

impl Tree {
    /// Runs `step`, which puts `what` back by itself. The caller keeps others from changing that.
    pub fn preserving<T>(&self, node: &Node, what: &Preserved, step: impl FnOnce() -> T) -> T {
        self.table.saved.put(node.id, what);
        let outcome = step();
        self.table.saved.remove::<Preserved>(node.id);
        outcome
    }

    /// Runs a change to the upper directory `dir` that must not show in the times of `node`.
    pub fn keeping_times<T>(
        &self,
        node: &Node,
        dir: &Handle,
        change: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let _times = node.directory()?.lock_times();
        let times = Preserved::Times(times_of(&dir.stat()?));
        self.preserving(node, &times, || {
            let changed = change();
            self.put_back(dir, &times).or_log("restore a directory's times");
            changed
        })
    }

    pub fn put_back(&self, file: &Handle, what: &Preserved) -> Result<()> {
        let upper = self.writable()?;
        match what {
            Preserved::Times(times) => set_times(file, *times),
            // Each is put back even if another cannot be: the next attempt would not know what was there.
            Preserved::Attributes { times, perm, capability } => {
                let times = set_times(file, *times);
                let has_its_mode = file.stat().is_ok_and(|now| now.perm == *perm);
                let mode = if has_its_mode { Ok(()) } else { file.chmod(*perm) };
                let set = |value| {
                    upper.set_xattr(file, OsStr::new(CAPABILITY), value, XattrFlags::empty())
                };
                times.and(mode).and(capability.as_deref().map_or(Ok(()), set))
            }
            Preserved::Names(names) => {
                let extra = names - i64::from(file.stat()?.nlink);
                upper.set_marker(file, Marker::Nlink, &index::encode_extra_links(extra as i32))
            }
        }
    }

    /// Finishes the steps during which the last server died. No request may be running.
    pub fn put_back_preserved(&self) -> Result<()> {
        for (id, what) in self.table.saved.all::<Preserved>() {
            self.node(id)
                .and_then(|node| self.put_back(&*self.upper_handle(&node)?, &what))
                .or_log_unless_short("put back a file's attributes")?;
            self.table.saved.remove::<Preserved>(id);
        }
        Ok(())
    }
}
