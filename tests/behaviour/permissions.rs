//! Access checks, setuid bits, capabilities, umask and ACLs act as on a disk filesystem.

use std::fs;

use rustix::fs::{FallocateFlags, Mode, OFlags};

use crate::harness::*;

cases![
    a_refused_change_copies_nothing_up,
    a_user_copies_up_what_belongs_to_others,
    supplementary_groups_count,
    a_sticky_directory_protects_other_owners,
    a_setgid_directory_passes_on_its_group,
    the_umask_shapes_new_entries,
    a_users_write_clears_setuid,
    roots_write_keeps_setuid,
    a_stranger_cannot_clear_setuid,
    setgid_without_group_execute_is_kept_for_members,
    capabilities_last_until_content_or_owner_changes,
    an_acl_is_enforced_and_follows_chmod,
    a_default_acl_replaces_the_umask,
    copy_up_does_not_inherit_a_default_acl,
    an_owner_manages_read_only_entries,
    an_owner_manages_read_only_directories,
    root_overrides_any_mode,
];

const ALICE: u32 = 1001;
const BOB: u32 = 1002;
const STAFF: u32 = 50;

fn a_refused_change_copies_nothing_up(f: &mut Fixture) {
    f.require(Ability::OtherIds);
    let lower = f.lower(&["etc/passwd=x", "private/key=k"]);
    set_mode(lower.join("private"), 0o700);
    f.mount();
    assert_eq!(read("private/key"), "k");
    as_user(ALICE, &[], || {
        fails(Errno::ACCESS, fs::read("private/key"));
        fails(Errno::ACCESS, fs::read_dir("private"));
        fails(Errno::ACCESS, try_append("etc/passwd", "y"));
        fails(Errno::ACCESS, nix::unistd::truncate("etc/passwd", 0));
        fails(Errno::ACCESS, fs::remove_file("etc/passwd"));
        fails(Errno::ACCESS, fs::write("etc/new", ""));
        fails(Errno::PERM, rustix::fs::chmod("etc/passwd", Mode::RWXO));
        fails(Errno::PERM, std::os::unix::fs::chown("etc/passwd", Some(ALICE), None));
    });
    assert_eq!(list(&f.upper), [""; 0]);
}

fn a_user_copies_up_what_belongs_to_others(f: &mut Fixture) {
    f.require(Ability::OtherIds);
    let lower = f.lower(&["var/spool/shared=1"]);
    set_owner(lower.join("var/spool/shared"), BOB, BOB);
    set_mode(lower.join("var/spool/shared"), 0o666);
    set_mode(lower.join("var/spool"), 0o777);
    f.mount();
    as_user(ALICE, &[], || {
        append("var/spool/shared", "2");
        populate("var/spool", &["file=", "dir/", "symlink->x"]);
        make_node("var/spool/fifo", rustix::fs::FileType::Fifo, 0).unwrap();
    });
    f.remount();
    assert_eq!(["var", "var/spool", "var/spool/shared"].map(owner), [(0, 0), (0, 0), (BOB, BOB)]);
    assert_eq!(
        ["file", "dir", "symlink", "fifo"].map(|name| owner(format!("var/spool/{name}"))),
        [(ALICE, ALICE); 4]
    );
}

fn supplementary_groups_count(f: &mut Fixture) {
    f.require(Ability::OtherIds);
    let lower = f.lower(&["team/notes=1"]);
    for (name, permissions) in [("team", 0o770), ("team/notes", 0o660)] {
        set_owner(lower.join(name), 0, STAFF);
        set_mode(lower.join(name), permissions);
    }
    f.mount();
    as_user(ALICE, &[STAFF], || {
        append("team/notes", "2");
        write("team/mine", "");
        std::os::unix::fs::chown("team/mine", None, Some(STAFF)).unwrap();
        set_mode("team/mine", 0o2755);
        fails(Errno::PERM, std::os::unix::fs::chown("team/mine", None, Some(BOB)));
    });
    as_user(BOB, &[], || fails(Errno::ACCESS, fs::read("team/notes")));
    assert_eq!((owner("team/mine"), mode("team/mine")), ((ALICE, STAFF), "2755".into()));
    set_mode("team", 0o777);
    as_user(ALICE, &[], || set_mode("team/mine", 0o2750));
    assert_eq!(mode("team/mine"), "750");
}

fn a_sticky_directory_protects_other_owners(f: &mut Fixture) {
    f.require(Ability::OtherIds);
    let lower = f.lower(&["tmp/bobs=", "tmp/alices="]);
    set_mode(lower.join("tmp"), 0o1777);
    set_owner(lower.join("tmp/bobs"), BOB, BOB);
    set_owner(lower.join("tmp/alices"), ALICE, ALICE);
    f.mount();
    as_user(ALICE, &[], || {
        fails(Errno::PERM, fs::remove_file("tmp/bobs"));
        fails(Errno::PERM, fs::rename("tmp/alices", "tmp/bobs"));
        remove("tmp/alices");
    });
    // The whiteout belongs to nobody, as far as the sticky bit goes.
    as_user(BOB, &[], || write("tmp/alices", "now bob's"));
    f.expect_tree(&["tmp/bobs=", "tmp/alices=now bob's"]);
}

