//! A FUSE overlay filesystem with controlled writeback.

mod error;
mod options;

pub use error::Error;
pub use options::{OptionGroup, OptionSpec, Options};
