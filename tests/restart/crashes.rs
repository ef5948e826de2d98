//! The server dies.

use crate::run::{image, run, started, syncs};
use std::fs::File;
use std::io::Write;
use std::process::{Command, Stdio};

use rustix::process::Signal;

use super::{IO_MODES, each_request_takes_effect_once, open_files_survive};
use crate::harness::*;

#[test]
fn open_files_survive_in_each_io_mode() {
    for mode in IO_MODES {
        Sandbox::new().user(User::Root).storage(Storage::Ext4).option(mode).run(|f| {
            f.require(Ability::Resend);
            open_files_survive(f, Fixture::kill_server);
        });
    }
}

#[test]
fn open_files_survive_without_privilege() {
    for user in [User::Ordinary, User::SingleId] {
        Sandbox::new().user(user).run(|f| {
            f.require(Ability::Resend);
            open_files_survive(f, Fixture::kill_server);
        });
    }
}

#[test]
fn a_request_in_flight_takes_effect_once() {
    for mode in IO_MODES {
        Sandbox::new().user(User::Root).storage(Storage::Ext4).option(mode).run(|f| {
            f.require(Ability::Resend);
            each_request_takes_effect_once(f, 25, Fixture::kill_server);
        });
    }
}

#[test]
fn fsx_notices_nothing() {
    for mode in IO_MODES {
        Sandbox::new().user(User::Root).storage(Storage::Ext4).option(mode).run(|f| {
            f.require(Ability::Resend);
            let mut fsx = Command::new(require_tool("fsx"));
            f.lower(&["subject=from the lower"]);
            f.mount();
            fsx.args(["-N", "1500", "-S", "7", "-P"]).arg(&f.root).arg("subject");
            let mut fsx = fsx.stdout(Stdio::null()).spawn().unwrap();
            for _ in (0..25).take_while(|_| fsx.try_wait().unwrap().is_none()) {
                f.kill_server();
                std::thread::sleep(std::time::Duration::from_millis(30));
            }
            assert!(fsx.wait().unwrap().success());
        });
    }
}

#[test]
fn a_successor_needs_no_path_and_keeps_the_budget_and_the_backlog() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("flush_age=1h").run(|f| {
        f.require(Ability::Resend);
        let lower = f.lower(&["cold=data"]);
        f.mount();
        succeed(tricklefs().arg("tune").arg(&f.mountpoint).arg("flush_rate=123M"));
        write("new", pattern(MIB));
        mount_tmpfs(&lower, "");
        let budget = f.status()["budget"].take();
        f.kill_server();
        assert_eq!(read("cold"), "data");
        eventually("the backlog is found", || f.status()["dirty_inodes"].as_u64() >= Some(3));
        let status = f.status();
        assert_eq!((&status["budget"], &status["restarts"]), (&budget, &1.into()));
        assert_eq!(status["version"], env!("CARGO_PKG_VERSION"));
        let metrics = succeed(tricklefs().args(["status", "--prometheus"]));
        let restarts = metrics.lines().find(|line| line.starts_with("tricklefs_restarts_total{"));
        assert!(restarts.unwrap().ends_with(" 1"), "{metrics}");
        unmount(&lower);
        f.unmount();
        assert_eq!(list(f.work.join("tricklefs.1")), ["baseline"]);
    });
}

#[test]
fn a_drain_goes_on_after_a_crash() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).option("flush_rate=64K").run(|f| {
        f.require(Ability::Resend);
        f.lower(&[]);
        f.mount();
        write("new", pattern(8 * MIB));
        f.unmount_without_waiting();
        f.kill_server();
        assert_eq!(f.status()["state"], "draining");
        succeed(tricklefs().arg("tune").arg(&f.mountpoint).arg("flush_rate=off"));
        eventually("the drain is over", || daemons().is_empty());
        assert_eq!(list(f.work.join("tricklefs.1")), ["baseline"]);
    });
}

