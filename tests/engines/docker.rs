//! A private dockerd, whose `fuse-overlayfs` storage driver finds tricklefs under that name.

use std::process::Command;

use super::{CHANGED, CHANGES, REPORT, ROOT_TYPE, Service, image_archive, listed_mount, rootless};
use crate::harness::*;

const SOCKET: &str = "unix:///run/user/61000/private-docker.sock";

#[test]
#[ignore = "needs dockerd, containerd and docker, which CI does not install"]
fn docker_imports_runs_and_commits() {
    imports_runs_and_commits(User::Root);
}

#[test]
#[ignore = "needs rootlesskit, dockerd, containerd and docker, which CI does not install"]
fn rootless_docker_does_too() {
    imports_runs_and_commits(User::Ordinary);
}

fn imports_runs_and_commits(user: User) {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).run(|f| {
        populate("/run/bin", &["fuse-overlayfs->tricklefs"]);
        // Left to themselves, containerd creates a directory in /opt and dockerd raises kernel limits.
        mount_tmpfs("/opt", "mode=755");
        // A rootless one cannot, and could not mount its containers' /proc while a part is covered.
        if user == User::Root {
            sh("mount --bind -o ro /proc/sys/kernel /proc/sys/kernel");
        }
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
        let mut dockerd = match user {
            User::Root => Command::new(require_tool("dockerd")),
            _ => rootless("dockerd", &f.root),
        };
        let home = if user == User::Root { "/run/config" } else { "/run/home/.config" };
        populate(home, &["tricklefs/config.toml=defaults.flush_rate = '24M'"]);
        let _dockerd = Service::start(dockerd.arg("--config-file").arg(f.root.join("daemon.json")));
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

        let base = image_archive(&f.root);
        docker(&["import", base.to_str().unwrap(), "base"]);
        assert_eq!(run("--rm", "base", ROOT_TYPE), "fuse.tricklefs\n");
        run("--name=box", "base", CHANGES);
        docker(&["commit", "box", "committed"]);
        assert_eq!(run("--rm", "committed", REPORT), CHANGED);
        docker(&["rm", "box"]);

        let (keep, saved) = (f.root.join("keep"), f.root.join("saved.tar"));
        let mut changing = tricklefs();
        changing.args(["run", "--keep"]).arg(&keep).arg("--image").arg(base);
        succeed(changing.args(["/bin/sh", "-ec", CHANGES]));
        succeed(tricklefs().args(["export", "--tag", "lab:2", "--output"]).args([&saved, &keep]));
        docker(&["load", "--input", saved.to_str().unwrap()]);
        assert_eq!(run("--rm", "lab:2", REPORT), CHANGED);

        let id = run("--detach", "base", "exec sleep 100");
        let mount = listed_mount(|mount| mount["container"]["id"] == id.trim());
        assert_eq!(mount["budget"]["flush_rate"], 24 << 20);
        succeed(tricklefs().args(["sync", mount["mountpoint"].as_str().unwrap()]));
        docker(&["rm", "--force", id.trim()]);
    });
}
