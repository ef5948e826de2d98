//! What holds on every kind of mount. Each case is a test of its own on the default mount, and
//! `matrix` runs them all again for each user, upper filesystem, I/O mode and fallback.

mod data;
mod identity;
mod listing;
mod matrix;
mod metadata;
mod mounting;
mod names;
mod open_files;
mod permissions;
mod removing;
mod renaming;
mod xattrs;

use crate::harness::Case;

fn all_cases() -> Vec<Case> {
    [
        data::CASES,
        identity::CASES,
        listing::CASES,
        metadata::CASES,
        mounting::CASES,
        names::CASES,
        open_files::CASES,
        permissions::CASES,
        removing::CASES,
        renaming::CASES,
        xattrs::CASES,
    ]
    .concat()
}
