//! A private dockerd, whose `fuse-overlayfs` storage driver finds tricklefs under that name.

use std::process::Command;

use super::{CHANGED, CHANGES, REPORT, ROOT_TYPE, image_archive};
use crate::harness::*;

const SOCKET: &str = "unix:///run/private-docker.sock";

#[test]
#[ignore = "needs dockerd, containerd and docker, which CI does not install"]
fn docker_imports_runs_and_commits() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        populate("/run/bin", &["fuse-overlayfs->tricklefs"]);
        // Left to themselves, containerd creates a directory in /opt and dockerd raises kernel limits.
        mount_tmpfs("/opt", "mode=755");
        sh("mount --bind -o ro /proc/sys/kernel /proc/sys/kernel");
        let configuration = serde_json::json!({
            "storage-driver": "fuse-overlayfs",
            "hosts": [SOCKET],
            "data-root": f.root.join("data"),
            "deprecated-key-path": f.root.join("key.json"),
            "cgroup-parent": ".",
            "bridge": "none",
            "iptables": false,
            "ip-forward": false,
            "ip-masq": false,
        });
        write(f.root.join("daemon.json"), configuration.to_string());
        let mut dockerd = Command::new(require_tool("dockerd"))
            .arg("--config-file")
            .arg(f.root.join("daemon.json"))
            .spawn()
            .unwrap();
        let client = || {
            let mut command = Command::new(require_tool("docker"));
            command.args(["--host", SOCKET, "--config"]).arg(f.root.join("client"));
            command
        };
        eventually("dockerd answers", || {
            client().arg("version").output().unwrap().status.success()
        });
        let docker = |arguments: &[&str]| succeed(client().args(arguments));
        let run = |flag, image, script| {
            docker(&[
                "run",
                "--network=none",
                "--pull=never",
                flag,
                image,
                "/bin/sh",
                "-ec",
                script,
            ])
        };

        docker(&["import", image_archive(&f.root).to_str().unwrap(), "base"]);
        assert_eq!(run("--rm", "base", ROOT_TYPE), "fuse.tricklefs\n");
        run("--name=box", "base", CHANGES);
        docker(&["commit", "box", "committed"]);
        assert_eq!(run("--rm", "committed", REPORT), CHANGED);
        docker(&["rm", "box"]);

        rustix::process::kill_process(
            rustix::process::Pid::from_child(&dockerd),
            rustix::process::Signal::TERM,
        )
        .unwrap();
        assert!(dockerd.wait().unwrap().success());
    });
}
