//! What an ordinary user's apply keeps of groups, ACLs and modes, and what it may not do.

use super::meanwhile::{in_run, on_box, project};
use super::*;
use crate::run::outcome;

/// Runs a script in the current directory as `TESTER`, who is in group 4242 too.
fn as_member(script: &str) -> (i32, String) {
    let mut command = Command::new("setpriv");
    command.args(format!("--reuid={TESTER} --regid={TESTER} --groups=4242 sh -ec").split(' '));
    outcome(command.arg(script).env("HOME", "/run/home"))
}

#[test]
fn groups_and_acls_stay_and_new_files_inherit_them() {
    Sandbox::new().user(User::Root).run(|f| {
        project(f, &["team/notes=1", "barred=1", "inherits/", "closed/f=1"]);
        sh(&format!("chown -R {TESTER}:{TESTER} ..; chgrp -R 4242 team; chmod 2770 team"));
        let (barred, shared) = (acl("u::6,u:8:0,g::4,m::4,o::4"), acl("u::6,u:8:6,g::4,m::6,o::0"));
        set_xattr("barred", ACCESS_ACL, &barred);
        set_xattr("inherits", DEFAULT_ACL, &shared);
        let script = "echo 2 | tee -a team/notes team/new barred inherits/new closed/f";
        let run = format!("tricklefs run --user --overlay . --keep ../box -- sh -c '{script}'");
        assert_eq!(as_member(&run).0, 0);
        assert_eq!(as_member("chmod 700 closed; tricklefs apply ../box"), (0, String::new()));
        assert_eq!(["team/notes", "team/new"].map(owner), [(TESTER, 4242); 2]);
        assert_eq!(
            [xattr("barred", ACCESS_ACL), xattr("inherits/new", ACCESS_ACL)],
            [barred, shared]
        );
        assert_eq!((mode("closed"), read("closed/f")), ("700".into(), "12\n".into()));
    });
}

#[test]
fn a_forbidden_directory_is_named_and_nothing_is_applied() {
    Sandbox::new().user(User::Root).run(|f| {
        project(f, &["a=old", "roots/f=old", "z=old"]);
        sh(&format!("chown -R {TESTER}:{TESTER} ..; chown -R 0:0 roots"));
        let run = "tricklefs run --overlay . --keep ../box -- sh -c 'echo new | tee a roots/f z'";
        assert_eq!(as_member(run).0, 0);
        for flag in ["--dry-run", ""] {
            let (status, said) = as_member(&format!("tricklefs apply {flag} ../box"));
            assert!(status == 1 && said.contains("project/roots\""), "{said}");
        }
        assert_eq!(tree("."), ["a=old", "roots/f=old", "z=old"]);
    });
}

#[test]
fn read_only_directories_are_worked_in_and_keep_their_modes() {
    for is_mounted in [false, true] {
        Sandbox::new().user(User::Ordinary).run(|f| {
            let lower = f.lower(&["ro/f=old", "ro/gone/g=old"]);
            // Without a baseline, a later change in the lower would be a conflict.
            ["ro/gone", "ro"].iter().for_each(|dir| set_mode(lower.join(dir), 0o555));
            populate(&f.upper, &["ro/f=new", "ro/new/h=new", "ro/.wh.gone="]);
            ["ro/new", "ro"].iter().for_each(|dir| set_mode(f.upper.join(dir), 0o555));
            if is_mounted {
                f.mount();
                f.allow_lower_changes();
            }
            for path in ["/ro/f", "/ro/new", "/ro/gone"] {
                succeed(if is_mounted { live } else { unmounted }(f, &["apply"]).arg(path));
            }
            assert_eq!(tree(&lower), ["ro/f=new", "ro/new/h=new"]);
            assert_eq!([mode(lower.join("ro")), mode(lower.join("ro/new"))], ["555", "555"]);
        });
    }
}

/// Mounts a lower that the script `setup` has made, and runs the script `work` in the mount.
fn work_on(f: &mut Fixture, setup: &str, work: &str) -> std::path::PathBuf {
    let lower = f.lower(&[]);
    sh(&format!("cd {}; {setup}", lower.display()));
    f.mount();
    f.allow_lower_changes();
    sh(work);
    lower
}

#[test]
fn closed_entries_keep_their_modes_wherever_an_apply_is_killed() {
    Sandbox::new().user(User::Ordinary).run(|f| {
        let is_killed = |moment: &u32| {
            let f = &mut f.sibling(&moment.to_string());
            let lower = work_on(f, "true", "mkdir d; echo 1 >d/f; chmod 0 d/f d");
            f.unmount();
            let (mut strace, mut apply) = (Command::new("strace"), unmounted(f, &["apply"]));
            strace.args(["-fqqo/dev/null", &format!("-einject=/chmod:signal=KILL:when={moment}")]);
            let status = strace.arg(apply.get_program()).args(apply.get_args()).status().unwrap();
            succeed(&mut apply);
            assert_eq!(mode(lower.join("d")), "0", "at {moment}");
            set_mode(lower.join("d"), 0o700);
            assert_eq!(mode(lower.join("d/f")), "0", "at {moment}");
            !status.success()
        };
        assert!((1..).take_while(is_killed).count() > 2);
    });
}

