//! Freeing deleted and replaced files before a caller is told that the disk is full.

use std::time::{Duration, Instant};

use crate::overlay::Overlay;
use crate::sync::Counter;
use crate::sys::{NO_ROOM, Result};

/// The kernel sends its FORGET at once, but on a busy machine that may wait to be read. A file that
/// is kept for longer than this is still open.
const PATIENCE: Duration = Duration::from_millis(100);
/// Bounds the wait while other programs go on deleting.
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// The same while they go on replacing files.
const MOST_ROUNDS: usize = 8;

/// Returns once no deleted file is left, or those that are left seem to be open.
fn wait_until_forgotten(deleted: &Counter) {
    let start = Instant::now();
    let (mut left, mut progress) = (deleted.get(), start);
    while left > 0 && progress.elapsed() < PATIENCE && start.elapsed() < LONGEST_WAIT {
        std::thread::sleep(Duration::from_millis(1));
        if std::mem::replace(&mut left, deleted.get()) > left {
            progress = Instant::now();
        }
    }
}

fn lacks_room<T>(outcome: &Result<T>) -> bool {
    outcome.as_ref().is_err_and(|errno| NO_ROOM.contains(errno))
}

impl Overlay {
    /// Runs `change`, and again once space has been freed if it finds none. A failed `change` must be
    /// safe to repeat. The caller holds no lock of a node.
    pub fn with_room<T>(&self, mut change: impl FnMut() -> Result<T>) -> Result<T> {
        let _changing = self.durability.begin_change();
        let outcome = change();
        let upper = self.tree.writable().ok().filter(|_| lacks_room(&outcome));
        let Some(upper) = upper else { return outcome };
        wait_until_forgotten(&upper.deleted);
        self.durability.wait_for_reaper();
        // Even with nothing to wait for, a file may have been freed since the first try.
        for _ in 0..MOST_ROUNDS {
            let (_, replaced) = upper.session.overhead.replaced();
            let outcome = change();
            if !lacks_room(&outcome) || replaced == 0 {
                return outcome;
            }
            self.durability.free_replaced_files();
        }
        change()
    }
}
