//! The error of everything but single filesystem requests, which fail with an errno.

use std::fmt::{self, Display};
use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;
type Source = Box<dyn std::error::Error + Send + Sync>;

/// What sort of failure an [`Error`] is, for a program that has to act on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// The command line is wrong, and nothing was tried.
    Usage,
    /// Options, paths or files make no sense, or do not fit together.
    InvalidInput,
    /// A file, a mount, an image or a program is not there.
    NotFound,
    /// The caller lacks a privilege, or access to a file.
    PermissionDenied,
    /// Another mount, program or apply has what is needed.
    InUse,
    /// An apply would overwrite what somebody else has changed, or relies on.
    Conflict,
    /// A disk, a quota or a cap is full.
    NoSpace,
    /// The disk has failed to take some changes.
    NotDurable,
    /// The kernel, a filesystem or another version of tricklefs lacks something.
    Unsupported,
    /// The time allowed for waiting is over. The work goes on.
    TimedOut,
    /// A daemon has exited before it had answered.
    Disconnected,
    /// Whoever was reading the output has closed it.
    ClosedPipe,
    /// None of the above.
    Other,
}

/// Why something failed and what to do about it. It is displayed as one line, with its source.
#[derive(Debug)]
pub struct Error {
    kind: ErrorKind,
    problem: String,
    source: Option<Source>,
    remedy: Option<String>,
}

impl Error {
    pub fn new(kind: ErrorKind, problem: impl Display) -> Self {
        Self { kind, problem: problem.to_string(), source: None, remedy: None }
    }

    /// Takes the kind from `source`.
    pub fn io(problem: impl Display, source: impl Into<io::Error>) -> Self {
        let source = source.into();
        let kind = match source.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::PermissionDenied => ErrorKind::PermissionDenied,
            io::ErrorKind::ResourceBusy => ErrorKind::InUse,
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::NoSpace,
            io::ErrorKind::Unsupported => ErrorKind::Unsupported,
            io::ErrorKind::InvalidInput | io::ErrorKind::InvalidData => ErrorKind::InvalidInput,
            io::ErrorKind::BrokenPipe => ErrorKind::ClosedPipe,
            _ => ErrorKind::Other,
        };
        Self { source: Some(source.into()), ..Self::new(kind, problem) }
    }

    /// Takes the kind and the remedy from `source`, as far as it has them.
    pub fn caused_by(problem: impl Display, source: impl Into<Source>) -> Self {
        fn as_io<E: std::error::Error + Into<io::Error> + 'static>(
            it: Source,
        ) -> Result<io::Error, Source> {
            it.downcast::<E>().map(|it| (*it).into())
        }
        let source = as_io::<io::Error>(source.into()).or_else(as_io::<rustix::io::Errno>);
        match source.or_else(as_io::<nix::Error>) {
            Ok(source) => Self::io(problem, source),
            Err(mut source) => {
                let inner = source.downcast_mut::<Self>().map(|it| (it.kind, it.remedy.take()));
                let (kind, remedy) = inner.unwrap_or((ErrorKind::Other, None));
                Self { kind, problem: problem.to_string(), source: Some(source), remedy }
            }
        }
    }

    #[must_use]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    #[must_use]
    pub fn remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    /// What sort of failure this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The operating system's error behind this one, if there is one.
    pub fn io_error(&self) -> Option<&io::Error> {
        let source = self.source.as_ref()?;
        source.downcast_ref().or_else(|| source.downcast_ref::<Self>()?.io_error())
    }

    /// What went wrong, and what to do about it.
    pub fn into_parts(mut self) -> (String, Option<String>) {
        let remedy = self.remedy.take();
        (self.to_string(), remedy)
    }
}

impl Display for Error {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.problem)?;
        if let Some(source) = &self.source {
            // std has no way to show an errno without its number.
            let errno = source.downcast_ref().and_then(io::Error::raw_os_error);
            let (text, number) =
                (source.to_string(), format!(" (os error {})", errno.unwrap_or(0)));
            let colon = if self.problem.is_empty() { "" } else { ": " };
            write!(out, "{colon}{}", text.strip_suffix(&number).unwrap_or(&text))?;
        }
        self.remedy.iter().try_for_each(|remedy| write!(out, "; {remedy}"))
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

impl<E: Into<io::Error>> From<E> for Error {
    fn from(source: E) -> Self {
        Self::io("", source)
    }
}

/// Says what could not be done.
pub trait Context<T>: Sized {
    fn with_context<D: Display>(self, problem: impl FnOnce() -> D) -> Result<T>;

    fn context(self, problem: impl Display) -> Result<T> {
        self.with_context(|| problem)
    }
}

impl<T, E: Into<Source>> Context<T> for Result<T, E> {
    fn with_context<D: Display>(self, problem: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|source| Error::caused_by(problem(), source))
    }
}

impl<T> Context<T> for Option<T> {
    fn with_context<D: Display>(self, problem: impl FnOnce() -> D) -> Result<T> {
        self.ok_or_else(|| Error::new(ErrorKind::NotFound, problem()))
    }
}

/// For a step that the work can do without. Both log "cannot STEP" with the cause, and go on.
pub trait OrLog<T> {
    fn or_log(self, step: impl Display) -> Option<T>;

    /// For a failure that is of no concern to the user.
    fn or_debug(self, step: impl Display) -> Option<T>;
}

impl<T, E: Display> OrLog<T> for Result<T, E> {
    fn or_log(self, step: impl Display) -> Option<T> {
        self.inspect_err(|error| log::warn!("cannot {step}: {error}")).ok()
    }

    fn or_debug(self, step: impl Display) -> Option<T> {
        self.inspect_err(|error| log::debug!("cannot {step}: {error}")).ok()
    }
}

/// Makes an [`Error`] from the name of an [`ErrorKind`] and the arguments of `format!`. Those of a
/// remedy may follow, after a semicolon.
#[macro_export]
macro_rules! failure {
    ($kind:ident, $problem:literal $(, $value:expr)* $(,)? $(; $($remedy:tt)+)?) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($problem $(, $value)*))
            $(.remedy(format_args!($($remedy)+).to_string()))?
    };
}

/// Returns a [`failure!`].
#[macro_export]
macro_rules! bail {
    ($($failure:tt)+) => {
        return Err($crate::failure!($($failure)+))
    };
}

/// Returns a [`failure!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($failure:tt)+) => {
        if !$condition {
            $crate::bail!($($failure)+);
        }
    };
}

#[test]
fn context_keeps_the_kind_the_source_and_the_remedy() {
    let inner = Error::io("cannot write", rustix::io::Errno::NOSPC).remedy("make room");
    let error = Err::<(), _>(inner).context("not saved").unwrap_err();
    assert_eq!(error.to_string(), "not saved: cannot write: No space left on device; make room");
    assert_eq!(error.kind(), ErrorKind::NoSpace);
    assert_eq!(error.io_error().and_then(io::Error::raw_os_error), Some(libc::ENOSPC));
    assert!(std::error::Error::source(&error).is_some_and(|source| source.is::<Error>()));
}
