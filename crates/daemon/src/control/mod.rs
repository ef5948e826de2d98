//! The control socket, as far as both of its sides have to agree.

pub mod address;
pub mod protocol;
pub mod trust;
