//! Keeping write errors latched across a restart.

use writeback::{Failure, Writeback};

use crate::saved::schema::{LastWriteError, WriteError};
use crate::saved::{SINGLE, Saved};

/// Latches the write errors that `saved` has, and saves each new one.
pub fn restore_and_save(writeback: &Writeback, saved: &Saved) {
    let last = saved.get::<LastWriteError>(SINGLE);
    if let Some(LastWriteError { file, errno }) = last {
        writeback.replay_failure(file, Failure::Latched(errno));
        writeback.replay_failure(file, Failure::Discarded);
    }
    let last_errno = last.map_or(libc::EIO, |last| last.errno);
    for (file, WriteError(unreported)) in saved.all() {
        writeback.replay_failure(file, Failure::Latched(unreported.unwrap_or(last_errno)));
        if unreported.is_none() {
            writeback.replay_failure(file, Failure::Reported);
        }
    }
    let saved = saved.clone();
    writeback.on_failure(move |file, failure| match failure {
        Failure::Latched(errno) => {
            saved.put(SINGLE, &LastWriteError { file, errno });
            saved.put(file, &WriteError(Some(errno)));
        }
        Failure::Reported => saved.put(file, &WriteError(None)),
        Failure::Discarded => saved.remove::<WriteError>(file),
    });
}
