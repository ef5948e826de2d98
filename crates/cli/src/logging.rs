//! Where the log goes: stderr for a command, and syslog or a file for a daemon.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use fuse_overlay::Options;
use host::{Context, Result};
use log::{Level, LevelFilter, Log, Metadata, Record};

use crate::output;

pub enum Sink {
    Stderr,
    Syslog,
    File(File),
}

struct Logger(Mutex<Sink>);

static LOGGER: Logger = Logger(Mutex::new(Sink::Stderr));
static MOUNT_WARNINGS: Mutex<Vec<String>> = Mutex::new(Vec::new());

/// The warnings so far, of a command that says each only once.
static SAID: Mutex<Option<HashSet<String>>> = Mutex::new(None);

thread_local! {
    /// The warnings of the client's request that this thread is serving.
    static COLLECTED: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// For a command that reads the same layers several times.
pub fn without_repeats() {
    *SAID.lock().unwrap_or_else(PoisonError::into_inner) = Some(HashSet::new());
}

/// Also returns the warnings that `work` has logged, since a client does not see the daemon's log.
pub fn collecting<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    COLLECTED.set(Some(Vec::new()));
    (work(), COLLECTED.take().unwrap_or_default())
}

fn is_news(warning: &str) -> bool {
    // A thread that is ending has no list any more, and no client.
    let collect = |list: &RefCell<Option<Vec<_>>>| {
        list.borrow_mut().iter_mut().for_each(|it| it.push(warning.into()))
    };
    COLLECTED.try_with(collect).unwrap_or_default();
    SAID.lock()
        .unwrap_or_else(PoisonError::into_inner)
        .as_mut()
        .is_none_or(|said| said.insert(warning.into()))
}

/// Warns about the way a mount is set up. Engines discard stderr, so the warning is also kept for
/// the mount's log and for `status`.
pub fn warn_of_mount(warning: String) {
    output::warn(&warning);
    copy_to_log(&warning);
    MOUNT_WARNINGS.lock().unwrap_or_else(PoisonError::into_inner).push(warning);
}

pub fn mount_warnings() -> Vec<String> {
    MOUNT_WARNINGS.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

fn copy_to_log(warning: &str) {
    if !is_to_stderr() {
        log::warn!("{warning}");
    }
}

/// Starts a mount's log with the warnings so far: in its `log_file=`, or else in `fallback`.
pub fn log_mount(options: &Options, fallback: Sink) {
    let (sink, failure) = match options.log_file().map(open_log) {
        Some(Ok(file)) => (Sink::File(file), None),
        Some(Err(error)) => (fallback, Some(error)),
        None => (fallback, None),
    };
    let place = if matches!(sink, Sink::Syslog) { "syslog" } else { "stderr" };
    log_to(sink, options.is_debug());
    mount_warnings().iter().for_each(|warning| copy_to_log(warning));
    if let Some(error) = failure {
        warn_of_mount(format!("{}; logging to {place} instead", error.to_string()));
    }
}

/// Goes on with the log of the binary that has handed a mount over.
pub fn resume(sink: Sink, debug: bool, warnings: Vec<String>) {
    log_to(sink, debug);
    *MOUNT_WARNINGS.lock().unwrap_or_else(PoisonError::into_inner) = warnings;
}

/// That of the log, if it is a file.
pub fn descriptor() -> Option<RawFd> {
    match &*LOGGER.0.lock().unwrap_or_else(PoisonError::into_inner) {
        Sink::File(file) => Some(file.as_raw_fd()),
        Sink::Stderr | Sink::Syslog => None,
    }
}

pub fn is_to_stderr() -> bool {
    matches!(*LOGGER.0.lock().unwrap_or_else(PoisonError::into_inner), Sink::Stderr)
}

/// A FIFO must hold up neither the mount nor, once it is full, a request.
fn open_log(path: &Path) -> Result<File> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().append(true).create(true).mode(0o600).custom_flags(flags).open(path);
    file.with_context(|| format!("cannot open the log {}", path.display()))
}

/// Sends the log to `sink` from now on. A file also gets notes on mounting and draining.
pub fn log_to(sink: Sink, debug: bool) {
    log::set_max_level(match sink {
        _ if debug => LevelFilter::Debug,
        Sink::File(_) => LevelFilter::Info,
        Sink::Stderr | Sink::Syslog => LevelFilter::Warn,
    });
    *LOGGER.0.lock().unwrap_or_else(PoisonError::into_inner) = sink;
    // Fails only when this logger is installed already.
    log::set_logger(&LOGGER).ok();
}

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata) -> bool {
        // fuser warns of each request that is answered with ENOSYS on purpose.
        !metadata.target().starts_with("fuser")
            || metadata.level() == Level::Error
            || log::max_level() >= Level::Debug
    }

    fn log(&self, record: &Record) {
        if !self.enabled(record.metadata()) {
            return;
        }
        let (level, message) = (record.level(), output::printable(&record.args().to_string()));
        if is_late_reply(&message) && log::max_level() < Level::Debug {
            return;
        }
        if level <= Level::Warn && !is_news(&message) {
            return;
        }
        let pid = std::process::id();
        let written = match &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner) {
            Sink::Stderr => {
                match level {
                    Level::Error => output::error(message),
                    Level::Warn => output::warn(message),
                    _ => output::note(message),
                }
                Ok(())
            }
            Sink::Syslog => to_syslog(&format!("<{}>tricklefs[{pid}]: {message}", priority(level))),
            Sink::File(file) => {
                let now = humantime::format_rfc3339_millis(SystemTime::now());
                file.write_all(format!("{now} [{pid}] {level} {message}\n").as_bytes())
            }
        };
        // A log that cannot be written must not stop the filesystem.
        written.ok();
    }

    fn flush(&self) {}
}

/// The kernel has dropped the request, as it does with those under way at an unmount.
fn is_late_reply(message: &str) -> bool {
    message.starts_with("Failed to send FUSE reply") && message.ends_with("(os error 2)")
}

/// syslog(3) would block when the log's reader stalls, and every request behind it.
fn to_syslog(line: &str) -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.send_to(line.as_bytes(), "/dev/log").map(drop)
}

fn priority(level: Level) -> libc::c_int {
    libc::LOG_DAEMON
        | match level {
            Level::Error => libc::LOG_ERR,
            Level::Warn => libc::LOG_WARNING,
            Level::Info => libc::LOG_INFO,
            Level::Debug | Level::Trace => libc::LOG_DEBUG,
        }
}

#[test]
fn only_a_reply_to_a_dropped_request_is_late() {
    let failure =
        |errno| format!("Failed to send FUSE reply: {}", io::Error::from_raw_os_error(errno));
    assert!(is_late_reply(&failure(libc::ENOENT)));
    assert!(!is_late_reply(&failure(libc::EINVAL)));
}
