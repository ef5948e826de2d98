//! What `tricklefs apply` leaves after a power cut.

use super::disk::Disk;
use super::{NO_FLUSHING, new, old, on_each_filesystem};
use crate::harness::*;

on_each_filesystem! {
    moved_files_are_durable,
    moved_files_are_durable_under_volatile,
    copied_files_are_durable,
}

fn apply_and_cut_power(f: &mut Fixture, disk: &Disk, option: &str) {
    let lower = disk.path.join("lower");
    let files = ["a/replaced", "a/chmodded", "a/deleted", "tree/file"];
    populate(&lower, &files.map(|path| format!("{path}={}", old())));
    disk.flush();
    f.lowers = vec![lower];
    f.option(option);
    f.mount();
    f.allow_lower_changes();
    sh("chmod 600 a/chmodded; rm a/deleted; mv tree moved");
    populate(".", &["a/replaced", "b/c/created"].map(|path| format!("{path}={}", new())));
    let expected = survey(".");
    succeed(tricklefs().arg("apply").arg(&f.mountpoint));
    disk.cut_power(f);
    assert!(list(&f.upper).is_empty());
    assert_eq!(survey(&f.lowers[0]), expected);
}

fn moved_files_are_durable(f: &mut Fixture, disk: &Disk) {
    apply_and_cut_power(f, disk, NO_FLUSHING);
}

fn moved_files_are_durable_under_volatile(f: &mut Fixture, disk: &Disk) {
    apply_and_cut_power(f, disk, "volatile");
}

fn copied_files_are_durable(f: &mut Fixture, disk: &Disk) {
    f.move_upper_to(f.root.join("elsewhere"));
    apply_and_cut_power(f, disk, NO_FLUSHING);
}
