//! What an image's tree holds.

use std::os::unix::fs::{FileTypeExt, MetadataExt};

use serde_json::json;
use tar::EntryType::{Char, Directory, Fifo, Link, Regular, Symlink};

use super::*;

/// CAP_DAC_OVERRIDE and CAP_FOWNER, whose bits are a newline.
const CAPABILITY: &[u8] = b"\x01\0\0\x02\n\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

fn mounted(layers: &[Tar], check: impl FnOnce()) {
    Layout::of("image", layers, json!({}));
    mkdir("m");
    succeed(&mut command("mount --image image --upper changes m"));
    check();
    succeed(&mut command("unmount --wait m"));
}

#[test]
fn every_kind_of_file_comes_out_right_with_privilege_and_without() {
    for user in [User::Root, User::OrdinaryWithoutSubordinateIds] {
        sandbox(user, |_| {
            let mut device = Tar::header(Char, "d/null", (0, 5, 0o666), 0);
            device.set_device_major(1).and(device.set_device_minor(3)).unwrap();
            let long = format!("d/{}", "n".repeat(200));
            let layer = Tar::default()
                .add(Directory, "./d/", (7, 8, 0o2555), b"")
                .pax(&[
                    ("SCHILY.xattr.security.capability", CAPABILITY),
                    ("SCHILY.xattr.user.note", b"two\nlines"),
                    ("SCHILY.xattr.user.containers.override_stat", b"0:0:04777"),
                    ("mtime", b"12.5"),
                    ("uid", b"3000000"),
                ])
                .add(Regular, "d/program", (0, 8, 0o4755), b"code")
                .pax(&[("linkpath", b"./d/program"), ("mtime", b"12.5"), ("uid", b"3000000")])
                .add(Link, "d/alias", (0, 8, 0o4755), b"")
                .link(Symlink, "d/symlink", "program")
                .raw(device, b"")
                .add(Fifo, "d/pipe", (1, 2, 0o640), b"")
                .add(Regular, "d/closed", (0, 0, 0), b"secret")
                .pax(&[("path", long.as_bytes())])
                .file("short", "long");
            mounted(&[layer], || {
                let facts = |name: &str| (owner(name), stat(name).mode() & 0o7777, mtime(name));
                assert_eq!(facts("m/d"), ((7, 8), 0o2555, (MTIME, 0)));
                assert_eq!(facts("m/d/program"), ((3_000_000, 8), 0o4755, (12, 500_000_000)));
                assert_eq!(facts("m/d/symlink"), ((3, 4), 0o777, (MTIME, 0)));
                assert_eq!(facts("m/d/pipe"), ((1, 2), 0o640, (MTIME, 0)));
                assert_eq!(facts("m/d/closed"), ((0, 0), 0, (MTIME, 0)));
                assert_eq!(facts("m/d/null"), ((0, 5), 0o666, (MTIME, 0)));
                assert_eq!(stat("m/d/null").rdev(), rustix::fs::makedev(1, 3));
                assert!(stat("m/d/null").file_type().is_char_device());
                assert!(stat("m/d/pipe").file_type().is_fifo());
                assert_eq!([read("m/d/symlink"), read(format!("m/{long}"))], ["code", "long"]);
                assert_eq!(
                    (stat("m/d/alias").ino(), stat("m/d/alias").nlink()),
                    (stat("m/d/program").ino(), 2)
                );
                assert_eq!(xattr("m/d/program", "security.capability"), CAPABILITY);
                assert_eq!(xattr("m/d/program", "user.note"), b"two\nlines");
            });
        });
    }
}

#[test]
fn upper_layers_delete_replace_and_lean_on_lower_ones() {
    for user in [User::AnyRoot, User::Ordinary] {
        sandbox(user, |_| {
            let base = Tar::default()
                .add(Directory, "tmp", (0, 0, 0o1777), b"")
                .file("gone/f", "1")
                .file("emptied/old", "2")
                .file("marked/stays", "3")
                .file("original", "4");
            let top = Tar::default()
                .file(".wh.gone", "")
                .file("emptied/-new", "5")
                .file("emptied/.wh..wh..opq", "")
                .pax(&[("SCHILY.xattr.user.overlay.opaque", b"y")])
                .dir("marked")
                .file("tmp/f", "first")
                .file("tmp/f", "6")
                .link(Link, "alias", "original");
            mounted(&[base, Tar::default(), top, Tar::default()], || {
                let expected =
                    ["alias=4", "emptied/-new=5", "marked/stays=3", "original=4", "tmp/f=6"];
                assert_eq!(tree("m"), expected);
                assert_eq!((stat("m/tmp").mode() & 0o7777, mtime("m/tmp")), (0o1777, (MTIME, 0)));
            });
        });
    }
}

