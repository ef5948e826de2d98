//! What goes wrong around a workload, and the check of each state that this leaves.

use std::collections::BTreeMap;

use fastrand::Rng;
use rustix::process::Signal;

use super::contract::Contract;
use super::device::Failure;
use super::log::{Cut, Image, Log, Position};
use super::machine::{Machine, Setup};
use super::recording::{Commits, Promises, record};
use super::report::{Origin, Tally};
use super::tree::{Tree, read_tree};
use super::workloads::{ENDINGS, Step, content};
use crate::harness::{try_xattr, write};

const MOST_LOGGED: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scenario {
    /// Some states get a second cut, during their recovery.
    PowerCut(Commits),
    /// Then the disk recovers, and the overlay is mounted once more before the machine restarts.
    FailedWrite,
    /// The daemon is ended after a step, and lower files that were copied up change.
    ChangedLower,
}

impl Scenario {
    pub const ALL: [Self; 6] = [
        Self::PowerCut(Commits::Never),
        Self::PowerCut(Commits::AfterEachStep),
        Self::PowerCut(Commits::Constantly),
        Self::PowerCut(Commits::OnlyNames),
        Self::FailedWrite,
        Self::ChangedLower,
    ];
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    /// A few of each run's flushes, writes and steps.
    Sample,
    /// All of them.
    Full,
}

pub struct Exploration<'a> {
    pub machine: &'a mut Machine,
    pub setup: Setup<'a>,
    pub depth: Depth,
    pub rng: Rng,
    pub tally: Tally,
}

