//! The daemon as a process: what it keeps, and how it ends.

use std::fs::read_link;
use std::io::Write;
use std::os::unix::net::UnixDatagram;

use rustix::fs::OFlags;

use super::*;

#[test]
fn it_keeps_nothing_of_its_caller() {
    in_layers(Sandbox::new(), || {
        // `sh` returns only once every copy of its stdout is closed.
        sh(&format!("umask 077; ulimit -Sn 200; tricklefs -o {LAYERS} merged 5>&1 9<lower/file"));
        let process = format!("/proc/{}", pid_of(&status("merged")));
        let target = |name: &str| read_link(format!("{process}/{name}")).unwrap_or_default();
        assert_eq!(
            ["cwd", "fd/0", "fd/1", "fd/2"].map(target),
            ["/", "/dev/null", "/dev/null", "/dev/null"].map(PathBuf::from)
        );
        assert_ne!(target("fd/9"), absolute("lower/file"));
        assert!(read(format!("{process}/status")).contains("Umask:\t0000"));
        let limits = sh(&format!("grep 'open files' {process}/limits"));
        let limits: Vec<_> = limits.split_whitespace().collect();
        assert_eq!(limits[3], limits[4]);
    });
}

#[test]
fn an_idle_daemon_never_wakes() {
    in_layers(Sandbox::new(), || {
        let daemon = mount_with("");
        append("merged/file", "!");
        ok("sync merged");
        let switches =
            || sh(&format!("grep -s ctxt_switches /proc/{daemon}/task/*/status || true"));
        eventually("the daemon has slept for two seconds on end", || {
            let before = switches();
            std::thread::sleep(std::time::Duration::from_secs(2));
            !before.is_empty() && switches() == before
        });
    });
}

#[test]
fn a_signal_unmounts_and_does_not_wait_for_the_backlog() {
    for user in [User::AnyRoot, User::Ordinary] {
        in_layers(Sandbox::new().user(user), || {
            let daemon = mount_with_backlog();
            let mapping = Mapping::shared(&open("merged/file", OFlags::RDWR), 3);
            mapping.store(0, "new");
            signal(daemon, "TERM");
            eventually("it is unmounted", || !is_mounted(absolute("merged")));
            assert_eq!(read("upper/file"), "new", "a mapped store is not lost");
            drop(mapping);
            wait_for_exit(daemon);
            assert_eq!(sockets(), [""; 0]);
        });
    }
}

/// Returns once the daemon has said that it waits for files to be closed.
fn ask_busy_daemon_to_stop(daemon: u32) {
    sh(&format!("kill -TERM {daemon}; sleep 0.05; kill -HUP {daemon}"));
    eventually("it waits for the files", || read("log").contains("until its files are closed"));
    assert!(!is_mounted(absolute("merged")));
}

#[test]
fn open_files_outlast_a_signal() {
    in_layers(Sandbox::new(), || {
        let daemon = mount_with("log_file=log");
        let mut file = open("merged/file", OFlags::WRONLY | OFlags::APPEND);
        ask_busy_daemon_to_stop(daemon);
        std::thread::sleep(std::time::Duration::from_millis(1200));
        file.write_all(b" and closed").unwrap();
        file.sync_all().unwrap();
        drop(file);
        wait_for_exit(daemon);
        assert_eq!(read("upper/file"), "old and closed");
    });
}

#[test]
fn a_later_signal_ends_a_mount_that_is_still_in_use() {
    in_layers(Sandbox::new(), || {
        let daemon = mount_with("log_file=log");
        let mapping = Mapping::shared(&open("merged/file", OFlags::RDWR), 3);
        ok("unmount --lazy merged");
        ask_busy_daemon_to_stop(daemon);
        mapping.store(0, "new");
        signal(daemon, "TERM");
        wait_for_exit(daemon);
        assert_eq!(read("upper/file"), "new");
    });
}

#[test]
fn unmount_fetches_the_pages_of_a_mapping_first() {
    in_layers(Sandbox::new(), || {
        mount_with("");
        let mapping = Mapping::shared(&open("merged/file", OFlags::RDWR), 3);
        mapping.store(0, "one");
        refused(&mut command("unmount --wait merged"), 1, "--lazy");
        assert_eq!(read("upper/file"), "one");
        mapping.store(0, "two");
        ok("unmount --lazy merged");
        assert_eq!(read("upper/file"), "two");
    });
}

#[test]
fn a_log_that_cannot_be_opened_stops_no_mount() {
    in_layers(Sandbox::new(), || {
        sh("mkfifo unread");
        for log in ["absent/log", "lower", "unread"] {
            let warning = format!("cannot open the log {log}");
            refused(&mut command(&format!("-o {LAYERS},log_file={log} merged")), 0, &warning);
            assert_eq!(read("merged/file"), "old");
            assert!(ok("status merged").contains(&warning));
            ok("unmount --wait merged");
        }
    });
}

