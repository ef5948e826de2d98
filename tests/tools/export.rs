use std::process::Command;

use super::{WORK, live, mount_and_work, refuses, unmounted};
use crate::harness::*;

#[test]
fn the_same_changes_give_the_same_bytes() {
    Sandbox::new().run(|f| {
        let export = |mut command: Command| {
            let output = command.env("SOURCE_DATE_EPOCH", "1000000000").output().unwrap();
            assert!(output.status.success() && !output.stdout.is_empty(), "{output:?}");
            output.stdout
        };
        let mut other = f.sibling("other");
        mount_and_work(&mut other);
        other.unmount();
        mount_and_work(f);
        for format in ["none", "gzip", "zstd"] {
            let arguments = ["export", "--output", "-", "--compression", format];
            assert!(
                export(live(f, &arguments)) == export(unmounted(&other, &arguments)),
                "{format}"
            );
        }
    });
}

#[test]
fn tar_reads_long_names_xattrs_odd_times_and_every_compression() {
    Sandbox::new().run(|f| {
        require_tool("zstd");
        f.lower(&[]);
        f.mount();
        let long = format!("{0}/{0}", "n".repeat(200));
        let large = format!("large={}", pattern(9 * MIB));
        populate(".", &[format!("{long}=1"), format!("symlink->{long}"), large]);
        link(&long, "z-alias");
        set_xattr("large", "user.binary", b"\0\n\xff");
        set_times("large", (-86_400, 5));
        let expected = survey(".");
        for name in ["layer.tar", "layer.tar.gz", "layer.tar.zst"] {
            succeed(&mut live(f, &["export", "--output", name]));
            let unpacked = f.root.join(format!("{name}.d"));
            mkdir(&unpacked);
            let mut tar = Command::new("tar");
            succeed(tar.args(["--xattrs", "-xpf"]).arg(f.root.join(name)).arg("-C").arg(&unpacked));
            assert_eq!(survey(&unpacked), expected, "{name}");
        }
        let size = |name: &str| stat(f.root.join(name)).len();
        assert!(size("layer.tar.gz").max(size("layer.tar.zst")) < size("layer.tar") / 4);
    });
}

#[test]
fn an_ending_in_capitals_chooses_the_compression_too() {
    Sandbox::new().run(|f| {
        f.lower(&[]);
        let magic = |name| {
            succeed(&mut unmounted(f, &["export", "--output", name]));
            std::fs::read(f.root.join(name)).unwrap()[..2].to_vec()
        };
        assert_eq!([magic("LAYER.TGZ"), magic("layer.Zst")], [[0x1f, 0x8b], [0x28, 0xb5]]);
    });
}

#[test]
fn owners_are_those_that_the_mount_shows() {
    Sandbox::new().option("uidmapping=0:1000:10").option("gidmapping=0:3000000:10").run(|f| {
        f.lower(&[]);
        write(f.upper.join("file"), "");
        succeed(&mut unmounted(f, &["export", "--output", "layer.tar"]));
        let mut tar = Command::new("tar");
        let listing = succeed(tar.args(["--numeric-owner", "-tvf"]).arg(f.root.join("layer.tar")));
        assert!(listing.contains(" 1000/3000000 "), "{listing}");
    });
}

#[test]
fn a_refused_export_leaves_the_old_archive() {
    Sandbox::new().run(|f| {
        f.lower(super::IMAGE);
        f.mount();
        sh(WORK);
        write("etc/.wh.edited", "");
        write(f.root.join("layer.tar"), "old");
        let names = list(&f.root);
        refuses(&mut live(f, &["export", "--output", "layer.tar"]), "/etc/.wh.edited");
        refuses(&mut live(f, &["export", "--output", "no/layer.tar"]), "cannot write no/layer.tar");
        assert_eq!((read(f.root.join("layer.tar")), list(&f.root)), ("old".into(), names));
    });
}

#[test]
fn whiteouts_come_first_and_a_short_o_names_the_archive() {
    Sandbox::new().run(|f| {
        f.lower(&["dir/z=1"]);
        f.mount();
        sh("rm dir/z; touch dir/-a dir/.a dir-b");
        succeed(&mut live(f, &["export", "-o", "layer.tar"]));
        let names = succeed(Command::new("tar").arg("-tf").arg(f.root.join("layer.tar")));
        assert_eq!(names, "dir/\ndir/.wh.z\ndir/-a\ndir/.a\ndir-b\n");
        for words in [&["export", "--output", "layer.zip"][..], &["export", "-o", "userxattr"]] {
            assert_eq!(live(f, words).output().unwrap().status.code(), Some(2), "{words:?}");
        }
        assert_missing(f.root.join("layer.zip"));
    });
}
