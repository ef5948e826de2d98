//! Faults in a running daemon's system calls, and what they may leave behind.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use super::{list, read, require_tool, try_signal};

/// Runs `body` while strace injects `fault` into the process, its threads and its children.
pub fn injecting<T>(pid: u32, fault: &str, body: impl FnOnce() -> T) -> T {
    tracing(pid, &["-o/dev/null", &format!("-einject={fault}")], body)
}

/// How many of the system `calls`, which commas part, the process makes during `body`.
pub fn counting(pid: u32, calls: &str, body: impl FnOnce()) -> usize {
    let log = format!("/run/calls.{pid}");
    tracing(pid, &["-o", &log, &format!("-etrace={calls}")], body);
    let log = read(log);
    calls.split(',').map(|call| log.matches(&format!(" {call}(")).count()).sum()
}

fn tracing<T>(pid: u32, arguments: &[&str], body: impl FnOnce() -> T) -> T {
    let mut strace = Command::new(require_tool("strace"));
    strace.args(["-f", &format!("-p{pid}")]).args(arguments);
    let mut strace = strace.stderr(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(strace.stderr.take().unwrap()).lines();
    assert!(said.next().unwrap().unwrap().contains("attached"));
    let outcome = body();
    try_signal(strace.id(), Signal::KILL).unwrap();
    strace.wait().unwrap();
    outcome
}

/// The deleted files that a server holds open, and the files that it keeps in the workdir.
pub fn leftovers(server: u32, work: &Path) -> Vec<String> {
    let descriptors = std::fs::read_dir(format!("/proc/{server}/fd")).unwrap().flatten();
    let open =
        descriptors.flat_map(|it| std::fs::read_link(it.path())).map(|it| it.display().to_string());
    let deleted = open.filter(|path| path.ends_with(" (deleted)") && !path.starts_with("/memfd:"));
    let state = work.join("tricklefs.1");
    let sessions = list(&state).into_iter().filter(|name| name.contains('-'));
    let kept = sessions.flat_map(|name| list(state.join(name))).filter(|name| name != "whiteout");
    deleted.chain(kept).collect()
}
