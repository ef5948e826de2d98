//! The transactions of btrfs, which anybody may end. Unlike syncfs, that writes no file's data.

use std::os::fd::AsFd;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::{Handle, Result, call};
use crate::sys;

const FIRST_REMINDER: Duration = Duration::from_millis(2);

impl Handle {
    /// Makes all metadata of the filesystem durable.
    pub fn commit_btrfs_transaction(&self) -> Result<()> {
        let transaction = self.close_btrfs_transaction()?;
        call("btrfs_sync", || sys::await_btrfs_transaction(self.as_fd(), transaction))
    }

    /// Begins that commit, and waits for the disk only if an earlier one is still under way. Later changes
    /// belong to the next transaction, and not even an fsync brings them to the disk before this one.
    /// Returns the transaction's number.
    ///
    /// The kernel's thread misses a request that comes while it is at work, and then sleeps for the whole
    /// commit interval, 30 s by default. So the request is made again until all have been answered.
    pub fn close_btrfs_transaction(&self) -> Result<u64> {
        let request = || sys::close_btrfs_transaction(self.as_fd());
        let (sender, answers) = mpsc::channel();
        call("btrfs_sync", || {
            thread::scope(|scope| {
                let (mut unanswered, mut patience) = (0, FIRST_REMINDER);
                loop {
                    if thread::Builder::new()
                        .spawn_scoped(scope, || sender.send(request()))
                        .is_err()
                    {
                        return request();
                    }
                    unanswered += 1;
                    while let Ok(answer) = answers.recv_timeout(patience) {
                        unanswered -= 1;
                        if unanswered == 0 {
                            return answer;
                        }
                    }
                    patience += patience / 2;
                }
            })
        })
    }
}
