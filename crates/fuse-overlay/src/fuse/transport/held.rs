//! Replies that are held back because the mount has too much unwritten.
//!
//! The caller of a request that we have read cannot even die until the reply. The work is done
//! by now, so a signal only has to cut the wait short.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fuser::RequestId;
use parking_lot::{Condvar, Mutex, MutexGuard};
use writeback::Writeback;

/// What is left of a wait after a signal. With less, a steady stream of signals would lift the limit.
const AFTER_SIGNAL: Duration = Duration::from_millis(100);
/// The longest wait that no signal can reach.
const UNINTERRUPTIBLE: Duration = Duration::from_millis(200);
/// How often to look whether the backlog has drained sooner than was thought.
const RECHECK: Duration = Duration::from_millis(20);

/// The request whose reply may be held, if we would hear of its interrupt.
#[derive(Clone, Copy)]
pub struct Waiter(pub(super) Option<RequestId>);

struct Held {
    request: Option<RequestId>,
    due: Instant,
    reply: Box<dyn FnOnce() + Send>,
}

#[derive(Default)]
struct State {
    replies: Vec<Held>,
    has_timer: bool,
    has_ended: bool,
}

pub struct HeldReplies {
    writeback: Writeback,
    state: Mutex<State>,
    changed: Condvar,
}

impl HeldReplies {
    pub fn new(writeback: Writeback) -> Self {
        Self { writeback, state: Mutex::default(), changed: Condvar::new() }
    }

    /// EAGAIN for a request that is not held, or not yet, makes fuser ask again until it is answered.
    pub fn interrupt(&self, request: RequestId) -> Result<(), fuser::Errno> {
        let mut state = self.state.lock();
        let held = state.replies.iter_mut().find(|held| held.request == Some(request));
        let held = held.ok_or(fuser::Errno::EAGAIN)?;
        held.due = held.due.min(Instant::now() + AFTER_SIGNAL);
        self.changed.notify_one();
        Ok(())
    }

    pub fn release_all(&self) {
        let now = Instant::now();
        self.state.lock().replies.iter_mut().for_each(|held| held.due = now);
        self.changed.notify_one();
    }

    pub fn is_empty(&self) -> bool {
        !self.state.lock().has_timer
    }

    /// Nobody waits for a reply any more.
    pub fn end(&self) {
        self.state.lock().has_ended = true;
        self.release_all();
    }

    fn send_when_due(&self) {
        let mut state = self.state.lock();
        while let Some(first) = state.replies.iter().map(|held| held.due).min() {
            self.changed.wait_until(&mut state, first.min(Instant::now() + RECHECK));
            let (now, is_over) = (Instant::now(), self.writeback.end_throttle_if_drained());
            let due: Vec<_> =
                state.replies.extract_if(.., |held| is_over || held.due <= now).collect();
            MutexGuard::unlocked(&mut state, || due.into_iter().for_each(|held| (held.reply)()));
        }
        state.has_timer = false;
    }

    /// Sends `reply` after `pause`, or soon after a signal to the caller.
    pub fn hold(
        self: &Arc<Self>,
        Waiter(request): Waiter,
        pause: Duration,
        reply: impl FnOnce() + Send + 'static,
    ) {
        let state = (!pause.is_zero()).then(|| self.state.lock());
        let Some(mut state) = state.filter(|state| !state.has_ended) else { return reply() };
        let due =
            Instant::now() + if request.is_some() { pause } else { pause.min(UNINTERRUPTIBLE) };
        state.replies.push(Held { request, due, reply: Box::new(reply) });
        self.changed.notify_one();
        if !std::mem::replace(&mut state.has_timer, true) {
            drop(state);
            // Not on a pool, whose threads may all be waiting for the writes that are held.
            let (held, timer) = (self.clone(), std::thread::Builder::new().name("throttle".into()));
            if timer.spawn(move || held.send_when_due()).is_err() {
                self.send_when_due();
            }
        }
    }

    /// Holds up the calling thread instead, which no signal can cut short.
    pub fn hold_here(&self, pause: Duration) {
        if !pause.is_zero() {
            std::thread::sleep(pause.min(UNINTERRUPTIBLE));
        }
    }
}
