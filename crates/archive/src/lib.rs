//! Layers that are served straight from an archive: a squashfs, the one in a SIF, or a tar.
//!
//! Each format says where its entries and their data are (`format.rs`), and `node.rs` makes a
//! [`layer::Inode`] of that. Nothing in an archive is trusted. docs/reference/images.md has the limits.
#![allow(missing_docs, reason = "the crate is internal, and promises no stable interface")]

mod cache;
mod codec;
mod cursor;
mod fault;
mod format;
mod kind;
pub mod limits;
mod node;
mod open;
mod region;
pub mod sif;
mod slice;
mod squashfs;
pub mod tar;
mod unreadable;
mod volume;
mod watch;

pub use cache::BlockCache;
pub use kind::{Compression, Kind};
pub use open::Archive;
pub use slice::Slice;
pub use watch::{Known, Stamp};
