//! podman and buildah, as root and rootless.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::{CHANGED, CHANGES, REPORT, ROOT_TYPE, image_archive};
use crate::harness::*;

/// A private store that holds the image `base`.
pub struct Store {
    home: PathBuf,
    is_rootless: bool,
}

impl Store {
    fn new(f: &Fixture, mount_program: &Path) -> Self {
        let store = Self::configure(f);
        store.set_mount_program(mount_program);
        store.podman(&["import", image_archive(&store.home).to_str().unwrap(), "localhost/base"]);
        store
    }

    /// Fits the engine to a sandbox, and leaves its storage as it is.
    pub fn configure(f: &Fixture) -> Self {
        require_tool("podman");
        let store = Self { home: f.root.clone(), is_rootless: !f.can(Ability::RealRoot) };
        if !store.is_rootless {
            // Root's engine keeps caches here, wherever its store is.
            mount_tmpfs("/var/lib", "mode=755");
            mount_tmpfs("/var/cache", "mode=755");
        }
        let (runc, networks) = (require_tool("runc"), store.home.join("networks"));
        let engine = format!(
            "containers = {{ default_ulimits = [], default_sysctls = [], log_driver = 'k8s-file', netns = 'none', cgroups = 'no-conmon' }}
            network = {{ network_config_dir = {networks:?} }}
            [engine]
            cgroup_manager = 'cgroupfs'
            events_logger = 'none'
            runtime = 'runc'
            runtimes = {{ runc = [{runc:?}] }}"
        );
        write(store.settings(), engine);
        store
    }

    pub fn settings(&self) -> PathBuf {
        self.home.join("containers.conf")
    }

    /// Writes the configuration that docs/guides/engines.md gives.
    fn set_mount_program(&self, program: &Path) {
        let (graphroot, runroot) = (self.home.join("store"), self.home.join("run"));
        let storage = format!(
            "[storage]
            driver = 'overlay'
            graphroot = {graphroot:?}
            runroot = {runroot:?}
            [storage.options.overlay]
            mount_program = {program:?}"
        );
        write(self.home.join("storage.conf"), storage);
    }

    fn command(&self, engine: &str) -> Command {
        let mut command = Command::new(require_tool(engine));
        command.env("CONTAINERS_CONF", self.settings()).env("BUILDAH_ISOLATION", "chroot");
        command.env("CONTAINERS_STORAGE_CONF", self.home.join("storage.conf"));
        command
    }

    #[track_caller]
    fn podman(&self, arguments: &[&str]) -> String {
        succeed(self.command("podman").args(arguments))
    }

    #[track_caller]
    fn run(&self, flags: &[&str], image: &str, script: &str) -> String {
        let mut command = self.command("podman");
        command.args(["run", "--network=none", "--pull=never", "--cgroups=no-conmon"]).args(flags);
        if !self.is_rootless {
            // Nests the container's cgroup in ours, where the runtime removes it again.
            command.arg("--cgroup-parent=.");
        }
        succeed(command.arg(format!("localhost/{image}")).args(["/bin/sh", "-ec", script]))
    }

    /// Runs `CHANGES` in a container named `box`, which prints `REPORT` at each start.
    fn make_box(&self) {
        let script = format!("[ -e /data/fifo ] || {{ {CHANGES}; }}; {REPORT}");
        assert_eq!(self.run(&["--name=box"], "base", &script), CHANGED);
    }

    fn restart_box(&self) -> String {
        self.podman(&["container", "cleanup", "box"]);
        self.podman(&["start", "--attach", "box"])
    }

    fn assert_diff_of_box(&self) {
        let diff = self.podman(&["diff", "box"]);
        let mut changes: Vec<String> = diff
            .lines()
            .filter(|line| line.contains("/data/"))
            .map(|line| line.replace("/data/", ""))
            .collect();
        changes.sort();
        let added = "A alias, A arrived, A arrived/inner, A fifo, A replaced/new";
        let changed = "C chmodded, C edited, C owned, C replaced";
        assert_eq!(
            changes.join(", "),
            format!("{added}, {changed}, D deleted, D moved, D replaced/old")
        );
    }
}

