//! Lets a test see, and fail, each system call of its own thread.

use std::cell::RefCell;
use std::rc::Rc;

use super::Result;

type Hook = Rc<dyn Fn(&'static str) -> Result<()>>;

thread_local! {
    static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) };
}

pub(super) fn before(call: &'static str) -> Result<()> {
    // Nothing stays borrowed, because shuttle switches to its other threads inside the hook.
    HOOK.with_borrow(Clone::clone).map_or(Ok(()), |hook| hook(call))
}

/// Runs `body` with `hook` asked before each system call. An error from it fails that call.
pub fn with_hook<T>(
    hook: impl Fn(&'static str) -> Result<()> + 'static,
    body: impl FnOnce() -> T,
) -> T {
    HOOK.set(Some(Rc::new(hook)));
    let outcome = body();
    HOOK.set(None);
    outcome
}
