//! The process that serves a mount and answers commands.

mod answers;
mod listener;
mod service;
mod state;
mod threads;
mod tools;
mod upgrade;

pub use service::Service;
pub use state::Server;
