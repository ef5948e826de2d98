//! `flatten` and `check`.

use std::os::unix::process::CommandExt;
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
        set_mode("earlier.tar", 0o600);
        succeed(&mut command("export --output earlier.tar --lower image --upper changes"));
        assert_eq!(mode("earlier.tar"), "600");
        sh("echo first >log; tricklefs export --output /dev/stdout --lower image --upper changes >>log");
        assert_eq!(read("log"), format!("first\n{}", read("earlier.tar")));
    });
}

#[test]
fn only_root_works_on_an_upper_with_trusted_markers() {
    for program in [Program::Tricklefs, Program::Kernel] {
        Sandbox::new().user(User::Root).run(|f| {
            f.lower(&["old/file=kept"]);
            f.program = program;
            f.mount();
            rename("old", "new");
            f.unmount();
            sh(&format!("chown {TESTER} {:?} {:?} {1:?}/new {:?}", f.lowers[0], f.upper, f.root));
            let before = [&f.upper, &f.lowers[0]].map(Snapshot::take);
            for tool in [&["diff"][..], &["apply"], &["flatten"], &["export", "--output", "out"]] {
                let mut command = unmounted(f, tool);
                refuses(command.args(["--work", "own"]).uid(TESTER).gid(TESTER), "as root");
            }
            if program == Program::Tricklefs {
                let mut command = Command::new("unshare");
                command.args(["-Ur", "tricklefs", "apply", "-o"]).arg(f.option_string());
                refuses(&mut command, "as root");
            }
            before.iter().for_each(Snapshot::assert_unchanged);
        });
    }
}

#[test]
fn a_daemon_that_came_second_keeps_the_tools_out_too() {
    Sandbox::new().run(|f| {
        f.lower(&["file="]);
        f.mount();
        let (first, held) = (f.daemon(), open("file", rustix::fs::OFlags::RDONLY));
        succeed(&mut live(f, &["unmount", "--lazy"]));
        succeed(unmounted(f, &[]).arg(&f.mountpoint));
        refuses(&mut live(f, &["apply"]), "another mount");
        drop(held);
        std::env::set_current_dir(&f.root).unwrap();
        wait_for_exit(first);
        for tool in [&["apply"][..], &["apply", "--dry-run"], &["check"]] {
            refuses(&mut unmounted(f, tool), "is mounted");
        }
        succeed(&mut live(f, &["apply"]));
        succeed(&mut live(f, &["unmount", "--wait"]));
    });
}

#[test]
fn apply_refuses_a_mount_inside_its_own_upper_or_workdir() {
    Sandbox::new().run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        populate(".", &["image/", "changes/inside/", "changes/bound/", "changes.work/", "beside/"]);
        for mountpoint in ["changes/inside", "changes", "changes.work", "beside"] {
            sh(&format!("tricklefs mount --lower image --upper changes {mountpoint}"));
            let bound = (mountpoint == "beside").then(|| bind("beside", "changes/bound"));
            refuses(tricklefs().args(["apply", mountpoint]), "inside its own");
            bound.inspect(|()| unmount("changes/bound"));
            sh(&format!("tricklefs unmount --wait {mountpoint}"));
        }
    });
}
