//! The durability contract and the budget, on disk images whose power can be cut.

mod applying;
mod budget;
pub mod disk;
mod draining;
mod filesystems;
mod lowers;
mod power_cuts;
mod recovery;
mod syncfs;
mod write_errors;

use crate::harness::{Fixture, MIB, pattern, succeed, tricklefs};

/// Keeps the flusher out of a test: only what the test asks for reaches the disk.
const NO_FLUSHING: &str = "flush_age=1h";

/// One test on ext4 and one on XFS for each `fn(&mut Fixture, &Disk)`.
macro_rules! on_each_filesystem {
    ($($name:ident),* $(,)?) => {
        $(mod $name {
            use crate::durability::disk::Disk;
            use crate::harness::Storage;

            #[test]
            fn ext4() {
                Disk::run(Storage::Ext4, super::$name);
            }

            #[test]
            fn xfs() {
                Disk::run(Storage::Xfs, super::$name);
            }
        })*
    };
}
use on_each_filesystem;

fn old() -> String {
    pattern(200_000).replace(' ', "o")
}

fn new() -> String {
    pattern(150_000)
}

/// Too large to be written out within a rename or a copy-up.
fn large() -> String {
    pattern(MIB).repeat(24)
}

#[track_caller]
pub fn barrier(f: &Fixture) {
    succeed(tricklefs().arg("sync").arg(&f.mountpoint));
}

#[track_caller]
pub fn figure(f: &Fixture, name: &str) -> u64 {
    f.status()[name].as_u64().unwrap_or_else(|| panic!("status has no number {name}"))
}
