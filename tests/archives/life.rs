//! An archive among other layers, through restarts, and under the tools.

use std::os::unix::fs::MetadataExt;

use rustix::fs::OFlags;

use super::{pack, squash};
use crate::harness::*;
use crate::images::build::Tar;
use crate::images::{cached, command, sandbox, shell, showing, tree_of};
use crate::run::outcome;

const ARCHIVES: [&str; 3] = ["a.sqsh", "a.tar", "a.tar.gz"];

fn make_archives() {
    populate(
        "source",
        &["dir/file=old", "gone=", "mode=data", "one=twin", &format!("big={}", pattern(300_000))],
    );
    link("source/one", "source/two");
    squash("source", "a.sqsh", "");
    ARCHIVES[1..].iter().for_each(|archive| pack("source", archive));
}

#[test]
fn changes_and_numbers_outlive_a_restart_an_upgrade_and_the_archives_name() {
    for archive in ARCHIVES {
        sandbox(User::AnyRoot, |f| {
            make_archives();
            sh(&format!("cp {archive} named"));
            f.lowers = vec![f.root.join("named")];
            f.wrapper = vec!["env".into(), format!("XDG_CACHE_HOME={}/cache", f.root.display())];
            ["metacopy=on", "index=on"].into_iter().for_each(|option| f.option(option));
            f.mount();
            f.allow_lower_changes();
            let big = open("big", OFlags::RDONLY);
            sh(
                "mv dir moved; echo -n er >> moved/file; rm gone big; chmod 600 mode; echo -n s >> one",
            );
            let numbers = || ["moved", "moved/file", "mode", "one", "two"].map(|it| stat(it).ino());
            let before = numbers();
            remove(f.root.join("named"));
            f.kill_server();
            f.upgrade();
            assert_eq!(read_uncached(&big, 299_000, 1000), pattern(300_000)[299_000..]);
            drop(big);
            std::fs::copy(f.root.join(archive), f.root.join("named")).unwrap();
            f.expect_tree(&["mode=data", "moved/file=older", "one=twins", "two=twins"]);
            assert_eq!(numbers(), before);
        });
    }
}

#[test]
fn the_index_knows_an_archives_file_under_any_layers_and_no_other_archives() {
    sandbox(User::AnyRoot, |_| {
        make_archives();
        let read_twin = |lowers: &str| {
            showing(&format!("{lowers} --upper upper -o index=on"), || read("shown/two"))
        };
        showing("--lower a.tar --upper upper -o index=on", || append("shown/one", "s"));
        write("empty.tar", Tar::default().bytes());
        assert_eq!(read_twin("--lower empty.tar --lower a.tar"), "twins");
        sh("touch -r source/one times; echo -n TWIN > source/one; touch -r times source/one");
        pack("source", "b.tar");
        assert_eq!(read_twin("--lower b.tar"), "TWIN");
    });
}

#[test]
fn archives_stack_with_directories_and_keep_their_markers() {
    for user in [User::AnyRoot, User::OrdinaryWithoutSubordinateIds] {
        sandbox(user, |_| {
            make_archives();
            showing("--lower source --upper upper", || {
                sh("cd shown; rm -r gone dir big; mkdir dir; echo -n 1 > dir/new")
            });
            succeed(&mut command("export --lower source --upper upper --output export.tar.zst"));
            squash("upper", "upper.sqsh", "");
            pack("upper", "upper.tar");
            let changes = ["export.tar.zst", "upper.sqsh", "upper.tar"];
            for (top, bottom) in changes
                .into_iter()
                .zip(ARCHIVES)
                .chain([("upper", "a.sqsh"), ("upper.tar", "source")])
            {
                let expected = ["dir/new=1", "mode=data", "one=twin", "two=twin"];
                assert_eq!(tree_of(&format!("--lower {top} --lower {bottom}")), expected, "{top}");
            }
        });
    }
}

