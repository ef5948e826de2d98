//! `tricklefs run` on a terminal, driven through the caller's interactive shell.

use std::fs::File;
use std::io::{Read, Write};
use std::process::{Child, Command};

use rustix::fs::OFlags;
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};

use crate::harness::*;
use crate::run::image;

const RUN: &str = "tricklefs run --lower lower0 --";
pub const CTRL_C: &str = "\x03";
const CTRL_Z: &str = "\x1a";

pub struct Terminal {
    master: File,
    name: String,
    shell: Child,
}

impl Terminal {
    pub fn open() -> Self {
        let master = File::from(
            openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC).unwrap(),
        );
        unlockpt(&master).unwrap();
        let name = ptsname(&master, Vec::new()).unwrap().into_string().unwrap();
        let slave = || open(&name, OFlags::RDWR | OFlags::NOCTTY);
        let mut shell = Command::new(require_tool("setsid"));
        shell.arg("--ctty").arg(require_tool("bash")).args(["--norc", "--noediting", "-i"]);
        shell.env("PS1", "prompt>").env("HISTFILE", "");
        let shell = shell.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();
        let mut terminal = Self { master, name, shell };
        terminal.type_until("stty -echo; echo quiet$?\n", "quiet0\r\nprompt>");
        terminal
    }

    /// Returns all that was shown.
    pub fn type_until(&mut self, keys: &str, awaited: &str) -> String {
        self.master.write_all(keys.as_bytes()).unwrap();
        let mut shown = String::new();
        while !shown.contains(awaited) {
            let mut byte = [0];
            self.master.read_exact(&mut byte).unwrap();
            shown.push(byte[0].into());
            eprint!("{}", char::from(byte[0]));
        }
        shown
    }

    /// Checks the last status, and that the caller's shell has the terminal back.
    pub fn finish(mut self, status: i32) {
        assert!(
            self.type_until("echo status $?\n", "prompt>").contains(&format!("status {status}\r"))
        );
        self.master.write_all(b"exit\n").unwrap();
        assert!(self.shell.wait().unwrap().success());
    }
}

pub fn on_a_terminal(body: impl Fn(Terminal)) {
    for user in [User::AnyRoot, User::Ordinary] {
        Sandbox::new().user(user).timeout(60).run(|f| {
            image(f);
            body(Terminal::open());
        });
    }
}

#[test]
fn the_terminal_keeps_its_name() {
    on_a_terminal(|mut terminal| {
        let shown = terminal.type_until(&format!("{RUN} tty\n"), "prompt>");
        assert!(shown.contains(&terminal.name), "{shown}");
        terminal.finish(0);
    });
}

#[test]
fn ctrl_c_and_ctrl_z_work_alone_and_in_a_pipeline() {
    for rest in ["", "| cat"] {
        on_a_terminal(|terminal| stop_resume_and_interrupt(terminal, rest));
    }
}

fn stop_resume_and_interrupt(mut terminal: Terminal, rest: &str) {
    terminal.type_until(&format!("{RUN} sh -c 'echo ready; exec dd bs=1' {rest}\n"), "ready");
    assert!(terminal.type_until(CTRL_Z, "prompt>").contains("Stopped"));
    terminal.type_until("fg\n", "exec dd bs=1");
    terminal.type_until("again\n", "again");
    terminal.type_until(CTRL_C, "prompt>");
    terminal.finish(130);
}

#[test]
fn a_shell_inside_has_job_control_also_under_a_script() {
    on_a_terminal(|mut terminal| {
        let script = format!(
            "sh -c 'PS1=inner: {RUN} sh; status=$?; read line; echo got $line; exit $status'\n"
        );
        let shown = terminal.type_until(&script, "inner:");
        assert!(!shown.contains("job control"), "{shown}");
        terminal.type_until("sh -c 'echo re\"\"ady; read line; echo $line'\n", "ready");
        assert!(terminal.type_until(CTRL_Z, "inner:").contains("Stopped"));
        terminal.type_until("fg\n", "read line");
        terminal.type_until("resumed\n", "resumed\r\ninner:");
        let shown = terminal.type_until("exit 3\n", "nothing changed");
        assert!(!shown.contains("process group"), "{shown}");
        terminal.type_until("back\n", "got back\r\nprompt>");
        terminal.finish(3);
    });
}

#[test]
fn a_suspended_shell_gets_the_terminal_back() {
    on_a_terminal(|mut terminal| {
        terminal.type_until("PS1=inner: tricklefs run -- bash --norc --noediting\n", "inner:");
        assert!(terminal.type_until("suspend\n", "prompt>").contains("Stopped"));
        terminal.type_until("fg\n", "\ninner:");
        assert!(terminal.type_until("echo process $$\n", "\n").contains("process 2\r"));
        terminal.type_until("exit 5\n", "prompt>");
        terminal.finish(5);
    });
}

#[test]
fn ctrl_c_ends_the_callers_loop() {
    on_a_terminal(|mut terminal| {
        let body = format!("{RUN} sh -c 'echo ready; exec sleep 100'");
        terminal.type_until(&format!("for turn in 1 2; do {body}; done\n"), "ready");
        terminal.type_until(CTRL_C, "prompt>");
        terminal.finish(130);
        assert_eq!(list(std::env::temp_dir()), [""; 0]);
    });
}