#[test]
fn closed_entries_stop_neither_a_dry_run_nor_a_part() {
    let closed_dir = |mode| format!("mkdir d; echo 1 >d/f; echo 2 >g; chmod {mode} d");
    let cases = [
        ("true", closed_dir("0"), "--exclude=d", "g"),
        ("true", closed_dir("300"), "--exclude=other", "g"),
        ("true", closed_dir("400"), "/d/f", "d"),
        ("echo 1 >f", "chmod 0 f; echo 2 >g".into(), "/", "g"),
        ("mkdir -p a/c; echo 1 >a/c/f; chmod 0 a/c", "mv a b".into(), "/", "b/c"),
        ("mkdir a; echo 1 >a/f; chmod 100 a", "mv a b".into(), "/", "b"),
        ("mkdir a; echo 1 >a/f; chmod 400 a", "mv a b".into(), "/", "b"),
        (
            "mkdir a e; echo 1 >a/f; chmod 500 e",
            "chmod 700 e; mv a e; chmod 400 e/a e".into(),
            "/",
            "e",
        ),
    ];
    Sandbox::new().user(User::Ordinary).run(|f| {
        for (at, (setup, work, choice, applied)) in cases.iter().enumerate() {
            for is_mounted in [false, true] {
                let f = &mut f.sibling(&format!("{at}{is_mounted}"));
                let lower = work_on(f, setup, work);
                if !is_mounted {
                    f.unmount();
                }
                for arguments in [&["apply", "-n"][..], &["apply"]] {
                    succeed(if is_mounted { live } else { unmounted }(f, arguments).arg(choice));
                }
                assert!(lower.join(applied).exists(), "{work}");
                if is_mounted {
                    f.unmount();
                }
            }
        }
    });
}

#[test]
fn what_a_part_of_a_rename_cannot_copy_is_named_beforehand() {
    for (closed, mode) in [("a/c", "0"), ("a/c", "400"), ("a/g", "200")] {
        Sandbox::new().user(User::Ordinary).run(|f| {
            let setup =
                format!("mkdir -p a/c; touch a/c/f a/f; echo 1 >a/g; chmod {mode} {closed}");
            work_on(f, &setup, "mv a b");
            for arguments in [&["apply", "-n"][..], &["apply"]] {
                refuses(live(f, arguments).arg("/b/f"), &format!("/{closed}\""));
            }
        });
    }
}

#[test]
fn a_path_in_a_closed_lower_directory_names_that() {
    Sandbox::new().user(User::Ordinary).run(|f| {
        work_on(f, "mkdir d; touch d/f; chmod 400 d", "true");
        refuses(live(f, &["apply"]).arg("/d/f"), "\"/d\"");
    });
}

#[test]
fn a_missing_fusermount3_is_called_missing_behind_a_closed_directory_too() {
    Sandbox::new().user(User::Ordinary).run(|f| {
        f.lower(&[]);
        let closed = f.root.join("closed");
        mkdir(&closed);
        set_mode(&closed, 0);
        refuses(
            unmounted(f, &["mount"]).arg(&f.mountpoint).env("PATH", closed),
            "fusermount3 is missing",
        );
    });
}

#[test]
fn a_keep_directory_remembers_its_limits_until_they_are_lifted() {
    Sandbox::new().user(User::Ordinary).run(|f| {
        project(f, &[]);
        let limits = |flags: &str| {
            let said = sh(&format!(
                "tricklefs run --keep ../box {flags} -- sh -c 'id -u; readlink /proc/self/ns/net'"
            ));
            (
                said.starts_with(&format!("{TESTER}\n")),
                !said.ends_with(&sh("readlink /proc/self/ns/net")),
            )
        };
        in_run(f, "touch f");
        let flags = ["--user --no-net", "", "--net", "", "--no-user --no-net", ""];
        let expected = [
            (true, true),
            (true, true),
            (true, false),
            (true, false),
            (false, true),
            (false, true),
        ];
        assert_eq!(flags.map(limits), expected);
        write("../box/limits", "no-disk\n");
        let (status, said) = outcome(tricklefs().args(["run", "--keep", "../box", "true"]));
        assert!(status != 0 && said.contains("no-disk"), "{said}");
        assert_eq!(on_box("apply").0, 0);
    });
}
