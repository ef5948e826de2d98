//! The crash explorer: it logs the block writes of short workloads, opens the disk as a crash may
//! have left it, and checks the durability contract. docs/dev/testing.md says how to run it.

mod contract;
mod device;
mod filesystems;
mod log;
mod machine;
mod recording;
mod report;
mod scenarios;
mod tree;
mod workloads;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::str::FromStr;

use device::Backing;
use fastrand::Rng;
use filesystems::Filesystem;
use machine::{Machine, Setup};
use parking_lot::Mutex;
use recording::Commits;
use report::Tally;
use scenarios::{Depth, Exploration, Scenario};
use workloads::{Step, WORKLOADS, Workload};

use crate::harness::{Sandbox, User, fuseblk_gets_syncfs, kernel_is_at_least, skip};

/// Mounting and unmounting mostly wait, so more threads than processors pay.
const THREADS: usize = 4;

struct Plan {
    depth: Depth,
    /// No job starts after this many, except in the first round of a full run.
    states: usize,
    seed: u64,
    /// Only jobs whose name has each of these words.
    only: String,
    options: String,
    plain: bool,
}

fn setting<T: FromStr>(name: &str, default: T) -> T {
    let name = format!("TRICKLEFS_EXPLORE_{name}");
    let Ok(text) = std::env::var(&name) else { return default };
    text.parse().unwrap_or_else(|_| panic!("{name} cannot be {text:?}"))
}

struct Job<'a> {
    name: String,
    setup: Setup<'a>,
    scenario: Scenario,
}

impl Plan {
    fn from_environment(depth: Depth, states: usize) -> Self {
        Self {
            depth,
            states: setting("STATES", states),
            seed: setting("SEED", 1),
            only: setting("ONLY", String::new()),
            options: setting("OPTIONS", String::new()),
            plain: setting("PLAIN", 0) != 0,
        }
    }

    /// One full round of some jobs.
    fn for_jobs(only: &str, options: &str) -> Self {
        let (only, options) = (only.to_owned(), options.to_owned());
        Self { depth: Depth::Full, states: 0, seed: 1, only, options, plain: false }
    }

    /// One round: each workload, on each filesystem, in each scenario.
    fn jobs(&self) -> Vec<Job<'_>> {
        let mut jobs = Vec::new();
        for filesystem in Filesystem::ALL {
            // Without a journal the contract leaves those to the kernel's writeback.
            let is_covered = |it: &&Workload| filesystem.has_journal() || !it.has_special_files();
            let can_run = |it: &&Workload| {
                (fuseblk_gets_syncfs() || !it.steps.contains(&Step::Syncfs))
                    && (kernel_is_at_least(6, 9) || !it.steps.contains(&Step::Restart))
                    && (self.depth == Depth::Full || !it.steps.contains(&Step::Pause))
            };
            for workload in WORKLOADS.iter().filter(is_covered).filter(can_run) {
                let setup =
                    Setup { filesystem, workload, options: &self.options, plain: self.plain };
                jobs.extend(Scenario::ALL.map(|scenario| Job {
                    name: format!("{filesystem:?} {} {scenario:?}", workload.name),
                    setup,
                    scenario,
                }));
            }
        }
        jobs.retain(|job| self.only.split_whitespace().all(|word| job.name.contains(word)));
        jobs.retain(|job| !self.plain || job.scenario != Scenario::ChangedLower);
        // A checkpoint is of the upper alone, and shows the lower layers as they are now.
        let can_restore = |job: &Job| !self.plain && job.scenario != Scenario::ChangedLower;
        jobs.retain(|job| !job.setup.workload.has_checkpoints() || can_restore(job));
        let logs_names = Scenario::PowerCut(Commits::OnlyNames);
        jobs.retain(|job| job.scenario != logs_names || job.setup.filesystem == Filesystem::Btrfs);
        assert!(!jobs.is_empty(), "no job's name has all of {:?}", self.only);
        Rng::with_seed(self.seed).shuffle(&mut jobs);
        jobs
    }

    fn explore(&self, root: &Path) -> Tally {
        if !Path::new("/dev/loop-control").exists() {
            skip("it needs loop devices");
        }
        Filesystem::ALL.into_iter().for_each(Filesystem::require_tools);
        let roots = (0..THREADS).map(|number| root.join(number.to_string()));
        let backings: Vec<_> =
            roots.map(|root| (Backing::serve(root.join("fuse")), root)).collect();
        let machines: Vec<_> =
            backings.into_iter().map(|(backing, root)| Machine::new(root, backing)).collect();
        let jobs = self.jobs();
        let queue = Mutex::new((0..).flat_map(|round| jobs.iter().map(move |job| (round, job))));
        let total = Mutex::new(Tally::default());
        let next = || {
            let (round, job) = queue.lock().next()?;
            let is_due = self.depth == Depth::Full && round == 0;
            (is_due || total.lock().states() < self.states).then_some((round, job))
        };
        std::thread::scope(|scope| {
            for mut machine in machines {
                let (next, total) = (&next, &total);
                scope.spawn(move || {
                    while let Some((round, job)) = next() {
                        let tally = self.run(&mut machine, job, round);
                        total.lock().add(&job.name, tally);
                    }
                    machine.switch_off();
                });
            }
        });
        let total = total.into_inner();
        eprintln!("seed {}: {total}", self.seed);
        total
    }

    fn run(&self, machine: &mut Machine, job: &Job, round: u32) -> Tally {
        // A job makes the same choices when it is run alone.
        let mut seed = DefaultHasher::new();
        (self.seed, &job.name, round).hash(&mut seed);
        let (rng, tally) = (Rng::with_seed(seed.finish()), Tally::default());
        Exploration { machine, setup: job.setup, depth: self.depth, rng, tally }.run(job.scenario)
    }
}

