//! `--image`, and the cache behind it.

mod bad;
pub mod build;
mod cache;
mod engines;
mod files;
mod owners;
mod podman;
mod running;
mod saving;
pub mod sif;
mod sources;
mod streams;

use std::process::Command;

use self::build::*;
use crate::harness::*;
use crate::run::outcome;

/// Runs a test in a directory of its own, with the cache in `cache`.
pub fn sandbox(user: User, test: impl FnOnce(&mut Fixture)) {
    Sandbox::new().user(user).run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        test(f);
    });
}

pub fn command(arguments: &str) -> Command {
    let mut command = tricklefs();
    command.env("XDG_CACHE_HOME", std::env::current_dir().unwrap().join("cache"));
    command.args(arguments.split(' '));
    command
}

pub fn shell(flags: &str, script: &str) -> Command {
    let mut command = command(&format!("run {flags} -- /bin/sh -ec"));
    command.arg(script);
    command
}

/// The digest and use of each cached layer.
pub fn cached() -> Vec<(String, String)> {
    let layers: Vec<serde_json::Value> =
        serde_json::from_str(&succeed(&mut command("cache --json"))).unwrap();
    let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
    layers.iter().map(|layer| (text(&layer["digest"]), text(&layer["use"]))).collect()
}

#[track_caller]
fn refused(image: &str, complaint: &str) {
    let (status, stderr) = outcome(&mut shell(&format!("--image {image}"), "true"));
    assert!(status == 125 && stderr.contains(complaint), "{image}: {status}: {stderr}");
    assert_eq!(stderr.lines().count(), 1, "{stderr}");
}

/// What a mount with these flags shows.
#[track_caller]
pub fn tree_of(flags: &str) -> Vec<String> {
    showing(flags, || tree("shown"))
}

/// Has `look` look at a mount on `shown`.
#[track_caller]
pub fn showing<T>(flags: &str, look: impl FnOnce() -> T) -> T {
    std::fs::create_dir_all("shown").unwrap();
    succeed(&mut command(&format!("mount {flags} shown")));
    let seen = look();
    succeed(&mut command("unmount --wait shown"));
    seen
}
