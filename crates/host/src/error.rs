//! The error of everything but single filesystem requests, which fail with an errno.

use std::{fmt, io};

pub type Result<T> = std::result::Result<T, Error>;

/// Why something failed and what to do about it, displayed as one line.
#[derive(Debug)]
pub struct Error {
    problem: String,
    cause: Option<io::Error>,
    remedy: Option<String>,
}

impl Error {
    pub fn new(problem: impl Into<String>) -> Self {
        Self { problem: problem.into(), cause: None, remedy: None }
    }

    pub fn io(problem: impl Into<String>, cause: impl Into<io::Error>) -> Self {
        Self { cause: Some(cause.into()), ..Self::new(problem) }
    }

    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    /// The operating system's error behind this one, if there is one.
    pub fn io_error(&self) -> Option<&io::Error> {
        self.cause.as_ref()
    }
}

impl fmt::Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.problem)?;
        if let Some(cause) = &self.cause {
            let text = cause.to_string();
            write!(out, ": {}", text.split(" (os error").next().unwrap_or(&text))?;
        }
        match &self.remedy {
            Some(remedy) => write!(out, "; {remedy}"),
            None => Ok(()),
        }
    }
}

impl std::error::Error for Error {}
