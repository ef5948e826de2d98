//! What fsync, copy-up and the barriers leave after a power cut.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;

use rustix::fs::OFlags;
use rustix::process::Signal;

use super::disk::{Disk, assert_holds, fsync};
use super::{NO_FLUSHING, barrier, figure, large, new, old, on_each_filesystem};
use crate::harness::*;

on_each_filesystem! {
    fsync_covers_a_new_file,
    fsync_covers_the_copy_up_and_its_ancestors,
    fsync_of_a_directory_covers_its_names,
    a_copied_up_file_keeps_its_old_content,
    a_copied_up_file_keeps_its_old_content_under_another_name,
    sync_is_a_barrier,
    unmount_wait_is_a_barrier,
    a_barrier_covers_shared_mappings,
    a_barrier_covers_a_linked_temporary_file,
    a_barrier_covers_files_that_are_being_renamed,
    a_barrier_covers_a_draining_predecessor,
    a_barrier_covers_a_killed_predecessor,
    a_barrier_covers_a_killed_predecessors_symlink,
    a_live_mount_becomes_durable_by_itself,
    an_unmounted_backlog_becomes_durable,
}

fn mount_with_files(f: &mut Fixture, option: &str) {
    let files =
        ["a/b/appended", "a/b/chmodded", "a/deleted", "a/renamed", "a/truncated", "tree/file"];
    f.lower(&files.map(|path| format!("{path}={}", old())).each_ref().map(String::as_str));
    f.option(option);
    f.mount();
}

fn fsync_covers_a_new_file(f: &mut Fixture, disk: &Disk) {
    mount_with_files(f, NO_FLUSHING);
    write("a/b/whole", new());
    fsync("a/b/whole");
    write("a/b/data", new());
    File::open("a/b/data").unwrap().sync_data().unwrap();
    disk.cut_power(f);
    assert_holds("a/b/whole", &[&new()]);
    assert_holds("a/b/data", &[&new()]);
}

fn fsync_covers_the_copy_up_and_its_ancestors(f: &mut Fixture, disk: &Disk) {
    mount_with_files(f, NO_FLUSHING);
    set_mode("a/b/chmodded", 0o600);
    fsync("a/b/chmodded");
    append("tree/file", new());
    File::open("tree/file").unwrap().sync_data().unwrap();
    disk.cut_power(f);
    assert_holds("tree/file", &[&(old() + &new())]);
    assert_holds("a/b/chmodded", &[&old()]);
    assert_eq!(mode("a/b/chmodded"), "600");
}

fn fsync_of_a_directory_covers_its_names(f: &mut Fixture, disk: &Disk) {
    mount_with_files(f, NO_FLUSHING);
    remove("a/deleted");
    rename("a/renamed", "a/moved");
    fsync("a");
    disk.cut_power(f);
    assert_eq!(list("a"), ["b", "moved", "truncated"]);
    assert_holds("a/moved", &[&old()]);
}

fn a_copied_up_file_keeps_its_old_content(f: &mut Fixture, disk: &Disk) {
    f.lower(&[&format!("large={}", large()), &format!("large-appended={}", large())]);
    mount_with_files(f, NO_FLUSHING);
    set_mode("a/b/chmodded", 0o600);
    set_mode("large", 0o600);
    append("a/b/appended", new());
    append("large-appended", new());
    open("a/truncated", OFlags::WRONLY).set_len(5000).unwrap();
    disk.commit_journal();
    disk.cut_power(f);
    assert_holds("a/b/chmodded", &[&old()]);
    assert_holds("large", &[&large()]);
    assert_holds("a/truncated", &[&old(), &old()[..5000]]);
    assert!(read("a/b/appended").starts_with(&old()));
    assert!(read("large-appended").starts_with(&large()));
}

fn a_copied_up_file_keeps_its_old_content_under_another_name(f: &mut Fixture, disk: &Disk) {
    mount_with_files(f, NO_FLUSHING);
    rename("a/renamed", "moved");
    link("a/b/appended", "linked");
    set_mode("tree/file", 0o600);
    rename("tree", "a/tree");
    disk.commit_journal();
    disk.cut_power(f);
    for path in ["moved", "linked", "a/b/appended", "a/tree/file"] {
        assert_holds(path, &[&old()]);
    }
}

/// Changes of every kind, none of them fsynced. Returns a check that they are all there.
fn change_everything() -> impl FnOnce() {
    append("a/b/appended", new());
    set_mode("a/b/chmodded", 0o600);
    set_xattr("a/b", "user.note", "kept");
    remove("a/deleted");
    rename("a/renamed", "moved");
    open("a/truncated", OFlags::WRONLY).set_len(5000).unwrap();
    remove("tree");
    mkdir("tree/made");
    symlink("moved", "link").unwrap();
    write("large", large());
    (0..100).for_each(|number| write(format!("tree/made/{number}"), pattern(number * 100)));
    set_times("large", (1_000_000, 5));
    let expected = tree(".");
    move || {
        assert_eq!(tree("."), expected);
        assert_eq!((mode("a/b/chmodded"), mtime("large")), ("600".into(), (1_000_000, 5)));
        assert_eq!(xattr("a/b", "user.note"), b"kept");
    }
}

fn sync_is_a_barrier(f: &mut Fixture, disk: &Disk) {
    mount_with_files(f, NO_FLUSHING);
    let check = change_everything();
    barrier(f);
    disk.cut_power(f);
    check();
}

