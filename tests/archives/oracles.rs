//! Random trees come out of an archive as they went in, and as the kernel shows them.

use std::os::unix::fs::MetadataExt;

use super::trees::{Maker, assert_same, seeds};
use super::{pack, squash};
use crate::harness::*;
use crate::images::{sandbox, showing};

const COMPRESSORS: [&str; 5] = ["gzip", "lzo", "lz4", "zstd", "xz"];
const SETTINGS: [&str; 12] = [
    "-b 4096",
    "-b 1M",
    "-noI",
    "-noD",
    "-noF",
    "-noX",
    "-no-fragments",
    "-always-use-fragments",
    "-no-duplicates",
    "-no-exports",
    "-no-sparse",
    "-nopad",
];

/// Packs a random tree `source` as `random.sqsh`, and returns how.
fn make_squashfs(seed: u64, is_root: bool) -> String {
    sh("rm -rf source");
    let mut maker = Maker::new(seed, is_root);
    maker.make("source".as_ref(), 0);
    let compressor = COMPRESSORS[seed as usize % COMPRESSORS.len()];
    let options = match (compressor, maker.random.bool()) {
        ("gzip", true) => "-Xwindow-size 9",
        ("lz4", true) => "-Xhc",
        ("xz", true) => "-Xbcj x86,arm",
        ("lzo", true) => "-Xalgorithm lzo1x_1",
        _ => "",
    };
    let settings: Vec<_> = SETTINGS.into_iter().filter(|_| maker.random.u8(..5) == 0).collect();
    let flags = format!("{} -comp {compressor} {options}", settings.join(" "));
    squash("source", "random.sqsh", &flags);
    format!("{seed}: {flags}")
}

fn for_long(user: User, test: impl FnOnce(&mut Fixture)) {
    Sandbox::new().user(user).timeout(3000).run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        test(f);
    });
}

#[test]
fn a_squashfs_shows_its_tree_in_any_setting() {
    for_long(User::AnyRoot, |f| {
        for seed in seeds(10) {
            let case = make_squashfs(seed, f.can(Ability::RealRoot));
            showing("--lower random.sqsh", || assert_same("shown", "source", case));
        }
    });
}

#[test]
fn a_squashfs_shows_what_the_kernel_shows() {
    for_long(User::Root, |_| {
        mkdir("kernel");
        // Every kernel that has squashfs has gzip.
        for seed in seeds(3).map(|seed| (seed + 1000) * COMPRESSORS.len() as u64) {
            let case = make_squashfs(seed, true);
            sh("truncate -s %4096 random.sqsh");
            if !std::process::Command::new("mount")
                .args(["-o", "loop,ro", "random.sqsh", "kernel"])
                .status()
                .unwrap()
                .success()
            {
                skip("it needs loop devices, and squashfs in the kernel");
            }
            let sizes = |at| {
                sh(&format!("cd {at}; find . -mindepth 1 -printf '%n %s %P\\0' | sort -z | cksum"))
            };
            showing("--lower random.sqsh", || {
                assert_same("shown", "kernel", &case);
                assert_eq!(sizes("shown"), sizes("kernel"), "{case}");
            });
            unmount("kernel");
        }
    });
}

#[test]
fn a_tar_shows_its_tree_in_any_format() {
    const FORMATS: [&str; 6] = [
        "posix --xattrs --xattrs-include=* --sparse",
        "posix --xattrs --xattrs-include=* --sparse-version=0.0",
        "posix --xattrs --xattrs-include=* --sparse-version=0.1",
        "gnu --sparse",
        "oldgnu --gzip",
        "ustar",
    ];
    for_long(User::AnyRoot, |f| {
        for seed in seeds(6) {
            let format = FORMATS[seed as usize % FORMATS.len()];
            let mut maker = Maker::new(seed, f.can(Ability::RealRoot));
            maker.has_xattrs = format.contains("xattrs");
            maker.longest = if format == "ustar" { 20 } else { 255 };
            sh("rm -rf source");
            maker.make("source".as_ref(), 0);
            sh(&format!("set -f; tar --format={format} -cf random.tar -C source ."));
            showing("--lower random.tar", || assert_same("shown", "source", (seed, format)));
        }
    });
}

