//! A full disk fails the operation and leaves the tree as it was.

use std::path::Path;

use rustix::fs::OFlags;

use super::{changes, expected_states, populate_subject};
use crate::harness::*;

/// Puts the upper on a tmpfs with these limits, and returns a directory on it for ballast.
fn small_upper(f: &mut Fixture, limits: &str) -> std::path::PathBuf {
    let disk = f.root.join("small");
    mount_tmpfs(&disk, limits);
    f.move_upper_to(&disk);
    mkdir(disk.join("ballast"));
    disk.join("ballast")
}

/// Mounts a lower file `big` for which the upper has no room, and returns its content.
fn mount_too_big_to_copy(f: &mut Fixture) -> String {
    let big = pattern(2 * MIB);
    write(f.lower(&[]).join("big"), &big);
    small_upper(f, "size=1m");
    f.mount();
    big
}

fn free_bytes(path: &Path) -> u64 {
    rustix::fs::statvfs(path).map(|disk| disk.f_bfree * disk.f_frsize).unwrap()
}

#[test]
fn a_copy_up_without_room_gives_its_space_back() {
    Sandbox::new().run(|f| {
        let big = pattern(3 * MIB);
        f.lower(&[&format!("d/big={big}"), "other=1"]);
        small_upper(f, "size=2m");
        f.mount();
        let free = free_bytes(&f.upper);
        fails(Errno::NOSPC, try_append("d/big", "x"));
        fails(Errno::NOSPC, rustix::fs::chmod("d/big", rustix::fs::Mode::RWXU));
        fails(Errno::NOSPC, std::fs::rename("d/big", "other"));
        fails(Errno::NOSPC, std::fs::hard_link("d/big", "alias"));
        eventually("the space is back", || free_bytes(&f.upper) == free);
        f.expect_tree(&[&format!("d/big={big}"), "other=1"]);
        assert_eq!(mode("d/big"), "644");
    });
}

#[test]
fn a_failed_write_does_not_show_in_cached_pages() {
    Sandbox::new().run(|f| {
        let big = mount_too_big_to_copy(f);
        // The first write finds no page cached, and the others find all.
        for (offset, length) in [(5, 1), (5, 1), (4000, 20_000)] {
            fails(
                Errno::NOSPC,
                rustix::io::pwrite(open("big", OFlags::WRONLY), &vec![b'!'; length], offset),
            );
            assert!(read("big") == big, "after {length} bytes at {offset}");
        }
    });
}

#[test]
fn data_that_is_about_to_go_is_not_copied() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&[]);
        ["rewritten", "cut", "removed", "replaced"]
            .iter()
            .for_each(|name| write(lower.join(name), vec![b'x'; 3 << 20]));
        small_upper(f, "size=1m");
        f.mount();
        write("rewritten", "new");
        nix::unistd::truncate("cut", 2).unwrap();
        remove("removed");
        write("next", "next");
        rename("next", "replaced");
        f.expect_tree(&["rewritten=new", "cut=xx", "replaced=next"]);
    });
}

#[test]
fn opening_for_writing_copies_nothing_until_the_first_change() {
    Sandbox::new().run(|f| {
        mount_too_big_to_copy(f);
        let file = open("big", OFlags::RDWR);
        assert_eq!(list(&f.upper), [""; 0]);
        fails(Errno::NOSPC, rustix::io::write(file, b"x"));
    });
}

#[test]
fn a_store_that_finds_no_room_fails_at_fsync() {
    Sandbox::new().run(|f| {
        let big = mount_too_big_to_copy(f);
        let file = open("big", OFlags::RDWR);
        Mapping::shared(&file, 1).store(0, "x");
        fails(Errno::NOSPC, file.sync_all());
        drop(file);
        f.remount();
        assert!(read("big") == big);
    });
}

#[test]
fn dirty_pages_that_fit_only_in_part_fail_fsync_and_the_barrier() {
    for options in ["writeback=0", "writeback=1"] {
        Sandbox::new().option(options).run(|f| {
            f.lower(&[]);
            let ballast = small_upper(f, "size=1m");
            let log = f.root.join("log");
            f.option(&format!("log_file={}", log.display()));
            f.mount();
            let file = open("file", OFlags::CREATE | OFlags::RDWR);
            file.set_len(64 << 10).unwrap();
            write(ballast.join("fill"), pattern(free_bytes(&f.upper) - (32 << 10)));
            Mapping::shared(&file, 64 << 10).store(0, &pattern(64 << 10));
            fails(Errno::NOSPC, file.sync_all());
            let barrier = tricklefs().arg("sync").arg(&f.mountpoint).output().unwrap();
            let said = String::from_utf8_lossy(&barrier.stderr);
            assert!(said.contains("\"/file\" to the disk failed: No space left"), "{said}");
            for _ in 0..3 {
                Mapping::shared(&file, 64 << 10).store(60 << 10, "x");
                fails(Errno::NOSPC, file.sync_all());
            }
            assert_eq!(read(&log).matches("\"/file\"").count(), 1, "{}", read(&log));
        });
    }
}

