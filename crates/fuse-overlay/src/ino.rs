//! Inode numbers that are the same in every mount of the same layers, and never collide.
//!
//! A number is a prefix for the filesystem, followed by the inode number there. Notes store it in
//! that form. Programs are shown a shorter one, which stands for it one to one:
//!
//! | From | Shown for |
//! |---|---|
//! | 2 | the layers' own filesystems, interleaved, so that small numbers stay small |
//! | 2^52 | other filesystems, where the inode number has 32 bits |
//! | 2^52 + 2^51 | other filesystems, where it is longer |
//! | 2^53 | what fits nowhere else, and is too long for JavaScript |

use std::collections::HashMap;

use dashmap::DashMap;
use layer::format::Origin;
use parking_lot::Mutex;

use crate::saved::Saved;
use crate::saved::schema::{Narrowed, Unstored};
use crate::sys::Stat;

const SHIFT: u32 = 44;
/// Prefixes from here on are handed out by hash. The top bit of a number stays clear.
const FIRST_HASHED: u64 = 1 << 12;
const HASHED: u64 = (1 << 19) - FIRST_HASHED;
pub const ROOT: u64 = 1;

const SHOWN_SHORT: u64 = 1 << 52;
const SHOWN_LONG: u64 = SHOWN_SHORT + (1 << 51);
const SHOWN_REST: u64 = 1 << 53;

/// Hands out prefixes by hash, so that each owner gets the same one in every mount.
#[derive(Default)]
struct Prefixes(Mutex<HashMap<u64, (u64, u64)>>);

impl Prefixes {
    /// Only a filesystem with random inode numbers asks for so many that none is left.
    fn of(&self, hash: u64, owner: (u64, u64)) -> Option<u64> {
        let mut taken = self.0.lock();
        let mut candidates = (0..64).map(|step| FIRST_HASHED + (hash % HASHED + step) % HASHED);
        candidates.find(|&free| *taken.entry(free).or_insert(owner) == owner)
    }
}

pub struct Numbering {
    /// The upper filesystem first, so that the usual case shows the real numbers.
    devices: Vec<u64>,
    /// Stands for the lower layers and their order.
    fingerprint: u64,
    /// Prefixes of mounts inside a layer and of inode numbers too long for `SHIFT`.
    hashed: Prefixes,
    /// Stand for the upper halves of the numbers that are shown from `SHOWN_LONG` on.
    shortened: Prefixes,
    /// With `ino32_t`: the short numbers given to those that do not fit.
    narrowed: Option<Mutex<HashMap<u64, u64>>>,
    /// The numbers that copied-up files keep although they cannot carry a note, by upper inode.
    unstored: DashMap<u64, u64>,
    saved: Saved,
}

