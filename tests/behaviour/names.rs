//! Names are arbitrary bytes, and paths have no limit.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{Mode, OFlags};

use crate::harness::*;

cases![
    any_bytes_make_a_name,
    the_longest_names_work,
    names_like_whiteouts_are_ordinary,
    a_file_can_be_renamed_to_and_from_a_whiteout_name,
    a_name_and_its_whiteout_name_are_independent,
    a_tree_may_be_deeper_than_path_max,
    the_longest_symlink_target_works,
];

fn any_bytes_make_a_name(f: &mut Fixture) {
    let names = [
        &b"\xff\xfe"[..],
        b"line\nbreak",
        b" ",
        b"...",
        b"a:b,c\\",
        b"\x01",
        b"Case",
        b"case",
        b".wh",
        b"#1",
    ];
    let names = names.map(OsStr::from_bytes);
    let lower = f.lower(&["copied/", "deleted/"]);
    for name in names {
        write(lower.join("copied").join(name), name.as_bytes());
        write(lower.join("deleted").join(name), "");
        populate(lower.join(name), &["inner="]);
    }
    f.mount();
    let under = |directory: &str, name| std::path::Path::new(directory).join(name);
    for name in names {
        append(under("copied", name), "+");
        remove(under("deleted", name));
        if f.can(Ability::UpperXattrs) {
            rename(name, under("deleted", name));
        }
    }
    f.remount();
    assert_eq!(list("copied").len(), names.len());
    for name in names {
        assert_eq!(read_bytes(under("copied", name)), [name.as_bytes(), b"+"].concat());
        match f.can(Ability::UpperXattrs) {
            true => assert_eq!(list(under("deleted", name)), ["inner"]),
            false => assert_missing(under("deleted", name)),
        }
    }
}

fn the_longest_names_work(f: &mut Fixture) {
    let [edited, deleted, source, target, directory] =
        ["e", "x", "s", "t", "d"].map(|letter| letter.repeat(255));
    f.lower(&[&format!("{edited}=1"), &format!("{deleted}=2"), &format!("{source}=3")]);
    f.mount();
    append(&edited, "+");
    mkdir(&directory);
    fails(Errno::NAMETOOLONG, fs::symlink_metadata("n".repeat(256)));
    fails(Errno::NAMETOOLONG, fs::create_dir("n".repeat(256)));
    fails(Errno::NAMETOOLONG, fs::rename(&edited, "n".repeat(256)));
    let mut expected = vec![format!("{edited}=1+"), format!("{directory}/")];
    if f.can(Ability::WhiteoutDevices) {
        remove(&deleted);
        rename(&source, &target);
        expected.push(format!("{target}=3"));
    } else {
        // `.wh.NAME` is the only whiteout left, and does not fit.
        fails(Errno::NAMETOOLONG, fs::remove_file(&deleted));
        fails(Errno::NAMETOOLONG, fs::rename(&source, &target));
        expected.extend([format!("{deleted}=2"), format!("{source}=3")]);
    }
    f.expect_tree(&expected);
}

/// Such a name needs a mark, and must not be how whiteouts are written.
fn allows_whiteout_names(f: &Fixture) -> bool {
    f.can(Ability::UpperXattrs) && f.can(Ability::WhiteoutDevices)
}

fn names_like_whiteouts_are_ordinary(f: &mut Fixture) {
    f.lower(&["d/a=1", "d/b=2", "d/c=3"]);
    f.mount();
    if !allows_whiteout_names(f) {
        fails(Errno::INVAL, fs::write("d/.wh.a", ""));
        fails(Errno::INVAL, fs::create_dir("d/.wh..wh..opq"));
        return f.expect_tree(&["d/a=1", "d/b=2", "d/c=3"]);
    }
    populate("d", &[".wh.a=", ".wh..wh..opq=", ".wh.b/inner=", ".wh.c=content"]);
    let all = [
        "d/a=1",
        "d/b=2",
        "d/c=3",
        "d/.wh.a=",
        "d/.wh..wh..opq=",
        "d/.wh.b/inner=",
        "d/.wh.c=content",
    ];
    f.expect_tree(&all);
    assert_eq!(xattr_names("d/.wh.a"), [""; 0]);
    f.unmount();
    f.commit();
    f.mount();
    set_mode("d/.wh.a", 0o600);
    set_mode("d/.wh.b", 0o700);
    f.expect_tree(&all);
    ["d/.wh.a", "d/.wh..wh..opq", "d/.wh.b", "d/.wh.c"].into_iter().for_each(remove);
    f.expect_tree(&all[..3]);
}

fn a_file_can_be_renamed_to_and_from_a_whiteout_name(f: &mut Fixture) {
    f.lower(&["a=1", "b=2", "source="]);
    f.mount();
    if !allows_whiteout_names(f) {
        fails(Errno::INVAL, fs::rename("source", ".wh.a"));
        fails(Errno::INVAL, fs::hard_link("source", ".wh.b"));
        return f.expect_tree(&["a=1", "b=2", "source="]);
    }
    rename("source", ".wh.a");
    link(".wh.a", ".wh.b");
    f.expect_tree(&["a=1", "b=2", ".wh.a=", ".wh.b="]);
    rename(".wh.a", "back");
    f.expect_tree(&["a=1", "b=2", "back=", ".wh.b="]);
}

fn a_name_and_its_whiteout_name_are_independent(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    f.require(Ability::WhiteoutDevices);
    f.lower(&["first=", "second=", "unpacked=", "opaque/old="]);
    populate(&f.upper, &[".wh.unpacked=", "opaque/.wh..wh..opq="]);
    f.mount();
    remove("first");
    let mine =
        [".wh.first=mine", ".wh.second=mine", ".wh.unpacked=mine", "opaque/.wh..wh..opq=mine"];
    populate(".", &mine);
    remove("second");
    f.expect_tree(&mine);
}

fn a_tree_may_be_deeper_than_path_max(f: &mut Fixture) {
    let name = "n".repeat(200);
    let descend = |start: &std::path::Path, create: bool| {
        (0..30).fold(open(start, OFlags::DIRECTORY), |parent, _| {
            if create {
                rustix::fs::mkdirat(&parent, &name, Mode::RWXU).unwrap();
            }
            rustix::fs::openat(&parent, &name, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
                .unwrap()
                .into()
        })
    };
    let path = |directory: &File| {
        format!("/proc/self/fd/{}/.", std::os::fd::AsRawFd::as_raw_fd(directory))
    };
    let bottom = descend(&f.lower(&[]), true);
    populate(path(&bottom), &["edited=1", "deleted=", "moved=2"]);
    f.mount();
    let bottom = descend(&f.mountpoint, false);
    append(path(&bottom) + "/edited", "+");
    remove(path(&bottom) + "/deleted");
    rename(path(&bottom) + "/moved", "surfaced");
    drop(bottom);
    f.remount();
    let bottom = descend(&f.mountpoint, false);
    assert_eq!((tree(path(&bottom)), read("surfaced")), (vec!["edited=1+".into()], "2".into()));
}

fn the_longest_symlink_target_works(f: &mut Fixture) {
    let target = "t".repeat(if f.storage == Storage::Xfs { 1023 } else { 4095 });
    f.lower(&[&format!("lower->{target}")]);
    f.mount();
    populate(".", &[format!("new->{target}")]);
    rename("lower", "copied");
    f.expect_tree(&[format!("copied->{target}"), format!("new->{target}")]);
    assert_eq!(stat("copied").len(), target.len() as u64);
}
