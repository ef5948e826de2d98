//! The handle's methods for the cap on the upper layer.

use std::sync::mpsc;
use std::time::Duration;

use host::{Result, bail};

use super::Mount;
use crate::options::Cap;
use crate::quota::Usage;
use crate::sys::OrLog;

impl Mount {
    /// The cap in force.
    pub fn cap(&self) -> Cap {
        self.overlay.quota.cap()
    }

    /// Replaces the cap. If the upper layer holds more already, it keeps that and gains nothing.
    ///
    /// Fails if writes can reach the upper layer in a way that no cap could stop. Returns a warning
    /// for each setting that gives way to the cap.
    pub fn set_cap(&self, cap: Cap) -> Result<Vec<String>> {
        let (overlay, quota) = (&self.overlay, &self.overlay.quota);
        let _paused = overlay.tree.pause();
        let is_first = cap.is_set() && !quota.cap().is_set() && !overlay.tree.is_read_only();
        if is_first && overlay.options.writeback_cache {
            bail!(Unsupported, "under writeback=1 a write past a cap could not be refused";
                "mount again with the cap");
        }
        if is_first && !self.server.backed_nodes().is_empty() {
            bail!(InUse, "files are open for io=passthrough, whose writes no cap sees";
                "close them, or mount again with the cap");
        }
        let io = self.server.io_mode();
        quota.set_cap(cap);
        self.save_tuning();
        if is_first && !overlay.shares_upper() {
            quota.inherit(None);
        }
        let gives_way = is_first && io != self.server.io_mode();
        Ok(Vec::from_iter(gives_way.then(|| crate::fuse::CAP_ENDS_PASSTHROUGH.into())))
    }

    /// `None` without a cap, and if the upper layer cannot be counted soon. The count then goes on.
    pub(super) fn usage(&self) -> Option<Usage> {
        const PATIENCE: Duration = Duration::from_secs(1);
        let overlay = self.overlay.clone();
        if !overlay.quota.is_enforced() || overlay.quota.is_busy_for(PATIENCE) {
            return None;
        }
        let (sender, counted) = mpsc::channel();
        let count = move || {
            let entered = overlay.tree.enter();
            let usage = overlay.quota.usage().or_log("count the upper layer").flatten();
            drop(entered);
            drop(overlay);
            // Nobody waits for a count that took too long.
            sender.send(usage).ok();
        };
        std::thread::Builder::new().spawn(count).or_log("count the upper layer")?;
        counted.recv_timeout(PATIENCE).ok()?
    }
}
