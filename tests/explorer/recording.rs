//! Taking steps while noting what is promised at each moment of the disk's log.

use std::fs::File;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::contract::Contract;
use super::device::Failure;
use super::log::{Cut, Position};
use super::machine::{Machine, Outcome, Setup};
use super::workloads::{Step, content};

/// When something else on the machine makes the filesystem commit its metadata.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Commits {
    /// So that nothing makes up for a missing fsync.
    Never,
    AfterEachStep,
    /// Also between the system calls of one request.
    Constantly,
    /// Like `Constantly`, but only the upper's directories are fsynced. btrfs then logs their names, and
    /// commits nothing.
    OnlyNames,
}

/// Each contract holds from its position until the next one's.
pub struct Promises(Vec<(Position, Contract)>);

impl Promises {
    pub fn latest(&self) -> &Contract {
        &self.0.last().unwrap().1
    }

    /// The contracts of all moments at which the power may have failed, to leave this state.
    pub fn at(&self, cut: &Cut) -> Vec<&Contract> {
        let earliest = cut.earliest();
        let first = self.0.partition_point(|(from, _)| *from < earliest).saturating_sub(1);
        let held = self.0[first..].iter().take_while(|(from, _)| from.flushes <= earliest.flushes);
        held.map(|(_, contract)| contract).collect()
    }

    fn change(&mut self, machine: &Machine, change: impl FnOnce(&mut Contract)) {
        let mut contract = self.latest().clone();
        change(&mut contract);
        self.0.push((machine.device.position(), contract));
    }
}

/// Installs the workload's layers, mounts them and takes `steps`. Like a careful program, it stops at
/// the first error, which only a failed write may cause.
pub fn record(
    machine: &mut Machine,
    setup: Setup,
    steps: &[Step],
    commits: Commits,
    failure: Option<Failure>,
) -> Promises {
    let tree = machine.install(setup);
    let mut promises = Promises(vec![(Position::default(), Contract::exactly(tree))]);
    machine.device.start_log(failure);
    let mut take_steps = || {
        machine.mount(setup)?;
        let mut daemon_is_first = true;
        for (number, &step) in steps.iter().enumerate() {
            let data = match step {
                Step::Create(_, length) | Step::Write(_, _, length) => {
                    content(&format!("step {number}"), length)
                }
                _ => Vec::new(),
            };
            promises.change(machine, |contract| contract.begin(step, &data));
            let outcome = match call(machine, setup, step, &data, commits) {
                Some(outcome) => outcome.map(|()| Outcome::AsPromised),
                None => machine.command(setup, step),
            };
            let outcome =
                outcome.map_err(|error| std::io::Error::other(format!("{step:?}: {error}")))?;
            daemon_is_first &= !matches!(step, Step::Remount | Step::KillAndRemount);
            // A write error is reported only for as long as the daemon that met it lives.
            let informed = daemon_is_first || machine.device.first_failure().is_none();
            let is_restore = matches!(step, Step::Restore(_) | Step::Discard);
            if outcome == Outcome::AsPromised && informed || is_restore {
                promises.change(machine, |contract| contract.succeed(step));
            }
            if commits != Commits::Never {
                commit(machine, setup, commits)?;
            }
            // A later checkpoint would be of data that may be lost already.
            if !informed && setup.workload.has_checkpoints() {
                break;
            }
        }
        std::io::Result::Ok(())
    };
    if let Err(error) = take_steps() {
        assert!(machine.device.first_failure().is_some(), "{}: {error}", setup.workload.name);
    }
    promises
}

fn commit(machine: &Machine, setup: Setup, commits: Commits) -> std::io::Result<()> {
    if commits != Commits::OnlyNames {
        return machine.commit(setup);
    }
    let mut waiting = vec![machine.upper()];
    // A directory may be moved or removed at any moment.
    while let Some(dir) = waiting.pop() {
        File::open(&dir).into_iter().try_for_each(|dir| dir.sync_all())?;
        let entries = std::fs::read_dir(dir).into_iter().flatten().flatten();
        waiting.extend(
            entries.filter(|it| it.file_type().is_ok_and(|it| it.is_dir())).map(|it| it.path()),
        );
    }
    Ok(())
}

fn call(
    machine: &Machine,
    setup: Setup,
    step: Step,
    data: &[u8],
    commits: Commits,
) -> Option<std::io::Result<()>> {
    // Filling a new file takes long, and all its states are alike.
    if !matches!(commits, Commits::Constantly | Commits::OnlyNames)
        || matches!(step, Step::Create(..))
    {
        return machine.call(setup, step, data);
    }
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) {
                commit(machine, setup, commits).unwrap();
            }
        });
        let outcome = machine.call(setup, step, data);
        done.store(true, Relaxed);
        outcome
    })
}
