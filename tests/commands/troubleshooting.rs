//! Finding out what a mount is doing: its requests in flight, and its log.

use rustix::process::Signal;

use super::*;

#[test]
fn status_tells_the_request_that_is_stuck() {
    Sandbox::new().option("max_size=8M").run(|f| {
        let mut disk = f.sibling("disk");
        disk.lower(&["dir/"]);
        disk.mount();
        f.lowers.push(disk.mountpoint.clone());
        f.mount();
        assert!(stat("dir").is_dir() && f.status()["oldest_request"].is_null());
        disk.stop_server();
        let mut cat = Command::new("cat").arg("dir/a\x1bb").stderr(Stdio::null()).spawn().unwrap();
        eventually("a second has passed", || {
            f.status()["oldest_request"]["age_ms"].as_u64() > Some(1000)
        });

        let (status, pid) = (f.status(), cat.id());
        let expected = serde_json::json!(["lookup", "/dir/a\x1bb", "cat", pid]);
        assert_eq!(
            Value::from_iter(
                ["kind", "path", "command", "pid"].map(|it| status["oldest_request"][it].clone())
            ),
            expected
        );
        assert_eq!(status["in_flight"], 1);
        let of_mount = |flags| ok(&format!("status {flags} {}", f.mountpoint.display()));
        let (text, page) = (of_mount(""), of_mount("--prometheus"));
        let heading = text.lines().next().unwrap();
        assert!(
            heading.contains("lookup of /dir/a")
                && heading.contains(&format!("by cat (pid {pid}), for")),
            "{text}"
        );
        assert!(page.contains(&format!(r#"caller="cat",caller_pid="{pid}"}} 1"#)), "{page}");
        assert!(!text.contains('\x1b') && !page.contains('\x1b'));
        disk.signal_server(Signal::CONT);
        cat.wait().unwrap();
        eventually("nothing is in flight", || f.status()["in_flight"] == 0);
    });
}

/// The log and the count of the cap are both on the disk that hangs.
#[test]
fn status_and_tune_answer_while_the_upper_hangs() {
    Sandbox::new().timeout(30).run(|f| {
        let mut disk = f.sibling("disk");
        disk.lower(&[]);
        disk.mount();
        f.move_upper_to(&disk.mountpoint);
        f.lower(&[]);
        f.option(&format!("max_size=8M,log_file={}/log", disk.mountpoint.display()));
        f.mount();
        let of_mount =
            |verb: &str, rest: &str| ok(&format!("{verb} {} {rest}", f.mountpoint.display()));
        of_mount("refresh", "");
        std::env::set_current_dir(&f.root).unwrap();
        disk.stop_server();
        let status = f.status();
        assert_eq!((&status["state"], &status["upper_bytes"]), (&"mounted".into(), &Value::Null));
        // When this client leaves, a thread gets stuck in the log.
        of_mount("tune", "debug");
        std::thread::sleep(time_limit(1) / 20);
        of_mount("tune", "debug=off log_file=off");
        disk.signal_server(Signal::CONT);
        eventually("the upper is counted", || f.status()["upper_bytes"].is_u64());
    });
}

#[test]
fn tune_switches_the_log_and_a_restart_keeps_that() {
    Sandbox::new().run(|f| {
        f.require(Ability::Resend);
        let [first, second] = ["first", "second"].map(|name| f.root.join(name));
        f.lower(&[]);
        f.option(&format!("log_file={}", first.display()));
        f.mount();
        let is_logged = |log: &PathBuf, name: &str| {
            assert_missing(name);
            read(log).contains(name)
        };
        assert!(!is_logged(&first, "quiet"));
        assert!(ok("tune . debug").contains(",debug,log_file=") && is_logged(&first, "loud"));
        refused(&mut command("tune . log_file=inside"), 1, "inside the mount");
        assert_missing("inside");
        std::os::unix::fs::symlink("merged/target", "../link").unwrap();
        refused(&mut command("tune . log_file=../link"), 1, "inside the mount");
        refused(&mut command("tune . debug=loud"), 2, "debug");

        ok("tune . log_file=../second");
        f.kill_server();
        assert!(read(&second).contains("starting another") && is_logged(&second, "restarted"));
        f.upgrade();
        assert!(is_logged(&second, "upgraded") && !is_logged(&first, "old"));
        ok("tune . debug=off");
        assert!(!is_logged(&second, "hushed"));
        ok("tune . log_file=off");
        let before = read(&second);
        f.kill_server();
        assert_eq!((read(&second), &f.status()["log_file"]), (before, &Value::Null));
    });
}

/// Some servers never answer. The test's own `std::fs::metadata` would ask too, so it uses a shell.
#[test]
fn no_server_is_asked_for_a_time_of_birth() {
    in_layers(Sandbox::new().user(User::Root), || {
        populate(".", &["served/", "local/nested/", "overlay/", "empty/", "lower/dir/deep=1"]);
        ok("-o lowerdir=lower,debug,log_file=log served");
        sh(
            "mount --bind served local/nested; mount -t overlay -o lowerdir=served:empty none overlay",
        );
        for (lower, dir) in
            [("served", "merged"), ("overlay", "merged"), ("local", "merged/nested")]
        {
            sh(&format!(
                "tricklefs mount --lower {lower} --upper {lower}.upper merged
                ls -lR merged; stat -c %w {dir}/file; echo >>{dir}/file; rm -r {dir}/dir
                tricklefs diff --patch merged; tricklefs unmount --wait merged
                tricklefs diff --patch --lower {lower} --upper {lower}.upper"
            ));
        }
        assert!(!read("log").contains("STATX"));
        stat("served/file");
        assert!(read("log").contains("STATX"), "the log would not have told");
    });
}