#[test]
fn a_copy_up_of_each_entry_changes_nothing() {
    for_long(User::AnyRoot, |f| {
        for (seed, archive) in seeds(2).zip(["random.sqsh", "random.tar"].iter().cycle()) {
            let case = make_squashfs(seed + 2000, f.can(Ability::RealRoot));
            pack("source", "random.tar");
            let flags = format!("--lower {archive} --upper upper{seed} -o index=on");
            showing(&flags, || sh("find shown -mindepth 1 -exec touch -ha {} +"));
            showing(&flags, || assert_same("shown", "source", &case));
        }
    });
}

#[test]
fn a_long_sparse_file_and_a_long_directory_are_read_anywhere() {
    sandbox(User::AnyRoot, |_| {
        // Blocks of 4 KiB make a list of 25,000.
        sh(
            "mkdir -p source/many; truncate -s 100M source/long; cd source/many; seq 9000 | xargs touch",
        );
        let places = [0, 1 << 20, (1 << 20) + 4095, 77_777_777, (100 << 20) - 8];
        let long = open("source/long", rustix::fs::OFlags::RDWR);
        for at in places {
            std::os::unix::fs::FileExt::write_all_at(&long, format!("{at:8.8}").as_bytes(), at)
                .unwrap();
        }
        squash("source", "long.sqsh", "-b 4096 -comp lz4");
        pack("source", "long.tar");
        for archive in ["long.sqsh", "long.tar"] {
            showing(&format!("--lower {archive} --upper {archive}.upper"), || {
                let shown = open("shown/long", rustix::fs::OFlags::RDONLY);
                for at in places.into_iter().rev() {
                    assert_eq!(read_uncached(&shown, at, 8), read_uncached(&long, at, 8));
                }
                append("shown/long", "");
                set_mode("shown/long", 0o600);
                assert!(stat(format!("{archive}.upper/long")).blocks() < 200);
                for (name, exists) in [
                    ("1", true),
                    ("5555", true),
                    ("999", true),
                    ("0", false),
                    ("5555x", false),
                    ("z", false),
                ] {
                    assert_eq!(
                        std::fs::exists(format!("shown/many/{name}")).unwrap(),
                        exists,
                        "{name}"
                    );
                }
            });
        }
    });
}

#[test]
fn a_tar_keeps_the_acls_the_xattr_names_and_the_owners_that_gnu_tar_would_extract() {
    sandbox(User::Root, |_| {
        use layer::format::acl::{GROUP, MASK, NAMED_GROUP, NAMED_USER, OTHER, OWNER, encode};
        populate("source", &["dir/file=1"]);
        let unnamed = [(OWNER, 6), (GROUP, 0), (MASK, 6), (OTHER, 0)]
            .map(|(tag, rights)| (tag, rights, u32::MAX));
        let acl = encode([&unnamed[..], &[(NAMED_USER, 6, 0), (NAMED_GROUP, 4, 54_321)]].concat());
        set_xattr("source/dir/file", "system.posix_acl_access", &acl);
        set_xattr("source/dir", "system.posix_acl_default", &acl);
        set_xattr("source/dir/file", "user.a=b%c", "v");
        sh("tar --format=posix --acls --xattrs --xattrs-include='user.*' --pax-option=uid=77 -cf a.tar -C source dir
            mkdir extracted; tar --acls --xattrs --numeric-owner -xf a.tar -C extracted");
        assert_eq!(owner("extracted/dir"), (77, 0));
        showing("--lower a.tar", || assert_same("shown", "extracted", ()));
    });
}
