//! The cap on what the upper layer holds: `max_size` and `max_inodes`.
//!
//! An operation reserves the most that it can take, acts, and then has its files measured, so the
//! count follows the blocks that the filesystem really gave. `meter` says what a file is charged,
//! `ledger` keeps the sum, and `saved` carries it to the next mount. Without a cap, each call here
//! reads one flag and returns.

mod change;
mod ledger;
mod meter;
mod saved;
mod usage;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ledger::Ledger;
use meter::Meter;
pub use saved::SavedCount;
pub use usage::Usage;
use writeback::FileId;

use crate::node::Node;
use crate::options::Cap;
use crate::sync::Mutex;
use crate::sys::{OrLog, Place, Result, ResultExt, Stat, StatVfs};
use crate::tree::Tree;
use crate::upper::Overhead;

/// The kernel says that a deleted file is closed only after `unlink` or `close` has returned. So a
/// call that finds no room waits this long for that news.
const FORGET_PATIENCE: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_millis(1);
/// More than one write can take.
const NEARLY_FULL: i64 = 2 << 20;
/// The baseline may take one part in this many.
const BASELINE_SHARE: u64 = 8;

pub struct Quota {
    tree: Arc<Tree>,
    /// Changes only while the pause lock is held exclusively.
    enforced: AtomicBool,
    /// A copy of the state's, for those who must not wait for a count.
    cap: parking_lot::Mutex<Cap>,
    /// A leaf lock, except while the upper is counted. No change is under way then.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    cap: Cap,
    /// `None` until the upper has been counted.
    ledger: Option<Ledger>,
    overhead: Arc<Overhead>,
    /// What the operations under way may still take.
    reserved: Usage,
    /// Where to leave the count for the next mount.
    file: Option<saved::CountFile>,
}

impl State {
    /// What the user is shown. `None` until the upper has been counted.
    fn used(&self) -> Option<Usage> {
        let ledger = self.ledger.as_ref()?;
        Some(
            ledger.used()
                + Usage::new(self.overhead.baseline_in_blocks_of(ledger.meter.block()), 0),
        )
    }

    fn current_usage(&mut self) -> Option<Usage> {
        self.ledger.as_mut()?.free_closed_files();
        self.used().map(Usage::at_least_zero)
    }

    /// Negative where the mount holds more than the cap. The files that renames have replaced take
    /// room and are not shown, since a change that finds none has them freed.
    fn room(&self) -> Usage {
        let (bytes, files) = self.overhead.replaced();
        let held = self.used().unwrap_or_default() + Usage::new(bytes, files as i64);
        Usage::of_cap(self.cap) - held - self.reserved
    }
}

/// Lifts the cap until it is dropped, after which the upper is counted afresh.
pub struct Suspension<'a>(&'a Quota);

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        self.0.recount();
        self.0.set_cap(self.0.cap());
    }
}

impl Quota {
    pub fn new(tree: Arc<Tree>, cap: Cap) -> Self {
        let overhead =
            tree.writable().map_or_else(|_| Arc::default(), |it| it.session.overhead.clone());
        let state = Mutex::new(State { overhead, ..State::default() });
        let quota = Self { tree, enforced: false.into(), cap: cap.into(), state };
        quota.set_cap(cap);
        quota
    }

    pub fn cap(&self) -> Cap {
        *self.cap.lock()
    }

    pub fn is_enforced(&self) -> bool {
        self.enforced.load(Relaxed)
    }

    /// The caller holds the pause lock exclusively.
    pub fn set_cap(&self, cap: Cap) {
        let mut state = self.state.lock();
        (state.cap, *self.cap.lock()) = (cap, cap);
        state.ledger.take_if(|_| !cap.is_set());
        self.enforced.store(cap.is_set() && !self.tree.is_read_only(), Relaxed);
    }

    /// Has the upper counted afresh when that is next needed. The caller holds the pause lock
    /// exclusively.
    pub fn recount(&self) {
        self.state.lock().ledger = None;
    }

