//! Whether anybody else may have changed the upper. This is the one rule for what nodes know.
//!
//! An epoch is a time during which only this server's operations have changed the upper. What was
//! learned in one epoch counts in no other, and between epochs nothing does. A restart begins without
//! one, and `refresh`, the layer tools and a second daemon each end it.
//!
//! Looking for a second daemon takes two calls, so one look is believed for a [`TERM`]. A newcomer
//! waits that long before it changes anything. It also moves the atime of the upper's root, in case
//! it is gone again before the next look.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use layer::DirLayer;
use parking_lot::Mutex;

use crate::sys::{Access, Handle, OrLog, Result, TIME_NOW, TIME_UNCHANGED, Timespec};

pub const TERM: Duration = Duration::from_millis(50);

pub type Epoch = NonZeroU32;

/// Our locks on the upper's root, by which other daemons and the tools can tell that we serve it.
pub struct Claim {
    pub lock: Arc<Handle>,
    pub sharing: Sharing,
}

/// Who else had the upper when we came.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sharing {
    Nobody,
    Announced,
    /// A program holds the flock alone, so we cannot watch for its end.
    Unannounced,
}

impl Claim {
    /// `None` if we may not read the root.
    pub fn make(layer: &DirLayer) -> Option<Self> {
        Some(Self::with(layer.root.place().open(Access::Read).ok()?.into()))
    }

    /// `lock` is the upper's root, with any locks that the last server has taken.
    pub fn with(lock: Arc<Handle>) -> Self {
        let start = Instant::now();
        let has_others = lock.announce().and_then(|()| lock.has_other_users());
        if has_others == Ok(true) {
            lock.set_times(TIME_NOW, TIME_UNCHANGED).or_debug("tell the upper's other daemons");
        }
        let sharing = match (lock.share_lock() == Ok(false), has_others == Ok(true)) {
            (false, _) => Sharing::Nobody,
            (true, true) => Sharing::Announced,
            (true, false) => Sharing::Unannounced,
        };
        if sharing == Sharing::Announced {
            std::thread::sleep(TERM.saturating_sub(start.elapsed()));
        }
        Self { lock, sharing }
    }
}

struct Held {
    claim: Option<Claim>,
    /// The root's atime at the last look.
    atime: Option<Timespec>,
    epochs: u32,
}

pub struct Lease {
    /// A leaf.
    held: Mutex<Held>,
    /// 0 between epochs.
    epoch: AtomicU32,
    /// When to look again, in microseconds from `start`.
    due: AtomicU64,
    start: Instant,
    /// False where the upper may change with no daemon's doing.
    is_possible: bool,
}

impl Lease {
    pub fn new(claim: Option<Claim>, layer: &DirLayer) -> Self {
        let is_possible = layer.filesystem.is_local()
            && !layer.reading().lowers_change
            && claim.as_ref().is_some_and(|claim| claim.sharing != Sharing::Unannounced);
        let held = Mutex::new(Held { claim, atime: None, epochs: 0 });
        Self { held, epoch: 0.into(), due: 0.into(), start: Instant::now(), is_possible }
    }

    pub fn epoch(&self) -> Option<Epoch> {
        Epoch::new(self.epoch.load(SeqCst))
    }

    /// To be called before each request, under the pause lock.
    pub fn renew(&self, now: Instant) {
        let now = now.saturating_duration_since(self.start).as_micros() as u64;
        if self.is_possible && now >= self.due.load(SeqCst) {
            self.look(now);
        }
    }

    #[cold]
    fn look(&self, now: u64) {
        let mut held = self.held.lock();
        let alone_with = |Claim { lock, .. }: &Claim| -> Result<Option<Timespec>> {
            Ok(Some(lock.stat()?.atime).filter(|_| lock.has_other_users() == Ok(false)))
        };
        let atime = held.claim.as_ref().and_then(|claim| alone_with(claim).ok()?);
        if std::mem::replace(&mut held.atime, atime) != atime {
            held.epochs = held.epochs.wrapping_add(1);
            self.epoch.store(atime.map_or(0, |_| held.epochs), SeqCst);
        }
        self.due.store(now + TERM.as_micros() as u64, SeqCst);
    }

    /// Ends the epoch. The next request may begin another.
    pub fn revoke(&self) {
        let mut held = self.held.lock();
        held.atime = None;
        self.epoch.store(0, SeqCst);
        self.due.store(0, SeqCst);
    }

    /// Unlike the epoch, this is up to date, and may take a moment.
    pub fn is_shared(&self) -> bool {
        let held = self.held.lock();
        held.claim.as_ref().is_some_and(|claim| claim.lock.share_lock() == Ok(false))
    }

    /// Leaves the upper to others.
    pub fn give_up(&self) {
        self.held.lock().claim = None;
        self.revoke();
    }
}
