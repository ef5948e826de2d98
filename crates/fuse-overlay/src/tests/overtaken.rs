//! A lower file is rewritten in place, at its old size and mtime, before each system call of a read.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use super::execute::caller;
use crate::node::Node;
use crate::ops::{self, SetAttr, Writer};
use crate::options::Options;
use crate::overlay::Overlay;
use crate::sys::{Errno, Result, ResultExt, fault};

/// Gets the lower file, and an empty upper one.
type Read = fn(&Overlay, &Arc<Node>, &Arc<Node>) -> Result<[u8; 3]>;

/// What other requests do while the read stands still.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Meanwhile {
    Nothing,
    GiveUpVersion,
    CopyUp,
}

fn rewrite(path: &Path) {
    let before = fs::metadata(path).unwrap();
    while fs::metadata(path).unwrap().ctime_nsec() == before.ctime_nsec() {
        fs::write(path, "new").unwrap();
        File::open(path).unwrap().set_modified(before.modified().unwrap()).unwrap();
    }
}

fn read(core: &Overlay, node: &Arc<Node>) -> Result<[u8; 3]> {
    let mut bytes = [0; 3];
    ops::read(&core.tree, node, 0, &mut bytes).map(|_| bytes)
}

fn overtake(core: &Overlay, node: &Arc<Node>, lower: &Path, meanwhile: Meanwhile) {
    if meanwhile == Meanwhile::CopyUp {
        let change = SetAttr { perm: Some(0o600), ..SetAttr::default() };
        core.setattr(node, &change, &caller()).unwrap();
    }
    rewrite(lower);
    if meanwhile == Meanwhile::GiveUpVersion {
        assert_eq!(read(core, node), Err(Errno::STALE));
        core.tree.give_up_version(node).unwrap();
    }
}

/// False if the read made no call of the number `call`.
fn read_overtaken(first: Read, call: usize, meanwhile: Meanwhile) -> bool {
    let home = tempfile::tempdir().unwrap();
    let [lower, upper, work] = ["lower", "upper", "work"].map(|name| home.path().join(name));
    [&lower, &upper, &work].iter().for_each(|dir| fs::create_dir(dir).unwrap());
    let path = lower.join("file");
    fs::write(&path, "old").unwrap();
    fs::write(upper.join("copy"), "").unwrap();
    let core = Overlay::open(&Options::new().lower(lower).upper(upper).work(work), None).unwrap();
    let child = |name: &str| core.tree.child(&core.tree.root, name.as_ref()).unwrap().unwrap();
    let (node, copy) = (child("file"), child("copy"));
    core.open_for_writing(&copy).unwrap();
    let calls = Rc::new(Cell::new(0));
    let (counted, others, file) = (calls.clone(), core.clone(), node.clone());
    let hook = move |_| {
        if counted.replace(counted.get() + 1) == call {
            overtake(&others, &file, &path, meanwhile);
        }
        Ok(())
    };
    for outcome in [fault::with_hook(hook, || first(&core, &node, &copy)), read(&core, &node)] {
        let may_fail = meanwhile != Meanwhile::CopyUp;
        let is_right = outcome == Ok(*b"old") || outcome == Err(Errno::STALE) && may_fail;
        assert!(is_right, "{meanwhile:?} before call {call} gave {outcome:?}");
    }
    core.drain(None).unwrap();
    calls.get() > call
}

fn sweep(first: Read) {
    for meanwhile in [Meanwhile::Nothing, Meanwhile::GiveUpVersion, Meanwhile::CopyUp] {
        assert!((0..).take_while(|&call| read_overtaken(first, call, meanwhile)).count() > 2);
    }
}

#[test]
fn a_read_gives_no_bytes_of_the_next_version() {
    sweep(|core, node, _| read(core, node));
}

#[test]
fn a_copy_takes_no_bytes_of_the_next_version() {
    sweep(|core, node, copy| {
        match core.copy_file_range((node, 0), (copy, 0), 3, Writer::ROOT) {
            // The kernel then reads and writes.
            Err(Errno::XDEV) => read(core, node),
            copied => copied.and_then(|_| read(core, copy)),
        }
    });
}

#[test]
fn a_seek_leaves_no_way_to_the_next_version() {
    sweep(|core, node, _| {
        ops::seek(&core.tree, node, 0, libc::SEEK_DATA).unless(&[Errno::STALE])?;
        read(core, node)
    });
}
