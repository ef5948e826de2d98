//! The daemon between the unmount and its exit.

use std::path::Path;
use std::process::Command;

use rustix::process::Signal;

use super::disk::{Disk, assert_holds, fsync};
use super::{NO_FLUSHING, barrier, large, new, old};
use crate::harness::*;

/// Leaves a daemon whose backlog would take minutes.
fn leave_slow_drain(f: &mut Fixture) -> u32 {
    f.lower(&[&format!("dir/copied={}", old())]);
    f.option("flush_rate=100K");
    f.mount();
    write("dir/large", large());
    set_mode("dir/copied", 0o600);
    (0..100).for_each(|number| write(format!("dir/{number}"), new()));
    f.unmount_without_waiting();
    assert!(Path::new(&format!("/proc/{}", f.daemon())).exists());
    f.daemon()
}

#[test]
fn no_sync_or_syncfs_call_is_ever_made() {
    Disk::run(Storage::Ext4, |f, _| {
        let trace = f.root.join("trace");
        f.lower(&[&format!("dir/file={}", old()), "other=x"]);
        let script = r#"
            tricklefs -o "$1" "$2"; cd "$2"
            echo more >>dir/file; head -c 20M /dev/zero >new; mv new other; sync dir/file dir
            tricklefs sync "$2"; echo more >>other; cd /; umount "$2"
            tricklefs -o "$1" "$2"; echo more >>"$2/other"; tricklefs sync "$2"; tricklefs unmount --wait "$2"
        "#;
        let mut strace = Command::new(require_tool("strace"));
        strace.args(["-f", "-e", "trace=sync,syncfs,fsync,sync_file_range", "-o"]).arg(&trace);
        succeed(strace.args(["sh", "-ec", script, "-", &f.option_string()]).arg(&f.mountpoint));
        let calls = read(trace);
        assert!(calls.contains(" sync_file_range(") && calls.contains(" fsync("), "{calls}");
        assert!(!calls.contains(" sync(") && !calls.contains(" syncfs("), "{calls}");
    });
}

#[test]
fn a_neighbours_data_is_left_alone() {
    Disk::run(Storage::Ext4, |f, disk| {
        f.lower(&[]);
        write(disk.path.join("neighbour"), large());
        let written = disk.written_during(|| {
            f.mount();
            write("own", new());
            barrier(f);
            append("own", new());
            f.unmount();
        });
        assert!((300_000..4 * MIB).contains(&written.bytes), "{written:?}");
    });
}

#[test]
fn deleting_the_upper_ends_the_drain_and_frees_its_space() {
    Disk::run(Storage::Ext4, |f, disk| {
        let free_bytes =
            || rustix::fs::statvfs(&disk.path).map(|info| info.f_bfree * info.f_frsize).unwrap();
        let before = free_bytes();
        let daemon = leave_slow_drain(f);
        remove(disk.path.join("first"));
        wait_for_exit(daemon);
        assert_eq!(list(&disk.path), ["lost+found"]);
        disk.flush();
        assert!(free_bytes() >= before);
    });
}

#[test]
fn a_draining_upper_can_be_mounted_again_or_used_as_a_lower() {
    Disk::run(Storage::Ext4, |f, _| {
        let daemon = leave_slow_drain(f);
        let mut above = f.sibling("above");
        above.lowers = [vec![f.upper.clone()], f.lowers.clone()].concat();
        above.mount();
        assert_holds("dir/large", &[&large()]);
        above.allow_lower_changes();
        above.unmount();

        f.options.clear();
        assert_eq!(f.try_mount(), Ok(String::new()));
        assert_holds("dir/copied", &[&old()]);
        remove("dir");
        write("dir", "a file now");
        fsync("dir");
        wait_for_exit(daemon);
        f.expect_tree(&["dir=a file now"]);
    });
}

#[test]
fn sigterm_cuts_a_drain_short() {
    Disk::run(Storage::Ext4, |f, _| {
        let daemon = leave_slow_drain(f);
        f.signal_daemon(Signal::TERM);
        wait_for_exit(daemon);
        f.options.clear();
        f.mount();
        assert_holds("dir/large", &[&large()]);
    });
}

#[test]
fn a_backlog_drains_with_few_descriptors() {
    Disk::run(Storage::Ext4, |f, disk| {
        f.lower(&[]);
        f.option(NO_FLUSHING);
        f.wrapper = vec!["prlimit".into(), "--nofile=256".into()];
        f.mount();
        let files: Vec<_> =
            (0..1500).map(|number| format!("{}/{number}={number}", number % 300)).collect();
        populate(".", &files);
        let expected = tree(".");
        f.unmount();
        disk.cut_power(f);
        assert_eq!(tree("."), expected);
    });
}

#[test]
fn volatile_flushes_nothing() {
    Disk::run(Storage::Ext4, |f, disk| {
        f.lower(&[&format!("copied={}", old())]);
        f.option("volatile");
        let written = disk.written_during(|| {
            f.mount();
            append("copied", large());
            fsync("copied");
            f.unmount();
        });
        assert!(written.bytes < MIB, "{written:?}");
    });
}

#[test]
fn a_barrier_holds_under_volatile_too() {
    Disk::run(Storage::Ext4, |f, disk| {
        f.lower(&[]);
        f.option("volatile");
        f.mount();
        write("new", large());
        barrier(f);
        disk.cut_power(f);
        assert_holds("new", &[&large()]);
    });
}

#[test]
fn a_replacement_that_is_moved_during_the_drain_keeps_its_record() {
    Disk::run(Storage::Ext4, |f, disk| {
        f.lower(&[]);
        f.mount();
        write("target", old());
        f.remount();
        succeed(Command::new("tricklefs").arg("tune").arg(&f.mountpoint).arg("flush_rate=100K"));
        write("temporary", large());
        rename("temporary", "target");
        f.unmount_without_waiting();
        // So that the daemon has closed the file, and has to find it by name.
        let descriptors = format!("/proc/{}/fd", f.daemon());
        let is_target = |fd: &String| {
            std::fs::read_link(format!("{descriptors}/{fd}")).is_ok_and(|to| to.ends_with("target"))
        };
        eventually("the file is closed", || !list(&descriptors).iter().any(is_target));
        rename(f.upper.join("target"), f.upper.join("moved"));
        wait_for_exit(f.daemon());
        disk.commit_journal();
        disk.cut_power(f);
        assert_holds("moved", &[&old(), &large()]);
    });
}
