//! Every record that a server saves for a restart, with what its key means.
//!
//! Records are encoded with postcard, which stores no names: the order of fields and variants is
//! the format. A test pins the bytes, and any change needs a new [`FORMAT`].

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use layer::format::names::Namespace;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use writeback::FileId;

use crate::sys::{FileType, Name};

/// Changes with any record, and with whatever else the kernel would notice: the features that INIT
/// asks for, inode numbers, and the positions in listings. An upgrade needs the same on both sides.
pub const FORMAT: u64 = 7;

pub trait Record: Serialize + DeserializeOwned {
    /// Never 0, which marks free space.
    const KIND: u8;
}

macro_rules! kinds {
    ($($kind:literal $record:ident)*) => {
        $(impl Record for $record {
            const KIND: u8 = $kind;
        })*

        #[cfg(test)]
        pub const KINDS: u8 = [$($kind),*].len() as u8;
    };
}

kinds! {
    1 Roots 2 Layers 3 UpperLock 4 Session 5 Attachment 6 Connection 7 Tuning 8 ControlSocket
    9 LastWriteError 10 Refreshed 11 SavedNode 12 ExpectedForgets 13 NameChange 14 Request
    15 Opens 16 Narrowed 17 Unstored 18 WriteError 19 Sighting 20 Preserved 21 Backlog
    22 Archive
}

/// The descriptor has to stay open for as long as a record names it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fd(pub RawFd);

impl Fd {
    pub fn of(fd: impl AsFd) -> Self {
        Self(fd.as_fd().as_raw_fd())
    }
}

// A mount has one of each of the next eleven.

/// The directories and archives that the options name.
#[derive(Serialize, Deserialize)]
pub struct Roots {
    pub lowers: Vec<Fd>,
    pub upper: Option<Fd>,
    pub work: Option<Fd>,
}

/// What the first server found out about the layers.
#[derive(Serialize, Deserialize)]
pub struct Layers {
    /// The identities of the directories that no lower layer shows.
    pub hidden: Vec<(u64, u64)>,
    /// The directory under the mount, the identity of its parent, and its name there.
    pub covered: Option<(Fd, (u64, u64), OsString)>,
    /// For a writable upper, with the second at which the session began or was to begin.
    pub abilities: Option<(Abilities, i64)>,
}

/// What the upper filesystem lets the daemon do. After a restart the disk may be too full to try.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Abilities {
    /// `None` without xattrs.
    pub markers: Option<Namespace>,
    pub whiteout_devices: bool,
    pub rename_whiteout: bool,
    pub exchange: bool,
    pub noreplace: bool,
    /// Whether a copy may try these two calls. Each has a fallback.
    pub reflink: bool,
    pub copy_file_range: bool,
}

#[derive(Serialize, Deserialize)]
pub struct UpperLock(pub Fd);

#[derive(Serialize, Deserialize)]
pub struct Session {
    pub dir: Fd,
    pub state_dir: Fd,
    pub since: i64,
    pub name: OsString,
}

#[derive(Serialize, Deserialize)]
pub struct Attachment {
    pub device: Fd,
    /// The path, and the mount's `st_dev`.
    pub mountpoint: Option<(OsString, u64)>,
    /// Where the relative paths of the options start.
    pub current_dir: OsString,
}

#[derive(Serialize, Deserialize)]
pub struct Connection {
    pub handshake: Handshake,
    pub root_is_subdirectory: bool,
}

/// What the kernel said in INIT.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Handshake {
    pub major: u32,
    pub minor: u32,
    pub offered: u64,
}

/// The budget and the cap, as mount options.
#[derive(Serialize, Deserialize)]
pub struct Tuning(pub String);

#[derive(Serialize, Deserialize)]
pub struct ControlSocket {
    pub listener: Fd,
    pub path: OsString,
}

#[derive(Serialize, Deserialize)]
pub struct LastWriteError {
    pub file: FileId,
    pub errno: i32,
    pub path: Option<OsString>,
}

/// Which of the upper's files may not be durable.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backlog {
    /// Those with a ctime in or after this second. `None` if there are none.
    pub since: Option<i64>,
    /// How far the clock has been ahead of the monotonic one, in milliseconds.
    pub lead: i64,
}

/// When the mount began, and when all of it was last refreshed, in nanoseconds.
#[derive(Serialize, Deserialize)]
pub struct Refreshed {
    pub mounted: i64,
    pub since: i64,
}

/// A lower layer that is an archive, by its place in [`Roots::lowers`]. A drain removes the record.
#[derive(Serialize, Deserialize)]
pub struct Archive {
    pub index: Option<Fd>,
    pub known: archive::Known,
}