#[test]
fn a_mistyped_option_reaches_the_log_and_status() {
    in_layers(Sandbox::new(), || {
        mount_with("flush_rat=8M,log_file=log");
        let json = status("merged")["warnings"].to_string();
        for text in [read("log"), ok("status"), ok("status merged"), json] {
            assert_eq!(text.matches("did you mean flush_rate?").count(), 1, "{text}");
        }
    });
}

#[test]
fn a_signal_leaves_other_mounts_alone() {
    in_layers(Sandbox::new(), || {
        let draining = mount_with_backlog();
        unmount("merged");
        let detached = mount_with("");
        let held = std::fs::File::open("merged/file").unwrap();
        ok("unmount --lazy merged");
        let covered = mount_with("");
        let topmost = mount_with("");
        [draining, detached, covered].into_iter().for_each(|daemon| signal(daemon, "TERM"));
        [draining, covered].into_iter().for_each(wait_for_exit);
        drop(held);
        wait_for_exit(detached);
        assert_eq!(pid_of(&status("merged")), topmost);
    });
}

#[test]
fn in_the_foreground_it_exits_soon_after_the_unmount() {
    in_layers(Sandbox::new(), || {
        for waits in [false, true] {
            let rate = if waits { "8M" } else { "64K" };
            let mut daemon =
                command(&format!("-f -o {LAYERS},flush_rate={rate} merged")).spawn().unwrap();
            eventually("it answers", || {
                command("status merged").output().unwrap().status.success()
            });
            write("merged/big", vec![7; 16 << 20]);
            // A waiting client extends the one second.
            ok(if waits { "unmount --wait merged" } else { "unmount merged" });
            eventually("it has exited", || daemon.try_wait().unwrap().is_some());
            assert!(daemon.wait().unwrap().success());
        }
    });
}

#[test]
fn it_logs_to_a_file_or_to_syslog() {
    in_layers(Sandbox::new(), || {
        write("log", "earlier\n");
        mount_with("log_file=log");
        ok("unmount --wait merged");
        let log = read("log");
        assert!(log.starts_with("earlier\n") && log.contains("unmounted and drained"), "{log}");

        let devices =
            ["null", "fuse"].map(|name| (name, open(format!("/dev/{name}"), OFlags::PATH)));
        mount_tmpfs("/dev", "mode=755");
        for (name, device) in &devices {
            write(format!("/dev/{name}"), "");
            bind(
                format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(device)),
                format!("/dev/{name}"),
            );
        }
        let syslog = UnixDatagram::bind("/dev/log").unwrap();
        let daemon = mount_with("debug");
        let mut line = [0; 4096];
        let length = syslog.recv(&mut line).unwrap();
        let line = String::from_utf8_lossy(&line[..length]);
        assert!(
            line.starts_with('<') && line.contains(&format!(">tricklefs[{daemon}]: ")),
            "{line}"
        );
        // Nobody reads any more, and the mount carries on.
        (0..1000).for_each(|number| assert_missing(format!("merged/{number}")));
    });
}

/// Its reader may be the very program that waits for an answer.
#[test]
fn a_stderr_that_nobody_reads_holds_up_no_request() {
    in_layers(Sandbox::new(), || {
        let start = || {
            let mut daemon = command(&format!("-d -o {LAYERS} merged"));
            let daemon = daemon.stderr(std::process::Stdio::piped()).spawn().unwrap();
            eventually("it is mounted", || is_mounted(absolute("merged")));
            (0..3000).for_each(|number| assert_missing(format!("merged/absent{number}.")));
            daemon
        };
        let daemon = start();
        let reader = std::thread::spawn(|| daemon.wait_with_output().unwrap().stderr);
        ok("unmount --wait merged");
        let log = String::from_utf8(reader.join().unwrap()).unwrap();
        assert!(log.contains("absent2999.") && log.contains("unmounted and drained"));

        let mut daemon = start();
        sh("timeout -s KILL 20 tricklefs upgrade merged; timeout -s KILL 20 cat merged/file");
        if kernel_is_at_least(6, 9) {
            signal(pid_of(&status("merged")), "KILL");
            sh("timeout -s KILL 20 ls merged");
        }
        signal(daemon.id(), "TERM");
        eventually("it has exited", || daemon.try_wait().unwrap().is_some());
    });
}

#[test]
fn the_daemon_takes_no_limit_from_the_mounters_shell() {
    in_layers(Sandbox::new(), || {
        write("lower/big", pattern(MIB));
        let limits = || {
            let table = read(format!("/proc/{}/limits", pid_of(&status("merged"))));
            table.lines().filter(|line| !line.contains("open files")).collect::<Vec<_>>().join("\n")
        };
        mount_with("");
        let usual = limits();
        ok("unmount --wait merged");
        sh(&format!(
            "ulimit -S -f 8; ulimit -S -t 5; ulimit -S -v 900000; ulimit -S -d 900000
            ulimit -S -p 5000; ulimit -S -s 1024; tricklefs -o {LAYERS} merged"
        ));
        append("merged/big", "more");
        assert_eq!(
            (limits(), &status("merged")["restartable"]),
            (usual, &kernel_is_at_least(6, 9).into())
        );
    });
}
