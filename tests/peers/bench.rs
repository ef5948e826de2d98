//! `tricklefs bench`, at a tiny scale. No test here judges a time.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::harness::*;

fn bench(f: &Fixture, arguments: &[&str]) -> Command {
    std::env::set_current_dir(&f.root).unwrap();
    mkdir("a:dir");
    let mut command = tricklefs();
    command.args(["bench", "--dir", "a:dir", "--scale", "0.005"]).args(arguments);
    command
}

fn report(command: &mut Command) -> Value {
    serde_json::from_str(&succeed(command.arg("--json"))).unwrap()
}

fn figure<'a>(report: &'a Value, name: &str) -> &'a Value {
    let figures = report["figures"].as_array().unwrap();
    &figures.iter().find(|figure| figure["name"] == name).unwrap()["results"]
}

#[test]
fn every_scenario_is_measured_with_and_without_root() {
    for user in [User::AnyRoot, User::Ordinary] {
        Sandbox::new().user(user).run(|f| {
            let report = report(&mut bench(
                f,
                &["--rounds", "2", "--only", "tricklefs,plain", "--svg", "chart.svg"],
            ));
            assert_eq!(report["contenders"], json!(["tricklefs", "plain"]));
            let chart = read("chart.svg");
            assert!(chart.contains("unpack 5 files") && chart.ends_with("</svg>\n"), "{chart}");
            let mut scenarios = Vec::new();
            for figure in report["figures"].as_array().unwrap() {
                assert_eq!(
                    figure["results"]["tricklefs"]["samples"].as_array().unwrap().len(),
                    2,
                    "{figure}"
                );
                scenarios.push(figure["scenario"].as_str().unwrap());
            }
            scenarios.dedup();
            let density = if kernel_is_at_least(6, 5) { " density" } else { "" };
            let archive = if host::find_program("mksquashfs").is_some() { " archive" } else { "" };
            let others = "storm replace loggers files mounts walk unpack copy-up crowd";
            assert_eq!(scenarios.join(" "), format!("{others}{density}{archive} checkpoint"));
            let median = |name: &str| figure(&report, "unpack")[name]["median"].as_f64().unwrap();
            let ratio = figure(&report, "unpack")["plain"]["ratio"].as_f64().unwrap();
            assert!((ratio - median("plain") / median("tricklefs")).abs() < 1e-9);
            assert_eq!(list("a:dir"), [""; 0]);
        });
    }
}

#[test]
fn the_others_read_an_archive_through_squashfuse() {
    Sandbox::new().user(User::Root).run(|f| {
        ["mksquashfs", "squashfuse_ll"].into_iter().for_each(|tool| drop(require_tool(tool)));
        let report =
            report(&mut bench(f, &["--rounds", "1", "--only", "tricklefs,kernel", "archive"]));
        for name in ["tricklefs", "kernel"] {
            assert!(
                figure(&report, "archive_read")[name]["median"].as_f64() > Some(0.0),
                "{report}"
            );
        }
        assert_eq!(list("a:dir"), [""; 0]);
    });
}

#[test]
fn the_storm_tells_who_flushes_what() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        let mut command = tricklefs();
        command.args([
            "bench",
            "--scale",
            "0.01",
            "--rounds",
            "1",
            "--only",
            "tricklefs,kernel,kernel-volatile",
        ]);
        let report = report(command.arg("--dir").arg(&f.upper).arg("storm"));
        if report["skipped"] != json!([]) {
            skip(&report["skipped"].to_string());
        }
        let median = |name, contender: &str| figure(&report, name)[contender]["median"].as_f64();
        assert!(median("durable", "tricklefs").is_some() && median("durable", "kernel").is_some());
        assert_eq!(median("durable", "kernel volatile"), None);
        assert_eq!(median("neighbour_forced", "tricklefs"), Some(0.0));
        assert!(median("neighbour_forced", "kernel").unwrap() > 0.6);
    });
}

#[test]
fn a_filesystem_without_a_journal_is_named_as_the_cause() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        let blamed = || {
            let table = succeed(&mut bench(f, &["--rounds=1", "--only=tricklefs", "replace"]));
            table.contains("\"rename it over an old file\": this ext4 has no journal")
        };
        assert!(!blamed());
        sh("truncate -s 64M bare; mkfs.ext4 -q -O ^has_journal bare; mount -o loop bare a:dir");
        assert!(blamed());
    });
}

