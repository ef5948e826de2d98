//! `tricklefs run`: what the command sees, and what is left afterwards.

mod ask;
mod binds;
mod caches;
mod keep;
mod limits;
mod process_one;
mod stuck;
pub mod syncs;
pub mod terminal;

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

pub const EVERY_USER: [User; 4] =
    [User::AnyRoot, User::SingleId, User::Ordinary, User::OrdinaryWithoutSubordinateIds];

const PROGRAMS: &str = "awk cat chmod chown dd echo env false grep id ln ls mkdir mount mv readlink rm rmdir sh sleep stat sync touch true tty wc";

/// A root filesystem of a few of this machine's programs, with no /dev, /proc or /sys.
pub fn image(f: &mut Fixture) -> PathBuf {
    let image = f.lower(&[
        "usr/bin/",
        "bin->usr/bin",
        "etc/motd=hello",
        "etc/data=not a program",
        "tmp/",
        "var/log/old=1",
    ]);
    let programs: Vec<_> = PROGRAMS.split(' ').map(require_tool).collect();
    succeed(Command::new("cp").args(&programs).arg(image.join("bin")));
    let libraries = succeed(Command::new("ldd").args(&programs));
    let libraries =
        libraries.split_whitespace().filter(|it| it.starts_with('/') && !it.ends_with(':'));
    succeed(Command::new("cp").arg("--parents").args(BTreeSet::from_iter(libraries)).arg(&image));
    std::env::set_current_dir(&f.root).unwrap();
    image
}

pub fn run(flags: &[&str], script: &str) -> Command {
    let mut command = tricklefs();
    command.arg("run").args(flags).args(["--", "/bin/sh", "-ec", script]);
    command
}

pub fn in_image(script: &str) -> Command {
    run(&["--lower", "lower0"], script)
}

/// The exit status and stderr.
pub fn outcome(command: &mut Command) -> (i32, String) {
    let output = command.output().unwrap();
    (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
}

/// Starts a script, and returns once it has printed a line.
pub fn started(mut command: Command) -> Child {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line, "ready\n");
    child
}

fn temporary_directories() -> Vec<String> {
    list(std::env::temp_dir())
}

#[test]
fn changes_are_seen_counted_and_discarded() {
    for user in EVERY_USER {
        Sandbox::new().user(user).run(|f| {
            let before = Snapshot::take(image(f));
            let script = "echo ' world' >> /etc/motd; rm -r /var/log; mkdir -m 0 /closed; cat /etc/motd; id -u";
            let output = in_image(script).output().unwrap();
            assert_eq!(
                String::from_utf8_lossy(&output.stderr),
                "tricklefs: 1 added, 1 changed, 1 deleted; discarded (--keep DIR keeps changes)\n"
            );
            assert_eq!(output.stdout, b"hello world\n0\n");
            assert_eq!(outcome(&mut in_image("test -d /var/log")), (0, "tricklefs: nothing changed\n".into()));
            before.assert_unchanged();
            assert_eq!(temporary_directories(), [""; 0]);
        });
    }
}

#[test]
fn the_default_lower_shows_other_disks_and_no_write_reaches_them() {
    for user in EVERY_USER {
        Sandbox::new().user(user).run(|f| {
            let files = f.lower(&["a=1", "b=2", "dir/c=3"]);
            let before = Snapshot::take(&files);
            let script = r#"test "$(pwd)" = "$0"; echo x >> a; rm b; chmod 0 dir/c; echo y > "$0/d"
                for link in /proc/[0-9]*/cwd /proc/[0-9]*/root"$0"; do touch "$link/e" || true; done
                cat a; ls"#;
            assert_eq!(
                succeed(run(&[], script).arg(&files).current_dir(&files)),
                "1x\na\nd\ndir\ne\n"
            );
            before.assert_unchanged();
        });
    }
}

#[test]
fn inherited_descriptors_lead_to_no_original() {
    for user in [User::AnyRoot, User::Ordinary] {
        Sandbox::new().user(user).run(|f| {
            image(f);
            populate("outside", &["input=one\ntwo\n", "log="]);
            let before = Snapshot::take("outside");
            let script = r#"inner='read line; echo "$line"
                    for fd in /proc/[0-9]*/fd/[03-7]; do test -p $fd || { echo x >> $fd; touch $fd $fd/new; }; done
                    cat /dev/fd/7'
                echo piped | { tricklefs run --lower lower0 -- sh -c "$inner" 3< outside 4>> outside/log; cat; } 7<&0 < outside/input
                tricklefs run --lower lower0 -- sh -c '! touch /dev/stdin/new' < outside"#;
            assert_eq!(sh(script), "one\npiped\ntwo\n");
            before.assert_unchanged();
        });
    }
}

