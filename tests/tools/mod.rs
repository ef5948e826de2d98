//! `diff`, `export`, `apply`, `flatten` and `check`, through the binary.

mod apply;
mod diff;
mod export;
mod gitignore;
mod meanwhile;
mod partial;
mod review;
mod rights;
mod upkeep;

use std::process::Command;

use crate::harness::*;

const IMAGE: &[&str] = &[
    "etc/edited=1",
    "etc/chmodded=2",
    "etc/deleted=3",
    "etc/same=4",
    "etc/linked=5",
    "var/cache/old=6",
    "opt/app/lib/so=7",
    "opt/app/readme=8",
    "usr/untouched=9",
];

/// One change of each kind to `IMAGE`.
const WORK: &str =
    "echo more >>etc/edited; chmod 600 etc/chmodded; rm etc/deleted; chmod 644 etc/same
    ln etc/linked var/alias; rm -r var/cache; mkdir var/cache; echo new >var/cache/new
    mv opt/app opt/moved; rm opt/moved/readme; ln -s etc symlink; mkfifo fifo";

const CHANGES: &str = "\
C /etc
C /etc/chmodded
D /etc/deleted
C /etc/edited
C /etc/linked
A /fifo
C /opt
D /opt/app
A /opt/moved
A /opt/moved/lib
A /opt/moved/lib/so
A /symlink
C /var
A /var/alias
C /var/cache
A /var/cache/new
D /var/cache/old
";

fn mount_and_work(f: &mut Fixture) {
    let lower = f.lower(IMAGE);
    set_mode(lower.join("etc/same"), 0o644);
    f.mount();
    sh(WORK);
}

/// A command on the live mount.
pub fn live(f: &Fixture, arguments: &[&str]) -> Command {
    let mut command = tricklefs();
    command.args(arguments).arg(&f.mountpoint).current_dir(&f.root);
    command
}

/// A command on the layers.
pub fn unmounted(f: &Fixture, arguments: &[&str]) -> Command {
    let mut command = tricklefs();
    command.args(arguments).arg("-o").arg(f.option_string()).current_dir(&f.root);
    command
}

#[track_caller]
pub fn refuses(command: &mut Command, reason: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "{message}");
    assert!(message.contains(reason), "{message}");
}

/// Makes sure that a change from now on gets a later ctime than the mount's start.
pub fn await_next_tick(f: &Fixture) {
    let (now, probe) = (std::time::SystemTime::now(), f.root.join("clock"));
    eventually("file times have moved on", || {
        write(&probe, "x");
        stat(&probe).modified().unwrap() > now
    });
}