/// By node id. The count of the node's lookups comes first, as a word that is changed in place.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedNode {
    pub summary: Summary,
    pub whereabouts: Whereabouts,
}

/// All of a node but its names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Summary {
    #[serde(with = "file_type")]
    pub kind: FileType,
    pub number: u64,
    pub generation: u32,
    pub upper: Option<FileId>,
    pub unlinked: bool,
    pub indexed: bool,
    pub pages: Pages,
    pub passthrough: Passthrough,
    /// The stamp of the lower file, as the kernel has cached it.
    pub stamp: u32,
}

/// What the kernel may have of a file in the mount's page cache.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Pages {
    #[default]
    None,
    /// None yet, but the file is being changed in a way that no read-ahead may overtake.
    Expected,
    /// Only pages that write(2) filled.
    Written,
    /// Pages that were read, as they are before a mapping can store to them.
    Read,
}

/// Whether a writer was given the upper file itself, under `io=passthrough`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Passthrough {
    #[default]
    Never,
    /// A writer has the file open.
    Open,
    /// No writer has it open, but a mapping may still store to it.
    Closed,
    /// Readers have the lower file itself, so the names and the writers went to another node.
    HandedOver,
}

/// How a node's file is found again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Whereabouts {
    /// One name is enough, since the others lead to the same inode.
    Named { parent: u64, name: Name },
    /// `lower` is the path of the lower file in the merged lower layers, or empty.
    Nameless { upper: Option<SavedLocator>, lower: OsString },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum SavedLocator {
    Descriptor(Fd),
    WorkdirLink(OsString),
    IndexEntry(Name),
}

/// The FORGETs to come for an id that was listed without a node, by that id.
#[derive(Serialize, Deserialize)]
pub struct ExpectedForgets(pub u64);

/// Steps that happen all at once or not at all, by the id of a directory that they have locked.
#[derive(Serialize, Deserialize)]
pub struct NameChange {
    pub first: NameStep,
    pub second: Option<NameStep>,
}

#[derive(Serialize, Deserialize)]
pub struct NameStep {
    pub node: u64,
    /// The id of a directory, and a name there.
    pub from: Option<(u64, Name)>,
    pub to: Option<(u64, Name)>,
    pub after: SavedNode,
}

/// What a hidden step of a request disturbs and then puts back, by node id.
#[derive(Serialize, Deserialize)]
pub enum Preserved {
    /// A directory's atime and mtime, in seconds and nanoseconds.
    Times([(i64, i64); 2]),
    /// What writing its data takes from a metadata-only copy.
    Attributes { times: [(i64, i64); 2], perm: u32, capability: Option<Vec<u8>> },
    /// An indexed file's links in the upper, plus those that its marker counts.
    Names(i64),
}

/// A request that cannot simply be served again, by the kernel's number for it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Request {
    /// The weight of the restarts during which the request was in flight.
    pub blame: u64,
    /// What the request found just before it acted.
    pub found: Option<u64>,
}

/// The opens of a node under `io=passthrough`, by node id.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Opens {
    pub count: u32,
    /// How many of the opens write to the upper file itself.
    pub writers: u32,
    /// How many of the opens execute the file.
    pub programs: u32,
    /// The kernel's id for the backing file.
    pub backing: Option<(u32, BackingFile)>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum BackingFile {
    Upper,
    /// Nothing may write to the file.
    Lower,
    /// Like `Lower`, and the node has been truncated since.
    OutdatedLower,
}

/// The short number under `ino32_t`, by inode number.
#[derive(Serialize, Deserialize)]
pub struct Narrowed(pub u64);

/// The number of a copy that cannot have a note, by upper inode.
#[derive(Serialize, Deserialize)]
pub struct Unstored(pub u64);

/// By upper inode. The errno is `None` once an fsync has reported it.
#[derive(Serialize, Deserialize)]
pub struct WriteError(pub Option<i32>);

/// What is known of a lower entry's past, by a hash of its place.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Sighting {
    pub at: i64,
    pub witness: Witness,
    /// A hash of a file's version and permissions, or a directory's inode number.
    pub stamp: u32,
    /// A file's ctime, or a directory's permissions.
    pub detail: u32,
    /// A hash of a file's data, or 0.
    pub content: u32,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Witness {
    #[default]
    Lookup,
    /// The file had other hard links when it was seen.
    Linked,
    Apply,
    /// A directory had new attributes, and had not been moved.
    Judgement,
}

mod file_type {
    use serde::{Deserialize, Deserializer, Serializer};

    use crate::sys::FileType;

    pub fn serialize<S: Serializer>(kind: &FileType, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u8((kind.as_raw_mode() >> 12) as u8)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<FileType, D::Error> {
        u8::deserialize(from).map(|bits| FileType::from_raw_mode(u32::from(bits) << 12))
    }
}
