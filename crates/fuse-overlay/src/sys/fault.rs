//! Lets a test see, and fail, each system call of its own thread.

use std::cell::RefCell;

use super::Result;

type Hook = Box<dyn FnMut(&'static str) -> Result<()>>;

thread_local! {
    static HOOK: RefCell<Option<Hook>> = const { RefCell::new(None) };
}

pub(super) fn before(call: &'static str) -> Result<()> {
    HOOK.with_borrow_mut(|hook| hook.as_mut().map_or(Ok(()), |hook| hook(call)))
}

/// Runs `body` with `hook` asked before each system call. An error from it fails that call.
pub fn with_hook<T>(
    hook: impl FnMut(&'static str) -> Result<()> + 'static,
    body: impl FnOnce() -> T,
) -> T {
    HOOK.set(Some(Box::new(hook)));
    let outcome = body();
    HOOK.set(None);
    outcome
}
