//! Random programs against the fake disk, with changes landing in the middle of the flusher's calls.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use proptest::prelude::*;

use super::fake::{Program, Rig};
use crate::device::Device;
use crate::policy::{Cost, job_limit};
use crate::ranges::{PAGE, Ranges, whole_pages};
use crate::share::CREDIT;
use crate::tracker::{Generation, Phase};
use crate::{Barrier, FileId};

const FILES: FileId = 5;
/// This file is watched, and never reported otherwise.
const WATCHED: FileId = FILES;

#[derive(Clone, Debug)]
enum Edit {
    Write(FileId, Range<u64>),
    WriteAndSuspect(FileId, Range<u64>),
    Truncate(FileId, u64),
    Delete(FileId),
}

#[derive(Clone, Debug)]
enum Step {
    Edit(Edit),
    /// Happens inside one of the next calls to the disk.
    Race(Edit),
    Run(Duration),
    Steps(usize),
    LackDescriptors(Duration),
    Fsync(FileId, bool),
    WriteOut(FileId, Range<u64>),
    WriteWatched(Range<u64>),
    Barrier,
    WhenDurable(FileId),
}

fn range() -> impl Strategy<Value = Range<u64>> {
    (0..2_000_000u64, prop_oneof![1..9000u64, 1..900_000u64])
        .prop_map(|(start, length)| start..start + length)
}

fn edit() -> impl Strategy<Value = Edit> {
    prop_oneof![
        8 => (0..FILES, range()).prop_map(|(id, range)| Edit::Write(id, range)),
        1 => (0..FILES, range()).prop_map(|(id, range)| Edit::WriteAndSuspect(id, range)),
        1 => (0..FILES, 0..2_000_000u64).prop_map(|(id, size)| Edit::Truncate(id, size)),
        1 => (0..FILES).prop_map(Edit::Delete),
    ]
}

fn background_step() -> impl Strategy<Value = Step> {
    let time = || (0..1500u64).prop_map(Duration::from_millis);
    prop_oneof![
        6 => edit().prop_map(Step::Edit),
        4 => edit().prop_map(Step::Race),
        2 => time().prop_map(Step::Run),
        3 => (1..8usize).prop_map(Step::Steps),
        1 => time().prop_map(Step::LackDescriptors),
    ]
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        12 => background_step(),
        1 => (0..FILES, any::<bool>()).prop_map(|(id, data_only)| Step::Fsync(id, data_only)),
        1 => (0..FILES, range()).prop_map(|(id, range)| Step::WriteOut(id, range)),
        1 => range().prop_map(Step::WriteWatched),
        1 => Just(Step::Barrier),
        1 => (0..FILES).prop_map(Step::WhenDurable),
    ]
}

fn options() -> impl Strategy<Value = String> {
    let one_of = |values: &'static [&'static str]| proptest::sample::select(values);
    let caps = (one_of(&["off", "300K", "8M"]), one_of(&["off", "5", "400"]));
    (one_of(&["16K", "100K", "2M"]), caps, one_of(&["0", "700ms", "1h"]), one_of(&["off", "1M"])).prop_map(
        |(inflight, (rate, iops), age, dirty)| {
            format!("flush_inflight={inflight},flush_rate={rate},flush_iops={iops},flush_age={age},max_dirty={dirty}")
        },
    )
}

fn apply(program: &Program, edit: Edit) {
    match edit {
        Edit::Write(id, range) => program.write(id, range),
        Edit::WriteAndSuspect(id, range) => {
            program.write_silently(id, &range);
            program.writeback.suspect(id, || program.source(id));
        }
        Edit::Truncate(id, size) => program.truncate(id, size),
        Edit::Delete(id) => program.delete(id),
    }
}

struct Run {
    rig: Rig,
    /// Each with the versions that the files had when it was made.
    barriers: Vec<(Barrier, Vec<u64>)>,
    callbacks_left: Arc<AtomicUsize>,
    early_callbacks: Arc<AtomicUsize>,
}

