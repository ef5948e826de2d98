//! Unusual ways to arrange layers and mountpoints.

use std::fs;

use rustix::fs::{Mode, OFlags, StatVfsMountFlags};

use crate::harness::*;

cases![
    separators_in_layer_paths_can_be_escaped,
    layer_paths_may_be_symlinks,
    the_mountpoint_may_be_a_lower,
    the_mountpoint_may_lie_inside_a_lower,
    lowers_alone_are_read_only,
    ro_shows_the_upper_and_changes_nothing,
    status_shows_the_fallbacks,
    few_descriptors_serve_many_files,
    few_descriptors_serve_many_unlinked_files,
];

fn separators_in_layer_paths_can_be_escaped(f: &mut Fixture) {
    for (name, entry) in [("sha256:ab", "1="), ("a, b", "2="), (r"back\slash", "3="), ("k=v", "4=")]
    {
        populate(f.root.join(name), &[entry]);
        f.lowers.push(f.root.join(name));
    }
    f.move_upper_to(f.upper.with_file_name("x:y,z"));
    f.mount();
    write("5", "");
    f.expect_tree(&["1=", "2=", "3=", "4=", "5="]);
}

fn layer_paths_may_be_symlinks(f: &mut Fixture) {
    populate(&f.root, &["store/one/diff/a=", "store/two/diff/b=", "l/ONE->../store/one/diff"]);
    // Shortening the second path as text would lead elsewhere.
    f.lowers = vec![f.root.join("l/ONE"), f.root.join("l/ONE/../../two/diff/")];
    f.mount();
    f.expect_tree(&["a=", "b="]);
}

fn the_mountpoint_may_be_a_lower(f: &mut Fixture) {
    f.lower(&["d/below=1"]);
    f.mountpoint = f.lower(&["d/covered=2", "link->d"]);
    f.mount();
    assert_eq!(xattr_names("d/covered"), [""; 0]);
    append("d/covered", "+");
    rename("link", "d/link");
    f.expect_tree(&["d/below=1", "d/covered=2+", "d/link->d"]);
}

fn the_mountpoint_may_lie_inside_a_lower(f: &mut Fixture) {
    f.mountpoint = f.lower(&["file=1", "mnt/here/underneath=2"]).join("mnt/here");
    f.mount();
    append("mnt/here/underneath", "+");
    f.expect_tree(&["file=1", "mnt/here/underneath=2+"]);
}

fn assert_read_only() {
    assert!(rustix::fs::statvfs(".").unwrap().f_flag.contains(StatVfsMountFlags::RDONLY));
    fails(Errno::ROFS, try_open("file", OFlags::RDWR));
    fails(Errno::ROFS, try_open("new", OFlags::CREATE));
    fails(Errno::ROFS, fs::create_dir("new"));
    fails(Errno::ROFS, fs::remove_file("file"));
    fails(Errno::ROFS, fs::remove_dir("dir"));
    fails(Errno::ROFS, fs::rename("file", "new"));
    fails(Errno::ROFS, fs::hard_link("file", "new"));
    fails(Errno::ROFS, rustix::fs::chmod("file", Mode::RWXU));
    fails(Errno::ROFS, try_set_xattr("file", "user.k", "v"));
}

fn lowers_alone_are_read_only(f: &mut Fixture) {
    f.lower(&["file=1"]);
    f.lower(&["dir/"]);
    f.lowers_only = true;
    f.mount();
    assert_read_only();
    f.expect_tree(&["dir/", "file=1"]);
}

fn ro_shows_the_upper_and_changes_nothing(f: &mut Fixture) {
    f.lower(&["file=1", "dir/", "deleted="]);
    f.mount();
    append("file", "2");
    remove("deleted");
    f.unmount();
    let upper = Snapshot::take(&f.upper);
    f.option("ro");
    f.mount();
    assert_read_only();
    f.expect_tree(&["dir/", "file=12"]);
    upper.assert_unchanged();
}

fn status_shows_the_fallbacks(f: &mut Fixture) {
    f.lower(&[]);
    f.mount();
    let (status, has_xattrs) = (f.status(), f.can(Ability::UpperXattrs));
    assert_eq!(
        status["whiteouts"],
        if f.can(Ability::WhiteoutDevices) { "device" } else { "file" }
    );
    assert_eq!(status["markers"], if has_xattrs { f.namespace() } else { "none" });
    assert_eq!(status["redirects"], has_xattrs);
    assert_eq!(status["rename_exchange"], f.can(Ability::Exchange));
}

fn limit_descriptors(f: &mut Fixture) {
    f.wrapper = ["prlimit", "--nofile=128"].map(String::from).into();
}

fn few_descriptors_serve_many_files(f: &mut Fixture) {
    let entries =
        |suffix: &str| (0..150).map(|n| format!("{n}/file={n}{suffix}")).collect::<Vec<_>>();
    populate(f.lower(&[]), &entries(""));
    limit_descriptors(f);
    f.mount();
    let files: Vec<_> =
        (0..150).map(|n| open(format!("{n}/file"), OFlags::RDWR | OFlags::APPEND)).collect();
    for _ in 0..2 {
        files.iter().for_each(|file| assert_eq!(rustix::io::write(file, b"+"), Ok(1)));
    }
    drop(files);
    f.expect_tree(&entries("++"));
}

fn few_descriptors_serve_many_unlinked_files(f: &mut Fixture) {
    f.lower(&[]);
    limit_descriptors(f);
    f.mount();
    let unlinked = |n: usize| {
        write("scratch", n.to_string());
        let file = open("scratch", OFlags::RDONLY);
        remove("scratch");
        file
    };
    let files: Vec<_> = (0..150).map(unlinked).collect();
    for (n, file) in files.iter().enumerate() {
        assert_eq!(read_uncached(file, 0, 9), n.to_string());
        assert_eq!(rustix::fs::fstat(file).unwrap().st_nlink, 0);
    }
    drop(files);
    f.expect_tree(&[""; 0]);
}
