//! status, sync, tune, refresh and `unmount --wait`, and the socket behind them.

use std::io::Write;
use std::os::unix::net::UnixStream;

use super::*;

#[test]
fn status_shows_the_backlog_in_every_format() {
    in_layers(Sandbox::new(), || {
        assert_eq!(states(), [""; 0]);
        let daemon = mount_with("flush_age=1h");
        write("merged/new", vec![7; 1 << 20]);
        let (now, path) = (status("merged"), absolute("merged").display().to_string());
        assert_eq!(now["dirty_bytes"], 1 << 20);
        assert_eq!(
            (&now["mountpoint"], &now["requests"]["create"]),
            (&path.clone().into(), &1.into())
        );
        assert!(ok("status merged").starts_with(&format!("{path}: mounted\n")));
        for (words, internal) in [("status merged", "whiteouts"), ("status", "COPY-UPS")] {
            assert!(!ok(words).contains(internal) && ok(&format!("{words} -v")).contains(internal));
        }
        let table = ok("status");
        let row: Vec<_> = table.lines().nth(1).unwrap().split_whitespace().take(4).collect();
        assert_eq!(row, ["mounted", &daemon.to_string(), "1.0", "MiB"]);
        let series = format!("tricklefs_dirty_bytes{{mountpoint=\"{path}\",id=");
        let page = ok("status --prometheus");
        assert!(
            page.lines().any(|it| it.starts_with(&series) && it.ends_with("} 1048576")),
            "{page}"
        );
    });
}

#[test]
fn a_draining_daemon_can_be_seen_tuned_and_waited_for() {
    in_layers(Sandbox::new(), || {
        let daemon = mount_with_backlog();
        refused(&mut command("sync --timeout 200ms merged"), 3, "left");
        refused(&mut command("unmount --wait --timeout 0 merged"), 3, "left");
        remove("merged");
        assert_eq!(status("merged")["state"], "draining");
        refused(&mut command("tune merged flush_rate=fast"), 2, "flush_rate");
        refused(&mut command("tune merged volatile"), 2, "cannot tune volatile");
        let budget = ok("tune merged flush_rate=8M,flush_iops=900 --max-dirty 1g");
        assert!(budget.contains("flush_rate=8M") && budget.contains("max_dirty=1G"), "{budget}");
        ok("unmount --wait merged");
        wait_for_exit(daemon);
        assert_eq!(sockets(), [""; 0]);
    });
}

#[test]
fn a_new_mount_is_told_from_its_draining_predecessor() {
    in_layers(Sandbox::new(), || {
        let old = mount_with_backlog();
        ok("unmount merged");
        let new = mount_with("");
        assert_ne!(new, old);
        assert_eq!(states(), ["draining", "mounted"]);
        signal(old, "TERM");
        wait_for_exit(old);
        assert_eq!(pid_of(&status("merged")), new);
    });
}

#[test]
fn namespaces_may_use_one_long_path() {
    in_layers(Sandbox::new(), || {
        let path = vec!["d".repeat(200); 10].join("/");
        mkdir(&path);
        let script = format!("tricklefs -o lowerdir=lower {path}; tricklefs status --json {path}");
        let outer: Value = serde_json::from_str(&sh(&script)).unwrap();
        let inner = succeed(Command::new("unshare").args(["--mount", "sh", "-ec", &script]));
        assert_ne!(pid_of(&serde_json::from_str(&inner).unwrap()), pid_of(&outer));
        assert_eq!(pid_of(&status(&path)), pid_of(&outer));
    });
}

#[test]
fn dead_and_stopped_daemons_hang_no_command() {
    for user in [User::AnyRoot, User::Ordinary] {
        in_layers(Sandbox::new().user(user), || {
            let daemon = mount_with("timeout=0");
            signal(daemon, "STOP");
            assert_eq!(status("merged/")["state"], "unresponsive");
            refused(&mut command("sync --timeout 1s merged"), 3, "does not answer");
            kill_daemon(daemon);
            assert_eq!(states(), ["dead"]);
            refused(&mut command("sync merged"), 1, "dead");
            refused(&mut command(&format!("-o {LAYERS} merged")), 1, "tricklefs unmount merged");
            refused(&mut command("unmount --wait merged/"), 1, "may not be durable");
            assert!(!is_mounted(absolute("merged")));
            assert_eq!(sockets(), [""; 0]);
        });
    }
}

