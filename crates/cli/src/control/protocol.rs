//! What is said on a control socket: JSON messages, each after its length.
//!
//! A client sends any number of requests, one at a time. The daemon does not exit, short of a
//! signal, while a client is connected. Nothing is read ahead, so a request may be followed by raw
//! bytes or a descriptor.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use fuse_overlay::{Cap, Status};
use host::Result;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use writeback::Budget;

use crate::container::Container;
use crate::restart::History;

/// Well above the longest command line.
pub const LONGEST_REQUEST: u32 = 64 << 20;
/// Twice the report of a mount that has 500 layers with the longest of paths.
pub const LONGEST_REPLY: u32 = 4 << 20;
/// How every version begins its refusal of a request that it does not know.
pub const UNKNOWN_REQUEST: &str = "the daemon is another version of tricklefs";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered with a [`Report`].
    Status,
    /// Answered with progress, and then the mount's `State`.
    Sync,
    /// Names and values of budget and cap options. Answered with [`Tuned`].
    Tune(Vec<(String, String)>),
    /// Paths from the mount's root. Answered with `()`.
    Refresh(Vec<OsString>),
    Tool(super::tools::Request),
    /// Moves the dirty pages of the mount's own cache to the upper. Answered with progress, and
    /// then `()`.
    FlushCache,
    /// For a client in another mount namespace. Answered with `()`.
    Unmount {
        lazy: bool,
    },
    /// See the module `upgrade`.
    Upgrade,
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
    #[serde(default)]
    pub warnings: Vec<String>,
}

impl Tuned {
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        match Cap::OPTIONS.contains(&name) {
            true => self.cap.set(name, value),
            false => self
                .budget
                .set(name, value)
                .map_err(|error| host::failure!(InvalidInput, "{error}")),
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
    #[serde(flatten)]
    pub status: Status,
    /// The mount's `st_dev`.
    pub device: Option<u64>,
    /// The namespace in which the mountpoint's path has its meaning.
    pub mount_namespace: Option<u64>,
    /// What was wrong with the options, and the fallbacks that were taken.
    #[serde(default)]
    pub warnings: Vec<String>,
    pub container: Option<Container>,
    /// Of the daemon. Version 0.1.0 does not tell it.
    #[serde(default = "first_version")]
    pub version: String,
    #[serde(flatten)]
    pub history: History,
    /// Whether another server would take over if this one died.
    #[serde(default)]
    pub restartable: bool,
    /// The memory that is kept for that.
    #[serde(default)]
    pub saved_bytes: u64,
}

fn first_version() -> String {
    "0.1.0".into()
}

pub fn mount_namespace() -> Option<u64> {
    std::fs::metadata("/proc/self/ns/mnt").ok().map(|namespace| namespace.ino())
}

pub fn frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let body = serde_json::to_vec(message)?;
    let length = u32::try_from(body.len()).map_err(io::Error::other)?;
    Ok([&length.to_be_bytes()[..], &body].concat())
}

pub fn send(mut socket: &UnixStream, message: &impl Serialize) -> io::Result<()> {
    socket.write_all(&frame(message)?)
}

/// A message that is too long or not understood gives `InvalidData`.
pub fn receive<T: DeserializeOwned>(mut socket: impl Read, longest: u32) -> io::Result<T> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut body = vec![0; within(u32::from_be_bytes(length), longest)? as usize];
    socket.read_exact(&mut body)?;
    decode(&body)
}

pub fn within(length: u32, longest: u32) -> io::Result<u32> {
    let too_long = || io::Error::new(io::ErrorKind::InvalidData, "the message is too long");
    (length <= longest).then_some(length).ok_or_else(too_long)
}

pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    serde_json::from_slice(body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}
