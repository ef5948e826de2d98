//! The sum of what the upper holds, and what its recently changed files are charged.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::ops::Sub;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use writeback::FileId;

use super::meter::Meter;
use super::usage::Usage;
use crate::node::Node;
use crate::sys::{Handle, OrLog, Place, RawEntry, Result, ResultExt, Stat};
use crate::tree::{Tree, or_pass_over};
use crate::upper::{CHECKPOINTS_DIR, CHECKPOINTS_LOG, OBJECTS_DIR};

/// The charges of this many files are remembered at least, and of twice as many at most.
const REMEMBERED: usize = 16 << 10;
const FEWEST_BETWEEN_SWEEPS: usize = 64;

/// A regular file without a name, which holds its blocks for as long as its node lives.
struct Deleted {
    node: Weak<Node>,
    bytes: u64,
    since: Instant,
}

pub struct Ledger {
    pub meter: Meter,
    used: Usage,
    /// A file that is in neither generation is taken to be charged what it has.
    recent: HashMap<FileId, u64>,
    older: HashMap<FileId, u64>,
    deleted: HashMap<FileId, Deleted>,
    next_sweep: usize,
    /// A measurement has failed, so the next mount must count again.
    doubtful: bool,
}

impl Ledger {
    pub fn new(meter: Meter, used: Usage) -> Self {
        let (recent, older, deleted) = Default::default();
        let next_sweep = FEWEST_BETWEEN_SWEEPS;
        Self { meter, used, recent, older, deleted, next_sweep, doubtful: false }
    }

    /// Visits the whole upper. Whiteouts are free, and so is the root's inode.
    pub fn count(tree: &Tree, meter: Meter) -> Result<Self> {
        let layer = tree.upper_layer()?;
        let mut used = Usage::new(meter.bytes(layer.root.place(), &layer.root.stat()?), 0);
        let mut linked = HashSet::new();
        let mut add = |dir: &Handle, entries: &[RawEntry]| {
            for place in entries.iter().map(|entry| dir.entry(&entry.name)) {
                let stat = layer.with_access(&[dir.place()], || place.stat_cached());
                let stat = or_pass_over(stat, place)?;
                let is_new = |it: &Stat| it.is_dir() || it.nlink == 1 || linked.insert(it.ino);
                if let Some(stat) = stat.filter(is_new) {
                    used = used + Usage::new(meter.bytes(place, &stat), 1);
                }
            }
            Ok(())
        };
        tree.walk_upper(&tree.root, |_, dir, entries| add(dir, entries))?;
        if let Some(index) = tree.index() {
            add(&index.dir, &index.entries(layer)?)?;
        }
        let mut ledger = Self::new(meter, used);
        if let Some(session) = tree.writable()?.session.existing() {
            ledger.count_checkpoints(&session.state_dir).found()?;
        }
        for node in tree.table.nodes() {
            if node.is_file() && node.state().is_unlinked() {
                ledger.adopt(node.upper_id()?, &node, tree.locate_upper(&node)?.place());
            }
        }
        Ok(ledger)
    }

    fn count_checkpoints(&mut self, state_dir: &Handle) -> Result<()> {
        let dir = state_dir.open_dir(OsStr::new(CHECKPOINTS_DIR))?;
        self.charge(self.meter.whole_blocks(dir.entry(OsStr::new(CHECKPOINTS_LOG)).stat()?.size));
        let objects = dir.open_dir(OsStr::new(OBJECTS_DIR))?;
        for entry in objects.entries()? {
            let usage = self.measure_object(objects.entry(&entry.name));
            self.charge(usage);
        }
        Ok(())
    }

    /// Nothing, if there is no such object.
    pub fn measure_object(&mut self, place: Place<'_>) -> Usage {
        let stat = place.stat().found().or_log("measure a file");
        self.doubtful |= stat.is_none();
        let file = stat.flatten().filter(Stat::is_file);
        file.map_or_else(Usage::default, |stat| Usage::new(self.meter.bytes(place, &stat), 1))
    }

    pub fn used(&self) -> Usage {
        self.used
    }

