//! The contract on other filesystems and mount options than the usual ones.

use std::fs::File;
use std::path::Path;
use std::process::Command;

use rustix::fs::FileType;

use super::disk::{Disk, assert_holds, xfs_io};
use super::{NO_FLUSHING, barrier, figure, large, new, old};
use crate::harness::*;

/// Runs `work` with the upper on a new disk, and mounts again on the disk as it was at the end.
fn cut_power_after(f: &mut Fixture, mkfs: &str, options: &str, work: impl FnOnce(&Fixture)) {
    require_tool(mkfs.split(' ').next().unwrap());
    std::env::set_current_dir(&f.root).unwrap();
    sh(&format!(
        "mkdir disk; truncate -s 128M image; {mkfs} -q image; mount -o loop,{options} image disk"
    ));
    f.move_upper_to(f.root.join("disk"));
    f.option(NO_FLUSHING);
    f.mount();
    work(f);
    succeed(Command::new("cp").args(["--sparse=always", "image", "cut"]).current_dir(&f.root));
    f.unmount();
    let repair = if mkfs.contains("ext4") { "e2fsck -fy cut || [ $? = 1 ];" } else { "" };
    sh(&format!("umount disk; {repair} mount -o loop cut disk"));
    f.mount();
}

#[test]
fn small_replacements_are_old_or_new_on_ext4_without_ordered_data() {
    for (mkfs, options) in
        [("mkfs.ext4 -b4096", "data=writeback"), ("mkfs.ext4 -b4096 -O^has_journal", "")]
    {
        Sandbox::new().user(User::Root).run(|f| {
            let paths: Vec<_> = (0..20).map(|number| format!("{number}/file")).collect();
            f.lower(&[]);
            cut_power_after(f, mkfs, options, |f| {
                for path in &paths {
                    mkdir(Path::new(path).parent().unwrap());
                    write(path, old() + path);
                }
                barrier(f);
                rustix::fs::syncfs(File::open(&f.upper).unwrap()).unwrap();
                for path in &paths {
                    write(format!("{path}.new"), new() + path);
                    rename(format!("{path}.new"), path);
                }
                assert_eq!(f.status()["ordering"], "fsync");
            });
            paths.iter().for_each(|path| assert_holds(path, &[&(old() + path), &(new() + path)]));
        });
    }
}

#[test]
fn a_barrier_covers_the_index_on_ext4_without_a_journal() {
    Sandbox::new().user(User::Root).option("index=on").run(|f| {
        let lower = f.lower(&["one=1"]);
        link(lower.join("one"), lower.join("two"));
        cut_power_after(f, "mkfs.ext4 -b4096 -O^has_journal", "", |f| {
            set_mode("one", 0o600);
            barrier(f);
        });
        assert_eq!(mode("two"), "600");
    });
}

#[test]
fn a_barrier_covers_the_owners_of_symlinks_and_fifos_on_btrfs() {
    Sandbox::new().user(User::Root).run(|f| {
        f.lower(&[]);
        cut_power_after(f, "mkfs.btrfs", "commit=300", |f| {
            std::os::unix::fs::symlink("target", "symlink").unwrap();
            make_node("fifo", FileType::Fifo, 0).unwrap();
            barrier(f);
            rustix::fs::syncfs(File::open(&f.upper).unwrap()).unwrap();
            sh("chown -h 7:8 symlink fifo");
            barrier(f);
        });
        assert_eq!(sh("stat -c %u:%g symlink fifo"), "7:8\n7:8\n");
    });
}

#[test]
fn the_option_sync_covers_copies_and_passthrough() {
    for options in ["sync", "sync,io=passthrough"] {
        Disk::run(Storage::Ext4, |f, disk| {
            f.lower(&[]);
            f.option(&format!("{NO_FLUSHING},{options}"));
            f.mount();
            write("written", new());
            let (source, copy) = (File::open("written").unwrap(), File::create("copied").unwrap());
            let copied = rustix::fs::copy_file_range(source, None, copy, None, new().len());
            assert_eq!(copied, Ok(new().len()));
            disk.cut_power(f);
            assert_holds("written", &[&new()]);
            assert_holds("copied", &[&new()]);
        });
    }
}

