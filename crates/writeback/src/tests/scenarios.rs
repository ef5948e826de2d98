//! Named behaviours, on the fake disk.

use std::sync::mpsc;
use std::time::Duration;

use super::MIB;
use super::fake::{Program, Rig};
use crate::device::Device;
use crate::engine::Activity;
use crate::policy::{FILES_PER_WRITE, MAX_FILES};
use crate::ranges::PAGE;

const SECOND: Duration = Duration::from_secs(1);

fn is_durable(rig: &Rig, id: u64) -> bool {
    let mut world = rig.world();
    let file = world.file(id);
    file.durable_version == file.version
}

#[test]
fn a_file_deleted_young_is_never_written() {
    let mut rig = Rig::new("");
    rig.write(1, 0..10 * MIB);
    rig.write(2, 0..10 * MIB);
    rig.run_for(2 * SECOND);
    rig.delete(1);
    // Nobody reports this one.
    rig.world().file(2).is_unlinked = true;
    rig.finish();
    assert_eq!(rig.world().accesses.len(), 0);
    assert_eq!(rig.writeback.stats().dirty_inodes, 0);
}

#[test]
fn deleted_files_cost_no_time_under_a_cap() {
    let mut rig = Rig::new("flush_rate=1M,flush_age=0");
    for id in 0..300 {
        rig.write(id, 0..MIB);
        rig.world().file(id).is_unlinked = true;
    }
    rig.finish();
    assert!(rig.disk.now() < SECOND, "{:?}", rig.disk.now());
}

#[test]
fn a_log_is_written_in_large_pieces() {
    let mut rig = Rig::new("");
    for line in 0..10_000 {
        rig.write(1, line * 200..(line + 1) * 200);
        rig.run_for(Duration::from_millis(1));
    }
    rig.finish();
    assert!(rig.world().accesses.len() <= 8, "{} accesses", rig.world().accesses.len());
    assert!(is_durable(&rig, 1));
}

#[test]
fn a_hot_file_starves_neither_other_files_nor_a_barrier() {
    let mut rig = Rig::new("flush_rate=8M");
    rig.write(1, 0..16 * MIB);
    rig.write(2, 0..100);
    let barrier = rig.writeback.barrier();
    for tenth in 0..60 {
        rig.write(1, (16 + tenth) * MIB..(17 + tenth) * MIB);
        rig.run_for(SECOND / 10);
        assert!(tenth < 15 || is_durable(&rig, 2));
    }
    assert!(barrier.wait(Duration::ZERO).unwrap().done);
}

#[test]
fn a_steady_writer_is_synced_without_a_burst() {
    let mut rig = Rig::new("");
    for megabyte in 0..200 {
        rig.write(1, megabyte * MIB..(megabyte + 1) * MIB);
        rig.run_for(SECOND / 20);
        assert!(rig.writeback.stats().oldest_age_ms < 5000);
    }
    assert!(rig.world().accesses.iter().all(|access| access.cost.bytes <= 2 * MIB));
}

#[test]
fn small_files_are_all_written_before_any_is_synced() {
    let mut rig = Rig::new("");
    (0..2000).for_each(|id| rig.write(id, 0..100));
    rig.finish();
    let world = rig.world();
    assert_eq!(world.accesses.iter().position(|access| access.is_fsync), Some(2000));
    assert_eq!(world.accesses.len(), 4000);
    assert!(world.most_open <= FILES_PER_WRITE);
}

#[test]
fn holes_cost_nothing() {
    let mut rig = Rig::new("flush_rate=1M,flush_age=0");
    (0..100).for_each(|number| rig.write(1, number << 33..(number << 33) + 1));
    assert_eq!(rig.writeback.stats().dirty_bytes, 100 * PAGE);
    rig.finish();
    assert!(rig.disk.now() < SECOND);
    assert_eq!(rig.writeback.stats().flushed_bytes, 100 * PAGE);
}

#[test]
fn the_rate_cap_is_reached_and_can_be_lifted() {
    let mut rig = Rig::new("flush_rate=32M,flush_age=0");
    rig.write(1, 0..300 * MIB);
    rig.run_for(4 * SECOND);
    assert!((126 * MIB..=134 * MIB).contains(&rig.world().bytes_written()));
    assert!((30 * MIB..=34 * MIB).contains(&rig.writeback.stats().flush_rate));
    rig.writeback.tune(crate::Budget::default());
    rig.run_for(2 * SECOND);
    assert!(is_durable(&rig, 1));
    rig.run_for(2 * SECOND);
    assert_eq!(rig.writeback.stats().flush_rate, 0);
}

