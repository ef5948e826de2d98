//! A user who goes on working in a project, before, while and after a run works on it.

use std::io::Write;

use super::*;
use crate::run::{outcome, run, started};

/// Makes `project`, which has `entries`, the current directory.
pub fn project(f: &Fixture, entries: &[&str]) {
    populate(f.root.join("project"), entries);
    std::env::set_current_dir(f.root.join("project")).unwrap();
    await_next_tick(f);
}

fn kept(script: &str) -> Command {
    run(&["--overlay", ".", "--keep", "../box"], script)
}

pub fn in_run(f: &Fixture, script: &str) {
    succeed(&mut kept(script));
    await_next_tick(f);
}

/// The exit status and stderr of a command on the keep directory.
pub fn on_box(words: &str) -> (i32, String) {
    outcome(tricklefs().args(words.split(' ')).arg("../box"))
}

fn saved(message: &str) -> Vec<String> {
    let places = message.lines().filter_map(|line| line.split("is saved as ").nth(1));
    places
        .flat_map(|place| {
            sh(&format!("grep -rh . {place}")).lines().map(String::from).collect::<Vec<_>>()
        })
        .collect()
}

#[test]
fn each_kind_of_newer_work_is_a_conflict_and_force_saves_it() {
    let cases = [
        ("echo run >f", "rm f", "f", &[][..]),
        ("echo run >f", "echo mine >f", "f", &["mine"]),
        ("echo run >f", "cp -p f ../g; printf OLD >f; touch -r ../g f", "f", &["OLD"]),
        ("rm f", "echo mine >new; mv new f", "f", &["mine"]),
        ("mv f g", "rm f", "g", &[]),
        ("rmdir out", "mv ../thesis out", "out/thesis", &["mine"]),
        ("rmdir out", "rmdir out; mv ../thesis out", "out", &["mine"]),
        ("mkdir new; echo run >new/f", "mv ../thesis new", "new/f", &["mine"]),
        ("echo run >d/new", "rm -r d", "d", &[]),
        ("rm -r d", "mv d/f d/g", "d/g", &["old"]),
    ];
    for storage in [Storage::Tmpfs, Storage::Ramfs] {
        Sandbox::new().run(|f| {
            for (script, meanwhile, conflict, displaced) in cases {
                std::env::set_current_dir(&f.root).unwrap();
                sh("umount box || true; rm -rf project thesis box");
                populate(".", &["thesis/f=mine"]);
                storage.mount("box", 16);
                project(f, &["f=old", "out/", "d/f=old", "other=old"]);
                in_run(f, &format!("printf run >other; {script}"));
                sh(meanwhile);
                let (before, line) =
                    (tree("."), format!("conflict: {}/project/{conflict}", f.root.display()));
                for (words, expected) in [("diff", 0), ("apply --dry-run", 1), ("apply", 1)] {
                    let (status, said) = on_box(words);
                    assert!(
                        status == expected && said.contains(&line),
                        "{script}, {meanwhile}: {said}"
                    );
                }
                assert_eq!(tree("."), before);
                let (status, said) = on_box("apply --force");
                assert_eq!(
                    (status, saved(&said)),
                    (0, displaced.iter().map(|it| it.to_string()).collect()),
                    "{said}"
                );
                assert_eq!(read("other"), "run");
            }
        });
    }
}

#[test]
fn a_copy_of_a_keep_directory_has_the_same_conflicts() {
    Sandbox::new().run(|f| {
        project(f, &["both=old", "gone=old", "ours=old"]);
        in_run(f, "printf run | tee both gone ours");
        sh("printf mine >both; rm gone; mv ../box ../first; cp -a ../first ../box");
        let (status, said) = on_box("apply");
        assert_eq!((status, said.matches("conflict: ").count()), (1, 2), "{said}");
        assert_eq!(on_box("apply --exclude both --exclude gone").0, 0);
        assert_eq!(tree("."), ["both=mine", "ours=run"]);
    });
}

#[test]
fn work_in_the_middle_of_a_run_is_never_its_base() {
    let cases = [
        ("[ ! -e new ]; echo run >draft", "printf mine >new", "mv draft new"),
        ("old=$(cat f)", "printf mine >f", "echo $old run >f"),
        ("old=$(cat f)", "rm f", "echo $old run >f"),
        ("ls out", "mv ../thesis out", "rm -r out"),
    ];
    for (first, meanwhile, then) in cases {
        Sandbox::new().run(|f| {
            populate(&f.root, &["thesis/f=mine"]);
            project(f, &["f=old", "out/"]);
            let mut job = started(kept(&format!("{first}; echo ready; read go; {then}")));
            await_next_tick(f);
            sh(meanwhile);
            let before = tree(".");
            job.stdin.take().unwrap().write_all(b"\n").unwrap();
            job.wait().unwrap();
            assert_eq!((on_box("apply").0, tree(".")), (1, before), "{then}");
        });
    }
}

#[test]
fn a_renamed_directory_is_renamed_with_the_users_newer_work() {
    Sandbox::new().run(|f| {
        project(f, &["d/a=old", "d/inner/b=old"]);
        sh("ln d/a d/alias");
        in_run(f, "mv d e");
        let inode = sh("printf mine >d/inner/b; stat -c %i d");
        refuses(tricklefs().args(["apply", "../box", "d"]), "d/inner/b");
        assert_eq!(on_box("apply"), (0, String::new()));
        assert_eq!(tree("."), ["e/a=old", "e/alias=old", "e/inner/b=mine"]);
        assert_eq!((sh("stat -c %i e"), sh("stat -c %h e/a")), (inode, "2\n".into()));
    });
}