#[test]
fn deleting_a_file_frees_its_space() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        small_upper(f, "size=2m");
        f.mount();
        fails(Errno::NOSPC, std::fs::write("hog", pattern(3 * MIB)));
        remove("hog");
        eventually("the space is back", || free_bytes(&f.upper) > 3 * MIB / 2);
        write("next", pattern(MIB));
    });
}

/// Tries each change with no free inode, then with one more at a time, so that each of its steps fails once.
#[test]
fn running_out_of_inodes_at_any_step_changes_nothing() {
    for options in ["volatile", "disable=rename_flags", "disable=rename_whiteout:whiteout_devices"]
    {
        Sandbox::new().option(options).option("timeout=0").run(|f| {
            let (changes, states) = (changes(f), expected_states(f));
            populate_subject(&f.lower(&[]));
            let ballast = small_upper(f, "nr_inodes=120");
            f.mount();
            let (mut weights, mut refusals) = (0, 0);
            for (step, change) in changes.iter().enumerate() {
                while std::fs::write(ballast.join(weights.to_string()), "").is_ok() {
                    weights += 1;
                }
                while let Err(error) = change(&f.mountpoint) {
                    assert_eq!(Errno::from_io_error(&error), Some(Errno::NOSPC), "change {step}");
                    assert_eq!(survey("."), states[step], "change {step} failed");
                    refusals += 1;
                    weights -= 1;
                    remove(ballast.join(weights.to_string()));
                }
                assert_eq!(survey("."), states[step + 1], "change {step} succeeded");
            }
            assert!(refusals >= changes.len() / 2);
            remove(ballast);
            f.remount();
            assert_eq!(Some(&survey(".")), states.last());
        });
    }
}

#[test]
fn a_limit_on_address_space_leaves_no_dead_mount() {
    Sandbox::new().run(|f| {
        f.lower(&["file=content"]);
        let outcomes = [48, 80, 96, 128, 160, 192, 256, 320].map(|mib| {
            f.wrapper = vec!["prlimit".into(), format!("--as={}", mib * MIB)];
            let mounted = f.try_mount().is_ok();
            assert_eq!(is_mounted(&f.mountpoint), mounted, "under {mib} MiB");
            if mounted {
                append("file", "+");
                f.unmount();
            }
            mounted
        });
        assert!(!outcomes[0] && outcomes[7], "{outcomes:?}");
    });
}

/// Puts the upper on a disk of its own, and returns where that is mounted.
fn upper_on(f: &mut Fixture, storage: Storage, size_mib: u64) -> std::path::PathBuf {
    let disk = f.root.join("small");
    storage.mount(&disk, size_mib);
    f.move_upper_to(&disk);
    disk
}

#[test]
fn the_space_of_a_deleted_file_can_be_used_at_once() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        small_upper(f, "size=64m");
        f.mount();
        for _ in 0..10 {
            let file = open("scratch", OFlags::WRONLY | OFlags::CREATE);
            rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, 60 * MIB).unwrap();
            std::fs::remove_file("scratch").unwrap();
        }
    });
}

#[test]
fn saving_by_rename_needs_room_for_two_versions() {
    Sandbox::new().user(User::Root).option("flush_age=1h").run(|f| {
        f.lower(&[]);
        let size = free_bytes(&upper_on(f, Storage::Ext4, 32)) * 2 / 5;
        f.mount();
        for version in 0..4 {
            write("next", vec![version; size as usize]);
            rename("next", "saved");
        }
        f.remount();
        assert!(read_bytes("saved") == vec![3; size as usize]);
    });
}

/// Takes every block, and then what is left for inodes.
fn fill(disk: &Path) {
    let file = open(disk.join("ballast"), OFlags::WRONLY | OFlags::CREATE);
    for step in [MIB, 4096] {
        let grow = || {
            let end = file.metadata().unwrap().len();
            rustix::fs::fallocate(&file, rustix::fs::FallocateFlags::empty(), end, step)
        };
        while grow().is_ok() {}
    }
    (0..).find(|number| std::fs::create_dir(disk.join(format!("{number}"))).is_err());
}

#[test]
fn a_full_disk_can_be_mounted_to_make_room() {
    for (storage, has_state) in
        [(Storage::Ext4, true), (Storage::Ext4, false), (Storage::Xfs, true)]
    {
        Sandbox::new().user(User::Root).run(|f| {
            f.lower(&["kept=1", "log=2"]);
            let disk = upper_on(f, storage, 32);
            f.mount();
            write("hog", pattern(4 * MIB));
            append("log", pattern(MIB));
            f.unmount();
            if !has_state {
                remove(f.work.join("tricklefs.1"));
            }
            fill(&disk);
            assert!(f.try_mount().unwrap().contains("is full"));
            fails(Errno::NOSPC, try_append("kept", "+"));
            // XFS has no room for the whiteout.
            if storage == Storage::Xfs {
                write("log", "");
            }
            remove("log");
            remove("hog");
            append("kept", "+");
            mkdir("new");
            f.expect_tree(&["kept=1+", "new/"]);
        });
    }
}
