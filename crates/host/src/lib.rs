//! What more than one crate of tricklefs asks of Linux. This is no stable interface.

mod file;
mod ids;
mod kernel;
mod mount_table;
mod programs;
mod sys;

pub use file::data_ranges;
pub use ids::{maps_every_uid, maps_id, outer_uid};
pub use kernel::{Version, kernel_release, kernel_version, parse_version};
pub use mount_table::{MountEntry, mount_table};
pub use programs::find_program;
pub use sys::{Unwritten, cached_bytes, unwritten};
