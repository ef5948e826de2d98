//! `max_size` and `max_inodes`.

mod counting;
mod lifetime;
mod settings;
mod workdir;

use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::harness::*;

const MIB: u64 = 1 << 20;
const CAP: u64 = 8 * MIB;
/// Directories and extent trees take a few blocks.
const SLACK: u64 = 64 << 10;

fn capped() -> Sandbox {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("max_size=8M")
}

/// Writes until ENOSPC, and returns how much fitted.
#[track_caller]
fn fill_up(file: &mut File) -> u64 {
    let (piece, mut total) = (vec![7; 300_000], 0);
    while total < 4 * CAP {
        match file.write(&piece) {
            Ok(count) => total += count as u64,
            refused => {
                fails(Errno::NOSPC, refused);
                return total;
            }
        }
    }
    panic!("the cap did not stop the writer");
}

#[track_caller]
fn fill(path: impl AsRef<Path>) -> u64 {
    fill_up(&mut File::create(path).unwrap())
}

/// Checks that `expected` more bytes fit, but for the slack.
#[track_caller]
fn assert_room(expected: u64) {
    let fitted = fill("probe");
    remove("probe");
    assert!((expected - SLACK..=expected).contains(&fitted), "{fitted} fit, not {expected}");
}

fn used(f: &Fixture) -> u64 {
    f.status()["upper_bytes"].as_u64().unwrap()
}
