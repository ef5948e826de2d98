//! tricklefs beside other overlays, and under other people's suites.

mod bench;
mod differential;
mod suites;