impl Run {
    /// Plays the steps and lets the flusher finish, checking the invariants all the way.
    fn play(options: &str, has_cachestat: bool, steps: Vec<Step>) -> Run {
        let [callbacks_left, early_callbacks] = Default::default();
        let mut run =
            Run { rig: Rig::new(options), barriers: Vec::new(), callbacks_left, early_callbacks };
        run.rig.world().lacks_cachestat = !has_cachestat;
        for step in steps {
            run.take(step);
            check(&run.rig, &run.barriers);
        }
        run.rig.writeback.unwatch(WATCHED);
        run.run_until(Duration::MAX);
        run.rig.disk.races.lock().clear();
        run
    }

    fn run_until(&mut self, deadline: Duration) {
        self.rig.run_until(deadline, |rig| {
            check(rig, &self.barriers);
            rig.disk.now() >= deadline
        });
    }

    fn take(&mut self, step: Step) {
        let program = Program::clone(&self.rig);
        let writeback = &self.rig.writeback;
        match step {
            Step::Edit(edit) => apply(&program, edit),
            Step::Race(edit) => {
                self.rig.disk.races.lock().push_back(Box::new(move || apply(&program, edit)))
            }
            Step::Run(time) => self.run_until(program.disk.now() + time),
            Step::Steps(count) => (0..count).for_each(|_| _ = self.rig.step(Duration::MAX)),
            Step::LackDescriptors(time) => {
                self.rig.world().open_errno = Some(libc::EMFILE);
                self.run_until(program.disk.now() + time);
                self.rig.world().open_errno = None;
            }
            Step::Fsync(id, data_only) => program.fsync(id, data_only).unwrap(),
            Step::WriteOut(id, range) => {
                program.with_file(id, |file| writeback.write_out(id, file, range)).unwrap()
            }
            Step::WriteWatched(range) => {
                writeback.watch(WATCHED, program.source(WATCHED));
                program.write_silently(WATCHED, &range);
            }
            Step::Barrier => {
                let versions = self.rig.world().files.iter().map(|file| file.version).collect();
                self.barriers.push((writeback.barrier(), versions));
            }
            Step::WhenDurable(id) => {
                let index = self.rig.world().index(id);
                let version = self.rig.world().files[index].version;
                let (left, early) = (self.callbacks_left.clone(), self.early_callbacks.clone());
                left.fetch_add(1, SeqCst);
                let done = move || {
                    let file = &program.disk.world.lock().files[index];
                    early.fetch_add(
                        usize::from(!file.is_unlinked && file.durable_version < version),
                        SeqCst,
                    );
                    left.fetch_sub(1, SeqCst);
                };
                writeback.when_durable(id, Box::new(done));
            }
        }
    }
}

fn check(rig: &Rig, barriers: &[(Barrier, Vec<u64>)]) {
    for (_, versions) in
        barriers.iter().filter(|(barrier, _)| barrier.wait(Duration::ZERO).unwrap().done)
    {
        for (file, &version) in rig.world().files.iter().zip(versions) {
            assert!(
                file.is_unlinked || file.durable_version >= version,
                "a barrier missed file {}",
                file.id
            );
        }
    }
    let tracker = &rig.writeback.engine.state.lock().tracker;
    for file in rig.world().files.iter().filter(|file| !file.is_unlinked && file.id != WATCHED) {
        assert!(
            file.durable_version == file.version || tracker.key(file.id).is_some(),
            "{} is lost",
            file.id
        );
    }
    let entries = || tracker.outstanding(Generation::MAX);
    assert_eq!(tracker.bytes(), entries().map(|entry| entry.backlog()).sum());
    assert_eq!(tracker.ranges(), entries().map(|entry| entry.dirty.count()).sum());
    let queued =
        [Phase::Resting, Phase::Writing, Phase::Written].map(|phase| tracker.queue(phase).len());
    assert_eq!((queued.iter().sum(), entries().count()), (tracker.files(), tracker.files()));
}