fn a_containers_life(f: &mut Fixture) {
    let store = Store::new(f, Path::new(BINARY));
    assert_eq!(store.run(&["--rm"], "base", ROOT_TYPE), "fuse.tricklefs\n");
    store.make_box();
    assert_eq!(store.restart_box(), CHANGED);
    store.assert_diff_of_box();
    store.podman(&["commit", "box", "localhost/committed"]);
    assert_eq!(store.run(&["--rm"], "committed", REPORT), CHANGED);
    if store.is_rootless {
        assert_eq!(
            store.run(&["--rm", "--userns=keep-id", "--user=0:0"], "committed", REPORT),
            CHANGED
        );
    }

    let recipe = format!(
        "Containerfile=FROM localhost/base\nRUN {}\nRUN touch /built",
        CHANGES.replace('\n', ";")
    );
    populate(f.root.join("context"), &[recipe]);
    let build = ["build", "--layers", "--pull-never", "--tag=localhost/built"];
    succeed(store.command("buildah").args(build).arg(f.root.join("context")));
    assert_eq!(store.run(&["--rm"], "built", REPORT), CHANGED);

    store.podman(&["rm", "--all"]);
    store.podman(&["rmi", "--all", "--force"]);
    eventually("no daemon is left", || daemons().is_empty());
}

fn a_store_outlives_its_mount_program(f: &mut Fixture) {
    let peer = require_tool("fuse-overlayfs");
    let store = Store::new(f, &peer);
    assert_eq!(store.run(&["--rm"], "base", ROOT_TYPE), "fuse.fuse-overlayfs\n");
    store.make_box();
    store.podman(&["commit", "box", "localhost/committed"]);
    // Not always `CHANGED`: a commit under fuse-overlayfs 1.16 brings back `replaced/old`.
    let image = store.run(&["--rm"], "committed", REPORT);

    store.set_mount_program(Path::new(BINARY));
    assert_eq!(store.run(&["--rm"], "committed", ROOT_TYPE), "fuse.tricklefs\n");
    assert_eq!(store.run(&["--rm"], "committed", REPORT), image);
    assert_eq!(store.restart_box(), CHANGED);
    store.assert_diff_of_box();

    // And back, by the recipe in docs/guides/engines.md.
    store.podman(&["rm", "box"]);
    store.make_box();
    store.podman(&["container", "cleanup", "box"]);
    let layers = "lowerdir={{.GraphDriver.Data.LowerDir}},upperdir={{.GraphDriver.Data.UpperDir}},\
        workdir={{.GraphDriver.Data.WorkDir}}";
    let layers = store.podman(&["inspect", "--format", layers, "box"]);
    let flatten = [BINARY, "flatten", "-o", layers.trim()];
    let report = match store.is_rootless {
        true => succeed(store.command("podman").arg("unshare").args(flatten)),
        false => succeed(tricklefs().args(&flatten[1..])),
    };
    assert!(report.starts_with("1 renamed directory"), "{report}");
    store.set_mount_program(&peer);
    assert_eq!(store.restart_box(), CHANGED);
}

pub fn on_ext4(user: User) -> Sandbox {
    Sandbox::new().user(user).storage(Storage::Ext4).timeout(240)
}

#[test]
fn root_runs_commits_and_builds() {
    on_ext4(User::Root).run(a_containers_life);
}

#[test]
fn a_user_runs_commits_and_builds() {
    on_ext4(User::Ordinary).run(a_containers_life);
}

#[test]
fn a_container_stops_at_its_cap_while_its_neighbour_goes_on() {
    on_ext4(User::Ordinary).run(|f| {
        let store = Store::new(f, Path::new(BINARY));
        append(store.home.join("storage.conf"), "\nmountopt = 'max_size=8M'");
        let endless = "while :; do cat /dev/zero 2>&1 >>/log || sleep 0.1; done";
        store.run(&["--detach", "--name=writer", "--stop-timeout=0"], "base", endless);
        eventually("the writer is refused", || {
            store.podman(&["logs", "writer"]).contains("No space")
        });
        let work = "dd if=/dev/zero of=/file bs=1M count=7 2>/dev/null; wc -c </file";
        assert_eq!(store.run(&["--rm"], "base", work), format!("{}\n", 7 << 20));
        let size: u64 =
            store.podman(&["exec", "writer", "stat", "-c%s", "/log"]).trim().parse().unwrap();
        assert!((7 << 20..=8 << 20).contains(&size), "{size}");
        store.podman(&["rm", "--force", "writer"]);
    });
}

