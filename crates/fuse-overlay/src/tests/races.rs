//! Operations side by side under shuttle, which switches threads at each lock and system call.

use std::sync::Arc;
use std::time::Duration;

use shuttle::scheduler::{PctScheduler, RandomScheduler};
pub use shuttle::sync::{MutexGuard, RwLockReadGuard, RwLockWriteGuard};
use shuttle::{Config, Runner, thread};

use super::execute::execute;
use super::faults::sample;
use super::model::{Model, Target};
use super::setup::Setup;
use super::steps::{Op, Spot, Step};
use super::world::World;
use crate::node::Node;
use crate::options::Feature;
use crate::overlay::Overlay;
use crate::sys::{Errno, Result, fault};

#[derive(Default)]
pub struct Mutex<T>(shuttle::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(shuttle::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap()
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }

    pub fn try_lock_for(&self, _: std::time::Duration) -> Option<MutexGuard<'_, T>> {
        Some(self.lock())
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap()
    }
}

impl<T> From<T> for Mutex<T> {
    fn from(value: T) -> Self {
        Self::new(value)
    }
}

#[derive(Default)]
pub struct RwLock<T>(shuttle::sync::RwLock<T>);

impl<T> RwLock<T> {
    pub fn read(&self) -> RwLockReadGuard<'_, T> {
        self.0.read().unwrap()
    }

    pub fn try_read(&self) -> Option<RwLockReadGuard<'_, T>> {
        self.0.try_read().ok()
    }

    pub fn write(&self) -> RwLockWriteGuard<'_, T> {
        self.0.write().unwrap()
    }

    pub fn try_write_for(&self, _: std::time::Duration) -> Option<RwLockWriteGuard<'_, T>> {
        Some(self.write())
    }
}

type Outcome = (Op, [Target; 2], Result<()>);

/// The models in which the operations, one after another, had these outcomes.
fn serial_orders(model: &Model, outcomes: &[Outcome]) -> Vec<Model> {
    if outcomes.is_empty() {
        return vec![model.clone()];
    }
    let starting_with = |first: usize| {
        let (mut rest, mut next) = (outcomes.to_vec(), model.clone());
        let (op, ends, seen) = rest.remove(first);
        let [at, to] = ends.map(|end| match end.entry {
            Some((dir, name)) if !op.is_by_node() => model.target(dir, name),
            _ => end,
        });
        match (next.apply(op, at, to), seen) {
            (Ok(()), Ok(())) => serial_orders(&next, &rest),
            (Err(allowed), Err(errno)) if allowed.contains(&errno) => serial_orders(model, &rest),
            _ => Vec::new(),
        }
    };
    (0..outcomes.len()).flat_map(starting_with).collect()
}

/// Looks names up, uses what it finds and forgets it, as the kernel does.
fn watch(core: &Overlay, entries: &[(Arc<Node>, std::ffi::OsString)]) {
    for (dir, name) in entries {
        let Some(entry) = core.tree.lookup(dir, name).unwrap() else { continue };
        let id = entry.node.id;
        core.tree.table.remember(&entry.node);
        drop(entry);
        let node = core.tree.table.get(id).unwrap();
        match core.tree.getattr(&node) {
            Ok(stat) if stat.is_file() => {
                assert_ne!(crate::ops::read(&core.tree, &node, 0, &mut [0; 4]).unwrap(), 0)
            }
            Err(errno) => assert!(node.is_dir() && errno == Errno::NOENT, "getattr: {errno}"),
            Ok(_) => {}
        }
        drop(node);
        core.tree.table.forget(id, 1);
    }
}

