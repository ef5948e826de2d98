//! syncfs(2) where it reaches the daemon. The crash explorer checks what it leaves on the disk.

use std::fs::File;
use std::io::Write;
use std::process::Command;

use rustix::fs::{FallocateFlags, OFlags, fallocate, syncfs};

use super::disk::Disk;
use super::write_errors::{break_blocks_of, failing_disk};
use super::{NO_FLUSHING, barrier, figure, large, new};
use crate::harness::*;
use crate::run::{image, run, started};

fn mount_as_fuseblk(f: &mut Fixture, options: &str) {
    if !fuseblk_gets_syncfs() {
        skip("it needs Linux 6.18");
    }
    f.lower(&["lower=old"]);
    f.option(options);
    let mounted = mount_fuseblk(&f.option_string(), &f.mountpoint);
    assert!(mounted.status.success(), "{mounted:?}");
    std::env::set_current_dir(&f.mountpoint).unwrap();
}

#[test]
fn it_covers_mappings_and_an_unmount_still_waits_for_nothing() {
    Disk::run(Storage::Ext4, |f, disk| {
        mount_as_fuseblk(f, NO_FLUSHING);
        assert_eq!(f.status()["syncfs_is_barrier"], true);
        write("new", new());
        let mapping = Mapping::shared(&open("lower", OFlags::RDWR), 3);
        mapping.store(0, "new");
        let written = disk.written_during(|| syncfs(File::open(".").unwrap()).unwrap());
        assert!(written.bytes >= new().len() as u64);
        assert_eq!((figure(f, "dirty_inodes"), read(f.upper.join("lower"))), (0, "new".into()));
        drop(mapping);

        succeed(tricklefs().args(["tune", ".", "flush_rate=4K"]));
        write("slow", large());
        let mut waiting = Command::new("sync").args(["-f", "."]).spawn().unwrap();
        eventually("it waits", || f.status()["oldest_request"]["kind"] == "syncfs");
        waiting.kill().unwrap();
        waiting.wait().unwrap();
        f.unmount_without_waiting();
        let all = succeed(tricklefs().args(["status"]));
        assert!(all.contains("draining"), "{all}");
        succeed(tricklefs().args(["tune", "--all", "flush_rate=off"]));
        eventually("the drain is over", || daemons().is_empty());
    });
}

#[test]
fn it_reports_a_write_error() {
    Sandbox::new().run(|f| {
        let disk = failing_disk(f);
        mount_as_fuseblk(f, NO_FLUSHING);
        let mut file = File::create("doomed").unwrap();
        fallocate(&file, FallocateFlags::empty(), 0, MIB).unwrap();
        barrier(f);
        break_blocks_of(&f.upper.join("doomed"), &disk, &f.root.join("backing"));
        file.write_all(new().as_bytes()).unwrap();
        assert!(matches!(syncfs(&file), Err(Errno::IO | Errno::NOSPC)));
    });
}

#[test]
fn it_reports_a_write_error_in_a_run() {
    Sandbox::new().run(|f| {
        let (keep, disk) = (f.root.join("backing/disk/box"), failing_disk(f));
        image(f);
        let script = "dd if=/dev/zero of=/doomed bs=64K count=4; sync -f /; echo ready; read go
            echo lost 1<>/doomed; if sync -f /; then exit 1; fi; echo refused";
        let mut run =
            started(run(&["--lower", "lower0", "--keep", keep.to_str().unwrap()], script));
        break_blocks_of(&keep.join("upper/doomed"), &disk, &f.root.join("backing"));
        run.stdin.take().unwrap().write_all(b"go\n").unwrap();
        assert_eq!(run.wait_with_output().unwrap().stdout, b"refused\n");
    });
}
