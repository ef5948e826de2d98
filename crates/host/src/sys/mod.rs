//! The calls that have no safe wrapper. All of the crate's `unsafe` is here.
#![allow(unsafe_code)]

mod files;
pub mod processes;

pub use files::*;
