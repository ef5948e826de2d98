//! `run --bind`.

use std::os::unix::net::UnixListener;

use fastrand::Rng;

use super::*;
use crate::archives::trees::seeds;

fn diff() -> String {
    succeed(tricklefs().args(["diff", "box"]))
}

#[test]
fn writes_are_real_unless_it_is_read_only_and_mountpoints_are_no_change() {
    for user in EVERY_USER {
        Sandbox::new().user(user).run(|f| {
            image(f);
            populate(".", &["in/n=42", "out/", "file=old", "lower0/var/run->/tmp/../run"]);
            let _socket = UnixListener::bind("socket").unwrap();
            let binds = "-B in:/data/in:ro,out -v file:/etc/file --bind socket:/var/run/s --bind /dev/zero:/dev/disk/a";
            let script = r#"cat /data/in/n > "$0/out/n"; echo new > /etc/file; test -S /run/s
                dd if=/dev/disk/a count=1 | wc -c; ! touch /data/in/n"#;
            for keep in ["", " --keep box"] {
                let flags = format!("--lower lower0 {binds}{keep}");
                let output = run(&Vec::from_iter(flags.split(' ')), script).arg(&f.root).output().unwrap();
                let stderr = String::from_utf8(output.stderr).unwrap();
                assert!(output.status.success() && stderr.ends_with("nothing changed\n"), "{stderr}");
                assert_eq!((output.stdout, read("out/n"), read("file")), (b"512\n".into(), "42".into(), "new\n".into()));
            }
            assert_eq!(diff(), "");
            assert_eq!(list("box"), ["options", "upper", "work"]);
        });
    }
}

#[test]
fn a_read_only_bind_covers_the_mounts_in_it_and_none_shows_the_run_itself() {
    Sandbox::new().run(|f| {
        image(f);
        populate(".", &["disk/"]);
        mount_tmpfs("disk", "mode=755");
        write("disk/n", "1");
        let script = "cat /here/disk/n; ls -A /here/box; ! touch /here/disk/n";
        assert_eq!(
            succeed(&mut run(&["--lower", "lower0", "--keep", "box", "-B", ".:/here:ro"], script)),
            "1"
        );
        let flags = ["--lower", "lower0", "-B", &std::env::temp_dir().display().to_string()];
        assert_eq!(succeed(&mut run(&flags, "ls -A $TMPDIR/*")), "");
    });
}

#[test]
fn an_overlaid_directory_stays_overlaid_inside_a_bind() {
    Sandbox::new().run(|f| {
        let home = f.lower(&["project/a=1"]);
        let mut command =
            run(&["--bind", ".", "--overlay", "project"], "echo 2 | tee real project/a");
        succeed(command.current_dir(&home));
        assert_eq!(tree(home), ["project/a=1", "real=2\n"]);
    });
}

#[test]
fn the_mountpoints_of_a_killed_run_are_no_change_either() {
    Sandbox::new().run(|f| {
        image(f);
        succeed(&mut run(&["--lower", "lower0", "--keep", "box"], "rm -r /var/log"));
        let flags =
            ["--keep", "box", "-B", "lower0:/var/log/deep", "-B", "lower0/etc/motd:/new/motd"];
        let mut killed = started(run(&flags, "touch /new/mine; echo ready; sleep 1000"));
        killed.kill().unwrap();
        killed.wait_with_output().unwrap();
        daemons().into_iter().for_each(wait_for_exit);
        assert_eq!(diff(), "A /new\nA /new/mine\nC /var\nD /var/log\n");
    });
}

/// The oracle is the same keep directory once the run has ended.
#[test]
fn nor_are_those_of_a_run_that_is_still_going() {
    for user in EVERY_USER {
        Sandbox::new().user(user).run(|f| {
            image(f);
            succeed(&mut run(&["--lower", "lower0", "--keep", "box"], "rm -r /var/log"));
            sh("tricklefs fork box other");
            let binds = "lower0:/var/log/deep,lower0/etc/motd:/new/motd,lower0:/etc/in/here";
            let script = "touch /new/mine; echo ready; read line || true";
            let mut running = started(run(&["--keep", "box", "-B", binds], script));
            let views = || {
                let lines = ["box", "--stat box", "--since 1 box", "box other", "other box"];
                let diffs = lines.map(|line| sh(&format!("tricklefs diff {line} 2>&1")));
                (diffs, sh("tricklefs export box --output - | tar t"))
            };
            eventually("the run has noted its mountpoints", || {
                Path::new("box/mountpoints").exists()
            });
            let during = views();
            assert!(running.wait().unwrap().success());
            assert_eq!(during, views());
            assert_eq!(diff(), "A /new\nA /new/mine\nC /var\nD /var/log\n");
        });
    }
}