#[test]
fn refresh_reaches_what_the_kernel_cached_before_a_crash() {
    Sandbox::new().run(|f| {
        f.require(Ability::Resend);
        let lower = f.lower(&["edited=old", "deleted=old"]);
        f.mount();
        f.allow_lower_changes();
        assert_eq!(tree("."), ["deleted=old", "edited=old"]);
        write(lower.join("edited"), "newer");
        remove(lower.join("deleted"));
        f.kill_server();
        succeed(tricklefs().arg("refresh").arg(&f.mountpoint));
        assert_missing("deleted");
        assert_eq!(read("edited"), "newer");
    });
}

#[test]
fn the_saved_state_is_small_and_shrinks() {
    Sandbox::new().run(|f| {
        const FILES: u64 = 4000;
        populate(
            f.lower(&[]),
            &Vec::from_iter((0..FILES).map(|it| format!("dir/source-file-{it}.c="))),
        );
        f.mount();
        let saved = |f: &Fixture| f.status()["saved_bytes"].as_u64().unwrap();
        assert_eq!(list("dir").len() as u64, FILES);
        assert!((FILES * 40..FILES * 100).contains(&saved(f)), "{}", saved(f));
        std::fs::remove_dir_all("dir").unwrap();
        eventually("the state has shrunk", || saved(f) < FILES * 15);
    });
}

#[test]
fn the_server_goes_on_without_its_supervisor() {
    Sandbox::new().run(|f| {
        f.lower(&["file=data"]);
        f.mount();
        assert_eq!(f.status()["restartable"], f.can(Ability::Resend));
        f.kill_supervisor();
        assert_eq!((read("file"), &f.status()["restartable"]), ("data".into(), &false.into()));
    });
}

#[test]
fn without_restart_or_resend_a_crash_ends_the_mount() {
    for (option, processes) in [("restart=off", 1), ("disable=resend", 2)] {
        Sandbox::new().option(option).run(|f| {
            f.lower(&["file=data"]);
            f.mount();
            let all = daemons();
            assert_eq!(all.len(), processes);
            f.signal_server(Signal::KILL);
            all.into_iter().for_each(wait_for_exit);
            fails(Errno::NOTCONN, File::open("file"));
        });
    }
}

#[test]
fn a_request_that_kills_two_servers_gets_eio() {
    Sandbox::new().run(|f| {
        f.require(Ability::Resend);
        let strace = require_tool("strace").display().to_string();
        f.lower(&["file=data"]);
        // Only this request makes that call.
        let fatal = "--inject=symlinkat:error=EPERM:signal=ABRT";
        let traced = [&strace, "-DfqqZ", "-o/dev/null", "--trace=symlinkat", fatal];
        let quiet = ["sh", "-c", r#"ulimit -c 0; exec "$@" >/dev/null 2>&1"#, "sh"];
        f.wrapper = quiet.into_iter().chain(traced).map(Into::into).collect();
        f.mount();
        fails(Errno::IO, std::os::unix::fs::symlink("file", "link"));
        assert_eq!((read("file"), &f.status()["restarts"]), ("data".into(), &2.into()));
    });
}

#[test]
fn a_server_that_keeps_dying_ends_the_mount() {
    Sandbox::new().run(|f| {
        f.require(Ability::Resend);
        let log = f.root.join("log");
        f.lower(&["file=data"]);
        f.option(&format!("log_file={}", log.display()));
        f.wrapper = ["prlimit", "--core=0"].map(Into::into).into();
        f.mount();
        let supervisor = f.supervisor();
        eventually("the supervisor has given up", || {
            let servers = daemons().into_iter().filter(|&pid| pid != supervisor);
            // It may have died already.
            servers.for_each(|pid| try_signal(pid, Signal::ABORT).unwrap_or_default());
            daemons().is_empty()
        });
        wait_for_exit(supervisor);
        assert!(read(&log).contains("the server keeps dying"), "{}", read(&log));
        fails(Errno::NOTCONN, File::open("file"));
    });
}

#[test]
fn a_foreground_mount_and_a_run_survive() {
    Sandbox::new().run(|f| {
        f.require(Ability::Resend);
        f.lower(&["file=data"]);
        let mut command = tricklefs();
        let mut mount =
            command.args(["-f", "-o", &f.option_string()]).arg(&f.mountpoint).spawn().unwrap();
        let server = || {
            let all = succeed(tricklefs().args(["status", "--json"]));
            serde_json::from_str::<serde_json::Value>(&all).unwrap()[0]["pid"].as_u64()
        };
        eventually("it is mounted", || server().is_some());
        try_signal(server().unwrap() as u32, Signal::KILL).unwrap();
        assert_eq!(read(f.mountpoint.join("file")), "data");
        try_signal(mount.id(), Signal::TERM).unwrap();
        assert!(mount.wait().unwrap().success() && !is_mounted(&f.mountpoint));

        let script = "exec 3>/etc/made; echo ready; read go; echo kept >&3; cat /etc/made";
        let mut command = tricklefs();
        command.args(["run", "--", "sh", "-ec", script]).stdin(Stdio::piped());
        let mut run = command.stdout(Stdio::piped()).spawn().unwrap();
        std::io::Read::read_exact(run.stdout.as_mut().unwrap(), &mut [0; 6]).unwrap();
        try_signal(server().unwrap() as u32, Signal::KILL).unwrap();
        std::io::Write::write_all(run.stdin.as_mut().unwrap(), b"go\n").unwrap();
        let output = run.wait_with_output().unwrap();
        assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &b"kept\n"[..]));
    });
}

