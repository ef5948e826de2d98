//! The records of nodes, and which of them are dormant: saved by the last server, and not looked up
//! again yet.

use std::any::Any;
use std::ffi::OsStr;
use std::hash::BuildHasher;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use foldhash::HashMap;
use parking_lot::{Mutex, MutexGuard};

use super::schema::{Record, SavedNode, Whereabouts};
use super::{Saved, decode, encode};
use crate::sys::FileType;

/// Finds the ids of dormant nodes. All else is in their records.
#[derive(Default)]
pub struct Dormant {
    /// Each id with the hash of the name that it is listed under.
    ids: HashMap<u64, Option<u64>>,
    by_name: HashMap<u64, u64>,
    /// Only the nodes whose id is not the number of the inode that their names share.
    by_inode: HashMap<u64, u64>,
    /// The directories that were woken. A dormant node may need one that the kernel has forgotten.
    pub woken_dirs: Vec<Arc<dyn Any + Send + Sync>>,
}

impl Dormant {
    fn hash(&self, parent: u64, name: &OsStr) -> u64 {
        self.by_name.hasher().hash_one((parent, name))
    }

    fn insert(&mut self, id: u64, SavedNode { summary, whereabouts }: &SavedNode) {
        self.remove(id);
        let name = whereabouts.name().map(|(parent, name)| self.hash(parent, name));
        self.ids.insert(id, name);
        self.by_name.extend(name.map(|name| (name, id)));
        let inodes = summary.upper.into_iter().chain(summary.indexed.then_some(summary.number));
        if summary.kind != FileType::Directory {
            self.by_inode.extend(inodes.filter(|&inode| inode != id).map(|inode| (inode, id)));
        }
    }

    pub fn remove(&mut self, id: u64) {
        if let Some(Some(name)) = self.ids.remove(&id)
            && self.by_name.get(&name) == Some(&id)
        {
            self.by_name.remove(&name);
        }
    }

    /// The node that probably has this name.
    pub fn named(&self, parent: u64, name: &OsStr) -> Option<u64> {
        self.by_name.get(&self.hash(parent, name)).copied()
    }
}

impl Whereabouts {
    pub fn name(&self) -> Option<(u64, &OsStr)> {
        if let Self::Named { parent, name } = self { Some((*parent, name)) } else { None }
    }
}

pub struct SavedNodes {
    saved: Saved,
    /// Locked before a shard of the table of nodes.
    dormant: Mutex<Dormant>,
    has_dormant: AtomicBool,
}

fn decode_node(bytes: &[u8]) -> Option<(u64, SavedNode)> {
    decode(bytes).map(|(lookups, node)| (u64::from_ne_bytes(lookups), node))
}

impl SavedNodes {
    /// The nodes that `saved` has already are dormant.
    pub fn new(saved: Saved) -> Self {
        let mut dormant = Dormant::default();
        for (id, bytes) in saved.store().iter().flat_map(|store| store.all(SavedNode::KIND)) {
            decode_node(&bytes).inspect(|(_, node)| dormant.insert(id, node));
        }
        Self { saved, has_dormant: (!dormant.ids.is_empty()).into(), dormant: dormant.into() }
    }

    /// Keeps the count of lookups.
    pub fn put(&self, id: u64, node: &SavedNode) {
        encode(&([0_u8; 8], node), |bytes| {
            let Some(mut store) = self.saved.store() else { return };
            let lookups =
                store.first_word(SavedNode::KIND, id).map_or(0, |count| count.load(Relaxed));
            bytes[..8].copy_from_slice(&lookups.to_ne_bytes());
            store.put(SavedNode::KIND, id, bytes);
        });
    }

    /// The count of lookups, and the record.
    pub fn get(&self, id: u64) -> Option<(u64, SavedNode)> {
        decode_node(&self.saved.store()?.get(SavedNode::KIND, id)?)
    }

    pub fn remove(&self, id: u64) {
        self.saved.remove::<SavedNode>(id);
    }

    /// The caller holds the id's shard of the table, or the dormant nodes.
    pub fn set_lookups(&self, id: u64, count: u64) {
        if let Some(store) = self.saved.store() {
            store.first_word(SavedNode::KIND, id).inspect(|word| word.store(count, Relaxed));
        }
    }

    pub fn has_dormant(&self) -> bool {
        self.has_dormant.load(Acquire)
    }

    /// `None` if no node is dormant.
    pub fn lock_dormant(&self) -> Option<MutexGuard<'_, Dormant>> {
        self.has_dormant().then(|| self.dormant.lock())
    }

    /// `None` unless this node is dormant.
    fn lock_if_dormant(&self, id: u64) -> Option<MutexGuard<'_, Dormant>> {
        self.lock_dormant().filter(|dormant| dormant.ids.contains_key(&id))
    }

    pub fn is_dormant(&self, id: u64) -> bool {
        self.lock_if_dormant(id).is_some()
    }

    /// Like [`Self::get`], for a dormant node only.
    pub fn dormant(&self, id: u64) -> Option<(u64, SavedNode)> {
        self.lock_if_dormant(id).and_then(|_locked| self.get(id))
    }

    pub fn dormant_count(&self) -> usize {
        self.lock_dormant().map_or(0, |dormant| dormant.ids.len())
    }

    pub fn dormant_ids(&self) -> Vec<u64> {
        self.lock_dormant().iter().flat_map(|dormant| dormant.ids.keys().copied()).collect()
    }

    pub fn dormant_without_name(&self) -> Vec<u64> {
        let Some(dormant) = self.lock_dormant() else { return Vec::new() };
        dormant.ids.iter().filter(|(_, name)| name.is_none()).map(|(&id, _)| id).collect()
    }

    /// The dormant nodes that may be this inode.
    pub fn dormant_with_inode(&self, inode: u64) -> Vec<u64> {
        let Some(dormant) = self.lock_dormant() else { return Vec::new() };
        let ids = dormant.by_inode.get(&inode).copied().into_iter().chain([inode]);
        ids.filter(|id| dormant.ids.contains_key(id)).collect()
    }

    /// No request may be running.
    pub fn correct_dormant(&self, id: u64, node: &SavedNode) {
        if let Some(mut dormant) = self.lock_dormant() {
            self.put(id, node);
            dormant.insert(id, node);
        }
    }

    /// False unless the node is dormant. The record stays, since a dormant child may need it.
    pub fn forget_dormant(&self, id: u64, count: u64) -> bool {
        let Some(_locked) = self.lock_if_dormant(id) else { return false };
        self.get(id).inspect(|(lookups, _)| self.set_lookups(id, lookups.saturating_sub(count)));
        true
    }

    /// Drops the dormant nodes whose count of lookups `is_needless`. The others keep their ids.
    pub fn drop_dormant(&self, is_needless: impl Fn(u64) -> bool) {
        let Some(mut dormant) = self.lock_dormant() else { return };
        let old = std::mem::take(&mut *dormant);
        for &id in old.ids.keys() {
            match self.get(id) {
                Some((lookups, node)) if !is_needless(lookups) => dormant.insert(id, &node),
                _ => self.remove(id),
            }
        }
        self.has_dormant.store(!dormant.ids.is_empty(), Release);
        drop(dormant);
        drop(old);
    }
}
