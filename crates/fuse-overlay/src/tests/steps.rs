//! What a test can do to an overlay.

use std::ffi::OsString;

use proptest::prelude::*;
use proptest::sample::select;

use crate::ops::RenameMode;
use crate::sys::{Errno, FileType, NAME_MAX, XattrFlags};

pub type Name = &'static str;

/// Stands for a name that is too long to have a `.wh.` file.
pub const LONG: Name = "LONG";
pub const NAMES: [Name; 7] = ["a", "b", "c", "d", ".wh.a", ".wh..wh..opq", LONG];
pub const XATTRS: [&str; 3] = ["user.a", "user.b", "user.overlay.opaque"];
pub const ERRORS: [Errno; 4] = [Errno::NOSPC, Errno::DQUOT, Errno::IO, Errno::MFILE];
/// A file this large replaces another through a record.
pub const LARGE: usize = (2 << 20) + 1;

pub fn spelled(name: Name) -> OsString {
    if name == LONG { "n".repeat(NAME_MAX).into() } else { name.into() }
}

/// Where a step acts. Numbers choose among what is there at the time.
#[derive(Clone, Copy, Debug)]
pub enum Spot {
    Path(&'static str),
    Existing(u8),
    InDir(u8, Name),
    /// A name that was removed or renamed earlier.
    Vacated(u8),
    /// A node that is held open, with or without a name.
    Held(u8),
    InHeld(u8, Name),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op {
    Create(FileType, u32),
    Tmpfile,
    Link,
    Unlink,
    Rmdir,
    /// Removes all that is inside a directory.
    Empty,
    Rename(RenameMode),
    Chmod(u32),
    Chown(u32, u32),
    SetMtime(i64),
    Truncate(usize),
    SetXattr(&'static str, usize, XattrFlags),
    RemoveXattr(&'static str),
    Write(usize, usize),
    Allocate(usize, usize),
    PunchHole(usize, usize),
    CopyRange(usize, usize, usize),
    Fsync,
    /// Keeps the node, as an open file does.
    Hold,
    Release,
    /// Reads up to this many more entries of the directory that is being read, or starts on one.
    ReadDir(usize),
    /// Compares the whole tree. The nodes stay known if this is true.
    Check(bool),
    Forget,
    /// Waits for the flusher, which then lets go of its nodes.
    Flush,
    Reopen,
    /// Reopens with the upper as the topmost lower.
    Commit,
    Checkpoint,
    /// The number chooses among the checkpoints.
    Restore(u8),
    DeleteCheckpoint(u8),
}

#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Fails the system call with this number.
    Error(usize, Errno),
    /// Lets no system call happen from this one on, and reopens.
    Kill(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub op: Op,
    pub at: Spot,
    /// For link, rename and copy_file_range.
    pub to: Spot,
    pub fault: Option<Fault>,
}

impl Op {
    pub const FILE: Self = Self::Create(FileType::RegularFile, 0o644);
    pub const MKDIR: Self = Self::Create(FileType::Directory, 0o755);
    pub const SYMLINK: Self = Self::Create(FileType::Symlink, 0o777);
    pub const RENAME: Self = Self::Rename(RenameMode::Replace);
    pub const EXCHANGE: Self = Self::Rename(RenameMode::Exchange);

    pub fn at(self, path: &'static str) -> Step {
        self.between(path, path)
    }

    pub fn between(self, from: &'static str, to: &'static str) -> Step {
        Step { op: self, at: Spot::Path(from), to: Spot::Path(to), fault: None }
    }

    /// On the first node that is held.
    pub fn on_held(self) -> Step {
        Step { at: Spot::Held(0), ..self.at("") }
    }

    /// Whether the request names a node, not a directory's entry.
    pub fn is_by_node(self) -> bool {
        !matches!(self, Self::Create(..) | Self::Unlink | Self::Rmdir | Self::Rename(_))
    }

    pub fn has_two_ends(self) -> bool {
        matches!(self, Self::Link | Self::Rename(_) | Self::CopyRange(..))
    }

    fn any() -> impl Strategy<Value = Self> {
        use FileType::*;
        let perm = || select(vec![0o644, 0o755, 0o700, 0o666, 0o755, 0o2755, 0o4755, 0o555, 0]);
        let kind = select(vec![RegularFile, RegularFile, Directory, Directory, Symlink, Fifo]);
        let offset = || prop_oneof![4 => 0..40_usize, 2 => 0..9000_usize, 1 => 0..150_000_usize];
        let length = || prop_oneof![3 => 1..40_usize, 1 => 1..9000_usize];
        let xattr = || select(XATTRS.to_vec());
        let flags = select(vec![XattrFlags::empty(), XattrFlags::CREATE, XattrFlags::REPLACE]);
        let size = prop_oneof![3 => Just(0), 6 => offset(), 1 => Just(LARGE)];
        prop_oneof![
            14 => (kind, perm()).prop_map(|(kind, perm)| Self::Create(kind, perm)),
            1 => Just(Self::Tmpfile),
            6 => Just(Self::Link),
            10 => Just(Self::Unlink),
            7 => Just(Self::Rmdir),
            3 => Just(Self::Empty),
            16 => Just(Self::RENAME),
            2 => Just(Self::Rename(RenameMode::NoReplace)),
            4 => Just(Self::EXCHANGE),
            3 => perm().prop_map(Self::Chmod),
            2 => (0..3_u32, 0..3_u32).prop_map(|(uid, gid)| Self::Chown(uid, gid)),
            2 => (-1000..1000_i64).prop_map(Self::SetMtime),
            4 => size.prop_map(Self::Truncate),
            3 => (xattr(), 0..300_usize, flags).prop_map(|(x, n, f)| Self::SetXattr(x, n, f)),
            2 => xattr().prop_map(Self::RemoveXattr),
            6 => (offset(), length()).prop_map(|(at, n)| Self::Write(at, n)),
            1 => (offset(), length()).prop_map(|(at, n)| Self::Allocate(at, n)),
            1 => (offset(), length()).prop_map(|(at, n)| Self::PunchHole(at, n)),
            2 => (offset(), offset(), length()).prop_map(|(a, b, n)| Self::CopyRange(a, b, n)),
            1 => Just(Self::Fsync),
            6 => Just(Self::Hold),
            1 => Just(Self::Release),
            4 => (1..3_usize).prop_map(Self::ReadDir),
            4 => any::<bool>().prop_map(Self::Check),
            5 => Just(Self::Forget),
            2 => Just(Self::Flush),
            2 => Just(Self::Reopen),
            2 => Just(Self::Commit),
            6 => Just(Self::Checkpoint),
            6 => any::<u8>().prop_map(Self::Restore),
            1 => any::<u8>().prop_map(Self::DeleteCheckpoint),
        ]
    }
}

impl Spot {
    /// `existing` is the weight of names that are taken.
    fn any(existing: u32) -> impl Strategy<Value = Self> {
        let name = || prop_oneof![3 => select(&NAMES[..3]), 1 => select(&NAMES[..])];
        prop_oneof![
            existing => any::<u8>().prop_map(Self::Existing),
            6 => (any::<u8>(), name()).prop_map(|(dir, name)| Self::InDir(dir, name)),
            4 => any::<u8>().prop_map(Self::Vacated),
            3 => any::<u8>().prop_map(Self::Held),
            1 => (any::<u8>(), name()).prop_map(|(dir, name)| Self::InHeld(dir, name)),
        ]
    }
}

impl Step {
    /// With a fault in this share of the steps.
    pub fn any(faults: Option<f64>) -> impl Strategy<Value = Self> {
        let call = || prop_oneof![0..10_usize, 0..40_usize];
        let fault = prop_oneof![
            2 => (call(), select(&ERRORS[..])).prop_map(|(call, errno)| Fault::Error(call, errno)),
            1 => call().prop_map(Fault::Kill),
        ];
        let fault = match faults {
            Some(share) => prop::option::weighted(share, fault).boxed(),
            None => Just(None).boxed(),
        };
        (Op::any(), Spot::any(20), Spot::any(5), fault).prop_map(|(op, at, to, fault)| {
            let at = if matches!(op, Op::Create(..)) { to } else { at };
            // These make many more calls than a request does.
            let spread = |call: usize| call * 7 + call % 7;
            let fault = fault.map(|fault| match (op, fault) {
                (Op::Checkpoint | Op::Restore(_), Fault::Error(call, errno)) => {
                    Fault::Error(spread(call), errno)
                }
                (Op::Checkpoint | Op::Restore(_), Fault::Kill(call)) => Fault::Kill(spread(call)),
                _ => fault,
            });
            Self { op, at, to, fault }
        })
    }
}