#[test]
fn a_successor_that_cannot_start_is_tried_again() {
    Sandbox::new().run(|f| {
        f.require(Ability::Resend);
        let log = f.root.join("log");
        f.lower(&["file=data", "gone=lower"]);
        f.option(&format!("log_file={}", log.display()));
        f.mount();
        let mut deleted = open("deleted", rustix::fs::OFlags::RDWR | rustix::fs::OFlags::CREATE);
        let lower = File::open("gone").unwrap();
        ["deleted", "gone"].into_iter().for_each(remove);
        // Each successor meets the fault anew. It comes later each time, until one starts in spite of it.
        let faults = [
            "clone3:error=EAGAIN",
            "socketpair:error=EMFILE",
            "statx:error=ENOMEM",
            "flistxattr:error=ENOMEM",
        ];
        let mut kills = 0;
        for fault in faults {
            let failures = (1..).take_while(|nth| {
                write(&log, "");
                injecting(f.supervisor(), &format!("{fault}:when={nth}"), || {
                    f.signal_server(Signal::KILL);
                    eventually("a successor has failed or started", || {
                        ["take the mount over", "serving /"]
                            .iter()
                            .any(|it| read(&log).contains(it))
                    });
                });
                f.find_next_server();
                std::io::Write::write_all(&mut deleted, b"x").unwrap();
                kills += 1;
                read(&log).contains("take the mount over")
            });
            assert!(failures.count() > 1, "{fault}");
        }
        assert_eq!(read_uncached(&deleted, 0, kills), "x".repeat(kills));
        assert_eq!([read("file"), read_uncached(&lower, 0, 5)], ["data", "lower"]);
        assert_eq!(f.status()["restarts"], kills);
    });
}

#[test]
fn a_runs_syncfs_outlasts_a_server_that_dies_while_it_is_greeted() {
    Sandbox::new().run(|f| {
        f.require(Ability::Resend);
        image(f);
        let mut run = started(run(
            &syncs::KEEP,
            "echo data >/new; echo ready; read go; sync -f /new; echo done; read go",
        ));
        let status = || {
            serde_json::from_str::<serde_json::Value>(&succeed(
                tricklefs().args(["status", "--json", "box"]),
            ))
            .unwrap()
        };
        injecting(status()["pid"].as_u64().unwrap() as u32, "sendto:signal=KILL:when=1", || {
            run.stdin.as_mut().unwrap().write_all(b"go\n").unwrap();
            std::io::Read::read_exact(run.stdout.as_mut().unwrap(), &mut [0; 5]).unwrap();
        });
        assert_eq!([&status()["restarts"], &status()["dirty_inodes"]], [1, 0]);
        run.stdin.take().unwrap().write_all(b"go\n").unwrap();
        assert!(run.wait().unwrap().success());
    });
}
