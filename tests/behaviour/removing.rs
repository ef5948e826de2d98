//! What is deleted stays deleted.

use std::fs;

use crate::harness::*;

cases![
    a_name_is_deleted_from_every_layer,
    any_type_can_take_a_deleted_name,
    a_rebuilt_tree_starts_empty,
    only_an_empty_directory_can_be_removed,
    deleting_a_new_entry_leaves_no_trace,
    a_file_in_between_stops_a_merge,
    an_upper_can_become_a_lower,
];

fn a_name_is_deleted_from_every_layer(f: &mut Fixture) {
    f.lower(&["twice=bottom", "copied=bottom", "mixed/x=", "link->twice", "kept="]);
    f.lower(&["twice=top", "mixed=file"]);
    f.mount();
    append("copied", "+");
    for name in ["twice", "copied", "mixed", "link"] {
        remove(name);
        assert_missing(name);
        fails(Errno::NOENT, fs::remove_file(name));
    }
    f.expect_tree(&["kept="]);
}

fn any_type_can_take_a_deleted_name(f: &mut Fixture) {
    let forms = ["=old", "/old=", "->old"];
    let pairs: Vec<_> =
        (0..9).map(|n| (n, forms[n / 3], forms[n % 3].replace("old", "new"))).collect();
    populate(
        f.lower(&[]),
        &pairs.iter().map(|(n, old, _)| format!("{n}{old}")).collect::<Vec<_>>(),
    );
    f.mount();
    list(".").iter().for_each(remove);
    let successors: Vec<String> = pairs.iter().map(|(n, _, new)| format!("{n}{new}")).collect();
    populate(".", &successors);
    f.expect_tree(&successors);
    list(".").iter().for_each(remove);
    f.expect_tree(&[""; 0]);
}

fn a_rebuilt_tree_starts_empty(f: &mut Fixture) {
    f.lower(&["build/obj/deep/a.o=", "build/obj/b.o="]);
    f.lower(&["build/c.o="]);
    f.mount();
    for _ in 0..3 {
        remove("build");
        mkdir("build/obj/deep");
        assert_missing("build/obj/deep/a.o");
        // A file that comes and goes under an old name must not uncover it.
        write("build/obj/b.o", "new");
        rename("build/obj/b.o", "build/c.o");
        remove("build/c.o");
        f.expect_tree(&["build/obj/deep/"]);
    }
}

fn only_an_empty_directory_can_be_removed(f: &mut Fixture) {
    f.lower(&["d/bottom=", "d/hidden=", "file="]);
    f.format().whiteout(f.lower(&["d/top="]).join("d/hidden"));
    f.mount();
    write("d/upper", "");
    fails(Errno::ISDIR, fs::remove_file("d"));
    fails(Errno::NOTDIR, fs::remove_dir("file"));
    for name in ["d/upper", "d/top", "d/bottom"] {
        fails(Errno::NOTEMPTY, fs::remove_dir("d"));
        remove(name);
    }
    fs::remove_dir("d").unwrap();
    f.expect_tree(&["file="]);
}

fn deleting_a_new_entry_leaves_no_trace(f: &mut Fixture) {
    f.lower(&["unrelated="]);
    f.mount();
    populate(".", &["file=", "d/inner=", "link->x"]);
    rename("file", "renamed");
    ["renamed", "d", "link"].into_iter().for_each(remove);
    f.unmount();
    assert_eq!(list(&f.upper), [""; 0]);
}

fn a_file_in_between_stops_a_merge(f: &mut Fixture) {
    f.lower(&["a/buried=", "b/buried=", "target/x="]);
    f.lower(&["a=file", "b->target"]);
    f.lower(&["a/top=", "b/top="]);
    f.mount();
    assert_missing("a/buried");
    assert_missing("b/x");
    f.expect_tree(&["a/top=", "b/top=", "target/x="]);
}

fn an_upper_can_become_a_lower(f: &mut Fixture) {
    f.lower(&["deleted=", "replaced/old=", "edited=1", "moved/inner=", "d/gone="]);
    f.mount();
    sh("rm -r deleted replaced d/gone; mkdir replaced; printf 2 >>edited; mv moved d/arrived");
    f.unmount();
    f.commit();
    f.mount();
    assert_eq!(tree("."), ["d/arrived/inner=", "edited=12", "replaced/"]);
    sh("printf 3 >>edited; mv d/arrived again; rmdir d; touch deleted");
    f.expect_tree(&["again/inner=", "deleted=", "edited=123", "replaced/"]);
}
