//! The one way in which a request is served: counted, under the pause lock, on a thread that
//! suits it, and followed by a short poll for the next.

use std::sync::Arc;

use fuser::{
    INodeNo, ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty,
    ReplyEntry, ReplyIoctl, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyStatx, ReplyWrite, ReplyXattr,
    Request,
};

use super::convert::errno;
use super::counters::Op;
use super::{Root, Shared};
use crate::node::Node;
use crate::ops;
use crate::ops::Attempt;
use crate::sync::RwLockReadGuard;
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

replies!(ReplyAttr, ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty);
replies!(ReplyStatx);
replies!(ReplyEntry, ReplyIoctl, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr);

/// A request that has yet to be answered.
pub struct Call<R> {
    op: Op,
    _timer: super::counters::Timer,
    /// The node that the request is about: for one that has a name, the directory.
    pub node: Arc<Node>,
    pub reply: R,
    pub attempt: Attempt,
    kept: Option<Arc<()>>,
}

impl<R: Fail> Call<R> {
    pub fn keep_until_answered(&mut self, token: Arc<()>) {
        self.kept = Some(token);
    }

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
    use Errno as E;
    const ORDINARY: [Errno; 20] = [
        E::NOENT,
        E::EXIST,
        E::NOTEMPTY,
        E::NOTDIR,
        E::ISDIR,
        E::NAMETOOLONG,
        E::XDEV,
        E::MLINK,
        E::NODATA,
        E::RANGE,
        E::TOOBIG,
        E::OPNOTSUPP,
        E::NOTTY,
        E::NXIO,
        E::INVAL,
        E::PERM,
        E::ACCESS,
        E::TXTBSY,
        E::FBIG,
        E::STALE,
    ];
    ORDINARY.contains(&error)
}

/// A full or dead disk fails every request, which must not flood the log.
fn log_failure(op: Op, node: &Arc<Node>, error: Errno) {
    use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
    static FAILURES: AtomicU64 = AtomicU64::new(0);
    let count = FAILURES.fetch_add(1, Relaxed) + 1;
    if count <= 64 || count.is_power_of_two() {
        let file = node.path().map_or("a deleted file".into(), |path| {
            format!("{:?}", std::path::Path::new("/").join(path))
        });
        log::warn!("{} on {file} failed: {error}", op.name());
    }
}

/// Where the work of a request is done.
pub enum Route {
    /// On the thread that read the request.
    Here,
    /// On a thread of the pool, because it may wait for the disk.
    Pool,
    /// Once the kernel has sent the pages of this node that are dirty in the mount's cache.
    AfterFlush(u64),
    /// The same for an offset and a length, whose pages the kernel then drops.
    AfterFlushOfRange(u64, u64, usize),
}

impl Route {
    pub fn by(may_stall: bool) -> Self {
        if may_stall { Self::Pool } else { Self::Here }
    }

    pub fn after_flush_of(self, file: Option<&Arc<Node>>) -> Self {
        file.map_or(self, |file| Self::AfterFlush(file.id))
    }
}

/// A thread that has read a request, and holds the pause lock.
pub(super) struct Serving<'a> {
    shared: &'a Arc<Shared>,
    entered: RwLockReadGuard<'a, ()>,
}

impl std::ops::Deref for Serving<'_> {
    type Target = Arc<Shared>;

    fn deref(&self) -> &Arc<Shared> {
        self.shared
    }
}

impl Serving<'_> {
    /// Lets `refresh` and `apply` run while `job` does.
    pub fn without_lock(self, job: impl FnOnce(&Shared)) -> Self {
        let Self { shared, entered } = self;
        drop(entered);
        job(shared);
        Self { shared, entered: shared.overlay.tree.enter() }
    }

    /// Waits for data that is being read ahead into the file's pages.
    pub fn after_store_to(self, node: &Node) -> Self {
        match self.read_ahead.is_storing(node) {
            true => self.without_lock(|shared| shared.read_ahead.wait_for_store()),
            false => self,
        }
    }

    /// Like [`Self::after_store_to`], for a change that goes on after this thread is done with it.
    pub fn after_last_store_to(self, node: &Node) -> Self {
        ops::stop_reading_ahead(node);
        self.after_store_to(node)
    }

    /// Runs `job` under the pause lock, on the thread that `route` names.
    pub fn run(self, route: Route, job: impl FnOnce(&Arc<Shared>) + Send + 'static) {
        let Self { shared, entered } = self;
        if matches!(route, Route::Here) {
            return job(shared);
        }
        drop(entered);
        let enter_and_run = |shared: &Arc<Shared>| {
            let _entered = shared.overlay.tree.enter();
            job(shared);
        };
        // The flush comes before the lock, because the writes that it waits for need the lock too.
        match route {
            Route::AfterFlush(id) => shared.expire_pages(id, enter_and_run),
            Route::AfterFlushOfRange(id, offset, length) => {
                shared.expire_range(id, offset, length, enter_and_run);
            }
            Route::Here | Route::Pool => {
                let own = shared.clone();
                shared.pool.run(move || enter_and_run(&own));
            }
        }
    }
}

impl Shared {
    /// Serves a request about the node `id`.
    pub fn serve<R: Fail>(
        self: &Arc<Self>,
        op: Op,
        request: &Request,
        id: INodeNo,
        reply: R,
        handler: impl FnOnce(Serving<'_>, Call<R>),
    ) {
        let _timer = self.counters.latency.start();
        self.serve_without_node(op, || {
            // These dirty one more inode without a write, so nothing else would bound the tracker.
            if matches!(op, Op::Create | Op::Mknod | Op::Mkdir | Op::Setattr | Op::Setxattr) {
                self.wait_for_tracker();
            }
            let tree = &self.overlay.tree;
            let serving = Serving { shared: self, entered: tree.enter() };
            let attempt = self.attempts.begin(request.request_id().0).inspect_err(|_| {
                log::error!("failing a {} request, because its servers die of it", op.name());
            });
            match attempt.and_then(|attempt| Ok((attempt, tree.node(Root::node_id(id))?))) {
                Ok((attempt, node)) => {
                    handler(serving, Call { op, _timer, node, reply, attempt, kept: None })
                }
                Err(error) => reply.fail(errno(error)),
            }
        });
    }

    /// Serves a request that looks at no layer, and so need not wait for `refresh` or `apply`.
    pub fn serve_without_node(&self, op: Op, handler: impl FnOnce()) {
        self.readers.take_up_request();
        self.counters.count(op);
        // fuser answers EIO for a reply that is dropped, and the thread must live to read again.
        if std::panic::catch_unwind(std::panic::AssertUnwindSafe(handler)).is_err() {
            log::error!("{} failed through a fault in tricklefs", op.name());
        }
        self.readers.finish_request(self.busy_poll.all_needed());
        self.gate.pass();
        self.busy_poll.before_reading(&self.readers);
    }

    pub fn forget(&self, id: u64, count: u64) {
        self.overlay.tree.table.forget(id, count);
        if self.terms().passthrough {
            self.opens.drop_if_forgotten(&self.overlay, id);
        }
    }

    /// ENOSYS tells the kernel to manage without this kind of request from now on.
    pub fn decline(&self, op: Op) -> fuser::Errno {
        self.counters.count(op);
        fuser::Errno::ENOSYS
    }
}
