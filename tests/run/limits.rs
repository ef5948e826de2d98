//! `run --user`, `--no-net` and `--overlay`, and a run inside a run.

use std::net::TcpListener;

use crate::harness::*;
use crate::run::{image, outcome, run};

#[test]
fn with_user_the_caller_stays_themselves() {
    for user in [User::Ordinary, User::OrdinaryWithoutSubordinateIds] {
        Sandbox::new().user(user).run(|f| {
            image(f);
            let script =
                "touch /tmp/new; echo $(id -u) $(id -g) $(stat -c %u:%g /tmp/new /etc/motd)
                grep CapEff /proc/self/status";
            let printed =
                succeed(&mut run(&["--user", "--lower", "lower0", "--keep", "box"], script));
            assert_eq!(printed, "61000 61000 61000:61000 61000:61000\nCapEff:\t0000000000000000\n");
            assert_eq!(owner("box/upper/tmp/new"), (TESTER, TESTER));
        });
    }
}

#[test]
fn without_the_network_only_a_loopback_of_its_own_is_left() {
    for user in [User::AnyRoot, User::Ordinary] {
        Sandbox::new().user(user).run(|f| {
            image(f);
            let listener = TcpListener::bind("0.0.0.0:0").unwrap();
            let port = format!(":{:04X} ", listener.local_addr().unwrap().port());
            let script = "cat /proc/net/tcp /proc/net/fib_trie";
            assert!(succeed(&mut run(&["--lower", "lower0"], script)).contains(&port));
            let alone = succeed(&mut run(&["--lower", "lower0", "--no-net"], script));
            assert!(!alone.contains(&port) && alone.contains("127.0.0.1"), "{alone}");
        });
    }
}

#[test]
fn only_the_named_directories_can_be_changed() {
    for user in [User::AnyRoot, User::Ordinary] {
        Sandbox::new().user(user).run(|f| {
            let files = f.lower(&["project/a=1", "other/b=2", "third/"]);
            let before = Snapshot::take(&files);
            let keep = f.root.join("box").display().to_string();
            let in_project = |flags: &[&str], script| {
                let mut command = run(&[flags, &["--keep", &keep]].concat(), script);
                outcome(command.current_dir(files.join("project")))
            };
            let script =
                "echo 2 >> a; touch ../third/c; rm $(mktemp); cat ../other/b >&2; touch ../other/b";
            for flags in [&["--overlay", ".", "--overlay", "../third"][..], &[]] {
                let (status, stderr) = in_project(flags, script);
                assert!(
                    status == 1 && stderr.starts_with("2touch") && stderr.contains("Read-only"),
                    "{stderr}"
                );
            }
            assert_eq!(
                in_project(&["--overlay", "/"], "touch ../other/b; grep -c 2 a | grep 2").0,
                0
            );
            let (status, stderr) = in_project(&["--overlay", "absent"], "true");
            assert!(status == 125 && stderr.contains("absent"), "{stderr}");
            before.assert_unchanged();
        });
    }
}

#[test]
fn a_run_inside_a_run_says_where_it_is() {
    Sandbox::new().run(|_| {
        let (status, stderr) = outcome(&mut run(&[], "tricklefs run true"));
        assert!(status == 125 && stderr.contains("already inside"), "{stderr}");
    });
}

#[test]
fn a_sandbox_inside_can_mount_its_own_proc() {
    for user in [User::AnyRoot, User::OrdinaryWithoutSubordinateIds] {
        Sandbox::new().user(user).run(|_| {
            for flags in [&["--user"][..], &[], &["--as-pid-1"]] {
                let script = "unshare -Urpf --mount-proc readlink /proc/self";
                assert_eq!(succeed(&mut run(flags, script)), "1\n", "{flags:?}");
            }
        });
    }
}
