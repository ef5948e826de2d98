//! Sharing, pruning and surviving.

use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use serde_json::json;

use super::*;
use crate::durability::disk::Disk;
use crate::run::started;

fn uses() -> Vec<String> {
    cached().into_iter().map(|(_, usage)| usage).collect()
}

#[test]
fn layers_are_shared_and_pruned_only_once_nothing_needs_them() {
    sandbox(User::Ordinary, |_| {
        // The list is by size.
        for (name, size) in [("mounted", 4000), ("running", 3000), ("kept", 2000), ("unused", 1000)]
        {
            Layout::of(
                name,
                &[Tar::busybox(), Tar::default().file("f", &"x".repeat(size))],
                json!({}),
            );
        }
        mkdir("m");
        succeed(&mut command("mount --image mounted m"));
        let mut running = started(shell("--image running", "echo ready; cat; cat /f > /dev/null"));
        succeed(&mut shell("--image kept --keep box", "true"));
        succeed(&mut shell("--image unused", "true"));
        rename("box", "moved");
        assert_eq!(uses(), ["mounted", "mounted", "mounted", "kept", "unused"]);
        assert!(succeed(&mut command("cache prune")).starts_with("1 layer "));
        assert_eq!(uses(), ["mounted", "mounted", "mounted", "kept"]);
        succeed(&mut command("cache prune --all"));
        assert_eq!((uses().len(), read("m/f").len()), (3, 4000));
        assert!(running.wait().unwrap().success());
        succeed(&mut command("unmount --wait m"));
        eventually("the daemon has gone", || daemons().is_empty());
        sh("rm -r moved");
        succeed(&mut command("cache prune"));
        assert_eq!(sh("find cache -type f -size +0"), "");
    });
}

#[test]
fn a_known_archive_is_not_read_again_until_it_changes() {
    sandbox(User::AnyRoot, |_| {
        require_tool("strace");
        let reads = "XDG_CACHE_HOME=$PWD/cache strace -qq -o trace -e trace=pread64 -P $PWD/root.tar \
                     tricklefs mount --image root.tar m; cat m/f; tricklefs unmount --wait m";
        mkdir("m");
        for content in ["1", "2"] {
            write("root.tar", Tar::default().file("f", content).bytes());
            assert_eq!(sh(reads), content);
            assert!(read("trace").contains("pread64"));
            eventually("it is no longer read", || {
                sh(reads) == content && !read("trace").contains("pread64")
            });
        }
    });
}

#[test]
fn loads_that_are_killed_or_race_leave_one_whole_copy() {
    sandbox(User::AnyRoot, |_| {
        let many =
            (0..1500).fold(Tar::busybox(), |tar, number| tar.file(&format!("tmp/{number}"), "x"));
        for name in ["one", "two"] {
            Layout::of(name, std::slice::from_ref(&many), json!({}));
        }
        let start = |name: &str| {
            let mut command =
                shell(&format!("--image {name}"), "cat /tmp/1499; ls /tmp | grep -c .");
            command.stdout(Stdio::piped()).spawn().unwrap()
        };
        let trace = "-fqq -o /dev/null -e trace=fsync -e inject=fsync:signal=KILL";
        let mut killed = Command::new(require_tool("strace"));
        killed.args(trace.split(' ')).args([BINARY, "run", "--image", "one", "true"]);
        assert!(
            !killed
                .env("XDG_CACHE_HOME", std::path::absolute("cache").unwrap())
                .status()
                .unwrap()
                .success()
        );
        assert_eq!(cached(), []);
        assert_ne!(sh("find cache/tricklefs/staging.1 -name layer.tar"), "");
        for run in ["one", "two", "one", "two"].map(start) {
            assert_eq!(run.wait_with_output().unwrap().stdout, b"x1500\n");
        }
        assert_eq!(sh("find cache -name layer.tar").lines().count(), 1);
    });
}