#[test]
fn a_running_container_is_rolled_back_and_commits_that_state() {
    on_ext4(User::Ordinary).run(|f| {
        let store = Store::new(f, Path::new(BINARY));
        let control = f.root.join("control");
        mkdir(&control);
        // The shell waits with what is built into it, since its programs go away.
        let script = format!(
            "mkdir /usr; mv /bin /usr/bin; /usr/bin/busybox ln -s usr/bin /bin; {CHANGES}; cd /
            await() {{ : >/control/$1; until [ -e /control/$2 ]; do :; done; }}
            await ready saved; rm -rf /usr /data; await broken restored
            {REPORT}; echo later >/later; : >/control/done; exec sleep 1000"
        );
        let volume = format!("--volume={}:/control", control.display());
        store.run(&["--detach", "--name=box", "--stop-timeout=0", &volume], "base", &script);
        let at = |sign: &str| eventually(sign, || control.join(sign).exists());
        at("ready");
        sh("tricklefs checkpoint box good");
        write(control.join("saved"), "");
        at("broken");
        assert!(
            !store
                .command("podman")
                .args(["exec", "box", "true"])
                .output()
                .unwrap()
                .status
                .success()
        );
        sh("tricklefs restore box good");
        write(control.join("restored"), "");
        at("done");
        assert_eq!(store.podman(&["logs", "box"]), CHANGED);
        store.podman(&["commit", "--pause=false", "box", "localhost/committed"]);
        let report = store.run(&["--rm"], "committed", &format!("{REPORT}; cat /later"));
        assert_eq!(report, format!("{CHANGED}later\n"));
        store.podman(&["rm", "--force", "box"]);
    });
}

#[test]
fn containers_made_under_fuse_overlayfs_carry_over() {
    on_ext4(User::Root).run(a_store_outlives_its_mount_program);
    on_ext4(User::Ordinary).run(a_store_outlives_its_mount_program);
}

#[test]
fn podman_accepts_exported_layers() {
    Sandbox::new().user(User::Root).storage(Storage::Ext4).timeout(300).run(|f| {
        let store = Store::new(f, Path::new(BINARY));
        f.lowers = vec![store.home.join("image")];
        f.mount();
        succeed(
            Command::new("chroot")
                .args([".", "/bin/sh", "-ec", CHANGES])
                .env("PATH", "/usr/sbin:/bin"),
        );
        std::env::set_current_dir(&store.home).unwrap();
        for (name, media) in [("tar", "tar"), ("gz", "tar+gzip"), ("zst", "tar+zstd")] {
            // Another epoch makes another layer, which podman has to unpack anew.
            let export =
                format!("SOURCE_DATE_EPOCH={} tricklefs export merged", media.len() + name.len());
            sh(&format!("{export} --output layer.tar; {export} --output layer.{name}"));
            sh(&format!("set -- {name} {media}\n{OCI_IMAGE}"));
            let id = store.podman(&["pull", "--quiet", &format!("oci:{name}")]);
            store.podman(&["tag", id.trim(), &format!("localhost/{name}")]);
            assert_eq!(store.run(&["--rm"], name, REPORT), CHANGED, "{media}");
        }
    });
}

/// Makes the OCI directory `$1` from image.tar and `layer.$1`, which is layer.tar as media type `$2`.
const OCI_IMAGE: &str = r#"
    blobs=$1/blobs/sha256; mkdir -p $blobs
    digest() { sha256sum <$1 | cut -c-64; }
    blob() {
        cp $1 $blobs/$(digest $1)
        echo '{"mediaType":"application/vnd.oci.image.'$2'","digest":"sha256:'$(digest $1)'","size":'$(wc -c <$1)'}'
    }
    ids='"sha256:'$(digest image.tar)'","sha256:'$(digest layer.tar)'"'
    echo '{"os":"linux","rootfs":{"type":"layers","diff_ids":['$ids']}}' >config
    layers=$(blob image.tar layer.v1.tar),$(blob layer.$1 layer.v1.$2)
    echo '{"schemaVersion":2,"config":'$(blob config config.v1+json)',"layers":['$layers']}' >manifest
    echo '{"schemaVersion":2,"manifests":['$(blob manifest manifest.v1+json)']}' >$1/index.json
    echo '{"imageLayoutVersion":"1.0.0"}' >$1/oci-layout