/// In these modes the daemon does not see each write as it is made.
#[test]
fn barriers_cover_writes_that_bypass_the_daemon() {
    for option in ["writeback=1", "io=passthrough", "io=passthrough,disable=cachestat"] {
        for test in [
            sync_is_a_barrier,
            a_barrier_covers_shared_mappings,
            an_unmounted_backlog_becomes_durable,
        ] {
            Disk::run(Storage::Ext4, |f, disk| {
                f.option(option);
                test(f, disk);
            });
        }
    }
}

fn unmount_wait_is_a_barrier(f: &mut Fixture, disk: &Disk) {
    mount_with_files(f, "flush_rate=40M");
    let check = change_everything();
    std::env::set_current_dir(&f.root).unwrap();
    succeed(tricklefs().args(["unmount", "--wait"]).arg(&f.mountpoint));
    disk.shut_down();
    let mut again = f.sibling("again");
    (again.lowers, again.upper, again.work) = (f.lowers.clone(), f.upper.clone(), f.work.clone());
    disk.restart(f);
    again.mount();
    check();
    again.finish();
}

fn a_barrier_covers_shared_mappings(f: &mut Fixture, disk: &Disk) {
    mount_with_files(f, NO_FLUSHING);
    let file = open("a/b/appended", OFlags::RDWR);
    let mapping = Mapping::shared(&file, 8192);
    mapping.store(4096, "mapped");
    barrier(f);
    // The power goes first, because unmapping would send the page too.
    disk.shut_down();
    drop((mapping, file));
    disk.restart(f);
    f.mount();
    assert_eq!(&read("a/b/appended")[4096..4102], "mapped");
}

fn a_barrier_covers_a_linked_temporary_file(f: &mut Fixture, disk: &Disk) {
    mount_with_files(f, NO_FLUSHING);
    let mut file = open("a", OFlags::TMPFILE | OFlags::RDWR);
    file.write_all(new().as_bytes()).unwrap();
    // This one finds the file without a name, and drops it.
    barrier(f);
    let (cwd, by_descriptor) = (rustix::fs::CWD, format!("/proc/self/fd/{}", file.as_raw_fd()));
    rustix::fs::linkat(cwd, by_descriptor, cwd, "a/named", rustix::fs::AtFlags::SYMLINK_FOLLOW)
        .unwrap();
    drop(file);
    barrier(f);
    disk.cut_power(f);
    assert_holds("a/named", &[&new()]);
}

/// The flusher must not take a file that is between two names for one that is gone.
fn a_barrier_covers_files_that_are_being_renamed(f: &mut Fixture, disk: &Disk) {
    f.wrapper = vec!["prlimit".into(), "--nofile=256".into()];
    mount_with_files(f, NO_FLUSHING);
    let files: Vec<_> = (0..300).map(|number| format!("busy/{number}/0/0=content")).collect();
    populate(".", &files);
    let mut sync = tricklefs().arg("sync").arg(&f.mountpoint).spawn().unwrap();
    for round in 0.. {
        for number in 0..300 {
            let (directory, next) = (format!("busy/{number}"), round + 1);
            rename(format!("{directory}/{round}"), format!("{directory}/{next}"));
            rename(format!("{directory}/{next}/{round}"), format!("{directory}/{next}/{next}"));
        }
        if sync.try_wait().unwrap().is_some() {
            break;
        }
    }
    assert!(sync.wait().unwrap().success());
    disk.cut_power(f);
    assert_eq!(tree("busy").iter().filter(|entry| entry.ends_with("=content")).count(), 300);
}

fn a_barrier_covers_a_draining_predecessor(f: &mut Fixture, disk: &Disk) {
    mount_with_files(f, "flush_rate=16M");
    let check = change_everything();
    f.unmount_without_waiting();
    f.options = vec![NO_FLUSHING.into()];
    f.mount();
    barrier(f);
    disk.cut_power(f);
    check();
}

fn a_barrier_covers_a_killed_predecessor(f: &mut Fixture, disk: &Disk) {
    mount_with_files(f, NO_FLUSHING);
    let check = change_everything();
    f.signal_daemon(Signal::KILL);
    f.remount();
    barrier(f);
    disk.cut_power(f);
    check();
}

fn a_barrier_covers_a_killed_predecessors_symlink(f: &mut Fixture, disk: &Disk) {
    symlink("target", f.upper.join("link")).unwrap();
    disk.flush();
    // Until the directory is too old to be taken for changed.
    std::thread::sleep(std::time::Duration::from_millis(2100));
    mount_with_files(f, NO_FLUSHING);
    set_owner("link", 5, 5);
    f.signal_daemon(Signal::KILL);
    f.remount();
    barrier(f);
    disk.cut_power(f);
    assert_eq!(owner("link"), (5, 5));
}

fn a_live_mount_becomes_durable_by_itself(f: &mut Fixture, disk: &Disk) {
    mount_with_files(f, "flush_age=200ms");
    let check = change_everything();
    eventually("nothing is dirty", || figure(f, "dirty_inodes") == 0);
    disk.cut_power(f);
    check();
}

fn an_unmounted_backlog_becomes_durable(f: &mut Fixture, disk: &Disk) {
    mount_with_files(f, NO_FLUSHING);
    let check = change_everything();
    f.unmount();
    disk.cut_power(f);
    check();
}
