//! Threads for requests that wait on the disk, so that they cannot occupy every FUSE thread.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Runtime};

const MOST_THREADS: usize = 256;

/// Has no thread until it is used, and none again a little later.
pub struct Pool {
    runtime: Mutex<Option<Runtime>>,
    most_threads: usize,
}

impl Default for Pool {
    fn default() -> Self {
        Self::of(MOST_THREADS)
    }
}

impl Pool {
    pub fn of(most_threads: usize) -> Self {
        Self { runtime: Mutex::default(), most_threads }
    }

    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        let mut runtime = self.runtime.lock();
        if runtime.is_none() {
            let mut builder = Builder::new_current_thread();
            builder
                .max_blocking_threads(self.most_threads)
                .thread_keep_alive(Duration::from_secs(2));
            *runtime = builder.thread_name("slow-request").build().ok();
        }
        let pool = runtime.as_ref().map(|runtime| runtime.handle().clone());
        drop(runtime);
        let Some(pool) = pool else { return job() };
        // Where no thread can be started tokio panics, and keeps the job for one that never comes.
        let job = std::sync::Arc::new(Mutex::new(Some(job)));
        let run = move || job.lock().take().map(|job| job());
        let spawn = std::panic::AssertUnwindSafe(|| drop(pool.spawn_blocking(run.clone())));
        if std::panic::catch_unwind(spawn).is_err() {
            run();
        }
    }

    /// Waits for the jobs that are running.
    pub fn finish(&self) {
        let runtime = self.runtime.lock().take();
        drop(runtime);
    }
}
