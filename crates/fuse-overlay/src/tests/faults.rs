//! An error, a kill and a restart at each system call of each changing operation.

use super::layers::{Item, Opacity, Whiteout};
use super::setup::{self, Setup};
use super::steps::{ERRORS, Fault, LARGE, Op, Spot, Step};
use super::world::{Plan, World};
use crate::options::Feature::*;
use crate::sys::{FileType, XattrFlags};

/// `a` is a merged directory, `b` one that looks empty, `c` a file and `d` a hard link.
pub fn sample(setup: Setup) -> Plan {
    let bottom = vec![("a/a", Item::Symlink), ("b/a", Item::Fifo), ("c", Item::File(9))];
    let top = vec![
        ("a/b", Item::File(30)),
        ("b/a", Item::Whiteout(Whiteout::Device)),
        ("d", Item::Link("a/c")),
    ];
    Plan { setup, lowers: vec![bottom, top], upper: Vec::new() }
}

/// Takes `steps` anew for each system call of the last one, which fails or is never reached.
pub fn sweep(spec: &Plan, steps: &[Step]) {
    sweep_in(spec, steps, setup::scratch());
}

fn sweep_in(spec: &Plan, steps: &[Step], scratch: &std::path::Path) {
    let (last, before) = steps.split_last().unwrap();
    let run_in = |mut world: World, fault| {
        let taken = world.take(before).and_then(|()| world.take(&[Step { fault, ..*last }]));
        let calls = world.calls.clone();
        if let Err(why) = taken.and_then(|()| world.finish()) {
            panic!("{why}\n{fault:?} in {calls:?}\n{steps:?}\n{:?}", spec.setup);
        }
        calls
    };
    let run = |fault| run_in(World::new_in(spec, scratch), fault);
    // A long run tries every error at every call.
    let errors = if std::env::var_os("PROPTEST_CASES").is_some() { ERRORS.len() } else { 1 };
    let calls = run(None);
    for (number, call) in calls.iter().enumerate() {
        for errno in ERRORS.into_iter().cycle().skip(number + calls.len()).take(errors) {
            run(Some(Fault::Error(number, errno)));
        }
        // A kill before a call that only reads leaves what a kill after it does.
        if !["statx", "getxattr", "listxattr", "getdents", "pread", "lseek"].contains(call) {
            run(Some(Fault::Kill(number)));
            let is_request =
                !matches!(last.op, Op::Checkpoint | Op::Restore(_) | Op::DeleteCheckpoint(_));
            for point in [2 * number, 2 * number + 1].into_iter().filter(|_| is_request) {
                run_in(World::new_in(spec, scratch).with_restarts(), Some(Fault::Kill(point)));
            }
        }
    }
}

fn sweep_all(setup: Setup, scripts: &[&[Step]]) {
    let spec = sample(setup);
    scripts.iter().for_each(|steps| sweep(&spec, steps));
}

/// The operations that need whiteouts or opaque directories.
fn sweep_names(setup: Setup) {
    sweep_all(
        setup,
        &[
            &[Op::Unlink.at("a/b")],
            &[Op::Write(0, 1).at("c"), Op::Unlink.at("c")],
            &[Op::Rmdir.at("b")],
            &[Op::FILE.at("b/b"), Op::Unlink.at("b/b"), Op::Rmdir.at("b")],
            &[Op::Unlink.at("c"), Op::FILE.at("c")],
            &[Op::Rmdir.at("b"), Op::MKDIR.at("b")],
            &[Op::RENAME.between("c", "a/d")],
            &[Op::Write(0, 1).at("c"), Op::Write(0, 1).at("a/b"), Op::RENAME.between("c", "a/b")],
            &[Op::Unlink.at("a/b"), Op::Write(0, 1).at("c"), Op::RENAME.between("c", "a/b")],
            &[Op::Unlink.at("c"), Op::MKDIR.at("a/d"), Op::RENAME.between("a/d", "c")],
            &[
                Op::Rmdir.at("b"),
                Op::MKDIR.at("b"),
                Op::MKDIR.at("a/d"),
                Op::RENAME.between("a/d", "b"),
            ],
            &[Op::MKDIR.at("a/d"), Op::RENAME.between("a/d", "b")],
            &[
                Op::Unlink.at("a/a"),
                Op::Unlink.at("a/b"),
                Op::Unlink.at("a/c"),
                Op::RENAME.between("b", "a"),
            ],
        ],
    );
}

#[test]
fn names_with_every_feature() {
    sweep_names(Setup::default());
}

#[test]
fn names_without_rename_flags() {
    sweep_names(Setup::without(&[RenameWhiteout, RenameFlags]));
}

#[test]
fn names_without_devices_and_xattrs() {
    sweep_names(Setup::without(&[WhiteoutDevices, UpperXattrs, RenameFlags]));
}

