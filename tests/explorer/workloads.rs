//! The workloads. A new one needs only an entry here: `contract` works out what it must leave.

use Entry::*;
use Step::*;

use super::device::DATA_MARK;
use super::log::BLOCK;

const SMALL: usize = 10_000;
const MEDIUM: usize = 32 * BLOCK;
/// More than a rename writes out, so that it takes a record.
const LARGE: usize = (2 << 20) + 50_000;

/// What a layer holds at the start. Parent directories are implied.
#[derive(Clone, Copy, Debug)]
pub enum Entry {
    File(&'static str, usize),
    Symlink(&'static str),
    Fifo(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// A new file of this size.
    Create(&'static str, usize),
    /// An offset and a length.
    Write(&'static str, usize, usize),
    Shorten(&'static str, usize),
    Chmod(&'static str, u32),
    Chown(&'static str, u32),
    Mkdir(&'static str),
    Rename(&'static str, &'static str),
    Link(&'static str, &'static str),
    /// A directory goes with all that it holds.
    Remove(&'static str),
    Fsync(&'static str),
    /// `tricklefs sync`.
    Barrier,
    /// A workload that has this is mounted so that the call reaches the daemon.
    Syncfs,
    /// Lets the flusher finish, which otherwise rests. A program learns of no error from this.
    Flusher,
    Apply,
    Checkpoint(&'static str),
    DeleteCheckpoint(&'static str),
    Restore(&'static str),
    /// Of all changes. The workload starts without an upper.
    Discard,
    /// Mounts again while the old daemon drains.
    Remount,
    KillAndRemount,
    /// Kills the server alone, so that another takes the mount over.
    Restart,
    /// Another program syncs the upper's filesystem, of which the daemon learns nothing.
    SyncDisk,
    /// Lets the seconds pass by which the watermark errs on the safe side.
    Pause,
    /// `umount`, and then the daemon's own end.
    Unmount,
    UnmountWait,
}

/// One of these follows each workload.
pub const ENDINGS: [Step; 4] = [Barrier, Flusher, Unmount, UnmountWait];

pub struct Workload {
    pub name: &'static str,
    pub lower: &'static [Entry],
    pub upper: &'static [Entry],
    /// Otherwise it is in memory, from where no copy-up can be a reflink.
    pub lower_on_disk: bool,
    /// Mount options.
    pub options: &'static str,
    pub steps: &'static [Step],
}

impl Workload {
    pub fn has_checkpoints(&self) -> bool {
        self.steps.iter().any(|step| matches!(step, Checkpoint(_) | Discard))
    }

    pub fn has_special_files(&self) -> bool {
        self.lower.iter().chain(self.upper).any(|entry| !matches!(entry, File(..)))
    }
}

const EMPTY: Workload =
    Workload { name: "", lower: &[], upper: &[], lower_on_disk: false, options: "", steps: &[] };

pub const WORKLOADS: &[Workload] = &[
    Workload {
        name: "copy_up_for_attributes",
        lower: &[File("a/b/small", SMALL), File("a/large", LARGE)],
        steps: &[Chmod("a/b/small", 0o600), Chown("a/large", 7), Chown("a/b/small", 8)],
        ..EMPTY
    },
    Workload {
        name: "copy_up_for_writes",
        lower: &[File("a/appended", SMALL), File("patched", 20 * BLOCK), File("cut", SMALL)],
        steps: &[
            Write("a/appended", SMALL, SMALL),
            Write("patched", BLOCK, 99),
            Shorten("cut", 5000),
        ],
        ..EMPTY
    },
    Workload {
        name: "copy_up_then_change",
        lower: &[File("written", SMALL), File("moved", SMALL), File("linked", SMALL)],
        steps: &[
            Chmod("written", 0o600),
            Write("written", SMALL, SMALL),
            Chmod("moved", 0o600),
            Rename("moved", "arrived"),
            Chmod("linked", 0o600),
            Flusher,
            Link("linked", "second"),
            Write("linked", SMALL, SMALL),
        ],
        ..EMPTY
    },
    Workload {
        name: "metadata_only_copies",
        lower: &[
            File("a/kept", SMALL),
            File("written", SMALL),
            File("moved", SMALL),
            File("emptied", SMALL),
        ],
        options: "metacopy=on",
        steps: &[
            Chown("a/kept", 7),
            Chmod("written", 0o600),
            Chmod("moved", 0o600),
            Chmod("emptied", 0o600),
            Fsync("a/kept"),
            Write("written", SMALL, SMALL),
            Rename("moved", "a/arrived"),
            Shorten("emptied", 0),
        ],
        ..EMPTY
    },
    Workload {
        name: "copy_up_within_the_disk",
        lower: &[File("a/chmodded", SMALL), File("a/appended", SMALL), File("moved", SMALL)],
        lower_on_disk: true,
        steps: &[
            Chmod("a/chmodded", 0o600),
            Write("a/appended", SMALL, 99),
            Rename("moved", "a/new"),
        ],
        ..EMPTY
    },
    Workload {
        name: "replace_small",
        lower: &[File("a/lower", SMALL)],
        upper: &[File("b/upper", SMALL)],
        steps: &[
            Create("a/new", 2 * SMALL),
            Rename("a/new", "a/lower"),
            Create("b/new", 2 * SMALL),
            Rename("b/new", "b/upper"),
        ],
        ..EMPTY
    },
    // btrfs can log the new name, and not the loss of the old one.
    Workload {
        name: "replace_from_another_directory",
        lower: &[File("a/small", SMALL), File("b/large", SMALL)],
        upper: &[File("c/large", SMALL)],
        steps: &[
            Create("one", SMALL),
            Rename("one", "a/small"),
            Create("two", LARGE),
            Rename("two", "b/large"),
            Create("three", LARGE),
            Rename("three", "c/large"),
        ],
        ..EMPTY
    },
    Workload {
        name: "save_across_a_commit",
        lower: &[File("saved", SMALL)],
        steps: &[
            Create("new", 2 * BLOCK),
            SyncDisk,
            Write("new", 2 * BLOCK, SMALL),
            Rename("new", "saved"),
            Mkdir("later"),
        ],
        ..EMPTY
    },
    Workload {
        name: "save_then_change",
        lower: &[
            File("a/saved", SMALL),
            File("cut", SMALL),
            File("moved", SMALL),
            File("synced", SMALL),
        ],
        steps: &[
            Create("a/new", 2 * SMALL),
            Rename("a/new", "a/saved"),
            Write("a/saved", 2 * SMALL, 99),
            Write("cut", SMALL, 99),
            Write("moved", SMALL, 99),
            Write("synced", SMALL, 99),
            Fsync("synced"),
            Shorten("synced", 99),
            Shorten("cut", 99),
            Rename("moved", "a/arrived"),
            Fsync(""),
        ],
        ..EMPTY
    },
    // The flusher begins on the source, which makes XFS reserve all of its blocks.
    Workload {
        name: "replace_while_flushing",
        upper: &[File("file", SMALL)],
        options: "max_dirty=5M,flush_rate=8M,flush_inflight=64K",
        steps: &[Create("new", LARGE + (1 << 20)), Rename("new", "file")],
        ..EMPTY
    },
    // Each new file may get the blocks, and the inode, that the last rename has freed.
    Workload {
        name: "replace_several",
        upper: &[File("a", MEDIUM), File("b", MEDIUM), File("c", MEDIUM)],
        steps: &[
            Create("new", MEDIUM),
            Rename("new", "a"),
            Create("new", MEDIUM),
            Rename("new", "b"),
            Create("new", MEDIUM),
            Rename("new", "c"),
        ],
        ..EMPTY
    },
    Workload {
        name: "replace_large_in_lower",
        lower: &[File("a/file", SMALL)],
        steps: &[Create("a/new", LARGE), Rename("a/new", "a/file")],
        ..EMPTY
    },
    Workload {
        name: "replace_large_in_upper",
        upper: &[File("a/file", SMALL)],
        steps: &[Create("new", LARGE), Rename("new", "a/file")],
        ..EMPTY
    },
    Workload {
        name: "replace_after_the_flusher",
        upper: &[File("file", SMALL)],
        steps: &[Create("new", SMALL), Flusher, Rename("new", "file")],
        ..EMPTY
    },
    Workload {
        name: "replace_then_change",
        upper: &[File("written", SMALL), File("moved", SMALL)],
        steps: &[
            Create("one", LARGE),
            Rename("one", "moved"),
            Rename("moved", "arrived"),
            Create("two", LARGE),
            Rename("two", "written"),
            Flusher,
            Write("written", LARGE, SMALL),
        ],
        ..EMPTY
    },
    Workload {
        name: "chain_of_replacements",
        lower: &[File("file", SMALL)],
        steps: &[
            Chmod("file", 0o600),
            Create("one", LARGE),
            Rename("one", "file"),
            Create("two", LARGE),
            Rename("two", "file"),
            Create("three", SMALL),
            Rename("three", "file"),
            Create("four", LARGE),
            Rename("four", "file"),
        ],
        ..EMPTY
    },
    // A rollback would take the older lines away with the new ones.
    Workload {
        name: "rotate_a_log",
        lower: &[File("log.1", SMALL)],
        upper: &[File("log", SMALL)],
        steps: &[Write("log", SMALL, LARGE), Rename("log", "log.1")],
        ..EMPTY
    },
    Workload {
        name: "rename_directories",
        lower: &[File("a/d/kept", SMALL), File("a/d/e/chmodded", SMALL), File("gone/file", SMALL)],
        upper: &[File("a/d/replaced", SMALL)],
        steps: &[
            Chmod("a/d/e/chmodded", 0o600),
            Create("new", LARGE),
            Rename("new", "a/d/replaced"),
            Rename("a/d", "moved"),
            Remove("gone"),
            Rename("moved/e", "gone"),
        ],
        ..EMPTY
    },
    Workload {
        name: "apply",
        lower: &[
            File("a/replaced", SMALL),
            File("a/chmodded", SMALL),
            File("a/gone", SMALL),
            File("d/kept", SMALL),
        ],
        lower_on_disk: true,
        steps: &[
            Create("new", SMALL),
            Rename("new", "a/replaced"),
            Chmod("a/chmodded", 0o600),
            Remove("a/gone"),
            Rename("d", "moved"),
            Mkdir("b"),
            Create("b/created", SMALL),
            Apply,
            Write("b/created", SMALL, SMALL),
        ],
        ..EMPTY
    },
    Workload {
        name: "apply_what_is_durable",
        lower: &[File("a/replaced", SMALL), File("d/gone", SMALL)],
        upper: &[File("a/replaced", 2 * SMALL), File("a/added", SMALL), File("b/c/added", SMALL)],
        lower_on_disk: true,
        steps: &[Remove("d"), Mkdir("d"), Create("d/new", SMALL), Barrier, Apply],
        ..EMPTY
    },
    Workload {
        name: "checkpoint_then_overwrite",
        lower: &[File("a/copied", SMALL), File("saved", SMALL)],
        upper: &[File("patched", MEDIUM), File("cut", SMALL)],
        steps: &[
            Chmod("a/copied", 0o600),
            Create("young", SMALL),
            Create("new", LARGE),
            Rename("new", "saved"),
            Checkpoint("one"),
            Write("patched", BLOCK, 99),
            Write("a/copied", 0, SMALL),
            Shorten("cut", 0),
            Checkpoint("two"),
            Write("young", 0, 2 * SMALL),
            Write("patched", 0, 99),
            Chmod("saved", 0o600),
        ],
        ..EMPTY
    },
    Workload {
        name: "checkpoint_then_remove",
        upper: &[
            File("gone", SMALL),
            File("d/inner", SMALL),
            File("small", SMALL),
            File("large", SMALL),
        ],
        steps: &[
            Link("gone", "d/twin"),
            Checkpoint("one"),
            Create("new", SMALL),
            Rename("new", "small"),
            Create("new", LARGE),
            Rename("new", "large"),
            Remove("gone"),
            Remove("d"),
            Create("reuses_their_blocks", MEDIUM),
            Checkpoint("two"),
            DeleteCheckpoint("one"),
            Remove("small"),
        ],
        ..EMPTY
    },
    Workload {
        name: "checkpoint_and_restore",
        lower: &[File("a/gone", SMALL), File("d/moved", SMALL), File("edited", SMALL)],
        upper: &[File("a/patched", SMALL), File("removed", SMALL)],
        steps: &[
            Checkpoint("one"),
            Write("a/patched", 0, 99),
            Write("edited", SMALL, 99),
            Remove("removed"),
            Remove("a/gone"),
            Rename("d", "e"),
            Create("e/new", SMALL),
            Checkpoint("two"),
            Create("unsaved", SMALL),
            Restore("one"),
            Write("removed", 0, 99),
            Restore("two"),
            Write("e/new", 0, 99),
        ],
        ..EMPTY
    },
    Workload {
        name: "checkpoint_across_daemons",
        lower: &[File("edited", SMALL)],
        steps: &[
            Write("edited", SMALL, 99),
            Create("new", SMALL),
            KillAndRemount,
            Checkpoint("one"),
            Write("new", 0, 99),
            KillAndRemount,
            Write("edited", 0, 99),
            Restore("one"),
            Write("new", 0, SMALL),
        ],
        ..EMPTY
    },
    Workload {
        name: "checkpoint_and_discard",
        lower: &[File("a/edited", SMALL), File("a/gone", SMALL)],
        steps: &[
            Write("a/edited", SMALL, 99),
            Create("a/new", SMALL),
            Remove("a/gone"),
            Discard,
            Create("kept", SMALL),
            Chmod("a/edited", 0o600),
            Checkpoint("one"),
            Discard,
        ],
        ..EMPTY
    },
    Workload {
        name: "fsync",
        lower: &[
            File("a/b/chmodded", SMALL),
            File("c/d/appended", SMALL),
            File("e/gone", SMALL),
            File("file", SMALL),
        ],
        steps: &[
            Chmod("a/b/chmodded", 0o600),
            Fsync("a/b/chmodded"),
            Write("c/d/appended", SMALL, SMALL),
            Fsync("c/d/appended"),
            Remove("e/gone"),
            Fsync("e"),
            Create("new", LARGE),
            Rename("new", "file"),
            Fsync("file"),
            Fsync(""),
        ],
        ..EMPTY
    },
    Workload {
        name: "special_files",
        lower: &[Symlink("a/link"), Fifo("a/fifo")],
        upper: &[Symlink("b/link"), Fifo("b/fifo")],
        steps: &[
            Chown("b/link", 7),
            Barrier,
            Chown("b/fifo", 7),
            Barrier,
            Chown("a/link", 7),
            Chown("a/fifo", 7),
        ],
        ..EMPTY
    },
    Workload {
        name: "syncfs",
        lower: &[File("a/chmodded", SMALL), File("deleted", SMALL)],
        upper: &[File("file", SMALL)],
        steps: &[
            Chmod("a/chmodded", 0o600),
            Create("new", LARGE),
            Rename("new", "file"),
            Syncfs,
            Remove("deleted"),
            Mkdir("d"),
            Create("d/created", SMALL),
            Syncfs,
            Write("d/created", 0, SMALL),
        ],
        ..EMPTY
    },
    Workload {
        name: "successive_daemons",
        lower: &[File("chmodded", SMALL), File("later", SMALL)],
        upper: &[File("file", SMALL)],
        steps: &[
            Chmod("chmodded", 0o600),
            Create("new", LARGE),
            Rename("new", "file"),
            KillAndRemount,
            Chmod("later", 0o600),
            Create("created", SMALL),
            Remount,
            Barrier,
        ],
        ..EMPTY
    },
    Workload {
        name: "restarts_with_records",
        lower: &[File("a/chmodded", SMALL), File("a/appended", SMALL)],
        upper: &[File("file", SMALL)],
        steps: &[
            Chmod("a/chmodded", 0o600),
            Create("new", LARGE),
            Rename("new", "file"),
            Restart,
            Write("a/appended", SMALL, SMALL),
            Restart,
            Rename("a", "moved"),
        ],
        ..EMPTY
    },
    Workload {
        name: "restarts_after_barriers",
        lower: &[File("a/gone", SMALL)],
        steps: &[
            Create("first", SMALL),
            Barrier,
            Restart,
            Create("second", SMALL),
            Flusher,
            Write("first", SMALL, SMALL),
            Remove("a/gone"),
            Restart,
        ],
        ..EMPTY
    },
    Workload {
        name: "restarts_with_an_old_backlog",
        upper: &[File("a/file", SMALL)],
        steps: &[
            Create("old", SMALL),
            Fsync("old"),
            Write("a/file", SMALL, SMALL),
            Pause,
            Create("young", SMALL),
            Restart,
            Create("last", SMALL),
            KillAndRemount,
            Barrier,
        ],
        ..EMPTY
    },
];

/// Content that no other `name` has, and in which a misplaced block shows.
pub fn content(name: &str, length: usize) -> Vec<u8> {
    let block = |number| format!("{DATA_MARK} {name:<50} {number:>7}\n").repeat(BLOCK / 64);
    let mut bytes = (0..length.div_ceil(BLOCK)).map(block).collect::<String>().into_bytes();
    bytes.truncate(length);
    bytes
}