#[test]
fn a_hard_link_may_name_a_symlink_or_a_pipe_of_an_earlier_layer() {
    for user in [User::Root, User::OrdinaryWithoutSubordinateIds] {
        sandbox(user, |_| {
            let base = Tar::default().link(Symlink, "symlink", "/away").add(
                Fifo,
                "pipe",
                (1, 2, 0o640),
                b"",
            );
            let top = Tar::default().link(Link, "a", "symlink").link(Link, "b", "pipe");
            mounted(&[base, top], || {
                assert_eq!(std::fs::read_link("m/a").unwrap().as_os_str(), "/away");
                assert_eq!((owner("m/b"), mode("m/b")), ((3, 4), "777".into()));
                assert_eq!((owner("m/pipe"), mode("m/pipe")), ((1, 2), "640".into()));
                assert!(stat("m/b").file_type().is_fifo());
            });
        });
    }
}

#[test]
fn holes_stay_holes_in_each_of_tars_formats() {
    sandbox(User::AnyRoot, |_| {
        sh("mkdir -p root/var m; for at in 1 2 3 4 5 6; do echo $at | dd of=root/var/sparse bs=1M seek=$at 2>/dev/null; done
            truncate -s 8M root/var/sparse");
        for flags in [
            "",
            "--sparse --format=gnu",
            "--sparse --format=posix",
            "--format=posix --sparse-version=0.0",
            "--format=posix --sparse-version=0.1",
        ] {
            sh(&format!("tar -cf root.tar {flags} -C root ."));
            succeed(&mut command("mount --image root.tar m"));
            sh("cmp root/var/sparse m/var/sparse");
            assert!(stat("m/var/sparse").blocks() * 512 < MIB, "{flags}");
            succeed(&mut command("unmount --wait m"));
        }
    });
}

#[test]
fn a_directory_without_an_entry_looks_as_it_does_below_until_it_is_deleted() {
    sandbox(User::AnyRoot, |_| {
        let private = |tar: Tar, name| tar.add(Directory, name, (0, 0, 0o700), b"");
        let base = ["kept", "kept/deep", "deleted"].into_iter().fold(Tar::default(), private);
        let middle = Tar::default().file("kept/deep/f", "").file(".wh.deleted", "");
        let top = Tar::default().file("kept/deep/g", "").file("deleted/new", "");
        mounted(&[base, middle, top], || {
            assert_eq!(["m/kept", "m/kept/deep", "m/deleted"].map(mode), ["700", "700", "755"]);
            write("m/kept/deep/h", "");
            assert_eq!(
                (mode("changes/kept/deep"), mtime("changes/kept")),
                ("700".into(), (MTIME, 0))
            );
        });
    });
}

#[test]
fn whiteouts_work_for_any_name_and_under_a_deleted_directory() {
    sandbox(User::AnyRoot, |_| {
        let named = |tar: Tar, name: String| tar.pax(&[("path", name.as_bytes())]).file("x", "");
        let [file, dir] = ["f", "d"].map(|letter| letter.repeat(255));
        let base = [file.clone(), format!("{dir}/old"), "gone/f".into(), "now-a-file/f".into()];
        let top = [
            format!(".wh.{file}"),
            format!(".wh.{dir}"),
            format!("{dir}/new"),
            ".wh.gone".into(),
            "gone/.wh.f".into(),
            "now-a-file".into(),
            "now-a-file/.wh.f".into(),
        ];
        let layers =
            [Vec::from(base), top.into()].map(|it| it.into_iter().fold(Tar::default(), named));
        mounted(&layers, || assert_eq!(tree("m"), [format!("{dir}/new="), "now-a-file=".into()]));
    });
}

#[test]
fn a_header_counts_in_each_dialect_that_engines_read() {
    sandbox(User::AnyRoot, |_| {
        let prefixed = |tar: Tar, (prefix, magic): (&str, &[u8; 8])| {
            let mut header = Tar::header(Regular, "file", (0, 0, 0o644), 0);
            header.as_mut_bytes()[257..265].copy_from_slice(magic);
            header.as_mut_bytes()[345..][..prefix.len()].copy_from_slice(prefix.as_bytes());
            tar.raw(header, b"")
        };
        let dialects =
            [("posix", b"ustar\x0000"), ("unversioned", b"ustar\0\0\0"), ("go", b"ustar  \0")];
        let mut layer = dialects
            .into_iter()
            .fold(Tar::default().file("é", ""), prefixed)
            .file("a/../b", "")
            .bytes();
        layer[148..156].fill(b' ');
        let signed: i32 = layer[..512].iter().map(|&byte| i32::from(byte as i8)).sum();
        layer[148..155].copy_from_slice(format!("{signed:06o}\0").as_bytes());
        write("root.tar", layer);
        mkdir("m");
        succeed(&mut command("mount --image root.tar m"));
        assert_eq!(tree("m"), ["b=", "go/file=", "posix/file=", "unversioned/file=", "é="]);
        succeed(&mut command("unmount --wait m"));
    });
}
