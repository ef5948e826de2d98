//! The file in which the integration tests tell the summary what they have skipped.

use std::path::{Path, PathBuf};

/// One for each `cargo test`. A line has a test's name, a space and the reason.
pub fn path() -> PathBuf {
    let cargo = std::os::unix::process::parent_id();
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("skipped.{cargo}"))
}
