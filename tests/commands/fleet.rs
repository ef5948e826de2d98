//! Many mounts at once, in this namespace and in others.

use std::collections::HashSet;

use super::*;

fn other_namespace(arguments: &str) -> Namespace {
    let mut shell = Command::new("unshare");
    shell.args(["--mount", "sh"]);
    Namespace::start(shell, arguments)
}

fn series(page: &str) -> Vec<&str> {
    let samples = page.lines().filter(|line| !line.starts_with('#'));
    samples.map(|line| line.rsplit_once(' ').unwrap().0).collect()
}

#[test]
fn every_command_reaches_another_namespace_by_the_listed_name() {
    in_layers(Sandbox::new(), || {
        let engine = other_namespace(&format!("-o {LAYERS} merged; echo new >merged/new"));
        let name = status("")[0]["mountpoint"].as_str().unwrap().to_owned();
        assert!(ok(&format!("tune {name} flush_rate=8M")).contains("flush_rate=8M"));
        ok(&format!("sync {name}"));
        assert_eq!(status(&name)["dirty_bytes"], 0);
        ok(&format!("refresh {name}"));
        assert_eq!(ok(&format!("diff {name}")), "A /new\n");

        let mut neighbour = Command::new("unshare");
        refused(neighbour.args(["--mount", BINARY, "unmount", &name]), 1, "not mounted here");
        let twin = other_namespace("-o lowerdir=lower merged");
        refused(&mut command(&format!("unmount {name}")), 1, "2 mounts");
        assert_eq!(ok(&format!("tune {name}")).lines().count(), 2);
        twin.end();
        eventually("one is left", || states() == ["mounted"]);
        ok(&format!("unmount --wait {name}"));
        assert_eq!(states(), [""; 0]);
        engine.end();
    });
}

#[test]
fn a_dead_mount_of_another_namespace_is_listed_until_it_is_gone() {
    in_layers(Sandbox::new(), || {
        let engine = other_namespace(&format!("-o {LAYERS} merged"));
        kill_daemon(pid_of(&status("")[0]));
        for _ in 0..2 {
            assert_eq!(states(), ["dead"]);
        }
        assert_eq!(status("merged")["mountpoint"], absolute("merged").to_str().unwrap());
        refused(&mut command("sync merged"), 1, "dead");
        engine.end();
        assert_eq!(states(), [""; 0]);
        assert_eq!(sockets(), [""; 0]);
    });
}

#[test]
fn all_means_every_mount_and_a_dead_one_is_a_failure() {
    in_layers(Sandbox::new(), || {
        populate(".", &["u/", "w/", "other/"]);
        mount_with_backlog();
        let engine = other_namespace(
            "-o lowerdir=lower,upperdir=u,workdir=w,flush_age=1h other; echo new >other/new",
        );
        refused(&mut command("sync --all --timeout 300ms"), 3, "merged: timed out");
        let budgets = ok("tune --all flush_rate=off,flush_iops=9000 max_dirty=1G");
        for line in budgets.lines() {
            assert!(line.contains("=off,flush_iops=9000") && line.ends_with("=1G"), "{budgets}");
        }
        assert!(budgets.contains("/merged: ") && budgets.contains("/other: "), "{budgets}");
        kill_daemon(pid_of(&status("other")));
        refused(&mut command("sync --all"), 1, "other is dead");
        assert_eq!(status("merged")["dirty_bytes"], 0);
        engine.end();
    });
}

#[test]
fn stopped_daemons_are_waited_for_together() {
    in_layers(Sandbox::new(), || {
        let strace = require_tool("strace");
        let mount = |number: u32| {
            mkdir(number.to_string());
            ok(&format!("-o lowerdir=lower {number}"));
            pid_of(&status(&number.to_string()))
        };
        let stopped: Vec<_> = (0..4).map(mount).collect();
        stopped.iter().for_each(|&daemon| signal(daemon, "STOP"));
        mount_with("");
        let traced = ["-f", "-o", "calls", "-e", "trace=connect,close,statfs", BINARY, "status"];
        let table = succeed(Command::new(strace).args(traced));
        assert_eq!(table.matches("unresponsive").count(), 4, "{table}");
        for daemon in &stopped {
            assert!(table.split_whitespace().any(|word| word == daemon.to_string()), "{table}");
        }
        assert_eq!(table.matches("mounted").count(), 1, "{table}");
        // All five connections are open at once, and no mount is asked a second time.
        let calls = read("calls");
        let connects = calls.lines().skip_while(|line| !line.contains("connect(")).take(5);
        assert_eq!(connects.filter(|line| line.contains("connect(")).count(), 5, "{calls}");
        let probed = format!("statfs(\"{}", absolute(".").display());
        assert!(!calls.contains(&probed), "{calls}");
        stopped.iter().for_each(|&daemon| signal(daemon, "CONT"));
    });
}