#[test]
fn density_counts_the_pages_that_each_mount_caches() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        if !kernel_is_at_least(6, 9) {
            skip("it needs cachestat and FUSE passthrough");
        }
        let memory = |io: &str| {
            let mut command = tricklefs();
            command.args(["bench", "--scale=0.5", "--rounds=1", "--only=tricklefs", "density"]);
            let report = report(command.args(["-o", io, "--dir"]).arg(&f.upper));
            figure(&report, "container_memory")["tricklefs"]["median"].as_f64().unwrap()
        };
        let (cached, shared) = (memory("io=cached"), memory("io=passthrough"));
        assert!(cached > 8.0 && cached - shared > 6.0, "{cached} and {shared} MiB");
    });
}

#[test]
fn the_memory_of_a_daemons_children_counts() {
    const PROGRAM: &str = r#"#!/bin/bash
        [ "$1" = --version ] && exec echo fuse-overlayfs 0.0
        tricklefs "$@"
        hold() {
            memory=$(head -c 16M /dev/zero | tr '\0' x)
            echo
            while grep -q "/$1 " /proc/self/mounts; do sleep 0.1; done
        }
        read -r < <(hold "$3" & wait)"#;
    Sandbox::new().run(|f| {
        let mut command = bench(f, &["--only=fuse-overlayfs", "--fuse-overlayfs=./deep", "mounts"]);
        write("deep", PROGRAM);
        set_mode("deep", 0o755);
        let report = report(&mut command);
        let kib = figure(&report, "memory")["fuse-overlayfs 0.0"]["median"].as_f64().unwrap();
        assert!(kib > 16384.0, "{kib} KiB");
    });
}

#[test]
fn a_program_that_cannot_mount_is_skipped_aloud() {
    Sandbox::new().run(|f| {
        let mut command = bench(
            f,
            &["--only", "plain,fuse-overlayfs", "--fuse-overlayfs", "./broken", "replace"],
        );
        write(
            "broken",
            "#!/bin/sh\necho fuse-overlayfs: version 0.0; echo out of order >&2; exit 1",
        );
        set_mode("broken", 0o755);
        let table = succeed(command.env("PATH", "/run/bin"));
        assert!(
            table.contains("rename it over an old file (ms)") && table.contains("5 rounds"),
            "{table}"
        );
        assert!(
            table
                .contains("Skipped\n  fuse-overlayfs 0.0: cannot mount: out of order\n\nVerdict\n"),
            "{table}"
        );
    });
}

fn own_command(flags: &[&str], script: &str) -> Command {
    let mut command = tricklefs();
    command.args(["bench", "--dir", "a:dir", "--lower", "my,pro:ject"]).args(flags);
    command.args(["--", "sh", "-ec", script]);
    command
}

#[test]
fn ones_own_command_starts_afresh_on_each_overlay_and_changes_no_original() {
    for user in [User::AnyRoot, User::Ordinary] {
        Sandbox::new().user(user).run(|f| {
            std::env::set_current_dir(&f.root).unwrap();
            populate(".", &["a:dir/", "my,pro:ject/input=old", "my,pro:ject/dir/gone="]);
            let script = format!(
                "test $(cat input) = old; rm dir/gone; echo new >$PWD/input; sleep 1000 &
                stat -fc %T . >>{}/seen",
                f.root.display()
            );
            let flags = ["--rounds=2", "--only=tricklefs,kernel,plain", "--json"];
            let report: Value =
                serde_json::from_str(&succeed(&mut own_command(&flags, &script))).unwrap();
            assert_eq!(tree("my,pro:ject"), ["dir/gone=", "input=old"]);
            assert_eq!(list("a:dir"), [""; 0]);
            if report["skipped"] != json!([]) {
                skip(&report["skipped"].to_string());
            }
            // One run warms up, and each round starts with the next contender.
            let seen = read("seen").replace("fuseblk", "fuse");
            assert_eq!(seen, "fuse\nfuse\noverlayfs\ntmpfs\noverlayfs\ntmpfs\nfuse\n");
            assert_eq!(figure(&report, "command")["plain"]["samples"].as_array().unwrap().len(), 2);
            let verdict = report["verdict"].to_string();
            assert!(verdict.contains("Choose") && verdict.contains("your command"), "{verdict}");
        });
    }
}

#[test]
fn ones_own_command_sees_its_directory_whole_or_is_not_timed_there() {
    Sandbox::new().run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        populate(".", &["a:dir/", "my,pro:ject/inner/"]);
        set_mode("my,pro:ject", 0o1770);
        mount_tmpfs("my,pro:ject/inner", "mode=755");
        write("my,pro:ject/inner/file", "");
        let script = "test $(stat -c %a .) = 1770; cat inner/file";
        let table = succeed(&mut own_command(&["--rounds=1", "--only=tricklefs,kernel"], script));
        assert!(table.contains("kernel: it would not show what is mounted on"), "{table}");
        assert!(!table.contains("on tricklefs:") && !table.contains("Choose"), "{table}");
    });
}

