//! Inode numbers, hard links and link counts.

use std::collections::BTreeSet;
use std::io::Write;
use std::os::unix::fs::MetadataExt;

use rustix::fs::OFlags;

use crate::harness::*;

cases![
    numbers_survive_copy_up_and_remount,
    numbers_survive_renames_and_links,
    a_new_file_does_not_inherit_a_living_number,
    numbers_differ_across_filesystems,
    numbers_are_no_longer_than_they_need_be,
    lower_links_part_at_the_first_change,
    lower_links_stay_joined_with_an_index,
    an_index_counts_the_names_that_are_left,
    new_links_are_one_file,
    a_file_is_reached_through_whichever_link_is_left,
    a_directory_never_claims_too_few_links,
];

fn ino(path: &str) -> u64 {
    stat(path).ino()
}

fn numbers_survive_copy_up_and_remount(f: &mut Fixture) {
    f.lower(&["d/deep/written=1", "d/chmodded=2", "untouched=3"]);
    f.lower(&["d/truncated=4", "d/link->x"]);
    f.mount();
    populate(".", &["new/file=5"]);
    let paths = [
        ".",
        "d",
        "d/deep",
        "d/deep/written",
        "d/chmodded",
        "d/truncated",
        "d/link",
        "untouched",
        "new",
        "new/file",
    ];
    let before = paths.map(ino);
    assert_eq!(BTreeSet::from(before).len(), paths.len());
    append("d/deep/written", "+");
    set_mode("d/chmodded", 0o600);
    write("d/truncated", "");
    // Without `trusted.` xattrs, a symlink's copy is known only by its name and mtime.
    set_times("d/link", if f.namespace() == "trusted" { (1, 0) } else { mtime("d/link") });
    assert_eq!(paths.map(ino), before);
    f.remount();
    if f.can(Ability::UpperXattrs) {
        assert_eq!(paths.map(ino), before);
    }
    assert_eq!(BTreeSet::from(paths.map(ino)).len(), paths.len());
}

fn numbers_survive_renames_and_links(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    f.lower(&["a/moved=1", "a/linked=2", "tree/leaf=3", "b/covered=4"]);
    f.mount();
    let before = ["a/moved", "a/linked", "a/linked", "tree", "tree/leaf"].map(ino);
    rename("a/moved", "b/covered");
    mkdir("new");
    link("a/linked", "new/alias");
    rename("tree", "new/tree");
    append("new/tree/leaf", "+");
    let after = ["b/covered", "new/alias", "a/linked", "new/tree", "new/tree/leaf"];
    assert_eq!(after.map(ino), before);
    f.remount();
    assert_eq!(after.map(ino), before);
}

fn a_new_file_does_not_inherit_a_living_number(f: &mut Fixture) {
    f.lower(&["moved=old", "held=old"]);
    f.mount();
    let held = open("held", OFlags::RDONLY);
    remove("held");
    rename("moved", "away");
    populate(".", &["moved=new", "held=new"]);
    assert_eq!(
        BTreeSet::from([held.metadata().unwrap().ino(), ino("held"), ino("moved"), ino("away")])
            .len(),
        4
    );
    drop(held);
    // Filesystems reuse a freed number at once, perhaps for another type.
    for round in 0..20 {
        populate(".", &[["churn=x", "churn/", "churn->x"][round % 3]]);
        assert_eq!(
            (stat("churn").is_file(), stat("churn").is_dir()),
            (round % 3 == 0, round % 3 == 1)
        );
        remove("churn");
    }
    f.expect_tree(&["away=old", "held=new", "moved=new"]);
    assert_ne!(ino("moved"), ino("away"));
}

fn numbers_differ_across_filesystems(f: &mut Fixture) {
    f.require(Ability::AnyRoot);
    let names = |layer: &str| (0..12).map(|n| format!("{layer}{n}={layer}{n}")).collect::<Vec<_>>();
    for layer in ["a", "b", "c"] {
        let lower = f.lower(&[]);
        mount_tmpfs(&lower, "mode=755");
        populate(lower, &names(layer));
    }
    f.mount();
    populate(".", &names("u"));
    set_mode("b3", 0o600);
    f.expect_tree(&["a", "b", "c", "u"].map(names).concat());
    let identities: BTreeSet<_> =
        list(".").iter().map(stat).map(|info| (info.dev(), info.ino())).collect();
    assert_eq!(identities.len(), 48);
    assert!(identities.iter().all(|&(device, _)| device == stat(".").dev()));
}

fn numbers_are_no_longer_than_they_need_be(f: &mut Fixture) {
    f.require(Ability::AnyRoot);
    let lower = f.lower(&[]);
    mount_tmpfs(&lower, "mode=755");
    mount_tmpfs(lower.join("inner"), "mode=755");
    populate(lower, &["file=", "inner/file="]);
    f.mount();
    let before = ["file", "inner/file"].map(ino);
    assert!(before[0] < 1 << 32 && before[1] < 1 << 53, "{before:?}");
    append("file", "+");
    append("inner/file", "+");
    f.remount();
    if f.can(Ability::UpperXattrs) {
        assert_eq!(["file", "inner/file"].map(ino), before);
    }
}

