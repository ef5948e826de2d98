//! Lowers on other filesystems, and many of them.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use super::as_root;
use crate::harness::*;

fn works_over_an_image(f: &mut Fixture, pack: impl Fn(&Path, &Path)) {
    let big = pattern(300_000);
    f.lower(&["deleted=", "opaque/old="]);
    let (source, image) = (f.root.join("source"), f.root.join("image"));
    populate(&source, &[&format!("big={big}"), "d/file=1", "d/link->file", "opaque/new=", "one=2"]);
    link(source.join("one"), source.join("two"));
    set_xattr(source.join("big"), "user.k", "v");
    Format::Trusted.whiteout(source.join("deleted"));
    Format::Trusted.opaque(source.join("opaque"));
    pack(&source, &image);
    succeed(Command::new("mount").args(["-o", "loop,ro"]).arg(&image).arg(f.lower(&[])));
    f.mount();
    let number = stat("big").ino();
    assert_eq!(stat("one").ino(), stat("two").ino());
    append("big", "+");
    append("one", "+");
    rename("d", "e");
    f.expect_tree(&[
        &format!("big={big}+"),
        "e/file=1",
        "e/link->file",
        "opaque/new=",
        "one=2+",
        "two=2",
    ]);
    assert_eq!((stat("big").ino(), xattr("big", "user.k")), (number, b"v".to_vec()));
}

#[test]
fn a_lower_may_be_squashfs() {
    as_root(|f| {
        works_over_an_image(f, |source, image| {
            succeed(Command::new(require_tool("mksquashfs")).arg(source).arg(image));
        });
    });
}

#[test]
fn a_lower_may_be_erofs() {
    as_root(|f| {
        works_over_an_image(f, |source, image| {
            succeed(Command::new(require_tool("mkfs.erofs")).arg(image).arg(source));
        });
    });
}

#[test]
fn a_lower_may_be_another_overlay() {
    for program in [Program::Tricklefs, Program::Kernel] {
        Sandbox::new().run(|f| {
            let mut inner = f.sibling("inner");
            inner.program = program;
            // Layers on two filesystems make the inner mount use the high bits of its inode numbers.
            for entries in [["a=1", "d/b=2"], ["c=3", "d/e=4"]] {
                let lower = inner.lower(&[]);
                mount_tmpfs(&lower, "mode=755");
                populate(lower, &entries);
            }
            inner.mount();
            f.lowers = vec![inner.mountpoint.clone()];
            f.mount();
            let numbers = ["a", "c", "d/b", "d/e", "d"].map(|path| stat(path).ino());
            assert_eq!(std::collections::BTreeSet::from(numbers).len(), numbers.len());
            append("a", "+");
            remove("d/b");
            rename("d", "moved");
            f.expect_tree(&["a=1+", "c=3", "moved/e=4"]);
            assert_eq!(
                ["a", "c", "moved/e"].map(|path| stat(path).ino()),
                [numbers[0], numbers[1], numbers[3]]
            );
            assert_eq!(list(&inner.upper), [""; 0]);
        });
    }
}

#[test]
fn mounts_inside_a_lower_are_crossed() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&["a/covered=", "b/"]);
        for name in ["a", "b"] {
            mount_tmpfs(lower.join(name), "mode=755");
            write(lower.join(name).join("file"), name);
        }
        f.mount();
        assert_ne!(stat("a/file").ino(), stat("b/file").ino());
        append("a/file", "+");
        f.expect_tree(&["a/file=a+", "b/file=b"]);
    });
}

#[test]
fn btrfs_subvolumes_do_not_share_inode_numbers() {
    Sandbox::new().user(User::Root).storage(Storage::Btrfs).run(|f| {
        let lower = f.lower(&[]);
        for name in ["a", "b"] {
            succeed(Command::new("btrfs").args(["subvolume", "create"]).arg(lower.join(name)));
            write(lower.join(name).join("file"), name);
        }
        assert_eq!(stat(lower.join("a/file")).ino(), stat(lower.join("b/file")).ino());
        f.mount();
        assert_ne!(stat("a/file").ino(), stat("b/file").ino());
        f.expect_tree(&["a/file=a", "b/file=b"]);
    });
}

#[test]
fn layers_may_be_detached_once_mounted() {
    Sandbox::new().run(|f| {
        let lower = f.lower(&[]);
        mount_tmpfs(&lower, "mode=755");
        populate(&lower, &["d/file=1"]);
        f.mount();
        f.allow_lower_changes();
        nix::mount::umount2(&lower, nix::mount::MntFlags::MNT_DETACH).unwrap();
        append("d/file", "2");
        assert_eq!(tree("."), ["d/file=12"]);
    });
}

#[test]
fn copy_up_shares_blocks_where_the_filesystem_can() {
    for storage in [Storage::Xfs, Storage::Btrfs] {
        Sandbox::new().user(User::Root).storage(storage).run(|f| {
            let lower = f.lower(&[]);
            write(lower.join("big"), vec![1; 32 * MIB as usize]);
            let free_bytes = || {
                rustix::fs::syncfs(open(&lower, rustix::fs::OFlags::RDONLY)).unwrap();
                rustix::fs::statvfs(&lower).map(|disk| disk.f_bfree * disk.f_frsize).unwrap()
            };
            let before = free_bytes();
            f.mount();
            set_mode("big", 0o600);
            f.unmount();
            assert_eq!(stat(f.upper.join("big")).len(), 32 * MIB);
            assert!(before.saturating_sub(free_bytes()) < 8 * MIB);
        });
    }
}

fn stack(f: &mut Fixture, count: usize) {
    for n in 0..count {
        populate(f.root.join(n.to_string()), &[format!("d/{n}="), format!("top={n}")]);
        // Relative, to keep the option within the limit on one argument.
        f.lowers.insert(0, n.to_string().into());
    }
}

#[test]
fn a_thousand_layers_merge() {
    Sandbox::new().run(|f| {
        stack(f, 1000);
        Format::Files.whiteout(f.root.join("500/d/7"));
        // The usual soft limit, which the layers alone nearly use up.
        f.wrapper = ["prlimit", "--nofile=1024:4096"].map(String::from).into();
        f.mount();
        assert_eq!((read("top"), list("d").len()), ("999".into(), 999));
        assert_missing("d/7");
        append("d/0", "bottom");
        rename("d", "e");
        f.remount();
        assert_eq!((read("e/0"), list("e").len()), ("bottom".into(), 999));
    });
}

#[test]
fn too_many_layers_are_refused() {
    Sandbox::new().run(|f| {
        stack(f, 10_000);
        let message = f.try_mount().unwrap_err();
        assert!(message.contains("layers") && message.lines().count() == 1, "{message}");
        assert!(!is_mounted(&f.mountpoint));
    });
}
