//! Id maps, squashed owners, and owners kept in xattrs.

use std::os::unix::fs::{FileTypeExt, MetadataExt};

use rustix::fs::{FileType, makedev};

use crate::harness::*;

const NOBODY: u32 = 65_534;
const CONTAINERS: &str = "user.containers.override_stat";
const SECURITY: &str = "security.fuseoverlayfs.override_stat";
const LEGACY: &str = "user.fuseoverlayfs.override_stat";

/// Shows uids 1000 to 1999 on disk as 0 to 999, and likewise gids 2000 to 2999.
fn with_id_maps(body: impl FnOnce(&mut Fixture)) {
    Sandbox::new().option("uidmapping=:1000:0:1000,gidmapping=:2000:0:500:2500:500:500").run(|f| {
        f.require(Ability::OtherIds);
        set_owner(&f.upper, 1000, 2000);
        body(f);
    });
}

#[test]
fn maps_translate_owners_both_ways() {
    with_id_maps(|f| {
        let lower = f.lower(&["first=", "last=", "unmapped=", "given="]);
        for (name, uid, gid) in [
            ("first", 1000, 2000),
            ("last", 1999, 2999),
            ("unmapped", 2000, 1999),
            ("given", 1001, 2001),
        ] {
            set_owner(lower.join(name), uid, gid);
        }
        f.mount();
        set_mode(".", 0o777);
        set_mode("last", 0o600);
        std::os::unix::fs::chown("given", None, Some(600)).unwrap();
        as_user(42, &[], || populate(".", &["file=", "dir/", "symlink->x"]));
        f.remount();
        assert_eq!(
            ["first", "last", "unmapped", "given"].map(owner),
            [(0, 0), (999, 999), (NOBODY, NOBODY), (1, 600)]
        );
        assert_eq!(
            ["last", "given"].map(|name| owner(f.upper.join(name))),
            [(1999, 2999), (1001, 2600)]
        );
        for name in ["file", "dir", "symlink"] {
            assert_eq!((owner(name), owner(f.upper.join(name))), ((42, 42), (1042, 2042)));
        }
    });
}

#[test]
fn an_id_outside_the_map_is_stored_as_the_overflow_id() {
    with_id_maps(|f| {
        set_owner(f.lower(&["file=", "unmapped=1"]).join("file"), 1005, 2005);
        f.mount();
        set_mode(".", 0o777);
        std::os::unix::fs::chown("file", Some(5000), None).unwrap();
        as_user(5000, &[], || write("new", ""));
        append("unmapped", "2");
        let on_disk = ["file", "new", "unmapped"].map(|name| owner(f.upper.join(name)));
        assert_eq!(on_disk, [(NOBODY, 2005), (NOBODY, NOBODY), (0, 0)]);
    });
}

#[test]
fn maps_reach_into_acls() {
    with_id_maps(|f| {
        let (on_disk, shown) = (
            acl("u::7,u:1007:7,g::0,g:2600:5,m::7,o::0"),
            acl("u::7,u:7:7,g::0,g:600:5,m::7,o::0"),
        );
        let lower = f.lower(&["file=", "dir/"]);
        set_xattr(lower.join("file"), ACCESS_ACL, &on_disk);
        f.mount();
        as_user(7, &[], || append("file", "x"));
        as_user(8, &[], || fails(Errno::ACCESS, std::fs::read("file")));
        set_xattr("dir", DEFAULT_ACL, &shown);
        mkdir("dir/child");
        f.remount();
        for (path, name) in [("file", ACCESS_ACL), ("dir", DEFAULT_ACL), ("dir/child", ACCESS_ACL)]
        {
            assert_eq!(
                (&xattr(path, name), &xattr(f.upper.join(path), name)),
                (&shown, &on_disk),
                "{path}"
            );
        }
    });
}

#[test]
fn maps_reach_into_capabilities() {
    with_id_maps(|f| {
        let lower = f.lower(&["root=", "nested=", "new="]);
        set_xattr(lower.join("root"), CAPABILITY, capability(Some(1000)));
        set_xattr(lower.join("nested"), CAPABILITY, capability(Some(1100)));
        f.mount();
        set_times("nested", (1, 0));
        set_xattr("new", CAPABILITY, capability(Some(200)));
        f.remount();
        let shown = ["root", "nested", "new"].map(|name| xattr(name, CAPABILITY));
        assert_eq!(shown, [None, Some(100), Some(200)].map(capability));
        let on_disk = ["nested", "new"].map(|name| xattr(f.upper.join(name), CAPABILITY));
        assert_eq!(on_disk, [Some(1100), Some(1200)].map(capability));
    });
}

