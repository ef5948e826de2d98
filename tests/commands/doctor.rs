//! `tricklefs doctor`, on machines that are made to lack things.

use std::path::Path;

use serde_json::Value;

use crate::harness::*;

struct Report {
    healthy: bool,
    findings: Vec<Value>,
}

impl Report {
    fn of(dir: impl AsRef<Path>) -> Self {
        let output = tricklefs().args(["doctor", "--json"]).arg(dir.as_ref()).output().unwrap();
        eprintln!(
            "{}{}",
            String::from_utf8_lossy(&output.stdout),
            String::from_utf8_lossy(&output.stderr)
        );
        let json: Value = serde_json::from_slice(&output.stdout).unwrap();
        let findings =
            ["machine", "storage"].map(|part| json[part].as_array().unwrap().clone()).concat();
        assert!(findings.iter().all(|it| (it["verdict"] == "ok") == it["remedy"].is_null()));
        assert_eq!(list(std::env::temp_dir()), [""; 0]);
        Self { healthy: output.status.success(), findings }
    }

    #[track_caller]
    fn expect(&self, check: &str, verdict: &str, words: &str) {
        let finding = self.findings.iter().find(|finding| finding["check"] == check).unwrap();
        assert!(finding["verdict"] == verdict && finding.to_string().contains(words), "{finding}");
    }
}

#[test]
fn a_working_machine_is_healthy_and_nothing_is_left() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        let report = Report::of(&f.upper);
        assert!(report.healthy);
        for check in ["/dev/fuse", "mount", "run", "whiteouts", "xattrs", "RENAME_WHITEOUT"] {
            report.expect(check, "ok", "");
        }
        report.expect("filesystem", "ok", "ext4");
        report.expect("ordering", "ok", "");
        report.expect("syncfs in run", "ok", "");
        report.expect("syncfs", if kernel_is_at_least(7, 4) { "ok" } else { "limit" }, "barrier");
        report.expect("reflink", "limit", "XFS");
        assert_eq!(list(&f.upper), [""; 0]);
        assert!(
            succeed(tricklefs().arg("doctor").arg(&f.upper))
                .contains("remedy: for instant copy-ups")
        );
    });
}

#[test]
fn a_disk_without_a_journal_and_a_request_timeout_are_limits() {
    Sandbox::new().user(User::Root).run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        require_tool("mkfs.ext4");
        sh("mkdir disk; mkfs.ext4 -q -O ^has_journal image 16M; mount -o loop image disk
            mount -t tmpfs none /proc/sys/fs; mkdir /proc/sys/fs/fuse");
        write("/proc/sys/fs/fuse/default_request_timeout", "0\n");
        write("/proc/sys/fs/fuse/max_request_timeout", "30\n");
        let report = Report::of("disk");
        assert!(report.healthy);
        report.expect("ordering", "limit", "no journal");
        report.expect("request timeout", "limit", "\"fs.fuse.max_request_timeout is 30 s");
    });
}

#[test]
fn an_ordinary_user_learns_what_they_lack() {
    Sandbox::new().user(User::Ordinary).run(|f| {
        require_tool("newuidmap");
        let report = Report::of(&f.upper);
        report.expect("subordinate ids", "ok", "65536 uids");
        report.expect("mount", "ok", "");
        report.expect("passthrough", "limit", "real root");
        let closed = Report::of("/run/etc");
        closed.expect("filesystem", "problem", "Permission denied");
        assert!(report.healthy && !closed.healthy);
    });
    Sandbox::new().user(User::OrdinaryWithoutSubordinateIds).run(|f| {
        let report = Report::of(&f.upper);
        report.expect("subordinate ids", "limit", "usermod");
        report.expect("run", "ok", "");
    });
}

#[test]
fn a_missing_device_is_a_problem_and_missing_xattrs_a_limit() {
    Sandbox::new().storage(Storage::Ramfs).run(|f| {
        bind("/dev/null", "/dev/fuse");
        let report = Report::of(&f.upper);
        assert!(!report.healthy);
        report.expect("/dev/fuse", "problem", "--device /dev/fuse");
        report.expect("xattrs", "limit", "EXDEV");
    });
}

#[test]
fn the_trial_mounts_are_where_ubuntu_allows_them() {
    Sandbox::new().run(|_| {
        require_tool("strace");
        mount_tmpfs("/var/tmp", "mode=1777");
        let entries = || [list("/tmp"), list("/var/tmp")];
        let before = entries();
        sh("env -u TMPDIR strace -f -o /run/calls -e trace=mount,move_mount tricklefs doctor");
        let calls = read("/run/calls");
        let is_trial = |it: &&str| it.contains("fuse.tricklefs") || it.contains("move_mount(");
        let trials: Vec<_> = calls.lines().filter(is_trial).collect();
        assert!(!trials.is_empty() && trials.iter().all(|it| it.contains(" \"/tmp/")), "{calls}");
        assert_eq!(entries(), before);
    });
}
