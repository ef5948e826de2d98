//! What each request does: the page cache hears of it, a thread is chosen, the core does the work,
//! and the reply goes out. All come through [`Handlers::serve`].

/// Binds the value of a `Result`, or fails the call with its error and returns.
macro_rules! or_fail {
    ($call:ident, $outcome:expr) => {
        match $outcome {
            Ok(value) => value,
            Err(error) => return $call.fail(error),
        }
    };
}

mod attributes;
mod call;
mod data;
mod forget;
mod ioctl;
mod listing;
mod names;
mod open;
mod syncfs;

use std::ffi::OsStr;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use call::{Call, Fail};
use fuser::{INodeNo, Request};

use super::convert;
use super::counters::{Counters, Op};
use super::in_flight::InFlight;
use super::negotiate::Terms;
use super::page_cache::{Guard, Intent, PageCache};
use super::passthrough::Passthrough;
use super::root::Root;
use super::transport::{Chore, Transport, Waiter};
use crate::node::Node;
use crate::ops::Attempts;
use crate::overlay::Overlay;
use crate::sys::Result;
use crate::tree::{Entered, Tree};

/// The parts that serve one connection.
pub struct Handlers {
    pub overlay: Arc<Overlay>,
    pub tree: Arc<Tree>,
    pub transport: Arc<Transport>,
    pub page_cache: Arc<PageCache>,
    pub passthrough: Passthrough,
    pub attempts: Attempts,
    pub counters: Counters,
    pub in_flight: Arc<InFlight>,
    pub root: Root,
    /// Another server has had this connection before.
    pub is_successor: bool,
    pub terms: OnceLock<Terms>,
}

/// A thread that has read a request, and holds the pause lock.
pub struct Serving<'a> {
    handlers: &'a Arc<Handlers>,
    entered: Entered<'a>,
}

impl std::ops::Deref for Serving<'_> {
    type Target = Arc<Handlers>;

    fn deref(&self) -> &Arc<Handlers> {
        self.handlers
    }
}

impl Serving<'_> {
    /// Tells the page cache. The guard belongs in the call.
    fn begin(&mut self, node: &Arc<Node>, intent: Intent) -> Guard {
        self.handlers.page_cache.begin(&mut self.entered, node, intent)
    }

    /// Runs `job` under the pause lock: on the pool if it `may_stall` others, and after the flush that the
    /// page cache has asked for.
    fn run<R: Send + 'static>(
        self,
        call: Call<R>,
        may_stall: bool,
        job: impl FnOnce(&Arc<Handlers>, Call<R>) + Send + 'static,
    ) {
        let (Self { handlers, entered }, flush) = (self, call.pages.flush_first);
        // A program may do little else than sync its writes, and others would then wait most of the time.
        let may_wait_here = || {
            !matches!(call.op, Op::Fsync | Op::Fsyncdir | Op::Write)
                && handlers.transport.may_wait_here()
        };
        if flush.is_none() && (!may_stall || may_wait_here()) {
            return job(handlers, call);
        }
        drop(entered);
        let (own, spares_pages) = (handlers.clone(), call.pages.spares_pages);
        let enter_and_run = move || {
            let _entered = own.tree.enter();
            job(&own, call);
        };
        match flush {
            // The flush comes before the lock, because the writes that it waits for need the lock too.
            Some(pages) => handlers.page_cache.flush_then(pages, spares_pages, enter_and_run),
            None => handlers.transport.pool.run(enter_and_run),
        }
    }
}

impl Chore for Handlers {
    fn is_due(&self) -> bool {
        self.tree.list_ahead.is_due() || self.page_cache.wants_to_fetch()
    }

    fn step(&self) -> bool {
        self.tree.list_ahead_step() || self.page_cache.fetch_ahead()
    }
}

impl Handlers {
    pub fn terms(&self) -> &Terms {
        self.terms.get_or_init(Terms::default)
    }

    /// Serves a request about the node `id`.
    pub fn serve<R: Fail>(
        self: &Arc<Self>,
        op: Op,
        request: &Request,
        id: INodeNo,
        reply: R,
        handler: impl FnOnce(Serving<'_>, Call<R>),
    ) {
        self.serve_name(op, request, (id, OsStr::new("")), reply, handler);
    }

    /// Serves a request about `name` in the directory `id`.
    pub fn serve_name<R: Fail>(
        self: &Arc<Self>,
        op: Op,
        request: &Request,
        (id, name): (INodeNo, &OsStr),
        reply: R,
        handler: impl FnOnce(Serving<'_>, Call<R>),
    ) {
        let now = Instant::now();
        let _ticket = self.in_flight.begin(op, Root::node_id(id), name, request.pid(), now);
        // The kernel reads ahead for a program without its waiting.
        self.transport.callers.note(if matches!(op, Op::Read) { 0 } else { request.pid() });
        self.serve_without_node(op, || {
            // These requests dirty one more inode without a write, so nothing else would bound the tracker.
            if matches!(op, Op::Create | Op::Mknod | Op::Mkdir | Op::Setattr | Op::Setxattr) {
                self.transport.held.hold_here(self.overlay.durability.writeback().throttle(0));
            }
            let serving = Serving { handlers: self, entered: self.tree.enter() };
            self.tree.renew_lease(now);
            let attempt = self.attempts.begin(request.request_id().0).inspect_err(|_| {
                log::error!("failing a {} request, because its servers die of it", op.name());
            });
            match attempt.and_then(|attempt| Ok((attempt, self.node(id)?))) {
                Ok((attempt, node)) => {
                    let (caller, waiter) =
                        (convert::caller(request), self.transport.waiter(request));
                    let pages = Guard::default();
                    let call = Call { op, _ticket, node, reply, attempt, caller, waiter, pages };
                    handler(serving, call);
                }
                Err(error) => reply.fail(convert::errno(error)),
            }
        });
    }

    /// Serves a request that looks at no layer, and so need not wait for `refresh` or `apply`.
    pub fn serve_without_node(&self, op: Op, handler: impl FnOnce()) {
        self.counters.count(op);
        self.transport.serve(op.name(), handler, self);
    }

    /// ENOSYS tells the kernel to manage without this kind of request from now on.
    pub fn decline(&self, op: Op) -> fuser::Errno {
        self.counters.count(op);
        fuser::Errno::ENOSYS
    }

    fn node(&self, id: INodeNo) -> Result<Arc<Node>> {
        self.tree.node(Root::node_id(id))
    }

    /// Runs an operation that may need space on the upper's disk.
    fn change<T>(&self, operation: impl Fn(&Overlay) -> Result<T>) -> Result<T> {
        self.overlay.with_room(|| operation(&self.overlay))
    }

    /// Sends the reply to a request that has dirtied `bytes`, as late as the throttle asks.
    fn reply_throttled(&self, waiter: Waiter, bytes: u64, reply: impl FnOnce() + Send + 'static) {
        let delay = self.overlay.durability.writeback().throttle(bytes);
        self.transport.held.hold(waiter, delay, reply);
    }

    /// For a change of attributes, whose copy-up may have added to the backlog.
    fn reply_copied(&self, waiter: Waiter, reply: impl FnOnce() + Send + 'static) {
        match self.overlay.durability.take_unthrottled_bytes() {
            0 => reply(),
            bytes => self.reply_throttled(waiter, bytes, reply),
        }
    }
}
