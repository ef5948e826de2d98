//! What a server leaves for its successor: records in shared memory, and open descriptors.
//!
//! The supervisor shares the server's descriptor table, so a descriptor outlives the server and a
//! record need only hold its number. Saving takes plain stores, and the server may die between any
//! two of them.

mod store;
mod words;

use std::collections::HashMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
pub use store::Store;
pub use words::{Reader, Words};

use crate::sys::{Errno, Handle, Result};

/// Changes with the meaning of any record, and with whatever else the kernel would notice: the
/// features that INIT asks for, inode numbers, and the positions in listings. An upgrade needs the
/// same on both sides.
pub const FORMAT: u64 = 3;

/// What a record is about, and so what its key means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    /// By a [`Fact`].
    Fact = 1,
    /// A lower layer's root, by its position.
    Lower,
    /// By node id.
    Node,
    /// FORGETs to come for an id that was listed without a node.
    ExpectedForgets,
    /// A change of names that is under way, by the id of a directory that it has locked.
    NameChange,
    /// A request that cannot simply be served again, by the kernel's number for it.
    Request,
    /// The opens of a node under `io=passthrough`.
    Opens,
    /// The short number for an inode number, under `ino32_t`.
    Narrowed,
    /// The number of a copy that cannot have a note, by upper inode.
    Unstored,
    /// By upper inode.
    WriteError,
    /// What is known of a lower entry's past, by a hash of its place.
    Sighting,
}

/// The things of which a mount has one.
#[derive(Clone, Copy)]
pub enum Fact {
    Upper,
    Work,
    Abilities,
    Session,
    UpperLock,
    Covered,
    Hidden,
    Device,
    Handshake,
    Mountpoint,
    CurrentDir,
    Tuning,
    LastWriteError,
    ControlSocket,
    Refreshed,
}

pub struct Saved(Mutex<Store>);

impl Saved {
    pub fn create() -> Result<Arc<Self>> {
        Ok(Arc::new(Self(Mutex::new(Store::create()?))))
    }

    /// Takes over the state whose [descriptor](Self::descriptor) had the number `state`.
    pub fn inherit(inherited: &mut Inherited, state: RawFd) -> Result<Arc<Self>> {
        Ok(Arc::new(Self(Mutex::new(Store::inherit(inherited, state)?))))
    }

    /// This lock is the last of all: none is taken under it.
    pub fn lock(&self) -> MutexGuard<'_, Store> {
        self.0.lock()
    }

    /// The number by which a successor finds everything.
    pub fn descriptor(&self) -> RawFd {
        self.lock().descriptor()
    }

    pub fn put(&self, kind: Kind, key: u64, words: &[u64]) {
        self.lock().put(kind, key, words);
    }

    pub fn get(&self, kind: Kind, key: u64) -> Option<Reader> {
        self.lock().get(kind, key)
    }

    pub fn remove(&self, kind: Kind, key: u64) {
        self.lock().remove(kind, key);
    }

    pub fn all(&self, kind: Kind) -> Vec<(u64, Reader)> {
        let mut all = Vec::new();
        self.lock().each(kind, |key, record| all.push((key, record)));
        all
    }

    /// The keys and values of records that have one word.
    pub fn pairs(&self, kind: Kind) -> impl Iterator<Item = (u64, u64)> + use<> {
        self.all(kind).into_iter().map(|(key, mut record)| (key, record.word()))
    }

    pub fn set_fact(&self, fact: Fact, words: Words) {
        self.put(Kind::Fact, fact as u64, &words);
    }

    pub fn fact(&self, fact: Fact) -> Option<Reader> {
        self.get(Kind::Fact, fact as u64)
    }
}

/// The descriptors that a dead server had open. Those that nobody takes are closed with this.
pub struct Inherited(HashMap<RawFd, OwnedFd>);

impl Inherited {
    pub fn new(descriptors: Vec<OwnedFd>) -> Self {
        Self(descriptors.into_iter().map(|fd| (fd.as_raw_fd(), fd)).collect())
    }

    /// Each stands for the descriptor that had the number beside it.
    #[cfg(test)]
    pub fn renumbered(descriptors: Vec<(RawFd, OwnedFd)>) -> Self {
        Self(descriptors.into_iter().collect())
    }

    pub fn peek(&self, number: u64) -> Option<BorrowedFd<'_>> {
        self.0.get(&(number as RawFd)).map(AsFd::as_fd)
    }

    pub fn take(&mut self, number: u64) -> Result<OwnedFd> {
        self.0.remove(&(number as RawFd)).ok_or(Errno::BADF)
    }

    pub fn handle(&mut self, number: u64) -> Result<Handle> {
        Handle::adopt(self.take(number)?)
    }
}
