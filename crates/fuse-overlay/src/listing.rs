//! The names of a merged directory, in the order of their cookies.
//!
//! A cookie is a hash of the name, so a position stays valid however the directory changes.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::hash::{BuildHasher, RandomState};
use std::os::unix::ffi::OsStrExt;

use crate::layer::LayerListing;
use crate::sys::FileType;

/// Cookies 1 and 2 belong to `.` and `..`.
pub const FIRST_COOKIE: u64 = 3;
/// A 32-bit program fails on a position of 2^31 or more. The rest is room for collisions.
const HASHES: u64 = (1 << 31) - (1 << 20);

/// Makes cookies. It is keyed, so that no layer can choose names that collide.
#[derive(Default)]
pub struct Cookies {
    hasher: RandomState,
}

impl Cookies {
    fn of(&self, name: &OsStr) -> u64 {
        FIRST_COOKIE + self.hasher.hash_one(name.as_bytes()) % HASHES
    }
}

#[derive(Clone, Copy)]
struct Slot {
    cookie: u64,
    start: u32,
    length: u8,
    kind: FileType,
    depth: u16,
}

#[derive(Clone, Copy, Debug)]
pub struct Listed<'a> {
    pub cookie: u64,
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
}

impl Listing {
    fn listed(&self, slot: &Slot) -> Listed<'_> {
        let name = OsStr::from_bytes(&self.names[slot.start as usize..][..slot.length.into()]);
        Listed { cookie: slot.cookie, name, kind: slot.kind, depth: slot.depth.into() }
    }

    /// The entries that come after position `cookie`.
    pub fn after(&self, cookie: u64) -> impl Iterator<Item = Listed<'_>> {
        let start = self.slots.partition_point(|slot| slot.cookie <= cookie);
        self.slots[start..].iter().map(|slot| self.listed(slot))
    }

    pub fn find(&self, cookies: &Cookies, name: &OsStr) -> Option<Listed<'_>> {
        let wanted = cookies.of(name);
        let run = self.after(wanted - 1).zip(wanted..);
        let mut run = run.take_while(|(entry, next)| entry.cookie == *next).map(|(entry, _)| entry);
        run.find(|entry| entry.name == name)
    }

    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn bytes(&self) -> usize {
        128 + self.names.len() + self.slots.len() * size_of::<Slot>()
    }
}

/// Merges directories, topmost first.
pub struct Merger<'a> {
    cookies: &'a Cookies,
    listing: Listing,
    decided: HashSet<OsString>,
    depth: u16,
}

impl<'a> Merger<'a> {
    pub fn new(cookies: &'a Cookies) -> Self {
        Self { cookies, listing: Listing::default(), decided: HashSet::new(), depth: 0 }
    }

    fn offer(&mut self, name: &OsStr, kind: FileType) {
        let (Ok(start), Ok(length)) = (self.listing.names.len().try_into(), name.len().try_into())
        else {
            return;
        };
        if !self.decided.contains(name) {
            let cookie = self.cookies.of(name);
            self.listing.slots.push(Slot { cookie, start, length, kind, depth: self.depth });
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
        let Listing { mut slots, mut names } = self.listing;
        let name = |slot: &Slot| &names[slot.start as usize..][..slot.length.into()];
        slots.sort_unstable_by(|a, b| a.cookie.cmp(&b.cookie).then_with(|| name(a).cmp(name(b))));
        // Names with one hash take the positions that follow it.
        let mut previous = 0;
        for slot in &mut slots {
            slot.cookie = slot.cookie.max(previous + 1);
            previous = slot.cookie;
        }
        slots.shrink_to_fit();
        names.shrink_to_fit();
        Listing { slots, names }
    }
}