fn a_setgid_directory_passes_on_its_group(f: &mut Fixture) {
    f.require(Ability::OtherIds);
    let lower = f.lower(&["shared/deleted-file=", "shared/deleted-dir/", "shared/older/x="]);
    set_owner(lower.join("shared"), 0, STAFF);
    set_mode(lower.join("shared"), 0o2777);
    f.mount();
    remove("shared/deleted-file");
    remove("shared/deleted-dir");
    append("shared/older/x", "copied up");
    as_user(ALICE, &[], || {
        populate("shared", &["file=", "deleted-file=", "dir/", "deleted-dir/", "symlink->x"]);
        rustix::fs::open("shared/program", OFlags::CREATE, Mode::from_raw_mode(0o2755)).unwrap();
    });
    f.remount();
    let expected = [
        ("file", "644"),
        ("deleted-file", "644"),
        ("dir", "2755"),
        ("deleted-dir", "2755"),
        ("symlink", "777"),
        ("program", "755"),
    ];
    for (name, permissions) in expected {
        let path = format!("shared/{name}");
        assert_eq!((owner(&path), mode(&path)), ((ALICE, STAFF), permissions.into()), "{name}");
    }
    assert_eq!((owner("shared/older"), mode("shared/older")), ((0, 0), "755".into()));
}

fn the_umask_shapes_new_entries(f: &mut Fixture) {
    f.lower(&[]);
    f.mount();
    for (umask, file, directory) in [(0, "666", "777"), (0o027, "640", "750"), (0o777, "0", "0")] {
        rustix::process::umask(Mode::from_raw_mode(umask));
        let names = ["file", "fifo", "dir"].map(|kind| format!("{kind}{umask}"));
        write(&names[0], "content");
        nix::unistd::mkfifo(names[1].as_str(), nix::sys::stat::Mode::from_bits_truncate(0o666))
            .unwrap();
        mkdir(&names[2]);
        assert_eq!(names.map(mode), [file, file, directory]);
    }
    rustix::process::umask(Mode::from_raw_mode(0o022));
    rustix::fs::open("setuid", OFlags::CREATE, Mode::from_raw_mode(0o6755)).unwrap();
    f.remount();
    assert_eq!(["setuid", "file0", "dir511"].map(mode), ["6755", "666", "0"]);
}

/// Ways to change a file's content, each applied to the file of its name.
fn content_changes(f: &Fixture) -> Vec<(&'static str, fn())> {
    let mut changes: Vec<(&str, fn())> = vec![
        ("write", || append("write", "x")),
        ("truncate", || nix::unistd::truncate("truncate", 2).unwrap()),
        ("ftruncate", || open("ftruncate", OFlags::WRONLY).set_len(2).unwrap()),
        ("open", || drop(open("open", OFlags::WRONLY | OFlags::TRUNC))),
        ("copy", || {
            let (from, to) = (open("source", OFlags::RDONLY), open("copy", OFlags::WRONLY));
            rustix::fs::copy_file_range(from, None, to, None, 1).unwrap();
        }),
    ];
    if f.storage != Storage::Ramfs {
        changes.push(("allocate", || {
            rustix::fs::fallocate(open("allocate", OFlags::WRONLY), FallocateFlags::empty(), 0, 99)
                .unwrap();
        }));
    }
    changes
}

fn mount_programs(
    f: &mut Fixture,
    prepare: impl Fn(&std::path::Path),
) -> Vec<(&'static str, fn())> {
    let (lower, changes) = (f.lower(&["source=x"]), content_changes(f));
    for (name, _) in &changes {
        write(lower.join(name), "program");
        prepare(&lower.join(name));
    }
    f.mount();
    changes
}

fn assert_modes(f: &mut Fixture, changes: &[(&str, fn())], expected: &str) {
    for when in ["at once", "after a remount"] {
        changes.iter().for_each(|(name, _)| assert_eq!(mode(name), expected, "{name}, {when}"));
        f.remount();
    }
}

fn a_users_write_clears_setuid(f: &mut Fixture) {
    if f.can(Ability::AnyRoot) {
        f.require(Ability::OtherIds);
    }
    let changes = mount_programs(f, |path| set_mode(path, 0o6777));
    let change_all = || changes.iter().for_each(|(_, change)| change());
    if f.can(Ability::AnyRoot) {
        as_user(ALICE, &[], change_all)
    } else {
        change_all()
    }
    assert_modes(f, &changes, "777");
}