#[test]
fn a_conflict_in_a_repository_is_the_whole_repositorys() {
    Sandbox::new().run(|f| {
        project(f, &[".git/refs/main=1", "f=old"]);
        in_run(f, "printf 2 >.git/refs/main; printf 2 >.git/object; printf run >f");
        sh("printf 3 >.git/refs/main");
        for words in ["apply", "apply --exclude main"] {
            let (status, said) = on_box(words);
            assert!(
                status == 1 && said.contains("--exclude .git") && !said.contains("--force"),
                "{said}"
            );
        }
        assert_eq!(on_box("apply --exclude .git").0, 0);
        assert_eq!(tree("."), [".git/refs/main=3", "f=run"]);
    });
}

#[test]
fn a_review_names_all_that_its_patch_leaves_out() {
    Sandbox::new().run(|f| {
        project(f, &[".git/HEAD=1", "both=old", "ours=old", "private=1", "empty/"]);
        in_run(f, "echo run | tee both ours; rm -r .git empty; chmod 600 private; mkfifo pipe; ln ours alias");
        sh("echo mine >both");
        let patch = sh("tricklefs diff --patch ../box");
        assert!(patch.contains("b/ours") && !patch.contains("both"), "{patch}");
        for words in ["diff --stat", "diff --patch"] {
            let said = on_box(words).1;
            for name in [".git", "both", "empty", "private", "pipe", "alias"] {
                assert!(said.contains(&format!("project/{name}")), "{words}, {name}: {said}");
            }
        }
    });
}

#[test]
fn a_live_mount_reports_a_path_that_matches_nothing() {
    Sandbox::new().run(|f| {
        f.lower(&["same=1", "f=1"]);
        f.mount();
        write("f", "2");
        for words in [&["diff"][..], &["diff", "--patch"], &["apply"]] {
            refuses(live(f, words).arg("/slip"), "slip");
            let (status, said) = outcome(live(f, words).args(["/same", "/slip"]));
            assert!(status == 0 && said.contains("slip"), "{words:?}: {said}");
        }
    });
}

#[test]
fn written_files_get_the_time_of_the_apply_in_their_order() {
    Sandbox::new().run(|f| {
        project(f, &["source=old", "chmodded=1"]);
        set_times("chmodded", (2000, 0));
        in_run(f, "echo run >source; sleep 0.02; cp source a-product; touch -d @1000 unpacked; chmod 600 chmodded");
        write("built", "from the old source");
        await_next_tick(f);
        assert_eq!(on_box("apply").0, 0);
        assert!(mtime("built") < mtime("source") && mtime("source") < mtime("a-product"));
        assert_eq!([mtime("unpacked"), mtime("chmodded")], [(1000, 0), (2000, 0)]);
    });
}

#[test]
fn inputs_that_gain_and_lose_links_in_a_cache_are_no_conflict() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&[]);
        f.mount();
        f.allow_lower_changes();
        let (lower, cache) = (lower.display().to_string(), f.root.join("cache"));
        mkdir(&cache);
        let outside = |script: &str| {
            succeed(Command::new("sh").args(["-ec", script]).current_dir(&cache).env("L", &lower))
        };
        for round in 0..3 {
            outside(&format!("for n in a b c; do echo {round} >$n; ln -f $n $L/$n; done"));
            succeed(&mut live(f, &["refresh"]));
            await_next_tick(f);
            outside("rm a; ln b second");
            sh("echo run >>a; echo run >>b; rm c; echo run >>output");
            outside("rm b second c");
            succeed(&mut live(f, &["apply"]));
            await_next_tick(f);
            outside("ln $L/output kept; rm kept");
        }
        assert_eq!(tree(lower), ["a=2\nrun\n", "b=2\nrun\n", "output=run\nrun\nrun\n"]);
    });
}

#[test]
fn a_keep_directory_that_has_lost_its_xattrs_applies_only_what_needs_none() {
    for (script, applies) in
        [("mv d e", false), ("rm -r d; mkdir d", false), ("printf run >d/f; rm -r gone", true)]
    {
        Sandbox::new().run(|f| {
            project(f, &["d/f=old", "gone/g=old"]);
            in_run(f, script);
            sh("mv ../box ../first; cp -r ../first ../box");
            let (status, said) = on_box("apply --force");
            assert_eq!((status == 0, said.contains("cp -a")), (applies, !applies), "{said}");
            assert_eq!(
                tree("."),
                if applies { &["d/f=run"][..] } else { &["d/f=old", "gone/g=old"] }
            );
        });
    }
}

#[test]
fn pruned_objects_are_a_conflict_with_a_new_branch() {
    Sandbox::new().run(|f| {
        project(f, &[".git/refs/main=1", ".git/objects/1=commit"]);
        in_run(f, "rm .git/objects/1");
        assert_eq!(on_box("apply --dry-run").0, 0);
        write(".git/refs/backup", "1");
        refuses(tricklefs().args(["apply", "../box"]), "the repository");
    });
}

#[test]
fn half_of_a_conflict_is_neither_applied_nor_in_the_patch() {
    let cases = [
        ("mv d e", "echo mine >e", "e"),
        ("mv d/f g", "echo mine >g", "g"),
        ("rm -r d; echo run >d", "echo mine >d/new", "d/new"),
    ];
    for (script, meanwhile, conflict) in cases {
        Sandbox::new().run(|f| {
            project(f, &["d/f=old"]);
            in_run(f, script);
            sh(meanwhile);
            assert_eq!(sh("tricklefs diff --patch ../box"), "", "{script}");
            if conflict.len() == 1 {
                assert_eq!(
                    (on_box(&format!("apply --exclude {conflict}")).0, read("d/f")),
                    (1, "old".into())
                );
            }
        });
    }
}