#[test]
fn only_the_owner_and_root_get_in() {
    in_layers(Sandbox::new().user(User::Root), || {
        mount_with("");
        let tester = || User::Ordinary.command(BINARY);
        refused(tester().args(["sync", "merged"]), 1, "only its owner and root");
        ok("unmount --wait merged");

        // The daemon of a rootless engine, seen from outside its namespaces.
        let engine = Namespace::start(User::SingleId.command("sh"), "-o lowerdir=lower merged");
        assert_eq!(states(), ["mounted"]);
        assert!(succeed(tester().arg("status")).contains("\nmounted"));
        let socket = socket();
        fails(Errno::ACCESS, as_user(TESTER + 1, &[], || UnixStream::connect(socket)));
        engine.end();
    });
}

#[test]
fn the_socket_cannot_be_reached_through_the_mount() {
    in_layers(Sandbox::new(), || {
        ok("-o lowerdir=/run merged");
        UnixStream::connect(socket()).unwrap();
        let through = socket().replacen("/run", "merged", 1);
        stat(&through);
        fails(Errno::CONNREFUSED, UnixStream::connect(through));
    });
}

#[test]
fn a_confused_client_does_no_harm() {
    in_layers(Sandbox::new(), || {
        let daemon = mount_with("");
        let _clients = [&b""[..], b"\0\0\0\x02{}", b"GET / HTTP/1.0\r\n", b"\0\0"].map(|bytes| {
            let mut client = UnixStream::connect(socket()).unwrap();
            client.write_all(bytes).unwrap();
            client
        });
        assert_eq!(pid_of(&status("merged")), daemon);
    });
}

#[test]
fn a_mount_succeeds_where_no_socket_can_be_made() {
    in_layers(Sandbox::new(), || {
        // The first place is not private, and the others are not writable.
        mkdir("/run/tricklefs");
        list("/run/user").iter().for_each(|uid| mkdir(format!("/run/user/{uid}/tricklefs")));
        sh("mount -t tmpfs -o ro none /tmp; mount -t tmpfs -o ro none /dev/shm");
        ok(&format!("-o {LAYERS} merged"));
        append("merged/file", "!");
        assert_eq!(states(), ["unreachable"]);
        refused(&mut command("unmount --wait merged"), 1, "not unmounted");
        ok("unmount merged");
        assert_eq!(read("upper/file"), "old!");
    });
}

#[test]
fn refresh_takes_a_path_in_each_form() {
    in_layers(Sandbox::new(), || {
        mount_with("");
        let forms = [
            "".into(),
            "/".into(),
            absolute("merged"),
            absolute("lower"),
            "merged".into(),
            "lower".into(),
            "way/lower".into(),
            absolute("way").join("merged"),
            "upper/../lower".into(),
            "itself".into(),
        ];
        populate(".", &["way->.", "lower/itself->."]);
        for (number, start) in forms.iter().enumerate() {
            let name = format!("added{number}");
            assert_missing(format!("merged/{name}"));
            write(format!("lower/{name}"), "new");
            succeed(command("refresh merged").arg(start.join(&name)));
            assert_eq!(read(format!("merged/{name}")), "new", "{start:?}");
        }
        refused(&mut command("refresh merged ../lower"), 1, "..");
    });
}

#[test]
fn a_stopped_daemons_mount_can_be_unmounted() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        f.mount();
        std::env::set_current_dir(&f.root).unwrap();
        f.signal_daemon(rustix::process::Signal::STOP);
        succeed(command("unmount").arg(&f.mountpoint));
        assert!(!is_mounted(&f.mountpoint));
        f.signal_daemon(rustix::process::Signal::CONT);
        wait_for_exit(f.daemon());
    });
}

#[test]
fn a_terminal_gets_progress_and_colour_and_a_pipe_neither() {
    in_layers(Sandbox::new(), || {
        require_tool("script");
        mount_with_backlog();
        let on_terminal = |line: &str| sh(&format!("TERM=xterm script -qc '{line}' /dev/null"));
        assert!(on_terminal("tricklefs sync --timeout 1s merged").contains("---] "));
        assert!(on_terminal("tricklefs status").contains('\x1b'));
        assert!(!on_terminal("NO_COLOR=1 tricklefs status").contains('\x1b'));
        assert!(!ok("status").contains('\x1b'));
        let watch = "(tricklefs status --watch --interval 10ms --json merged | head -n 3) 2>&1";
        let lines = sh(watch);
        assert_eq!(lines.lines().map(|line| &line[..1]).collect::<String>(), "{{{", "{lines}");
    });
}

#[test]
fn refresh_shows_a_new_size_under_the_writeback_cache() {
    Sandbox::new().option("writeback=1").run(|f| {
        let lower = f.lower(&["file=old"]);
        f.mount();
        assert_eq!(read("file"), "old");
        f.allow_lower_changes();
        write(lower.join("file"), "new and longer");
        succeed(tricklefs().arg("refresh").arg(&f.mountpoint));
        assert_eq!(read("file"), "new and longer");
    });
}
