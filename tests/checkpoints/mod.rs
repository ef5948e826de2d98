//! Checkpoints through the binary. The core's own tests have them among the model's steps and faults.

mod faults;
mod live;
mod steps;
mod stored;

use std::process::Command;

use serde_json::Value;

use crate::harness::*;
use crate::tools::refuses;

const LOWER: &[&str] = &["edited=lower", "gone=lower", "dir/inner=lower"];
const FIRST: &str = "echo 1 >new; echo 1 >doomed; ln new twin; mkdir made; echo 1 >made/file";
/// One change of each kind to `LOWER` and `FIRST`.
const SECOND: &str = "echo 2 >>edited; echo 2 >>new; rm gone doomed; mv dir moved; chmod 700 made
    echo 2 >saved; mv saved made/file; ln -s new symlink";

/// A command whose words are parted by spaces. `merged` is the mount, and `LAYERS` its layers.
fn command(f: &Fixture, line: &str) -> Command {
    let mut command = tricklefs();
    for word in line.split(' ') {
        match word {
            "LAYERS" => command.arg("-o").arg(f.option_string()),
            _ => command.arg(word),
        };
    }
    command.current_dir(&f.root);
    command
}

#[track_caller]
fn call(f: &Fixture, line: &str) -> String {
    succeed(&mut command(f, line))
}

#[track_caller]
fn log(f: &Fixture, target: &str) -> Vec<Value> {
    serde_json::from_str(&call(f, &format!("log --json {target}"))).unwrap()
}

#[track_caller]
fn names(f: &Fixture, target: &str) -> String {
    Vec::from_iter(log(f, target).iter().map(|it| it["name"].as_str().unwrap())).join(" ")
}

/// Leaves the mount at the checkpoint `second`, and returns the surveys of `first` and that.
fn two_states(f: &mut Fixture) -> [Vec<String>; 2] {
    f.lower(LOWER);
    f.mount();
    [(FIRST, "first"), (SECOND, "second")].map(|(script, name)| {
        sh(script);
        assert_eq!(call(f, &format!("checkpoint merged {name}")), format!("{name}\n"));
        survey(".")
    })
}

/// Each checkpoint still has its state, and `check` agrees.
#[track_caller]
fn assert_both_restore(f: &mut Fixture, states: &[Vec<String>; 2]) {
    for (name, state) in ["first", "second"].iter().zip(states) {
        call(f, &format!("restore merged {name}"));
        assert_eq!(survey(&f.mountpoint), *state, "{name}");
    }
    f.unmount();
    assert_eq!(call(f, "check LAYERS"), "no problem found\n");
}
