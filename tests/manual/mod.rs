//! The manual is true.

mod architecture;
mod readme;
mod reference;
mod semantics;