#[test]
fn a_layer_that_has_its_name_is_whole_after_a_power_cut() {
    Disk::run(Storage::Ext4, |f, disk| {
        std::env::set_current_dir(&f.root).unwrap();
        std::os::unix::fs::symlink(&disk.path, "cache").unwrap();
        Layout::of("image", &[Tar::busybox()], json!({}));
        succeed(&mut shell("--image image", "true"));
        disk.commit_journal();
        disk.shut_down();
        disk.restart(f);
        assert_eq!(uses(), ["unused"]);
        assert_eq!(succeed(&mut shell("--image image", "grep -c . /etc/group")), "3\n");
    });
}

#[test]
fn a_cache_that_another_user_could_change_is_refused() {
    sandbox(User::Root, |_| {
        Layout::of("image", &[Tar::busybox()], json!({}));
        for trick in [
            "chown 61000 cache",
            "chmod 777 cache/tricklefs",
            "chown 61000 cache/tricklefs/layers.2",
            "mkdir -m 777 cache/tricklefs/layers.1",
        ] {
            succeed(&mut command("cache"));
            assert_eq!(stat("cache/tricklefs/layers.2").mode() & 0o777, 0o700);
            sh(trick);
            refused("image", "XDG_CACHE_HOME");
            sh("rm -r cache");
        }
    });
}

#[test]
fn a_layer_takes_two_descriptors() {
    sandbox(User::AnyRoot, |_| {
        let layers = Vec::from_iter((0..100).map(|it| Tar::default().file(&it.to_string(), "")));
        Layout::of("image", &layers, json!({}));
        let script = "mkdir m; ulimit -n 290; XDG_CACHE_HOME=$PWD/cache tricklefs mount --image image --upper u m
            ls m | wc -l; tricklefs unmount --wait m";
        assert_eq!(sh(script), "100\n");
    });
}

#[test]
fn the_fork_of_a_live_mount_keeps_its_image() {
    sandbox(User::AnyRoot, |_| {
        let layers = [Tar::busybox(), Tar::default().file("base", "image\n")];
        Layout::of("image", &layers, json!({"Env": ["PATH=/bin", "NOTE=setting"]}));
        populate("top", &["extra=lower\n"]);
        showing("--image image --lower top --upper changes", || {
            write("shown/new", "upper\n");
            succeed(&mut command("fork shown box"));
        });
        sh("rm -r image");
        succeed(&mut command("cache prune"));
        let shown = succeed(&mut shell("--keep box", "cat /base /extra /new; echo $NOTE"));
        assert_eq!(shown, "image\nlower\nupper\nsetting\n");
    });
}

#[test]
fn the_fork_of_a_live_mount_finds_a_compressed_lower_again() {
    sandbox(User::AnyRoot, |_| {
        write("top.tar.gz", gzip(&Tar::busybox().bytes()));
        populate("base", &["file=below"]);
        showing("--lower top.tar.gz --lower base --upper changes", || {
            succeed(&mut command("fork shown box"));
        });
        succeed(&mut command("cache prune --all"));
        assert_eq!(succeed(&mut shell("--keep box", "/bin/cat /file")), "below");
    });
}

#[test]
fn a_live_mount_is_not_taken_for_an_image_with_its_layers_in_another_order() {
    sandbox(User::AnyRoot, |_| {
        let [a, b] = ["a", "b"].map(|text| Tar::default().file("which", text));
        Layout::of("image", &[Tar::busybox(), a.clone(), b.clone()], json!({}));
        showing("--image image --upper changes", || {
            Layout::of("image", &[Tar::busybox(), b, a], json!({}));
            assert_eq!(succeed(&mut shell("--image image", "/bin/cat /which")), "a");
            succeed(&mut command("fork shown box"));
            let (status, stderr) = outcome(&mut command("export shown --tag x --output x.tar"));
            assert!(status == 1 && stderr.contains("which image"), "{stderr}");
        });
        succeed(&mut command("cache prune"));
        assert_eq!(succeed(&mut shell("--keep box", "/bin/cat /which")), "b");
    });
}
