//! The directory of `tricklefs run --keep`: whose it is, and what people do to it.

use crate::harness::*;
use crate::run::{image, outcome, run, started};

/// Each script turns root's own keep directory into one that another user has a hand in.
const TRICKS: [(&str, &str); 12] = [
    ("chown -R 61000 box; rmdir box/work", "by user 61000"),
    ("chown -R 61000 box; rm -r box/work; ln -s /run box/work", "by user 61000"),
    ("chown 61000 box", "by user 61000"),
    ("chown 61000 box/options", "by user 61000"),
    ("chown 61000 box/upper", "by user 61000"),
    ("chown 61000 box/work", "by user 61000"),
    ("mv box/upper box/real; ln -s real box/upper", "symlink"),
    ("mv box/options box/real; ln -s real box/options", "symlink"),
    ("chmod 777 box", "chmod go-w"),
    ("chgrp 61000 box; chmod 775 box", "chmod go-w"),
    ("chmod 666 box/options", "chmod go-w"),
    ("chmod 1777 box; rmdir box/work", "work is missing"),
];

#[test]
fn root_refuses_a_keep_directory_that_another_user_has_a_hand_in() {
    Sandbox::new().user(User::Root).run(|f| {
        let lower = image(f);
        let make = || {
            sh("rm -rf box");
            populate("box", &["upper/etc/motd=theirs", "work/"]);
            write("box/options", format!("lowerdir={}\n", lower.display()));
        };
        let commands =
            ["apply", "apply --force", "diff", "export --output -", "flatten", "check --repair"];
        for (trick, complaint) in TRICKS {
            make();
            sh(trick);
            let refusals = commands.map(|it| outcome(tricklefs().args(it.split(' ')).arg("box")));
            let run = outcome(&mut run(&["--keep", "box"], "true"));
            assert_eq!(read("lower0/etc/motd"), "hello", "{trick}");
            for (status, stderr) in refusals.into_iter().chain([run]) {
                assert!(status != 0 && stderr.contains(complaint), "{trick}: {status}: {stderr}");
            }
        }
        make();
        succeed(tricklefs().args(["apply", "box"]));
        assert_eq!(read("lower0/etc/motd"), "theirs");
    });
}

#[test]
fn root_starts_no_run_in_another_users_empty_directory() {
    Sandbox::new().user(User::Root).run(|f| {
        image(f);
        sh("mkdir box; chown 61000 box");
        let (status, stderr) = outcome(&mut run(&["--lower", "lower0", "--keep", "box"], "true"));
        assert!(status == 125 && stderr.contains("user 61000"), "{stderr}");
        assert_eq!(list("box"), [""; 0]);
    });
}

#[test]
fn edits_to_the_options_are_obeyed_and_stay() {
    Sandbox::new().run(|f| {
        let lower = image(f);
        succeed(&mut run(&["--lower", "lower0", "--keep", "box"], "echo 1 > /file"));
        let edited = format!("\u{feff}{}\r\n\r\nfsname=mine\r\n", read("box/options").trim_end());
        write("box/options", &edited);
        let script = "cat /file; grep -c '^mine / ' /proc/mounts";
        assert_eq!(succeed(&mut run(&["--keep", "box"], script)), "1\n1\n");
        assert_eq!(read("box/options"), edited);
        assert_eq!(succeed(tricklefs().args(["diff", "box"])), "A /file\n");

        populate("top", &["new=1"]);
        succeed(&mut run(&["--lower", "top", "--lower", "lower0", "--keep", "box"], "true"));
        let options = read("box/options");
        assert!(options.contains(&format!("top:{}", lower.display())), "{options}");
        assert!(options.contains(",fsname=mine"), "{options}");
    });
}

#[test]
fn changes_without_their_options_do_not_resume_on_the_machines_root() {
    Sandbox::new().run(|f| {
        image(f);
        succeed(&mut run(&["--lower", "lower0", "--keep", "box"], "echo 1 > /file"));
        sh("rm box/options");
        let (status, stderr) = outcome(&mut run(&["--keep", "box"], "true"));
        assert!(status == 125 && stderr.contains("--lower"), "{stderr}");
        assert_eq!(succeed(&mut run(&["--lower", "lower0", "--keep", "box"], "cat /file")), "1\n");
    });
}

#[test]
fn a_command_that_does_not_start_leaves_the_directory_as_it_was() {
    Sandbox::new().run(|f| {
        image(f);
        populate("empty", &["etc/"]);
        let fail = || outcome(&mut run(&["--lower", "empty", "--keep", "box"], "true")).0;
        assert_eq!(fail(), 127);
        assert_missing("box");
        assert_eq!(outcome(&mut run(&["--lower", "lower0", "--keep", "box"], "exit 127")).0, 127);
        let before = read("box/options");
        assert_eq!(fail(), 127);
        assert_eq!(read("box/options"), before);
    });
}

#[test]
fn status_shows_the_run_that_is_using_the_directory() {
    Sandbox::new().run(|f| {
        image(f);
        let mut running = started(run(&["--lower", "lower0", "--keep", "box"], "echo ready; cat"));
        let status = || tricklefs().args(["status", "box"]).output().unwrap();
        eventually("it is shown", || String::from_utf8_lossy(&status().stdout).contains("lower0"));
        assert!(running.wait().unwrap().success());
        assert!(String::from_utf8_lossy(&status().stderr).contains("`tricklefs diff box`"));
    });
}

#[test]
fn a_directory_that_becomes_a_keep_directory_is_closed_to_others() {
    Sandbox::new().run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        // The upper gets copies of directories such as /tmp, in which anybody could plant a change.
        sh("mkdir -m 755 box; tricklefs run --keep box -- true");
        assert_eq!(mode("box"), "700");
    });
}
