//! Real container engines with tricklefs as their mount program. No registry and no network are used.

mod apptainer;
mod buildkit;
mod containerd;
mod docker;
pub mod podman;

use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::harness::*;

/// What a container does to the image.
const CHANGES: &str = "cd /data; echo more >>edited; rm deleted; chmod 4711 chmodded; chown 123:456 owned
    rm -r replaced; mkdir replaced; echo new >replaced/new; mv moved arrived; ln edited alias; mkfifo -m 644 fifo";

/// Prints all that `CHANGES` touches.
const REPORT: &str = "cd /data; find . ! -type d | sort | xargs stat -c '%n %a %u:%g %h %s'; cat alias arrived/inner";

const CHANGED: &str = "\
./alias 644 0:0 2 9
./arrived/inner 644 0:0 1 4
./chmodded 4711 0:0 1 0
./edited 644 0:0 2 9
./fifo 644 0:0 1 0
./owned 644 123:456 1 0
./replaced/new 644 0:0 1 4
old
more
old
";

/// Prints the root's filesystem type.
const ROOT_TYPE: &str = r#"awk '$2 == "/" { print $3 }' /proc/mounts"#;

/// Packs a root filesystem with a static busybox, and returns the archive.
pub fn image_archive(directory: &Path) -> PathBuf {
    let (root, archive, busybox) =
        (directory.join("image"), directory.join("image.tar"), require_tool("busybox"));
    let data =
        ["edited=old\n", "deleted=", "chmodded=", "owned=", "replaced/old=", "moved/inner=old\n"];
    populate(root.join("data"), &data);
    let applets = succeed(Command::new(&busybox).arg("--list"));
    let links: Vec<String> = applets
        .lines()
        .filter(|name| *name != "busybox")
        .map(|name| format!("{name}->busybox"))
        .collect();
    populate(root.join("bin"), &links);
    std::fs::copy(busybox, root.join("bin/busybox")).unwrap();
    succeed(
        Command::new("tar")
            .args(["--owner=0", "--group=0", "-cf"])
            .arg(&archive)
            .arg("-C")
            .arg(root)
            .arg("."),
    );
    archive
}

/// An engine's daemon, which is stopped on drop so that it removes what it has made.
struct Service(Child);

impl Service {
    fn start(command: &mut Command) -> Self {
        Self(command.spawn().unwrap())
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        kill_process(Pid::from_child(&self.0), Signal::TERM).unwrap();
        self.0.wait().unwrap();
    }
}

/// Runs a daemon as `TESTER` under rootlesskit, and gives that user `directory`.
fn rootless(daemon: &str, directory: &Path) -> Command {
    require_tool("newuidmap");
    // Copying /run up instead would put a symlink on the way to `directory`, which runc refuses.
    populate("/run", &["docker/", "containerd/"]);
    for owned in [directory, "/run/docker".as_ref(), "/run/containerd".as_ref()] {
        std::os::unix::fs::chown(owned, Some(TESTER), Some(TESTER)).unwrap();
    }
    let mut command = User::Ordinary.command(require_tool("rootlesskit"));
    command.args(["--copy-up=/etc", "--propagation=rslave"]);
    command.arg(require_tool(daemon)).env_remove("XDG_CONFIG_HOME");
    command
}

/// The live mount that is `wanted`, from the list of `status`.
fn listed_mount(wanted: impl Fn(&Value) -> bool) -> Value {
    let mounts: Vec<Value> =
        serde_json::from_str(&succeed(tricklefs().args(["status", "--json"]))).unwrap();
    let found = mounts.iter().find(|mount| mount["state"] == "mounted" && wanted(mount));
    found.unwrap_or_else(|| panic!("{mounts:#?}")).clone()
}