    /// What the upper holds once all files are closed. `None` if that is in doubt.
    pub fn lasting(&self) -> Option<Usage> {
        let deleted = self.deleted.values().map(|file| Usage::new(file.bytes, 1));
        (!self.doubtful).then(|| deleted.fold(self.used, Sub::sub).at_least_zero())
    }

    pub fn doubt(&mut self) {
        self.doubtful = true;
    }

    fn measure(&mut self, place: Place<'_>, stat: Option<&Stat>) -> Option<u64> {
        let stat = stat.copied().map_or_else(|| place.stat(), Ok).or_log("measure a file");
        self.doubtful |= stat.is_none();
        Some(self.meter.bytes(place, &stat?))
    }

    /// Returns the charge that it replaces.
    fn remember(&mut self, id: FileId, bytes: u64) -> Option<u64> {
        if let Some(file) = self.deleted.get_mut(&id) {
            return Some(std::mem::replace(&mut file.bytes, bytes));
        }
        let old = self.recent.insert(id, bytes).or_else(|| self.older.remove(&id));
        if self.recent.len() >= REMEMBERED {
            self.older = std::mem::take(&mut self.recent);
        }
        old
    }

    /// Whether the file's charge is remembered, as it then is for a good while.
    pub fn knows(&mut self, id: FileId) -> bool {
        self.recent.contains_key(&id)
            || self.deleted.contains_key(&id)
            || self.older.remove(&id).inspect(|&bytes| _ = self.remember(id, bytes)).is_some()
    }

    /// Charges a counted file what it has now.
    pub fn observe(&mut self, id: FileId, place: Place<'_>, stat: Option<&Stat>) {
        let Some(bytes) = self.measure(place, stat) else { return };
        let old = self.remember(id, bytes).unwrap_or(bytes);
        self.used = self.used + Usage::new(bytes, 0) - Usage::new(old, 0);
    }

    pub fn register(&mut self, id: FileId, place: Place<'_>, stat: Option<&Stat>) -> Usage {
        // The filesystem has given out the inode again, so it has freed the file that had it.
        if let Some(former) = self.deleted.remove(&id) {
            self.used = self.used - Usage::new(former.bytes, 1);
        }
        let bytes = self.measure(place, stat).unwrap_or(0);
        self.remember(id, bytes);
        Usage::new(bytes, 1)
    }

    pub fn charge(&mut self, usage: Usage) {
        self.used = self.used + usage;
    }

    /// Charges a file that had lost its name before the upper was counted.
    pub fn adopt(&mut self, id: FileId, node: &Arc<Node>, place: Place<'_>) {
        let usage = self.register(id, place, None);
        self.charge(usage);
        self.delete(id, node);
    }

    pub fn delete(&mut self, id: FileId, node: &Arc<Node>) {
        let Some(bytes) = self.recent.remove(&id).or_else(|| self.older.remove(&id)) else {
            self.doubtful |= !self.deleted.contains_key(&id);
            return;
        };
        if !node.is_file() {
            self.used = self.used - Usage::new(bytes, 1);
            return;
        }
        self.deleted
            .insert(id, Deleted { node: Arc::downgrade(node), bytes, since: Instant::now() });
        if self.deleted.len() >= self.next_sweep {
            self.free_closed_files();
        }
    }

    pub fn undelete(&mut self, id: FileId) {
        if let Some(file) = self.deleted.remove(&id) {
            self.remember(id, file.bytes);
        }
    }

    pub fn free_closed_files(&mut self) {
        let closed = self.deleted.extract_if(|_, file| file.node.strong_count() == 0);
        self.used = closed.map(|(_, file)| Usage::new(file.bytes, 1)).fold(self.used, Sub::sub);
        self.next_sweep = FEWEST_BETWEEN_SWEEPS.max(2 * self.deleted.len());
    }

    pub fn has_deleted_files(&self) -> bool {
        !self.deleted.is_empty()
    }

    pub fn has_deleted_within(&self, time: Duration) -> bool {
        self.deleted.values().any(|file| file.bytes > 0 && file.since.elapsed() < time)
    }
}
