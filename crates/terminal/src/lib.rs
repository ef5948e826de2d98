//! What every command shows its user: text, progress and an exit status.
#![allow(missing_docs, reason = "the crate is internal, and promises no stable interface")]

pub mod exit;
pub mod output;
