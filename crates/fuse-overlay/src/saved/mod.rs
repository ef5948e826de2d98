//! What a server saves for a restart: records in shared memory, and open descriptors.
//!
//! The supervisor shares the server's descriptor table, so a descriptor outlives the server and a
//! record need only hold its number. Saving takes plain stores, and the server may die between any
//! two of them. `restart/` puts the mount together again.

mod nodes;
pub mod schema;
mod store;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Arc;

pub use nodes::{Dormant, SavedNodes};
use parking_lot::{Mutex, MutexGuard};
use schema::{Fd, Record};
use serde::Serialize;
use serde::de::DeserializeOwned;
use store::Store;

use crate::sys::{Errno, Handle, Result};

/// The key of a record of which a mount has one.
pub const SINGLE: u64 = 0;

/// The default saves nothing, for a mount that cannot be restarted.
#[derive(Clone, Default)]
pub struct Saved(Option<Arc<Mutex<Store>>>);

/// Hands `take` the bytes of `record`.
fn encode<T>(record: &impl Serialize, take: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
    // Nearly all fit here, and a slice is filled several times as quickly as a vector.
    if let Ok(bytes) = postcard::to_slice(record, &mut [0; 256]) {
        return Some(take(bytes));
    }
    let encoded = postcard::to_extend(record, Vec::new());
    encoded
        .inspect_err(|error| log::error!("cannot save a record: {error}"))
        .ok()
        .map(|mut it| take(&mut it))
}

fn decode<R: DeserializeOwned>(bytes: &[u8]) -> Option<R> {
    let decoded = postcard::from_bytes(bytes);
    decoded.inspect_err(|error| log::error!("cannot restore a record: {error}")).ok()
}

impl Saved {
    pub fn create() -> Result<Self> {
        Ok(Self(Some(Arc::new(Store::create()?.into()))))
    }

    /// Opens the state whose [descriptor](Self::descriptor) was `state`. EPROTO for another format.
    pub fn restore(descriptors: &mut SavedDescriptors, state: Fd) -> Result<Self> {
        Ok(Self(Some(Arc::new(Store::restore(descriptors, state)?.into()))))
    }

    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    /// This lock is the last of all: none is taken under it.
    pub fn store(&self) -> Option<MutexGuard<'_, Store>> {
        self.0.as_ref().map(|store| store.lock())
    }

    /// Leads to all records. `None` if some could not be saved.
    pub fn descriptor(&self) -> Option<Fd> {
        self.store().filter(|store| store.is_complete()).map(|store| store.descriptor())
    }

    pub fn put<R: Record>(&self, key: u64, record: &R) {
        if let Some(store) = &self.0 {
            encode(record, |bytes| store.lock().put(R::KIND, key, bytes));
        }
    }

    pub fn get<R: Record>(&self, key: u64) -> Option<R> {
        decode(&self.store()?.get(R::KIND, key)?)
    }

    pub fn remove<R: Record>(&self, key: u64) {
        if let Some(mut store) = self.store() {
            store.remove(R::KIND, key);
        }
    }

    pub fn all<R: Record>(&self) -> Vec<(u64, R)> {
        let Some(store) = self.store() else { return Vec::new() };
        store.all(R::KIND).filter_map(|(key, bytes)| Some((key, decode(&bytes)?))).collect()
    }
}

/// The descriptors that the last server had open. Each stays open for as long as this lives, even
/// if its user fails and drops it, so that another server can still try.
pub struct SavedDescriptors {
    unused: HashMap<RawFd, OwnedFd>,
    in_use: Vec<Arc<Handle>>,
}

impl FromIterator<(RawFd, OwnedFd)> for SavedDescriptors {
    fn from_iter<I: IntoIterator<Item = (RawFd, OwnedFd)>>(numbered: I) -> Self {
        Self { unused: numbered.into_iter().collect(), in_use: Vec::new() }
    }
}

impl SavedDescriptors {
    pub fn peek(&self, Fd(number): Fd) -> Result<BorrowedFd<'_>> {
        self.unused.get(&number).map(AsFd::as_fd).ok_or(Errno::BADF)
    }

    /// The caller must keep this one open by itself.
    pub fn take(&mut self, Fd(number): Fd) -> Result<OwnedFd> {
        self.unused.remove(&number).ok_or(Errno::BADF)
    }

    pub fn handle(&mut self, fd: Fd) -> Result<Arc<Handle>> {
        let handle = Arc::new(Handle::adopt(self.take(fd)?)?);
        self.in_use.push(handle.clone());
        Ok(handle)
    }
}
