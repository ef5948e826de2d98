//! The control socket, through which commands talk to a daemon.
//!
//! To add a request: give [`Request`] a variant, answer it in `server::answer`, and send it with
//! [`Daemon::ask`].

mod address;
mod client;
mod protocol;
mod search;
mod server;
mod tools;

pub use client::Daemon;
pub use protocol::{Backlog, Report, Request};
pub use search::{Census, Found, PATIENCE, Silence, census, find, reach, remove_dead_sockets};
pub use server::Server;
