//! Drops things that are slow to drop, such as the last descriptor of a huge unlinked file.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::MutexGuard;

use crate::engine::{Engine, contain_panic};

/// Garbage holds descriptors and disk space, so past this much the caller does the work.
const MAX_QUEUED: usize = 128;
/// How long the thread waits for more before it ends.
const IDLE_TIMEOUT: Duration = Duration::from_millis(100);

/// How long the thread lets more gather, since waking it for each would cost what it saves.
const NAP: Duration = Duration::from_micros(500);

pub(crate) fn is_at_work(engine: &Engine) -> bool {
    engine.state.lock().reaper.thread.is_some()
}

pub(crate) fn reap(engine: &Arc<Engine>, garbage: Box<dyn Send>) {
    let mut state = engine.state.lock();
    if state.reaper.pending >= MAX_QUEUED {
        drop(state);
        return drop(garbage);
    }
    state.reaper.queue.push_back(garbage);
    state.reaper.pending += 1;
    if let Some(thread) = &state.reaper.thread {
        thread.notify_one();
        return;
    }
    state.reaper.thread = Some(Arc::default());
    drop(state);
    let own = Arc::clone(engine);
    if thread::Builder::new().name("reaper".into()).spawn(move || run(&own, IDLE_TIMEOUT)).is_err()
    {
        run(engine, Duration::ZERO);
    }
}

fn run(engine: &Engine, idle_timeout: Duration) {
    let mut state = engine.state.lock();
    let more = state.reaper.thread.clone().unwrap_or_default();
    loop {
        more.wait_while_for(&mut state, |state| state.reaper.queue.is_empty(), idle_timeout);
        let Some(garbage) = state.reaper.queue.pop_front() else { break };
        MutexGuard::unlocked(&mut state, || contain_panic(|| drop(garbage)));
        state.reaper.pending -= 1;
        engine.progress.notify_all();
        if state.reaper.queue.is_empty() && !idle_timeout.is_zero() {
            MutexGuard::unlocked(&mut state, || thread::sleep(NAP));
        }
    }
    state.reaper.thread = None;
}
