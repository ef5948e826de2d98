//! A write that fails in the background.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, OFlags, fallocate};

use super::disk::{Disk, xfs_io};
use super::{barrier, figure, new};
use crate::harness::*;

pub fn failing_disk(f: &mut Fixture) -> Disk {
    let backing = f.root.join("backing");
    mount_tmpfs(&backing, "size=68m");
    Disk::new(Storage::Ext4, backing.join("disk"), 64, f)
}

/// Makes the blocks of one upper file fail, and no others: they become a hole in an image on a full filesystem.
pub fn break_blocks_of(file: &Path, disk: &Disk, backing: &Path) {
    let image = open(disk.image(), OFlags::WRONLY);
    fallocate(&image, FallocateFlags::empty(), 0, image.metadata().unwrap().len()).unwrap();
    for extent in xfs_io("fiemap", file).lines().skip(1) {
        let (first, last) = extent.rsplit(' ').next().unwrap().split_once("..").unwrap();
        let [first, last] = [first, last].map(|sector| sector.parse::<u64>().unwrap());
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&image, punch, first * 512, (last + 1 - first) * 512).unwrap();
    }
    fails(Errno::NOSPC, std::fs::write(backing.join("filler"), vec![0; 16 * MIB as usize]));
}

#[test]
fn a_background_error_reaches_fsync_the_barriers_status_and_the_log() {
    Sandbox::new().run(|f| {
        let (backing, log) = (f.root.join("backing"), f.root.join("log"));
        let disk = failing_disk(f);
        f.lower(&["unharmed=old"]);
        f.option(&format!("flush_age=0,log_file={}", log.display()));
        f.mount();
        let file = File::create("doomed").unwrap();
        fallocate(&file, FallocateFlags::empty(), 0, MIB).unwrap();
        barrier(f);
        break_blocks_of(&f.upper.join("doomed"), &disk, &backing);

        file.write_all_at(new().as_bytes(), 0).unwrap();
        eventually("the flusher has failed", || {
            figure(f, "errors") > 0 && figure(f, "dirty_inodes") == 0
        });
        // The disk is well again, so the kernel has nothing more to report.
        remove(backing.join("filler"));

        if f.can(Ability::Resend) {
            f.kill_server();
        }

        append("unharmed", new());
        File::open("unharmed").unwrap().sync_all().unwrap();
        let error = Errno::from_io_error(&file.sync_all().unwrap_err());
        assert!(matches!(error, Some(Errno::IO | Errno::NOSPC)), "{error:?}");
        file.sync_all().unwrap();
        drop(file);
        assert!(f.status()["last_error"].as_str().unwrap().contains("to the disk failed"));
        assert!(read(&log).contains("to the disk failed"));
        std::env::set_current_dir(&f.root).unwrap();
        for command in [&["sync"][..], &["unmount", "--wait"]] {
            let output = tricklefs().args(command).arg(&f.mountpoint).output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(
                !output.status.success() && message.contains("to the disk failed"),
                "{command:?}: {message}"
            );
        }
    });
}

#[test]
fn apply_is_refused_only_while_a_damaged_file_remains() {
    Sandbox::new().run(|f| {
        let backing = f.root.join("backing");
        let disk = failing_disk(f);
        let lower = f.lower(&[]);
        f.mount();
        f.allow_lower_changes();
        write("sound", new());
        let file = File::create("doomed").unwrap();
        fallocate(&file, FallocateFlags::empty(), 0, MIB).unwrap();
        barrier(f);
        break_blocks_of(&f.upper.join("doomed"), &disk, &backing);
        file.write_all_at(new().as_bytes(), 0).unwrap();
        file.sync_all().unwrap_err();
        drop(file);
        remove(backing.join("filler"));

        let apply = || tricklefs().arg("apply").arg(&f.mountpoint).output().unwrap();
        assert!(String::from_utf8_lossy(&apply().stderr).contains("damaged"));
        remove("doomed");
        assert!(apply().status.success());
        assert_eq!(list(lower), ["sound"]);
    });
}

#[test]
fn a_dead_disk_fails_the_barrier_and_lets_the_daemon_exit() {
    Disk::run(Storage::Xfs, |f, disk| {
        f.lower(&[]);
        f.option(super::NO_FLUSHING);
        f.mount();
        (0..50).for_each(|number| write(number.to_string(), new()));
        disk.shut_down();
        assert!(!tricklefs().arg("sync").arg(&f.mountpoint).output().unwrap().status.success());
        f.unmount();
    });
}
