//! The records of the baseline, each of which says what the lower layers had at one path.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::Path;

use layer::Layer;
use layer::format::names::{ACCESS_ACL, DEFAULT_ACL, SECURITY_LABEL};
use layer::format::{acl, digest, inode_key};
use twox_hash::XxHash3_64;

use crate::sys::{FileType, Stat, nanoseconds};

const VERSION: u64 = 2;
const WORDS: usize = 14;
/// The header and every record have this length.
pub const RECORD_BYTES: usize = 8 * WORDS;

const PRESENT: u64 = 1 << 4;
const LINKED: u64 = 1 << 5;
const IN_TOP: u64 = 1 << 6;
const CONTENT: u64 = 1 << 7;
const XATTRS: u64 = 1 << 8;

/// The hash of a path in the merged lower layers. A record has one length at any depth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PathKey(u64);

impl PathKey {
    pub const ROOT: Self = Self(0);

    /// The start of keys for some other use.
    pub fn seeded(seed: u64) -> Self {
        Self(seed)
    }

    pub fn child(self, name: &OsStr) -> Self {
        Self(XxHash3_64::oneshot_with_seed(self.0, name.as_encoded_bytes()))
    }

    /// `path` has a leading slash.
    pub fn of(path: &Path) -> Self {
        path.iter().skip(1).fold(Self::ROOT, Self::child)
    }
}

impl From<PathKey> for u64 {
    fn from(key: PathKey) -> Self {
        key.0
    }
}

/// Tells where in the tree of `layer` an entry lies.
pub fn name_fingerprint(layer: &Layer, dir: &Stat, name: &OsStr, entry: &Stat) -> u64 {
    PathKey(digest(&[layer.fingerprint(dir), layer.fingerprint(entry)])).child(name).into()
}

/// One state of a lower entry. Times are in nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    pub inode: u64,
    pub size: u64,
    pub mtime: i64,
    pub ctime: i64,
    pub kind: FileType,
    pub perm: u32,
    pub uid: u32,
    pub gid: u32,
    /// The file has other names, which move its ctime as they come and go.
    pub is_linked: bool,
    pub is_in_top_lower: bool,
}

impl Version {
    pub fn of(stat: &Stat, is_in_top_lower: bool) -> Self {
        let Stat { size, kind, perm, uid, gid, .. } = *stat;
        let (mtime, ctime) = (nanoseconds(stat.mtime), nanoseconds(stat.ctime));
        let (inode, is_linked) = (inode_key(stat), stat.nlink > 1 && !stat.is_dir());
        Self { inode, size, mtime, ctime, kind, perm, uid, gid, is_linked, is_in_top_lower }
    }
}

/// Hashes of an entry's xattrs, in the three groups that are merged apart. 0 stands for none.
///
/// The digests leave out the ACL entries that a user namespace cannot name, since a copy-up drops those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct XattrDigests {
    pub access_acl: u32,
    pub default_acl: u32,
    pub others: u32,
}

impl XattrDigests {
    pub fn of(xattrs: &BTreeMap<OsString, Vec<u8>>) -> Self {
        let mut digests = Self::default();
        xattrs.iter().for_each(|(name, value)| digests.add(name, value));
        digests
    }

    pub fn add(&mut self, name: &OsStr, value: &[u8]) {
        let hash = |bytes: &[u8]| match bytes {
            [] => 0,
            _ => XxHash3_64::oneshot(bytes) as u32 | 1,
        };
        match name.to_str() {
            Some(ACCESS_ACL) => self.access_acl = hash(&acl::beyond_mode(value)),
            Some(DEFAULT_ACL) => self.default_acl = hash(&acl::nameable(value)),
            Some(SECURITY_LABEL) => {}
            _ => {
                let pair = [name.as_encoded_bytes(), b"\0", value].concat();
                self.others = self.others.wrapping_add(hash(&pair));
            }
        }
    }
}

/// The attributes that the run started from: those that a copy-up could keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Initial {
    pub mtime: i64,
    pub perm: u32,
    pub uid: u32,
    pub gid: u32,
    /// `None` if they were not read. They are then those of the lower entry.
    pub xattrs: Option<XattrDigests>,
}

