//! A file knows its attributes and a directory its names, while nobody else can have changed them.
//!
//! `upper/lease.rs` says when that is. Our own changes go through a [`Changing`], which forgets all
//! that its holder does not vouch for. Nothing is destroyed on the strength of what is known: the
//! upper filesystem itself refuses a name that is taken, or a directory that is not empty.
//!
//! Files that have several names, or that the kernel may write to directly, know nothing. Nor is a
//! directory's own size or time ever known, since each change of its entries moves those.

use std::ffi::OsStr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Instant, SystemTime};

use layer::LayerListing;
use layer::format::names::{self, DEFAULT_ACL};

use super::Tree;
use crate::node::{Attributes, Facts, Moment, Node};
use crate::options::IoMode;
use crate::sys::{Errno, Handle, OrLog, Result, Stat, timespec};
use crate::upper::Epoch;

/// Listing a small directory costs about as much as this many probes.
const FEWEST_PROBES: u32 = 16;
/// A larger one costs a probe more for this many of its bytes.
const BYTES_PER_PROBE: u64 = 256;

/// A node's upper file, open for a change. Dropping this forgets what the change may have outdated.
pub struct Changing<'a> {
    node: &'a Node,
    handle: Arc<Handle>,
    outdated: Facts,
}

impl<'a> Changing<'a> {
    /// No change through a descriptor alters a directory's entries.
    pub fn new(node: &'a Node, handle: Arc<Handle>) -> Self {
        Self { node, handle, outdated: !Facts::ENTRIES }
    }

    /// For a change of the mode, the owner, the times or a marker, and of nothing else.
    pub fn attributes_only(mut self) -> Self {
        self.outdated = Facts::STAT;
        self
    }

    /// The change was a write of `length` bytes, and nothing else.
    pub fn wrote(mut self, offset: u64, length: u64) {
        let mut state = self.node.state();
        let Some(&(mut attributes)) = state.attributes() else { return };
        self.outdated = Facts::TIMES;
        self.outdated.set(Facts::NO_GAPS, offset > attributes.size);
        attributes.size = attributes.size.max(if length > 0 { offset + length } else { 0 });
        state.keep_attributes(attributes);
        // Under the lock, so that no older size can be learned in between.
        drop(self);
    }

    /// The descriptor, for a holder who changes nothing through it, or whose file knows nothing.
    pub fn share(&self) -> Arc<Handle> {
        self.handle.clone()
    }
}

impl std::ops::Deref for Changing<'_> {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for Changing<'_> {
    fn drop(&mut self) {
        self.node.knowledge.forget(self.outdated);
    }
}

impl Tree {
    /// To be called before each request, under the pause lock.
    pub fn renew_lease(&self, now: Instant) {
        self.writable().into_iter().for_each(|upper| upper.lease.renew(now));
    }

    /// For work outside a request that must miss nothing of the upper, whoever has put it there.
    pub fn end_epoch(&self) {
        self.writable().into_iter().for_each(|upper| upper.lease.revoke());
    }

    /// A temporary mode moves a ctime behind the node's back, so it counts as another epoch.
    pub fn epoch(&self) -> Option<Epoch> {
        let upper = self.writable().ok()?;
        Epoch::new(upper.lease.epoch()?.get().wrapping_add(upper.layer.widenings() as u32))
    }

    pub fn facts(&self, node: &Node) -> Facts {
        self.epoch().map_or(Facts::empty(), |epoch| node.knowledge.facts(epoch))
    }

    pub fn knows(&self, node: &Node, facts: Facts) -> bool {
        self.facts(node).contains(facts)
    }

    pub(super) fn moment(&self, node: &Node) -> Option<Moment> {
        self.epoch().map(|epoch| node.knowledge.moment(epoch))
    }

    /// The stored attributes, if `facts` are known.
    pub fn recall(&self, node: &Node, facts: Facts) -> Option<Stat> {
        let state = node.state();
        let attributes = state.attributes().filter(|_| self.knows(node, facts))?;
        Some(attributes.stat(&self.upper_layer().ok()?.root_stat))
    }

    /// Like [`Self::getattr`], for a caller who can do with a guess at the times and the blocks.
    pub fn rough_attributes(&self, node: &Arc<Node>) -> Result<Stat> {
        let Some(mut stat) = self.recall(node, Facts::ATTRIBUTES) else {
            return self.getattr(node);
        };
        if !self.knows(node, Facts::TIMES) {
            let now = timespec(SystemTime::now());
            (stat.mtime, stat.ctime, stat.blocks) = (now, now, stat.size.div_ceil(512));
        }
        self.shown(node, stat)
    }