"#;

/// Writes a C project into the container's root, and builds it afresh until `/control/stop` exists.
/// The compiler is the host's.
const BUILDS: &str = r#"ln -s usr/lib usr/lib64 /; PATH=/usr/bin:/bin; mkdir /project; cd /project
    for n in $(seq 30); do
        printf '#include <stdio.h>\nint f%s(int x) { return printf("%%d", x * %s); }\n' $n $n >$n.c
    done
    echo 'int f7(int); int main(void) { return !f7(6); }' >main.c
    printf 'out/all: $(patsubst %%.c,out/%%.o,$(sort $(wildcard *.c)))\n\tar rcD out/lib.a $^\n\tcc -o $@ $^\n' >Makefile
    printf 'out/%%.o: %%.c\n\tcc -O1 -g -c -o $@.new $< && mv $@.new $@\n' >>Makefile
    touch /control/started
    while true; do
        mkdir out; make -sj3; echo $(out/all) $(cat out/* | sha256sum); rm -r out
        [ ! -e /control/stop ] || break
    done
    touch /control/stopped; while [ -e /control/hold ]; do sleep 0.1; done"#;

#[test]
#[ignore = "it takes minutes"]
fn a_users_build_gives_the_same_bytes_through_1000_kills_and_10_upgrades() {
    on_ext4(User::Ordinary).timeout(1800).run(|f| {
        f.require(Ability::Resend);
        ["cc", "make"].into_iter().for_each(|tool| drop(require_tool(tool)));
        let (store, control) = (Store::new(f, Path::new(BINARY)), f.root.join("control"));
        let volume = format!("--volume={}:/control", control.display());
        let flags = [
            "--rm",
            "--volume=/usr:/usr:ro",
            "--volume=/etc/alternatives:/etc/alternatives:ro",
            &volume,
        ];
        let build = || store.run(&flags, "base", BUILDS);
        populate(&control, &["stop="]);
        let expected = build();
        assert!(expected.starts_with("42 "), "{expected}");
        eventually("no daemon is left", || daemons().is_empty());
        ["stop", "started", "stopped"].into_iter().for_each(|name| remove(control.join(name)));
        write(control.join("hold"), "");

        let status = || {
            let all = succeed(tricklefs().args(["status", "--json"]));
            serde_json::from_str::<serde_json::Value>(&all).unwrap()[0].take()
        };
        let builds = std::thread::scope(|scope| {
            let builds = scope.spawn(build);
            eventually("the build has started", || control.join("started").exists());
            for kills in 1..=1000 {
                std::thread::sleep(std::time::Duration::from_millis(kills % 20));
                let server = status()["pid"].as_u64().expect("the container still runs");
                try_signal(server as u32, rustix::process::Signal::KILL).unwrap();
                eventually("another server answers", || {
                    builds.is_finished() || status()["restarts"] == kills
                });
                if kills % 100 == 0 {
                    succeed(tricklefs().args(["upgrade", "--all"]));
                }
                if builds.is_finished() {
                    break;
                }
            }
            let history = ["restarts", "upgrades"].map(|field| status()[field].as_u64());
            write(control.join("stop"), "");
            eventually("the build has stopped", || control.join("stopped").exists());
            succeed(tricklefs().args(["sync", "--all"]));
            std::thread::sleep(time_limit(1));
            let [work, upper] =
                ["work", "upper"].map(|it| status()[it].as_str().unwrap().to_owned());
            let left = leftovers(status()["pid"].as_u64().unwrap() as u32, work.as_ref());
            let linked = sh(&format!("find {upper} -type f -links +1"));
            remove(control.join("hold"));
            let builds = builds.join().unwrap();
            assert_eq!(history, [Some(1000), Some(10)]);
            assert_eq!((left, linked), Default::default(), "space or a link is left over");
            builds
        });
        println!("{} builds", builds.lines().count());
        assert_eq!(builds, expected.repeat(builds.lines().count().max(1)));
    });
}