fn linked_lower(f: &mut Fixture, names: &[&str]) {
    let lower = f.lower(&["first=v1", "d/"]);
    names.iter().for_each(|name| link(lower.join("first"), lower.join(name)));
}

fn lower_links_part_at_the_first_change(f: &mut Fixture) {
    f.require(Ability::PartingLinks);
    linked_lower(f, &["d/written", "d/chmodded", "d/moved", "d/last"]);
    f.mount();
    assert_eq!((ino("d/last"), stat("d/last").nlink()), (ino("first"), 5));
    let mut writer = open("d/written", OFlags::WRONLY | OFlags::APPEND);
    // The write carries no name, and must not go to the one looked up last.
    assert_eq!(read("first"), "v1");
    writer.write_all(b"+").unwrap();
    drop(writer);
    set_mode("d/chmodded", 0o600);
    rename("d/moved", "moved");
    append("moved", "-");
    for _ in 0..2 {
        assert_eq!(BTreeSet::from(["first", "d/written", "d/chmodded", "moved"].map(ino)).len(), 4);
        assert_eq!(
            (ino("d/last"), mode("d/last"), stat("d/written").nlink()),
            (ino("first"), "644".into(), 1)
        );
        f.expect_tree(&["first=v1", "d/written=v1+", "d/chmodded=v1", "moved=v1-", "d/last=v1"]);
    }
}

fn lower_links_stay_joined_with_an_index(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    linked_lower(f, &["d/seen", "d/unseen"]);
    f.option("index=on");
    f.mount();
    let (number, reader) = (ino("d/seen"), open("d/seen", OFlags::RDONLY));
    append("first", "+");
    set_mode("first", 0o640);
    assert_eq!(read_uncached(&reader, 0, 9), "v1+");
    drop(reader);
    f.remount();
    append("d/unseen", "+");
    f.expect_tree(&["first=v1++", "d/seen=v1++", "d/unseen=v1++"]);
    for name in ["first", "d/seen", "d/unseen"] {
        assert_eq!(
            (ino(name), stat(name).nlink(), mode(name)),
            (number, 3, "640".into()),
            "{name}"
        );
    }
}

fn an_index_counts_the_names_that_are_left(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    linked_lower(f, &["d/removed", "d/replaced", "d/moved"]);
    f.option("index=on");
    f.mount();
    let steps: [(fn(), u64); 5] = [
        (|| remove("d/removed"), 3),
        (|| link("first", "extra"), 4),
        (|| rename("d/moved", "moved"), 4),
        (|| drop(sh("echo >other; mv other d/replaced")), 3),
        (|| remove("extra"), 2),
    ];
    for (step, links) in steps {
        step();
        assert_eq!(stat("first").nlink(), links);
        f.remount();
        assert_eq!(stat("first").nlink(), links, "after a remount");
    }
}

fn new_links_are_one_file(f: &mut Fixture) {
    f.lower(&["file=1", "symlink->file", "d/deleted=old"]);
    f.mount();
    remove("d/deleted");
    link("file", "d/deleted");
    link("symlink", "d/symlink");
    fails(Errno::EXIST, std::fs::hard_link("file", "symlink"));
    fails(Errno::PERM, std::fs::hard_link("d", "e"));
    for content in ["1+", "1++"] {
        assert_eq!(read("file").len(), content.len() - 1);
        append("d/deleted", "+");
        assert_eq!((read("file"), ino("file")), (content.into(), ino("d/deleted")));
        assert_eq!(ino("symlink"), ino("d/symlink"));
        assert_eq!(["file", "d/deleted", "symlink"].map(|name| stat(name).nlink()), [2; 3]);
        f.remount();
    }
    // Renaming one name of a file over another does nothing.
    rename("file", "d/deleted");
    f.expect_tree(&["file=1++", "d/deleted=1++", "symlink->file", "d/symlink->file"]);
}

fn a_file_is_reached_through_whichever_link_is_left(f: &mut Fixture) {
    f.lower(&["a/file=1", "b/", "c/"]);
    f.mount();
    link("a/file", "b/file");
    link("a/file", "c/file");
    f.remount();
    // The daemon knows only the name that goes.
    let mut file = open("a/file", OFlags::WRONLY | OFlags::APPEND);
    remove("a");
    file.write_all(b"2").unwrap();
    assert_eq!(
        (file.metadata().unwrap().nlink(), ino("b/file")),
        (2, file.metadata().unwrap().ino())
    );
    drop(file);
    remove("b");
    append("c/file", "3");
    assert_eq!(stat("c/file").nlink(), 1);
    f.expect_tree(&["c/file=123"]);
}

/// `find` and others skip entries on the strength of this count, unless it is 1.
fn a_directory_never_claims_too_few_links(f: &mut Fixture) {
    f.lower(&["merged/a/", "merged/b/", "lower/a/", "lower/b/"]);
    f.lower(&["merged/c/"]);
    f.mount();
    populate(".", &["merged/d/", "upper/a/"]);
    for _ in 0..2 {
        for name in ["merged", "lower", "upper", "."] {
            let (links, subdirectories) = (stat(name).nlink(), list(name).len() as u64);
            assert!(links == 1 || links == 2 + subdirectories, "{name} has {links} links");
        }
        f.remount();
    }
}