#[test]
fn ones_own_command_that_cannot_be_timed_gets_a_reason() {
    Sandbox::new().run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        populate(".", &["a:dir/", "my,pro:ject/inner/", "file="]);
        let refused = |command: &mut Command, reason: &str| {
            let output = command.output().unwrap();
            let stderr = String::from_utf8_lossy(&output.stderr);
            assert!(!output.status.success() && stderr.contains(reason), "{reason}: {stderr}");
        };
        let script = r"printf 'first\n\033[2Jno rule\n' >&2; exit 3";
        refused(&mut own_command(&["--only=tricklefs"], script), r"3): \u{1b}[2Jno rule");
        for (words, reason) in [
            ("--lower file -- true", "is not a directory"),
            ("--lower absent -- true", "cannot use absent"),
            ("--lower my,pro:ject --dir my,pro:ject/inner -- true", "is inside"),
            ("--lower my,pro:ject --only tricklefs -- ./absent", "cannot run ./absent in"),
            ("--lower my,pro:ject storm -- true", "cannot be used with"),
            ("--lower my,pro:ject", "COMMAND"),
            ("-- true", "--lower"),
        ] {
            refused(tricklefs().arg("bench").args(words.split(' ')), reason);
        }
        assert_eq!((list("a:dir"), tree("my,pro:ject")), (vec![], vec!["inner/".into()]));
    });
}

#[test]
fn an_interrupt_leaves_no_file_and_no_daemon() {
    Sandbox::new().run(|f| {
        let mut command = bench(f, &["--rounds", "100000", "--only", "tricklefs", "mounts"]);
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let mut progress = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(progress.any(|line| line.unwrap().contains("round 2 of")));
        let daemons = || sh("grep -l 'lowerdi[r]=' /proc/[0-9]*/cmdline || true");
        eventually("a daemon runs", || !daemons().is_empty());
        kill_process(Pid::from_child(&child), Signal::INT).unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(130));
        assert_eq!((list("a:dir"), daemons()), (vec![], String::new()));
        assert_eq!(succeed(tricklefs().args(["status", "--json"])).trim(), "[]");
    });
}

#[test]
fn the_next_benchmark_removes_what_a_killed_one_left_and_nothing_else() {
    Sandbox::new().run(|f| {
        let start = || {
            let mut command =
                own_command(&["--only", "tricklefs"], "touch new \"$0/ready\"; sleep 1000");
            let child = command.arg(&f.root).stderr(Stdio::piped()).spawn().unwrap();
            eventually("the command runs", || std::fs::remove_file("ready").is_ok());
            child
        };
        std::env::set_current_dir(&f.root).unwrap();
        populate(".", &["my,pro:ject/file=1", "a:dir/tricklefs-bench.backup/file=2"]);
        set_mode("a:dir/tricklefs-bench.backup", 0o700);
        let living = start();
        let before = list("a:dir");
        let mut killed = start();
        killed.kill().unwrap();
        killed.wait_with_output().unwrap();
        assert_eq!(list("a:dir").len(), 3);
        // An overlay does not show the locks of its lower layer.
        sh("mkdir m; tricklefs mount --lower a:dir --upper u m");
        sh("tricklefs bench --dir m --only tricklefs --scale 0.005 --rounds 1 unpack >/dev/null 2>&1 || true");
        assert_eq!(list("m"), list("a:dir"));
        sh("tricklefs unmount --wait m");
        succeed(&mut bench(f, &["--only", "tricklefs", "--rounds", "1", "unpack"]));
        assert_eq!((list("a:dir"), tree("my,pro:ject")), (before, vec!["file=1".into()]));
        kill_process(Pid::from_child(&living), Signal::INT).unwrap();
        living.wait_with_output().unwrap();
    });
}

#[test]
fn bad_input_is_refused_before_anything_is_measured() {
    Sandbox::new().run(|f| {
        for (arguments, complaint) in [
            (["--svg", "absent/chart.svg"], "cannot write"),
            (["--fuse-overlayfs", "absent"], "cannot run absent"),
            (["-o", "flush_rate=fast"], "fast"),
            (["--rounds", "0"], "--rounds"),
        ] {
            let output = bench(f, &arguments).output().unwrap();
            let stderr = String::from_utf8_lossy(&output.stderr);
            assert!(
                !output.status.success()
                    && stderr.contains(complaint)
                    && !stderr.contains("preparing"),
                "{stderr}"
            );
            assert_eq!(list("a:dir"), [""; 0]);
        }
    });
}
