//! Reading each marker that other programs write, and writing the kernel's.

use std::os::unix::fs::{FileTypeExt, MetadataExt};

use rustix::fs::OFlags;

use super::{as_root, metacopy, redirect};
use crate::harness::*;

/// Checks a marked layer as the upper, as the top lower, and under another lower.
fn markers_hide_what_lies_below(user: User, format: Format) {
    Sandbox::new().user(user).run(|parent| {
        // Xattr whiteouts are a format for lower layers only.
        let skipped = usize::from(matches!(format, Format::XattrWhiteouts(_)));
        for position in ["upper", "top", "middle"].into_iter().skip(skipped) {
            let mut f = parent.sibling(position);
            f.lower(&[
                "d/file=",
                "d/tree/x=",
                "d/kept=1",
                "opaque/old=",
                "opaque/sub/old=",
                "other/file=2",
            ]);
            let marked = if position == "upper" { f.upper.clone() } else { f.lower(&[]) };
            populate(&marked, &["opaque/sub/new=3", "alone/"]);
            ["d/file", "d/tree", "d/never-existed", "alone/x"]
                .iter()
                .for_each(|name| format.whiteout(marked.join(name)));
            format.opaque(marked.join("opaque"));
            if position == "middle" {
                f.lower(&["d/", "opaque/sub/"]);
            }
            f.mount();
            let hidden = [
                "d/file",
                "d/tree",
                "d/.wh.file",
                "opaque/old",
                "opaque/sub/old",
                "opaque/.wh..wh..opq",
            ];
            hidden.into_iter().for_each(assert_missing);
            f.expect_tree(&["alone/", "d/kept=1", "opaque/sub/new=3", "other/file=2"]);
            assert_eq!([xattr_names("d"), xattr_names("opaque")].concat(), [""; 0]);

            populate(".", &["d/file=back", "d/tree/"]);
            rename("other/file", "d/never-existed");
            remove("opaque/sub");
            std::fs::remove_dir("alone").unwrap();
            f.expect_tree(&[
                "d/file=back",
                "d/tree/",
                "d/kept=1",
                "d/never-existed=2",
                "opaque/",
                "other/",
            ]);
            remove("d");
            remove("opaque");
            f.expect_tree(&["other/"]);
            f.finish();
        }
    });
}

#[test]
fn the_kernels_markers_are_read() {
    markers_hide_what_lies_below(User::Root, Format::Trusted);
}

#[test]
fn userxattr_markers_are_read() {
    markers_hide_what_lies_below(User::AnyRoot, Format::UserXattr);
    markers_hide_what_lies_below(User::Ordinary, Format::UserXattr);
}

#[test]
fn xattr_whiteouts_are_read() {
    markers_hide_what_lies_below(User::Root, Format::XattrWhiteouts("trusted"));
    markers_hide_what_lies_below(User::SingleId, Format::XattrWhiteouts("user"));
}

#[test]
fn the_markers_of_fuse_overlayfs_are_read() {
    markers_hide_what_lies_below(User::AnyRoot, Format::FuseOverlayfs);
}

#[test]
fn whiteout_files_are_read() {
    markers_hide_what_lies_below(User::AnyRoot, Format::Files);
    markers_hide_what_lies_below(User::Ordinary, Format::Files);
}

#[test]
fn a_whiteout_file_hides_only_lower_layers() {
    Sandbox::new().run(|f| {
        f.lower(&["file=old", "dir/old="]);
        f.lower(&["file=new", ".wh.file=", "dir/new=", ".wh.dir="]);
        f.mount();
        assert_missing("dir/old");
        f.expect_tree(&["dir/new=", "file=new"]);
    });
}

#[test]
fn markers_are_written_in_the_kernels_format() {
    for user in [User::AnyRoot, User::SingleId, User::Ordinary] {
        Sandbox::new().user(user).run(|f| {
            f.lower(&["deleted=", "replaced/x=", "a/moved/x=", "b/"]);
            f.mount();
            sh("rm -r deleted replaced; mkdir replaced; mv a/moved b/arrived");
            f.unmount();
            for whiteout in ["deleted", "a/moved"].map(|name| stat(f.upper.join(name))) {
                assert!(whiteout.file_type().is_char_device() && whiteout.rdev() == 0);
            }
            let marker = |path, name| {
                xattr(f.upper.join(path), &format!("{}.overlay.{name}", f.namespace()))
            };
            assert_eq!(marker("replaced", "opaque"), b"y");
            assert_eq!(marker("b/arrived", "redirect"), b"/a/moved");
            assert_eq!(list(f.upper.join("replaced")), [""; 0]);
        });
    }
}

