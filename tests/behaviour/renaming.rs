//! rename(2) with its flags, between all kinds of source and target.

use rustix::fs::RenameFlags;

use crate::harness::*;

cases![
    files_move_between_all_kinds_of_name,
    noreplace_minds_only_visible_names,
    exchange_swaps_files,
    exchange_swaps_directories,
    a_lower_directory_moves_without_copying_its_content,
    a_merged_directory_moves_with_its_deletions,
    directories_move_out_of_moved_directories,
    a_directory_can_move_back,
    a_moved_directory_does_not_merge_with_its_new_name,
    a_directory_replaces_only_an_empty_one,
    impossible_renames_change_nothing,
    without_redirects_a_lower_directory_is_on_another_device,
    a_caller_cannot_ask_for_a_whiteout,
];

/// Makes `name` a lower, a copied-up, a new, a deleted or a missing file.
fn prepare(name: &str, state: &str) {
    match state {
        "copied" => set_mode(name, 0o600),
        "new" => write(name, name),
        "deleted" => remove(name),
        _ => {}
    }
}

fn files_move_between_all_kinds_of_name(f: &mut Fixture) {
    let targets = ["lower", "copied", "new", "deleted", "missing"];
    let pairs = ["lower", "copied", "new"]
        .into_iter()
        .flat_map(|source| targets.map(|target| (source, target)));
    let moves: Vec<_> =
        pairs.map(|(s, t)| [(format!("from/{s}-{t}"), s), (format!("to/{s}-{t}"), t)]).collect();
    let in_lower = moves.iter().flatten().filter(|(_, state)| !["new", "missing"].contains(state));
    populate(f.lower(&[]), &in_lower.map(|(name, _)| format!("{name}={name}")).collect::<Vec<_>>());
    f.mount();
    let mut expected = vec!["from/".to_owned()];
    for [(source, source_state), (target, target_state)] in &moves {
        prepare(source, source_state);
        prepare(target, target_state);
        rename(source, target);
        expected.push(format!("{target}={source}"));
    }
    f.expect_tree(&expected);
}

fn noreplace_minds_only_visible_names(f: &mut Fixture) {
    f.lower(&["one=1", "two=2", "taken=t", "freed=f", "freed-dir/x="]);
    f.mount();
    populate(".", &["new-dir/y="]);
    remove("freed");
    remove("freed-dir");
    fails(Errno::EXIST, rename_with("one", "taken", RenameFlags::NOREPLACE));
    fails(Errno::EXIST, rename_with("one", "new-dir/y", RenameFlags::NOREPLACE));
    for (source, target) in [("one", "freed"), ("two", "unused"), ("new-dir", "freed-dir")] {
        rename_with(source, target, RenameFlags::NOREPLACE).unwrap();
    }
    f.expect_tree(&["freed=1", "unused=2", "taken=t", "freed-dir/y="]);
}

fn exchange_swaps_files(f: &mut Fixture) {
    f.lower(&["a=1", "d/b=2", "c->3", "deleted=4"]);
    f.mount();
    let exchange = |a, b| rename_with(a, b, RenameFlags::EXCHANGE);
    if !f.can(Ability::Exchange) {
        fails(Errno::INVAL, exchange("a", "d/b"));
        return f.expect_tree(&["a=1", "d/b=2", "c->3", "deleted=4"]);
    }
    write("new", "5");
    remove("deleted");
    fails(Errno::NOENT, exchange("a", "deleted"));
    exchange("a", "d/b").unwrap();
    exchange("new", "c").unwrap();
    append("a", "+");
    f.expect_tree(&["a=2+", "d/b=1", "c=5", "new->3"]);
    remove("a");
    remove("c");
    f.expect_tree(&["d/b=1", "new->3"]);
}

fn exchange_swaps_directories(f: &mut Fixture) {
    f.require(Ability::Exchange);
    f.require(Ability::UpperXattrs);
    f.lower(&["blue/b=", "sub/green/g=", "old/o=", "tree/t=", "file=f"]);
    f.mount();
    populate(".", &["new/n=", "blue/b2="]);
    for (a, b) in [("blue", "sub/green"), ("old", "new"), ("file", "tree")] {
        rename_with(a, b, RenameFlags::EXCHANGE).unwrap();
    }
    f.expect_tree(&[
        "blue/g=",
        "sub/green/b=",
        "sub/green/b2=",
        "old/n=",
        "new/o=",
        "file/t=",
        "tree=f",
    ]);
}