#[test]
fn the_tools_read_an_archive_and_apply_never_writes_to_one() {
    sandbox(User::AnyRoot, |_| {
        make_archives();
        for archive in ARCHIVES {
            let (before, layers) =
                (read_bytes(archive), format!("--lower {archive} --upper {archive}.upper"));
            let refuses = |target: &str| {
                let (status, stderr) = outcome(&mut command(&format!("apply --force {target}")));
                assert!(status == 1 && stderr.contains("export"), "{stderr}");
            };
            showing(&layers, || {
                sh("echo er >> shown/dir/file; rm shown/gone");
                refuses("shown");
            });
            refuses(&layers);
            assert_eq!(
                succeed(&mut command(&format!("diff {layers}"))),
                "C /dir\nC /dir/file\nD /gone\n"
            );
            assert!(
                succeed(&mut command(&format!("diff --patch {layers}"))).contains("\n+older\n")
            );
            succeed(&mut command(&format!("check {layers}")));
            assert_eq!(read_bytes(archive), before);
        }
        mkdir("top");
        rename("a.sqsh", "top/a.sqsh");
        let layers = "--lower top --lower top/a.sqsh --upper upper";
        showing(layers, || sh("echo -n er >> shown/dir/file"));
        succeed(&mut command(&format!("apply {layers}")));
        assert_eq!(read("top/dir/file"), "older");
        let (status, stderr) = outcome(&mut command("mount --lower top/a.sqsh --upper top shown"));
        assert!(status == 1 && stderr.contains("lies inside"), "{stderr}");
    });
}

#[test]
fn a_keep_directory_remembers_an_archive_and_its_owners() {
    for user in [User::AnyRoot, User::Ordinary, User::OrdinaryWithoutSubordinateIds] {
        sandbox(user, |_| {
            let root = Tar::busybox().add(tar::EntryType::Regular, "own", (7, 8, 0o600), b"old\n");
            write("root.tar", root.bytes());
            sh("gzip -1 root.tar");
            succeed(&mut shell("--lower root.tar.gz --keep box", "echo new >> /own"));
            assert_eq!(cached().len(), 1);
            succeed(&mut command("cache prune"));
            assert_eq!(succeed(&mut shell("--keep box", "cat /own")), "old\nnew\n");
            succeed(&mut command("export box --output layer.tar"));
            assert!(sh("tar tvf layer.tar --numeric-owner").starts_with("-rw------- 7/8 "));
        });
    }
}

#[test]
fn an_owner_that_the_namespace_lacks_shows_as_in_a_directory() {
    sandbox(User::SingleId, |f| {
        write(
            "a.tar",
            Tar::default().add(tar::EntryType::Regular, "f", (7, 8, 0o644), b"old").bytes(),
        );
        f.lowers = vec![f.root.join("a.tar")];
        f.mount();
        append("f", "er");
        assert_eq!((owner("f"), read("f")), ((0, 0), "older".into()));
    });
}

#[test]
fn a_compressed_tar_is_cached_once_and_not_pruned_while_it_is_mounted() {
    sandbox(User::AnyRoot, |_| {
        make_archives();
        mkdir("m");
        succeed(&mut command("-o lowerdir=a.tar.gz:a.tar.gz m"));
        succeed(&mut command("cache prune --all"));
        assert_eq!((cached().len(), &*cached()[0].1, &*read("m/one")), (1, "mounted", "twin"));
        succeed(&mut command("unmount --wait m"));
    });
}

#[test]
fn mounting_a_squashfs_and_finding_a_name_read_little_of_it() {
    sandbox(User::AnyRoot, |f| {
        sh("mkdir -p source/many; cd source/many; seq -f %0100g 20000 | xargs touch");
        squash("source", "a.sqsh", "-noI");
        f.lowers = vec![f.root.join("a.sqsh")];
        f.mount();
        stat(format!("many/{:0100}", 12_345));
        let bytes = bytes_read(f);
        assert!(bytes < 200_000 && stat(&f.lowers[0]).len() > 2_000_000, "{bytes}");
    });
}

#[test]
fn readers_that_race_get_the_right_bytes_and_each_block_is_read_once() {
    sandbox(User::AnyRoot, |f| {
        // Small files share their blocks, and the kernel cannot know.
        let content = |number: usize| {
            let mut random = fastrand::Rng::with_seed(number as u64);
            String::from_iter((0..4000 + number * 10).map(|_| random.alphanumeric())).repeat(2)
        };
        populate("source", &Vec::from_iter((0..240).map(|it| format!("{it}={}", content(it)))));
        squash("source", "a.sqsh", "-comp lz4");
        f.lowers = vec![f.root.join("a.sqsh")];
        f.mount();
        let before = bytes_read(f);
        std::thread::scope(|scope| {
            for first in 0..12 {
                let check =
                    move |number: usize| assert!(read(number.to_string()) == content(number));
                scope.spawn(move || (first..240).step_by(12).for_each(check));
            }
        });
        // The count has the requests in it too.
        let (bytes, size) = (bytes_read(f) - before, stat(&f.lowers[0]).len());
        assert!(bytes < size + 100_000 && size > 1_000_000, "{bytes} of {size}");
    });
}

fn bytes_read(f: &Fixture) -> u64 {
    let counts = read(format!("/proc/{}/io", f.daemon()));
    counts.lines().next().unwrap()["rchar: ".len()..].parse().unwrap()
}
