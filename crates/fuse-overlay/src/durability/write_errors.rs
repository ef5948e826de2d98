//! Keeping write errors latched across a restart.

use writeback::{Failure, Writeback};

use crate::saved::schema::{LastWriteError, WriteError};
use crate::saved::{SINGLE, Saved};

/// Latches the write errors that `saved` has, and saves each new one.
pub fn restore_and_save(writeback: &Writeback, saved: &Saved) {
    let last = saved.get(SINGLE).map(|LastWriteError { file, errno, path }| {
        writeback::WriteError { file, errno, path: path.map(Into::into) }
    });
    let mut failed: Vec<(_, WriteError)> = saved.all();
    if let Some(last) = last.clone().filter(|last| failed.iter().all(|it| it.0 != last.file)) {
        let file = last.file;
        writeback.replay_failure(file, Failure::Latched(last));
        writeback.replay_failure(file, Failure::Discarded);
    }
    // Barriers report the error that is latched last.
    failed.sort_by_key(|(file, _)| last.as_ref().is_some_and(|last| last.file == *file));
    for (file, WriteError(unreported)) in failed {
        let errno = unreported.or(last.as_ref().map(|last| last.errno)).unwrap_or(libc::EIO);
        let path = last.as_ref().filter(|last| last.file == file).and_then(|it| it.path.clone());
        let error = writeback::WriteError { file, errno, path };
        writeback.replay_failure(file, Failure::Latched(error));
        if unreported.is_none() {
            writeback.replay_failure(file, Failure::Reported);
        }
    }
    let saved = saved.clone();
    writeback.on_failure(move |file, failure| match failure {
        Failure::Latched(writeback::WriteError { errno, path, .. }) => {
            saved.put(SINGLE, &LastWriteError { file, errno, path: path.map(Into::into) });
            saved.put(file, &WriteError(Some(errno)));
        }
        Failure::Reported => saved.put(file, &WriteError(None)),
        Failure::Discarded => saved.remove::<WriteError>(file),
    });
}
