//! A command's side: finding daemons, and asking them.

mod census;
mod connection;
mod greeting;
mod search;
mod tools;
mod upgrade;

pub use census::{Census, SilentMount, census, remove_dead_sockets};
pub use connection::{Daemon, PATIENCE};
pub use greeting::Silence;
pub use search::{Found, SEARCH_PATIENCE, find, reach, reach_elsewhere, select, the_one_elsewhere};

pub use crate::control::protocol::{Backlog, Report, Request, Tuned};
pub use crate::control::trust::is_us;