impl Initial {
    pub fn of(stat: &Stat, xattrs: Option<XattrDigests>) -> Self {
        let Stat { perm, uid, gid, .. } = *stat;
        Self { mtime: nanoseconds(stat.mtime), perm, uid, gid, xattrs }
    }
}

/// How a record bears on the earlier ones for its path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The record replaces earlier ones of its path.
    Base,
    /// The record counts only if its path has no other.
    Fallback,
    /// The record counts if the lower layers have this version, which an apply was about to put there.
    Expected,
}

/// Whether the version is the one that the mount began with, or was last refreshed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Trust {
    Certain,
    /// A directory whose entries had changed, which would hide a change of its attributes.
    Touched,
    Doubtful,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub key: PathKey,
    pub role: Role,
    pub trust: Trust,
    /// `None` if the lower layers had nothing there.
    pub lower: Option<Version>,
    /// A hash of a regular file's data.
    pub content: Option<u64>,
    /// The [`inode_key`] of the copy in the upper, or 0.
    pub copy: u64,
    pub initial: Initial,
}

/// What else knows of the upper's entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum History {
    /// The upper was empty when the baseline began.
    Complete,
    /// A baseline of version 1 covers its older entries.
    Version1,
    /// Nothing covers its older entries.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// When the baseline began, in nanoseconds.
    pub since: i64,
    pub history: History,
    /// The [`inode_key`] of the upper's root, and of the topmost lower's.
    pub roots: [u64; 2],
}

fn seal(mut words: [u64; WORDS]) -> [u8; RECORD_BYTES] {
    let bytes = |words: [u64; WORDS]| std::array::from_fn(|at| words[at / 8].to_le_bytes()[at % 8]);
    let unsealed: [u8; RECORD_BYTES] = bytes(words);
    words[WORDS - 1] = XxHash3_64::oneshot(&unsealed[..RECORD_BYTES - 8]);
    bytes(words)
}

