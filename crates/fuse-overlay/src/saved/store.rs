//! A map in a memfd that is whole after every single store.
//!
//! A record is a header, a key and its content. The header has its length and its kind, and is
//! written last. A header of zero ends the list, and a kind of zero marks a record that is free.
//! When the memfd is full or largely free, the records are copied to a new one. A second memfd of
//! one page, the root, says which one counts.

use std::hash::BuildHasher;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::Ordering::{Relaxed, Release};

use foldhash::HashMap;
use foldhash::fast::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;
use smallvec::SmallVec;

use super::SavedDescriptors;
use super::schema::{FORMAT, Fd};
use crate::sys::{Errno, Result, SharedMemory};

/// The words of the root.
const ROOT_FORMAT: usize = 0;
const ROOT_RECORDS: usize = 1;
const ROOT_WORDS: usize = 2;
/// In place of a descriptor, once a record could not be saved.
const INCOMPLETE: u64 = u64::MAX;

const HEAD: usize = 2;
const FREE: u8 = 0;
/// Pages that are never touched cost nothing.
const FEWEST_WORDS: usize = 32 << 10;
/// Fewer free words than this are not worth a copy.
const SLACK_WORDS: usize = 4 << 10;

/// The content of a record. It comes back with zeros added, up to a whole word.
pub type Bytes = SmallVec<[u8; 128]>;

fn header(length: usize, kind: u8) -> u64 {
    (length as u64) << 8 | u64::from(kind)
}

fn key_at(records: &SharedMemory, at: u32) -> u64 {
    records[at as usize + 1].load(Relaxed)
}

pub struct Store {
    root: SharedMemory,
    records: SharedMemory,
    /// Where each record starts, by its kind and then its key. Those that last for one request thus stay
    /// in the processor's cache. The keys are in the records alone, since each node has one.
    index: Vec<HashTable<u32>>,
    hasher: RandomState,
    /// The free records, by their length.
    free: HashMap<usize, Vec<usize>>,
    free_words: usize,
    end: usize,
}

impl Store {
    pub(super) fn create() -> Result<Self> {
        let (root, records) = (SharedMemory::new(ROOT_WORDS)?, SharedMemory::new(FEWEST_WORDS)?);
        root[ROOT_FORMAT].store(FORMAT, Relaxed);
        root[ROOT_RECORDS].store(records.as_fd().as_raw_fd() as u64, Relaxed);
        Ok(Self::without_index(root, records))
    }

    fn without_index(root: SharedMemory, records: SharedMemory) -> Self {
        let (index, hasher, free) = Default::default();
        Self { root, records, index, hasher, free, free_words: 0, end: 0 }
    }

    pub(super) fn restore(descriptors: &mut SavedDescriptors, root: Fd) -> Result<Self> {
        let root = SharedMemory::open(descriptors.handle(root)?)?;
        if root.len() < ROOT_WORDS || root[ROOT_FORMAT].load(Relaxed) != FORMAT {
            return Err(Errno::PROTO);
        }
        let records = match root[ROOT_RECORDS].load(Relaxed) {
            INCOMPLETE => return Err(Errno::NOMEM),
            number => SharedMemory::open(descriptors.handle(Fd(number as RawFd))?)?,
        };
        let mut store = Self::without_index(root, records);
        loop {
            let (at, (length, kind)) = (store.end, store.header_at(store.end));
            if length == 0 {
                return Ok(store);
            }
            if length < HEAD || at + length >= store.records.len() {
                return Err(Errno::PROTO);
            }
            store.end += length;
            // Of a record that was being replaced there may be two, and either will do.
            let key = store.records[at + 1].load(Relaxed);
            match store.entry(kind, key) {
                Entry::Vacant(place) if kind != FREE => drop(place.insert(at as u32)),
                _ => store.release(at),
            }
        }
    }

    /// Copies of the root and the records, of which the second is going to have the number `records`.
    #[cfg(test)]
    pub fn copy(&self, records: RawFd) -> [std::os::fd::OwnedFd; 2] {
        let copies = [(&self.root, ROOT_WORDS), (&self.records, self.end)].map(|(from, used)| {
            let copy = SharedMemory::new(from.len()).unwrap();
            copy.iter().zip(&from[..used]).for_each(|(to, it)| to.store(it.load(Relaxed), Relaxed));
            copy
        });
        copies[0][ROOT_RECORDS].store(records as u64, Relaxed);
        copies.map(|copy| copy.as_fd().try_clone_to_owned().unwrap())
    }

    pub(super) fn descriptor(&self) -> Fd {
        Fd::of(&self.root)
    }

    pub fn is_complete(&self) -> bool {
        self.root[ROOT_RECORDS].load(Relaxed) != INCOMPLETE
    }

    /// The memory that the records occupy, free ones included.
    pub fn bytes(&self) -> u64 {
        8 * self.end as u64
    }

