//! Replace-by-rename across a power cut, and what recovery must leave alone.

use std::os::unix::fs::FileExt;
use std::time::Duration;

use rustix::fs::{FallocateFlags, OFlags, fallocate};
use rustix::process::Signal;

use super::disk::{Disk, assert_holds, fsync, xfs_io};
use super::{NO_FLUSHING, barrier, figure, large, new, old, on_each_filesystem};
use crate::harness::*;

on_each_filesystem! {
    a_small_replacement_is_old_or_new,
    a_large_replacement_is_old_or_new,
    a_large_replacement_writes_little_before_it_returns,
    a_chain_of_replacements_shows_one_of_them,
    a_replacement_by_a_file_of_an_earlier_mount_is_old_or_new,
    a_replacement_in_a_moved_directory_is_old_or_new,
    a_preallocated_or_overwritten_replacement_is_old_or_new,
    a_replacement_whose_attributes_then_change_is_old_or_new,
    a_half_written_replacement_is_old_or_new,
    an_fsynced_replacement_stays,
    a_replacement_behind_a_barrier_stays,
    a_replacement_that_was_changed_is_not_reverted,
    a_replacement_that_was_deleted_stays_deleted,
    a_killed_daemon_reverts_nothing,
    a_power_cut_after_a_kill_and_a_mount_loses_nothing,
    reserved_blocks_do_not_revert_a_whole_replacement,
    a_rollback_stops_at_the_last_durable_version,
    a_replacement_written_through_a_mapping_is_old_or_new,
    a_store_to_a_large_written_file_is_part_of_its_replacement,
    no_reader_gets_a_file_that_a_power_cut_has_left_incomplete,
    a_kill_alone_stops_no_reader,
    a_copy_with_a_time_out_of_range_keeps_its_data,
    a_rotated_log_keeps_what_was_durable,
    a_replacement_of_an_unwritten_file_is_old_or_new,
    a_replacement_that_is_still_written_past_the_daemon_is_old_or_new,
    a_file_that_is_replaced_again_and_again_becomes_durable,
    a_barrier_outlasts_the_replacement_or_deletion_of_its_files,
}

/// One is only in a lower, and the other is durable in the upper.
const TARGETS: [&str; 2] = ["dir/lower", "dir/upper"];

fn mount_with_targets(f: &mut Fixture) {
    f.lower(&[&format!("dir/lower={}", old()), &format!("dir/copied={}", old())]);
    f.option(NO_FLUSHING);
    f.mount();
    write("dir/upper", old());
    barrier(f);
}

fn replace_targets(content: &str) {
    for target in TARGETS {
        write("dir/temporary", content);
        rename("dir/temporary", target);
    }
}

#[track_caller]
fn assert_targets_hold(allowed: &[&str]) {
    TARGETS.into_iter().for_each(|target| assert_holds(target, allowed));
}

fn is_old_or_new(f: &mut Fixture, disk: &Disk, content: &str) {
    replace_targets(content);
    disk.commit_journal();
    disk.cut_power(f);
    assert_targets_hold(&[&old(), content]);
}

fn a_small_replacement_is_old_or_new(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    is_old_or_new(f, disk, &new());
}

fn a_large_replacement_is_old_or_new(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    is_old_or_new(f, disk, &large());
    let displaced = list(f.work.join("tricklefs.1/displaced"));
    assert_eq!(displaced.len(), TARGETS.len(), "the incomplete files are kept");
    // The recovery itself is durable or can be repeated.
    let recovered = tree(".");
    disk.cut_power(f);
    assert_eq!(tree("."), recovered);
}

fn a_large_replacement_writes_little_before_it_returns(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    let written = disk.written_during(|| replace_targets(&large()));
    assert!(written.bytes < 2 * MIB, "{written:?}");
    assert_targets_hold(&[&large()]);
}

fn a_chain_of_replacements_shows_one_of_them(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    let (first, second) = (large(), large() + "second");
    replace_targets(&first);
    replace_targets(&second);
    disk.commit_journal();
    disk.cut_power(f);
    assert_targets_hold(&[&old(), &first, &second]);
}

