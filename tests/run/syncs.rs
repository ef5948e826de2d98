//! sync(2) and syncfs(2) in a run.

use std::io::Write;

use super::*;

pub const KEEP: [&str; 6] = ["--lower", "lower0", "--keep", "box", "-o", "flush_age=1h"];

/// What `status` says once `script` has run.
fn status_after(flags: &[&str], script: &str) -> serde_json::Value {
    let mut run = started(run(&[&KEEP, flags].concat(), &format!("{script}; echo ready; read go")));
    let status = succeed(tricklefs().args(["status", "--json", "box"]));
    run.stdin.take().unwrap().write_all(b"go\n").unwrap();
    assert!(run.wait().unwrap().success());
    serde_json::from_str(&status).unwrap()
}

#[test]
fn each_is_a_barrier_unless_it_is_about_another_filesystem() {
    for user in EVERY_USER {
        Sandbox::new().user(user).run(|f| {
            image(f);
            for (call, is_barrier) in
                [("sync -f /new", true), ("sync", true), ("sync -f /dev/shm", false)]
            {
                let status = status_after(&[], &format!("echo data >/new; {call}"));
                assert_eq!(status["dirty_inodes"] == 0, is_barrier, "{call}");
                assert_eq!(status["syncfs_is_barrier"], true);
            }
        });
    }
}

#[test]
fn a_caller_that_waits_can_be_killed() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        image(f);
        let script = "dd if=/dev/zero of=/new bs=1M count=8; sync -f /new & sleep 0.3
            kill -KILL $!; if wait $!; then exit 1; fi";
        let mut run = started(run(
            &[&KEEP[..], &["-o", "flush_rate=64K"]].concat(),
            &format!("{script}; echo ready; read go"),
        ));
        succeed(tricklefs().args(["tune", "--all", "flush_rate=off"]));
        run.stdin.take().unwrap().write_all(b"go\n").unwrap();
        assert!(run.wait().unwrap().success());
    });
}

/// A run inside a run is a program that wants a listener.
#[test]
fn a_program_that_needs_a_listener_is_told_how_to_get_one() {
    Sandbox::new().user(User::Root).run(|f| {
        let probe = |flags: &[&str]| {
            let script = format!(
                "mount -t tmpfs none /tmp; mknod /tmp/fuse c 10 229; : >/dev/fuse
                mount --bind /tmp/fuse /dev/fuse; {BINARY} doctor /tmp | grep 'syncfs in run'"
            );
            let output =
                run(flags, &script).env("TMPDIR", "/tmp").current_dir(&f.root).output().unwrap();
            [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap())
        };
        let [verdict, said] = probe(&["--keep", "box"]);
        assert!(verdict.contains("limit") && said.contains("--no-seccomp"), "{verdict}{said}");
        let [verdict, said] = probe(&["--keep", "box", "--no-seccomp"]);
        assert!(verdict.contains("ok") && !said.contains("seccomp"), "{verdict}{said}");
    });
}
