//! The processes that serve one mount, and the way in which commands talk to them.
//!
//! A daemon is a supervisor and its child, the server. To add a request: give `Request` a variant,
//! answer it in `server/answers.rs`, send it with `Daemon::ask`, and raise `PROTOCOL`.
#![allow(missing_docs, reason = "the crate is internal, and promises no stable interface")]

mod abort;
pub mod client;
pub mod container;
mod control;
mod launch;
pub mod logging;
mod restart;
mod server;
mod settings;
mod stderr_queue;
mod sys;

pub use control::protocol::{mount_namespace, receive, send};
pub use launch::{TiedDaemon, finish_upgrade, serve, spawn};
pub use restart::UPGRADE_ARGUMENT;
pub use settings::Setup;