fn a_lower_directory_moves_without_copying_its_content(f: &mut Fixture) {
    f.lower(&["app/bin/tool=t", "app/readme=r"]);
    f.mount();
    if !f.can(Ability::UpperXattrs) {
        fails(Errno::XDEV, std::fs::rename("app", "backup"));
        return f.expect_tree(&["app/bin/tool=t", "app/readme=r"]);
    }
    rename("app", "backup");
    assert_eq!(list(f.upper.join("backup")), [""; 0]);
    mkdir("app/bin");
    f.expect_tree(&["app/bin/", "backup/bin/tool=t", "backup/readme=r"]);
}

fn a_merged_directory_moves_with_its_deletions(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    f.lower(&["d/bottom=", "d/deleted=", "d/sub/deleted-later=", "far/away/"]);
    f.lower(&["d/top=", "d/sub/edited=1"]);
    f.mount();
    remove("d/deleted");
    write("d/upper", "");
    rename("d", "far/away/e");
    remove("far/away/e/sub/deleted-later");
    append("far/away/e/sub/edited", "2");
    f.expect_tree(&[
        "far/away/e/bottom=",
        "far/away/e/top=",
        "far/away/e/upper=",
        "far/away/e/sub/edited=12",
    ]);
}

fn directories_move_out_of_moved_directories(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    f.lower(&["a/b/c/d/leaf=", "a/in-a=", "a/b/in-b=", "a/b/c/in-c="]);
    f.mount();
    rename("a/b/c", "a/b/c2");
    rename("a", "a2");
    f.remount();
    rename("a2/b/c2/d", "d");
    rename("a2/b/c2", "d/c");
    rename("a2/b", "d/c/b");
    rename("a2", "d/c/b/a");
    f.expect_tree(&["d/leaf=", "d/c/in-c=", "d/c/b/in-b=", "d/c/b/a/in-a="]);
}

fn a_directory_can_move_back(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    f.lower(&["d/file=", "other/"]);
    f.mount();
    for (from, to) in [("d", "e"), ("e", "other/f"), ("other/f", "d")] {
        rename(from, to);
    }
    f.expect_tree(&["d/file=", "other/"]);
    remove("d");
    f.expect_tree(&["other/"]);
}

fn a_moved_directory_does_not_merge_with_its_new_name(f: &mut Fixture) {
    f.lower(&["one/sub/stale=", "two/sub/stale=", "lower/sub/mine="]);
    f.mount();
    remove("one");
    remove("two");
    populate(".", &["new/sub/mine="]);
    rename("new", "one");
    sh("mv lower two");
    f.expect_tree(&["one/sub/mine=", "two/sub/mine="]);
}

fn a_directory_replaces_only_an_empty_one(f: &mut Fixture) {
    f.lower(&["emptied/x=", "emptied/sub/y=", "empty/", "full/z="]);
    f.mount();
    populate(".", &["first/sub/1=", "second/2="]);
    remove("emptied/x");
    for target in ["full", "emptied"] {
        fails(Errno::NOTEMPTY, std::fs::rename("first", target));
    }
    remove("emptied/sub");
    rename("first", "emptied");
    rename("second", "empty");
    f.expect_tree(&["emptied/sub/1=", "empty/2=", "full/z="]);
}

fn impossible_renames_change_nothing(f: &mut Fixture) {
    let entries = ["d/sub/x=", "empty/", "file="];
    f.lower(&entries);
    f.mount();
    fails(Errno::ISDIR, std::fs::rename("file", "empty"));
    fails(Errno::NOTDIR, std::fs::rename("empty", "file"));
    fails(Errno::INVAL, std::fs::rename("d", "d/sub/d"));
    fails(Errno::NOTEMPTY, std::fs::rename("d/sub", "d"));
    fails(Errno::NOENT, std::fs::rename("missing", "file"));
    f.expect_tree(&entries);
}

fn without_redirects_a_lower_directory_is_on_another_device(f: &mut Fixture) {
    f.lower(&["lower/x=", "merged/y="]);
    f.option("redirect_dir=off");
    f.mount();
    populate(".", &["merged/z=", "new/n="]);
    fails(Errno::XDEV, std::fs::rename("lower", "elsewhere"));
    fails(Errno::XDEV, std::fs::rename("merged", "elsewhere"));
    rename("new", "newer");
    sh("mv lower copied");
    f.expect_tree(&["copied/x=", "merged/y=", "merged/z=", "newer/n="]);
}

fn a_caller_cannot_ask_for_a_whiteout(f: &mut Fixture) {
    f.lower(&["file=1"]);
    f.mount();
    fails(Errno::INVAL, rename_with("file", "moved", RenameFlags::WHITEOUT));
    fails(Errno::PERM, make_node("device", rustix::fs::FileType::CharacterDevice, 0));
    f.expect_tree(&["file=1"]);
}
