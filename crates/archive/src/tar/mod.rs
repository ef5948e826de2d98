//! Tar archives.

mod reader;

pub use reader::{Entry, Reader, cut_short};