fn a_replacement_by_a_file_of_an_earlier_mount_is_old_or_new(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    write("small", new());
    write("large", large());
    f.signal_daemon(Signal::KILL);
    f.remount();
    rename("small", "dir/lower");
    rename("large", "dir/upper");
    disk.commit_journal();
    disk.cut_power(f);
    assert_targets_hold(&[&old(), &new(), &large()]);
}

fn a_replacement_in_a_moved_directory_is_old_or_new(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    replace_targets(&large());
    rename("dir", "moved");
    disk.commit_journal();
    disk.cut_power(f);
    assert_holds("moved/lower", &[&old(), &large()]);
    assert_holds("moved/upper", &[&old(), &large()]);
}

fn a_preallocated_or_overwritten_replacement_is_old_or_new(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    let content = large();
    write("overwritten", "x".repeat(content.len()));
    let preallocated = open("preallocated", OFlags::CREATE | OFlags::WRONLY);
    fallocate(preallocated, FallocateFlags::empty(), 0, content.len() as u64).unwrap();
    barrier(f);
    for (source, target) in ["overwritten", "preallocated"].into_iter().zip(TARGETS) {
        open(source, OFlags::WRONLY).write_all_at(content.as_bytes(), 0).unwrap();
        // Reading gives pages to blocks that were never written.
        read(source);
        rename(source, target);
    }
    disk.commit_journal();
    disk.cut_power(f);
    assert_targets_hold(&[&old(), &content]);
}

fn a_replacement_whose_attributes_then_change_is_old_or_new(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    replace_targets(&large());
    set_mode("dir/copied", 0o600);
    for path in ["dir/lower", "dir/upper", "dir/copied"] {
        set_times(path, (1000, 0));
        set_mode(path, 0o640);
        set_times(path, (2000, 0));
    }
    disk.commit_journal();
    disk.cut_power(f);
    assert_targets_hold(&[&old(), &large()]);
    assert_holds("dir/copied", &[&old()]);
}

/// The kernel's own writeback may send any part first. With the end on the disk, the size is right.
fn a_half_written_replacement_is_old_or_new(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    replace_targets(&large());
    TARGETS
        .into_iter()
        .for_each(|target| _ = xfs_io("sync_range -bwa 12m 12m", &f.upper.join(target)));
    disk.commit_journal();
    disk.cut_power(f);
    assert_targets_hold(&[&old(), &large()]);
}

fn an_fsynced_replacement_stays(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    replace_targets(&large());
    TARGETS.into_iter().for_each(fsync);
    disk.cut_power(f);
    assert_targets_hold(&[&large()]);
}

fn a_replacement_behind_a_barrier_stays(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    replace_targets(&large());
    barrier(f);
    disk.cut_power(f);
    assert_targets_hold(&[&large()]);
}

/// A file that was cut short, or given a hole, looks like one that arrived incomplete.
fn a_replacement_that_was_changed_is_not_reverted(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    replace_targets(&large());
    set_mode("dir/copied", 0o600);
    for path in ["dir/lower", "dir/upper", "dir/copied"] {
        let file = open(path, OFlags::WRONLY);
        file.set_len(0).unwrap();
        file.write_all_at(b"changed", 0).unwrap();
    }
    fsync("dir/upper");
    disk.commit_journal();
    disk.cut_power(f);
    assert_holds("dir/upper", &["changed"]);
    for path in ["dir/lower", "dir/copied"] {
        assert_holds(path, &["", "changed", "\0\0\0\0\0\0\0"]);
    }
}

fn a_replacement_that_was_deleted_stays_deleted(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    replace_targets(&large());
    TARGETS.into_iter().for_each(remove);
    fsync("dir");
    disk.cut_power(f);
    assert_eq!(list("dir"), ["copied"]);
}

fn a_killed_daemon_reverts_nothing(f: &mut Fixture, _: &Disk) {
    mount_with_targets(f);
    replace_targets(&large());
    set_mode("dir/copied", 0o600);
    f.signal_daemon(Signal::KILL);
    f.remount();
    assert_targets_hold(&[&large()]);
    assert_eq!(mode("dir/copied"), "600");
}

