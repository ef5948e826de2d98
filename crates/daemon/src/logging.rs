//! Where the log goes: stderr for a command, and syslog or a file for a daemon.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::SystemTime;

use host::{Context, Result};
use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;
use terminal::output;

use crate::settings::Setup;

pub enum Sink {
    /// Stderr, with each warning only once: a command may read the same layers several times.
    Command(HashSet<String>),
    Stderr,
    Syslog,
    File(File),
}

struct Logger(Mutex<Sink>);

/// The `log` crate takes one logger for the life of the process.
static LOGGER: Logger = Logger(Mutex::new(Sink::Stderr));

thread_local! {
    /// The warnings of the client's request that this thread is serving.
    static COLLECTED: RefCell<Option<Vec<String>>> = const { RefCell::new(None) };
}

/// Also returns the warnings that `work` has logged, since a client does not see the daemon's log.
pub fn collecting<T>(work: impl FnOnce() -> T) -> (T, Vec<String>) {
    COLLECTED.set(Some(Vec::new()));
    (work(), COLLECTED.take().unwrap_or_default())
}

/// Engines discard stderr, so a warning about the way a mount is set up also goes to its log.
pub fn warn_of_mount(warning: &str) {
    output::warn(warning);
    copy_to_log(warning);
}

fn copy_to_log(warning: &str) {
    if !is_to_stderr() {
        log::warn!("{warning}");
    }
}

/// Starts a mount's log with the warnings so far: in its `log_file=`, or else in `fallback`.
pub fn log_mount(Setup { options, warnings, .. }: &mut Setup, fallback: Sink) {
    let place = if matches!(fallback, Sink::Syslog) { "syslog" } else { "stderr" };
    let (sink, failure) = match options.log_file().map(open_log) {
        Some(Ok(file)) => (Sink::File(file), None),
        Some(Err(error)) => (fallback, Some(format!("{error}; logging to {place} instead"))),
        None => (fallback, None),
    };
    log_to(sink, options.is_debug());
    warnings.iter().for_each(|warning| copy_to_log(warning));
    warnings.extend(failure.inspect(|warning| warn_of_mount(warning)));
}

/// The log's descriptor, if the log is a file.
pub fn descriptor() -> Option<RawFd> {
    match &*LOGGER.0.lock() {
        Sink::File(file) => Some(file.as_raw_fd()),
        _ => None,
    }
}

pub fn is_to_stderr() -> bool {
    matches!(*LOGGER.0.lock(), Sink::Stderr | Sink::Command(_))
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
        _ => LevelFilter::Warn,
    });
    *LOGGER.0.lock() = sink;
    // Fails only when this logger is installed already.
    log::set_logger(&LOGGER).ok();
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        if log::max_level() < Level::Debug && fuse_overlay::restart::is_log_noise(record) {
            return;
        }
        let (level, message) = (record.level(), output::printable(&record.args().to_string()));
        if level <= Level::Warn {
            let collect = |list: &mut Vec<_>| list.push(message.clone());
            // A thread that is ending has no list any more, and no client.
            COLLECTED.try_with(|list| list.borrow_mut().as_mut().map(collect)).ok();
        }
        let pid = std::process::id();
        let written = match &mut *self.0.lock() {
            Sink::Command(said) if said.contains(&message) => return,
            Sink::Command(said) => {
                to_stderr(level, &message);
                said.insert(message);
                return;
            }
            Sink::Stderr => return to_stderr(level, &message),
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

fn to_stderr(level: Level, message: &str) {
    match level {
        Level::Error => output::error(message),
        Level::Warn => output::warn(message),
        _ => output::note(message),
    }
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
