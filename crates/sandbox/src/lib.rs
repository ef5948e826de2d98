//! Running a command whose root directory is an overlay, and the directories that keep its changes.
#![allow(missing_docs, reason = "the crate is internal, and promises no stable interface")]

pub mod images;
pub mod keep;
pub mod run;
mod sys;
