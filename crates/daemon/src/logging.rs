//! Where the log goes: stderr for a command, and syslog or a file for a daemon.

use std::cell::RefCell;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use host::{Context, Result};
use log::{Level, LevelFilter, Log, Metadata, Record};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use terminal::output;

use crate::settings::{Setup, Stop};
use crate::stderr_queue::{self, Writer};

/// Where the log goes while it has no file.
pub enum Sink {
    /// Stderr, with each warning only once: a command may read the same layers several times.
    Command(HashSet<String>),
    Stderr,
    Syslog,
}

/// What `tune` can change of a daemon's log.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LogSettings {
    pub debug: bool,
    /// For display.
    pub log_file: Option<String>,
}

/// Nothing is written under the lock, since the log's disk may be the one that hangs.
struct Logger(Mutex<(Sink, Option<Arc<File>>)>);

/// The `log` crate takes one logger for the life of the process.
static LOGGER: Logger = Logger(Mutex::new((Sink::Stderr, None)));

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

/// Starts a mount's log with the warnings so far: in its `log_file=`, or else in `sink`.
pub fn log_mount(Setup { options, warnings, .. }: &mut Setup, sink: Sink) {
    let place = if matches!(sink, Sink::Syslog) { "syslog" } else { "stderr" };
    let (file, failure) = match options.log_file().map(open_log).transpose() {
        Ok(file) => (file, None),
        Err(error) => (None, Some(format!("{error}; logging to {place} instead"))),
    };
    log_to(sink);
    switch(file, options.is_debug());
    warnings.iter().for_each(|warning| copy_to_log(warning));
    warnings.extend(failure.inspect(|warning| warn_of_mount(warning)));
}

/// The log's descriptor, if the log is a file.
pub fn descriptor() -> Option<RawFd> {
    LOGGER.0.lock().1.as_deref().map(File::as_raw_fd)
}

pub fn is_to_stderr() -> bool {
    matches!(*LOGGER.0.lock(), (Sink::Stderr | Sink::Command(_), None))
}

pub fn falls_back_on_syslog() -> bool {
    matches!(LOGGER.0.lock().0, Sink::Syslog)
}

/// Only for a server: a supervisor forks, and a fork does not copy the writer's thread.
pub fn queue_stderr(stop: Stop) -> Option<Writer> {
    if falls_back_on_syslog() { None } else { Writer::start(stop) }
}

pub fn is_debug() -> bool {
    log::max_level() >= Level::Debug
}

pub fn settings() -> LogSettings {
    let path =
        descriptor().and_then(|file| std::fs::read_link(format!("/proc/self/fd/{file}")).ok());
    LogSettings { debug: is_debug(), log_file: path.map(|path| path.display().to_string()) }
}

/// A FIFO must hold up neither the mount nor, once it is full, a request.
pub fn open_log(path: &Path) -> Result<File> {
    let flags = libc::O_NONBLOCK | libc::O_NOCTTY;
    let file = File::options().append(true).create(true).mode(0o600).custom_flags(flags).open(path);
    file.with_context(|| format!("cannot open the log {}", path.display()))
}

pub fn log_to(sink: Sink) {
    LOGGER.0.lock().0 = sink;
    set_debug(false);
    // Fails only when this logger is installed already.
    log::set_logger(&LOGGER).ok();
}

/// Sends the log to `file`, or to the sink. Returns the file that it had.
pub fn switch(file: Option<File>, debug: bool) -> Option<Arc<File>> {
    let old = std::mem::replace(&mut LOGGER.0.lock().1, file.map(Arc::new));
    set_debug(debug);
    old
}

/// A file also gets notes on mounting and draining.
pub fn set_debug(debug: bool) {
    log::set_max_level(match descriptor() {
        _ if debug => LevelFilter::Debug,
        Some(_) => LevelFilter::Info,
        None => LevelFilter::Warn,
    });
}

impl Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        if !is_debug() && fuse_overlay::restart::is_log_noise(record) {
            return;
        }
        let (level, message) = (record.level(), output::printable(&record.args().to_string()));
        if level <= Level::Warn {
            let collect = |list: &mut Vec<_>| list.push(message.clone());
            // A thread that is ending has no list any more, and no client.
            COLLECTED.try_with(|list| list.borrow_mut().as_mut().map(collect)).ok();
        }
        let pid = std::process::id();
        let (is_syslog, file) = match &mut *self.0.lock() {
            (Sink::Command(said), None) if said.contains(&message) => return,
            (Sink::Command(said), None) => {
                said.insert(message.clone());
                (false, None)
            }
            (sink, file) => (matches!(sink, Sink::Syslog), file.clone()),
        };
        let written = match file.as_deref() {
            Some(mut file) => {
                let now = humantime::format_rfc3339_millis(SystemTime::now());
                file.write_all(format!("{now} [{pid}] {level} {message}\n").as_bytes())
            }
            None if is_syslog => {
                to_syslog(&format!("<{}>tricklefs[{pid}]: {message}", priority(level)))
            }
            None => return stderr_queue::write(level, message),
        };
        // A log that cannot be written must not stop the filesystem.
        written.ok();
    }

    fn flush(&self) {}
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
