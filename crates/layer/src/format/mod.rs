//! How layers encode things, as pure functions of bytes. docs/dev/format.md describes them.

pub mod acl;
pub mod index;
pub mod names;
mod note;
mod owner;
mod redirect;

use host::fs::{Stat, nanoseconds};
pub use note::{Note, Origin, Pending, Risk, time_key};
pub use owner::{Override, OwnerOverride};
pub use redirect::{REDIRECT_MAX, Redirect};

/// A marker that cannot be understood, and why.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed(pub &'static str);

/// A hash of some numbers that is the same in every release.
pub fn digest(words: &[u64]) -> u64 {
    words
        .iter()
        .fold(0, |seed, word| twox_hash::XxHash3_64::oneshot_with_seed(seed, &word.to_le_bytes()))
}

/// Tells an inode from all others of its filesystem, and from a later one with its number.
pub fn inode_key(stat: &Stat) -> u64 {
    digest(&[stat.ino, stat.btime.map_or(0, nanoseconds) as u64])
}
