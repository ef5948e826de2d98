//! A mount outlives the process that serves it. docs/dev/restart.md has the design.
//!
//! The process that was started becomes the supervisor, and its child the server. They share one
//! descriptor table, so all that a server had open is still open for the next.

mod manifest;
mod server_exit;
mod shared;
mod supervisor;
mod upgrade;

pub use manifest::UPGRADE_ARGUMENT;
pub use shared::Supervised;
pub use supervisor::start;
pub use upgrade::{Upgrade, finish};