fn a_power_cut_after_a_kill_and_a_mount_loses_nothing(f: &mut Fixture, disk: &Disk) {
    a_killed_daemon_reverts_nothing(f, disk);
    disk.commit_journal();
    disk.cut_power(f);
    assert_targets_hold(&[&old(), &large()]);
    assert_holds("dir/copied", &[&old()]);
}

fn reserved_blocks_do_not_revert_a_whole_replacement(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    let file = open("reserved", OFlags::CREATE | OFlags::WRONLY);
    fallocate(&file, FallocateFlags::empty(), 0, 8 * MIB).unwrap();
    file.write_all_at(large().as_bytes(), 8 * MIB).unwrap();
    drop(file);
    let content = read("reserved");
    rename("reserved", "dir/upper");
    fsync(f.upper.join("dir/upper"));
    disk.commit_journal();
    disk.cut_power(f);
    assert_holds("dir/upper", &[&content]);
}

fn a_rollback_stops_at_the_last_durable_version(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    let (durable, last) = (large(), large().replace(' ', "_") + "last");
    write("dir/before", &durable);
    fsync("dir/before");
    rename("dir/before", TARGETS[0]);
    write("dir/after", &durable);
    rename("dir/after", TARGETS[1]);
    fsync(TARGETS[1]);
    replace_targets(&last);
    disk.commit_journal();
    disk.cut_power(f);
    assert_targets_hold(&[&durable, &last]);
}

fn a_replacement_written_through_a_mapping_is_old_or_new(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    let content = new();
    for (target, is_prewritten) in TARGETS.into_iter().zip([true, false]) {
        let file = open("mapped", OFlags::CREATE | OFlags::RDWR);
        match is_prewritten {
            true => file.write_all_at(&vec![0; content.len()], 0).unwrap(),
            false => file.set_len(content.len() as u64).unwrap(),
        }
        let mapping = Mapping::shared(&file, content.len());
        mapping.store(0, &content);
        rename("mapped", target);
    }
    disk.commit_journal();
    disk.cut_power(f);
    assert_targets_hold(&[&old(), &content]);
}

fn a_store_to_a_large_written_file_is_part_of_its_replacement(f: &mut Fixture, _: &Disk) {
    mount_with_targets(f);
    let file = open("mapped", OFlags::CREATE | OFlags::RDWR);
    file.write_all_at(&vec![b'-'; 33 << 20], 0).unwrap();
    let mapping = Mapping::shared(&file, 4096);
    mapping.store(0, "header");
    rename("mapped", TARGETS[0]);
    assert_eq!(&read(f.upper.join(TARGETS[0]))[..7], "header-");
}

/// What `diff`, `export` and a read-only mount say on stderr, where they fail.
fn refusals_of_readers(f: &Fixture) -> Vec<String> {
    let (options, target) = (f.option_string(), f.mountpoint.display());
    let readers = [
        format!("tricklefs diff -o {options}"),
        format!("tricklefs export -o {options} --output - >/dev/null"),
        format!("tricklefs -o {options},ro {target} && tricklefs unmount --wait {target}"),
    ];
    let refusal = |script| {
        let output = std::process::Command::new("sh").arg("-c").arg(script).output().unwrap();
        (!output.status.success()).then(|| String::from_utf8(output.stderr).unwrap())
    };
    let before = tree(&f.work);
    let refusals = readers.into_iter().filter_map(refusal).collect();
    assert!(tree(&f.work) == before, "a reader has changed the workdir");
    refusals
}

fn no_reader_gets_a_file_that_a_power_cut_has_left_incomplete(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    let changes: [fn(); 2] = [|| replace_targets(&large()), || set_mode("dir/copied", 0o600)];
    for change in changes {
        change();
        disk.commit_journal();
        disk.shut_down();
        disk.restart(f);
        // This caches the zeros of missing blocks.
        tree(&f.upper);
        let refusals = refusals_of_readers(f);
        assert_eq!(refusals.len(), 3, "{refusals:?}");
        assert!(refusals.iter().all(|it| it.contains("incomplete; recover it")), "{refusals:?}");
        let check = format!("tricklefs check -o {}", f.option_string());
        sh(&format!("{check} || test $? = 4; {check} --repair"));
        assert_eq!(refusals_of_readers(f), [""; 0]);
        f.mount();
        assert_targets_hold(&[&old()]);
    }
}

