//! Work that blocks, on a thread of its own.
//!
//! Where no thread can be started, tokio's own pool panics or leaves the work undone.

use std::sync::Arc;
use std::time::Duration;

use host::OrLog;
use tokio::sync::oneshot;

const RETRY_DELAY: Duration = Duration::from_millis(100);

/// Waits until a thread can be started. `None` after a panic, which has been logged.
pub async fn on_thread<T: Send + 'static>(
    work: impl Fn() -> T + Send + Sync + 'static,
) -> Option<T> {
    let work = Arc::new(work);
    loop {
        let ((sender, outcome), work) = (oneshot::channel(), work.clone());
        // Nobody waits for the outcome of a process that is about to exit.
        let thread = std::thread::Builder::new().spawn(move || drop(sender.send(work())));
        if thread.or_debug("start a thread").is_some() {
            return outcome.await.ok();
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}