proptest! {
    #![proptest_config(super::seeded())]

    /// `check` also shows that no racing write is marked clean, and that a barrier covers all before it.
    #[test]
    fn everything_drains(options in options(), cachestat: bool, steps in prop::collection::vec(any_step(), 0..50)) {
        let run = Run::play(&options, cachestat, steps);
        for file in run.rig.world().files.iter().filter(|file| !file.is_unlinked) {
            prop_assert_eq!((file.durable_version, file.dirty.len()), (file.version, 0));
        }
        let stats = run.rig.writeback.stats();
        prop_assert_eq!((stats.dirty_bytes, stats.dirty_inodes, stats.errors), (0, 0, 0));
        prop_assert_eq!((run.callbacks_left.load(SeqCst), run.early_callbacks.load(SeqCst)), (0, 0));
    }

    #[test]
    fn the_budget_is_never_exceeded(
        options in options(),
        cachestat: bool,
        steps in prop::collection::vec(background_step(), 0..40),
    ) {
        let run = Run::play(&options, cachestat, steps);
        let budget = run.rig.writeback.budget();
        let world = run.rig.world();
        prop_assert!(world.most_in_flight <= budget.flush_inflight);
        // Ahead of the caps may be: the current job, one that grew after it was booked, one booked for files that
        // then went, and the allowance that was saved up.
        let slack = job_limit(&budget).time(&budget) * 3 + CREDIT;
        let mut used_until = Duration::ZERO;
        let mut counted_until = Duration::ZERO;
        for access in &world.accesses {
            prop_assert!(access.cost.bytes <= budget.flush_inflight);
            let bytes = Cost { operations: 0, ..access.cost };
            let operations = Cost { bytes: 0, ..access.cost };
            used_until = used_until.max(access.at) + bytes.time(&budget);
            counted_until = counted_until.max(access.at) + operations.time(&budget);
            prop_assert!(used_until.max(counted_until) <= access.at + slack);
        }
    }

    #[test]
    fn ranges_match_a_set_of_pages(edits in prop::collection::vec((any::<bool>(), range()), 0..40)) {
        let (mut ranges, mut model) = (Ranges::default(), BTreeSet::new());
        let pages = |range: &Range<u64>| range.clone().step_by(PAGE as usize);
        for (is_insert, range) in edits {
            let whole = whole_pages(range.clone());
            prop_assert_eq!(ranges.first_in(&whole).map(|first| first.start), model.range(whole.clone()).next().copied());
            if is_insert {
                model.extend(pages(&whole));
                ranges.insert(range);
            } else {
                model.retain(|page| !whole.contains(page));
                ranges.remove(whole);
            }
            prop_assert_eq!(ranges.bytes(), model.len() as u64 * PAGE);
            prop_assert_eq!(ranges.count(), model.iter().filter(|&page| !model.contains(&(page + PAGE))).count());
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, ..super::seeded() })]

    /// However fast the writer, it is held near `max_dirty`, and the tracker's size with it.
    #[test]
    fn the_backlog_is_bounded(size in 4096..300_000u64, gap in 0..3u64, files in 1..30u64, rate in 1..50u64) {
        let mut rig = Rig::new(&format!("max_dirty=4M,flush_rate={rate}M,flush_age=1h"));
        for number in 0..(24 * super::MIB / size) {
            let offset = number / files * size * (1 + gap);
            rig.write(number % files, offset..offset + size);
            let delay = rig.writeback.throttle(size);
            rig.run_for(delay);
            let tracker = &rig.writeback.engine.state.lock().tracker;
            prop_assert!(tracker.bytes() <= 6 * super::MIB, "{}", tracker.bytes());
            prop_assert!(tracker.ranges() as u64 <= tracker.bytes() / PAGE);
        }
    }
}