#[test]
fn a_burst_passes_the_default_throttle() {
    let rig = Rig::new("");
    rig.writeback.wrote(1, 0..512 * MIB, || rig.source(1));
    assert_eq!(rig.writeback.throttle(MIB), Duration::ZERO);
    rig.writeback.wrote(1, 0..u64::MAX, || rig.source(1));
    assert!(rig.writeback.throttle(u64::MAX) > SECOND);
    rig.world().now += 60 * SECOND;
    assert!(rig.writeback.stats().throttled_ms > 1000);
}

#[test]
fn writers_that_wait_together_count_once() {
    let rig = Rig::new("flush_rate=8M,max_dirty=32M");
    rig.writeback.wrote(1, 0..32 * MIB, || rig.source(1));
    let longest = (0..16).map(|_| rig.writeback.throttle(MIB)).max().unwrap();
    assert!(longest > SECOND);
    rig.world().now += 60 * SECOND;
    assert_eq!(u128::from(rig.writeback.stats().throttled_ms), longest.as_millis());
}

#[test]
fn a_writer_is_held_no_longer_than_its_backlog_lasts() {
    let mut rig = Rig::new("flush_rate=4M,max_dirty=512K");
    rig.write(1, 0..MIB);
    assert!(rig.writeback.throttle(MIB) > 5 * SECOND);
    assert!(!rig.writeback.end_throttle_if_drained());
    rig.run_for(SECOND);
    assert!(rig.writeback.end_throttle_if_drained());
    rig.world().now += 60 * SECOND;
    assert_eq!(rig.writeback.stats().throttled_ms, 1000);
}

#[test]
fn a_small_write_does_not_wait_behind_large_ones() {
    let rig = Rig::new("flush_rate=8M,max_dirty=32M");
    rig.writeback.wrote(1, 0..32 * MIB, || rig.source(1));
    assert!((0..16).map(|_| rig.writeback.throttle(MIB)).max().unwrap() > SECOND);
    assert!(rig.writeback.throttle(3) < SECOND / 100);
}

#[test]
fn files_that_ripen_one_by_one_are_synced_together() {
    let mut rig = Rig::new("");
    for id in 0..400 {
        rig.write(id, 0..PAGE);
        rig.run_for(SECOND / 200);
    }
    rig.run_for(3 * SECOND + SECOND / 3);
    assert!((0..400).all(|id| is_durable(&rig, id)));
    let synced: Vec<_> = rig.world().accesses.iter().map(|access| access.is_fsync).collect();
    let batches = synced.chunk_by(|a, b| a == b).filter(|run| run[0]).count();
    assert!(batches <= 10, "{batches} batches");
}

#[test]
fn the_number_of_entries_is_bounded() {
    let mut rig = Rig::new("flush_age=1h");
    for id in 0..MAX_FILES as u64 * 3 / 2 {
        rig.writeback.changed(id, || rig.source(id));
        let delay = rig.writeback.throttle(0);
        rig.run_for(delay);
    }
    assert!(rig.writeback.stats().dirty_inodes < MAX_FILES as u64 * 5 / 4);
}

#[test]
fn writes_wake_the_flusher_only_under_pressure() {
    let rig = Rig::new("max_dirty=8M");
    rig.write(1, 0..1);
    let asleep = Activity::Asleep { until: rig.writeback.budget().flush_age };
    rig.writeback.engine.state.lock().flusher = asleep;
    rig.write(1, 0..MIB);
    rig.write(2, 0..MIB);
    assert_eq!(rig.writeback.engine.state.lock().flusher, asleep);
    rig.write(2, 0..4 * MIB);
    assert_eq!(rig.writeback.engine.state.lock().flusher, Activity::Running);
}