    /// The caller holds the pause lock exclusively for as long as the result lives.
    pub fn suspend(&self) -> Suspension<'_> {
        self.enforced.store(false, Relaxed);
        Suspension(self)
    }

    /// Counts the upper, unless that has been done. Every change begins with this, so none runs
    /// meanwhile. The caller holds the pause lock, and no other.
    pub fn ensure_counted(&self) -> Result<()> {
        if !self.is_enforced() {
            return Ok(());
        }
        let mut state = self.state.lock();
        if state.ledger.is_none() {
            state.ledger = Some(Ledger::count(&self.tree, Meter::probe(&self.tree)?)?);
        }
        Ok(())
    }

    fn with_ledger<T>(&self, act: impl FnOnce(&mut Ledger) -> T) -> Option<T> {
        self.is_enforced().then(|| self.state.lock().ledger.as_mut().map(act))?
    }

    /// Whether a change may have to wait for the count, or for a file to be freed.
    pub fn may_wait(&self) -> bool {
        self.is_enforced() && {
            let state = self.state.lock();
            let is_tight = state.room().bytes < NEARLY_FULL;
            let may_clear =
                |ledger: &Ledger| ledger.has_deleted_files() || state.overhead.replaced().1 > 0;
            state.ledger.as_ref().is_none_or(|ledger| is_tight && may_clear(ledger))
        }
    }

    /// `None` without a cap. The caller holds the pause lock, and no other.
    pub fn usage(&self) -> Result<Option<Usage>> {
        self.ensure_counted()?;
        Ok(self.is_enforced().then(|| self.state.lock().current_usage()).flatten())
    }

    /// Whether a count has been going on for `time`.
    pub fn is_busy_for(&self, time: Duration) -> bool {
        self.state.try_lock_for(time).is_none()
    }

    /// Deleting always works and cannot be undone, so its records must not be able to fill the cap.
    pub fn has_room_for_baseline(&self) -> bool {
        let cap = self.is_enforced().then(|| self.cap().max_size).flatten();
        let overhead = self.tree.writable().ok().map(|upper| &upper.session.overhead);
        cap.zip(overhead)
            .is_none_or(|(cap, it)| it.baseline_bytes.load(Relaxed) < cap / BASELINE_SHARE)
    }

    /// Makes the upper filesystem's figures those of the cap. The caller holds the pause lock, and
    /// no other.
    pub fn limit(&self, disk: &mut StatVfs) -> Result<()> {
        let deadline = Instant::now() + FORGET_PATIENCE;
        let is_freeing = |ledger: &mut Ledger| {
            ledger.free_closed_files();
            ledger.has_deleted_within(FORGET_PATIENCE) && Instant::now() < deadline
        };
        while self.with_ledger(is_freeing) == Some(true) {
            std::thread::sleep(POLL);
        }
        let Some(used) = self.usage()? else { return Ok(()) };
        let cap = self.cap();
        if let Some(size) = cap.max_size {
            let block = disk.f_frsize.max(1);
            let free = size.saturating_sub(used.bytes as u64) / block;
            // A filesystem without a limit of its own, as tmpfs can be, reports no blocks at all.
            disk.f_bavail = if disk.f_blocks == 0 { free } else { free.min(disk.f_bavail) };
            (disk.f_blocks, disk.f_bfree) = (size / block, free);
        }
        if let Some(inodes) = cap.max_inodes {
            let free = inodes.saturating_sub(used.inodes as u64);
            disk.f_ffree = if disk.f_files == 0 { free } else { free.min(disk.f_ffree) };
            disk.f_files = inodes;
        }
        Ok(())
    }

    /// Measures a new upper file that no other request can reach yet. Returns what to
    /// [charge](Self::charge) once it is there to stay.
    pub fn register(&self, id: FileId, place: Place<'_>, stat: Option<&Stat>) -> Usage {
        self.with_ledger(|ledger| ledger.register(id, place, stat)).unwrap_or_default()
    }

    /// `node` has the file that `usage` was registered for, perhaps without a name. The caller
    /// holds no state of a node.
    pub fn charge(&self, node: &Arc<Node>, usage: Usage) {
        if self.with_ledger(|ledger| ledger.charge(usage)).is_some() {
            let state = node.state();
            let nameless = state.upper_id().filter(|_| state.is_unlinked());
            drop(state);
            nameless.into_iter().for_each(|id| self.lost_last_name(node, id));
        }
    }

    /// To be called before an upper file loses a name, with its stored attributes.
    pub fn before_removal(&self, id: FileId, place: Place<'_>, stat: &Stat) {
        self.with_ledger(|ledger| ledger.observe(id, place, Some(stat)));
    }

    /// A regular file stays charged until its node is gone, because it may be open.
    pub fn lost_last_name(&self, node: &Arc<Node>, id: FileId) {
        self.with_ledger(|ledger| ledger.delete(id, node));
    }

    /// Runs `change`, which makes, replaces or removes the checkpoints' object at `place`.
    pub fn recharging(&self, place: Place<'_>, change: impl FnOnce() -> Result<()>) -> Result<()> {
        let measure =
            || self.with_ledger(|ledger| ledger.measure_object(place)).unwrap_or_default();
        let (before, changed, after) = (measure(), change(), measure());
        self.with_ledger(|ledger| ledger.charge(after - before));
        changed
    }

    /// The log of the checkpoints has gone from `old` bytes to `new`.
    pub fn log_resized(&self, old: u64, new: u64) {
        self.with_ledger(|it| it.charge(it.meter.whole_blocks(new) - it.meter.whole_blocks(old)));
    }

    /// A file without a name has been linked.
    pub fn gained_first_name(&self, id: FileId) {
        self.with_ledger(|ledger| ledger.undelete(id));
    }

    /// Takes over what the last mount has left, and prepares to do the same for the next. No other
    /// daemon may be serving the upper, and no request may be running.
    pub fn inherit(&self, saved: Option<SavedCount>) {
        let Ok(upper) = self.tree.writable() else { return };
        let mut state = self.state.lock();
        if let Some(saved) = saved
            && let Some(meter) = Meter::probe(&self.tree).or_log("examine the upper filesystem")
        {
            state.ledger = saved.made_with(meter).map(|used| Ledger::new(meter, used));
        }
        state.file = saved::CountFile::create(upper).or_log("create the file for the upper's size");
    }

    /// Leaves the count for the next mount. No request may run from here on.
    pub fn save(&self) {
        let state = self.state.lock();
        let (Some(file), Some(ledger)) = (&state.file, &state.ledger) else { return };
        if let Some((upper, used)) = self.tree.writable().ok().zip(ledger.lasting()) {
            // An engine may have deleted the workdir by now.
            file.write(upper, used, ledger.meter).found().or_log("save the upper's size");
        }
    }
}
