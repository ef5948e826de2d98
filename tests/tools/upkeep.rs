//! `flatten` and `check`.

use std::process::Command;

use rustix::process::Signal;

use super::{live, mount_and_work, refuses, unmounted};
use crate::harness::*;

fn flatten_for_other_overlays(f: &mut Fixture) {
    mount_and_work(f);
    sh("mv opt/moved/lib usr/lib; mv etc swap; mv var etc; mv swap var");
    let expected = survey(".");
    refuses(&mut live(f, &["flatten"]), "only on unmounted layers");
    refuses(&mut unmounted(f, &["flatten"]), "is mounted");
    f.unmount();
    f.options.clear();
    let lower = Snapshot::take(&f.lowers[0]);
    assert!(succeed(&mut unmounted(f, &["flatten"])).starts_with("4 renamed directories"));
    assert!(succeed(&mut unmounted(f, &["flatten"])).starts_with("0 renamed directories"));
    lower.assert_unchanged();
    f.program = Program::Kernel;
    f.mount();
    assert_eq!(survey("."), expected);
    // Not `tree`: fuse-overlayfs 1.16 never answers its statx.
    let report = format!("cd {:?}; find . | sort; grep -r . . -D skip | sort", f.mountpoint);
    let expected = sh(&report);
    f.unmount();
    let mut peer = Command::new(require_tool("fuse-overlayfs"));
    succeed(peer.arg("-o").arg(f.option_string()).arg(&f.mountpoint));
    assert_eq!(sh(&report), expected);
    unmount(&f.mountpoint);
}

#[test]
fn rootless_overlays_read_a_flattened_upper() {
    Sandbox::new().user(User::SingleId).run(flatten_for_other_overlays);
}

#[test]
fn flatten_turns_whiteout_files_into_devices() {
    Sandbox::new().option("disable=whiteout_devices").run(flatten_for_other_overlays);
}

#[test]
fn root_follows_rootless_redirects_only_when_told_to() {
    Sandbox::new().user(User::Root).option("userxattr").run(|f| {
        mount_and_work(f);
        f.unmount();
        assert_eq!(succeed(&mut unmounted(f, &["diff"])), super::CHANGES);
        f.options.clear();
        for command in ["diff", "apply", "flatten"] {
            refuses(&mut unmounted(f, &[command]), "-o userxattr");
        }
    });
}

#[test]
fn check_finds_what_a_killed_daemon_left_and_changes_nothing() {
    Sandbox::new().run(|f| {
        mount_and_work(f);
        let expected = tree(".");
        refuses(&mut unmounted(f, &["check"]), "is mounted");
        f.signal_daemon(Signal::KILL);
        f.bury_daemon();
        let before = [&f.upper, &f.work].map(Snapshot::take);
        let found = unmounted(f, &["check"]).output().unwrap();
        assert_eq!(found.status.code(), Some(4));
        assert!(String::from_utf8_lossy(&found.stdout).contains("did not finish"), "{found:?}");
        before.iter().for_each(Snapshot::assert_unchanged);
        assert!(succeed(&mut unmounted(f, &["check", "--repair"])).starts_with("repaired: "));
        assert_eq!(succeed(&mut unmounted(f, &["check", "--json"])), "[]\n");
        f.mount();
        assert_eq!(tree("."), expected);
    });
}

#[test]
fn a_forgotten_lower_costs_no_renamed_directory() {
    Sandbox::new().run(|f| {
        f.lower(&["old/file=kept"]);
        f.lower(&["other="]);
        f.mount();
        rename("old", "new");
        f.unmount();
        let all = f.lowers.clone();
        f.lowers.retain(|lower| !lower.join("old").exists());
        for command in [&["apply"][..], &["flatten"], &["export", "--output", "layer.tar"]] {
            refuses(&mut unmounted(f, command), "name all the lowers");
        }
        f.lowers = all;
        f.mount();
        f.expect_tree(&["new/file=kept", "other="]);
    });
}

#[test]
fn mistaken_arguments_destroy_nothing() {
    Sandbox::new().run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        populate(".", &["image/file=", "changes/new=", "changes.work/", "site/index/page=mine"]);
        let command = |line: &str| {
            let mut command = tricklefs();
            command.args(line.split(' '));
            command
        };
        refuses(&mut command("apply --lower changes --upper image"), "swapped");
        succeed(&mut command("flatten --lower image --upper changes --work site"));
        assert_eq!(read("site/index/page"), "mine");

        write("earlier.tar", "an archive");
        std::os::unix::fs::symlink("earlier.tar", "link.tar").unwrap();
        refuses(&mut command("export --output link.tar --lower none --upper changes"), "none");
        assert_eq!(read("earlier.tar"), "an archive");
    });
}
