//! One layer on its own: what its entries are, in any of the formats that tricklefs reads.
#![allow(missing_docs, reason = "the crate is internal, and promises no stable interface")]

mod access;
mod cursor;
mod data;
mod directory;
mod exclusions;
pub mod format;
mod inode;
mod layer;
mod marks;
mod outside;
mod scan;
mod temporary_mode;
mod trust;
mod unmapped;
mod view;

pub use cursor::Cursor;
pub use data::{Data, DecodingJob, hash};
pub use directory::DirLayer;
pub use exclusions::{Covered, Exclusions};
pub use inode::{ArchiveFacts, AsPlace, Inode, LayerPlace};
pub use layer::{Layer, Reading, Role, StandIn};
pub use marks::Marks;
pub use outside::Outside;
pub use scan::{LayerListing, Probe, guessing};
pub use temporary_mode::has_temporary_modes;
pub use trust::OverrideTrust;
pub use unmapped::MappedIds;
pub use view::{View, Viewed};