/// `None` for bytes that a power cut or a full disk has torn.
fn unseal(bytes: &[u8; RECORD_BYTES]) -> Option<[u64; WORDS]> {
    let words: [u64; WORDS] = std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
    (words[WORDS - 1] == XxHash3_64::oneshot(&bytes[..RECORD_BYTES - 8])).then_some(words)
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

fn halves(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

impl Header {
    pub fn encode(&self) -> [u8; RECORD_BYTES] {
        let mut words = [0; WORDS];
        let [upper, lower] = self.roots;
        let (history, since) = (self.history as u64, self.since as u64);
        words[..5].copy_from_slice(&[VERSION, history, since, upper, lower]);
        seal(words)
    }

    pub fn parse(bytes: &[u8; RECORD_BYTES]) -> Option<Self> {
        let [VERSION, history, since, upper, lower, ..] = unseal(bytes)? else { return None };
        let histories = [History::Complete, History::Version1, History::Unknown];
        let history = *histories.get(usize::try_from(history).ok()?)?;
        Some(Self { since: since as i64, history, roots: [upper, lower] })
    }
}

impl Record {
    /// Says that the lower layers have nothing at `key`.
    pub fn absent(key: PathKey, role: Role, trust: Trust) -> Self {
        Self { key, role, trust, lower: None, content: None, copy: 0, initial: Initial::default() }
    }

    pub fn encode(&self) -> [u8; RECORD_BYTES] {
        let Self { key, role, trust, lower, content, copy, initial } = *self;
        let flags = [
            (PRESENT, lower.is_some()),
            (LINKED, lower.is_some_and(|it| it.is_linked)),
            (IN_TOP, lower.is_some_and(|it| it.is_in_top_lower)),
            (CONTENT, content.is_some()),
            (XATTRS, initial.xattrs.is_some()),
        ];
        let flags: u64 = flags.iter().map(|&(flag, is_set)| flag * u64::from(is_set)).sum();
        let mode = lower.map_or(0, |it| it.kind.as_raw_mode() | it.perm);
        let [inode, size, mtime, ctime, owner] = lower.map_or([0; 5], |it| {
            [it.inode, it.size, it.mtime as u64, it.ctime as u64, pair(it.uid, it.gid)]
        });
        let xattrs = initial.xattrs.unwrap_or_default();
        seal([
            key.0,
            pair(0, mode) | flags | (trust as u64) << 2 | role as u64,
            inode,
            size,
            mtime,
            ctime,
            owner,
            content.unwrap_or(0),
            copy,
            initial.mtime as u64,
            pair(initial.uid, initial.gid),
            pair(initial.perm, xattrs.access_acl),
            pair(xattrs.default_acl, xattrs.others),
            0,
        ])
    }

    pub fn parse(bytes: &[u8; RECORD_BYTES]) -> Option<Self> {
        let words = unseal(bytes)?;
        let [key, flags, inode, size, mtime, ctime, owner, content, copy, ..] = words;
        let [.., initial_mtime, initial_owner, perm_and_acl, other_xattrs, _] = words;
        let has = |flag| flags & flag != 0;
        let (mode, (uid, gid)) = (halves(flags).1, halves(owner));
        let lower = has(PRESENT).then(|| Version {
            inode,
            size,
            mtime: mtime as i64,
            ctime: ctime as i64,
            kind: FileType::from_raw_mode(mode),
            perm: mode & 0o7777,
            uid,
            gid,
            is_linked: has(LINKED),
            is_in_top_lower: has(IN_TOP),
        });
        let ((uid, gid), (perm, access_acl)) = (halves(initial_owner), halves(perm_and_acl));
        let (default_acl, others) = halves(other_xattrs);
        let xattrs = has(XATTRS).then_some(XattrDigests { access_acl, default_acl, others });
        Some(Self {
            key: PathKey(key),
            role: *[Role::Base, Role::Fallback, Role::Expected].get(flags as usize & 3)?,
            trust: *[Trust::Certain, Trust::Touched, Trust::Doubtful]
                .get(flags as usize >> 2 & 3)?,
            lower,
            content: has(CONTENT).then_some(content),
            copy,
            initial: Initial { mtime: initial_mtime as i64, perm, uid, gid, xattrs },
        })
    }

    /// The [`copy`](Self::copy) of a record that has not been verified.
    pub fn copy_in(bytes: &[u8; RECORD_BYTES]) -> u64 {
        u64::from_le_bytes(bytes.as_chunks().0[8])
    }

    /// All whole records in `bytes`, wherever they start.
    pub fn parse_all(mut bytes: &[u8]) -> Vec<Self> {
        let mut records = Vec::with_capacity(bytes.len() / RECORD_BYTES);
        while let Some(first) = bytes.first_chunk() {
            let record = Self::parse(first);
            bytes = &bytes[if record.is_some() { RECORD_BYTES } else { 1 }..];
            records.extend(record);
        }
        records
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Record {
        let lower = Version {
            inode: 1,
            size: 2,
            mtime: -3,
            ctime: 4,
            kind: FileType::RegularFile,
            perm: 0o4755,
            uid: 5,
            gid: 6,
            is_linked: true,
            is_in_top_lower: false,
        };
        let xattrs = Some(XattrDigests { access_acl: 11, default_acl: 12, others: 13 });
        Record {
            key: PathKey::of(Path::new("/etc/motd")),
            role: Role::Expected,
            trust: Trust::Touched,
            lower: Some(lower),
            content: Some(7),
            copy: 8,
            initial: Initial { mtime: 9, perm: 0o755, uid: 0, gid: 10, xattrs },
        }
    }

    #[test]
    fn the_bytes_of_a_record_stay_as_they_were_released() {
        assert_eq!(XxHash3_64::oneshot(&sample().encode()), 12_454_737_248_375_780_566);
    }

    #[test]
    fn a_torn_record_costs_no_other() {
        let absent = Record::absent(PathKey::ROOT, Role::Base, Trust::Doubtful);
        let bytes = [&sample().encode(), &sample().encode()[..50], &[0; 300], &absent.encode()];
        assert_eq!(Record::parse_all(&bytes.concat()), [sample(), absent]);
    }
}
