//! A walk that is listed ahead of sees what one that is not would see.

use std::ffi::OsString;
use std::fs;
use std::ops::ControlFlow;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::execute::{caller, traced};
use crate::node::Node;
use crate::ops::{SetAttr, Writer};
use crate::options::Options;
use crate::overlay::Overlay;
use crate::sys::Stat;

const DIRS: usize = 10;

/// Each directory of the lower has a file `f`, and a directory `d` with another.
fn overlay(home: &std::path::Path) -> Arc<Overlay> {
    for dir in (0..DIRS).map(|number| home.join(format!("lower/{number}"))) {
        fs::create_dir_all(dir.join("d")).unwrap();
        ["f", "d/f"].iter().for_each(|file| fs::write(dir.join(file), "1").unwrap());
    }
    let [upper, work] = ["upper", "work"].map(|kind| home.join(kind));
    [&upper, &work].iter().for_each(|dir| fs::create_dir(dir).unwrap());
    Overlay::open(&Options::new().lower(home.join("lower")).upper(upper).work(work), None).unwrap()
}

fn list(core: &Overlay, dir: &Arc<Node>) -> Vec<(OsString, Arc<Node>, Stat)> {
    let mut entries = Vec::new();
    let listed = core.tree.read_dir(dir, 0, |listed| {
        entries.extend(listed.entry.map(|it| (listed.name.into(), it.node, it.stat)));
        ControlFlow::Continue(())
    });
    listed.map(|()| entries).unwrap()
}

/// Calls `between` before each listing. Returns what was seen, and the calls of each listing.
fn walk(core: &Overlay, mut between: impl FnMut(usize)) -> (Vec<(OsString, u32, u64)>, Vec<usize>) {
    let (mut waiting, mut seen, mut calls) = (vec![core.tree.root.clone()], Vec::new(), Vec::new());
    while let Some(dir) = waiting.pop() {
        between(calls.len());
        let (entries, made) = traced(None, || list(core, &dir));
        calls.push(made.len());
        let size = |stat: &Stat| if stat.is_dir() { 0 } else { stat.size };
        seen.extend(entries.iter().map(|(name, _, stat)| (name.clone(), stat.perm, size(stat))));
        waiting.extend(entries.into_iter().rev().map(|it| it.1).filter(|node| node.is_dir()));
    }
    (seen, calls)
}

fn list_ahead(core: &Overlay, steps: usize) -> usize {
    (0..steps).take_while(|_| core.tree.list_ahead_step()).count()
}

#[test]
fn a_walk_is_listed_ahead_of_and_a_glance_is_not() {
    let home = tempfile::tempdir().unwrap();
    let (core, mut steps) = (overlay(home.path()), Vec::new());
    let (_, calls) = walk(&core, |_| steps.push(list_ahead(&core, 1000)));
    assert_eq!(steps[..4], [0; 4]);
    assert_eq!(calls[4..], [0; 2 * DIRS - 3]);
}

#[test]
fn a_file_that_was_listed_ahead_is_freed_when_it_is_deleted() {
    let home = tempfile::tempdir().unwrap();
    let core = overlay(home.path());
    let dirs = list(&core, &core.tree.root);
    dirs[..4].iter().for_each(|(_, dir, _)| drop(list(&core, dir)));
    list_ahead(&core, 1000);
    for (_, dir, _) in &dirs[4..] {
        let file = core.tree.child(dir, "f".as_ref()).unwrap().unwrap();
        core.write(&file, 0, b"2", Writer::ROOT).unwrap();
        core.unlink(dir, "f".as_ref()).unwrap();
    }
    assert_eq!(core.tree.writable().unwrap().deleted.get(), 0);
    core.drain(None).unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn changes_show_in_what_was_listed_ahead(
        turns in prop::collection::vec((0..12_usize, 0..8_u8, 0..DIRS), 1 + 2 * DIRS),
    ) {
        let walk_with = |lists_ahead: bool| {
            let home = tempfile::tempdir().unwrap();
            let core = overlay(home.path());
            let (seen, _) = walk(&core, |turn| {
                let (steps, change, dir) = turns[turn];
                list_ahead(&core, if lists_ahead { steps } else { 0 });
                let child = |dir: &Arc<Node>, name: &str| core.tree.child(dir, name.as_ref()).unwrap();
                let parent = child(&core.tree.root, &dir.to_string()).unwrap();
                match (change, child(&parent, "f")) {
                    (0, Some(file)) => {
                        let change = SetAttr { perm: Some(0o400), ..SetAttr::default() };
                        core.setattr(&file, &change, &caller()).unwrap();
                    }
                    (1, Some(_)) => core.unlink(&parent, "f".as_ref()).unwrap(),
                    (2, _) => {
                        fs::write(home.path().join(format!("lower/{dir}/d/f")), "longer").unwrap();
                        core.refresh(&[dir.to_string().into()]).unwrap();
                    }
                    _ => {}
                }
            });
            core.drain(Some(std::time::Duration::ZERO)).unwrap();
            seen
        };
        prop_assert_eq!(walk_with(true), walk_with(false));
    }
}
