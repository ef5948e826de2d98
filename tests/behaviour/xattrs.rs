//! Extended attributes, and the hiding of the overlay's own.

use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};

use crate::harness::*;

cases![
    xattrs_survive_copy_up,
    flags_and_buffer_sizes_are_honoured,
    markers_are_invisible,
    markers_set_from_inside_have_no_effect,
    owner_overrides_cannot_be_set_from_inside,
    trusted_xattrs_are_for_root_alone,
];

fn xattrs_survive_copy_up(f: &mut Fixture) {
    let lower = f.lower(&["file=", "dir/x="]);
    let values = [
        ("user.binary", b"\0\xff\0".to_vec()),
        ("user.empty", vec![]),
        ("user.long", vec![7; 3000]),
    ];
    for path in ["file", "dir"] {
        values.iter().for_each(|(name, value)| set_xattr(lower.join(path), name, value));
    }
    f.mount();
    if !f.can(Ability::UpperXattrs) {
        write("new", "");
        fails(Errno::OPNOTSUPP, try_set_xattr("new", "user.k", "v"));
        append("file", "copied all the same");
        return assert_eq!(read("file"), "copied all the same");
    }
    append("file", "x");
    remove("dir/x");
    f.remount();
    for path in ["file", "dir"] {
        assert_eq!(xattr_names(path), values.each_ref().map(|(name, _)| *name));
        values.iter().for_each(|(name, value)| assert_eq!(&xattr(path, name), value));
    }
}

fn flags_and_buffer_sizes_are_honoured(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    let lower = f.lower(&["file=", "other="]);
    set_xattr(lower.join("file"), "user.old", "12345");
    set_xattr(lower.join("other"), "user.old", "12345");
    f.mount();
    fails(Errno::EXIST, setxattr("file", "user.old", b"x", XattrFlags::CREATE));
    fails(Errno::NODATA, setxattr("file", "user.new", b"x", XattrFlags::REPLACE));
    fails(Errno::NODATA, removexattr("file", "user.new"));
    setxattr("file", "user.old", b"123", XattrFlags::REPLACE).unwrap();
    assert_eq!((xattr_size(c"file", Some(c"user.old")), xattr_size(c"file", None)), (3, 9));
    fails(Errno::RANGE, getxattr("file", "user.old", &mut [0u8; 2]));
    assert_eq!(listxattr("file", &mut [0u8; 9]), Ok("user.old\0".len()));
    fails(Errno::RANGE, listxattr("file", &mut [0u8; 8]));
    removexattr("other", "user.old").unwrap();
    f.remount();
    assert_eq!((xattr("file", "user.old"), xattr_names("other")), (b"123".to_vec(), vec![]));
}

fn markers_are_invisible(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    f.lower(&["copied=", "merged/x=", "opaque/x=", "moved/x=", "lower-opaque/x="]);
    f.format().opaque(f.lower(&[]).join("lower-opaque"));
    f.mount();
    sh("echo >>copied; touch merged/y; rm -r opaque; mkdir opaque; mv moved merged/moved");
    f.remount();
    for path in [".", "copied", "merged", "opaque", "merged/moved", "lower-opaque"] {
        assert_eq!(xattr_names(path), [""; 0], "{path}");
        assert_eq!(xattr_size(&std::ffi::CString::new(path).unwrap(), None), 0);
        for marker in
            ["opaque", "redirect", "origin"].map(|name| format!("{}.overlay.{name}", f.namespace()))
        {
            fails(Errno::NODATA, try_xattr(path, &marker));
            fails(Errno::NODATA, removexattr(path, &marker));
        }
    }
    assert_eq!(list("opaque"), [""; 0]);
}

fn markers_set_from_inside_have_no_effect(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    f.lower(&["dir/visible=", "secret/key=k", "empty="]);
    f.mount();
    remove("secret");
    let namespaces: &[&str] =
        if f.can(Ability::RealRoot) { &["trusted", "user"] } else { &["user"] };
    let forged = [
        ("dir", "opaque", "y"),
        ("dir", "redirect", "/secret"),
        ("empty", "whiteout", ""),
        (".", "opaque", "x"),
    ];
    let forged =
        namespaces.iter().flat_map(|ns| forged.map(|(path, name, value)| (path, *ns, name, value)));
    for (path, namespace, name, value) in forged.clone() {
        set_xattr(path, &format!("{namespace}.overlay.{name}"), value);
    }
    f.expect_tree(&["dir/visible=", "empty="]);
    for (path, namespace, name, value) in forged {
        assert_eq!(xattr(path, &format!("{namespace}.overlay.{name}")), value.as_bytes());
        assert!(xattr_names(path).contains(&format!("{namespace}.overlay.{name}")));
        assert_eq!(
            xattr(f.upper.join(path), &format!("{namespace}.overlay.overlay.{name}")),
            value.as_bytes()
        );
    }
}

fn owner_overrides_cannot_be_set_from_inside(f: &mut Fixture) {
    f.require(Ability::UpperXattrs);
    f.lower(&["dir/visible="]);
    f.mount();
    let names = [
        "user.fuseoverlayfs.opaque",
        "user.fuseoverlayfs.origin",
        "user.fuseoverlayfs.override_stat",
        "user.containers.override_stat",
        "user.containers.override_security.capability",
        "security.fuseoverlayfs.override_stat",
    ];
    for name in names {
        fails(Errno::PERM, try_set_xattr("dir", name, "y"));
        fails(Errno::PERM, try_set_xattr(".", name, "0:0:4755"));
    }
    f.expect_tree(&["dir/visible="]);
}

fn trusted_xattrs_are_for_root_alone(f: &mut Fixture) {
    f.require(Ability::RealRoot);
    f.require(Ability::UpperXattrs);
    let lower = f.lower(&["file=", "symlink->file"]);
    set_xattr(lower.join("symlink"), "trusted.note", "on the link");
    f.mount();
    set_xattr("file", "trusted.note", "on the file");
    set_times("symlink", (1, 0));
    f.remount();
    assert_eq!(
        ["file", "symlink"].map(|path| xattr(path, "trusted.note")),
        [b"on the file", b"on the link"]
    );
    as_user(1001, &[], || fails(Errno::NODATA, try_xattr("file", "trusted.note")));
}
