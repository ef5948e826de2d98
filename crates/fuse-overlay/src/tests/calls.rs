//! What operations cost, in system calls.

use super::execute::traced;
use super::layers::Item;
use super::steps::{Op, Spot};
use super::world::{Plan, World};
use crate::overlay::Overlay;

/// Each layer has the directory `a`, and the bottom one has `a/a`.
fn stacked(layers: usize) -> World {
    let mut lowers = vec![vec![("a", Item::Dir)]; layers];
    lowers[0].push(("a/a", Item::File(9)));
    World::new(&Plan { lowers, ..Plan::default() })
}

/// The calls of each lookup of `names` in `a`.
fn lookups(world: &mut World, names: impl IntoIterator<Item = String>) -> Vec<usize> {
    let dir = world.operand(world.locate(Spot::Path("a")), true).unwrap().node.unwrap();
    let cost = |name: String| {
        traced(None, || world.core.tree.lookup(&dir, name.as_ref()).unwrap()).1.len()
    };
    names.into_iter().map(cost).collect()
}

fn missing(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|number| format!("missing{number}"))
}

#[test]
fn a_listed_directory_answers_without_asking_each_layer() {
    let costs = [2, 40].map(|layers| {
        let mut world = stacked(layers);
        world.take(&[Op::ReadDir(9).at("a/a")]).unwrap();
        lookups(&mut world, missing(1).chain(["a".into()]))
    });
    assert_eq!(costs[0][0], 0);
    assert_eq!(costs[0], costs[1]);
}

#[test]
fn misses_make_a_directory_list_itself() {
    let mut world = stacked(40);
    let costs = lookups(&mut world, missing(20));
    assert!(costs[0] >= 40 && costs[10..] == [0; 10], "{costs:?}");
    world.take(&[Op::FILE.at("a/b")]).unwrap();
    assert_eq!(lookups(&mut world, missing(1)), [0], "the copy knows its names");
    world.core.tree.writable().unwrap().lease.revoke();
    assert_eq!(lookups(&mut world, missing(1)), [1], "only the upper is asked");
}

#[test]
fn opening_scans_no_layer() {
    let calls = |entries: &[&'static str]| {
        let files: Vec<_> = entries.iter().map(|path| (*path, Item::File(9))).collect();
        let world =
            World::new(&Plan { lowers: vec![files.clone(); 3], upper: files, ..Plan::default() });
        world.core.drain(None).unwrap();
        traced(None, || Overlay::open(&world.core.options, None).unwrap()).1
    };
    let full = calls(&["a/a/a", "a/b", "b/a", "c", "d"]);
    assert_eq!(full, calls(&[]));
    assert_eq!(full.iter().filter(|call| **call == "getdents").count(), 1, "only the workdir");
}

#[test]
fn data_that_is_truncated_away_is_not_copied() {
    let copies_data = |op: Op| {
        let mut world = stacked(1);
        world.take(&[op.at("a/a")]).unwrap();
        world.calls.iter().any(|call| ["ficlone", "copy_file_range", "pread"].contains(call))
    };
    assert!(copies_data(Op::Truncate(1)) && !copies_data(Op::Truncate(0)));
}

#[test]
fn a_later_write_is_one_call() {
    let mut world = stacked(3);
    world.take(&[Op::Write(0, 1).at("a/a"), Op::Write(1, 1).at("a/a")]).unwrap();
    assert_eq!(world.calls, ["pwrite"]);
}

#[test]
fn a_directory_that_changes_is_not_read_again() {
    let mut world = stacked(3);
    world.take(&[Op::FILE.at("a/b")]).unwrap();
    let dir = world.operand(world.locate(Spot::Path("a")), true).unwrap().node.unwrap();
    let list = |world: &World| {
        let mut count = 0;
        let add = |_: crate::tree::DirEntry<'_>| {
            count += 1;
            std::ops::ControlFlow::Continue(())
        };
        let calls = traced(None, || world.core.tree.read_dir(&dir, 0, add).unwrap()).1;
        (count, calls.contains(&"getdents"))
    };
    assert_eq!(list(&world), (2, true));
    world.take(&[Op::FILE.at("a/c")]).unwrap();
    assert_eq!(list(&world), (3, false));
    world.core.unlink(&dir, "a".as_ref()).unwrap();
    assert_eq!(list(&world), (2, false));
}

#[test]
fn a_small_file_is_read_once_for_its_copy_and_its_record() {
    let mut world = stacked(1);
    world.take(&[Op::Write(0, 1).at("a/a")]).unwrap();
    let reads = world.calls.iter().filter(|call| ["copy_file_range", "pread"].contains(call));
    assert_eq!(reads.count(), 1, "{:?}", world.calls);
}