fn expect_no_violation(plan: Plan) {
    let seconds = if plan.depth == Depth::Full { 7200 } else { 300 } + plan.states as u64;
    Sandbox::new().user(User::Root).timeout(seconds).run(|f| {
        assert!(plan.explore(&f.root).violations.is_empty(), "the contract is violated");
    });
}

#[test]
fn a_sample_of_crash_states_keeps_the_contract() {
    expect_no_violation(Plan::from_environment(Depth::Sample, 400));
}

#[test]
#[ignore = "takes minutes"]
fn all_crash_states_keep_the_contract() {
    expect_no_violation(Plan::from_environment(Depth::Full, 10_000));
}

#[test]
fn a_write_error_during_recovery_is_remembered() {
    expect_no_violation(Plan::for_jobs("Ext4Ordered successive_daemons FailedWrite", ""));
}

#[test]
fn a_replaced_files_blocks_are_not_reused_before_the_rename_is_durable() {
    let plan = Plan::for_jobs("Ext4Writeback replace_several Never", "");
    expect_no_violation(Plan { states: 40, ..plan });
}

#[test]
fn names_that_btrfs_logs_without_their_data_are_taken_back() {
    expect_no_violation(Plan::for_jobs("Btrfs replace_small OnlyNames", ""));
}

#[test]
fn a_file_that_btrfs_has_committed_in_part_replaces_none_in_that_state() {
    expect_no_violation(Plan::for_jobs("Btrfs save_across_a_commit OnlyNames", ""));
}

#[test]
fn syncfs_is_a_barrier_and_is_caught_where_it_is_none() {
    let plan = |options| Plan::for_jobs("Ext4Ordered syncfs Never", options);
    Sandbox::new().user(User::Root).run(|f| {
        if !fuseblk_gets_syncfs() {
            skip("it needs Linux 6.18");
        }
        assert!(plan("").explore(&f.root.join("barrier")).violations.is_empty());
        assert!(!plan("disable=syncfs").explore(&f.root.join("none")).violations.is_empty());
    });
}

#[test]
fn a_volatile_mount_is_caught_breaking_the_contract() {
    let plan = Plan::for_jobs("Ext4Ordered copy_up_for_writes AfterEachStep", "volatile");
    Sandbox::new().user(User::Root).run(|f| {
        let violations = plan.explore(&f.root).violations;
        assert!(violations.iter().any(|violation| violation.contains("\"a/appended\" is")));
    });
}