fn a_kill_alone_stops_no_reader(f: &mut Fixture, _: &Disk) {
    mount_with_targets(f);
    replace_targets(&large());
    set_mode("dir/copied", 0o600);
    f.signal_daemon(Signal::KILL);
    f.bury_daemon();
    assert_eq!(refusals_of_readers(f), [""; 0]);
    f.mount();
    assert_targets_hold(&[&large()]);
}

fn a_copy_with_a_time_out_of_range_keeps_its_data(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    set_times("dir/copied", (1 << 35, 0));
    disk.commit_journal();
    disk.cut_power(f);
    assert_holds("dir/copied", &[&old()]);
}

fn a_rotated_log_keeps_what_was_durable(f: &mut Fixture, disk: &Disk) {
    f.lower(&[&format!("from-below={}", large())]);
    mount_with_targets(f);
    write("behind-barrier", large());
    barrier(f);
    write("fsynced", large());
    fsync("fsynced");
    let logs = ["from-below", "behind-barrier", "fsynced"];
    for (log, target) in logs.into_iter().zip(["dir/lower", "dir/upper", "dir/copied"]) {
        append(log, large());
        rename(log, target);
        write(log, "next");
    }
    disk.commit_journal();
    disk.cut_power(f);
    for target in ["dir/lower", "dir/upper", "dir/copied"] {
        assert!(read(target).starts_with(&large()), "{target}");
    }
}

fn a_replacement_of_an_unwritten_file_is_old_or_new(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    let (lesser, greater) = (pattern(4 * MIB), large());
    for (name, first, second) in [("growing", &lesser, &greater), ("shrinking", &greater, &lesser)]
    {
        write(name, first);
        write("temporary", second);
        rename("temporary", name);
    }
    disk.commit_journal();
    disk.cut_power(f);
    ["growing", "shrinking"].into_iter().for_each(|name| assert_holds(name, &[&lesser, &greater]));
}

fn a_replacement_that_is_still_written_past_the_daemon_is_old_or_new(f: &mut Fixture, disk: &Disk) {
    f.option("io=passthrough");
    mount_with_targets(f);
    let file = open("temporary", OFlags::CREATE | OFlags::RDWR);
    file.write_all_at(large().as_bytes(), 0).unwrap();
    set_times("temporary", (1000, 0));
    rename("temporary", "dir/upper");
    file.write_all_at(b"more", large().len() as u64).unwrap();
    drop(file);
    disk.commit_journal();
    disk.cut_power(f);
    assert!([old(), large()].iter().any(|start| read("dir/upper").starts_with(start)));
}

fn a_file_that_is_replaced_again_and_again_becomes_durable(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    succeed(tricklefs().arg("tune").arg(&f.mountpoint).arg("flush_age=2s"));
    let (content, before) = (pattern(3 * MIB), disk.written().bytes);
    eventually("a version is written", || {
        replace_targets(&content);
        std::thread::sleep(Duration::from_millis(300));
        disk.written().bytes > before + 6 * MIB
    });
}

fn a_barrier_outlasts_the_replacement_or_deletion_of_its_files(f: &mut Fixture, disk: &Disk) {
    mount_with_targets(f);
    succeed(tricklefs().arg("tune").arg(&f.mountpoint).arg("flush_rate=1M"));
    let (awaited, later) = (large(), large() + "later");
    replace_targets(&awaited);
    write("deleted", &awaited);
    let flushed = figure(f, "flushed_bytes");
    let mut sync = tricklefs().arg("sync").arg(&f.mountpoint).spawn().unwrap();
    eventually("the directories are done", || {
        figure(f, "flushed_bytes") > flushed && figure(f, "dirty_inodes") <= 3
    });
    replace_targets(&later);
    remove("deleted");
    assert!(sync.wait().unwrap().success());
    disk.cut_power(f);
    assert_targets_hold(&[&later]);
    assert_missing("deleted");
}