#[test]
fn squashing_shows_one_owner() {
    let squashes = [
        ("squash_to_root", (0, 0)),
        ("squash_to_uid=7", (7, 22)),
        ("squash_to_gid=8", (11, 8)),
        ("squash_to_uid=7,squash_to_root", (7, 0)),
    ];
    for (option, shown) in squashes {
        Sandbox::new().option(option).run(|f| {
            f.require(Ability::OtherIds);
            set_owner(f.lower(&["file="]).join("file"), 11, 22);
            f.mount();
            assert_eq!(owner("file"), shown);
            append("file", "x");
            assert_eq!((owner("file"), owner(f.upper.join("file"))), (shown, (11, 22)));
        });
    }
}

#[test]
fn subordinate_ids_own_files_and_one_id_does_not() {
    Sandbox::new().user(User::SubordinateIds).run(|f| {
        f.lower(&["file="]);
        f.mount();
        set_owner("file", 1234, 4321);
        assert_eq!(owner(f.upper.join("file")), (1234, 4321));
    });
    for (user, errno) in [(User::SingleId, Errno::INVAL), (User::Ordinary, Errno::PERM)] {
        Sandbox::new().user(user).run(|f| {
            f.lower(&["file="]);
            f.mount();
            fails(errno, std::os::unix::fs::chown("file", Some(1234), None));
        });
    }
}

#[test]
fn each_layer_chooses_its_override_xattr() {
    Sandbox::new().user(User::Root).run(|f| {
        for (name, key) in [("a", CONTAINERS), ("b", SECURITY), ("c", LEGACY)] {
            let lower = f.lower(&[&format!("{name}=")]);
            set_xattr(&lower, key, "0:0:755");
            set_xattr(lower.join(name), key, "12:34:4711");
        }
        set_xattr(f.lower(&["unmarked="]).join("unmarked"), CONTAINERS, "12:34:4711");
        f.mount();
        for _ in 0..2 {
            for name in ["a", "b", "c"] {
                assert_eq!(
                    (owner(name), mode(name), xattr_names(name)),
                    ((12, 34), "4711".into(), vec![])
                );
                set_times(name, (1, 0));
            }
            assert_eq!((owner("unmarked"), mode("unmarked")), ((0, 0), "644".into()));
            f.remount();
        }
    });
}

#[test]
fn an_override_gives_a_file_any_type() {
    Sandbox::new().user(User::Root).option("xattr_permissions=2").run(|f| {
        let lower = f.lower(&[
            "file=",
            "bits=",
            "dir/",
            "symlink=target",
            "pipe=",
            "socket=",
            "block=",
            "char=",
            "bad=",
        ]);
        set_xattr(&lower, CONTAINERS, "0:0:0755:dir");
        let expected = [
            ("file", "1:2:0640:file", 0o100_640, 0),
            ("bits", "1:2:100600", 0o100_600, 0),
            ("dir", "1:2:1777:dir", 0o41_777, 0),
            ("symlink", "1:2:0777:symlink", 0o120_777, 0),
            ("pipe", "1:2:0600:pipe", 0o10_600, 0),
            ("socket", "1:2:0600:socket", 0o140_600, 0),
            ("block", "1:2:0660:block-61-3", 0o60_660, makedev(61, 3)),
            ("char", "1:2:0666:char-60-5", 0o20_666, makedev(60, 5)),
        ];
        expected
            .iter()
            .for_each(|(name, value, ..)| set_xattr(lower.join(name), CONTAINERS, value));
        set_xattr(lower.join("bad"), CONTAINERS, "root:wheel:rw");
        f.mount();
        fails(Errno::IO, std::fs::read("bad"));
        for _ in 0..2 {
            for (name, _, mode, device) in expected {
                assert_eq!(
                    (owner(name), stat(name).mode(), stat(name).rdev()),
                    ((1, 2), mode, device),
                    "{name}"
                );
                set_times(name, (1, 0));
            }
            assert_eq!(std::fs::read_link("symlink").unwrap().to_str(), Some("target"));
            let mut listed = std::fs::read_dir(".").unwrap().map(Result::unwrap);
            assert!(
                listed.any(
                    |entry| entry.file_name() == "pipe" && entry.file_type().unwrap().is_fifo()
                )
            );
            drop(listed);
            f.remount();
        }
    });
}

