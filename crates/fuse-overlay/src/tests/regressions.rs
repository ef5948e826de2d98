//! Cases that the random tests have found.

use std::os::unix::fs::PermissionsExt;

use super::faults::{sample, sweep};
use super::layers::{Item, Whiteout};
use super::setup::Setup;
use super::steps::{Fault, LARGE, Op, Step};
use super::world::{Plan, World};
use crate::options::Feature;
use crate::sys::process::Owner;
use crate::sys::{Errno, FileType};

fn passes(setup: Setup, steps: &[Step]) {
    World::new(&sample(setup)).run(steps).unwrap();
}

#[test]
fn a_file_in_an_unsearchable_directory_shows_its_own_mode() {
    let steps = [
        Op::Create(FileType::Directory, 0).at("a/d"),
        Op::Create(FileType::Fifo, 0o444).at("a/d/a"),
    ];
    passes(Setup { unprivileged: true, ..Setup::default() }, &steps);
}

#[test]
fn a_failed_setattr_changes_nothing() {
    let spec = sample(Setup::default());
    sweep(&spec, &[Op::Truncate(3).at("c")]);
    sweep(&spec, &[Op::Chmod(0o4755).at("c"), Op::Chown(1, 1).at("c")]);
}

#[test]
fn a_failed_fill_keeps_a_metacopys_mtime() {
    let spec = Plan { upper: vec![("c", Item::Metacopy("c"))], ..sample(Setup::default()) };
    sweep(&spec, &[Op::Truncate(3).at("c")]);
}

#[test]
fn a_fill_that_cannot_restore_the_times_keeps_setuid() {
    let setup = Setup { unprivileged: true, ..Setup::default() };
    let lowers = vec![vec![("c", Item::File(9))]];
    let plan = Plan { setup, lowers, upper: vec![("c", Item::Metacopy("c"))] };
    let write = Op::Write(0, 1).at("c");
    let mut world = World::new(&plan);
    world.take(&[write]).unwrap();
    let restoring = world.calls.iter().position(|&call| call == "utimensat").unwrap();
    drop(world);

    // The model takes no steps that give an unprivileged daemon a setuid file.
    let mut world = World::new(&plan);
    let upper = world.core.tree.options().upper.clone().unwrap();
    std::fs::set_permissions(upper.join("c"), PermissionsExt::from_mode(0o4755)).unwrap();
    let file = world.locate(write.at).node.unwrap();
    world.model.inodes[file].perm = 0o4755;
    world.run(&[Step { fault: Some(Fault::Error(restoring, Errno::IO)), ..write }]).unwrap();
}

#[test]
fn an_error_does_not_change_an_index_entrys_name() {
    sweep(&sample(Setup { index: true, ..Setup::default() }), &[Op::Chmod(0o700).at("d")]);
}

#[test]
fn a_directory_that_is_not_replaced_after_all_keeps_its_number() {
    let steps = [Op::Unlink.at("b/b"), Op::MKDIR.at("new"), Op::RENAME.between("new", "b")];
    let lowers = vec![vec![("b/b", Item::Fifo)]];
    sweep(&Plan { lowers, ..Plan::default() }, &steps);
}

#[test]
fn a_directory_that_is_not_removed_after_all_keeps_its_number() {
    let spec = sample(Setup::without(&[Feature::RenameFlags]));
    sweep(&spec, &[Op::Chmod(0o700).at("b"), Op::Rmdir.at("b")]);
}

#[test]
fn the_last_name_of_an_open_file_leads_to_its_node() {
    let linked = [Op::FILE.at("one"), Op::Link.between("one", "two"), Op::Reopen.at("")];
    passes(Setup::default(), &[&linked[..], &[Op::Hold.at("one"), Op::Unlink.at("one")]].concat());
}

#[test]
fn a_kill_leaves_a_large_volatile_replacement_one_name() {
    let steps = [
        Op::FILE.at("old"),
        Op::FILE.at("new"),
        Op::Truncate(LARGE).at("new"),
        Op::RENAME.between("new", "old"),
    ];
    sweep(&sample(Setup { volatile: true, ..Setup::default() }), &steps);
}

#[test]
fn an_error_does_not_uncover_an_xattr_whiteout() {
    let lowers = vec![vec![("a/a", Item::Fifo)], vec![("a/a", Item::Whiteout(Whiteout::Xattr))]];
    sweep(&Plan { lowers, ..Plan::default() }, &[Op::Rmdir.at("a")]);
}

#[test]
fn a_lower_file_can_take_its_own_whiteout_name() {
    passes(Setup::without(&[Feature::RenameWhiteout]), &[Op::RENAME.between("c", ".wh.c")]);
}

#[test]
fn a_symlink_that_moves_back_keeps_its_number() {
    let steps = [
        Op::RENAME.between("a/a", "a/d"),
        Op::Reopen.at(""),
        Op::Check(false).at(""),
        Op::RENAME.between("a/d", "a/a"),
        Op::Forget.at(""),
    ];
    passes(Setup { userxattr: true, volatile: true, ..Setup::default() }, &steps);
}

#[test]
fn a_directory_that_is_half_cleared_keeps_its_mtime() {
    let lowers = vec![vec![("b/a", Item::Fifo), ("b/b", Item::Fifo)]];
    let steps = [
        Op::Empty.at("b"),
        Op::SetMtime(5).at("b"),
        Op::MKDIR.at("new"),
        Op::RENAME.between("new", "b"),
    ];
    sweep(&Plan { lowers, ..Plan::default() }, &steps);
}

#[test]
fn a_symlink_that_loses_a_link_keeps_its_number() {
    let steps = [
        Op::Link.between("a/a", "a/d"),
        Op::Reopen.at(""),
        Op::Check(false).at(""),
        Op::Unlink.at("a/d"),
        Op::Forget.at(""),
    ];
    passes(Setup { userxattr: true, volatile: true, ..Setup::default() }, &steps);
}

#[test]
fn a_passing_error_does_not_change_a_symlinks_number() {
    let lowers = vec![vec![("a", Item::Symlink)]];
    let setup = Setup { userxattr: true, ..Setup::default() };
    let Owner { uid, gid } = Owner::current();
    let steps = [
        Op::Chown(uid, gid).at("a"),
        Op::Reopen.at(""),
        Op::Check(false).at(""),
        Op::RENAME.between("a", "b"),
    ];
    sweep(&Plan { setup, lowers, ..Plan::default() }, &steps);
}

#[test]
fn a_directory_that_gets_an_opaque_file_keeps_its_mtime() {
    let setup = Setup { disabled: vec![Feature::UpperXattrs], ..Setup::default() };
    let steps = [Op::MKDIR.at("new"), Op::SetMtime(5).at("new"), Op::RENAME.between("new", "b")];
    sweep(&sample(setup), &steps);
}
