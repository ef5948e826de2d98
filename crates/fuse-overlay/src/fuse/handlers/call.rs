//! A request that has yet to be answered.

use std::sync::Arc;

use fuser::{
    ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl,
    ReplyLseek, ReplyOpen, ReplyStatfs, ReplyStatx, ReplyWrite, ReplyXattr,
};

use crate::fuse::convert::errno;
use crate::fuse::counters::Op;
use crate::fuse::in_flight::Ticket;
use crate::fuse::page_cache::Guard;
use crate::fuse::transport::Waiter;
use crate::node::Node;
use crate::ops::{Attempt, Caller};
use crate::sys::{Errno, Result};

/// Any of fuser's replies.
pub trait Fail {
    fn fail(self, errno: fuser::Errno);
}

macro_rules! replies {
    ($($reply:ty),*) => {
        $(impl Fail for $reply {
            fn fail(self, errno: fuser::Errno) {
                self.error(errno);
            }
        })*
    };
}

replies!(ReplyAttr, ReplyCreate, ReplyData, ReplyDirectoryPlus, ReplyEmpty, ReplyStatx);
replies!(ReplyEntry, ReplyIoctl, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr);

pub struct Call<R> {
    pub op: Op,
    pub _ticket: Ticket,
    /// The node that the request is about: for one that has a name, the directory.
    pub node: Arc<Node>,
    pub reply: R,
    pub attempt: Attempt,
    pub caller: Caller,
    pub waiter: Waiter,
    pub pages: Guard,
}

impl<R: Fail> Call<R> {
    /// Sends the error, or has `send` reply with the value.
    pub fn answer<T>(self, outcome: Result<T>, send: impl FnOnce(R, T)) {
        match outcome {
            Ok(value) => send(self.reply, value),
            Err(error) => self.fail(error),
        }
    }

    pub fn fail(self, error: Errno) {
        if !is_ordinary(error) {
            log_failure(self.op, &self.node, error);
        }
        self.reply.fail(errno(error));
    }
}

impl Call<ReplyEmpty> {
    pub fn finish(self, outcome: Result<()>) {
        self.answer(outcome, |reply, ()| reply.ok());
    }
}

/// Whether programs cause this error in their ordinary work, so that it says nothing of the mount.
fn is_ordinary(error: Errno) -> bool {
    use libc::*;
    let about_names = [ENOENT, EEXIST, ENOTEMPTY, ENOTDIR, EISDIR, ENAMETOOLONG, EXDEV, EMLINK];
    let about_values = [ENODATA, ERANGE, E2BIG, EOPNOTSUPP, ENOTTY, ENXIO, EINVAL, EFBIG];
    let about_use = [EPERM, EACCES, ETXTBSY, ESTALE];
    [&about_names[..], &about_values, &about_use]
        .iter()
        .any(|it| it.contains(&error.raw_os_error()))
}

/// A full or dead disk fails every request, which must not flood the log.
fn log_failure(op: Op, node: &Arc<Node>, error: Errno) {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    static FAILURES: AtomicU64 = AtomicU64::new(0);
    static LAST: AtomicU64 = AtomicU64::new(0);
    let failure = layer::format::digest(&[op as u64, node.id, error.raw_os_error() as u64]);
    if LAST.swap(failure, Relaxed) == failure {
        return;
    }
    let count = FAILURES.fetch_add(1, Relaxed) + 1;
    if count <= 64 || count.is_power_of_two() {
        let file = node.path().map_or("a deleted file".into(), |path| {
            format!("{:?}", std::path::Path::new("/").join(path))
        });
        log::warn!("{} on {file} failed: {error}", op.name());
    }
}