    /// The node's upper file had `stat` after `moment`, and then `others` were true of it too.
    pub(super) fn learn(&self, node: &Node, moment: Option<Moment>, stat: &Stat, others: Facts) {
        let (Some(moment), Ok(upper)) = (moment, self.upper_layer()) else { return };
        if node.is_dir() && stat.mount == upper.root_stat.mount {
            node.knowledge.learn(moment, others);
        }
        let Some((attributes, facts)) = Attributes::of(stat, &upper.root_stat) else { return };
        let mut state = node.state();
        let is_plain = self.options.io != IoMode::Passthrough
            && state.lower().is_none()
            && state.locator().is_none()
            && state.links().len() == 1;
        if is_plain && node.knowledge.learn(moment, facts | others) {
            if state.attributes().is_some_and(|old| old.size != stat.size) {
                node.knowledge.forget(Facts::NO_GAPS);
            }
            state.keep_attributes(attributes);
        }
    }

    /// The node's file is new, and was made with `stat` during `epoch`. Nobody else has the node yet.
    pub fn learn_new(&self, node: &Node, epoch: Option<Epoch>, stat: &Stat, has_default_acl: bool) {
        let facts = match node.is_dir() {
            true if has_default_acl => Facts::ENTRIES,
            true => Facts::ENTRIES | Facts::NO_DEFAULT_ACL,
            false => Facts::NO_CAPABILITY | Facts::NO_GAPS,
        };
        self.learn(node, epoch.map(|epoch| node.knowledge.moment(epoch)), stat, facts);
    }

    /// A lower directory is about to get a copy, which is empty, and has `stat`.
    pub fn learn_copied_dir(&self, dir: &Node, stat: &Stat) {
        self.learn(dir, self.moment(dir), stat, Facts::ENTRIES);
    }

    /// `handle` is the upper directory of `dir`.
    pub fn default_acl(&self, dir: &Node, handle: &Handle) -> Result<Option<Vec<u8>>> {
        if self.knows(dir, Facts::NO_DEFAULT_ACL) {
            return Ok(None);
        }
        // Only a directory that knows its names is known to be on the upper's own filesystem.
        let moment = self.moment(dir).filter(|_| self.knows(dir, Facts::NAMES));
        let acl = self.upper_layer()?.stored_xattr(handle.place(), OsStr::new(DEFAULT_ACL))?;
        if let Some(moment) = moment.filter(|_| acl.is_none()) {
            dir.knowledge.learn(moment, Facts::NO_DEFAULT_ACL);
        }
        Ok(acl)
    }

    /// What is known of the upper directory's entries, if no node has `name` there. With `NAMES`, the
    /// name is then free or has a whiteout. The caller holds the entries lock of `dir`.
    pub fn facts_without(&self, dir: &Node, name: &OsStr) -> Facts {
        // A node that is being dropped has the facts forgotten before it gives up its name.
        let is_free = dir.directory().is_ok_and(|directory| !directory.has_child(name));
        if is_free && !names::looks_like_whiteout(name) { self.facts(dir) } else { Facts::empty() }
    }

    /// Counts a name that the upper directory `handle` lacked. Once a listing would have paid for itself,
    /// one tells whether all of its names have nodes. The caller holds the entries lock of `dir`.
    pub(super) fn count_wasted_probe(&self, dir: &Node, handle: &Handle) {
        let (Some(moment), Ok(directory)) = (self.moment(dir), dir.directory()) else { return };
        let wasted = directory.wasted_probes.fetch_add(1, Relaxed).wrapping_add(1);
        if wasted < FEWEST_PROBES || !wasted.is_power_of_two() || self.knows(dir, Facts::NAMES) {
            return;
        }
        let list = || -> Result<()> {
            let stat = handle.stat()?;
            if stat.size / BYTES_PER_PROBE > wasted.into() {
                return Ok(());
            }
            let listing = self.upper_layer()?.list(handle)?;
            let has_node = |name| directory.child(name).is_some_and(|child| child.is_upper());
            if listing.entries.iter().all(|entry| has_node(&entry.name)) {
                let facts =
                    if listing.whiteouts.is_empty() { Facts::ENTRIES } else { Facts::NAMES };
                self.learn(dir, Some(moment), &stat, facts);
                directory.wasted_probes.store(0, Relaxed);
            }
            Ok(())
        };
        list().or_debug("learn a directory's names");
    }

    /// The upper directory has just been listed. The caller holds the entries lock of `dir`.
    pub(super) fn check_names(&self, dir: &Node, listing: &LayerListing) {
        let Some(directory) = dir.directory().ok().filter(|_| self.knows(dir, Facts::NAMES)) else {
            return;
        };
        if !listing.entries.iter().all(|entry| directory.has_child(&entry.name)) {
            dir.knowledge.forget(Facts::ENTRIES);
        }
    }

    /// Runs `add`, which gives `dir` a name. A failure may have left an entry behind, or have come of
    /// a whiteout that nobody knew of, so then the disk is asked from here on.
    pub fn adding_name<T>(&self, dir: &Node, add: impl Fn() -> Result<T>) -> Result<T> {
        match add() {
            Err(errno) if dir.knowledge.forget(Facts::ENTRIES) && errno == Errno::EXIST => add(),
            outcome => outcome,
        }
    }
}
