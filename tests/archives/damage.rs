//! Archives that are damaged, cut short, or changed under a mount.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::trees::{Maker, seeds};
use super::{pack, squash};
use crate::harness::*;
use crate::images::{command, sandbox, showing};
use crate::run::outcome;

#[track_caller]
fn refused(archive: &str, complaint: &str) {
    fs::create_dir_all("m").unwrap();
    for line in [format!("mount --lower {archive} m"), format!("-o lowerdir={archive} m")] {
        let (status, stderr) = outcome(&mut command(&line));
        assert!(
            status == 1 && stderr.contains(complaint) && stderr.contains(archive),
            "{line}: {stderr}"
        );
        assert_eq!(stderr.lines().count(), 1, "{stderr}");
    }
}

/// Reads all that can be read. Any error is EIO.
fn read_all(path: &Path, depth: u32) {
    fn or_damaged<T>(outcome: std::io::Result<T>) -> Option<T> {
        // Damage that no checksum covers may leave a name in a listing that a lookup misses.
        let expected = [libc::EIO, libc::ENOENT].map(Some);
        outcome.inspect_err(|it| assert!(expected.contains(&it.raw_os_error()), "{it}")).ok()
    }
    assert!(depth < 10, "a loop of directories");
    match or_damaged(path.symlink_metadata()) {
        Some(found) if found.is_dir() => {
            let entries =
                or_damaged(fs::read_dir(path)).into_iter().flatten().map_while(or_damaged);
            entries.for_each(|entry| read_all(&entry.path(), depth + 1));
        }
        Some(found) if found.is_file() && found.len() < 10 * MIB => {
            drop(or_damaged(fs::read(path)))
        }
        Some(found) if found.is_symlink() => drop(or_damaged(fs::read_link(path))),
        _ => {}
    }
}

#[test]
fn random_damage_gives_errors_and_nothing_worse() {
    Sandbox::new().user(User::AnyRoot).timeout(3000).run(|f| {
        std::env::set_current_dir(&f.root).unwrap();
        let mut maker = Maker::new(2, false);
        maker.make("source".as_ref(), 1);
        squash("source", "whole", "-noI -noX -nopad -b 4096");
        let whole = read_bytes("whole");
        let inodes = u64::from_le_bytes(*whole[64..].first_chunk().unwrap()) as usize;
        mkdir("m");
        for seed in seeds(40) {
            let (mut bytes, mut random) = (whole.clone(), fastrand::Rng::with_seed(seed));
            (0..3).for_each(|_| bytes[random.usize(inodes..whole.len())] = random.u8(..));
            write("damaged", bytes);
            match outcome(&mut command("mount --lower damaged -o log_file=log m")) {
                (0, _) => {
                    read_all("m".as_ref(), 0);
                    succeed(&mut command("unmount --wait m"));
                }
                (status, stderr) => {
                    assert!(status == 1 && stderr.contains("damaged"), "{seed}: {stderr}")
                }
            }
        }
        assert!(
            read("log").contains("it is damaged") && !read("log").contains("panic"),
            "{}",
            read("log")
        );
    });
}

#[test]
fn a_directory_that_holds_its_parent_cannot_be_entered() {
    sandbox(User::AnyRoot, |_| {
        populate("source", &["outer/inner/", "sound=1"]);
        squash("source", "a.sqsh", "-noI");
        let mut bytes = read_bytes("a.sqsh");
        // Each is the first of its listing, after the run's header and the entry's own fields.
        let [inner, outer] =
            [b"inner", b"outer"].map(|name| bytes.windows(5).position(|it| it == name).unwrap());
        bytes.copy_within(outer - 16..outer, inner - 16);
        write("a.sqsh", bytes);
        showing("--lower a.sqsh", || {
            fails(Errno::IO, fs::metadata("shown/outer/inner"));
            assert_eq!(read("shown/sound"), "1");
        });
    });
}

#[test]
fn a_damaged_block_fails_its_file_alone() {
    sandbox(User::AnyRoot, |_| {
        populate("source", &[format!("a={}", pattern(300_000)), "z=sound".into()]);
        squash("source", "a.sqsh", "");
        open("a.sqsh", rustix::fs::OFlags::WRONLY).write_all_at(&[0; 50], 200).unwrap();
        showing("--lower a.sqsh --upper upper", || {
            fails(Errno::IO, fs::read("shown/a"));
            fails(Errno::IO, fs::set_permissions("shown/a", stat("shown/z").permissions()));
            assert_eq!((read("shown/z"), list("upper").len()), ("sound".into(), 0));
        });
    });
}

#[test]
fn what_is_cut_or_no_archive_is_refused_with_its_cause() {
    sandbox(User::AnyRoot, |_| {
        populate("source", &[format!("a={}", pattern(5000)), "b=".into()]);
        squash("source", "a.sqsh", "-nopad");
        sh("tar -cf a.tar -C source a b a; gzip -k a.tar; mkfifo pipe; echo text > text; cat a.tar a.tar > twice
            head -c -1 a.sqsh > cut.sqsh; head -c 50 a.sqsh > stub.sqsh; head -c -9 a.tar.gz > cut.tar.gz
            head -c 3000 a.tar > in-data.tar; head -c 5632 a.tar > after-entry.tar
            cp a.tar wiped.tar; dd if=/dev/zero of=wiped.tar seek=11 count=1 conv=notrunc 2>/dev/null");
        for archive in ["cut.sqsh", "stub.sqsh", "in-data.tar", "after-entry.tar"] {
            refused(archive, "cut short");
        }
        refused("cut.tar.gz", "decompress");
        refused("wiped.tar", "damaged");
        refused("twice", "more follows");
        refused("text", "a squashfs, a SIF, or a tar");
        sh(
            "head -c 9000 /dev/zero | cat - text > disk; cp a.tar page.tar; printf text | dd of=page.tar bs=1 seek=9000 conv=notrunc 2>/dev/null",
        );
        refused("disk", "a squashfs, a SIF, or a tar");
        let (status, stderr) = outcome(&mut command("mount --image page.tar m"));
        assert!(status == 1 && stderr.contains("more follows"), "{stderr}");
        refused("pipe", "regular file");
    });
}

#[test]
fn an_archive_that_is_changed_in_place_gives_errors_also_after_a_restart() {
    let overwrite = "dd if=other of=archive conv=notrunc 2>/dev/null";
    let changes =
        [overwrite.into(), format!("touch -r archive times; {overwrite}; touch -r times archive")];
    for (change, is_tar) in changes.iter().flat_map(|it: &String| [(it, false), (it, true)]) {
        sandbox(User::AnyRoot, |f| {
            for (archive, word) in [("archive", "old"), ("other", "new")] {
                populate(
                    "source",
                    &["a", "b", "c"]
                        .map(|name| format!("{name}/file={}", word.repeat(100_000) + name)),
                );
                if is_tar {
                    pack("source", archive)
                } else {
                    squash("source", archive, "-noD -noF")
                }
            }
            f.lowers = vec![f.root.join("archive")];
            f.mount();
            f.allow_lower_changes();
            let outside = |script: &str| sh(&format!("cd {}; {script}", f.root.display()));
            write("ours", "stays");
            outside("mv archive moved; ln moved archive; chmod 600 archive");
            assert!(read("a/file").starts_with("old"));
            outside(change);
            fails(Errno::IO, fs::read("b/file"));
            f.kill_server();
            fails(Errno::IO, fs::read("c/file"));
            assert_eq!(read(f.upper.join("ours")), "stays");
        });
    }
}