#[test]
fn a_name_that_the_lower_gets_under_a_mountpoint_is_not_deleted() {
    for user in EVERY_USER {
        Sandbox::new().user(user).run(|f| {
            image(f);
            populate(".", &["lower0/gone/old=1", "lower0/lost=1", "moved/in=6"]);
            succeed(&mut run(&["--lower", "lower0", "--keep", "box"], "rm -r /gone /lost"));
            succeed(&mut run(&["--keep", "box"], "echo 1 >/late"));
            write("lower0/late", "2");
            succeed(&mut run(&["--keep", "box"], "rm /late"));
            let binds =
                ["/empty", "/full", "/deep/er", "/kind", "/gone"].map(|it| format!("lower0:{it}"));
            let binds = binds.join(",")
                + ",lower0/etc/motd:/file,lower0/etc/motd:/lost"
                + ",lower0/etc/motd:/late,lower0/etc/motd:/moved/in";
            let script = "echo ready; read line || true";
            let mut running = started(run(&["--keep", "box", "-B", &binds], script));
            eventually("the mountpoints are noted", || Path::new("box/mountpoints").exists());
            populate(
                "lower0",
                &["empty/", "full/a=1", "deep/er/b=2", "kind=3", "file=4", "gone/new=5"],
            );
            rename("moved", "lower0/moved");
            let diff = || sh("tricklefs diff box 2>&1 | grep -v 'conflict: /\\(gone\\|late\\)'");
            let during = diff();
            assert!(running.wait().unwrap().success());
            assert_eq!([during, diff()], ["D /gone\nD /late\nD /lost\n"; 2]);
            let script = "test -d /empty; cat /full/a /deep/er/b /kind /file /moved/in";
            assert_eq!(succeed(&mut run(&["--keep", "box"], script)), "12346");
        });
    }
}

#[test]
fn a_bad_bind_gets_one_line_and_changes_nothing() {
    Sandbox::new().run(|f| {
        image(f);
        populate(".", &["dir/", "file=", "lower0/loop->loop", "lower0/top->../.."]);
        let before = tree(".");
        for (bind, expected, complaint) in [
            ("absent", 125, "absent: No such file"),
            ("dir:in", 2, "no absolute path"),
            ("dir:/in:z", 2, "ro or rw"),
            ("dir:/etc/motd", 125, "only the source"),
            ("file:/etc", 125, "only the target"),
            ("dir:/etc/motd/below", 125, "Not a directory"),
            ("dir:/loop", 125, "symbolic links"),
            ("dir:/top", 125, "whole overlay"),
            ("dir:/new/a,file:/new/a", 125, "leave one"),
            ("dir:/new/a:ro,file:/new/a/b", 125, "Read-only"),
        ] {
            let (status, stderr) =
                outcome(&mut run(&["--lower", "lower0", "--keep", "box", "-B", bind], "true"));
            assert!(status == expected && stderr.contains(complaint), "{bind}: {status}: {stderr}");
            assert_eq!((stderr.lines().count(), tree(".")), (1, before.clone()), "{stderr}");
        }
    });
}

/// `readlink -m` says where each has to appear.
#[test]
fn random_targets_behind_symlinks_lead_to_their_sources_and_leave_no_trace() {
    Sandbox::new().user(User::Ordinary).timeout(3000).run(|f| {
        image(f);
        populate(".", &["source/mark=here"]);
        for seed in seeds(12) {
            let mut random = Rng::with_seed(seed);
            let mut path = |longest| {
                let names =
                    (0..random.usize(1..=longest)).map(|_| random.choice(["a", "b", "c"]).unwrap());
                names.collect::<Vec<_>>().join("/")
            };
            let mut script = String::from("cd /");
            for step in 0..8 {
                let (name, other) = (path(3), path(2));
                script += &match (seed + step) % 5 {
                    0 | 1 => format!("; mkdir -p {name}"),
                    2 => format!("; ln -sT /{other} {name}"),
                    3 => format!("; ln -sT ../{other} {name}"),
                    _ => format!("; rm -r {other}"),
                };
            }
            sh("rm -rf top box; mkdir -p top/a/b top/c/a");
            succeed(&mut run(
                &["--lower", "top", "--lower", "lower0", "--keep", "box"],
                &format!("set +e; {script}; true"),
            ));
            let exported = || sh("tricklefs export box --output - | cksum");
            let (before, target) = (exported(), format!("/{}", path(4)));
            let bind = format!("source:{target}");
            let real =
                succeed(&mut run(&["--keep", "box"], &format!("readlink -m {target} || true")));
            let output = run(&["--keep", "box", "-B", &bind], &format!("cat {}/mark", real.trim()))
                .output()
                .unwrap();
            let stderr = String::from_utf8_lossy(&output.stderr);
            assert!(
                output.stdout == b"here" || stderr.contains("symbolic links"),
                "{seed}: {script}; {target}: {stderr}"
            );
            assert_eq!(exported(), before, "{seed}: {script}; {target}");
        }
    });
}