#[test]
fn dev_is_private_and_kernel_settings_are_read_only() {
    for user in [User::AnyRoot, User::Ordinary] {
        Sandbox::new().user(user).run(|f| {
            image(f);
            let seen = succeed(&mut in_image("echo x > /dev/null; echo x > /dev/shm/file; echo $(ls /dev /dev/pts)"));
            let expected = "/dev: fd full null ptmx pts random shm stderr stdin stdout tty urandom zero /dev/pts: ptmx\n";
            assert_eq!(seen, expected);
            assert_missing("/dev/shm/file");
            let mounts = "stat -L -c %t:%T /dev/stdin; grep -c \"^$(awk '/mnt_id/ {print $2}' /proc/self/fdinfo/0) .* /dev/null ro\" /proc/self/mountinfo";
            assert_eq!(succeed(in_image(mounts).stdin(Stdio::null())), "1:3\n1\n");

            let table = succeed(&mut in_image("cat /proc/mounts"));
            let read_only = |line: &&str| line.split(' ').nth(3).unwrap().starts_with("ro");
            let writable: Vec<_> =
                table.lines().filter(|line| !read_only(line)).map(|line| line.split(' ').nth(1).unwrap()).collect();
            // A mount under /sys that another one covers is out of reach.
            let writable: Vec<_> = writable.into_iter().filter(|point| !point.starts_with("/sys/")).collect();
            assert_eq!(writable, ["/", "/dev", "/dev/shm/proc", "/dev/shm", "/dev/pts", "/proc"]);
            for point in ["/sys", "/proc/sys", "/dev/null"] {
                assert!(table.lines().filter(read_only).any(|line| line.contains(&format!(" {point} "))), "{table}");
            }
            let cgroups = table.lines().rfind(|line| line.contains(" /sys/fs/cgroup "));
            assert!(cgroups.as_ref().is_none_or(read_only), "{table}");
        });
    }
}

#[test]
fn the_exit_status_is_the_commands() {
    Sandbox::new().run(|f| {
        image(f);
        assert_eq!(outcome(&mut in_image("exit 42")).0, 42);
        assert_eq!(outcome(&mut in_image("kill -KILL $$")).0, 137);
        for (program, status, complaint) in
            [("/etc/data", 126, "Permission denied"), ("absent", 127, "not found")]
        {
            let (code, stderr) = outcome(tricklefs().args(["run", "--lower", "lower0", program]));
            assert!(code == status && stderr.contains(complaint), "{code}: {stderr}");
        }
    });
}

#[test]
fn signals_are_forwarded() {
    Sandbox::new().run(|f| {
        image(f);
        let handler = "trap 'exit 7' USR1; echo ready; sleep 100 & wait";
        let plain = "echo ready; exec sleep 100";
        for (script, signal, status) in
            [(handler, Signal::USR1, 7), (plain, Signal::TERM, 143), (plain, Signal::HUP, 129)]
        {
            let mut child = started(in_image(script));
            kill_process(Pid::from_child(&child), signal).unwrap();
            assert_eq!(child.wait().unwrap().code(), Some(status));
        }
        assert_eq!(temporary_directories(), [""; 0]);
    });
}

#[test]
fn orphans_are_reaped_and_none_outlives_the_command() {
    Sandbox::new().run(|f| {
        image(f);
        // The sleeper holds stdout, so `succeed` returns only once it is gone.
        let script =
            "orphan=$(sh -c 'true & echo $!'); while test -e /proc/$orphan; do sleep 0.01; done
            sleep 1000 & echo done";
        assert_eq!(succeed(&mut in_image(script)), "done\n");
    });
}

#[test]
fn a_killed_run_ends_its_command_and_the_next_one_tidies_up() {
    Sandbox::new().run(|f| {
        image(f);
        let mut living =
            started(in_image("echo mine > /file; echo ready; read line || test -s /file"));
        let mut killed = started(in_image("touch /file; echo ready; sleep 1000"));
        killed.kill().unwrap();
        killed.wait_with_output().unwrap();
        assert_eq!(temporary_directories().len(), 2);
        succeed(&mut in_image("true"));
        assert_eq!(temporary_directories().len(), 1);
        assert!(living.wait().unwrap().success());
    });
}

