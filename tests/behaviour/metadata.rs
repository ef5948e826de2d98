//! Modes, owners and times.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use rustix::fs::{AtFlags, CWD, OFlags, Timespec, Timestamps, UTIME_OMIT};

use crate::harness::*;

cases![
    copy_up_keeps_all_that_was_not_changed,
    copy_up_leaves_the_ancestors_alone,
    changing_entries_moves_the_directory_mtime,
    changing_content_moves_the_mtime,
    changing_metadata_moves_the_ctime,
    times_before_1970_work,
    one_time_can_be_set_alone,
    owner_and_group_can_be_changed_separately,
    the_root_can_be_changed,
    statfs_describes_the_upper,
];

const PAST: (i64, i64) = (981_173_106, 987_654_321);

fn copy_up_keeps_all_that_was_not_changed(f: &mut Fixture) {
    let lower = f.lower(&["file=x", "dir/", "symlink->file"]);
    make_node(lower.join("fifo"), rustix::fs::FileType::Fifo, 0).unwrap();
    let names = ["file", "dir", "symlink", "fifo"];
    for (name, permissions) in names.into_iter().zip([0o6751, 0o3775, 0, 0o662]) {
        if f.can(Ability::OtherIds) {
            set_owner(lower.join(name), 101, 202);
        }
        if name != "symlink" {
            set_mode(lower.join(name), permissions);
        }
        set_times(lower.join(name), PAST);
    }
    f.mount();
    let before = names.map(|name| (mode(name), owner(name), PAST));
    for name in ["file", "symlink", "fifo"] {
        rename(name, "away");
        rename("away", name);
    }
    set_mode("dir", 0o3775);
    for _ in 0..2 {
        assert_eq!(names.map(|name| (mode(name), owner(name), mtime(name))), before);
        f.remount();
    }
}

fn copy_up_leaves_the_ancestors_alone(f: &mut Fixture) {
    let lower = f.lower(&["a/b/c/first=", "a/b/c/second=", "a/b/sibling/third="]);
    let ancestors = ["a", "a/b", "a/b/c"];
    for (name, permissions) in ancestors.into_iter().zip([0o1777, 0o2750, 0o555]) {
        if f.can(Ability::OtherIds) {
            set_owner(lower.join(name), 101, 202);
        }
        set_mode(lower.join(name), permissions);
        set_times(lower.join(name), PAST);
    }
    set_times(&f.upper, PAST);
    f.mount();
    let before = ancestors.map(|name| (mode(name), owner(name), PAST));
    append("a/b/c/first", "x");
    set_mode("a/b/c/second", 0o600);
    remove("a/b/sibling/third");
    for _ in 0..2 {
        assert_eq!(ancestors.map(|name| (mode(name), owner(name), mtime(name))), before);
        assert_eq!(mtime("."), PAST);
        f.remount();
    }
}

/// Each change is made to the entry of its name, which has an old mtime until then.
fn assert_each_moves_the_mtime(f: &mut Fixture, entries: &[&str], changes: &[(&str, fn())]) {
    let lower = f.lower(entries);
    changes.iter().for_each(|(name, _)| set_times(lower.join(name), PAST));
    f.mount();
    for (name, change) in changes {
        assert_eq!(mtime(name), PAST);
        change();
        assert!(mtime(name) > PAST, "{name}");
    }
    f.remount();
    changes.iter().for_each(|(name, _)| assert!(mtime(name) > PAST, "{name} after a remount"));
}

fn changing_entries_moves_the_directory_mtime(f: &mut Fixture) {
    let entries =
        ["create/", "mkdir/", "link/", "unlink/x=", "rmdir/x/", "from/x=", "to/", "y=", "z="];
    let changes: [(&str, fn()); 7] = [
        ("create", || write("create/x", "")),
        ("mkdir", || mkdir("mkdir/x")),
        ("link", || link("y", "link/x")),
        ("unlink", || remove("unlink/x")),
        ("rmdir", || remove("rmdir/x")),
        ("from", || rename("from/x", "x")),
        ("to", || rename("z", "to/x")),
    ];
    assert_each_moves_the_mtime(f, &entries, &changes);
}