#[test]
fn without_devices_and_xattrs_markers_are_files() {
    Sandbox::new().option("disable=whiteout_devices:upper_xattrs").run(|f| {
        f.lower(&["deleted=", "replaced/x="]);
        f.mount();
        sh("rm -r deleted replaced; mkdir replaced");
        f.unmount();
        assert_eq!(tree(&f.upper), [".wh.deleted=", "replaced/.wh..wh..opq="]);
    });
}

#[test]
fn the_environment_can_force_whiteout_files() {
    Sandbox::new().run(|f| {
        f.lower(&["deleted="]);
        f.wrapper = ["env", "FUSE_OVERLAYFS_DISABLE_OVL_WHITEOUT=1"].map(String::from).into();
        f.mount();
        remove("deleted");
        assert_eq!(tree(&f.upper), [".wh.deleted="]);
    });
}

#[test]
fn redirects_are_followed_through_several_layers() {
    for user in [User::AnyRoot, User::SingleId] {
        Sandbox::new().user(user).run(|f| {
            f.lower(&["one/two/bottom=", "one/two/sub/deep=", "one/stays="]);
            let middle = f.lower(&["uno/dos/middle="]);
            redirect(middle.join("uno"), f.namespace(), "one");
            redirect(middle.join("uno/dos"), f.namespace(), "two");
            ["one", "uno/two"].iter().for_each(|name| f.format().whiteout(middle.join(name)));
            let top = f.lower(&["far/away/top="]);
            redirect(top.join("far/away"), f.namespace(), "/uno/dos");
            f.format().whiteout(top.join("uno/dos"));
            f.mount();
            rename("far/away/sub", "out");
            f.expect_tree(&[
                "far/away/bottom=",
                "far/away/middle=",
                "far/away/top=",
                "out/deep=",
                "uno/stays=",
            ]);
        });
    }
}

#[test]
fn a_redirect_does_not_see_through_markers_on_its_way() {
    Sandbox::new().run(|f| {
        f.lower(&["opaque/d/old=", "deleted/d/old="]);
        let middle = f.lower(&["opaque/d/new="]);
        f.format().opaque(middle.join("opaque"));
        f.format().whiteout(middle.join("deleted"));
        let top = f.lower(&["a/", "b/", "dangling/own="]);
        for (name, target) in [("a", "/opaque/d"), ("b", "/deleted/d"), ("dangling", "/nowhere")] {
            redirect(top.join(name), f.namespace(), target);
        }
        f.format().whiteout(top.join("opaque"));
        f.mount();
        f.expect_tree(&["a/new=", "b/", "dangling/own="]);
    });
}

#[test]
fn metadata_only_files_serve_the_data_below() {
    as_root(|f| {
        f.lower(&["same=data 1", "old/name=data 2", "twice=data 3"]);
        let middle = f.lower(&[]);
        metacopy(middle.join("same"), 6, None);
        metacopy(middle.join("renamed"), 6, Some("/old/name"));
        metacopy(middle.join("once"), 6, Some("twice"));
        metacopy(f.upper.join("final"), 6, Some("/once"));
        set_mode(middle.join("same"), 0o600);
        set_mode(f.upper.join("final"), 0o640);
        ["old", "twice", "once"]
            .iter()
            .for_each(|name| Format::Trusted.whiteout(f.upper.join(name)));
        f.option("metacopy=on");
        f.mount();
        f.expect_tree(&["same=data 1", "renamed=data 2", "final=data 3"]);
        // Without blocks, `tar --sparse` and `cp` would take the file for one hole.
        assert!(stat("same").blocks() > 0 && stat("final").blocks() > 0);
        assert_eq!(xattr_names("final"), [""; 0]);

        append("same", "+");
        open("renamed", OFlags::WRONLY).set_len(4).unwrap();
        mkdir("d");
        rename("final", "d/moved");
        link("d/moved", "alias");
        f.expect_tree(&["same=data 1+", "renamed=data", "d/moved=data 3", "alias=data 3"]);
        append("alias", "+");
        f.expect_tree(&["same=data 1+", "renamed=data", "d/moved=data 3+", "alias=data 3+"]);
        assert_eq!(["same", "alias"].map(mode), ["600", "640"]);
    });
}

