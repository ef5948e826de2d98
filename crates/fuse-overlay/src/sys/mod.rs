//! System calls: those on files come from `host`, and `raw` has those that only a FUSE server needs.

mod raw;

pub use host::fs::*;
pub use host::{OrLog, credentials, process};
pub use raw::*;
