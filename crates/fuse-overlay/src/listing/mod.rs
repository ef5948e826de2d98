//! The names of a merged directory, in an order that is the same in every mount.
//!
//! Names are sorted by a hash, which is also their cookie, so a reader's position stays valid however
//! the directory changes. Anyone can work out names that collide, so no step here takes longer for
//! them. `positions` gives them cookies of their own.

mod positions;

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

use layer::LayerListing;
pub use positions::{LiveListing, Positions};
use siphasher::sip::SipHasher13;

use crate::sys::FileType;

/// Cookies 1 and 2 belong to `.` and `..`.
pub const FIRST_COOKIE: u32 = 3;
/// A 32-bit program fails on a position of 2^31 or more. The rest is room for collisions.
const HASHES: u32 = (1 << 31) - (1 << 24);

/// Fixed for ever, because class paths and archives depend on the order.
fn long_hash(name: &OsStr) -> u64 {
    SipHasher13::new().hash(name.as_bytes())
}

/// The name's cookie, unless another name has that.
pub fn hash(name: &OsStr) -> u32 {
    FIRST_COOKIE + (long_hash(name) % u64::from(HASHES)) as u32
}

#[derive(Clone, Copy)]
struct Slot {
    hash: u32,
    start: u32,
    length: u8,
    kind: FileType,
    depth: u16,
}

#[derive(Clone, Copy, Debug)]
pub struct Listed<'a> {
    pub hash: u32,
    pub name: &'a OsStr,
    /// As the layer stores it, and maybe `Unknown`.
    pub kind: FileType,
    /// Which of the merged directories is the first to have the name.
    pub depth: usize,
}

#[derive(Default)]
pub struct Listing {
    slots: Vec<Slot>,
    names: Vec<u8>,
    has_collisions: bool,
}

impl Listing {
    fn listed(&self, slot: &Slot) -> Listed<'_> {
        let name = OsStr::from_bytes(&self.names[slot.start as usize..][..slot.length.into()]);
        Listed { hash: slot.hash, name, kind: slot.kind, depth: slot.depth.into() }
    }

    /// The entries whose hash is greater than `cookie`.
    pub fn after(&self, cookie: u64) -> impl Iterator<Item = Listed<'_>> {
        let start = self.slots.partition_point(|slot| u64::from(slot.hash) <= cookie);
        self.slots[start..].iter().map(|slot| self.listed(slot))
    }

    pub fn find(&self, name: &OsStr) -> Option<Listed<'_>> {
        let wanted = hash(name);
        let found = self.slots.binary_search_by(|slot| {
            slot.hash.cmp(&wanted).then_with(|| self.listed(slot).name.cmp(name))
        });
        Some(self.listed(&self.slots[found.ok()?]))
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn bytes(&self) -> usize {
        128 + self.names.len() + self.slots.len() * size_of::<Slot>()
    }
}

/// Merges directories, topmost first.
#[derive(Default)]
pub struct Merger {
    listing: Listing,
    decided: HashSet<OsString>,
    depth: u16,
}

impl Merger {
    fn offer(&mut self, name: &OsStr, kind: FileType) {
        let (Ok(start), Ok(length)) = (self.listing.names.len().try_into(), name.len().try_into())
        else {
            return;
        };
        if !self.decided.contains(name) {
            let (hash, depth) = (hash(name), self.depth);
            self.listing.slots.push(Slot { hash, start, length, kind, depth });
            self.listing.names.extend(name.as_bytes());
        }
    }

    pub fn add(&mut self, layer: LayerListing, more_below: bool) {
        for entry in &layer.entries {
            self.offer(&entry.name, entry.kind);
        }
        if more_below {
            self.decided.extend(layer.entries.into_iter().map(|entry| entry.name));
            self.decided.extend(layer.whiteouts);
        }
        self.depth += 1;
    }

    pub fn add_merged(&mut self, below: &Listing) {
        for entry in below.after(0) {
            self.offer(entry.name, entry.kind);
        }
    }

    pub fn finish(self) -> Listing {
        let Listing { mut slots, mut names, .. } = self.listing;
        let name = |slot: &Slot| &names[slot.start as usize..][..slot.length.into()];
        slots.sort_unstable_by(|a, b| a.hash.cmp(&b.hash).then_with(|| name(a).cmp(name(b))));
        let has_collisions = slots.windows(2).any(|pair| pair[0].hash == pair[1].hash);
        slots.shrink_to_fit();
        names.shrink_to_fit();
        Listing { slots, names, has_collisions }
    }
}
