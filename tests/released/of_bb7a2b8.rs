//! What commit bb7a2b8 stored still opens. `capture` had its binary write the disk here.

use super::MERGED;
use crate::harness::*;
use crate::run::outcome;

const DISK: &[u8] = include_bytes!("bb7a2b8.img.gz");

fn on_its_disk(test: impl FnOnce()) {
    Sandbox::new().user(User::Root).run(|_| {
        if !std::fs::exists("/dev/loop-control").unwrap() {
            skip("it needs real root and loop devices");
        }
        populate("/run", &["released/", "merged/", "programs/bin/"]);
        std::fs::copy(require_tool("busybox"), "/run/programs/bin/sh").unwrap();
        write("/run/disk.img.gz", DISK);
        sh("gunzip /run/disk.img.gz; mount -o loop /run/disk.img /run/released");
        std::env::set_current_dir("/run/released").unwrap();
        test();
    });
}

#[test]
fn an_upper_and_the_workdir_of_a_killed_daemon_open_whole() {
    on_its_disk(|| {
        // As a power cut leaves a copy whose data was never written.
        sh("cp -p upper/mode times; truncate -s 0 upper/mode; truncate -s 5 upper/mode
            touch -r times upper/mode
            tricklefs -o lowerdir=lower,upperdir=upper,workdir=work /run/merged");
        assert_eq!(tree("/run/merged"), MERGED);
        sh("tricklefs apply /run/merged; tricklefs unmount --wait /run/merged");
        assert_eq!(tree("lower"), MERGED);
    });
}

#[test]
fn a_baseline_still_tells_the_edit_that_a_run_saw_from_the_one_that_it_missed() {
    for resumed in [false, true] {
        on_its_disk(|| {
            if resumed {
                sh("tricklefs run --keep box -- /bin/sh -c 'echo again >> /seen'");
            }
            let (status, stderr) = outcome(tricklefs().args(["apply", "box"]));
            let conflicts: Vec<_> = stderr.lines().filter(|it| it.contains("conflict:")).collect();
            assert_eq!((status, conflicts), (1, vec!["tricklefs: conflict: /missed"]));
            sh("tricklefs apply box --exclude missed");
            assert!(read("project/seen").starts_with("user\nrun\n"));
            assert_eq!(read("project/missed"), "user\nuser\n");
            sh("rm project/seen project/missed");
            assert_eq!(tree("project"), MERGED);
        });
    }
}

#[test]
fn an_image_record_and_the_cache_need_no_source() {
    on_its_disk(|| {
        let script = "export XDG_CACHE_HOME=$PWD/cache; tricklefs cache prune >&2
            tricklefs run --keep image-box -- /bin/sh -c 'cat /mode /dir/sub/file'";
        assert_eq!(sh(script), "mode\nrun\ndir/sub/file\n");
    });
}

#[test]
fn an_upper_with_a_usage_file_keeps_its_count() {
    on_its_disk(|| {
        sh(
            "tricklefs -o lowerdir=lower,upperdir=capped,workdir=capped.work,max_inodes=4 /run/merged",
        );
        let made =
            sh("for n in 1 2 3 4; do touch /run/merged/$n 2>/dev/null && echo $n || :; done");
        assert_eq!(made, "1\n2\n");
    });
}