    fn entry(&mut self, kind: u8, key: u64) -> Entry<'_, u32> {
        let Self { index, hasher, records, .. } = self;
        index.resize_with(index.len().max(usize::from(kind) + 1), HashTable::new);
        let rehash = |at: &u32| hasher.hash_one(key_at(records, *at));
        index[usize::from(kind)].entry(
            hasher.hash_one(key),
            |at| key_at(records, *at) == key,
            rehash,
        )
    }

    fn find(&self, kind: u8, key: u64) -> Option<usize> {
        let has_key = |at: &u32| key_at(&self.records, *at) == key;
        let at = self.index.get(usize::from(kind))?.find(self.hasher.hash_one(key), has_key)?;
        Some(*at as usize)
    }

    fn header_at(&self, at: usize) -> (usize, u8) {
        let header = self.records[at].load(Relaxed);
        ((header >> 8) as usize, header as u8)
    }

    fn read(&self, at: usize) -> Bytes {
        let content = &self.records[at + HEAD..at + self.header_at(at).0];
        content.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes()).collect()
    }

    pub fn get(&self, kind: u8, key: u64) -> Option<Bytes> {
        self.find(kind, key).map(|at| self.read(at))
    }

    pub fn all(&self, kind: u8) -> impl Iterator<Item = (u64, Bytes)> {
        let starts = std::iter::successors(Some(0), |&at| Some(at + self.header_at(at).0));
        let starts =
            starts.take_while(|&at| at < self.end).filter(move |&at| self.header_at(at).1 == kind);
        starts.map(|at| (self.records[at + 1].load(Relaxed), self.read(at)))
    }

    /// The first word of a record's content, which may be changed in place.
    pub fn first_word(&self, kind: u8, key: u64) -> Option<&std::sync::atomic::AtomicU64> {
        let at = self.find(kind, key)?;
        self.records[at..at + self.header_at(at).0].get(HEAD)
    }

    pub fn put(&mut self, kind: u8, key: u64, bytes: &[u8]) {
        let length = HEAD + bytes.len().div_ceil(8);
        let Some(at) = self.allocate(length) else { return };
        let ((words, rest), mut last) = (bytes.as_chunks(), [0; 8]);
        last[..rest.len()].copy_from_slice(rest);
        self.records[at + 1].store(key, Relaxed);
        for (to, word) in
            self.records[at + HEAD..at + length].iter().zip(words.iter().chain([&last]))
        {
            to.store(u64::from_ne_bytes(*word), Relaxed);
        }
        self.records[at].store(header(length, kind), Release);
        match self.entry(kind, key) {
            Entry::Vacant(place) => drop(place.insert(at as u32)),
            Entry::Occupied(mut place) => {
                let old = std::mem::replace(place.get_mut(), at as u32);
                self.release(old as usize);
            }
        }
    }

    pub fn remove(&mut self, kind: u8, key: u64) {
        let Entry::Occupied(place) = self.entry(kind, key) else { return };
        let (at, _) = place.remove();
        self.release(at as usize);
        if self.free_words > SLACK_WORDS + self.end / 2
            && self.is_complete()
            && let Err(errno) = self.move_records(0)
        {
            log::debug!("cannot shrink the saved state: {errno}");
        }
    }

    fn release(&mut self, at: usize) {
        let (length, _) = self.header_at(at);
        self.records[at].store(header(length, FREE), Release);
        self.free.entry(length).or_default().push(at);
        self.free_words += length;
    }

    fn allocate(&mut self, length: usize) -> Option<usize> {
        if let Some(at) = self.free.get_mut(&length).and_then(Vec::pop) {
            self.free_words -= length;
            return Some(at);
        }
        if self.end + length >= self.records.len() {
            if !self.is_complete() {
                return None;
            }
            if let Err(errno) = self.move_records(length) {
                log::warn!("this mount can no longer outlive its daemon: no memory: {errno}");
                self.root[ROOT_RECORDS].store(INCOMPLETE, Release);
                return None;
            }
        }
        let at = self.end;
        self.end += length;
        // A server that died may have left half a record there.
        self.records[self.end].store(0, Relaxed);
        Some(at)
    }

    /// Copies the records that are in use to a new memfd, which has room for `more` words.
    fn move_records(&mut self, more: usize) -> Result<()> {
        let needed = self.end - self.free_words + more;
        let words = u32::try_from(FEWEST_WORDS.max(4 * needed)).or(Err(Errno::NOMEM))?;
        let new = SharedMemory::new(words as usize)?;
        let mut end = 0;
        for at in self.index.iter_mut().flatten() {
            let old = &self.records[*at as usize..];
            let old = &old[..(old[0].load(Relaxed) >> 8) as usize];
            new[end..].iter().zip(old).for_each(|(to, from)| to.store(from.load(Relaxed), Relaxed));
            *at = end as u32;
            end += old.len();
        }
        self.root[ROOT_RECORDS].store(new.as_fd().as_raw_fd() as u64, Release);
        (self.records, self.end) = (new, end);
        (self.free, self.free_words) = Default::default();
        let rehash = |at: &u32| self.hasher.hash_one(key_at(&self.records, *at));
        self.index.iter_mut().for_each(|index| index.shrink_to(2 * index.len(), rehash));
        Ok(())
    }
}