fn roots_write_keeps_setuid(f: &mut Fixture) {
    f.require(Ability::RealRoot);
    let changes = mount_programs(f, |path| set_mode(path, 0o6755));
    changes.iter().for_each(|(_, change)| change());
    assert_modes(f, &changes, "6755");
    changes.iter().for_each(|(name, _)| set_owner(name, 0, 0));
    assert_modes(f, &changes, "755");
}

fn setgid_without_group_execute_is_kept_for_members(f: &mut Fixture) {
    f.require(Ability::OtherIds);
    let lower = f.lower(&["file=", "dir/"]);
    set_owner(lower.join("file"), 0, ALICE);
    set_mode(lower.join("file"), 0o2666);
    set_mode(lower.join("dir"), 0o6755);
    f.mount();
    as_user(ALICE, &[], || append("file", "x"));
    set_owner("dir", ALICE, ALICE);
    f.remount();
    assert_eq!(["file", "dir"].map(mode), ["2666", "6755"]);
}

fn capabilities_last_until_content_or_owner_changes(f: &mut Fixture) {
    f.require(Ability::AnyRoot);
    f.require(Ability::UpperXattrs);
    let changes = mount_programs(f, |path| set_xattr(path, CAPABILITY, capability(None)));
    // The first keeps its lower file until the change.
    for (name, _) in &changes[1..] {
        set_times(name, (1, 0));
        set_mode(name, 0o755);
        rename(name, "away");
        rename("away", name);
    }
    f.remount();
    for (name, change) in &changes {
        assert_eq!(xattr(name, CAPABILITY), capability(None), "{name}");
        change();
        assert_eq!(try_xattr(name, CAPABILITY), Err(Errno::NODATA), "{name}");
    }
    set_xattr("source", CAPABILITY, capability(None));
    set_owner("source", 0, 0);
    // A file that is still open from its creation.
    let created = open("created", OFlags::WRONLY | OFlags::CREATE);
    rustix::io::write(&created, b"1").unwrap();
    set_xattr("created", CAPABILITY, capability(None));
    rustix::io::write(created, b"2").unwrap();
    f.remount();
    list(".").iter().for_each(|name| assert_eq!(xattr_names(name), [""; 0], "{name}"));
}

fn an_acl_is_enforced_and_follows_chmod(f: &mut Fixture) {
    f.require(Ability::OtherIds);
    f.require(Ability::UpperXattrs);
    let lower = f.lower(&["report=1", "plain="]);
    set_xattr(lower.join("report"), ACCESS_ACL, acl("u::6,u:1001:6,u:1002:0,g::4,m::6,o::4"));
    f.mount();
    as_user(ALICE, &[], || append("report", "2"));
    as_user(BOB, &[], || fails(Errno::ACCESS, fs::read("report")));
    set_mode("report", 0o644);
    set_xattr("plain", ACCESS_ACL, acl("u::7,g::5,g:50:7,m::7,o::0"));
    for _ in 0..2 {
        assert_eq!(xattr("report", ACCESS_ACL), acl("u::6,u:1001:6,u:1002:0,g::4,m::4,o::4"));
        as_user(ALICE, &[], || fails(Errno::ACCESS, try_append("report", "3")));
        assert_eq!(mode("plain"), "770");
        as_user(BOB, &[STAFF], || append("plain", "x"));
        f.remount();
    }
    rustix::fs::removexattr("report", ACCESS_ACL).unwrap();
    as_user(BOB, &[], || assert_eq!(read("report"), "12"));
}

/// A default ACL that names the caller, the one id that every kind of user has.
fn default_acl() -> Vec<u8> {
    acl(&format!("u::7,u:{}:7,g::5,m::7,o::1", rustix::process::getuid().as_raw()))
}

fn a_default_acl_replaces_the_umask(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    let lower = f.lower(&["d/deleted-file=", "d/deleted-dir/x="]);
    set_xattr(lower.join("d"), DEFAULT_ACL, default_acl());
    f.mount();
    remove("d/deleted-file");
    remove("d/deleted-dir");
    rustix::process::umask(Mode::from_raw_mode(0o077));
    populate(
        ".",
        &[
            "d/file=",
            "d/deleted-file=",
            "d/dir/inner=",
            "d/deleted-dir/",
            "d/symlink->x",
            "unrelated=",
        ],
    );
    let temporary = open("d", OFlags::TMPFILE | OFlags::WRONLY);
    assert_eq!(rustix::fs::fstat(temporary).unwrap().st_mode & 0o777, 0o660);
    f.remount();
    for file in ["d/file", "d/deleted-file", "d/dir/inner"] {
        assert_eq!(
            (mode(file), xattr_names(file)),
            ("660".into(), vec![ACCESS_ACL.into()]),
            "{file}"
        );
    }
    for directory in ["d/dir", "d/deleted-dir"] {
        assert_eq!(
            (mode(directory), xattr(directory, DEFAULT_ACL)),
            ("771".into(), default_acl()),
            "{directory}"
        );
    }
    assert_eq!(mode("unrelated"), "600");
}

