//! Layers that are served straight from an archive.
#![allow(missing_docs, reason = "the crate is internal, and promises no stable interface")]

pub mod limits;
pub mod tar;
