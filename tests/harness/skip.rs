//! Giving up on a test, aloud.

use std::path::PathBuf;

/// Where system tools live that an ordinary user's `PATH` leaves out.
pub const SYSTEM_PATH: &str = "/usr/sbin:/sbin";

/// The payload with which a test unwinds when it cannot run.
pub enum Skip {
    /// This machine or this user lacks something.
    Machine(String),
    /// The test makes no sense for this kind of user or storage.
    NotApplicable(String),
}

/// Ends a sandboxed test as skipped. Under `CI=true` that is a failure.
pub fn skip(reason: &str) -> ! {
    std::panic::resume_unwind(Box::new(Skip::Machine(reason.to_owned())))
}

/// Finds a program, or skips the test.
pub fn require_tool(name: &str) -> PathBuf {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path)
        .map(|directory| directory.join(name))
        .find(|tool| tool.is_file());
    found.unwrap_or_else(|| skip(&format!("{name} is not installed")))
}

pub fn report(test: &str, reason: &str) {
    use std::io::Write;
    assert!(
        !std::env::var("CI").is_ok_and(|ci| ci == "true"),
        "cannot run here, which CI forbids: {reason}"
    );
    // `eprintln!` would be captured, and shown only on failure.
    std::io::stderr().write_all(format!("SKIPPED {test}: {reason}\n").as_bytes()).unwrap();
}
