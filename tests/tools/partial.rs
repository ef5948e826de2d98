//! Applying some of the changes, and refusing to overwrite newer work.

use super::*;
use crate::run::outcome;

#[test]
fn a_user_keeps_part_of_a_run_on_the_machines_root() {
    for user in [User::Ordinary, User::OrdinaryWithoutSubordinateIds] {
        Sandbox::new().user(user).run(|f| {
            let project = f.root.join("project");
            populate(&project, &["src/a=1", "docs/d=2", "docs/e.log=3", "top=4"]);
            std::env::set_current_dir(&project).unwrap();
            sh("tricklefs run --keep ../box -- sh -c 'printf 5 | tee src/a src/a.log; mv docs manual; rm top'");
            refuses(tricklefs().args(["apply", "../box"]), "name the paths");
            let pending = |words: &str| sh(&format!("tricklefs {words} | sed -n 's|^\\([AD]\\) {}/|\\1 |p'", project.display()));
            let words = "../box src docs manual --exclude '*.log'";
            assert_eq!(pending(&format!("apply -n {words}")), "D docs/d\nA manual\nA manual/d\n");
            sh(&format!("tricklefs apply {words}"));
            assert_eq!(tree("."), ["docs/e.log=3", "manual/d=2", "src/a=5", "top=4"]);
            assert_eq!(pending("diff ../box"), "D docs\nA manual/e.log\nA src/a.log\nD top\n");
            sh("tricklefs apply ../box .");
            assert_eq!(tree("."), ["manual/d=2", "manual/e.log=3", "src/a.log=5", "src/a=5"]);
            assert_eq!((sh("tricklefs diff ../box"), list("../box/upper").len()), (String::new(), 0));
        });
    }
}

#[test]
fn the_overlaid_directories_of_a_run_are_applied_without_being_named() {
    Sandbox::new().user(User::Ordinary).run(|f| {
        populate(&f.root, &["project/old=1"]);
        std::env::set_current_dir(f.root.join("project")).unwrap();
        sh("tricklefs run --overlay . --keep box -- mv old new; tricklefs apply box");
        assert_eq!(list("."), ["box", "new"]);
    });
}

#[test]
fn a_live_mount_goes_on_with_the_rest() {
    Sandbox::new().run(|f| {
        mount_and_work(f);
        f.allow_lower_changes();
        let (before, open) = (tree("."), open("etc/edited", rustix::fs::OFlags::RDWR));
        refuses(live(f, &["apply"]).arg("etc"), "hard link");
        succeed(live(f, &["apply"]).args(["etc/edited", "var/cache/new", "opt/moved"]));
        assert_eq!(tree("."), before);
        assert_eq!(tree(f.lowers[0].join("var")), ["cache/new=new\n", "cache/old=6"]);
        assert_eq!(list(f.lowers[0].join("opt")), ["app", "moved"]);
        std::os::unix::fs::FileExt::write_all_at(&open, b"X", 0).unwrap();
        assert_eq!(
            [read("etc/edited"), read(f.lowers[0].join("etc/edited"))],
            ["Xmore\n", "1more\n"]
        );
        let before = tree(".");
        succeed(&mut live(f, &["apply"]));
        assert_eq!(tree(&f.lowers[0]), before);
    });
}

#[test]
fn newer_work_in_the_lower_is_listed_and_only_force_overwrites_it() {
    for is_mounted in [true, false] {
        Sandbox::new().run(|f| {
            let names = "edited deleted replaced disguised agreed calm dir/old renamed/f ../aside/old";
            let lower = f.lower(&["dir/", "renamed/", "../aside/"]);
            names.split(' ').for_each(|name| write(lower.join(name), "old"));
            f.mount();
            sh("printf run | tee edited disguised agreed calm added new; mv new replaced; rm -r deleted dir; mv renamed moved");
            if !is_mounted {
                f.unmount();
            }
            f.allow_lower_changes();
            await_next_tick(f);
            std::env::set_current_dir(&lower).unwrap();
            sh("cp -p disguised ../times; printf new | tee edited deleted replaced disguised added dir/new renamed/f
                touch -r ../times disguised; printf run > agreed; mv ../aside dir/moved-in");
            let apply = |words: &[&str]| {
                let mut command = if is_mounted { live(f, &["apply"]) } else { unmounted(f, &["apply"]) };
                outcome(command.args(words))
            };
            let before = (tree(&lower), tree(&f.upper));
            for words in [&[][..], &["--dry-run"]] {
                let (status, stderr) = apply(words);
                let listed: Vec<_> = stderr.lines().filter_map(|it| it.strip_prefix("tricklefs: conflict: /")).collect();
                assert_eq!(listed, ["added", "deleted", "dir/moved-in", "dir/new", "disguised", "edited", "replaced"]);
                assert!(status == 1 && stderr.contains("--force"), "{stderr}");
            }
            assert_eq!((tree(&lower), tree(&f.upper)), before);
            assert_eq!(apply(&["calm", "agreed", "moved"]), (0, String::new()));
            assert_eq!(apply(&["renamed"]), (0, String::new()));
            assert_eq!([read("calm"), read("moved/f"), read("edited")], ["run", "new", "new"]);
            assert_eq!(apply(&["--force"]).0, 0);
            assert_eq!((read("edited"), list(".").contains(&"dir".into())), ("run".into(), false));
        });
    }
}

#[test]
fn an_edit_after_the_mount_has_read_the_file_is_a_conflict() {
    for change in ["echo run >> file", "echo run > new; mv new file", "rm file"] {
        Sandbox::new().run(|f| {
            let lower = f.lower(&["file=old"]);
            f.mount();
            read("file");
            f.allow_lower_changes();
            await_next_tick(f);
            write(lower.join("file"), "own");
            sh(change);
            refuses(&mut live(f, &["apply"]), "has changed in the lower layer");
            assert_eq!(read(lower.join("file")), "own");
        });
    }
}

#[test]
fn a_path_inside_an_excluded_directory_takes_only_itself() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&[]);
        f.mount();
        populate(".", &["src/a=", "src/gen/junk=", "src/gen/in/keep=", "src/gen/in/junk="]);
        succeed(live(f, &["apply"]).args(["/src", "/src/gen/in/keep", "--exclude", "gen"]));
        f.allow_lower_changes();
        assert_eq!(tree(&lower), ["src/a=", "src/gen/in/keep="]);
    });
}