fn race_once(setup: &Setup, before: &[Step], racing: &[Step]) {
    let mut world = World::new(&sample(setup.clone()));
    world.take(before).unwrap();
    let mut watched = Vec::new();
    let mut prepare = |step: &Step| {
        let ends = [step.at, step.to].map(|spot: Spot| world.locate(spot));
        let operands = ends.map(|end| world.operand(end, step.op.is_by_node()).unwrap());
        watched.extend(operands.iter().filter_map(|operand| operand.entry.clone()));
        (step.op, ends, operands)
    };
    let prepared: Vec<_> = racing.iter().map(&mut prepare).collect();
    world.take(&[Op::Forget.at("")]).unwrap();

    let switch = |_| {
        thread::sleep(Duration::ZERO);
        Ok(())
    };
    let outcomes: Vec<Outcome> = fault::with_hook(switch, || {
        let start = |(op, ends, [at, to]): (_, _, [_; 2])| {
            let core = world.core.clone();
            thread::spawn(move || (op, ends, execute(&core, op, &at, &to).map(drop)))
        };
        let threads: Vec<_> = prepared.into_iter().map(start).collect();
        watch(&world.core, &std::mem::take(&mut watched));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let verdict = world.expect_one_of(serial_orders(&world.model, &outcomes), true);
    if let Err(why) = verdict.and_then(|()| world.finish()) {
        panic!("no order explains {outcomes:?}: {why}\n{setup:?}");
    }
}

fn race_with(setup: Setup, before: &[Step], racing: &[Step]) {
    let schedules = std::env::var("SCHEDULES").map_or(30, |count| count.parse().unwrap());
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    let (before, racing) = (before.to_vec(), racing.to_vec());
    let test = move || race_once(&setup, &before, &racing);
    Runner::new(RandomScheduler::new_from_seed(1, schedules), config.clone()).run(test.clone());
    Runner::new(PctScheduler::new_from_seed(1, 3, schedules), config).run(test);
}

fn race(before: &[Step], racing: &[Step]) {
    let awkward = Setup::without(&[Feature::RenameWhiteout, Feature::RenameFlags]);
    let with_records = Setup { journal: true, ..Setup::default() };
    for setup in [with_records, Setup { descriptors: Some(1), ..awkward }] {
        race_with(setup, before, racing);
    }
}

const WRITE: Op = Op::Write(2, 3);

#[test]
fn copy_up_against_copy_up() {
    race(&[], &[WRITE.at("a/b"), Op::Write(6, 2).at("a/b"), Op::Chmod(0o700).at("a")]);
}

/// No name is there to tell the second copy-up of the first, so only the copy-up lock keeps one copy.
#[test]
fn copy_up_against_copy_up_of_a_deleted_file() {
    let deleted = [Op::Hold.at("a/b"), Op::Unlink.at("a/b")];
    race(&deleted, &[WRITE.on_held(), Op::Write(6, 2).on_held()]);
}

#[test]
fn release_from_a_record_against_fsync_and_rename() {
    let recorded = [Op::Chmod(0o600).at("a/b")];
    race(&recorded, &[WRITE.at("a/b"), Op::Fsync.at("a/b"), Op::RENAME.between("a/b", "c")]);
}

#[test]
fn copy_up_against_unlink() {
    race(&[Op::Hold.at("a/b")], &[WRITE.at("a/b"), Op::Unlink.at("a/b")]);
}

#[test]
fn copy_up_against_unlink_and_create() {
    race(&[], &[WRITE.at("c"), Op::Unlink.at("c"), Op::SYMLINK.at("c")]);
}

#[test]
fn copy_up_against_its_rename() {
    race(&[], &[WRITE.at("a/b"), Op::RENAME.between("a/b", "b/b")]);
}

#[test]
fn copy_up_against_a_rename_over_it() {
    race(&[Op::Hold.at("c")], &[WRITE.at("c"), Op::RENAME.between("a/b", "c")]);
}

#[test]
fn copy_up_against_the_rename_of_its_directory() {
    race(&[], &[WRITE.at("a/b"), Op::RENAME.between("a", "b/b")]);
}

#[test]
fn copy_up_against_rmdir() {
    race(&[], &[Op::SYMLINK.at("b/b"), Op::Rmdir.at("b")]);
}

#[test]
fn copy_up_against_the_removal_of_another_link() {
    let indexed = Setup { index: true, ..Setup::default() };
    race_with(indexed.clone(), &[], &[WRITE.at("d"), Op::Unlink.at("a/c")]);
    race_with(indexed, &[], &[WRITE.at("d"), Op::RENAME.between("c", "a/c")]);
}

#[test]
fn two_removals_agree_on_an_indexed_files_last_name() {
    let indexed = Setup { index: true, ..Setup::default() };
    race_with(indexed, &[Op::Hold.at("d")], &[Op::Unlink.at("d"), Op::Unlink.at("a/c")]);
}

#[test]
fn unlink_against_the_lookup_of_another_link() {
    let linked = [Op::Link.between("c", "b/b"), Op::Reopen.at(""), Op::Hold.at("c")];
    race(&linked, &[Op::Unlink.at("c"), Op::RENAME.between("b/b", "a/d"), WRITE.on_held()]);
}