#[test]
fn the_budget_paces_an_upper_on_a_kernel_overlay() {
    Disk::run(Storage::Ext4, |f, disk| {
        let at = disk.path.display();
        sh(&format!(
            "cd {at}; mkdir l u w outer; mount -t overlay -o lowerdir=l,upperdir=u,workdir=w o outer"
        ));
        f.move_upper_to(disk.path.join("outer"));
        f.lower(&[]);
        f.option(NO_FLUSHING);
        f.mount();
        write("file", large());
        let tune =
            |f: &Fixture, budget| succeed(tricklefs().arg("tune").arg(&f.mountpoint).arg(budget));
        let written = disk.written_during(|| {
            tune(f, "flush_age=0,flush_rate=4M");
            eventually("a part is flushed", || figure(f, "flushed_bytes") >= 2 * MIB);
        });
        let flushed = figure(f, "flushed_bytes");
        assert!((2 * MIB..flushed + 2 * MIB).contains(&written.bytes), "{written:?} of {flushed}");
        tune(f, "flush_rate=off");
    });
}

#[test]
fn saving_and_editing_lower_files_on_btrfs_takes_one_fsync_in_all() {
    Sandbox::new().user(User::Root).storage(Storage::Btrfs).option(NO_FLUSHING).run(|f| {
        f.lower(&["saved=1", "edited=1", "chmodded=1", "replaced=1"]);
        f.mount();
        assert_eq!(f.status()["ordering"], "transactions");
        write("small", "2");
        write("large", pattern(3 * MIB));
        let fsyncs = counting(f.daemon(), "fsync,fdatasync", || {
            rename("small", "saved");
            append("edited", "2");
            append("edited", "3");
            set_mode("chmodded", 0o600);
            rename("large", "replaced");
        });
        assert_eq!(fsyncs, 1, "that of the record");
    });
}

#[test]
fn a_rename_on_xfs_does_not_wait_for_a_file_that_is_partly_written() {
    Disk::run(Storage::Xfs, |f, disk| {
        f.lower(&["file=old"]);
        f.option(NO_FLUSHING);
        f.mount();
        write("new", pattern(16 * MIB));
        xfs_io("sync_range -bwa 0 1m", &f.upper.join("new"));
        let written = disk.written_during(|| rename("new", "file"));
        assert!(written.bytes < MIB, "{written:?}");
        disk.commit_journal();
        disk.cut_power(f);
        assert_eq!(read("file"), "old");
    });
}

/// btrfs misses a request for a commit that comes during the last one, and its timer is past the test's limit.
#[test]
fn large_renames_in_a_row_on_btrfs_wait_for_no_timer() {
    Sandbox::new().user(User::Root).run(|f| {
        f.lower(&[]);
        let names = ["a", "b", "c", "d"];
        cut_power_after(f, "mkfs.btrfs", "commit=3000", |f| {
            for name in names {
                write(name, old());
                write(format!("{name}.new"), pattern(3 * MIB));
            }
            names.iter().for_each(|name| rename(format!("{name}.new"), name));
            File::open(&f.upper).unwrap().sync_all().unwrap();
        });
        names.iter().for_each(|name| assert_holds(name, &[&old(), &pattern(3 * MIB)]));
    });
}

#[test]
fn recovery_on_btrfs_leaves_what_another_program_has_rewritten() {
    Sandbox::new().user(User::Root).storage(Storage::Btrfs).option("flush_age=1h,restart=off").run(
        |f| {
            f.lower(&["edited=from the lower", "saved=from the lower"]);
            f.mount();
            append("edited", "+");
            write("new", "from the mount");
            rename("new", "saved");
            f.signal_daemon(rustix::process::Signal::KILL);
            f.bury_daemon();
            // File times come from a coarse clock.
            std::thread::sleep(std::time::Duration::from_millis(20));
            ["edited", "saved"].iter().for_each(|name| write(f.upper.join(name), "short"));
            f.mount();
            f.expect_tree(&["edited=short", "saved=short"]);
        },
    );
}

#[test]
fn a_copy_that_btrfs_has_committed_unfinished_is_taken_back() {
    Sandbox::new().user(User::Root).storage(Storage::Btrfs).option("flush_age=1h,restart=off").run(
        |f| {
            f.lower(&["file=from the lower"]);
            f.mount();
            set_mode("file", 0o600);
            f.signal_daemon(rustix::process::Signal::KILL);
            f.bury_daemon();
            // The inode as a commit has it during the copy: short, and with the time of that moment.
            sh(&format!("truncate -s 4 {:?}", f.upper.join("file")));
            f.mount();
            f.expect_tree(&["file=from the lower"]);
        },
    );
}
