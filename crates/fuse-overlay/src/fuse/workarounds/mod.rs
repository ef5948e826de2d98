//! Every way around fuser, which is used unpatched. Check these when its version changes.
//!
//! | fuser | The way around |
//! |---|---|
//! | wants INIT before each session | `session` replays it |
//! | has no RESEND and no store that can be cancelled, and hides ENOENT | `notify` writes them |
//! | takes the inode number from the node id | `numbers` has the kernel ask again |
//! | closes a backing file with its process | `backing` keeps the id |
//! | gives each thread a buffer of 16 MiB | `memory` keeps that from being touched |
//! | reads into pages that have no memory yet | `sys::Allocator` gives them some |
//! | logs errors that are none | `noise` knows them |

mod backing;
mod memory;
mod noise;
mod notify;
mod numbers;
mod session;

pub use backing::Backing;
pub use memory::threads_that_fit;
pub use noise::is_log_noise;
pub use notify::{has_inode, resend, store, store_last_byte};
pub use numbers::{entry_attr, uncached_attr};

#[cfg(test)]
pub use session::init_request;
pub use session::{handshake, join, start};