fn copy_up_does_not_inherit_a_default_acl(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    let lower = f.lower(&["d/file=", "d/sub/x=", "deleted="]);
    set_xattr(lower.join("d"), DEFAULT_ACL, default_acl());
    set_xattr(&f.work, DEFAULT_ACL, default_acl());
    f.mount();
    append("d/file", "x");
    append("d/sub/x", "x");
    remove("deleted");
    write("deleted", "");
    f.remount();
    for (name, permissions) in [("d/file", "644"), ("d/sub", "755"), ("deleted", "644")] {
        assert_eq!((mode(name), xattr_names(name)), (permissions.into(), vec![]), "{name}");
    }
}

/// As git does with its objects. A daemon without CAP_DAC_OVERRIDE has to work for this.
fn an_owner_manages_read_only_entries(f: &mut Fixture) {
    let lower =
        f.lower(&["removed=1", "moved=2", "linked=3", "touched=4", "opened=5", "replaced=6"]);
    for name in list(&lower) {
        if f.can(Ability::UpperXattrs) {
            set_xattr(lower.join(&name), "user.kept", "v");
        }
        set_mode(lower.join(name), 0o444);
    }
    f.mount();
    if !f.can(Ability::AnyRoot) {
        fails(Errno::ACCESS, try_append("opened", "!"));
    }
    remove("removed");
    rename("moved", "arrived");
    link("linked", "alias");
    set_times("touched", (1, 0));
    set_mode("opened", 0);
    set_mode("opened", 0o600);
    append("opened", "+");
    let object =
        rustix::fs::open("object", OFlags::WRONLY | OFlags::CREATE, Mode::from_raw_mode(0o444))
            .unwrap();
    rustix::io::write(&object, b"78").unwrap();
    rustix::fs::ftruncate(&object, 1).unwrap();
    rustix::fs::fsync(object).unwrap();
    rename("object", "replaced");
    f.expect_tree(&["arrived=2", "linked=3", "alias=3", "touched=4", "opened=5+", "replaced=7"]);
    assert_eq!(["arrived", "alias", "touched", "replaced"].map(mode), ["444"; 4]);
    if f.can(Ability::UpperXattrs) {
        assert_eq!(["arrived", "alias", "touched"].map(|name| xattr(name, "user.kept")), [b"v"; 3]);
    }
}

/// As in Go's module cache.
fn an_owner_manages_read_only_directories(f: &mut Fixture) {
    let lower =
        f.lower(&["sealed/inner/file=1", "empty/", "emptied/x=", "reborn/old=", "moved/y="]);
    ["sealed/inner", "sealed", "empty", "moved"]
        .iter()
        .for_each(|name| set_mode(lower.join(name), 0o555));
    f.mount();
    append("sealed/inner/file", "2");
    remove("emptied/x");
    set_mode("emptied", 0o500);
    fs::remove_dir("emptied").unwrap();
    fs::remove_dir("empty").unwrap();
    remove("reborn");
    rustix::fs::mkdir("reborn", Mode::from_raw_mode(0o555)).unwrap();
    let moved = if f.can(Ability::UpperXattrs) { "arrived" } else { "moved" };
    rename("moved", moved);
    f.expect_tree(&["sealed/inner/file=12", "reborn/", &format!("{moved}/y=")]);
    assert_eq!(["sealed", "sealed/inner", "reborn", moved].map(mode), ["555"; 4]);
}

fn root_overrides_any_mode(f: &mut Fixture) {
    f.require(Ability::AnyRoot);
    let lower = f.lower(&["closed/shadow=1", "closed/old=", "closed/tree/x="]);
    ["closed/shadow", "closed/tree", "closed"]
        .iter()
        .for_each(|name| set_mode(lower.join(name), 0));
    f.mount();
    append("closed/shadow", "2");
    remove("closed/tree");
    rename("closed/old", "closed/tree");
    f.expect_tree(&["closed/shadow=12", "closed/tree="]);
    assert_eq!(["closed", "closed/shadow"].map(mode), ["0"; 2]);
}

fn a_stranger_cannot_clear_setuid(f: &mut Fixture) {
    f.require(Ability::OtherIds);
    set_mode(f.lower(&["program=code"]).join("program"), 0o4755);
    f.mount();
    let outcome = as_user(ALICE, &[], || rustix::fs::chown("program", None, None));
    assert!(matches!(outcome, Ok(()) | Err(Errno::PERM)));
    f.remount();
    assert_eq!(mode("program"), "4755");
}
