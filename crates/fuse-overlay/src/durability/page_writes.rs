//! Telling whether a dirty page may have been written to a file during some stretch of time.
//!
//! The kernel keeps every other change of a file's data out of a rename, but sends pages at any moment.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::node::Node;

#[derive(Default)]
struct Counts {
    begun: AtomicU32,
    ended: AtomicU32,
}

/// Files share counts, so that a node needs no room for them. Another file's page then costs only time.
#[derive(Default)]
pub struct PageWrites([Counts; 32]);

/// One write of pages, until it is dropped.
pub struct PageWrite<'a>(&'a Counts);

pub struct Watch<'a> {
    counts: &'a Counts,
    ended: u32,
}

impl PageWrites {
    fn counts(&self, node: &Node) -> &Counts {
        &self.0[node.id as usize % self.0.len()]
    }

    pub fn begin(&self, node: &Node) -> PageWrite<'_> {
        let counts = self.counts(node);
        counts.begun.fetch_add(1, SeqCst);
        PageWrite(counts)
    }

    pub fn watch(&self, node: &Node) -> Watch<'_> {
        let counts = self.counts(node);
        Watch { counts, ended: counts.ended.load(SeqCst) }
    }
}

impl Drop for PageWrite<'_> {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, SeqCst);
    }
}

impl Watch<'_> {
    /// Whether a write was under way when the watch began, or has begun since.
    pub fn has_seen_one(&self) -> bool {
        self.counts.begun.load(SeqCst) != self.ended
    }
}