#[test]
fn what_the_upper_has_seen_is_no_conflict() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&["early=1", "edited=1", "deleted=1", "dir/f=1", "cached=1"]);
        link(lower.join("cached"), f.root.join("cache"));
        f.mount();
        sh("echo 2 >> early; echo 2 >> cached");
        f.unmount();
        f.allow_lower_changes();
        await_next_tick(f);
        sh(&format!(
            "cd {}; echo 3 | tee edited deleted dir/new; chmod 700 dir; rm ../cache",
            lower.display()
        ));
        f.mount();
        sh("echo 4 >> edited; rm -r deleted dir");
        f.unmount();
        succeed(&mut unmounted(f, &["apply"]));
        assert_eq!(tree(&lower), ["cached=12\n", "early=12\n", "edited=3\n4\n"]);
    });
}

#[test]
fn a_directorys_new_mode_stays_unless_the_run_has_set_one() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&["missed/f=1", "seen/f=1", "ours/f=1", "ours/g=1"]);
        let close = |dir| succeed(Command::new("chmod").arg("700").arg(lower.join(dir)));
        f.mount();
        sh("echo 2 | tee missed/f ours/f ours/g; chmod 750 ours");
        f.unmount();
        f.allow_lower_changes();
        await_next_tick(f);
        close("missed");
        close("seen");
        f.mount();
        sh("chmod 711 seen");
        f.unmount();
        succeed(&mut unmounted(f, &["apply", "/missed", "/seen", "/ours", "--exclude", "g"]));
        assert_eq!(read(lower.join("missed/f")), "2\n");
        f.mount();
        sh("chmod 755 ours");
        f.unmount();
        succeed(&mut unmounted(f, &["apply", "/ours"]));
        let modes = sh(&format!("cd {}; stat -c %a missed seen ours", lower.display()));
        assert_eq!(modes, "700\n711\n755\n");
    });
}

#[test]
fn apply_warns_where_it_does_other_than_the_user_may_think() {
    Sandbox::new().user(User::Ordinary).run(|f| {
        populate(&f.root, &["first/", "second/gone/x.tmp=", "second/gone/y="]);
        std::env::set_current_dir(&f.root).unwrap();
        sh("tricklefs run --overlay first --keep box -- touch first/a
            tricklefs run --overlay second --keep box -- sh -c 'cd second; touch b b.log; rm -r gone'");
        let warnings = sh("tricklefs apply box --exclude '*.log' --exclude '*.tmp' --exclude '*.lgo' 2>&1 >/dev/null");
        let warnings: Vec<_> = warnings.lines().filter(|it| it.contains("warning")).collect();
        assert_eq!(warnings.len(), 2, "{warnings:?}");
        assert!(warnings[0].contains("stay pending") && warnings[0].contains("/first"));
        assert!(warnings[1].contains("\"*.lgo\" matches no change"));
        assert_eq!(tree("second"), ["b=", "gone/x.tmp="]);
    });
}

#[test]
fn apply_warns_of_a_group_that_it_cannot_keep() {
    Sandbox::new().user(User::Root).run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        populate(".", &["project/own=1", "project/shared=1"]);
        sh(&format!("chown -R {TESTER}:{TESTER} .; chgrp 4242 project/shared"));
        let tester = |words: &str| outcome(User::Ordinary.command(BINARY).args(words.split(' ')));
        assert_eq!(tester("run --keep box -- truncate -s0 project/own project/shared").0, 0);
        assert_eq!(tester("apply box project/own"), (0, String::new()));
        let (status, stderr) = tester("apply box project");
        assert!(
            status == 0 && stderr.contains("shared\" cannot be kept, so it has your own"),
            "{stderr}"
        );
    });
}
