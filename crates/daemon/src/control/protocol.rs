//! What is said on a control socket: JSON messages, each after its length.
//!
//! A client sends any number of requests, one at a time. The daemon does not exit, short of a
//! signal, while a client is connected. Nothing is read ahead, so a request may be followed by raw
//! bytes or a descriptor.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use fuse_overlay::{Cap, Outdated, SharedLower, Status};
use host::{Result, descriptors};
use review::{Choice, Review};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use writeback::Budget;

use crate::container::Container;
use crate::logging::LogSettings;
use crate::settings::History;

/// Raise it with each change to a message. The requests that it takes to upgrade or to remount never
/// change, and a command sends no other to a daemon with another number.
pub const PROTOCOL: u32 = 4;
/// Well above the longest command line.
pub const LONGEST_REQUEST: u32 = 64 << 20;
/// Twice the report of a mount that has 500 layers with the longest of paths.
pub const LONGEST_REPLY: u32 = 4 << 20;
/// A list or an archive can be of any size, so it comes before the reply: in pieces of up to this
/// size, each after its length, and ended by an empty one.
pub const LONGEST_PIECE: usize = 256 << 10;
/// In a list of changes, marks a conflict. A digit marks each kind of change.
pub const CONFLICT: u8 = b'!';

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered with a [`Report`].
    Status,
    /// Answered with progress, and then the mount's `State`.
    Sync,
    /// Names and values of budget and cap options. Answered with [`Tuned`].
    Tune(Vec<(String, String)>),
    /// What is `None` stays. With a `file` of true, its descriptor follows. Answered with `()`.
    Log {
        debug: Option<bool>,
        file: Option<bool>,
    },
    /// Paths from the mount's root. Answered with `()`.
    Refresh(Vec<OsString>),
    Tool(Choice, Action),
    Checkpoints(CheckpointAction),
    /// Streams the archive.
    Export {
        latest_mtime: Option<i64>,
    },
    /// Moves the dirty pages of the mount's own cache to the upper. Answered with progress, and
    /// then `()`.
    FlushCache,
    /// For a client in another mount namespace. Answered with `()`.
    Unmount {
        lazy: bool,
    },
    /// See `server/upgrade.rs`.
    Upgrade,
}

/// What to do with some of the changes.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Streams the changes and then the conflicts: for each its mark, its path and a NUL.
    Changes,
    /// The same, unless `Apply` would be refused.
    PlanApply(SharedLower),
    /// Answered with `Applied`.
    Apply(SharedLower),
    /// Answered with `()`.
    Discard,
    /// Streams the text.
    Review(Review),
}

/// Each is answered as the call of `fuse_overlay::Checkpoints` that it stands for.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckpointAction {
    Take(Option<String>),
    Delete(String),
    /// Streams the list as JSON.
    List,
    Restore(String, Outdated),
    Undo,
    /// The descriptor of the directory follows.
    Fork(Option<String>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply<T> {
    /// Another reply follows.
    Progress(Backlog),
    /// For the user. Another reply follows.
    Warning(String),
    Done(T),
    Failed(String),
}

/// The settings in force after a `tune`.
#[derive(Default, Serialize, Deserialize)]
pub struct Tuned {
    #[serde(flatten)]
    pub budget: Budget,
    #[serde(flatten)]
    pub cap: Cap,
    #[serde(flatten)]
    pub log: LogSettings,
    pub warnings: Vec<String>,
}

impl Tuned {
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        match Cap::OPTIONS.contains(&name) {
            true => self.cap.set(name, value),
            false => {
                self.budget.set(name, value).map_err(|it| host::failure!(InvalidInput, "{it}"))
            }
        }
    }
}

/// What a barrier still waits for.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Backlog {
    pub bytes: u64,
    pub inodes: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Report {
    /// 0 for a daemon that tells none.
    #[serde(default)]
    pub protocol: u32,
    #[serde(flatten)]
    pub status: Status,
    /// The mount's `st_dev`.
    pub device: Option<u64>,
    /// The namespace in which the mountpoint's path has its meaning.
    pub mount_namespace: Option<u64>,
    /// What was wrong with the options, and the fallbacks that were taken.
    pub warnings: Vec<String>,
    pub container: Option<Container>,
    /// The daemon's.
    pub version: String,
    #[serde(flatten)]
    pub history: History,
    #[serde(flatten)]
    pub log: LogSettings,
    /// Whether the mount would get another server if this one died.
    pub restartable: bool,
    /// The memory that is kept for that.
    pub saved_bytes: u64,
}

pub fn mount_namespace() -> Option<u64> {
    std::fs::metadata("/proc/self/ns/mnt").ok().map(|namespace| namespace.ino())
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    let body = serde_json::to_vec(message)?;
    let length = u32::try_from(body.len()).map_err(io::Error::other)?;
    socket.write_all(&[&length.to_be_bytes()[..], &body].concat())
}

pub fn reply<T: Serialize>(client: &UnixStream, outcome: Result<T>) -> io::Result<()> {
    send(client, &outcome.map_or_else(|error| Reply::Failed(error.to_string()), Reply::Done))
}

/// The client opens a file or a directory, so that it can have the daemon write only where it could itself.
pub fn receive_file(client: &UnixStream) -> io::Result<File> {
    Ok(descriptors::receive(client, &mut [0])?.1.pop().ok_or(io::ErrorKind::InvalidData)?.into())
}

/// A message that is too long or not understood gives `InvalidData`.
pub fn receive<T: DeserializeOwned>(mut socket: impl Read, longest: u32) -> io::Result<T> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let length = u32::from_be_bytes(length);
    if length > longest {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "the message is too long"));
    }
    let mut body = vec![0; length as usize];
    socket.read_exact(&mut body)?;
    serde_json::from_slice(&body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