#[test]
fn new_entries() {
    sweep_all(
        Setup::default(),
        &[
            &[Op::Create(FileType::RegularFile, 0o666).at("b/b")],
            &[Op::MKDIR.at("b/b")],
            &[Op::SYMLINK.at("b/b")],
            &[Op::Create(FileType::Fifo, 0o600).at("b/b")],
            &[Op::FILE.at(".wh.c")],
            &[Op::Link.between("c", "a/d")],
            &[Op::Unlink.at("d"), Op::Link.between("c", "d")],
            &[Op::Tmpfile.at("")],
            &[Op::Tmpfile.at(""), Step { to: Spot::Path("b/b"), ..Op::Link.on_held() }],
            &[Op::RENAME.between("a", "b/b")],
            &[Op::EXCHANGE.between("c", "b")],
        ],
    );
}

#[test]
fn files_that_are_uncommitted() {
    let write = Op::Write(4, 20).at("c");
    sweep_all(
        Setup { transactions: true, ..Setup::default() },
        &[
            &[write],
            &[write, Op::Truncate(2).at("c")],
            &[Op::FILE.at("new"), Op::Write(0, 3).at("new"), Op::RENAME.between("new", "c")],
        ],
    );
}

#[test]
fn attributes_and_data() {
    sweep_all(
        Setup { journal: true, ..Setup::default() },
        &[
            &[Op::Chmod(0o700).at("a/b")],
            &[Op::Chown(1, 2).at("a/a")],
            &[Op::Chmod(0o640).at("c"), Op::SetMtime(5).at("c")],
            &[Op::SetXattr("user.b", 9, XattrFlags::CREATE).at("c")],
            &[
                Op::SetXattr("user.b", 9, XattrFlags::empty()).at("c"),
                Op::RemoveXattr("user.b").at("c"),
            ],
            &[Op::Write(4, 20).at("d")],
            &[Op::Chmod(0o640).at("c"), Op::Write(4, 20).at("c")],
            &[Op::Truncate(0).at("c")],
            &[Op::Allocate(0, 5000).at("c")],
            &[Op::CopyRange(1, 2, 3).between("d", "c")],
            &[Op::Hold.at("c"), Op::Unlink.at("c"), Op::Write(0, 1).on_held()],
        ],
    );
}

#[test]
fn metadata_only_copies() {
    let chmod = |path| Op::Chmod(0o640).at(path);
    sweep_all(
        Setup { metacopy: true, index: true, ..Setup::default() },
        &[
            &[chmod("c")],
            &[chmod("c"), Op::Write(4, 20).at("c")],
            &[chmod("c"), Op::Truncate(0).at("c")],
            &[chmod("c"), Op::Truncate(3).at("c")],
            &[chmod("c"), Op::RENAME.between("c", "a/b")],
            &[chmod("d"), Op::Write(0, 1).at("a/c")],
            &[Op::Hold.at("c"), chmod("c"), Op::Unlink.at("c"), Op::Write(0, 1).on_held()],
        ],
    );
}

#[test]
fn indexed_links() {
    sweep_all(
        Setup { index: true, descriptors: Some(1), ..Setup::default() },
        &[
            &[Op::Write(0, 1).at("d")],
            &[Op::Truncate(3).at("d")],
            &[Op::Unlink.at("d")],
            &[Op::Unlink.at("d"), Op::Unlink.at("a/c")],
        ],
    );
}

#[test]
fn changes_to_what_a_checkpoint_has() {
    let write = Op::Write(0, 1).at("c");
    for last in [
        write,
        Op::Truncate(0).at("c"),
        Op::SetMtime(5).at("c"),
        Op::Unlink.at("c"),
        Op::RENAME.between("a/b", "c"),
    ] {
        sweep(&sample(Setup::default()), &[write, Op::Checkpoint.at(""), last]);
    }
}

#[test]
fn taking_restoring_and_deleting_a_checkpoint() {
    let (write, take) = (Op::Write(0, 1).at("c"), Op::Checkpoint.at(""));
    let first = [write, Op::Link.between("c", "b/b"), Op::Unlink.at("d"), take];
    let second = [Op::Hold.at("c"), write, Op::RENAME.between("a", "d"), Op::Unlink.at("b/b")];
    let spec = sample(Setup { capped: true, ..Setup::default() });
    sweep(&spec, &[write, take]);
    sweep(&spec, &[&first[..], &second, &[Op::Restore(0).at("")]].concat());
    sweep(&spec, &[&first[..], &second, &[take, Op::DeleteCheckpoint(0).at("")]].concat());
}

#[test]
fn an_upper_that_another_overlay_wrote() {
    let upper = vec![
        ("c", Item::Metacopy("c")),
        ("a", Item::Opaque(Opacity::FileBeside)),
        ("d", Item::Whiteout(Whiteout::File)),
    ];
    let spec = Plan { upper, ..sample(Setup::default()) };
    for step in
        [Op::Write(0, 1).at("c"), Op::MKDIR.at("d"), Op::FILE.at(".wh.a"), Op::Rmdir.at("a")]
    {
        sweep(&spec, &[step]);
    }
}

/// Records need FIEMAP, which tmpfs lacks.
#[test]
fn a_large_replacement() {
    let spec = sample(Setup { journal: true, ..Setup::default() });
    let large = [Op::FILE.at("new"), Op::Truncate(LARGE).at("new")];
    for old in [&[Op::Write(0, 1).at("c")][..], &[]] {
        let steps = [&large, old, &[Op::RENAME.between("new", "c")]].concat();
        sweep_in(&spec, &steps, &std::env::temp_dir());
    }
}
