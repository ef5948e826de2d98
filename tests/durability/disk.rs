//! A disk image under an overlay's upper directory.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{major, minor};

use crate::harness::*;

pub struct Disk {
    pub path: PathBuf,
}

/// The device's own counters.
#[derive(Clone, Copy, Debug)]
pub struct Written {
    pub requests: u64,
    pub bytes: u64,
}

impl Disk {
    /// Runs a test whose upper is on a new disk, and whose lowers are not.
    pub fn run(storage: Storage, test: impl FnOnce(&mut Fixture, &Disk)) {
        Sandbox::new().run(|f| {
            let disk = Disk::new(storage, f.root.join("disk"), 400, f);
            test(f, &disk);
        });
    }

    pub fn new(storage: Storage, path: PathBuf, size_mib: u64, f: &mut Fixture) -> Disk {
        storage.mount(&path, size_mib);
        let disk = Disk { path };
        if storage == Storage::Ext4 {
            // Only a test may commit the journal or write to the disk.
            succeed(
                Command::new("mount").arg("-oremount,noinit_itable,commit=600").arg(&disk.path),
            );
        }
        disk.hold_upper_of(f, "first");
        disk
    }

    pub fn hold_upper_of(&self, f: &mut Fixture, name: &str) {
        f.move_upper_to(self.path.join(name));
        self.flush();
    }

    pub fn image(&self) -> PathBuf {
        self.path.with_extension("img")
    }

    /// Makes all of this one image durable.
    pub fn flush(&self) {
        rustix::fs::syncfs(File::open(&self.path).unwrap()).unwrap();
    }

    /// Commits names and sizes without their data, as any other program's fsync may.
    pub fn commit_journal(&self) {
        let path = self.path.join("unrelated");
        write(&path, "x");
        fsync(path);
    }

    pub fn written(&self) -> Written {
        let device = stat(&self.path).dev();
        let counters = read(format!("/sys/dev/block/{}:{}/stat", major(device), minor(device)));
        let counter =
            |index| counters.split_whitespace().nth(index).unwrap().parse::<u64>().unwrap();
        Written { requests: counter(4), bytes: counter(6) * 512 }
    }

    pub fn written_during(&self, action: impl FnOnce()) -> Written {
        let before = self.written();
        action();
        let after = self.written();
        Written { requests: after.requests - before.requests, bytes: after.bytes - before.bytes }
    }

    /// Loses all that has not reached the device, and mounts the disk and the overlay again.
    pub fn cut_power(&self, f: &mut Fixture) {
        self.shut_down();
        self.restart(f);
        f.mount();
    }

    pub fn shut_down(&self) {
        write(self.path.join("canary"), "lost");
        // A shutdown hits whichever filesystem holds the path.
        assert!(is_mounted(&self.path));
        xfs_io("shutdown", &self.path);
    }

    /// Leaves the overlay unmounted.
    pub fn restart(&self, f: &mut Fixture) {
        if is_mounted(&f.mountpoint) {
            f.unmount();
        }
        eventually("the disk is free", || nix::mount::umount(&self.path).is_ok());
        succeed(Command::new("mount").arg("-oloop").arg(self.image()).arg(&self.path));
        let canary = content(self.path.join("canary"));
        assert_ne!(canary.as_deref(), Some("lost"), "the cut lost nothing, so it proves nothing");
    }
}

/// The commands used here work on ext4 too.
pub fn xfs_io(command: &str, path: &Path) -> String {
    succeed(Command::new(require_tool("xfs_io")).args(["-x", "-c", command]).arg(path))
}

#[track_caller]
pub fn fsync(path: impl AsRef<Path>) {
    File::open(path).unwrap().sync_all().unwrap();
}

pub fn content(path: impl AsRef<Path>) -> Option<String> {
    path.as_ref().exists().then(|| read(path))
}

/// Compares without printing megabytes.
#[track_caller]
pub fn assert_holds(path: &str, allowed: &[&str]) {
    let found = content(path).unwrap_or_else(|| panic!("{path} is missing"));
    assert!(
        allowed.contains(&found.as_str()),
        "{path} holds {} other bytes, {} of them zero",
        found.len(),
        found.matches('\0').count()
    );
}
