//! Lower files that were read while a program was busy with the last batch of guesses.
//!
//! Storing them then would race with that program. So they wait here for its next READ.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::lower::LowerFile;
use crate::node::Node;

/// What was read longer ago than this is not given out.
const FRESH_FOR: Duration = Duration::from_secs(1);

pub struct File {
    /// The node is not held, since it may be copied up and deleted meanwhile.
    pub id: u64,
    pub version: LowerFile,
    pub data: Vec<u8>,
}

/// The next batch, in the order in which it is expected.
pub struct Fetched {
    /// That of the file whose READ began the guesses.
    pub device: u64,
    files: VecDeque<File>,
    bytes: usize,
    /// How many files were looked at.
    pub guesses: usize,
    since: Instant,
    /// The tree's count of them.
    pauses: u64,
}

impl Fetched {
    pub fn new(device: u64, pauses: u64) -> Self {
        Self { device, files: VecDeque::new(), bytes: 0, guesses: 0, since: Instant::now(), pauses }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn push(&mut self, file: File) {
        self.bytes += file.data.len();
        self.files.push_back(file);
    }

    pub fn has(&self, node: &Node) -> bool {
        self.files.iter().any(|file| file.id == node.id)
    }

    /// The files that come after `node`, if they are still good.
    pub fn after(self, node: &Node, pauses: u64) -> impl Iterator<Item = File> {
        let is_good = self.since.elapsed() < FRESH_FOR && self.pauses == pauses;
        self.files
            .into_iter()
            .skip_while(|file| file.id != node.id)
            .skip(1)
            .filter(move |_| is_good)
    }
}
