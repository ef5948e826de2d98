//! Why a part of an archive cannot be read.

use host::fs::Errno;
use host::{Error, failure};

pub type Result<T> = std::result::Result<T, Fault>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Damaged(&'static str),
    /// The file has been written to since it was opened.
    Changed,
    Io(Errno),
}

impl From<Errno> for Fault {
    fn from(errno: Errno) -> Self {
        Self::Io(errno)
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Damaged(why) => {
                failure!(InvalidInput, "it is damaged: {why}"; "build or fetch it again")
            }
            Fault::Changed => failure!(InUse, "it has been changed in place, or touched";
                "mount it again, and replace an archive by renaming a new one over it"),
            Fault::Io(errno) => errno.into(),
        }
    }
}

/// Fails for damage unless `is_sound`.
pub fn check(is_sound: bool, why: &'static str) -> Result<()> {
    if is_sound { Ok(()) } else { Err(Fault::Damaged(why)) }
}

pub fn cut_short() -> Error {
    failure!(InvalidInput, "it is cut short"; "save or fetch it again")
}