impl Exploration<'_> {
    pub fn run(mut self, scenario: Scenario) -> Tally {
        match scenario {
            Scenario::PowerCut(commits) => self.cut_power(commits),
            Scenario::FailedWrite => self.fail_writes(),
            Scenario::ChangedLower => self.change_lower(),
        }
        self.tally
    }

    fn choose<T>(&mut self, mut points: Vec<T>, for_a_sample: usize) -> Vec<T> {
        if self.depth == Depth::Sample {
            self.rng.shuffle(&mut points);
            points.truncate(for_a_sample);
        }
        points
    }

    fn steps_with_ending(&mut self) -> Vec<Step> {
        [self.setup.workload.steps, &[self.rng.choice(ENDINGS).unwrap()]].concat()
    }

    fn cut_power(&mut self, commits: Commits) {
        let steps = self.steps_with_ending();
        let promises = record(self.machine, self.setup, &steps, commits, None);
        let (log, start) = (self.machine.device.log(), Position::default());
        let mut flushes = log.cuts_at_flushes(start);
        // The last one shows whether the ending made all durable.
        let last = flushes.pop();
        // A loop of fsyncs makes hundreds that are alike.
        if commits == Commits::OnlyNames {
            self.rng.shuffle(&mut flushes);
            flushes.truncate(MOST_LOGGED);
        }
        let flushes: Vec<Cut> = self.choose(flushes, 3).into_iter().chain(last).collect();
        let between = log.cuts_between_flushes(start, flushes.len(), &mut self.rng);
        for (origin, cuts) in [(Origin::AtFlush, flushes), (Origin::BetweenFlushes, between)] {
            for cut in cuts {
                let (contracts, place) = (promises.at(&cut), cut.describe());
                let place = format!("ending with {:?}, {place}", steps.last().unwrap());
                let Some(tree) = self.try_state(origin, &place, log.image_at(&cut), &contracts)
                else {
                    continue;
                };
                if self.setup.workload.has_checkpoints() {
                    // The restores of its checkpoints have changed the state that was just tried.
                    if self.rng.u8(..4) == 0 && self.boot(log.image_at(&cut)).is_ok() {
                        self.machine.mount(self.setup).unwrap();
                        self.cut_recovery(
                            &place,
                            &contracts,
                            self.machine.tree(self.setup).unwrap(),
                        );
                    }
                } else if !self.setup.plain && (self.machine.has_warned() || self.rng.u8(..16) == 0)
                {
                    self.cut_recovery(&place, &contracts, tree);
                }
            }
        }
    }

    /// The overlay has just been mounted on a crash state, and shows `tree`.
    fn cut_recovery(&mut self, first: &str, contracts: &[&Contract], tree: Tree) {
        self.machine.commit(self.setup).unwrap();
        if let Err(error) = self.machine.command(self.setup, Step::Barrier) {
            return self
                .tally
                .violations
                .push(format!("{first}: no barrier after recovery: {error}"));
        }
        let (log, start) = (self.machine.device.log(), Position::default());
        let mut cuts = log.cuts_at_flushes(start);
        let (last, settled) = (cuts.pop().unwrap(), Contract::exactly(tree));
        // The first is the state that was just tried.
        cuts.retain(|cut| *cut != Cut::at_flush(0));
        cuts.extend(log.cuts_between_flushes(start, 2, &mut self.rng));
        for cut in self.choose(cuts, 2) {
            let place = format!("{first}, and in recovery {}", cut.describe());
            self.try_state(Origin::DuringRecovery, &place, log.image_at(&cut), contracts);
        }
        if last != Cut::at_flush(0) {
            let place = format!("{first}, and after recovery and a barrier");
            self.try_state(Origin::DuringRecovery, &place, log.image_at(&last), &[&settled]);
        }
    }

    fn fail_writes(&mut self) {
        let steps = self.steps_with_ending();
        let commits = self.rng.choice([Commits::Never, Commits::AfterEachStep]).unwrap();
        record(self.machine, self.setup, &steps, commits, None);
        let mut failures = self.machine.device.possible_failures();
        // Without a journal, a lost write of metadata damages the filesystem itself.
        if !self.setup.filesystem.has_journal() && !self.setup.plain {
            failures.retain(|failure| matches!(failure, Failure::DataFrom(_)));
        }
        for failure in self.choose(failures, 3) {
            let promises = record(self.machine, self.setup, &steps, commits, Some(failure));
            // Runs differ a little, so this one may have had fewer writes.
            let Some(failed_at) = self.machine.device.first_failure() else { continue };
            self.machine.device.stop_failing();
            self.machine.unmount();
            // A filesystem that has shut itself down refuses these, and a barrier may report the loss.
            let again = self.machine.mount(self.setup);
            let again = again.and_then(|()| self.machine.command(self.setup, Step::Barrier));
            self.machine.unmount();
            self.machine.switch_off();
            let place = format!(
                "ending with {:?}, commits {commits:?}, failing {failure:?}, next barrier {}",
                steps.last().unwrap(),
                if again.is_ok() { "passed" } else { "failed" },
            );
            let (log, image) = (self.machine.device.log(), self.machine.device.image());
            let rebooted = format!("{place}, rebooted");
            self.try_state(Origin::AfterFailedWrite, &rebooted, image, &[promises.latest()]);
            self.cut_after_failure(&place, &log, failed_at, &promises);
        }
    }

    fn cut_after_failure(
        &mut self,
        place: &str,
        log: &Log,
        failed_at: Position,
        promises: &Promises,
    ) {
        let from = Position { flushes: failed_at.flushes + 1, writes: 0 };
        let mut cuts = log.cuts_at_flushes(from);
        // The last is the state after the reboot.
        cuts.pop();
        cuts.extend(log.cuts_between_flushes(from, 2, &mut self.rng));
        if let Some(cut) = self.rng.choice(cuts) {
            let place = format!("{place}, {}", cut.describe());
            self.try_state(
                Origin::AfterFailedWrite,
                &place,
                log.image_at(&cut),
                &promises.at(&cut),
            );
        }
    }

    fn change_lower(&mut self) {
        let steps = self.setup.workload.steps;
        for count in self.choose((1..=steps.len()).collect(), 2) {
            let promises = record(self.machine, self.setup, &steps[..count], Commits::Never, None);
            let signal = self.rng.choice([Signal::KILL, Signal::TERM]).unwrap();
            self.machine.end_daemons(signal);
            self.rewrite_hidden_lower_files();
            let place = format!("{signal:?} after step {count}");
            // The daemon's end loses nothing, whether or not the machine restarts cleanly.
            let present = promises.latest().present();
            if self.rng.bool() {
                self.machine.switch_off();
                let (place, image) = (place + ", rebooted", self.machine.device.image());
                self.try_state(Origin::AfterKill, &place, image, &[&present]);
            } else {
                let outcome = self.mount_and_check(&[&present]);
                self.tally.count(Origin::AfterKill, &place, outcome);
            }
        }
    }

    fn rewrite_hidden_lower_files(&self) {
        let (lower, upper) = (self.machine.lower(self.setup), self.machine.upper());
        for (name, inode) in read_tree(&lower).unwrap() {
            let copy = upper.join(&name);
            let has_data = copy.is_file() && try_xattr(&copy, "trusted.overlay.metacopy").is_err();
            if inode.kind.is_file() && has_data {
                write(lower.join(name), content("changed lower", inode.data.len()));
            }
        }
    }

    /// Returns the tree that the state shows, if that keeps the contracts.
    fn try_state(
        &mut self,
        origin: Origin,
        place: &str,
        image: Image,
        contracts: &[&Contract],
    ) -> Option<Tree> {
        // The filesystem may then lose a file by itself, as a run without the overlay shows.
        let is_unsafe = contracts.iter().any(|contract| contract.needs_journal);
        if is_unsafe && !self.setup.filesystem.has_journal() && !self.setup.plain {
            return None;
        }
        let outcome = self.boot(image).and_then(|()| self.mount_and_check(contracts));
        self.tally.count(origin, place, outcome)
    }

    fn boot(&mut self, image: Image) -> Result<(), String> {
        let booted = self.machine.boot(self.setup, image);
        // A second cut is to hit our recovery, not the filesystem's.
        self.machine.device.start_log(None);
        booted
    }

    fn mount_and_check(&mut self, contracts: &[&Contract]) -> Result<Tree, String> {
        self.machine.mount(self.setup).map_err(|error| format!("no mount: {error}"))?;
        let tree = self.machine.tree(self.setup)?;
        contracts.iter().try_for_each(|contract| contract.check(&tree))?;
        if self.setup.workload.has_checkpoints() {
            self.restore_each_checkpoint(contracts)?;
        }
        Ok(tree)
    }

    fn restore_each_checkpoint(&self, contracts: &[&Contract]) -> Result<(), String> {
        let listed = self.machine.checkpoints().map_err(|error| format!("no log: {error}"))?;
        let mut states = BTreeMap::new();
        for (&name, checkpoint) in contracts.iter().flat_map(|it| &it.checkpoints) {
            if listed.iter().any(|it| it == name) {
                states.insert(name, &checkpoint.state);
            } else if checkpoint.must_exist {
                return Err(format!("the checkpoint {name} is gone"));
            }
        }
        states.into_iter().try_for_each(|(name, state)| {
            let restored = self.machine.restore(name).map_err(|error| error.to_string());
            let checked = restored.and_then(|()| state.check(&self.machine.tree(self.setup)?));
            checked.map_err(|fault| format!("in the checkpoint {name}: {fault}"))
        })
    }
}
