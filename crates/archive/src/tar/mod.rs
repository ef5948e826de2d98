//! Tar archives. `reader.rs` goes through one, `tree/` works out what extracting it would leave, and
//! writes that as an index, from which `indexed.rs` serves it.

mod dialect;
mod header;
mod index;
mod indexed;
mod pax;
mod reader;
mod text_acl;
mod tree;

pub use dialect::Dialect;
pub use header::{BLOCK, Type, is_header};
pub(crate) use indexed::IndexedTar;
pub use reader::{Entry, Reader};
pub use tree::{Tree, Zeros};

pub use crate::fault::cut_short;
