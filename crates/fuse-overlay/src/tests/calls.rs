//! What operations cost, in system calls.

use super::execute::traced;
use super::layers::Item;
use super::setup::Setup;
use super::steps::{Op, Spot};
use super::world::{Plan, World};
use crate::lower::Seen;
use crate::overlay::Overlay;
use crate::sys::Errno;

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

#[test]
fn a_change_in_the_upper_asks_for_nothing_that_is_known() {
    let mut world = stacked(2);
    world.take(&[Op::MKDIR.at("b"), Op::FILE.at("b/d")]).unwrap();
    let steps: [(_, &[_]); 12] = [
        (Op::FILE.at("b/a"), &["openat", "statx"]),
        (Op::Write(0, 9).at("b/a"), &["pwrite"]),
        (Op::SetMtime(7).at("b/a"), &["utimensat", "statx"]),
        (Op::Chmod(0o600).at("b/a"), &["chmod", "statx"]),
        (Op::Link.between("b/a", "b/b"), &["linkat", "statx"]),
        (Op::Unlink.at("b/a"), &["unlinkat"]),
        (Op::Unlink.at("b/b"), &["statx", "unlinkat"]),
        (Op::MKDIR.at("b/c"), &["mkdirat", "statx"]),
        (Op::SYMLINK.at("b/c/a"), &["symlinkat", "statx"]),
        (Op::Unlink.at("b/c/a"), &["openat", "statx", "unlinkat"]),
        (Op::Rmdir.at("b/c"), &["unlinkat"]),
        (Op::Unlink.at("b/d"), &["unlinkat"]),
    ];
    for (step, expected) in steps {
        world.take(std::slice::from_ref(&step)).unwrap();
        assert_eq!(world.calls, expected, "{step:?}");
    }
}

#[test]
fn a_new_file_is_looked_at_and_forgotten_without_a_call() {
    let mut world = stacked(1);
    world.take(&[Op::MKDIR.at("b"), Op::FILE.at("b/a")]).unwrap();
    let file = world.operand(world.locate(Spot::Path("b/a")), true).unwrap().node.unwrap();
    let (core, dir) = (world.core.clone(), file.parent().unwrap());
    let look = || {
        core.tree.getattr(&file).unwrap();
        assert!(core.tree.lookup(&dir, "a".as_ref()).unwrap().is_some());
        assert!(core.tree.lookup(&dir, "missing".as_ref()).unwrap().is_none());
        assert_eq!(core.get_xattr(&file, "security.capability".as_ref()), Err(Errno::NODATA));
    };
    assert_eq!(traced(None, look).1, [""; 0]);

    core.refresh(&["a".into()]).unwrap();
    core.tree.renew_lease(std::time::Instant::now());
    assert_eq!(traced(None, look).1, ["statx", "statx", "getxattr"], "after a refresh");

    world.take(&[Op::Forget.at("")]).unwrap();
    core.unlink(&dir, "a".as_ref()).unwrap();
    assert_eq!(traced(None, || drop(file)).1, [""; 0]);
}

#[test]
fn an_upper_directory_from_the_disk_learns_its_names_once_all_have_nodes() {
    let upper = vec![("a", Item::Dir), ("a/b", Item::File(9))];
    let mut world = World::new(&Plan { lowers: vec![vec![]], upper, ..Plan::default() });
    assert_eq!(lookups(&mut world, missing(20))[19], 1);
    world.take(&[Op::Hold.at("a/b")]).unwrap();
    assert_eq!(lookups(&mut world, missing(20))[19], 0);
    world.take(&[Op::Release.at(""), Op::Hold.at("a"), Op::Forget.at("")]).unwrap();
    assert!(lookups(&mut world, ["b".into()])[0] > 0, "a node that has gone is found again");
}

#[test]
fn a_copy_up_tries_no_reflink_that_has_failed() {
    let lowers = vec![vec![("a", Item::File(9)), ("b", Item::File(9))]];
    let setup = Setup { journal: true, ..Setup::default() };
    let mut world = World::new(&Plan { setup, lowers, ..Plan::default() });
    let mut copy_up = |path| {
        world.take(&[Op::Chmod(0o600).at(path)]).unwrap();
        world.calls.clone()
    };
    let (first, second) = (copy_up("a"), copy_up("b"));
    // Where a reflink works, nothing is read.
    assert_eq!(second.contains(&"ficlone"), !first.contains(&"pread"), "{first:?}");
    assert!(second.len() <= 19, "{second:?}");
}

#[test]
fn a_file_is_read_ahead_with_one_look_at_it() {
    let mut world = stacked(1);
    let file = world.operand(world.locate(Spot::Path("a/a")), true).unwrap().node.unwrap();
    let calls = |seen| traced(None, || world.core.tree.read_once(&file, 1..=9, |_, _| Ok(seen))).1;
    assert_eq!(calls(Seen::whole(b"data")), ["openat", "statx"]);
    assert_eq!(calls(Seen::whole(&[0; 9])), ["openat", "statx", "listxattr"]);
}