#[test]
fn subordinate_ids_allow_chown_and_their_files_are_removed() {
    Sandbox::new().user(User::Ordinary).run(|f| {
        require_tool("newuidmap");
        image(f);
        let script = "mkdir /d; touch /d/f; chown -R 5:6 /d; chmod 0 /d/f /d; stat -c %u:%g /d/f
            for level in $(seq 25); do mkdir -p /new/$(printf %0200d 0); test -d /deep && mv /deep /new/*/; mv /new /deep; done";
        assert_eq!(succeed(&mut in_image(script)), "5:6\n");
        assert_eq!(temporary_directories(), [""; 0]);
        succeed(&mut run(&["--lower", "lower0", "--keep", "box"], "chown 5:6 /etc/motd"));
        assert_eq!(owner("box/upper/etc/motd"), (2_000_004, 2_000_005));
    });
}

#[test]
fn unmapped_owners_show_as_root_and_their_copies_are_the_callers() {
    for user in [User::Ordinary, User::OrdinaryWithoutSubordinateIds] {
        Sandbox::new().user(User::Root).run(|f| {
            image(f);
            set_owner("lower0/etc/motd", 1234, 1234);
            if user == User::OrdinaryWithoutSubordinateIds {
                write("/run/etc/subuid", "");
            }
            let mut command = user.command(BINARY);
            command.args(["run", "--lower", "lower0", "--keep", "/run/home/box", "sh", "-ec"]);
            assert_eq!(succeed(command.arg("stat -c %u:%g /etc/motd; echo >> /etc/motd")), "0:0\n");
            assert_eq!(owner("/run/home/box/upper/etc/motd"), (TESTER, TESTER));
        });
    }
}

#[test]
fn kept_changes_resume_on_the_recorded_lowers() {
    for user in [User::AnyRoot, User::Ordinary] {
        Sandbox::new().user(user).run(|f| {
            image(f);
            populate(r#"od:d,"\"#, &["etc/motd=top"]);
            let flags = [
                "--lower",
                r#"od:d,"\"#,
                "--lower",
                "lower0",
                "--keep",
                "new/box",
                "--flush-rate",
                "9M",
            ];
            let summary = "tricklefs: 0 added, 1 changed, 0 deleted; kept in new/box\n";
            assert_eq!(outcome(&mut run(&flags, "echo 1 >> /etc/motd")), (0, summary.into()));
            assert_eq!(tree("new/box/upper"), ["etc/motd=top1\n"]);
            assert_eq!(list("new/box"), ["options", "upper", "work"]);
            let recorded = format!(r#"lowerdir={0}/od\:d\,\"\\:{0}/lower0"#, f.root.display());
            assert!(read("new/box/options").starts_with(&recorded));

            let mut resumed = run(&["--keep", "box"], "cat /etc/motd /var/log/old; pwd");
            assert_eq!(succeed(resumed.current_dir("new")), "top1\n1/\n");
            let (_, stderr) =
                outcome(&mut run(&["--lower", "lower0", "--keep", "new/box"], "true"));
            assert!(stderr.contains("made on other lowers"), "{stderr}");
        });
    }
}

#[test]
fn a_keep_directory_inside_the_lower_is_not_there_for_its_run() {
    Sandbox::new().run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        succeed(&mut run(&["--keep", "box"], "echo one > file"));
        assert_eq!(
            succeed(&mut run(&["--keep", "box"], "cat file; test ! -e box; ls $TMPDIR")),
            "one\n"
        );
        assert_missing("file");
        assert_eq!(
            read(Path::new("box/upper").join(f.root.strip_prefix("/").unwrap()).join("file")),
            "one\n"
        );
    });
}

#[test]
fn bad_input_gets_one_line_and_changes_nothing() {
    Sandbox::new().run(|f| {
        image(f);
        populate(".", &["project/work/thesis=long", "settings/options=mine", "linked/dev->/etc"]);
        let mut busy = started(run(&["--lower", "lower0", "--keep", "busy"], "echo ready; cat"));
        let before = tree(".");
        let refused = |flags: &[&str], status, complaint: &str| {
            let (code, stderr) = outcome(&mut run(flags, "true"));
            assert!(code == status && stderr.contains(complaint), "{flags:?}: {code}: {stderr}");
            assert_eq!(stderr.lines().count(), 1, "{stderr}");
            assert_eq!(
                (tree("."), temporary_directories().len()),
                (before.clone(), 1),
                "{flags:?}"
            );
        };
        refused(&["--lower", "absent", "--keep", "box"], 125, "absent: No such file");
        refused(&["--lower", "lower0/etc/motd"], 125, "a layer is a directory");
        refused(&["--keep", "lower0/etc/motd"], 125, "not a directory");
        refused(&["--keep", "project"], 125, "holds other files");
        refused(&["--keep", "settings"], 125, "lowerdir=");
        refused(&["--keep", "busy"], 125, "in use");
        refused(
            &["--lower", "linked", "--lower", "lower0", "--keep", "box"],
            125,
            "/dev is not a directory",
        );
        refused(&["-o", "upperdir=u"], 2, "--keep");
        refused(&["--max-dirty", "lots"], 2, "lots");
        bind("/dev/null", "/dev/fuse");
        refused(&["--lower", "lower0", "--keep", "new/box"], 125, "/dev/fuse");
        assert!(busy.wait().unwrap().success());
    });
}

#[test]
fn status_lists_a_run_for_as_long_as_it_lasts() {
    Sandbox::new().run(|f| {
        image(f);
        let listed = || succeed(tricklefs().args(["status", "--json"])).contains("lower0");
        let mut running = started(in_image("echo ready; cat"));
        eventually("status lists the run", listed);
        assert!(running.wait().unwrap().success());
        assert!(!listed());
    });
}