fn changing_content_moves_the_mtime(f: &mut Fixture) {
    let changes: [(&str, fn()); 4] = [
        ("written", || append("written", "x")),
        ("cut", || open("cut", OFlags::WRONLY).set_len(1).unwrap()),
        ("emptied", || write("emptied", "")),
        ("already-empty", || write("already-empty", "")),
    ];
    assert_each_moves_the_mtime(
        f,
        &["written=12", "cut=12", "emptied=12", "already-empty="],
        &changes,
    );
}

fn changing_metadata_moves_the_ctime(f: &mut Fixture) {
    f.lower(&["file="]);
    f.mount();
    let ctime = || (stat("file").ctime(), stat("file").ctime_nsec());
    let changes: [fn(); 4] = [
        || set_mode("file", 0o600),
        || link("file", "alias"),
        || remove("alias"),
        || set_times("file", PAST),
    ];
    for (step, change) in changes.into_iter().enumerate() {
        let before = ctime();
        // Longer than a tick of the clock that stamps files.
        std::thread::sleep(Duration::from_millis(12));
        change();
        assert!(ctime() > before, "step {step}");
    }
}

fn times_before_1970_work(f: &mut Fixture) {
    let times = [(-1, 999_999_999), (-1, 0), (-86_400 * 365, 250_000_000), (0, 0), (1 << 32, 1)];
    let lower = f.lower(&[]);
    for (n, &time) in times.iter().enumerate() {
        populate(&lower, &[format!("old{n}="), format!("set{n}=")]);
        set_times(lower.join(format!("old{n}")), time);
    }
    f.mount();
    for (n, &time) in times.iter().enumerate() {
        assert_eq!(mtime(format!("old{n}")), time);
        set_mode(format!("old{n}"), 0o600);
        set_times(format!("set{n}"), time);
    }
    f.remount();
    for (n, &time) in times.iter().enumerate() {
        assert_eq!([mtime(format!("old{n}")), mtime(format!("set{n}"))], [time; 2]);
    }
}

fn one_time_can_be_set_alone(f: &mut Fixture) {
    set_times(f.lower(&["file="]).join("file"), PAST);
    f.mount();
    let (last_access, omitted) =
        (Timespec { tv_sec: 5, tv_nsec: 6 }, Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT });
    let times = Timestamps { last_access, last_modification: omitted };
    rustix::fs::utimensat(CWD, "file", &times, AtFlags::empty()).unwrap();
    // Archivers set the time while the file that they wrote is still open.
    let unpacked = open("unpacked", OFlags::WRONLY | OFlags::CREATE);
    rustix::io::write(&unpacked, b"data").unwrap();
    set_times("unpacked", PAST);
    drop(unpacked);
    f.remount();
    assert_eq!((stat("file").atime(), stat("file").atime_nsec(), mtime("file")), (5, 6, PAST));
    assert_eq!(mtime("unpacked"), PAST);
}

fn owner_and_group_can_be_changed_separately(f: &mut Fixture) {
    f.require(Ability::OtherIds);
    f.lower(&["file=", "dir/", "symlink->target", "target="]);
    f.mount();
    std::os::unix::fs::chown("file", Some(11), None).unwrap();
    std::os::unix::fs::chown("dir", None, Some(22)).unwrap();
    set_owner("symlink", 33, 44);
    f.remount();
    assert_eq!(
        ["file", "dir", "symlink", "target"].map(owner),
        [(11, 0), (0, 22), (33, 44), (0, 0)]
    );
}

fn the_root_can_be_changed(f: &mut Fixture) {
    set_mode(f.lower(&[]), 0o700);
    f.mount();
    assert_eq!(mode("."), "755");
    set_mode(".", 0o1771);
    set_times(".", PAST);
    f.remount();
    assert_eq!((mode("."), mtime(".")), ("1771".into(), PAST));
}

fn statfs_describes_the_upper(f: &mut Fixture) {
    f.lower(&[]);
    f.mount();
    let (merged, upper) =
        (rustix::fs::statvfs(".").unwrap(), rustix::fs::statvfs(&f.upper).unwrap());
    let size = if f.has_option("max_size=1T") { 1 << 40 } else { upper.f_blocks * upper.f_frsize };
    assert_eq!(merged.f_blocks * merged.f_frsize, size);
    assert_eq!(merged.f_namemax, 255);
}
