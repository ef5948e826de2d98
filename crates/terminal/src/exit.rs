//! How a command ends: one line on stderr, and a status that means the same everywhere.

use host::{Error, ErrorKind};

use crate::output;

pub const FAILURE: u8 = 1;
/// The same as clap's.
const USAGE: u8 = 2;
const TIMED_OUT: u8 = 3;
/// What a shell reports for a program that SIGPIPE ended.
const CLOSED_PIPE: u8 = 141;

pub const HELP: &str = "\
Exit status: 0 done, 1 failed, 2 wrong command line, 3 timed out, 141 output closed early.
A command's own help names any others.";

/// Prints the error and chooses the exit status.
pub fn report(error: Error) -> u8 {
    let status = match error.kind() {
        ErrorKind::ClosedPipe => return CLOSED_PIPE,
        ErrorKind::Usage => USAGE,
        ErrorKind::TimedOut => TIMED_OUT,
        _ => FAILURE,
    };
    output::error(error);
    status
}