#[test]
fn a_metadata_only_file_never_reads_as_zeros() {
    as_root(|f| {
        f.lower(&["file=data"]);
        metacopy(f.lower(&[]).join("file"), 4, None);
        f.mount();
        assert_eq!(read("file"), "data");
    });
}

#[test]
fn data_only_layers_are_reached_by_redirect_alone() {
    as_root(|f| {
        populate(
            &f.root,
            &["objects1/ab/cd=first", "objects2/ef/01=second", "objects2/ab/cd=other"],
        );
        f.data_lowers = vec![f.root.join("objects1"), f.root.join("objects2")];
        let image = f.lower(&["bin/"]);
        metacopy(image.join("bin/a"), 5, Some("/ab/cd"));
        metacopy(image.join("bin/twin"), 5, Some("/ab/cd"));
        metacopy(image.join("bin/b"), 6, Some("/ef/01"));
        f.option("metacopy=on,redirect_dir=on");
        f.mount();
        assert_missing("ab");
        assert_ne!(stat("bin/a").ino(), stat("bin/twin").ino());
        append("bin/a", "+");
        f.expect_tree(&["bin/a=first+", "bin/twin=first", "bin/b=second"]);
    });
}

#[test]
fn a_fork_and_a_keep_directory_have_the_data_only_layers() {
    as_root(|f| {
        populate(&f.root, &["a:\"b,\\ /blob=first", "other/blob=hides", "other/more=later"]);
        let image = crate::run::image(f);
        metacopy(image.join("a"), 5, Some("/blob"));
        metacopy(image.join("b"), 5, Some("/more"));
        let script = r#"layers='a\:\"b\,\\ '
            options="lowerdir=lower0::$layers,datadir+=via/../other,upperdir=u,workdir=w,metacopy=on"
            mkdir u w m via; tricklefs -o "$options" m
            tricklefs fork m live; tricklefs unmount --wait m; tricklefs fork -o "$options" unmounted
            rmdir via; tricklefs fork live edited
            printf '%s\n' "lowerdir=$PWD/lower0::$PWD/$layers" "datadir+=$PWD/other" metacopy=on >edited/options
            top=$PWD; cd /
            for keep in live unmounted edited edited; do tricklefs run --user --keep $top/$keep -- cat /a /b; done"#;
        assert_eq!(sh(script), "firstlater".repeat(4));
    });
}

#[test]
fn the_origin_of_fuse_overlayfs_keeps_the_inode_number() {
    Sandbox::new().run(|f| {
        f.lower(&["d/file=old"]);
        f.mount();
        let number = stat("d/file").ino();
        f.unmount();
        populate(&f.upper, &["d/file=new"]);
        set_xattr(f.upper.join("d/file"), "user.fuseoverlayfs.origin", "d/file\0");
        f.mount();
        assert_eq!((stat("d/file").ino(), xattr_names("d/file")), (number, vec![]));
    });
}

#[test]
fn a_renamed_or_touched_symlink_may_change_its_number_without_privilege() {
    Sandbox::new().user(User::SingleId).run(|f| {
        f.lower(&["link->target", "touched->target"]);
        f.mount();
        let numbers = ["link", "touched"].map(|name| stat(name).ino());
        rename("link", "moved");
        set_times("touched", (1, 0));
        assert_eq!(["moved", "touched"].map(|name| stat(name).ino()), numbers);
        f.expect_tree(&["moved->target", "touched->target"]);
        assert_ne!(stat("moved").ino(), stat("touched").ino());
    });
}

#[test]
fn an_opaque_root_hides_the_layers_below() {
    for by_file in [true, false] {
        Sandbox::new().run(|f| {
            f.lower(&["hidden=", "dir/hidden="]);
            let middle = f.lower(&["dir/shown="]);
            f.lower(&["top="]);
            match by_file {
                true => write(middle.join(".wh..wh..opq"), ""),
                false => set_xattr(&middle, "user.fuseoverlayfs.opaque", "y"),
            }
            f.mount();
            assert_missing("hidden");
            f.expect_tree(&["dir/shown=", "top="]);
        });
    }
}

#[test]
fn a_malformed_note_on_a_whiteout_file_spares_its_directory() {
    Sandbox::new().run(|f| {
        f.lower(&["d/deleted=", "d/kept="]);
        set_xattr(
            f.lower(&["d/.wh.deleted="]).join("d/.wh.deleted"),
            "user.overlay.tricklefs",
            [9],
        );
        f.mount();
        f.expect_tree(&["d/kept="]);
    });
}