#[test]
fn a_background_error_is_latched() {
    let mut rig = Rig::new("");
    let (sender, durable) = mpsc::channel();
    rig.write(1, 0..MIB);
    rig.writeback.when_durable(1, Box::new(move || sender.send(()).unwrap()));
    rig.world().write_errno = Some(libc::ENOSPC);
    rig.run_until(Duration::MAX, |rig| rig.writeback.stats().errors > 0);
    // The disk recovers, so the flusher's own fsync succeeds.
    rig.world().write_errno = None;
    rig.finish();
    assert_eq!(durable.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    assert!(rig.fsync(2, false).is_ok());
    assert_eq!(rig.fsync(1, true).unwrap_err().raw_os_error(), Some(libc::ENOSPC));
    assert!(rig.fsync(1, false).is_ok());
    assert_eq!(rig.writeback.barrier().wait(SECOND).unwrap_err().errno, libc::ENOSPC);
    assert!(rig.writeback.stats().last_error.unwrap().contains("No space left"));
}

#[test]
fn a_reused_id_inherits_no_error() {
    let mut rig = Rig::new("");
    rig.write(1, 0..MIB);
    rig.world().write_errno = Some(libc::EIO);
    rig.finish();
    rig.world().write_errno = None;
    rig.delete(1);
    assert!(rig.fsync(1, false).is_ok());
}

#[test]
fn fsync_reports_an_error_that_the_flusher_is_taking() {
    let mut rig = Rig::new("");
    let (program, (sender, result)) = (Program::clone(&rig), mpsc::channel());
    rig.truncate(1, 0);
    rig.world().write_errno = Some(libc::EIO);
    let during_fstat = Box::new(|| ());
    let during_fsync = Box::new(move || {
        program.disk.world.lock().write_errno = None;
        let (returned, wait) = mpsc::channel();
        program.disk.races.lock().push_back(Box::new(move || returned.send(()).unwrap()));
        std::thread::spawn(move || sender.send(program.fsync(1, false)).unwrap());
        wait.recv().unwrap();
        // Time for a wrong fsync to return its success.
        std::thread::sleep(Duration::from_millis(50));
    });
    rig.disk.races.lock().extend([during_fstat as Box<dyn FnOnce() + Send>, during_fsync]);
    rig.finish();
    assert_eq!(result.recv().unwrap().unwrap_err().raw_os_error(), Some(libc::EIO));
}

#[test]
fn a_dead_filesystem_does_not_hang_the_drain() {
    for open_errno in [None, Some(libc::EIO)] {
        let mut rig = Rig::new("");
        (0..50).for_each(|id| rig.write(id, 0..3 * MIB));
        rig.world().write_errno = Some(libc::EIO);
        rig.world().open_errno = open_errno;
        rig.finish();
        assert_eq!(rig.writeback.drain(None).unwrap_err().errno, libc::EIO);
    }
}

#[test]
fn a_watched_file_is_found_paced_and_then_left_alone() {
    for lacks_cachestat in [false, true] {
        let mut rig = Rig::new("");
        rig.world().lacks_cachestat = lacks_cachestat;
        rig.writeback.watch(1, rig.source(1));
        rig.write_silently(1, &(0..20 * MIB));
        rig.run_for(10 * SECOND);
        assert!(is_durable(&rig, 1));
        rig.run_for(60 * SECOND);
        let world = rig.world();
        assert!(world.accesses.iter().all(|access| access.id == 1 && access.cost.bytes <= 2 * MIB));
        assert!(world.accesses.iter().all(|access| access.at < 10 * SECOND));
    }
}

#[test]
fn a_barrier_ends_only_after_the_turn_is_given_back() {
    let mut rig = Rig::new("");
    rig.truncate(1, 0);
    let (barrier, (sender, was_done)) = (rig.writeback.barrier(), mpsc::channel());
    rig.truncate(2, 0);
    rig.writeback.barrier();
    // This runs in the same job, after the first file is synced.
    let look = move || sender.send(barrier.wait(Duration::ZERO).unwrap()).unwrap();
    rig.writeback.when_durable(2, Box::new(look));
    rig.finish();
    assert_eq!(was_done.recv(), Ok(crate::Progress { done: false, bytes_left: 0, inodes_left: 0 }));
}

#[test]
fn a_barrier_waits_for_the_heir_of_a_discarded_file() {
    let mut rig = Rig::new("flush_age=1h");
    rig.write(1, 0..MIB);
    let barrier = rig.writeback.barrier();
    let since = rig.writeback.dirty_since(1).unwrap();
    assert!(since.is_overdue());
    rig.delete(1);
    assert!(!barrier.wait(Duration::ZERO).unwrap().done);
    rig.write(2, 0..MIB);
    since.pass_to(2);
    drop(since);
    assert!(!barrier.wait(Duration::ZERO).unwrap().done);
    rig.run_for(10 * SECOND);
    assert!(barrier.wait(Duration::ZERO).unwrap().done && is_durable(&rig, 2));
}

#[test]
fn a_file_that_is_replaced_again_and_again_still_ages() {
    let mut rig = Rig::new("");
    rig.write(0, 0..MIB);
    for id in 1..=4 {
        rig.run_for(SECOND);
        rig.write(id, 0..MIB);
        rig.writeback.dirty_since(id - 1).inspect(|since| since.pass_to(id));
        rig.delete(id - 1);
    }
    assert!(rig.world().bytes_written() >= MIB);
}

#[test]
fn a_disk_that_stalls_lets_little_past_max_dirty() {
    let rig = Rig::new("max_dirty=64M");
    let now = rig.disk.now();
    rig.writeback.engine.state.lock().throttle.measured(1500 * MIB, SECOND, now);
    // The clock stands still, so each delay includes those before it.
    let mut written = 0;
    while rig.writeback.throttle(MIB) < SECOND / 2 {
        rig.write(1, written..written + MIB);
        written += MIB;
    }
    assert!((64 * MIB..82 * MIB).contains(&written), "{} MiB", written / MIB);
}
