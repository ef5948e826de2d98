//! Where one upper file stands. Every change of that is a method of [`States`].
//!
//! ```text
//!    created in place         created in the workdir      copied up, or found on the disk
//!           |                           |                        |              |
//!           v          moved            v        a barrier       v   released   v
//!          New ------------------> NewElsewhere ------------> Unsynced <---- Recorded
//!           |                                                  |    ^           ^
//!           |                                          fsynced |    | moved     | recorded
//!           |             a barrier, or fsynced                v    |           |
//!           +------------------------------------------------> Synced       any state
//! ```
//!
//! `Uncommitted` comes of a copy-up, and goes as `Recorded` does.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use layer::format::Risk;
use writeback::FileId;

use crate::node::{self, DurabilityTag, Node, UpperFile};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// The file's name may depend on copy-ups and renames that are not durable, so an fsync has to cover
    /// its directories too.
    Unsynced,
    /// The file's note may name a record, from which it must be released before its data or name changes.
    Recorded,
    /// An fsync of this file alone makes it durable under its name.
    Synced,
    /// Like `Synced`. It was also created through this mount, and no fsync or barrier has promised
    /// any of its data, so recovery may take it away whole.
    New,
    /// Like `New`, but for its name, which is as in `Unsynced`.
    NewElsewhere,
    /// Like `Recorded`, for a copy on btrfs that may be written to as it is.
    Uncommitted,
}

/// Where a new file was made.
#[derive(Clone, Copy)]
pub enum Placement {
    UnderItsName,
    InWorkdir,
}

impl State {
    /// A tag holds the position in this list. The first two are those of files found on the disk.
    const ALL: [Self; 6] = [
        Self::Unsynced,
        Self::Recorded,
        Self::Synced,
        Self::New,
        Self::NewElsewhere,
        Self::Uncommitted,
    ];
    const BITS: u32 = 3;

    fn in_tag(tag: DurabilityTag) -> Self {
        Self::ALL[(tag.0 % (1 << Self::BITS)) as usize]
    }

    pub fn is_recorded(tag: DurabilityTag) -> bool {
        Self::in_tag(tag).has_record()
    }

    pub fn has_record(self) -> bool {
        matches!(self, Self::Recorded | Self::Uncommitted)
    }

    pub fn is_new(self) -> bool {
        matches!(self, Self::New | Self::NewElsewhere)
    }

    pub fn needs_directory_fsync(self) -> bool {
        !matches!(self, Self::Synced | Self::New)
    }

    fn promised(self) -> Self {
        match self {
            Self::New => Self::Synced,
            Self::NewElsewhere => Self::Unsynced,
            other => other,
        }
    }
}

const _: () = assert!(State::Recorded as u32 == DurabilityTag::PENDING_NOTE.0);

/// Reads and changes the states, which the nodes store.
#[derive(Default)]
pub struct States {
    /// A tag also holds this count as it was, so a barrier need not visit any file.
    barriers: AtomicU32,
}

impl States {
    fn tag(&self, state: State) -> DurabilityTag {
        DurabilityTag(self.barriers.load(Relaxed) << State::BITS | state as u32)
    }

    /// A node without an upper file has nothing that could be lost.
    pub fn read(&self, node: &node::State) -> State {
        let Some(tag) = node.durability() else { return State::Synced };
        let state = State::in_tag(tag);
        if tag == self.tag(state) { state } else { state.promised() }
    }

    pub fn of(&self, node: &Node) -> State {
        self.read(&node.state())
    }

    fn change(&self, node: &mut node::State, next: impl FnOnce(State) -> State) {
        // The count is read first, so that a barrier at this very moment is not forgotten.
        let count = self.tag(State::Unsynced).0;
        node.set_durability(DurabilityTag(count | next(self.read(node)) as u32));
    }

    pub fn created(&self, id: FileId, placement: Placement) -> UpperFile {
        let state = match placement {
            Placement::UnderItsName => State::New,
            Placement::InWorkdir => State::NewElsewhere,
        };
        UpperFile::new(id, self.tag(state))
    }

    pub fn copied_up(&self, id: FileId, risk: Option<Risk>) -> UpperFile {
        let state = match risk {
            None => State::Unsynced,
            Some(Risk::Uncommitted { .. }) => State::Uncommitted,
            Some(_) => State::Recorded,
        };
        UpperFile::new(id, self.tag(state))
    }

    /// The file has been renamed or linked.
    pub fn moved(&self, node: &mut node::State) {
        self.change(node, |state| match state {
            State::New => State::NewElsewhere,
            State::Synced => State::Unsynced,
            other => other,
        });
    }

    /// The file's note names a record now. The caller holds the node's copy-up lock.
    pub fn recorded(&self, node: &Node) {
        self.change(&mut node.state(), |_| State::Recorded);
    }

    /// The file's data is written, and it has lost the marker that pointed to a record or to lower data.
    /// An fdatasync would not make that loss durable. The caller holds the node's copy-up lock.
    pub fn released(&self, node: &mut node::State) {
        self.change(node, |_| State::Unsynced);
    }

    /// An fsync is about to promise its data.
    pub fn fsync_begun(&self, node: &Node) {
        self.change(&mut node.state(), State::promised);
    }

    /// The file has been fsynced, and so have the directories that its name depends on.
    pub fn fsynced(&self, node: &Node) {
        self.change(&mut node.state(), |state| match state {
            State::Recorded | State::Uncommitted => state,
            _ => State::Synced,
        });
    }

    /// A barrier promises the data of every file.
    pub fn barrier_begun(&self) {
        self.barriers.fetch_add(1, Relaxed);
    }
}