#[test]
fn mounts_with_one_name_repeat_no_series() {
    in_layers(Sandbox::new().user(User::Root), || {
        mount_with("flush_rat=1");
        let covered = [mount_with(""), mount_with("")];
        mount_with("");
        covered.into_iter().for_each(kill_daemon);
        // From a PID namespace of its own, an exporter sees no pids.
        let page = sh("unshare --pid --fork tricklefs status --prometheus");
        let series = series(&page);
        assert_eq!(series.iter().collect::<HashSet<_>>().len(), series.len(), "{page}");
        for state in ["dead", "mounted"] {
            assert_eq!(page.matches(&format!("state=\"{state}\"")).count(), 2, "{page}");
        }
    });
}

#[test]
fn status_names_the_container() {
    in_layers(Sandbox::new(), || {
        let listed = r#"[{"id":"c0","layer":"other"},{"id":"c1","layer":"top","names":["web"]}]"#;
        let mounts = [
            ("podman/overlay/top/merged", "c1", "web"),
            ("docker/fuse-overlayfs/top/merged", "c2", "db"),
            ("state/io.containerd.runtime.v2.task/default/c3/rootfs", "c3", "c3"),
        ];
        let files = [
            &format!("podman/overlay-containers/containers.json={listed}"),
            "docker/image/fuse-overlayfs/layerdb/mounts/c2/mount-id=top",
            r#"docker/containers/c2/config.v2.json={"Name":"/db"}"#,
        ];
        populate(".", &files);
        for (path, id, name) in mounts {
            std::fs::create_dir_all(path).unwrap();
            ok(&format!("-o lowerdir=lower {path}"));
            assert_eq!(status(path)["container"]["id"], id);
            assert!(ok("status").contains(&format!(" {name}  {}", absolute(path).display())));
            assert!(ok("status --prometheus").contains(&format!("container_id=\"{id}\"")));
            assert_eq!([pid_of(&status(name)), pid_of(&status(id))], [pid_of(&status(path)); 2]);
            kill_daemon(pid_of(&status(path)));
            assert_eq!(status(name)["container"]["id"], id);
        }
    });
}

#[test]
fn every_command_takes_a_containers_name_or_id() {
    in_layers(Sandbox::new(), || {
        let id = "0123456789abcdef".repeat(4);
        let list = |store: &str, id: &str| {
            let listed = format!(r#"[{{"id":"{id}","layer":"top","names":["web"]}}]"#);
            populate(
                store,
                &["overlay/top/merged/", &format!("overlay-containers/containers.json={listed}")],
            );
        };
        list("one", &id);
        let script =
            format!("-o {LAYERS} one/overlay/top/merged; echo >one/overlay/top/merged/new");
        let engine = other_namespace(&script);
        mkdir("web");
        refused(&mut command("unmount web"), 1, "`tricklefs status` lists");
        remove("web");
        for word in ["web", &id, &id[..12]] {
            for verb in ["sync", "refresh", "tune", "status"] {
                ok(&format!("{verb} {word}"));
            }
            assert_eq!(ok(&format!("diff {word}")), "A /new\n");
        }
        ok("upgrade web");
        refused(&mut command("sync 0123"), 1, "`tricklefs status` lists");

        list("two", "other");
        ok("-o lowerdir=lower two/overlay/top/merged");
        refused(&mut command("unmount web"), 1, "2 containers are called web");
        ok("unmount --wait other");
        ok("unmount --wait web");
        assert_eq!(states(), [""; 0]);
        engine.end();
    });
}

#[test]
fn a_restart_changes_no_label() {
    Sandbox::new().run(|f| {
        f.require(Ability::Resend);
        f.lower(&[]);
        f.mount();
        let before = ok("status --prometheus");
        f.kill_server();
        let after = ok("status --prometheus");
        assert_eq!(series(&before), series(&after));
        let pid = after.lines().find(|line| line.starts_with("tricklefs_server_pid{")).unwrap();
        assert!(pid.ends_with(&format!(" {}", f.daemon())), "{pid}");
    });
}

#[test]
fn the_metrics_have_the_bytes_moved_and_the_time_of_held_writes() {
    in_layers(Sandbox::new(), || {
        mount_with("flush_rate=4M,max_dirty=1M");
        assert_eq!(read("merged/file"), "old");
        write("merged/new", vec![7; 3 << 20]);
        let page = ok("status --prometheus");
        let value = |name: &str, label: &str| -> f64 {
            let is_it = |line: &&str| {
                line.starts_with(&format!("tricklefs_{name}{{")) && line.contains(label)
            };
            page.lines().find(is_it).expect(name).rsplit_once(' ').unwrap().1.parse().unwrap()
        };
        assert_eq!(value("read_bytes_total", ""), 3.0);
        assert_eq!(value("written_bytes_total", ""), f64::from(3 << 20));
        let within = |bound| value("request_duration_seconds_bucket", &format!("le=\"{bound}\""));
        assert_eq!(within("+Inf"), value("request_duration_seconds_count", ""));
        assert!(within("0.03") < within("+Inf"), "no write was seen to wait: {page}");
        assert!(value("request_duration_seconds_sum", "") > 0.03);
        let status = ok("status --verbose merged");
        assert!(status.contains("99% within"), "{status}");
    });
}
