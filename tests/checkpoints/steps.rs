//! The steps of a keep directory, and its forks.

use serde_json::json;

use super::*;
use crate::run::{EVERY_USER, image, outcome, run};

/// Returns the closing line.
fn step(keep: &str, script: &str) -> String {
    let (status, stderr) = outcome(&mut run(&["--lower", "lower0", "--keep", keep], script));
    assert_eq!(status, 0, "{stderr}");
    stderr
}

fn shown(keep: &str, script: &str) -> String {
    succeed(&mut run(&["--keep", keep], script))
}

#[test]
fn each_run_that_changes_something_is_a_step_that_can_be_undone_and_redone() {
    for user in EVERY_USER {
        Sandbox::new().user(user).run(|f| {
            image(f);
            assert!(
                step("box", "echo 1 >/a; echo 1 >/b").contains("2 added, 0 changed, 0 deleted")
            );
            step("box", "cat /a");
            assert!(step("box", "echo 2 >/a; rm /b").contains("0 added, 1 changed, 1 deleted"));
            let last = &log(f, "box")[2];
            let fields = ["name", "cause", "command", "parent", "changed", "deleted", "current"];
            assert_eq!(
                json!(fields.map(|it| &last[it])),
                json!(["2", "step", "/bin/sh -ec 'echo 2 >/a; rm /b'", "1", 1, 1, true])
            );
            assert_eq!(call(f, "diff --since 1 box"), "C /a\nD /b\n");
            assert!(call(f, "diff --patch --since 1 box").contains("-1\n+2\n"));
            call(f, "undo box");
            assert_eq!(shown("box", "cat /a /b"), "1\n1\n");
            call(f, "undo box");
            assert_eq!(call(f, "diff box"), "");
            refuses(&mut command(f, "undo box"), "nothing to undo");
            call(f, "restore box 2");
            assert_eq!((&*call(f, "diff box"), &*names(f, "box")), ("A /a\n", "0 1 2"));
        });
    }
}

#[test]
fn twenty_steps_are_kept_and_all_named_checkpoints() {
    Sandbox::new().run(|f| {
        image(f);
        for number in 1..=23 {
            step("box", &format!("echo {number} >/file"));
            if number == 1 {
                call(f, "checkpoint box named");
            }
        }
        let steps = Vec::from_iter((3..=23).map(|it| it.to_string())).join(" ");
        assert_eq!(names(f, "box"), format!("named {steps}"));
        assert_eq!(list("box/work/tricklefs.1/checkpoints/objects").len(), 21);
        call(f, "restore box named");
        assert_eq!(shown("box", "cat /file"), "1\n");
    });
}

#[test]
fn a_restore_saves_the_state_that_it_leaves() {
    Sandbox::new().run(|f| {
        two_states(f);
        write("unsaved", "work");
        let before = survey(".");
        let (_, said) = outcome(&mut command(f, "restore merged first"));
        assert!(said.contains("the state before is now checkpoint 1"), "{said}");
        call(f, "restore merged 1");
        assert_eq!(survey("."), before);
    });
}

#[test]
fn forks_go_their_own_ways_and_keep_the_record_of_conflicts() {
    for user in [User::AnyRoot, User::Ordinary] {
        Sandbox::new().user(user).run(|f| {
            image(f);
            step("box", "echo 1 >>/etc/motd");
            step("box", "echo 2 >/later");
            call(f, "fork box early --at 1");
            call(f, "fork box late");
            refuses(&mut command(f, "fork box late"), "not empty");
            refuses(&mut command(f, "fork box none --at 9"), "no checkpoint \"9\"");
            assert_missing("none");
            remove("box");
            shown("early", "echo 3 >/own");
            assert_eq!(call(f, "diff early late"), "A /later\nD /own\n");
            call(f, "apply early");
            assert_eq!(["lower0/etc/motd", "lower0/own"].map(read), ["hello1\n", "3\n"]);
            append("lower0/etc/motd", "mine");
            shown("late", "echo 4 >>/etc/motd");
            refuses(&mut command(f, "apply late"), "conflict: /etc/motd");
        });
    }
}

#[test]
fn an_apply_drops_the_steps_and_outdates_named_checkpoints() {
    Sandbox::new().run(|f| {
        image(f);
        step("box", "echo 1 >/file");
        call(f, "checkpoint box named");
        step("box", "echo 2 >/file");
        call(f, "apply box");
        assert_eq!(names(f, "box"), "named");
        refuses(&mut command(f, "restore box named"), "--force");
        call(f, "restore --force box named");
        assert_eq!([shown("box", "cat /file"), read("lower0/file")], ["1\n", "2\n"]);
    });
}

#[test]
fn discard_drops_the_chosen_part_and_a_dry_run_only_lists_it() {
    Sandbox::new().run(|f| {
        let states = two_states(f);
        let listed = call(f, "discard --dry-run merged gone made --exclude file");
        assert!(listed.starts_with("D /gone\n") && !listed.contains("file"), "{listed}");
        assert_eq!(survey("."), states[1]);
        call(f, "discard merged --exclude new --exclude twin --exclude moved");
        let kept = ["moved/inner=lower", "new=1\n2\n", "twin=1\n2\n"];
        f.expect_tree(&[LOWER, &kept].concat());
        assert_both_restore(f, &states);
    });
}

#[test]
fn what_only_a_deleted_checkpoint_had_is_freed() {
    Sandbox::new().run(|f| {
        let states = two_states(f);
        let kept =
            || sh(&format!("find {} -type f -size +1000k", f.work.display())).lines().count();
        sh("head -c 1M /dev/zero | tee early >late; tricklefs checkpoint . large; rm early");
        assert_eq!(kept(), 1);
        call(f, "checkpoint merged --delete large");
        sh("echo more >>late; rm late");
        assert_eq!(kept(), 0);
        assert_both_restore(f, &states);
    });
}

#[test]
fn bad_names_are_refused() {
    Sandbox::new().run(|f| {
        two_states(f);
        for name in ["a\nb", "", "two words", &"x".repeat(101)] {
            refuses(command(f, "checkpoint merged").arg(name), "no name for a checkpoint");
        }
        refuses(&mut command(f, "checkpoint merged first"), "already");
        for line in ["restore merged x", "checkpoint merged --delete x", "diff --since x merged"] {
            refuses(&mut command(f, line), "`tricklefs log` lists them");
        }
        call(f, "checkpoint merged ../../x");
        assert_eq!(names(f, "merged"), "first second ../../x");
    });
}
