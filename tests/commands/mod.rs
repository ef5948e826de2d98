//! The command line, the daemon and its control socket.

mod config;
mod control;
mod daemon;
mod doctor;
mod engine_form;
mod fleet;
mod generate;
mod mounting;
mod troubleshooting;
mod trust;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::Value;

use crate::harness::*;

/// The command with these words, which hold no spaces.
fn command(words: &str) -> Command {
    let mut command = tricklefs();
    command.args(words.split_whitespace());
    command
}

#[track_caller]
fn ok(words: &str) -> String {
    succeed(&mut command(words))
}

/// Asserts the exit status, and one line on stderr that holds `reason`.
#[track_caller]
fn refused(command: &mut Command, status: i32, reason: &str) {
    let output = command.output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{command:?}: {stderr}");
    assert!(stderr.contains(reason) && stderr.lines().count() == 1, "{command:?}: {stderr}");
}

const LAYERS: &str = "lowerdir=lower,upperdir=upper,workdir=work";

/// Runs `body` in a directory that holds `lower/file`, `upper`, `work` and `merged`.
fn in_layers(sandbox: Sandbox, body: impl FnOnce()) {
    sandbox.run(|f| {
        populate(&f.root, &["lower/file=old"]);
        std::env::set_current_dir(&f.root).unwrap();
        body();
    });
}

/// Mounts the layers on `merged`, and returns the daemon's pid.
#[track_caller]
fn mount_with(options: &str) -> u32 {
    ok(&format!("-o {LAYERS},{options} merged"));
    pid_of(&status("merged"))
}

/// Leaves a backlog that takes minutes to drain.
fn mount_with_backlog() -> u32 {
    let daemon = mount_with("flush_rate=64K");
    write("merged/big", vec![7; 16 << 20]);
    daemon
}

#[track_caller]
fn status(mountpoint: &str) -> Value {
    serde_json::from_str(&ok(&format!("status --json {mountpoint}"))).unwrap()
}

fn pid_of(status: &Value) -> u32 {
    status["pid"].as_u64().unwrap() as u32
}

fn signal(pid: u32, name: &str) {
    sh(&format!("kill -{name} {pid}"));
}

fn absolute(path: &str) -> PathBuf {
    std::path::absolute(path).unwrap()
}

/// The source, type and options of the topmost mount at `path`.
#[track_caller]
fn mount_entry(path: &str) -> (String, String, Vec<String>) {
    let (table, path) = (read("/proc/self/mounts"), absolute(path));
    let mut entries = table.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    let entry = entries.rfind(|entry| path == *entry[1]).expect("something is mounted");
    (entry[0].into(), entry[2].into(), entry[3].split(',').map(Into::into).collect())
}

fn sockets() -> Vec<String> {
    let found = sh("find /run/tricklefs /run/user/*/tricklefs -mindepth 1 2>/dev/null || true");
    found.lines().map(Into::into).collect()
}

fn states() -> Vec<String> {
    let rows = status("");
    let mut states: Vec<String> =
        rows.as_array().unwrap().iter().map(|row| row["state"].as_str().unwrap().into()).collect();
    states.sort();
    states
}

/// The socket of the only daemon.
fn socket() -> String {
    sockets().into_iter().filter(|path| !path.ends_with(".json")).max_by_key(String::len).unwrap()
}

/// Kills the server `pid`, and first the supervisor that would replace it.
fn kill_daemon(pid: u32) {
    let status = read(format!("/proc/{pid}/status"));
    let parent = status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok());
    let name = |pid: u32| std::fs::read(format!("/proc/{pid}/comm")).ok();
    for pid in parent.filter(|&parent| name(parent) == name(pid)).into_iter().chain([pid]) {
        signal(pid, "KILL");
        wait_for_exit(pid);
    }
}

/// A mount namespace that stays until it is ended.
struct Namespace(Child);

impl Namespace {
    /// Runs the command with these arguments in `shell`, which has a namespace of its own.
    fn start(mut shell: Command, arguments: &str) -> Self {
        let end = "read _ || umount --all --lazy --types fuse.tricklefs";
        shell.args(["-ec", &format!("tricklefs {arguments}; echo ready; {end}")]);
        let mut shell = shell.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut line = String::new();
        BufReader::new(shell.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n");
        Self(shell)
    }

    fn end(mut self) {
        self.0.wait().unwrap();
    }
}
