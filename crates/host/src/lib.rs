//! What the crates of tricklefs ask of Linux, and the error that they share.
#![allow(missing_docs, reason = "the crate is internal, and promises no stable interface")]

pub mod credentials;
mod error;
pub mod fs;
mod ids;
mod kernel;
mod mount_table;
pub mod process;
mod programs;
mod sys;

pub use error::{Context, Error, ErrorKind, Result};
pub use ids::{maps_every_uid, maps_id, outer_uid};
pub use kernel::{Version, kernel_release, kernel_version, parse_version};
pub use mount_table::{MountEntry, mount_table};
pub use programs::find_program;
pub use sys::{Unwritten, cached_bytes, unwritten};
