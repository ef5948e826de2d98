//! What the crates of tricklefs ask of Linux, and the error that they share.
#![allow(missing_docs, reason = "the crate is internal, and promises no stable interface")]

pub mod accounts;
pub mod cancel;
pub mod child;
pub mod credentials;
pub mod descriptors;
mod error;
pub mod fs;
pub mod ids;
mod kernel;
pub mod mount_table;
pub mod namespace;
pub mod privacy;
pub mod process;
mod programs;
pub mod scratch;
mod sys;

pub use error::{Context, Error, ErrorKind, OrLog, Result};
pub use kernel::{Version, kernel_release, kernel_version, parse_version};
pub use programs::find_program;
pub use sys::{Unwritten, cached_bytes, unwritten};