fn owners_and_modes_are_kept_in(user: User, option: &str, key: &str) {
    Sandbox::new().user(user).option(option).run(|f| {
        f.lower(&["copied=1"]);
        f.mount();
        populate(".", &["file=", "dir/", "symlink->target"]);
        make_node("fifo", FileType::Fifo, 0).unwrap();
        let mut names = vec!["copied", "file", "dir", "fifo"];
        if f.can(Ability::RealRoot) {
            make_node("device", FileType::CharacterDevice, makedev(60, 5)).unwrap();
            names.push("device");
        }
        set_owner("symlink", 12, 34);
        for name in &names {
            set_owner(name, 12, 34);
            set_mode(name, 0o4010);
        }
        f.remount();
        for name in &names {
            let on_disk = f.upper.join(name);
            assert_eq!(
                (owner(name), mode(name), xattr_names(name)),
                ((12, 34), "4010".into(), vec![]),
                "{name}"
            );
            assert!(xattr(&on_disk, key).starts_with(b"12:34:"), "{name}");
            assert_eq!((owner(&on_disk), stat(&on_disk).mode() & 0o6000), ((0, 0), 0), "{name}");
        }
        assert_eq!(owner("symlink"), (12, 34));
        let before = survey(".");
        assert!(
            before.contains(&"symlink->target".into()) && before.contains(&"fifo (Fifo)".into())
        );
        f.unmount();
        f.commit();
        f.mount();
        assert_eq!(survey("."), before);
    });
}

#[test]
fn xattr_permissions_1_keeps_owners_in_a_security_xattr() {
    owners_and_modes_are_kept_in(User::Root, "xattr_permissions=1", SECURITY);
}

#[test]
fn xattr_permissions_2_keeps_owners_in_a_user_xattr() {
    owners_and_modes_are_kept_in(User::Root, "xattr_permissions=2", CONTAINERS);
    owners_and_modes_are_kept_in(User::SubordinateIds, "xattr_permissions=2", CONTAINERS);
}

#[test]
fn xattr_permissions_2_stores_protected_xattrs_behind_a_prefix() {
    Sandbox::new().user(User::Root).option("xattr_permissions=2").run(|f| {
        f.lower(&["program="]);
        f.mount();
        set_xattr("program", CAPABILITY, capability(None));
        f.remount();
        assert_eq!(
            (xattr_names("program"), xattr("program", CAPABILITY)),
            (vec![CAPABILITY.into()], capability(None))
        );
        let on_disk = f.upper.join("program");
        assert_eq!(
            xattr(&on_disk, "user.containers.override_security.capability"),
            capability(None)
        );
        fails(Errno::NODATA, try_xattr(on_disk, CAPABILITY));
        append("program", "changed");
        assert_eq!(xattr_names("program"), [""; 0]);
    });
}

#[test]
fn overridden_owners_decide_access() {
    Sandbox::new().option("xattr_permissions=2").run(|f| {
        f.require(Ability::OtherIds);
        f.lower(&["home/"]);
        f.mount();
        set_owner("home", 12, 34);
        set_mode("home", 0o2770);
        as_user(12, &[], || populate("home", &["file=", "dir/"]));
        as_user(13, &[], || fails(Errno::ACCESS, std::fs::read_dir("home")));
        set_mode("home/file", 0o4755);
        as_user(12, &[], || append("home/file", "x"));
        f.remount();
        assert_eq!(["home/file", "home/dir"].map(owner), [(12, 34); 2]);
        assert_eq!(["home/file", "home/dir"].map(mode), ["755", "2755"]);
    });
}

#[test]
fn a_copy_keeps_the_acl_entries_that_its_namespace_can_name() {
    Sandbox::new().user(User::Root).run(|f| {
        let lower = f.lower(&["dir/file="]);
        let entries = [("dir", DEFAULT_ACL), ("dir/file", ACCESS_ACL)];
        for (path, name) in entries {
            set_xattr(lower.join(path), name, acl("u::7,u:0:5,u:1234:7,g::5,m::7,o::0"));
        }
        let (options, merged) = (f.option_string(), f.mountpoint.display());
        sh(&format!(
            "unshare -Urm sh -ec 'tricklefs -o {options} {merged}; echo >>{merged}/dir/file; umount {merged}'"
        ));
        for (path, name) in entries {
            assert_eq!(xattr(f.upper.join(path), name), acl("u::7,u:0:5,g::5,m::7,o::0"));
        }
    });
}

#[test]
fn an_acl_under_an_override_follows_the_mode() {
    Sandbox::new().option("xattr_permissions=2").run(|f| {
        f.lower(&["file="]);
        f.mount();
        set_xattr("file", ACCESS_ACL, acl("u::6,u:0:6,g::4,m::6,o::0"));
        set_mode("file", 0o440);
        assert_eq!(xattr("file", ACCESS_ACL), acl("u::4,u:0:6,g::4,m::4,o::0"));
    });
}
