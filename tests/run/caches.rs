//! /tmp and the caches under `run --overlay`.

use super::*;

#[test]
fn their_writes_are_discarded_and_what_they_hold_shows() {
    for user in EVERY_USER {
        Sandbox::new().user(user).run(|f| {
            let home = f.lower(&["project/", ".cargo/bin/old=1", "elsewhere/", "notes=mine"]);
            let (before, keep) = (Snapshot::take(&home), f.root.join("box").display().to_string());
            let in_project = |flags: &[&str], script: &str| {
                let mut command = run(&[flags, &["--keep", &keep]].concat(), script);
                command.env("HOME", &home).env("PIP_CACHE_DIR", home.join("elsewhere/pip"));
                ["CARGO_HOME", "XDG_CACHE_HOME"].iter().for_each(|it| _ = command.env_remove(it));
                command.current_dir(home.join("project")).output().unwrap()
            };
            in_project(&[], "echo 2 > ~/.cargo/bin/kept");
            let script = "for dir in /tmp ~/.cache ~/.npm ~/.cargo/bin $PIP_CACHE_DIR; do
                    test ! -e $dir/scratch; echo x > $dir/scratch; done
                rm $(mktemp); cat ~/.cargo/bin/old ~/.cargo/bin/kept; rm ~/.cargo/bin/old
                echo new > result; ! touch ~/notes";
            for counts in ["1 added, 0 changed, 0 d", "0 added, 1 changed, 0 d"] {
                let output = in_project(&["--user", "--overlay", "."], script);
                let stderr = String::from_utf8_lossy(&output.stderr);
                assert!(output.status.success() && stderr.contains(counts), "{stderr}");
                assert_eq!(output.stdout, b"12\n");
            }
            let listed = succeed(tricklefs().args(["diff", &keep]));
            let added = Vec::from_iter(listed.lines().filter(|line| !line.starts_with('C')));
            assert_eq!(
                added,
                [".cargo/bin/kept", "project/result"]
                    .map(|it| format!("A {}/{it}", home.display()))
            );
            before.assert_unchanged();
            assert_missing("/tmp/scratch");
            assert_eq!((temporary_directories().len(), daemons().len()), (0, 0));
        });
    }
}

#[test]
fn a_project_in_tmp_is_kept_and_so_is_a_cache_in_a_project() {
    Sandbox::new().run(|f| {
        image(f);
        populate("lower0", &["tmp/project/"]);
        let flags = "--lower lower0 --keep box --overlay /tmp/project --env HOME=/tmp/project";
        succeed(&mut run(
            &Vec::from_iter(flags.split(' ')),
            "mkdir ~/.cache; touch /tmp/gone ~/.cache/a",
        ));
        assert_eq!(tree("box/upper"), ["tmp/project/.cache/a="]);
    });
}

#[test]
fn a_killed_run_leaves_neither_daemon() {
    Sandbox::new().run(|f| {
        image(f);
        let mut killed = started(run(
            &["--lower", "lower0", "--overlay", "/etc"],
            "touch /tmp/a; echo ready; sleep 1000",
        ));
        killed.kill().unwrap();
        killed.wait_with_output().unwrap();
        daemons().into_iter().for_each(wait_for_exit);
        succeed(&mut in_image("true"));
        assert_eq!(temporary_directories(), [""; 0]);
    });
}