/// Fixed for ever, because seals are stored.
fn mix(a: u64, b: u64) -> u64 {
    let product = (a.rotate_left(29) ^ b).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

/// Tells the files apart that the upper filesystem gives one inode number, one after the other.
pub fn generation(stat: &Stat) -> u32 {
    stat.btime.map_or(0, |born| mix(born.tv_sec as u64, born.tv_nsec as u64) as u32)
}

impl Numbering {
    pub fn new(upper: Option<&Stat>, lowers: &[Stat], fit_32_bits: bool, saved: &Saved) -> Self {
        let mut devices = Vec::new();
        let mut fingerprint = 0;
        devices.extend(upper.map(|root| root.dev));
        for root in lowers {
            let known = devices.iter().position(|&dev| dev == root.dev);
            fingerprint = mix(mix(fingerprint, known.unwrap_or(devices.len()) as u64), root.ino);
            devices.extend(known.is_none().then_some(root.dev));
        }
        let restored = || saved.all().into_iter().map(|(long, Narrowed(short))| (long, short));
        let narrowed = fit_32_bits.then(|| Mutex::new(restored().collect()));
        let mut unstored = DashMap::with_shard_amount(2);
        unstored.extend(saved.all().into_iter().map(|(inode, Unstored(number))| (inode, number)));
        let (hashed, shortened) = Default::default();
        Self { devices, fingerprint, hashed, shortened, narrowed, unstored, saved: saved.clone() }
    }

    pub fn number(&self, stat: &Stat) -> u64 {
        let (high, low) = (stat.ino >> SHIFT, stat.ino & ((1 << SHIFT) - 1));
        let prefix = match self.devices.iter().position(|&dev| dev == stat.dev) {
            Some(index) if high == 0 && (index > 0 || low > ROOT) => index as u64,
            Some(index) => self.hashed_prefix(mix(index as u64, high), (stat.dev, high)),
            None => self.hashed_prefix(mix(!stat.dev, high), (stat.dev, high)),
        };
        prefix << SHIFT | low
    }

    fn hashed_prefix(&self, hash: u64, owner: (u64, u64)) -> u64 {
        self.hashed.of(hash, owner).unwrap_or(FIRST_HASHED + hash % HASHED)
    }

    fn shortened(&self, number: u64) -> u64 {
        let (prefix, low) = (number >> SHIFT, number & ((1 << SHIFT) - 1));
        let count = self.devices.len() as u64;
        match prefix {
            _ if number == ROOT => ROOT,
            _ if prefix < count && (1..SHOWN_SHORT / count).contains(&low) => low * count + prefix,
            // There are at most 2,001 layers, so this stays below the hashed prefixes.
            ..FIRST_HASHED => SHOWN_REST + number,
            _ if low >> 32 == 0 => SHOWN_SHORT | prefix << 32 | low,
            _ => match self.shortened.of(mix(0, number >> 32), (0, number >> 32)) {
                Some(prefix) => SHOWN_LONG | prefix << 32 | low & u64::from(u32::MAX),
                None => number,
            },
        }
    }

    /// The `st_ino` that programs see for `number`.
    pub fn shown(&self, number: u64) -> u64 {
        const FIRST_NARROWED: u64 = 1 << 31;
        let number = self.shortened(number);
        let Some(narrowed) = self.narrowed.as_ref().filter(|_| number >= FIRST_NARROWED) else {
            return number;
        };
        let mut narrowed = narrowed.lock();
        let next = FIRST_NARROWED + narrowed.len() as u64;
        *narrowed.entry(number).or_insert_with(|| {
            self.saved.put(number, &Narrowed(next));
            next
        })
    }

    /// What to store in the upper file `copy` so that it keeps `number`.
    pub fn origin(&self, number: u64, copy: &Stat) -> Origin {
        Origin { number, seal: mix(mix(self.fingerprint, copy.ino), number) as u32 }
    }

    pub fn keep_unstored(&self, upper_inode: u64, number: u64) {
        self.unstored.insert(upper_inode, number);
        self.saved.put(upper_inode, &Unstored(number));
    }

    pub fn unstored(&self, upper_inode: u64) -> Option<u64> {
        self.unstored.get(&upper_inode).map(|number| *number)
    }

    pub fn forget_unstored(&self, upper_inode: u64) {
        if self.unstored.remove(&upper_inode).is_some() {
            self.saved.remove::<Unstored>(upper_inode);
        }
    }

    pub fn unseal(&self, origin: Origin, copy: &Stat) -> Option<u64> {
        let possible = (ROOT + 1..1 << 63).contains(&origin.number);
        (possible && self.origin(origin.number, copy) == origin).then_some(origin.number)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::sys::Handle;

    #[test]
    fn shown_numbers_are_distinct_and_as_short_as_they_can_be() {
        let any = Handle::locate("/".as_ref()).unwrap().stat().unwrap();
        let file = |dev, ino| Stat { dev, ino, ..any };
        for layers in [1, 2, 3, 200] {
            let roots: Vec<_> = (0..layers).map(|dev| file(dev, 2)).collect();
            let numbering = Numbering::new(None, &roots, false, &Saved::default());
            let mut seen = HashSet::from([numbering.shown(ROOT)]);
            for dev in 0..layers + 50 {
                for ino in [1, 2, 3, 1 << 20, 1 << 32, (1 << 44) - 1, 1 << 44, u64::MAX] {
                    let shown = numbering.shown(numbering.number(&file(dev, ino)));
                    let is_small = dev < layers && (2..=1 << 20).contains(&ino);
                    assert!(shown < if is_small { 1 << 32 } else { 1 << 53 }, "{dev} {ino}");
                    assert!(seen.insert(shown), "{dev} {ino}");
                }
            }
        }
    }
}
